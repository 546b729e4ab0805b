//! Puts a case on a GPU, for its error or for its time.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use octavo_resolver::Card;
use rayon::prelude::*;

use super::{Case, Expectation, Fixture, Readback, within_limit};
use crate::driver::{Event, Gpu, Kernel, Launch, Launcher, Memory, Pinned};
use crate::error::Result;
use crate::jit::{CompilePool, Compiler};
use crate::ops::queue::WorkspaceSize;

/// A timed case is copied until its data is several times any L2 cache.
const ROTATED_BYTES: usize = 200 << 20;
const MAX_COPIES: usize = 32;
/// A CUDA graph repeats a case until it has moved about this much, which hides the graph's own launch.
const GRAPH_BYTES: usize = 2 << 30;
const MAX_RUNS: usize = 128;
const REPLAYS: usize = 5;
/// A run this long hides its launch and outlasts L2 by itself.
const LONG_RUN: Duration = Duration::from_millis(1);

type Build<'a, R> = &'a dyn Fn(&mut Fixture) -> Result<R>;

/// What a case does, found with no GPU.
pub(crate) struct DryRun<R> {
    /// Those of its set-up too.
    pub(crate) launches: Vec<Launch>,
    pub(super) result: R,
    workspace_size: WorkspaceSize,
}

pub(crate) fn dry_run<R>(card: &Card, build: Build<R>) -> Result<DryRun<R>> {
    let mut fixture = Fixture::new(card, Memory::dry(), WorkspaceSize::default(), 0)?;
    let result = build(&mut fixture)?;
    let workspace_size = fixture.queue.needs();
    Ok(DryRun { launches: [fixture.setup, fixture.queue.launches].concat(), result, workspace_size })
}

pub(crate) struct Harness {
    pub(crate) gpu: Arc<Gpu>,
    pub(super) launcher: Launcher,
    compiler: Compiler,
    readback_slab: RefCell<Option<Pinned>>,
}

/// Launches whose inputs are on the GPU.
pub(crate) struct Staged<R> {
    pub(crate) launches: Vec<Launch>,
    pub(crate) result: R,
    _memory: Memory,
}

impl Harness {
    pub(crate) fn new(gpu: Arc<Gpu>) -> Result<Self> {
        let compiler = Compiler::new(gpu.card.hardware())?;
        compiler.ensure_suits(gpu.card.hardware())?;
        Ok(Self { launcher: Launcher::new(&gpu), gpu, compiler, readback_slab: RefCell::default() })
    }

    /// For a worker process, whose rank may have only `sms` of its card's SMs.
    pub(crate) fn on_share_of(device: usize, sms: usize) -> Result<Self> {
        let mut gpu = Gpu::open(device)?;
        Arc::get_mut(&mut gpu).expect("the GPU has just been opened").card.sms = sms;
        Self::new(gpu)
    }

    /// Compiles and loads whichever of the launches' kernels are new.
    pub(crate) fn load(&mut self, launches: &[Launch]) -> Result<()> {
        self.compiler.load(&mut self.launcher, launches)
    }

    /// Fills the kernel cache on every core. A kernel that does not compile fails its own cases later.
    pub(crate) fn compile_ahead(&self, cases: &[Case]) -> Result<()> {
        let launches = self.launches_of(cases)?;
        CompilePool::during(&self.gpu.card, launches.iter().flatten(), |pool| {
            launches.iter().for_each(|launches| drop(pool.wait_for(launches)));
            Ok(())
        })
    }

    pub(super) fn launches_of(&self, cases: &[Case]) -> Result<Vec<Vec<Launch>>> {
        let card = &self.gpu.card;
        cases.par_iter().map(|case| Ok(dry_run(card, &case.build)?.launches)).collect()
    }

    /// The worst sampled row's error, if it is within the limit.
    pub(crate) fn check(&mut self, case: &Case) -> Result<f32> {
        let staged = self.stage(&case.build, 0)?;
        self.launcher.run(&staged.launches)?;
        self.gpu.stream().finish()?;
        within_limit((staged.result.judge)(&self.reader())?)
    }

