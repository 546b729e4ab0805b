//! The downloader against a small hub on loopback.

mod faults;
mod mock;

use self::mock::{COMMIT, Hub, ID, SHARD, State, sha256, weights};
use super::*;

#[test]
fn only_what_is_asked_for_is_fetched_and_only_once() {
    let hub = Hub::start(State::default());
    let snapshot = hub.fetch(Files::Config).unwrap();
    assert_eq!(snapshot, hub.settings.cache.join("models--owner--model/snapshots").join(COMMIT));
    assert_eq!(hub.take_downloads(), [("config.json".into(), 0)]);
    hub.assert_whole();
    assert_eq!(hub.take_downloads().len(), 4);
    hub.assert_whole();
    assert_eq!(hub.take_downloads(), []);
    assert_eq!(snapshot.join(SHARD).read_link().unwrap(), Path::new("../../blobs").join(sha256(&weights())));
    assert_eq!(std::fs::read(snapshot.join("additional_chat_templates/tool_use.jinja")).unwrap(), b"template");
}

#[test]
fn a_download_resumes_after_an_earlier_run_and_after_a_broken_connection() {
    let hub = Hub::start(State { cut_after: Some(30_000), ..State::default() });
    hub.leave_partial(&weights()[..1000]);
    hub.assert_whole();
    assert_eq!(hub.shard_starts(), [1000, 30_000]);
    assert!(hub.cache().partials(&sha256(&weights())).is_empty());
}

#[test]
fn a_server_without_ranges_sends_the_file_again() {
    let hub = Hub::start(State { ignores_ranges: true, ..State::default() });
    hub.leave_partial(&weights()[..1000]);
    hub.assert_whole();
}

#[test]
fn wrong_bytes_never_enter_the_cache() {
    let hub = Hub::start(State { corrupts: true, ..State::default() });
    let error = hub.fetch(Files::All).unwrap_err();
    assert!(error.contains(SHARD) && error.contains("SHA-256"), "{error}");
    hub.state().corrupts = false;
    hub.assert_whole();
    assert_eq!(hub.shard_starts(), [0; retry::FEW_RETRIES + 2]);
}

#[test]
fn two_servers_starting_at_once_share_one_download() {
    let hub = Hub::start(State::default());
    std::thread::scope(|scope| (0..2).for_each(|_| drop(scope.spawn(|| hub.assert_whole()))));
    assert_eq!(hub.shard_starts(), [0]);
}

#[test]
fn a_gated_model_needs_the_token_which_stays_with_the_hub() {
    let mut hub = Hub::start(State { token: Some("secret"), ..State::default() });
    assert!(hub.fetch(Files::All).unwrap_err().contains("set HF_TOKEN"));
    hub.settings.token = Some("secret".into());
    hub.assert_whole();
    assert!(!hub.state().storage_saw_a_token);
}

#[test]
fn the_cache_serves_offline_and_when_the_hub_does_not() {
    let mut hub = Hub::start(State::default());
    hub.settings.offline = true;
    assert!(hub.fetch(Files::All).unwrap_err().contains("HF_HUB_OFFLINE"));
    hub.settings.offline = false;
    hub.assert_whole();
    hub.settings.endpoint += "/nothing-here";
    for offline in [true, false] {
        hub.settings.offline = offline;
        hub.assert_whole();
    }
}

#[test]
fn a_cached_commit_stays_current_until_the_next_one_is_whole() {
    let hub = Hub::start(State::default());
    let cache = Cache::new(&hub.settings.cache, ID);
    let older = "f".repeat(40);
    cache::create(&cache.snapshot(&older).join("config.json"), |path| std::fs::write(path, "{}")).unwrap();
    cache.record("main", &older).unwrap();
    hub.fetch(Files::Text).unwrap();
    assert_eq!(cache.find("main"), Some(cache.snapshot(&older)));
    hub.assert_whole();
    assert_eq!(cache.find("main"), Some(cache.snapshot(COMMIT)));
}

#[test]
fn a_snapshot_keeps_its_commit_when_the_branch_moves() {
    let hub = Hub::start(State::default());
    let snapshot = hub.resolve(ID, "main").unwrap();
    let folder = snapshot.fetch(Files::Config).unwrap();
    hub.state().moved_to = Some("f".repeat(40));
    assert!(hub.resolve(ID, "main").unwrap().folder != folder);
    assert_eq!(snapshot.fetch(Files::All).unwrap(), folder);
    assert!(std::fs::read(folder.join(SHARD)).unwrap() == weights());
}

#[test]
fn a_lock_whose_holder_downloads_nothing_is_given_up_on() {
    let root = tempfile::tempdir().unwrap();
    let cache = Cache::new(root.path(), ID);
    let patience = std::time::Duration::from_millis(100);
    let held = cache.lock(COMMIT, patience).unwrap();
    assert!(cache.lock(COMMIT, patience).is_none());
    drop(held);
    assert!(cache.lock(COMMIT, patience).is_some());
}

#[test]
fn overrides_outrank_the_variables() {
    let overrides = HubOverrides { cache: Some("/flag".into()), token: Some("flag".into()) };
    let settings = HubSettings::new(&overrides, |_| Some("variable".into()));
    assert_eq!(settings.cache, Path::new("/flag"));
    assert_eq!(settings.token.as_deref(), Some("flag"));
}

#[test]
fn wrong_names_and_an_unwritable_cache_are_explained() {
    let mut hub = Hub::start(State::default());
    let error = |id, revision| hub.resolve(id, revision).err().unwrap();
    assert!(error("owner/other", "main").contains("check the name"));
    assert!(error(ID, "../main").contains("not a branch"));
    for path in ["./model", "/models/one", "a/b/c", "../model", "two words", ""] {
        assert!(error(path, "main").contains("neither a folder nor"));
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    hub.settings.cache = file.path().into();
    assert!(hub.fetch(Files::All).unwrap_err().contains("set HF_HOME"));
}

#[test]
fn variables_rank_as_in_hugging_faces_tools() {
    let settings = |set: &[(&str, &str)]| {
        HubSettings::new(&HubOverrides::default(), |name| {
            set.iter().find(|(own, _)| *own == name).map(|(_, value)| value.to_string())
        })
    };
    let home = tempfile::tempdir().unwrap();
    let home = home.path().to_str().unwrap();
    let all = [("HOME", home), ("XDG_CACHE_HOME", "~/xdg"), ("HF_HOME", home), ("HF_HUB_CACHE", "~/own")];
    for (count, expected) in (1..).zip([".cache/huggingface/hub", "xdg/huggingface/hub", "hub", "own"]) {
        assert_eq!(settings(&all[..count]).cache, Path::new(home).join(expected));
    }
    std::fs::write(Path::new(home).join("token"), "saved\r\n").unwrap();
    assert_eq!(settings(&[("HF_HOME", home)]).token.as_deref(), Some("saved"));
    let given = settings(&[("HF_HOME", home), ("HF_TOKEN", "given"), ("HF_HUB_OFFLINE", "True")]);
    assert_eq!((given.token.as_deref(), given.offline), (Some("given"), true));
}
