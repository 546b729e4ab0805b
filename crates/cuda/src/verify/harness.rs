//! Puts a case on a GPU, for its error or for its time.

use std::sync::Arc;
use std::time::Duration;

use octavo_resolver::Card;
use rayon::prelude::*;

use super::compiling::Compiling;
use super::readback::KeptWeights;
use super::{Case, Fixture, ROW_ERROR_LIMIT, Readback};
use crate::driver::Memory;
use crate::driver::{Event, Gpu, Kernels};
use crate::driver::{Kernel, Launch};
use crate::error::{Error, Result};
use crate::ops::queue::WorkspaceSize;

/// A timed case is copied until its data is several times any L2 cache.
const ROTATED_BYTES: usize = 200 << 20;
const MAX_COPIES: usize = 32;
/// A graph repeats a case until it has run for about this long, which hides the graph's own launch.
const GRAPH_BYTES: usize = 2 << 30;
const MAX_RUNS: usize = 128;
const REPLAYS: usize = 5;

type Build<'a, R> = &'a dyn Fn(&mut Fixture) -> Result<R>;

/// What a case does, found with no GPU.
pub(crate) struct DryRun<R> {
    pub(crate) launches: Vec<Launch>,
    pub(crate) result: R,
    needs: WorkspaceSize,
}

pub(crate) fn rehearse<R>(card: &Card, build: Build<R>) -> Result<DryRun<R>> {
    let mut fixture = Fixture::new(card, Memory::dry(), WorkspaceSize::default(), 0)?;
    let result = build(&mut fixture)?;
    Ok(DryRun { needs: fixture.queue.needs(), launches: [fixture.setup, fixture.queue.launches].concat(), result })
}

pub(crate) struct Harness {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) kernels: Kernels,
    kept_weights: KeptWeights,
}

/// Launches whose inputs are on the GPU.
pub(crate) struct Staged<R> {
    pub(crate) launches: Vec<Launch>,
    pub(crate) result: R,
    _memory: Memory,
}

impl Harness {
    pub(crate) fn new(gpu: Arc<Gpu>) -> Result<Self> {
        Ok(Self { kernels: Kernels::new(&gpu)?, gpu, kept_weights: KeptWeights::default() })
    }

    /// Fills the cache on every core. A kernel that does not compile fails its own cases later.
    pub(crate) fn compile_ahead(&self, cases: &[Case]) -> Result<()> {
        let launches = self.launches_of(cases)?;
        Compiling::during(&self.gpu.card, launches.iter().flatten(), |compiling| {
            launches.iter().for_each(|launches| drop(compiling.wait_for(launches)));
            Ok(())
        })
    }

    pub(crate) fn launches_of(&self, cases: &[Case]) -> Result<Vec<Vec<Launch>>> {
        let card = &self.gpu.card;
        cases.par_iter().map(|case| Ok(rehearse(card, &case.build)?.launches)).collect()
    }

    pub(crate) fn check(&mut self, case: &Case) -> Result<f32> {
        let staged = self.stage(&case.build, 0)?;
        self.kernels.run(&staged.launches)?;
        self.gpu.stream().finish()?;
        match (staged.result.judge)(&self.reader())? {
            error if error <= ROW_ERROR_LIMIT => Ok(error),
            error => Err(Error::Wrong(format!("a row is {:.2}% from the reference", 100.0 * error))),
        }
    }

    pub(crate) fn reader(&self) -> Readback<'_> {
        Readback(self.gpu.stream(), &self.kept_weights)
    }

    /// The time of one run, in a graph of runs that follow each other as a model's layers do.
    pub(crate) fn time(&mut self, case: &Case) -> Result<Duration> {
        let mut copies = vec![self.stage(&case.build, 0)?];
        let work = copies[0].result.work;
        for seed in 1..ROTATED_BYTES.div_ceil(work.bytes.max(1)).min(MAX_COPIES) {
            copies.push(self.stage(&case.build, seed as u64)?);
        }
        // Tensor cores do some hundreds of operations in the time that a byte takes to read.
        let cost_in_bytes = work.bytes.max((work.fp8_flops + work.bf16_flops) / 256).max(1);
        let runs = GRAPH_BYTES.div_ceil(cost_in_bytes).min(MAX_RUNS).next_multiple_of(copies.len());
        let launches: Vec<_> = copies.iter().cycle().take(runs).flat_map(|copy| copy.launches.clone()).collect();
        Ok(self.time_launches(&launches)? / runs as u32)
    }

    /// The median of a few replays of their graph.
    pub(crate) fn time_launches(&self, launches: &[Launch]) -> Result<Duration> {
        let graph = self.kernels.capture(launches)?;
        let marks = (0..=REPLAYS).map(|_| Event::timed()).collect::<Result<Vec<_>>>()?;
        for mark in &marks {
            graph.replay()?;
            self.gpu.stream().record(mark)?;
        }
        self.gpu.stream().finish()?;
        let mut times = marks.windows(2).map(|pair| pair[1].since(&pair[0])).collect::<Result<Vec<_>>>()?;
        times.sort();
        Ok(times[REPLAYS / 2])
    }

    /// Compiles what `build` launches, and runs its set-up.
    pub(crate) fn stage<R>(&mut self, build: Build<R>, seed: u64) -> Result<Staged<R>> {
        let dry_run = rehearse(&self.gpu.card, build)?;
        self.kernels.prepare(&dry_run.launches)?;
        let mut fixture = Fixture::new(&self.gpu.card, Memory::on(&self.gpu), dry_run.needs, seed)?;
        let result = build(&mut fixture)?;
        self.gpu.stream().write(fixture.queue.tables_start(), &fixture.queue.tables)?;
        self.kernels.run(&fixture.setup)?;
        // Kernels read weights ahead of their inputs, so the set-up must have ended.
        self.gpu.stream().finish()?;
        Ok(Staged { launches: fixture.queue.launches, result, _memory: fixture.memory })
    }

    /// Bytes read a second.
    pub(crate) fn bandwidth(&mut self) -> Result<f64> {
        const BLOCK_BYTES: usize = 32 << 10;
        let bytes = (self.gpu.free_bytes()? / 2).min(GRAPH_BYTES) / BLOCK_BYTES * BLOCK_BYTES;
        let read_everything = |fixture: &mut Fixture| {
            let (data, sink) = (fixture.random_floats(bytes / 4, 1.0)?, fixture.poisoned::<u32>(1)?);
            let kernel = Kernel::new("verify/read_memory.cu").with("BLOCK_BYTES", BLOCK_BYTES);
            fixture.queue.push(kernel.launch([bytes / BLOCK_BYTES, 1, 1], 256).in_order().ptr(data).ptr(sink));
            Ok(())
        };
        let staged = self.stage(&read_everything, 0)?;
        Ok(bytes as f64 / self.time_launches(&staged.launches)?.as_secs_f64())
    }
}
