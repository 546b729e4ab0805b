//! Every kernel against the plain reference. One list of `cases` serves `doctor`, `bench kernels` and the compile
//! test; the `self_check` builds the same kinds of case at a model's own shapes.
//!
//! A case draws its inputs into a `fixture`, the `harness` runs its launches, and the case judges the `readback`.

pub(crate) mod cases;
pub(crate) mod comm;
mod doctor;
mod fixture;
mod harness;
mod readback;
pub(crate) mod self_check;
pub(crate) mod terms;

pub use comm::{GroupReport, check_group};
pub use doctor::{CheckOptions, Machine, Outcome, Timing, check_kernels, time_kernels};
pub(crate) use fixture::{Fixture, SequenceShape};
pub(crate) use harness::{Harness, Staged, dry_run};
use octavo_resolver::Constants;
pub(crate) use readback::{Readback, normed_row, row_error, sampled_rows, worst_row_error};

use crate::error::{Error, Result};

/// The largest error that a sampled row may have, as a share of the reference row's length.
pub(crate) const ROW_ERROR_LIMIT: f32 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Size {
    /// A mini model's shapes: quick even on a simulated GPU.
    Small,
    /// A real model's shapes.
    Full,
    /// A real model's shapes, and `bench kernels` times it too.
    Timed,
}

type Build = dyn Fn(&mut Fixture) -> Result<Expectation> + Send + Sync;

pub(crate) struct Case {
    /// Starts with the family, so that a prefix selects it.
    pub(crate) name: String,
    pub(crate) size: Size,
    pub(crate) build: Box<Build>,
}

impl Case {
    /// `build` sets the inputs up and queues the launches. It runs several times, with and without a GPU, and its
    /// launches may be replayed.
    pub(crate) fn new(
        name: String,
        size: Size,
        build: impl Fn(&mut Fixture) -> Result<Expectation> + Send + Sync + 'static,
    ) -> Self {
        Self { name, size, build: Box::new(build) }
    }

    /// Queues the launches under a plan's constants, in place of the card's defaults.
    pub(crate) fn with_constants(self, constants: Constants) -> Self {
        Self::new(self.name, self.size, move |fixture| {
            fixture.queue.constants = constants;
            (self.build)(fixture)
        })
    }
}

/// The least work that a case's launches must do, from which their floor follows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    pub(crate) bytes: usize,
    pub(crate) fp8_flops: usize,
    pub(crate) bf16_flops: usize,
}

type Judge = dyn FnOnce(&Readback) -> Result<f32>;

/// What a case expects of its launches.
pub(crate) struct Expectation {
    cost: Cost,
    judge: Box<Judge>,
}

impl Expectation {
    /// After one run of the launches, `judge` gives the worst sampled row's error, or `Error::Wrong` where the result
    /// must be exact and is not.
    pub(crate) fn new(cost: Cost, judge: impl FnOnce(&Readback) -> Result<f32> + 'static) -> Self {
        Self { cost, judge: Box::new(judge) }
    }

    pub(crate) fn doing(self, cost: Cost) -> Self {
        Self { cost, ..self }
    }
}

/// Passes a row's error on if it is within [`ROW_ERROR_LIMIT`].
fn within_limit(error: f32) -> Result<f32> {
    if error <= ROW_ERROR_LIMIT {
        return Ok(error);
    }
    Err(Error::Wrong(format!("a row is {:.2}% from the reference", 100.0 * error)))
}
