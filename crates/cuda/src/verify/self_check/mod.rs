//! The start-up self-check: before a plan serves, its kernels run at the model's shapes against the reference.
//!
//! `checks` lists what to check, `passes` remembers what need not be checked again, and a helper process runs
//! the rest, since a kernel that traps takes its CUDA context with it.

pub(crate) mod checks;
mod passes;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use octavo_ops::{Matrix, Program};
use octavo_resolver::{Fault, Plan, PlanInputs};

use self::checks::{Check, Listed};
use self::passes::Passes;
use super::compiling::Compiling;
use super::helper::{Helper, Reply, Request};
pub use super::helper::{SELF_CHECK_COMMAND, run_self_check};
use crate::driver::Gpu;
use crate::driver::Kernel;
use crate::error::{Error, Result};

/// A second CUDA context and its kernels.
const CONTEXT_BYTES: usize = 1 << 30;
/// With no kernel cache, the helper first compiles everything.
const START_DEADLINE: Duration = Duration::from_secs(600);
/// Kernels bound their own waits to a few seconds, so only an endless loop or a dead card takes this long.
const CHECK_DEADLINE: Duration = Duration::from_secs(60);

struct Failure {
    ordinal: usize,
    subject: Check,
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
    inputs: PlanInputs<'_>,
    plan: &Plan,
    kernels: &HashSet<&Kernel>,
) -> Result<Option<Fault>> {
    let listed = checks::list(inputs.program, plan, kernels)?;
    for kernel in checks::uncovered(&listed, kernels) {
        tracing::warn!("the self-check does not cover {kernel}; please report this");
    }
    let mut seen = HashSet::new();
    let cards = gpus.iter().filter(|gpu| seen.insert(gpu.ordinal));
    let failures = Compiling::during(&plan.card, listed.iter().flat_map(|check| &check.launches), |compiling| {
        std::thread::scope(|scope| {
            let listed = &listed;
            let threads = Vec::from_iter(cards.map(|gpu| scope.spawn(move || check_card(gpu, listed, compiling))));
            let ends = threads.into_iter().map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            ends.collect::<Result<Vec<_>>>()
        })
    })?;
    let Some(Failure { ordinal, subject, cause }) = failures.into_iter().flatten().next() else { return Ok(None) };

    let reason = format!("{subject}, on GPU {ordinal}: {cause}");
    let why_fatal = match subject.family() {
        None => "no other kernel does that work",
        Some(_) if inputs.options.strict_kernels => "--strict-kernels lets no other kernel stand in",
        Some(family) => {
            tracing::warn!("{family} failed the self-check, and is left out of the plan: {reason}");
            return Ok(Some(Fault { family, reason }));
        }
    };
    let fix = "run `octavo doctor --report FILE`, and report this with that file";
    Err(Error::Wrong(format!("the self-check failed for {reason}; {why_fatal}; {fix}")))
}

/// Runs each check as soon as its kernels have compiled, up to the first that fails.
fn check_card(gpu: &Gpu, listed: &[Listed], compiling: &Compiling) -> Result<Option<Failure>> {
    let (started, passes, ordinal) = (Instant::now(), Passes::of(gpu)?, gpu.ordinal);
    let (mut helper, mut ran) = (None, 0);
    for check in listed {
        let mark = passes.mark(check, compiling);
        if mark.is_set() {
            continue;
        }
        let helper = match &helper {
            Some(helper) => helper,
            None => &*helper.insert(start_helper(gpu, if compiling.has_cache() { &[] } else { listed })?),
        };
        match helper.ask(Request::Check(check.subject.clone()), CHECK_DEADLINE) {
            Reply::Done => mark.set(),
            Reply::Failed(cause) => return Ok(Some(Failure { ordinal, subject: check.subject.clone(), cause })),
            Reply::Unable(cause) => return Err(unable(gpu, &format!("{cause}; free some of the GPU's memory"))),
        }
        ran += 1;
    }
    let (time, remembered) = (started.elapsed(), listed.len() - ran);
    tracing::info!("self-check of GPU {ordinal}: {ran} checks passed in {time:.1?}, and {remembered} had before");
    Ok(None)
}

fn start_helper(gpu: &Gpu, uncompiled: &[Listed]) -> Result<Helper> {
    let open = |helper: Helper| {
        let uncompiled = uncompiled.iter().map(|check| check.subject.clone()).collect();
        match helper.ask(Request::Open { device: gpu.ordinal, sms: gpu.card.sms, uncompiled }, START_DEADLINE) {
            Reply::Done => Ok(helper),
            Reply::Failed(cause) | Reply::Unable(cause) => Err(cause),
        }
    };
    // A card in an exclusive compute mode takes no second process.
    Helper::process().map_err(|error| error.to_string()).and_then(open).or_else(|cause| {
        tracing::warn!("the self-check has no process of its own, so a kernel that traps will end start-up: {cause}");
        open(Helper::thread()).map_err(|cause| unable(gpu, &cause))
    })
}

fn unable(gpu: &Gpu, cause: &str) -> Error {
    Error::Setup(format!("the self-check cannot run on GPU {}: {cause}", gpu.ordinal))
}
