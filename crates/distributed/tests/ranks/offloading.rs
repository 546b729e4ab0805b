//! Transfers on ranks that share a pool, and on ranks that do not, behind one `FanOut`.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use octavo_distributed::{FanOut, Offloading, PageMover, PoolShare};
use octavo_protocol::{
    DeviceError, Direction, Executor, HostRegion, PageCopy, Step, Transfer, TransferEnd, TransferId,
};

use crate::FakeRank;

type Outcome = Result<(), DeviceError>;

/// Says that it has been called. Rank 1's loads then wait to be told how they end.
#[derive(Clone)]
struct Mover {
    rank: usize,
    calls: Sender<(usize, Direction)>,
    outcomes: Arc<Mutex<Receiver<Outcome>>>,
}

impl PageMover for Mover {
    fn copy(&mut self, direction: Direction, _: &[PageCopy]) -> Outcome {
        self.calls.send((self.rank, direction)).unwrap();
        match (self.rank, direction) {
            (1, Direction::Load) => self.outcomes.lock().unwrap().recv().unwrap(),
            _ => Ok(()),
        }
    }
}

/// Two data-parallel ranks, each of two ranks that share a pool.
fn start() -> (FanOut, Receiver<(usize, Direction)>, Sender<Outcome>) {
    let ((calls, called), (decide, outcomes)) = (channel(), channel());
    let outcomes = Arc::new(Mutex::new(outcomes));
    let rank = |rank| {
        let mover = Mover { rank, calls: calls.clone(), outcomes: outcomes.clone() };
        let share = PoolShare { rank, dp_rank: rank / 2, host_pages: 4, turn: rank % 2, sharers: 2 };
        let region = HostRegion { dp_rank: share.dp_rank, address: rank, page_bytes: 1, owner: Arc::new(()) };
        (rank, move || Offloading::new(FakeRank::new(1, 0), share, region, [mover.clone(), mover]))
    };
    (FanOut::spawn((0..4).map(rank).collect()).unwrap(), called, decide)
}

fn transfer(number: u64, dp_rank: usize, direction: Direction) -> Transfer {
    Transfer { id: TransferId { number, dp_rank }, direction, copies: vec![PageCopy { page: 0, host_page: 3 }] }
}

fn next_ends(ranks: &mut FanOut, mut new: &[Transfer]) -> Result<Vec<TransferEnd>, DeviceError> {
    loop {
        match ranks.transfer(std::mem::take(&mut new))? {
            ends if ends.is_empty() => std::thread::yield_now(),
            ends => return Ok(ends),
        }
    }
}

#[test]
fn ranks_that_share_a_pool_take_turns_to_store() {
    let (mut ranks, called, _) = start();
    for (number, dp_rank, rank) in [(0, 0, 0), (1, 0, 1), (0, 1, 2), (1, 1, 3)] {
        let store = [transfer(number, dp_rank, Direction::Store)];
        assert_eq!(next_ends(&mut ranks, &store).unwrap(), [TransferEnd { id: store[0].id, succeeded: true }]);
        assert_eq!(Vec::from_iter(called.try_iter()), [(rank, Direction::Store)]);
    }
}

#[test]
fn a_load_ends_with_its_slowest_rank_and_holds_up_neither_steps_nor_stores() {
    let (mut ranks, called, decide) = start();
    let both = [transfer(0, 0, Direction::Load), transfer(1, 0, Direction::Store)];
    assert_eq!(next_ends(&mut ranks, &both).unwrap(), [TransferEnd { id: both[1].id, succeeded: true }]);
    let calls = Vec::from_iter(called.iter().take(3));
    assert!(calls.contains(&(0, Direction::Load)) && calls.contains(&(1, Direction::Load)));
    ranks.submit(&Step::default()).and_then(|()| ranks.collect(Duration::MAX)).unwrap();
    assert_eq!(ranks.transfer(&[]).unwrap(), []);

    decide.send(Ok(())).unwrap();
    assert_eq!(next_ends(&mut ranks, &[]).unwrap(), [TransferEnd { id: both[0].id, succeeded: true }]);
}

#[test]
fn a_device_that_fails_in_a_copy_says_why() {
    let (mut ranks, _called, decide) = start();
    decide.send(Err(DeviceError("the card is gone".into()))).unwrap();
    assert_eq!(next_ends(&mut ranks, &[transfer(0, 0, Direction::Load)]).unwrap_err().0, "the card is gone");
}

#[test]
fn each_pool_is_listed_once_in_the_order_of_the_ranks() {
    let regions = start().0.host_regions();
    assert_eq!(Vec::from_iter(regions.iter().map(|region| (region.dp_rank, region.address))), [(0, 0), (1, 2)]);
}
