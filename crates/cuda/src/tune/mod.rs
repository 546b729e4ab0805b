//! Times kernels on this card, for `octavo tune` and `octavo bench kernels MODEL`.
//!
//! `gemm` times each GEMM alone, and `in_step` revises its smallest batches in a `small_step`. `attention` and
//! `constants` are timed only inside a `random_step`. `all_reduce` needs every rank. `first_start` is the
//! short search that `octavo serve` makes by itself.

mod all_reduce;
mod attention;
mod constants;
pub(crate) mod first_start;
mod gemm;
mod in_step;
mod profile;
mod random_step;
mod small_step;

pub use all_reduce::{AllReduceTiming, tune_all_reduce};
pub use gemm::Tuned;
use octavo_ops::Program;
use octavo_resolver::{Card, Plan};
pub use profile::{Profile, Profiler};
use random_step::RandomStep;
pub use random_step::StepShape;

use crate::driver::Gpu;
use crate::error::Result;
use crate::verify::{Case, Harness};

/// A rival must make a step this many times faster, which is more than the same step varies when it is set up again.
const STEP_NOISE: f64 = 1.01;

pub struct Tuner {
    harness: Harness,
}

/// One decision that was timed inside a step of the model's first layers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Revision {
    /// What was decided, and for which batch.
    pub subject: String,
    pub micros_before: f64,
    pub micros_after: f64,
}

impl Tuner {
    pub fn new(device: usize) -> Result<Self> {
        Ok(Self { harness: Harness::new(Gpu::open(device)?)? })
    }

    pub fn card(&self) -> &Card {
        &self.harness.gpu.card
    }

    fn matches_reference(&mut self, case: &Case) -> Result<bool> {
        let checked = self.harness.check(case);
        Ok(self.keep_or_drop(case, checked)?.is_some())
    }

    /// A candidate's failure costs only that candidate, unless it took the GPU with it.
    fn keep_or_drop<T>(&self, case: &Case, result: Result<T>) -> Result<Option<T>> {
        if let Err(error) = &result {
            tracing::warn!("dropped {}: {error}", case.name);
            self.harness.gpu.stream().finish()?;
        }
        Ok(result.ok())
    }

    /// The geometric mean of these steps' microseconds, so that a short step counts as much as a long one.
    fn mean_step_micros(&mut self, program: &Program, plan: &Plan, shapes: &[StepShape]) -> Result<f64> {
        let mut log_sum = 0.0;
        for &shape in shapes {
            let staged = self.harness.stage(&|fixture| RandomStep::new(fixture, program, plan, shape), 0)?;
            log_sum += (1e6 * self.harness.time_launches(&staged.launches)?.as_secs_f64()).ln();
        }
        Ok((log_sum / shapes.len() as f64).exp())
    }
}
