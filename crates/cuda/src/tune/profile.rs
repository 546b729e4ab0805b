//! Where a step's time goes, on random weights.
//!
//! Kernels overlap, so a launch is charged what it adds to a graph of all the launches before it. In a long step
//! the overlap is less than the noise of such differences, so each launch is timed by itself.

use std::time::Duration;

use octavo_ops::{Op, Program};
use octavo_resolver::{Card, Plan};

use super::random_step::{RandomStep, StepShape};
use crate::driver::{Gpu, Launch};
use crate::error::Result;
use crate::verify::Harness;

/// How many of the last layers the breakdown averages.
const LAYERS: usize = 4;
const LONG_STEP: Duration = Duration::from_millis(25);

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
        let mut staged = self.0.stage(&|it| RandomStep::mixed(it, program, plan, decodes, prefills, true), 0)?;
        staged.launches.retain(|launch| launch.gemm_before.is_some() || !launch.grid.contains(&0));
        let total = self.0.time_launches(&staged.launches)?;
        // A collective's pieces count as one launch.
        let is_piece =
            |last: &Launch, next: &Launch| last.kernel == next.kernel && next.kernel.file.starts_with("comm/");
        let launches = Vec::from_iter(staged.launches.chunk_by(is_piece));
        let names: Vec<_> = launches.iter().map(|pieces| name(&pieces[0])).collect();

        // A layer ends with an add-and-norm, and a model's last layers are alike.
        let end = names.iter().rposition(|name| name.ends_with("add_norm")).map_or(0, |last| last + 1);
        let repeats = |&length: &usize| names[end - length..end] == names[end - 2 * length..end - length];
        let length = (2..=end / 2).find(repeats).unwrap_or(end);
        let layers = LAYERS.min(program.ops.iter().filter_map(Op::kv_cache).count() / 2).max(1);
        let first = end - layers * length;
        let micros = if total > LONG_STEP {
            self.0.time_each(&launches[..end])?[first..].iter().map(|time| 1e6 * time.as_secs_f64()).collect()
        } else {
            // The embedding and its norm give the router real tokens, and one more layer fills the pipeline.
            let embedded = names.iter().position(|name| name.ends_with("add_norm")).map_or(0, |norm| norm + 1);
            let time_to = |end: usize| {
                let timed =
                    [&launches[..embedded], &launches[first.saturating_sub(length).max(embedded)..end.max(embedded)]];
                Ok(1e6 * self.0.time_launches(&timed.concat().concat())?.as_secs_f64())
            };
            let times = (first..=end).map(time_to).collect::<Result<Vec<_>>>()?;
            Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]))
        };
        let mean = |index: usize| micros[index..].iter().step_by(length).sum::<f64>() / layers as f64;
        Ok(Profile { total, layer: (0..length).map(|index| (names[first + index].clone(), mean(index))).collect() })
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
