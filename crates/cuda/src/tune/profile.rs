//! Where a step's time goes, on random weights.
//!
//! Kernels overlap, so a launch is charged what it adds to a graph of all the launches before it.

use std::time::Duration;

use octavo_ops::{Op, Program};
use octavo_resolver::{Card, Plan};

use super::random_step::{RandomStep, StepShape};
use crate::driver::{Gpu, Launch};
use crate::error::Result;
use crate::verify::Harness;

/// How many of the last layers the breakdown averages.
const LAYERS: usize = 4;

#[derive(Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The whole step, from token ids to logits.
    pub total: Duration,
    /// Each launch of one layer, in microseconds. Noise can make a small one negative.
    pub layer: Vec<(String, f64)>,
}

pub struct Profiler(Harness);

impl Profiler {
    pub fn open(device: usize) -> Result<Self> {
        Harness::new(Gpu::open(device)?).map(Self)
    }

    pub fn card(&self) -> &Card {
        &self.0.gpu.card
    }

    /// Either part of the step may have no sequences.
    pub fn profile(
        &mut self,
        program: &Program,
        plan: &Plan,
        decodes: StepShape,
        prefills: StepShape,
    ) -> Result<Profile> {
        let mut staged = self.0.stage(&|fixture| RandomStep::mixed(fixture, program, plan, decodes, prefills), 0)?;
        staged.launches.retain(|launch| launch.gemm_before.is_some() || !launch.grid.contains(&0));
        let harness = &self.0;
        let launches = &staged.launches;
        let names: Vec<_> = launches.iter().map(name).collect();

        // A layer ends with an add-and-norm, and a model's last layers are alike.
        let is_add_norm = |launch: &Launch| launch.kernel.entry() == "add_norm";
        let end = launches.iter().rposition(is_add_norm).map_or(0, |last| last + 1);
        let repeats = |&length: &usize| names[end - length..end] == names[end - 2 * length..end - length];
        let length = (2..=end / 2).find(repeats).unwrap_or(end);
        let layers = LAYERS.min(program.ops.iter().filter_map(Op::kv_cache).count() / 2).max(1);
        let first = end - layers * length;
        // The embedding and its norm give the router real tokens, and one more layer fills the pipeline.
        let embedded = launches.iter().position(is_add_norm).map_or(0, |norm| norm + 1);
        let time_to = |end: usize| {
            let timed =
                [&launches[..embedded], &launches[first.saturating_sub(length).max(embedded)..end.max(embedded)]]
                    .concat();
            Ok(1e6 * harness.time_launches(&timed)?.as_secs_f64())
        };
        let times = (first..=end).map(time_to).collect::<Result<Vec<_>>>()?;
        let added =
            |index: usize| (index..layers * length).step_by(length).map(|at| times[at + 1] - times[at]).sum::<f64>();
        let layer = (0..length).map(|index| (names[first + index].clone(), added(index) / layers as f64)).collect();
        Ok(Profile { total: harness.time_launches(launches)?, layer })
    }
}

fn name(launch: &Launch) -> String {
    let kernel = &launch.kernel;
    if let Some(gemm) = &launch.gemm_before {
        return format!("cublaslt {}x{}", gemm.shape[0], gemm.shape[2]);
    }
    let file = kernel.file.trim_end_matches(".cu");
    kernel.constant("N").zip(kernel.constant("K")).map_or(file.into(), |(rows, cols)| format!("{file} {rows}x{cols}"))
}
