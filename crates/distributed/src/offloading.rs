//! Gives one rank's executor a host pool, whose pages move on threads of their own, so that no step waits for them.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use octavo_protocol::{
    Capacity, DeviceError, Direction, Executor, HostRegion, PageCopy, RowMasks, RowOutput, Step, Transfer, TransferEnd,
};

use crate::catch_panic;

/// Moves pages between one rank's KV cache and its host pool.
pub trait PageMover: Send + 'static {
    /// Returns once the pages have arrived.
    fn copy(&mut self, direction: Direction, copies: &[PageCopy]) -> Result<(), DeviceError>;
}

/// One rank's use of a host pool.
#[derive(Clone, Copy, Debug)]
pub struct PoolShare {
    pub rank: usize,
    pub dp_rank: usize,
    pub host_pages: usize,
    /// Ranks that share a pool all load from it, and take turns to store. This one has turn `turn` of `sharers`.
    pub turn: usize,
    pub sharers: usize,
}

type Report = Result<TransferEnd, DeviceError>;

pub struct Offloading<E> {
    /// Ahead of the executor, so that the copies have ended before its memory is freed.
    loads: Lane,
    stores: Lane,
    reports: Receiver<Report>,
    share: PoolShare,
    region: HostRegion,
    executor: E,
}

impl<E: Executor> Offloading<E> {
    /// Takes a mover for each direction, so that a load, which a request waits for, never queues behind a store.
    pub fn new(
        executor: E,
        share: PoolShare,
        region: HostRegion,
        [loads, stores]: [impl PageMover; 2],
    ) -> Result<Self, DeviceError> {
        let (report, reports) = channel();
        let loads = Lane::start("loads", share.rank, loads, report.clone())?;
        let stores = Lane::start("stores", share.rank, stores, report)?;
        Ok(Self { loads, stores, reports, share, region, executor })
    }
}

impl<E: Executor> Executor for Offloading<E> {
    fn capacity(&self) -> Capacity {
        Capacity { host_pages: self.share.host_pages, ..self.executor.capacity() }
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.executor.submit(step)
    }

    fn supply_masks(&mut self, masks: &[RowMasks]) -> Result<(), DeviceError> {
        self.executor.supply_masks(masks)
    }

    fn collect(&mut self, deadline: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        self.executor.collect(deadline)
    }

    fn transfer(&mut self, transfers: &[Transfer]) -> Result<Vec<TransferEnd>, DeviceError> {
        let PoolShare { dp_rank, turn, sharers, .. } = self.share;
        let mut not_its_own = Vec::new();
        for transfer in transfers {
            match (transfer.id.dp_rank == dp_rank, transfer.direction) {
                (true, Direction::Load) => self.loads.send(transfer),
                (true, Direction::Store) if transfer.id.number as usize % sharers == turn => self.stores.send(transfer),
                _ => not_its_own.push(Ok(TransferEnd { id: transfer.id, succeeded: true })),
            }
        }
        self.reports.try_iter().chain(not_its_own).collect()
    }

    /// The first of those that share a pool speaks for it.
    fn host_regions(&self) -> Vec<HostRegion> {
        Vec::from_iter((self.share.turn == 0).then(|| self.region.clone()))
    }
}

/// A thread that runs transfers one after another. Dropping it waits for those that it has been sent.
struct Lane(Option<(Sender<Transfer>, JoinHandle<()>)>);

impl Lane {
    fn start(name: &str, rank: usize, mut mover: impl PageMover, report: Sender<Report>) -> Result<Self, DeviceError> {
        let (transfers, queued) = channel();
        let run = move || {
            for Transfer { id, direction, copies } in queued {
                let outcome = catch_panic(rank, || mover.copy(direction, &copies));
                let has_failed = outcome.is_err();
                if report.send(outcome.map(|()| TransferEnd { id, succeeded: true })).is_err() || has_failed {
                    return;
                }
            }
        };
        let thread = std::thread::Builder::new().name(format!("kv-{name}-{rank}")).spawn(run);
        let thread = thread.map_err(|error| DeviceError(format!("cannot start a thread for KV {name}: {error}")))?;
        Ok(Self(Some((transfers, thread))))
    }

    fn send(&self, transfer: &Transfer) {
        // A thread that has stopped has reported why.
        self.0.iter().for_each(|(transfers, _)| drop(transfers.send(transfer.clone())));
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if let Some((transfers, thread)) = self.0.take() {
            drop(transfers);
            drop(thread.join());
        }
    }
}
