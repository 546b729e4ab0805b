//! The start-up self-check: before a plan serves, its kernels run at the model's shapes against the reference.
//!
//! `checks` lists what to check, `passes` remembers what need not be checked again, and a `checker` process runs
//! the rest, since a kernel that traps takes its CUDA context with it.

mod checker;
mod checks;
mod passes;

use std::collections::HashSet;
use std::time::Instant;

use octavo_ops::{Matrix, Program};
use octavo_resolver::{Fault, Plan};

use self::checker::Verdict;
pub(crate) use self::checker::{CHECKER_ROLE, Checker, run_checker};
pub(crate) use self::checks::Check;
use self::checks::Listed;
use self::passes::Passes;
use super::comm::{self, Exchange};
use crate::driver::{Gpu, Kernel};
use crate::error::{Error, Result};
use crate::jit::CompilePool;
use crate::ops::comm::RankGroup;
use crate::runtime::RankPlan;

/// Why a fault that has a fallback ends start-up all the same.
pub(crate) const STRICT: &str = "--strict-kernels lets no other kernel stand in";
/// A second CUDA context and its kernels.
const CONTEXT_BYTES: usize = 1 << 30;

/// The most GPU memory that the check takes beyond a step's working memory. It is all free again when the check ends.
pub(crate) fn bytes(program: &Program) -> usize {
    CONTEXT_BYTES + 2 * program.matrices.iter().map(Matrix::bytes).max().unwrap_or(0)
}

/// The checks that one rank's kernels need.
pub(crate) struct Checklist<'a> {
    plan: &'a Plan,
    listed: Vec<Listed>,
    /// Kernels that a step may launch, and that neither a listed check nor an exchange between the ranks runs.
    pub(crate) unchecked: Vec<&'a Kernel>,
}

struct Failure {
    ordinal: usize,
    check: Check,
    cause: String,
}

impl<'a> Checklist<'a> {
    /// `exchanges` are what the ranks will check together, once they are connected.
    pub(crate) fn new(program: &Program, rank_plan: &'a RankPlan, exchanges: &[Exchange]) -> Result<Self> {
        let plan = &rank_plan.plan;
        let served = HashSet::from_iter(rank_plan.launches.keys());
        let listed = checks::list(program, plan, &served)?;
        let together = match &plan.comm {
            Some(comm_plan) => comm::launches(&plan.card, RankGroup::unconnected(program, comm_plan), exchanges)?,
            None => Vec::new(),
        };
        let launches = listed.iter().flat_map(|check| &check.launches).chain(&together);
        let checked: HashSet<_> = launches.map(|launch| &launch.kernel).collect();
        let unchecked = served.into_iter().filter(|kernel| !checked.contains(kernel)).collect();
        Ok(Self { plan, listed, unchecked })
    }

    /// Runs the checks once on each distinct card. Gives a fault that the plan should be resolved again without, and
    /// fails on one for which nothing can or may stand in.
    pub(crate) fn run(&self, gpus: &[&Gpu], strict: bool) -> Result<Option<Fault>> {
        self.judge_coverage(strict)?;
        let Some(Failure { ordinal, check, cause }) = self.first_failure(gpus)? else { return Ok(None) };
        let reason = format!("{check}, on GPU {ordinal}: {cause}");
        let why_fatal = match check.family() {
            None => "no other kernel does that work",
            Some(_) if strict => STRICT,
            Some(family) => return Ok(Some(Fault { family, reason })),
        };
        let fix = "run `octavo doctor --report FILE`, and report this with that file";
        Err(Error::Wrong(format!("the self-check failed for {reason}; {why_fatal}; {fix}")))
    }

    pub(crate) fn judge_coverage(&self, strict: bool) -> Result<()> {
        for kernel in &self.unchecked {
            let gap = format!("the self-check does not cover {kernel}");
            if strict {
                let fix = "please report this, and leave the flag out to serve meanwhile";
                return Err(Error::Setup(format!("{gap}, and --strict-kernels lets no unchecked kernel serve; {fix}")));
            }
            tracing::warn!("{gap}; please report this");
        }
        Ok(())
    }

    fn first_failure(&self, gpus: &[&Gpu]) -> Result<Option<Failure>> {
        let mut seen = HashSet::new();
        let cards = gpus.iter().filter(|gpu| seen.insert(gpu.ordinal));
        let launches = self.listed.iter().flat_map(|check| &check.launches);
        let failures = CompilePool::during(&self.plan.card, launches, |pool| {
            std::thread::scope(|scope| {
                let threads = Vec::from_iter(cards.map(|gpu| scope.spawn(move || self.check_card(gpu, pool))));
                let ends = threads.into_iter().map(|thread| thread.join());
                ends.map(|end| end.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect::<Result<Vec<_>>>()
            })
        })?;
        Ok(failures.into_iter().flatten().next())
    }

    /// Runs each check as soon as its kernels have compiled, up to the first that fails.
    fn check_card(&self, gpu: &Gpu, pool: &CompilePool) -> Result<Option<Failure>> {
        let started = Instant::now();
        let passes = Passes::of(gpu)?;
        let uncompiled = if pool.has_cache() { &[][..] } else { &self.listed };
        let mut checker = None;
        let mut ran = 0;
        for listed in &self.listed {
            let mark = passes.mark(listed, pool);
            if mark.is_set() {
                continue;
            }
            let run = |checker: &mut Option<Checker>| match checker {
                Some(checker) => checker.run(&listed.check),
                None => checker.insert(Checker::start(gpu, self.plan.constants, uncompiled)?).run(&listed.check),
            };
            let mut verdict = run(&mut checker)?;
            if let Verdict::NoAnswer(cause) = &verdict {
                tracing::warn!("checking {} once more, since {cause}", listed.check);
                checker = None;
                verdict = run(&mut checker)?;
            }
            match verdict {
                Verdict::Passed => mark.set(),
                Verdict::Failed(cause) | Verdict::NoAnswer(cause) => {
                    return Ok(Some(Failure { ordinal: gpu.ordinal, check: listed.check.clone(), cause }));
                }
            }
            ran += 1;
        }
        let time = started.elapsed();
        let remembered = self.listed.len() - ran;
        tracing::info!(
            "self-check of GPU {}: {ran} checks passed in {time:.1?}, and {remembered} had before",
            gpu.ordinal
        );
        Ok(None)
    }
}
