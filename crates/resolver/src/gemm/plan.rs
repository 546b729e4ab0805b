//! A back end and tiles for each GEMM at each batch size: the user's overrides first, then measurements, then a rule
//! of thumb.

use std::fmt;

use super::{deepgemm, invariant};
use crate::plan::{self, RULE_OF_THUMB};
use crate::{
    Backend, BatchRange, Card, GemmConfig, GemmProblem, KernelFamily, Override, PlanError, PlanInputs, PlannedKernel,
    TunedConfig,
};

/// Up to this many tokens, a dense GEMM is bound by reading its weights.
const DENSE_LATENCY_TOKENS: usize = 16;
/// Up to this many tokens for the average expert, a grouped GEMM is bound by reading its weights.
const EXPERT_LATENCY_TOKENS: usize = 8;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GemmPlan {
    pub problem: GemmProblem,
    /// In rising order.
    pub ranges: Vec<BatchRange<GemmConfig>>,
    /// Each back end that never runs this problem, and why.
    pub unused: Vec<(Backend, String)>,
    /// What `deepgemm` scales with and why, if it runs and the card leaves it a choice.
    pub scaling: Option<&'static str>,
    /// The back ends that may run it.
    pub allowed: Vec<Backend>,
    /// Whether the user's config, or one for this very card, has measured it.
    pub is_tuned: bool,
}

pub(crate) fn resolve(inputs: PlanInputs<'_>, configs: &[&TunedConfig]) -> Result<Vec<GemmPlan>, PlanError> {
    let problems = GemmProblem::all(inputs.program);
    if let Some(config) = &inputs.options.tuned {
        problems.iter().try_for_each(|problem| config.check_gemm(problem))?;
    }
    problems.into_iter().map(|problem| resolve_problem(inputs, configs, problem)).collect()
}

fn resolve_problem(
    inputs: PlanInputs<'_>,
    configs: &[&TunedConfig],
    problem: GemmProblem,
) -> Result<GemmPlan, PlanError> {
    let PlanInputs { card, program, step_tokens, options } = inputs;
    let refused = |backend| refusal(inputs, backend, &problem);
    if let Some(Override { backend, by }) = options.forced.as_ref().filter(|_| problem.is_experts())
        && let Some(reason) = refused(*backend)
    {
        let fix = "choose another back end, or leave the choice to octavo";
        return Err(PlanError(format!("{by} asks for {backend}, which cannot run {problem}: {reason}; {fix}")));
    }
    let allowed = Vec::from_iter(Backend::ALL.into_iter().filter(|&backend| refused(backend).is_none()));

    let best = |tokens, allowed: &[Backend]| {
        let tuned =
            |config: &&TunedConfig| Some((config.gemm(card, &problem, tokens, allowed)?, config.describe(card)));
        let guess = || Some((rule_of_thumb(card, &problem, tokens, allowed)?, RULE_OF_THUMB.into()));
        configs.iter().find_map(tuned).or_else(guess)
    };
    let range = |max_tokens| {
        let (choice, source) = match options.batch_invariant {
            true => invariant::choose(card, &problem, max_tokens, &allowed, best)?,
            false => best(max_tokens, &allowed)?,
        };
        Some(BatchRange { max_tokens, choice, source })
    };
    let Some(ranges) = problem.sizes(program, step_tokens).map(range).collect::<Option<Vec<_>>>() else {
        let reason = |backend| format!("{backend}: {}", refused(backend).unwrap_or("no tile fits".into()));
        let reasons = Backend::ALL.map(reason).join("; ");
        return Err(PlanError(format!("no back end can run {problem} on {card} ({reasons})")));
    };

    let rivals = Backend::ALL.into_iter().filter(|&backend| backend != Backend::CublasLt || !problem.is_experts());
    let unused = rivals.filter(|&backend| ranges.iter().all(|range| range.choice.backend != backend));
    let why_unused = |backend| refused(backend).unwrap_or("another is preferred at every size".into());
    let unused = unused.map(|backend| (backend, why_unused(backend))).collect();
    let for_this_card = configs.iter().copied().filter(|config| config.card().name == card.name);
    let is_tuned = for_this_card.chain(&options.tuned).any(|config| config.knows(&problem));
    let runs_deepgemm = ranges.iter().any(|range| range.choice.backend == Backend::DeepGemm);
    let scaling = deepgemm::scaling(card, &problem).filter(|_| runs_deepgemm);
    Ok(GemmPlan { problem, ranges, unused, scaling, allowed, is_tuned })
}

