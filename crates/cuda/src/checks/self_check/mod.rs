//! The start-up self-check: before a plan serves, its kernels run at the model's shapes against the reference.
//!
//! `subjects` lists what to check, `passes` remembers what need not be checked again, and `child` runs the rest in
//! another process, since a kernel that traps takes its CUDA context with it.

mod child;
mod passes;
mod subjects;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

pub use child::{SELF_CHECK_COMMAND, run_self_check};
use octavo_ops::{Matrix, Program};
use octavo_resolver::{Facts, Fault, Plan};
use rayon::prelude::*;

use self::passes::Passes;
use self::subjects::{Listed, Subject};
use crate::driver::Gpu;
use crate::error::{Error, Result};
use crate::launch::Kernel;

/// A second CUDA context and its kernels.
const CONTEXT_BYTES: usize = 1 << 30;

struct Failure {
    subject: Subject,
    cause: String,
}

/// The most GPU memory that the check takes beyond a step's working memory. It is all free again when the check ends.
pub(crate) fn bytes(program: &Program) -> usize {
    CONTEXT_BYTES + 2 * program.matrices.iter().map(Matrix::bytes).max().unwrap_or(0)
}

/// Checks the `kernels` that a plan launches, once on each distinct card. Gives a fault that the plan should be resolved
/// again without, and fails on one that it cannot or may not be.
pub(crate) fn find_fault(
    gpus: &[Arc<Gpu>],
    facts: Facts<'_>,
    plan: &Plan,
    kernels: &HashSet<&Kernel>,
) -> Result<Option<Fault>> {
    let listed = subjects::list(facts.program, plan, kernels)?;
    for kernel in subjects::uncovered(&listed, kernels) {
        tracing::warn!("the self-check does not cover {kernel}; please report this");
    }
    let mut seen = HashSet::new();
    let cards: Vec<_> = gpus.iter().filter(|gpu| seen.insert(gpu.ordinal)).collect();
    let passes = Passes::new(&plan.card, &listed)?;
    let check = |gpu: &&Arc<Gpu>| Ok(check_card(gpu, &listed, &passes)?.map(|failure| (gpu.ordinal, failure)));
    let failures = cards.par_iter().with_max_len(1).map(check).collect::<Result<Vec<_>>>()?;
    let Some((ordinal, Failure { subject, cause })) = failures.into_iter().flatten().next() else { return Ok(None) };

    let reason = format!("{subject}, on GPU {ordinal}: {cause}");
    let why_fatal = match subject.family() {
        None => "no other kernel does that work",
        Some(_) if facts.preferences.strict_kernels => "--strict-kernels lets no other kernel stand in",
        Some(family) => {
            tracing::warn!("{family} failed the self-check, and is left out of the plan: {reason}");
            return Ok(Some(Fault { family, reason }));
        }
    };
    let fix = "run `octavo doctor --report FILE`, and report this with that file";
    Err(Error::Wrong(format!("the self-check failed for {reason}; {why_fatal}; {fix}")))
}

fn check_card(gpu: &Gpu, listed: &[Listed], passes: &Passes) -> Result<Option<Failure>> {
    let (started, marks) = (Instant::now(), passes.marks(gpu)?);
    let new: Vec<_> = listed.iter().zip(&marks).filter(|(_, mark)| !mark.is_set()).collect();
    let subjects: Vec<_> = new.iter().map(|(listed, _)| listed.subject.clone()).collect();
    let failure = child::examine(gpu, subjects, |index| new[index].1.set())?;
    if failure.is_none() {
        let (ordinal, ran, remembered) = (gpu.ordinal, new.len(), listed.len() - new.len());
        let time = started.elapsed();
        tracing::info!("self-check of GPU {ordinal}: {ran} checks passed in {time:.1?}, and {remembered} had before");
    }
    Ok(failure)
}
