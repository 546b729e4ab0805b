//! What `tests/test_kv_events.py` cannot reach with one rank and a real ZeroMQ.

use octavo_engine::KvEvent;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::feed::Feed;
use super::peers::{Role, serve};
use super::wire::Batch;
use super::{Endpoint, KvEventSettings};

fn settings(endpoint: &str, replay_endpoint: &str) -> KvEventSettings {
    KvEventSettings {
        endpoint: endpoint.parse().unwrap(),
        replay_endpoint: Some(replay_endpoint.parse().unwrap()),
        topic: "kv".into(),
        buffer_steps: 3,
        hwm: 2,
        max_queue_size: 1,
    }
}

#[test]
fn wildcards_and_files_are_listened_on_and_other_hosts_are_called() {
    let listens = |text: &str| text.parse::<Endpoint>().unwrap().is_for_listening();
    assert!(["tcp://*:5557", "tcp://0.0.0.0:1", "tcp://[::]:1", "ipc://events"].into_iter().all(listens));
    assert!(!["tcp://127.0.0.1:5557", "tcp://my-router.example:1"].into_iter().any(listens));
    for bad in ["", "*:1", "tcp://*", "tcp://:1", "tcp://*:65536", "tcp://[x]:1", "ipc://", "ipc://*", "inproc://a"] {
        assert!(bad.parse::<Endpoint>().unwrap_err().contains("is none of tcp://*:PORT"), "{bad}");
    }
}

#[test]
fn each_rank_has_its_own_endpoints_and_signs_its_batches() {
    let third = settings("tcp://127.0.0.1:5557", "ipc://replay").of_rank(2).unwrap();
    assert_eq!(third.endpoint.to_string(), "tcp://127.0.0.1:5559");
    assert_eq!(third.replay_endpoint.unwrap().to_string(), "ipc://replay_dp2");
    let batch = Batch::new(0, &[KvEvent::Cleared], 2);
    let (_, events, rank): (f64, serde_json::Value, usize) = rmp_serde::from_slice(&batch.payload).unwrap();
    assert_eq!((events, rank), (serde_json::json!([{"type": "AllBlocksCleared"}]), 2));
}

#[test]
fn ranks_whose_ports_would_meet_or_run_out_are_refused() {
    let neighbours = settings("tcp://*:5557", "tcp://*:5558");
    neighbours.check(1).unwrap();
    assert!(neighbours.check(2).unwrap_err().0.contains("would both take tcp://*:5558"));
    let last = settings("tcp://*:65535", "tcp://*:0").check(2).unwrap_err();
    assert!(last.0.contains("tcp://*:65535 leaves no port for data-parallel rank 1"));
}

#[test]
fn a_full_subscriber_misses_batches_alone_and_the_latest_are_kept() {
    let feed = Feed::new(&settings("ipc://events", "ipc://replay"));
    let (mut stuck, mut reading) = (feed.subscribe(), feed.subscribe());
    for number in 0..5 {
        feed.publish(Batch::new(number, &[KvEvent::Cleared], 0));
        assert_eq!(reading.try_recv().unwrap().number, number);
    }
    assert!(std::iter::from_fn(|| stuck.try_recv().ok()).map(|batch| batch.number).eq([0, 1]));
    assert_eq!((feed.published_events.get(), feed.dropped_events.get()), (5, 3));
    let since = |first| feed.since(first).iter().map(|batch| batch.number).collect::<Vec<_>>();
    assert_eq!([since(0), since(4), since(9)], [vec![2, 3, 4], vec![4], vec![]]);
}

/// What a replay socket answers to a peer that sends these bytes and no more, and why it then drops that peer.
async fn exchange(bytes: &[u8]) -> (Vec<u8>, String) {
    let (ours, mut theirs) = duplex(1 << 16);
    theirs.write_all(bytes).await.unwrap();
    theirs.shutdown().await.unwrap();
    let feed = Feed::new(&settings("ipc://events", "ipc://replay"));
    let verdict = serve(ours, Role::Replay, &feed).await.unwrap_err().to_string();
    let mut answer = Vec::new();
    theirs.read_to_end(&mut answer).await.unwrap();
    (answer, verdict)
}

fn greeting(mechanism: &[u8]) -> Vec<u8> {
    let mut greeting = [b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x01", mechanism].concat();
    greeting.resize(64, 0);
    greeting
}

fn dealer_then(bytes: &[u8]) -> Vec<u8> {
    [&greeting(b"NULL"), &b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER"[..], bytes].concat()
}

#[tokio::test]
async fn a_peer_that_breaks_a_rule_is_dropped_with_the_reason() {
    let subscriber = [&greeting(b"NULL"), &b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03SUB"[..]].concat();
    for (bytes, reason) in [
        (b"GET / HTTP/1.1\r\n\r\n".into(), "does not speak ZeroMQ's protocol"),
        (greeting(b"CURVE"), "asks for a security mechanism"),
        (subscriber, "is not a DEALER or REQ"),
        (dealer_then(b"\x02\x7f\xff\xff\xff\xff\xff\xff\xff"), "a frame of more than 4096 bytes"),
        (dealer_then(&b"\x01\x00".repeat(9)), "more than 8 frames"),
        (dealer_then(b"\x01\x00\x00\x01\x07"), "a number of 8 bytes"),
    ] {
        let (_, verdict) = exchange(&bytes).await;
        assert!(verdict.contains(reason), "{verdict}");
    }
}

#[tokio::test]
async fn a_heartbeat_is_answered() {
    let (answer, _) = exchange(&dealer_then(b"\x04\x08\x04PING\0\0x")).await;
    assert!(answer.ends_with(b"\x04\x06\x04PONGx"));
}

#[tokio::test]
async fn damaged_bytes_end_only_their_connection() {
    let good = dealer_then(b"\x04\x08\x04PING\0\0x\x01\x00\x00\x08\0\0\0\0\0\0\0\0");
    let mut rng = fastrand::Rng::with_seed(0);
    let mut refused = 0;
    for _ in 0..1000 {
        let mut bytes = good.clone();
        (0..3).for_each(|_| bytes[rng.usize(..good.len())] = rng.u8(..));
        refused += usize::from(exchange(&bytes).await.1.starts_with("it"));
    }
    assert!(refused > 300, "{refused}");
}
