//! Starts a launch's clusters one after another, and keeps several resident only when one spins on memory.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::cluster::Cluster;
use super::warp::Row;
use crate::card::CARD;
use crate::error::{Result, require};
use crate::heap::Heap;
use crate::isa::{self, Decoded};
use crate::ptx::Program;

/// After this many turns in which nothing is written, a spinning kernel must be waiting for another stream.
const SPINS_BEFORE_SLEEP: u32 = 20_000;
/// How long it may wait while no other stream does anything.
const PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 0 } else { 30 });

/// Turns in which any launch on any host thread got somewhere.
static PROGRESS: AtomicU32 = AtomicU32::new(0);

pub(crate) struct Kernel {
    pub program: Program,
    pub code: Vec<Decoded>,
    pub constants: Vec<Row>,
    pub dynamic_shared_limit: AtomicUsize,
}

impl Kernel {
    pub(crate) fn new(program: Program) -> Result<Self> {
        Ok(Self {
            code: isa::decode(&program)?,
            constants: program.constants.iter().map(|&bits| Row([bits; 32])).collect(),
            dynamic_shared_limit: (48_usize << 10).saturating_sub(program.shared_bytes).into(),
            program,
        })
    }

    /// Registers are not counted: their number is known only to the assembler, which never runs.
    pub(crate) fn blocks_per_sm(&self, threads: u32, dynamic_shared: usize) -> usize {
        let by_memory = (CARD.shared_bytes_per_block + 1024) / (self.program.shared_bytes + dynamic_shared + 1024);
        by_memory.min(2048 / threads.max(64) as usize)
    }
}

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
}

impl Launch<'_> {
    pub(crate) fn threads(&self) -> u32 {
        self.block.iter().product()
    }

    pub(crate) fn run(&self) -> Result {
        let extents = [0, 1, 2].map(|axis| self.grid[axis] / self.cluster[axis]);
        let mut unstarted = (0..extents.iter().product()).map(|index| Cluster::new(self, coordinates(index, extents)));
        let blocks = CARD.sms * self.kernel.blocks_per_sm(self.threads(), self.dynamic_shared);
        let room = (blocks / self.cluster.iter().product::<u32>() as usize).max(1);
        let mut resident = Vec::new();
        let mut stall = Stall::default();
        loop {
            if resident.len() < room {
                resident.extend(unstarted.next().transpose()?);
            }
            let before = resident.len();
            require!(before == 0 || !stall.is_hopeless(), LAUNCH_TIMEOUT, "{}", resident[0].describe_deadlock(self));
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
