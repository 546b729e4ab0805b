//! Faults of the hub, of a mirror and of the cache.

use std::fs;
use std::io::Write;
use std::time::{Duration, Instant, SystemTime};

use reqwest::StatusCode;
use reqwest::header::HeaderMap;

use super::mock::Tags;
use super::*;
use crate::hub::retry::{FEW_RETRIES, Failure, MANY_RETRIES, Outlook};

/// A whole copy of [`COMMIT`] is cached, and `main` has moved on to other weights and another config.
fn hub_with_a_newer_commit() -> Hub {
    let hub = Hub::start(State::default());
    hub.assert_whole();
    let mut state = hub.state();
    state.moved_to = Some("f".repeat(40));
    state.files.insert("config.json", b"{ }".to_vec());
    *state.files.get_mut(SHARD).unwrap().last_mut().unwrap() ^= 1;
    drop(state);
    hub
}

#[test]
fn any_request_may_fail_once() {
    for rejection in [(429, "retry-after: 0\r\n"), (429, ""), (500, ""), (503, "retry-after: soon\r\n")] {
        let hub = Hub::start(State { rejects_once: Some(rejection), ..State::default() });
        hub.assert_whole();
        // The listing, two requests for each of five files, and the storage.
        assert_eq!(hub.state().rejections, 12);
    }
}

