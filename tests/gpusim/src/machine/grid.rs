//! Starts a launch's clusters one after another, and keeps several resident only when one spins on memory.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::cluster::Cluster;
use super::global::GlobalShadow;
use super::kernel::Kernel;
use crate::card::CARD;
use crate::error::{Result, require};
use crate::heap::Heap;
use crate::queue::Stream;

/// After this many turns in which nothing is written, a spinning kernel must be waiting for another stream.
const SPINS_BEFORE_SLEEP: u32 = 2_000;
/// How long it may wait while no other stream does anything.
const PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 2 } else { 30 });

/// Turns in which any launch on any host thread got somewhere.
static PROGRESS: AtomicU32 = AtomicU32::new(0);

pub(crate) struct Launch<'a> {
    pub kernel: &'a Kernel,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub cluster: [u32; 3],
    pub dynamic_shared: usize,
    pub params: &'a [u8],
    pub heap: Heap,
    /// Launches are numbered from 1.
    pub number: u32,
    /// For a dependent launch, the oldest launch that may still be running when this one starts.
    pub overlaps_from: Option<u32>,
    /// Whether the kernel let its dependents start before it had waited for its own predecessor.
    pub released_early: Cell<bool>,
    pub wrote_global: Cell<bool>,
    pub(super) shadow: RefCell<GlobalShadow>,
}

impl Launch<'_> {
    pub(crate) fn threads(&self) -> u32 {
        self.block.iter().product()
    }

    fn clusters(&self) -> [u32; 3] {
        [0, 1, 2].map(|axis| self.grid[axis] / self.cluster[axis])
    }

    pub(super) fn block_index(&self, cluster: u32, rank: u32) -> [u32; 3] {
        let (position, within) = (coordinates(cluster, self.clusters()), coordinates(rank, self.cluster));
        [0, 1, 2].map(|axis| position[axis] * self.cluster[axis] + within[axis])
    }

    pub(crate) fn run(&self) -> Result {
        let mut unstarted = (0..self.clusters().iter().product()).map(|number| Cluster::new(self, number));
        let blocks = CARD.sms * self.kernel.blocks_per_sm(self.threads(), self.dynamic_shared);
        let room = (blocks / self.cluster.iter().product::<u32>() as usize).max(1);
        let mut resident = Vec::new();
        let mut stall = Stall::default();
        loop {
            if resident.len() < room {
                resident.extend(unstarted.next().transpose()?);
            }
            let before = resident.len();
            require!(
                before == 0 || !stall.is_hopeless(),
                LAUNCH_TIMEOUT,
                "deadlock{}",
                resident[0].describe_waits(self)
            );
            if before == 0 {
                return Ok(());
            }
            for cluster in &mut resident {
                cluster.run(self)?;
            }
            resident.retain(|cluster| !cluster.is_finished());
            if self.wrote_global.take() || resident.len() < before {
                PROGRESS.fetch_add(1, Relaxed);
                stall = Stall::default();
            }
        }
    }
}

#[derive(Default)]
struct Stall {
    spins: u32,
    /// The last value of `PROGRESS`, and when it was first seen.
    seen: Option<(u32, Instant)>,
}

impl Stall {
    fn is_hopeless(&mut self) -> bool {
        self.spins += 1;
        if self.spins < SPINS_BEFORE_SLEEP {
            return false;
        }
        Stream::start_idle_streams();
        std::thread::sleep(Duration::from_millis(1));
        let progress = PROGRESS.load(Relaxed);
        self.seen.take_if(|(seen, _)| *seen != progress);
        self.seen.get_or_insert((progress, Instant::now())).1.elapsed() >= PATIENCE
    }
}

/// The x, y and z of a linear index.
pub(super) fn coordinates(index: u32, [x, y, _]: [u32; 3]) -> [u32; 3] {
    [index % x, index / x % y, index / (x * y)]
}
