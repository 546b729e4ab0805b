//! The fan-out executor over fake ranks, in one process and on two nodes over loopback.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use octavo_distributed::{Cluster, FanOut, HostGroup, NodeSettings};
use octavo_protocol::{DeviceError, Executor, Step, TokenId};

use crate::FakeRank;

const DEADLINE: Duration = Duration::from_secs(60);
/// Long enough that a rank which pauses for it answers after the others.
const PAUSE: Duration = Duration::from_millis(50);

type Start = Box<dyn FnOnce() -> Result<FakeRank, DeviceError> + Send>;

fn fan_out(ranks: impl IntoIterator<Item = FakeRank>) -> FanOut {
    FanOut::spawn(ranks.into_iter().map(|rank| move || Ok(rank)).enumerate().collect()).unwrap()
}

fn start_error(starts: [Start; 2]) -> String {
    FanOut::spawn(starts.into_iter().enumerate().collect()).err().unwrap().0
}

fn step(executor: &mut FanOut) -> Result<TokenId, String> {
    let outputs = executor.submit(&Step::default()).and_then(|()| executor.collect(DEADLINE));
    outputs.map(|rows| rows[0].sampled[0].id).map_err(|error| error.0)
}

#[test]
fn ranks_that_agree_give_their_token_and_the_least_capacity() {
    let mut ranks = fan_out([9, 4, 6].map(|pages| FakeRank::new(pages, 7)));
    assert_eq!(ranks.capacity().pages, 4);
    assert_eq!(step(&mut ranks), Ok(7));
}

#[test]
fn one_rank_with_another_token_fails_the_step() {
    let mut ranks = fan_out([7, 7, 3].map(|token| FakeRank::new(1, token)));
    assert!(step(&mut ranks).unwrap_err().contains("the ranks drew different tokens"));
}

#[test]
fn groups_give_their_own_rows_in_order_and_each_must_agree() {
    let tokens = |tokens: [TokenId; 6]| {
        let mut ranks = fan_out(tokens.map(|token| FakeRank::new(1, token))).in_groups_of(2);
        let outputs = ranks.submit(&Step::default()).and_then(|()| ranks.collect(DEADLINE));
        outputs.map(|rows| Vec::from_iter(rows.iter().map(|row| row.sampled[0].id))).map_err(|error| error.0)
    };
    assert_eq!(tokens([7, 7, 3, 3, 5, 5]), Ok(vec![7, 3, 5]));
    assert!(tokens([7, 7, 3, 4, 5, 5]).unwrap_err().contains("the ranks drew different tokens"));
}

#[test]
fn submit_returns_only_when_the_slowest_rank_has_queued_the_step() {
    let queued = Arc::new(AtomicUsize::new(0));
    let mut ranks = fan_out([Duration::ZERO, PAUSE].map(|pause| {
        let queued = queued.clone();
        FakeRank::submitting(move || {
            thread::sleep(pause);
            queued.fetch_add(1, Ordering::SeqCst);
            Ok(())
        })
    }));
    ranks.submit(&Step::default()).unwrap();
    assert_eq!(queued.load(Ordering::SeqCst), 2);
}

#[test]
fn a_rank_s_error_is_reported_even_if_its_consequence_comes_first() {
    let [waiting, failing] = HostGroup::connect(2, None).try_into().ok().unwrap();
    let error = start_error([
        Box::new(move || Ok(waiting.meet().map(|()| FakeRank::new(1, 0))?)),
        Box::new(move || {
            drop(failing);
            thread::sleep(PAUSE);
            Err(DeviceError("out of memory".into()))
        }),
    ]);
    assert_eq!(error, "rank 1: out of memory");
}

#[test]
fn a_failure_is_reported_while_another_rank_still_waits_for_it_and_stays() {
    let [waiting, failing] = HostGroup::connect(2, None).try_into().ok().unwrap();
    let mut ranks = fan_out([
        FakeRank::submitting(move || Ok(waiting.meet()?)),
        FakeRank::submitting(move || {
            let _still_connected = &failing;
            Err(DeviceError("a kernel trapped".into()))
        }),
    ]);
    assert_eq!(step(&mut ranks).unwrap_err(), "a kernel trapped");
    assert_eq!(ranks.collect(DEADLINE).unwrap_err().0, "a kernel trapped");
}

#[test]
fn a_panic_becomes_an_error_with_its_message() {
    let error = start_error([Box::new(|| Ok(FakeRank::new(1, 0))), Box::new(|| panic!("at the start"))]);
    assert_eq!(error, "rank 1 has panicked: at the start");
    let mut ranks = fan_out([FakeRank::submitting(|| panic!("in a step"))]);
    assert_eq!(step(&mut ranks).unwrap_err(), "rank 0 has panicked: in a step");
}

/// Runs two steps on two nodes, whose ranks draw the given tokens. Gives the pages that node 0 may use, and the error
/// with which node 1 ends.
fn two_nodes(tokens: [TokenId; 2]) -> (usize, String) {
    let master_port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let join = move |node_rank| {
        let master_addr = "127.0.0.1".into();
        let settings = NodeSettings { nnodes: 2, node_rank, master_addr, master_port, timeout: DEADLINE };
        let cluster = Cluster::new(settings, || ());
        cluster.join().unwrap();
        cluster
    };
    let follower = thread::spawn(move || join(1).follow(&mut FakeRank::new(3, tokens[1]), DEADLINE, || ()));
    let cluster = join(0);
    let mut ranks = cluster.lead(fan_out([FakeRank::new(5, tokens[0])])).unwrap();
    for _ in 0..2 {
        assert_eq!(step(&mut ranks), Ok(tokens[0]));
    }
    cluster.leave(None);
    (ranks.capacity().pages, follower.join().unwrap().unwrap_err().0)
}

#[test]
fn a_follower_limits_the_capacity_and_runs_until_node_0_stops() {
    assert_eq!(two_nodes([7, 7]), (3, "node 0 has stopped".into()));
}

#[test]
fn a_follower_with_other_tokens_stops_one_step_later() {
    assert_eq!(two_nodes([7, 2]).1, "this node and node 0 drew different tokens");
}