#[test]
fn the_wait_that_is_asked_for_is_read_in_every_form() {
    let outlook = |status, name, value: &str| {
        let headers = HeaderMap::from_iter([(reqwest::header::HeaderName::from_static(name), value.parse().unwrap())]);
        Failure::of_reply(StatusCode::from_u16(status).unwrap(), &headers).outlook
    };
    let after = |seconds| Outlook::After(Duration::from_secs(seconds));
    assert_eq!(outlook(503, "retry-after", "7"), after(7));
    assert_eq!(outlook(429, "ratelimit", r#""resolvers";r=0;t=55"#), after(55));
    assert_eq!(outlook(500, "ratelimit", r#""resolvers";r=9;t=55"#), Outlook::Passing);
    let tomorrow = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(86_400));
    assert!(matches!(outlook(429, "retry-after", &tomorrow), Outlook::After(wait) if wait.as_secs() > 80_000));
}

#[test]
fn a_retry_comes_no_sooner_than_was_asked() {
    let wait = Duration::from_millis(100);
    let mut replies = [Err(Failure::new(Outlook::After(wait), "busy")), Ok(())].into_iter();
    let start = Instant::now();
    assert!(Patience::full(Duration::ZERO).retry("file", || replies.next().unwrap()).is_ok());
    assert!(start.elapsed() >= wait);
}

#[test]
fn a_lasting_failure_ends_with_its_cause() {
    for (rejection, requests, said) in [
        ((503, ""), 1 + MANY_RETRIES, "HTTP 503"),
        ((429, "retry-after: 18446744073709551615\r\n"), 1, "a wait of 18446744073709551615 s is asked"),
        ((403, ""), 1 + FEW_RETRIES, "set HF_TOKEN"),
        ((404, ""), 1, "check the name"),
    ] {
        let hub = Hub::start(State { rejects: Some(("config.json", rejection)), ..State::default() });
        let error = hub.fetch(Files::Config).unwrap_err();
        assert!(error.contains("config.json") && error.contains(said), "{error}");
        assert_eq!(hub.state().rejections, requests, "{error}");
    }
}

#[test]
fn a_whole_cached_copy_stands_in_for_a_commit_that_cannot_be_had() {
    for request in ["/api/", "config.json", SHARD] {
        for rejection in [(401, ""), (429, "retry-after: 200\r\n"), (503, "")] {
            let hub = hub_with_a_newer_commit();
            hub.state().rejects = Some((request, rejection));
            let snapshot = hub.resolve(ID, "main").unwrap();
            for files in [Files::Config, Files::All] {
                assert_eq!(snapshot.fetch(files).unwrap(), hub.cache().snapshot(COMMIT));
            }
            hub.state().rejects = None;
            assert_eq!(Some(hub.assert_whole()), hub.cache().find("main"));
        }
    }
}

#[test]
fn a_whole_cached_copy_stands_in_when_the_newer_one_cannot_be_written() {
    let hub = hub_with_a_newer_commit();
    // Permissions do not stop root, but a file in the folder's place does.
    fs::write(hub.cache().snapshot(&"f".repeat(40)), "").unwrap();
    assert_eq!(hub.fetch(Files::All).unwrap(), hub.cache().snapshot(COMMIT));
}

#[test]
fn a_damaged_copy_does_not_stand_in() {
    for name in ["config.json", SHARD] {
        let hub = hub_with_a_newer_commit();
        fs::write(hub.cache().snapshot(COMMIT).join(name), "[]").unwrap();
        hub.state().rejects = Some((SHARD, (401, "")));
        assert!(hub.fetch(Files::All).unwrap_err().contains("set HF_TOKEN"));
    }
}

#[test]
fn mirrors_serve_whatever_their_etags() {
    for (tags, checksum) in [(Tags::Md5, Some("MD5")), (Tags::PlainSha1, Some("SHA-1")), (Tags::Opaque, None)] {
        let hub = Hub::start(State { tags, corrupts: checksum.is_some(), ..State::default() });
        if let Some(checksum) = checksum {
            assert!(hub.fetch(Files::All).unwrap_err().contains(checksum));
            hub.state().corrupts = false;
        }
        hub.assert_whole();
        hub.take_downloads();
        hub.assert_whole();
        assert_eq!(hub.take_downloads(), [], "{tags:?}");
    }
}

#[test]
fn damage_in_the_cache_is_found_and_only_that_file_is_fetched_again() {
    let damages = [("config.json", b"[]".to_vec()), (SHARD, weights()[..5000].to_vec()), (SHARD, weights().repeat(2))];
    for (name, damaged) in damages {
        for is_link in [true, false] {
            let hub = Hub::start(State::default());
            let path = hub.assert_whole().join(name);
            if !is_link {
                fs::rename(path.canonicalize().unwrap(), &path).unwrap();
            }
            fs::write(&path, &damaged).unwrap();
            hub.take_downloads();
            hub.assert_whole();
            assert_eq!(hub.take_downloads(), [(name.into(), 0)]);
        }
    }
}

#[test]
fn a_damaged_blob_is_not_linked_into_the_next_commit() {
    let hub = Hub::start(State::default());
    fs::write(hub.assert_whole().join("config.json"), "[]").unwrap();
    hub.state().moved_to = Some("f".repeat(40));
    hub.take_downloads();
    hub.assert_whole();
    assert_eq!(hub.take_downloads(), [("config.json".into(), 0)]);
}

#[test]
fn a_sound_cache_needs_only_the_listing() {
    let hub = Hub::start(State::default());
    hub.assert_whole();
    hub.state().rejects = Some(("/resolve/", (429, "")));
    hub.assert_whole();
    assert_eq!(hub.state().rejections, 0);
}

#[test]
fn wrong_bytes_left_by_an_earlier_run_are_dropped() {
    for left in [vec![7; 1000], weights().repeat(2)] {
        let hub = Hub::start(State::default());
        hub.leave_partial(&left);
        hub.assert_whole();
    }
}

#[test]
fn a_writer_that_no_lock_keeps_out_cannot_reach_the_blob() {
    let hub = Hub::start(State::default());
    let mut other = fs::File::options().append(true).open(hub.leave_partial(&weights()[..1000])).unwrap();
    let folder = hub.assert_whole();
    other.write_all(&weights()[1000..]).unwrap();
    assert!(fs::read(folder.join(SHARD)).unwrap() == weights());
}

#[test]
fn servers_fill_one_cache_without_locks() {
    let hub = Hub::start(State { cut_after: Some(30_000), ..State::default() });
    fs::write(hub.settings.cache.join(".locks"), "").unwrap();
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| hub.assert_whole()))));
    assert_eq!(fs::read_dir(hub.cache().blob("")).unwrap().count(), 5);
}