    pub(super) fn reader(&self) -> Readback<'_> {
        Readback { gpu: &self.gpu, slab: &self.readback_slab }
    }

    /// The time of one run, in a CUDA graph of runs that follow each other as a model's layers do.
    pub(crate) fn time(&mut self, case: &Case) -> Result<Duration> {
        let first = self.stage(&case.build, 0)?;
        self.time_copies(case, first)
    }

    fn time_copies(&mut self, case: &Case, first: Staged<Expectation>) -> Result<Duration> {
        let mut copies = vec![first];
        let cost = copies[0].result.cost;
        for seed in 1..ROTATED_BYTES.div_ceil(cost.bytes.max(1)).min(MAX_COPIES) {
            copies.push(self.stage(&case.build, seed as u64)?);
        }
        // Tensor cores do some hundreds of operations in the time that a byte takes to read.
        let cost_in_bytes = cost.bytes.max((cost.fp8_flops + cost.bf16_flops) / 256).max(1);
        let runs = GRAPH_BYTES.div_ceil(cost_in_bytes).min(MAX_RUNS).next_multiple_of(copies.len());
        let launches: Vec<_> = copies.iter().cycle().take(runs).flat_map(|copy| copy.launches.clone()).collect();
        Ok(self.time_launches(&launches)? / runs as u32)
    }

    /// As [`Self::time`], but a run that proves long is not repeated, so a very slow kernel costs little.
    pub(crate) fn time_briefly(&mut self, case: &Case) -> Result<Duration> {
        let staged = self.stage(&case.build, 0)?;
        let alone = self.time_launches(&staged.launches)?;
        if alone >= LONG_RUN { Ok(alone) } else { self.time_copies(case, staged) }
    }

    /// The median of a few replays of the launches as one CUDA graph.
    pub(crate) fn time_launches(&self, launches: &[Launch]) -> Result<Duration> {
        let graph = self.launcher.capture(launches)?;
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

    /// The time of each part of one run. The launches are queued behind a replay, so that none waits for the host.
    pub(crate) fn time_each(&self, parts: &[&[Launch]]) -> Result<Vec<Duration>> {
        let graph = self.launcher.capture(&parts.concat())?;
        let marks = (0..=parts.len()).map(|_| Event::timed()).collect::<Result<Vec<_>>>()?;
        graph.replay()?;
        self.gpu.stream().record(&marks[0])?;
        for (part, mark) in parts.iter().zip(&marks[1..]) {
            self.launcher.run(part)?;
            self.gpu.stream().record(mark)?;
        }
        self.gpu.stream().finish()?;
        marks.windows(2).map(|pair| pair[1].since(&pair[0])).collect()
    }

    /// Compiles what `build` launches, and runs its set-up.
    pub(crate) fn stage<R>(&mut self, build: Build<R>, seed: u64) -> Result<Staged<R>> {
        let dry = dry_run(&self.gpu.card, build)?;
        self.load(&dry.launches)?;
        let mut fixture = Fixture::new(&self.gpu.card, Memory::on(&self.gpu), dry.workspace_size, seed)?;
        let result = build(&mut fixture)?;
        self.gpu.stream().write(fixture.queue.tables_start(), &fixture.queue.tables)?;
        self.launcher.run(&fixture.setup)?;
        // Under PDL kernels read weights ahead of their inputs, so the set-up must have ended.
        self.gpu.stream().finish()?;
        Ok(Staged { launches: fixture.queue.launches, result, _memory: fixture.memory })
    }

    /// The bytes a second at which a kernel that does nothing else reads the GPU's memory.
    pub(super) fn bandwidth(&mut self) -> Result<f64> {
        const BLOCK_BYTES: usize = 32 << 10;
        let bytes = (self.gpu.free_bytes()? / 2).min(GRAPH_BYTES) / BLOCK_BYTES * BLOCK_BYTES;
        let read_everything = |fixture: &mut Fixture| {
            let data = fixture.random_floats(bytes / 4, 1.0)?;
            let sink = fixture.poisoned::<u32>(1)?;
            let kernel = Kernel::new("verify/read_memory.cu").with("BLOCK_BYTES", BLOCK_BYTES);
            fixture.queue.push(kernel.launch([bytes / BLOCK_BYTES, 1, 1], 256).in_order().ptr(data).ptr(sink));
            Ok(())
        };
        let staged = self.stage(&read_everything, 0)?;
        Ok(bytes as f64 / self.time_launches(&staged.launches)?.as_secs_f64())
    }
}