fn refusal(inputs: PlanInputs<'_>, backend: Backend, problem: &GemmProblem) -> Option<String> {
    let options = inputs.options;
    if let Some(fault) = options.fault(KernelFamily::Gemm(backend)) {
        return Some(format!("it failed the self-check ({})", fault.reason));
    }
    let names_it = |rule: &&Override| rule.backend == backend;
    let forcing_another = options.forced.iter().filter(|rule| !names_it(rule));
    let for_experts = forcing_another.chain(options.not_for_experts.iter().filter(names_it));
    let mut against = for_experts.filter(|_| problem.is_experts()).chain(options.not_at_all.iter().filter(names_it));
    if let Some(rule) = against.next() {
        return Some(format!("because of {}", rule.by));
    }
    let by_set_up = || cublaslt_refusal(inputs).filter(|_| backend == Backend::CublasLt).map(String::from);
    backend.refusal(inputs.card, problem).or_else(by_set_up)
}

fn cublaslt_refusal(inputs: PlanInputs<'_>) -> Option<&'static str> {
    if inputs.program.rank.count > 1 {
        return Some("it loads kernels as it meets new sizes, which can deadlock ranks that wait for each other");
    }
    inputs.options.batch_invariant.then_some("its order of sums changes with the batch")
}

fn rule_of_thumb(card: &Card, problem: &GemmProblem, tokens: usize, allowed: &[Backend]) -> Option<GemmConfig> {
    let is_small = match *problem {
        GemmProblem::Experts { routed, top_k, .. } => tokens * top_k <= EXPERT_LATENCY_TOKENS * routed,
        GemmProblem::Linear(_) | GemmProblem::Logits(_) | GemmProblem::Mlp { .. } => tokens <= DENSE_LATENCY_TOKENS,
    };
    // `deepgemm` measures faster than cuBLASLt on Hopper. Elsewhere our kernels have never been timed.
    let mut order = match card.capability {
        90 => vec![Backend::DeepGemm, Backend::CublasLt, Backend::Cutlass],
        _ => vec![Backend::CublasLt, Backend::DeepGemm, Backend::Cutlass],
    };
    order.insert(if is_small { 0 } else { order.len() }, Backend::Latency);
    let best_guess = |backend: Backend| backend.candidates(card, problem, tokens).first().copied();
    order.into_iter().filter(|backend| allowed.contains(backend)).find_map(best_guess)
}

impl GemmPlan {
    /// Each back end in turn, after the most tokens that it runs.
    pub fn backends(&self) -> impl Iterator<Item = (usize, Backend)> {
        plan::runs(&self.ranges, |config| config.backend).map(|range| (range.max_tokens, range.choice.backend))
    }

    pub(crate) fn kernels(&self) -> impl Iterator<Item = PlannedKernel> {
        self.backends().map(|(max_tokens, backend)| PlannedKernel {
            operation: self.problem.to_string(),
            kernel: backend.to_string(),
            max_tokens,
        })
    }
}

impl fmt::Display for GemmPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = Vec::from_iter(self.backends().map(|(tokens, backend)| format!("{backend} up to {tokens}")));
        writeln!(f, "  {}: {} tokens ({})", self.problem, sizes.join(", "), plan::sources(&self.ranges))?;
        self.scaling.iter().try_for_each(|scaling| writeln!(f, "    deepgemm uses {scaling}"))?;
        self.unused.iter().try_for_each(|(backend, reason)| writeln!(f, "    {backend} is off: {reason}"))
    }
}
