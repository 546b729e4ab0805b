//! Runs cases on a GPU, for their error or for their time.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use octavo_resolver::Card;
use rayon::prelude::*;

use super::{Case, ROW_ERROR_LIMIT, Reader, Scene, Size, Trial, Work, cases};
use crate::driver::{Event, Gpu, Graph, Kernels};
use crate::error::{Error, Result};
use crate::launch::Launch;
use crate::memory::Memory;
use crate::queue::Needs;

/// A timed case is copied until its data is several times any L2 cache.
const ROTATED_BYTES: usize = 200 << 20;
const MAX_COPIES: usize = 32;
const RUNS_IN_GRAPH: usize = 8;
const REPLAYS: usize = 5;

#[derive(Clone, Debug, Default)]
pub struct CheckOptions {
    pub device: usize,
    /// Only the cases whose names hold one of these; all of them when empty.
    pub only: Vec<String>,
    /// Only a mini model's shapes.
    pub small: bool,
    /// Cases to pass over. After a trap the GPU is lost to this process, and another can go on from there.
    pub skip: usize,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome {
    pub name: String,
    /// The worst sampled row's error, which is within the limit; or what went wrong.
    pub result: Result<f32>,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct Timing {
    pub name: String,
    pub time: Result<Duration>,
    pub bytes: usize,
    pub fp8_flops: usize,
    pub bf16_flops: usize,
}

/// Checks kernels against the reference. Fails, after reporting the case at fault, if the GPU is lost.
pub fn check_kernels(options: &CheckOptions, mut report: impl FnMut(Outcome)) -> Result<()> {
    let (mut bench, cases) = select(options, |case| !options.small || case.size == Size::Small)?;
    for case in cases {
        report(Outcome { result: bench.check(&case), name: case.name });
        bench.gpu.stream().finish()?;
    }
    Ok(())
}

/// Times kernels at real models' shapes. Fails, after reporting the case at fault, if the GPU is lost.
pub fn time_kernels(options: &CheckOptions, mut report: impl FnMut(Timing)) -> Result<()> {
    let (mut bench, cases) = select(options, |case| case.size == Size::Timed)?;
    for case in cases {
        let Work { bytes, fp8_flops, bf16_flops } = rehearse(&bench.gpu.card, &case)?.work;
        report(Timing { time: bench.time(&case), name: case.name, bytes, fp8_flops, bf16_flops });
        bench.gpu.stream().finish()?;
    }
    Ok(())
}

fn select(options: &CheckOptions, wanted: impl Fn(&Case) -> bool) -> Result<(Bench, Vec<Case>)> {
    let bench = Bench::new(Gpu::open(options.device)?)?;
    let named = |case: &Case| options.only.is_empty() || options.only.iter().any(|part| case.name.contains(part));
    let cases = cases(&bench.gpu.card).into_iter().filter(|case| named(case) && wanted(case));
    let cases: Vec<_> = cases.skip(options.skip).collect();
    bench.compile_ahead(&cases)?;
    Ok((bench, cases))
}

/// What a case does, found with no GPU.
pub(super) struct Rehearsal {
    pub(super) launches: Vec<Launch>,
    needs: Needs,
    work: Work,
}

pub(super) fn rehearse(card: &Card, case: &Case) -> Result<Rehearsal> {
    let mut scene = Scene::new(card, Memory::dry(), Needs::default(), 0)?;
    let work = (case.build)(&mut scene)?.work;
    Ok(Rehearsal { needs: scene.queue.needs(), launches: [scene.setup, scene.queue.launches].concat(), work })
}

pub(crate) struct Bench {
    pub(crate) gpu: Arc<Gpu>,
    kernels: Kernels,
}

/// A case whose inputs are on the GPU.
struct Staged {
    launches: Vec<Launch>,
    trial: Trial,
    _memory: Memory,
}

impl Bench {
    pub(crate) fn new(gpu: Arc<Gpu>) -> Result<Self> {
        Ok(Self { kernels: Kernels::new(&gpu)?, gpu })
    }

    /// Fills the cache on every core. A kernel that does not compile fails its own cases later.
    pub(crate) fn compile_ahead(&self, cases: &[Case]) -> Result<()> {
        let (card, compiler) = (&self.gpu.card, &self.kernels.compiler);
        let rehearsals = cases.par_iter().map(|case| rehearse(card, case)).collect::<Result<Vec<_>>>()?;
        let kernels: HashSet<_> = rehearsals.iter().flat_map(|r| &r.launches).map(|launch| &launch.kernel).collect();
        Vec::from_iter(kernels).par_iter().with_max_len(1).for_each(|kernel| drop(compiler.cubin(kernel)));
        Ok(())
    }

    pub(crate) fn check(&mut self, case: &Case) -> Result<f32> {
        let staged = self.stage(case, &rehearse(&self.gpu.card, case)?, 0)?;
        self.kernels.run(&staged.launches)?;
        self.gpu.stream().finish()?;
        match (staged.trial.judge)(&Reader(self.gpu.stream()))? {
            error if error <= ROW_ERROR_LIMIT => Ok(error),
            error => Err(Error::Wrong(format!("a row is {:.2}% from the reference", 100.0 * error))),
        }
    }

    /// The time of one run, in a graph of runs that follow each other as a model's layers do.
    pub(crate) fn time(&mut self, case: &Case) -> Result<Duration> {
        let rehearsal = rehearse(&self.gpu.card, case)?;
        let copies = ROTATED_BYTES.div_ceil(rehearsal.work.bytes.max(1)).min(MAX_COPIES);
        let staged = (0..copies).map(|seed| self.stage(case, &rehearsal, seed as u64)).collect::<Result<Vec<_>>>()?;
        let runs = RUNS_IN_GRAPH.next_multiple_of(copies);
        let launches: Vec<_> = staged.iter().cycle().take(runs).flat_map(|copy| copy.launches.clone()).collect();
        Ok(median_replay(&self.gpu, &self.kernels.capture(&launches)?)? / runs as u32)
    }

    fn stage(&mut self, case: &Case, rehearsal: &Rehearsal, seed: u64) -> Result<Staged> {
        self.kernels.prepare(&rehearsal.launches)?;
        let mut scene = Scene::new(&self.gpu.card, Memory::on(&self.gpu), rehearsal.needs, seed)?;
        let trial = (case.build)(&mut scene)?;
        self.gpu.stream().write(scene.queue.tables_start(), &scene.queue.tables)?;
        self.kernels.run(&scene.setup)?;
        // Kernels read weights ahead of their inputs, so the set-up must have ended.
        self.gpu.stream().finish()?;
        Ok(Staged { launches: scene.queue.launches, trial, _memory: scene.memory })
    }
}

pub(crate) fn median_replay(gpu: &Gpu, graph: &Graph) -> Result<Duration> {
    let marks = (0..=REPLAYS).map(|_| Event::timed()).collect::<Result<Vec<_>>>()?;
    for mark in &marks {
        graph.replay()?;
        gpu.stream().record(mark)?;
    }
    gpu.stream().finish()?;
    let mut times = marks.windows(2).map(|pair| pair[1].since(&pair[0])).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[REPLAYS / 2])
}
