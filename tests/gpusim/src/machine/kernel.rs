//! A loaded kernel, and a call of it with its limits.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use super::grid::Launch;
use super::warp::Row;
use crate::card::CARD;
use crate::error::{Result, require};
use crate::heap::Heap;
use crate::isa::{self, Decoded};
use crate::ptx::Program;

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

#[derive(Clone)]
pub(crate) struct KernelCall {
    pub kernel: &'static Kernel,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub cluster: [u32; 3],
    pub dynamic_shared: usize,
    pub params: Vec<u8>,
    pub is_dependent: bool,
}

impl KernelCall {
    pub(crate) fn check(&self) -> Result {
        let Self { kernel, grid, block, cluster, dynamic_shared, .. } = self;
        let name = &kernel.program.name;
        let within = |extents: &[u32; 3], most: [u32; 3]| (0..3).all(|axis| (1..=most[axis]).contains(&extents[axis]));
        require!(within(grid, [i32::MAX as u32, 65535, 65535]), INVALID_VALUE, "{name}: a grid of {grid:?}");
        let most = kernel.program.max_threads.unwrap_or(1024);
        let block_fits = within(block, [1024, 1024, 64]) && block.iter().product::<u32>() <= most;
        require!(block_fits, INVALID_VALUE, "{name}: a block of {block:?}, with a limit of {most} threads");
        let most = kernel.dynamic_shared_limit.load(Relaxed);
        require!(*dynamic_shared <= most, INVALID_VALUE, "{name}: {dynamic_shared} shared bytes, over its {most}");
        let most = if CARD.capability >= 90 { 8 } else { 1 };
        let cluster_fits = within(cluster, [most; 3]) && cluster.iter().product::<u32>() <= most;
        let divides = cluster_fits && (0..3).all(|axis| grid[axis] % cluster[axis] == 0);
        require!(divides, INVALID_VALUE, "{name}: clusters of {cluster:?} in a grid of {grid:?}");
        let agrees = kernel.program.cluster.is_none_or(|compiled| compiled == *cluster);
        require!(agrees, INVALID_VALUE, "{name}: it was compiled for other clusters than {cluster:?}");
        require!(!self.is_dependent || CARD.capability >= 90, NOT_SUPPORTED, "{name}: dependent launch needs sm_90");
        Ok(())
    }

    /// Takes the oldest launch that may still be running when this one is let start, and returns the same for the next.
    pub(crate) fn run(&self, overlap: Option<u32>) -> Result<u32> {
        static LAUNCHES: AtomicU32 = AtomicU32::new(1);
        let &Self { kernel, grid, block, cluster, dynamic_shared, .. } = self;
        let number = LAUNCHES.fetch_add(1, Relaxed);
        let started = Instant::now();
        let launch = Launch {
            kernel,
            grid,
            block,
            cluster,
            dynamic_shared,
            params: &self.params,
            heap: Heap::now(),
            number,
            overlaps_from: self.is_dependent.then_some(overlap.unwrap_or(number)),
            released_early: false.into(),
            wrote_global: false.into(),
            shadow: Default::default(),
        };
        let title = || format!("{}<<<{grid:?}, {block:?}, {dynamic_shared}>>>", kernel.program.name);
        launch.run().map_err(|mut fault| {
            fault.message = format!("{}: {}", title(), fault.message);
            fault
        })?;
        if CARD.logs_launches {
            eprintln!("gpusim: {:9.3} ms {}", 1e3 * started.elapsed().as_secs_f64(), title());
        }
        Ok(launch.overlaps_from.filter(|_| launch.released_early.get()).unwrap_or(number))
    }
}
