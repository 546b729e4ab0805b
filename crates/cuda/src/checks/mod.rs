//! Every kernel against the plain reference. One list of cases serves `doctor`, `bench kernels` and the compile test.

mod bench;
#[cfg(debug_assertions)]
pub(crate) mod breakage;
#[cfg(test)]
mod compile_test;
mod compiling;
mod helper;
mod read;
mod runner;
mod scene;
pub(crate) mod self_check;

pub(crate) use bench::Bench;
use octavo_resolver::Card;
pub(crate) use read::{Reader, row_error, sampled_rows};
pub use runner::{CheckOptions, Machine, Outcome, Timing, check_kernels, time_kernels};
pub(crate) use scene::{Scene, Sequence};

use crate::error::Result;

/// The largest error that a sampled row may have, as a share of the reference row's length.
pub(crate) const ROW_ERROR_LIMIT: f32 = 0.01;

/// Every case that this card can run.
fn cases(card: &Card) -> Vec<Case> {
    let families = [
        // One line for each family of kernels.
        crate::norm::checks::cases(card),
        crate::attention::checks::cases(card),
        crate::moe::checks::cases(card),
        crate::products::checks::cases(card),
        crate::sampling::checks::cases(),
        crate::executor::checks::cases(),
        crate::group::checks::cases(),
    ];
    families.into_iter().flatten().collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Size {
    /// A mini model's shapes: quick even on a simulated GPU.
    Small,
    /// A real model's shapes.
    Full,
    /// A real model's shapes, and `bench kernels` times it too.
    Timed,
}

type Build = dyn Fn(&mut Scene) -> Result<Trial> + Send + Sync;

pub(crate) struct Case {
    /// Starts with the family, so that a prefix selects it.
    name: String,
    size: Size,
    build: Box<Build>,
}

impl Case {
    /// `build` sets the inputs up and queues the launches. It runs several times, with and without a GPU, and its
    /// launches may be replayed.
    pub(crate) fn new(
        name: String,
        size: Size,
        build: impl Fn(&mut Scene) -> Result<Trial> + Send + Sync + 'static,
    ) -> Self {
        Self { name, size, build: Box::new(build) }
    }
}

/// The least work that a case's launches must do, from which their floor follows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    pub(crate) bytes: usize,
    pub(crate) fp8_flops: usize,
    pub(crate) bf16_flops: usize,
}

type Judge = dyn FnOnce(&Reader) -> Result<f32>;

pub(crate) struct Trial {
    work: Work,
    judge: Box<Judge>,
}

impl Trial {
    /// After one run of the launches, `judge` gives the worst sampled row's error, or `Error::Wrong` where the result
    /// must be exact and is not.
    pub(crate) fn new(work: Work, judge: impl FnOnce(&Reader) -> Result<f32> + 'static) -> Self {
        Self { work, judge: Box::new(judge) }
    }

    pub(crate) fn doing(self, work: Work) -> Self {
        Self { work, ..self }
    }
}
