//! From facts to a plan: the user's wishes first, then measurements, then a rule of thumb.

use octavo_ops::Program;

use crate::card::Card;
use crate::gemm::config::{Backend, GemmConfig, GemmProblem};
use crate::gemm::invariant;
use crate::plan::{Attention, BatchRange, Fault, GemmPlan, KernelFamily, Plan};
use crate::tuned::TunedConfig;

/// The oldest cards with bf16 tensor cores and asynchronous copies.
const OLDEST_CAPABILITY: u32 = 80;
/// Up to here a dense product is bound by reading its weights.
const DENSE_LATENCY_TOKENS: usize = 16;
/// The same, for the tokens that an expert gets on average.
const EXPERT_LATENCY_TOKENS: usize = 8;
const RULE_OF_THUMB: &str = "rule of thumb";

#[derive(Clone, Copy, Debug)]
pub struct PlanInputs<'a> {
    pub card: &'a Card,
    pub program: &'a Program,
    pub step_tokens: usize,
    pub options: &'a PlanOptions,
}

#[derive(Clone, Debug, Default)]
pub struct PlanOptions {
    /// Runs every expert layer at every size.
    pub forced: Option<Override>,
    pub not_for_experts: Vec<Override>,
    pub not_at_all: Vec<Override>,
    /// Outranks the built-in configs.
    pub tuned: Option<TunedConfig>,
    pub batch_invariant: bool,
    pub fp8_kv_cache: bool,
    /// A kernel that fails its check ends start-up, even where another could stand in.
    pub strict_kernels: bool,
    /// What the checks have found so far.
    pub faults: Vec<Fault>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Override {
    pub backend: Backend,
    /// The flag or variable, as the user wrote it.
    pub by: String,
}

/// Names the layer or the file at fault, with every reason.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct PlanError(pub(crate) String);

pub fn resolve(inputs: PlanInputs<'_>) -> Result<Plan, PlanError> {
    let PlanInputs { card, program, options, .. } = inputs;
    if card.capability < OLDEST_CAPABILITY {
        let fix = "use an A100 or newer, or pass --device cpu";
        return Err(PlanError(format!("{card} is older than sm_{OLDEST_CAPABILITY}, which the kernels need; {fix}")));
    }
    if options.fp8_kv_cache && !card.converts_fp8() {
        return Err(PlanError(format!("--kv-cache-dtype fp8 needs sm_89 or later, not {card}; leave the flag out")));
    }
    let gemms = GemmProblem::all(program);
    if let Some(config) = &options.tuned {
        gemms.iter().try_for_each(|problem| config.check(problem))?;
    }
    let built_in = TunedConfig::built_in(card)?;
    let configs: Vec<_> = options.tuned.iter().chain(&built_in).collect();
    let gemms =
        gemms.into_iter().map(|problem| plan_layer(inputs, &configs, problem)).collect::<Result<Vec<_>, _>>()?;
    let PlanOptions { batch_invariant, fp8_kv_cache, faults, .. } = options.clone();
    let is_faulty = faults.iter().any(|fault| fault.family == KernelFamily::HopperAttention);
    let attention = if is_faulty { Attention::Portable } else { Attention::best(card) };
    Ok(Plan {
        card: card.clone(),
        attention,
        batch_invariant,
        fp8_kv_cache,
        faults,
        notes: notes(inputs, &gemms),
        gemms,
    })
}

fn plan_layer(inputs: PlanInputs<'_>, configs: &[&TunedConfig], problem: GemmProblem) -> Result<GemmPlan, PlanError> {
    let refused = |backend| refusal(inputs, backend, &problem);
    if let Some(forced) = inputs.options.forced.as_ref().filter(|_| problem.is_experts())
        && let Some(reason) = refused(forced.backend)
    {
        let Override { backend, by } = forced;
        let fix = "choose another back end, or leave the choice to octavo";
        return Err(PlanError(format!("{by} asks for {backend}, which cannot run {problem}: {reason}; {fix}")));
    }
    let allowed: Vec<_> = Backend::ALL.into_iter().filter(|&backend| refused(backend).is_none()).collect();

    let best = |tokens, allowed: &[Backend]| {
        let measured = |config: &&TunedConfig| {
            Some((config.fastest(inputs.card, &problem, tokens, allowed)?, config.describe(inputs.card)))
        };
        let guessed = || Some((rule_of_thumb(inputs.card, &problem, tokens, allowed)?, RULE_OF_THUMB.into()));
        configs.iter().find_map(measured).or_else(guessed)
    };
    let range = |max_tokens| {
        let (choice, source) = match inputs.options.batch_invariant {
            true => invariant::choose(inputs.card, &problem, max_tokens, &allowed, best)?,
            false => best(max_tokens, &allowed)?,
        };
        Some(BatchRange { max_tokens, choice, source })
    };
    let Some(ranges) = problem.sizes(inputs.program, inputs.step_tokens).map(range).collect::<Option<Vec<_>>>() else {
        let reason = |backend| format!("{backend}: {}", refused(backend).unwrap_or("no tile fits".into()));
        let reasons = Backend::ALL.map(reason).join("; ");
        return Err(PlanError(format!("no back end can run {problem} on {} ({reasons})", inputs.card)));
    };

    let rivals = Backend::ALL.into_iter().filter(|&backend| backend != Backend::CublasLt || !problem.is_experts());
    let unused = rivals.filter(|&backend| ranges.iter().all(|it| it.choice.backend != backend));
    let unused = unused.map(|it| (it, refused(it).unwrap_or("another is preferred at every size".into()))).collect();
    Ok(GemmPlan { problem, ranges, unused })
}

fn refusal(inputs: PlanInputs<'_>, backend: Backend, problem: &GemmProblem) -> Option<String> {
    let PlanOptions { forced, not_for_experts, not_at_all, faults, .. } = inputs.options;
    if let Some(fault) = faults.iter().find(|fault| fault.family == KernelFamily::Gemm(backend)) {
        return Some(format!("it failed the self-check ({})", fault.reason));
    }
    let displacing = forced.iter().filter(|wish| wish.backend != backend);
    let for_experts = displacing.chain(not_for_experts.iter().filter(|wish| wish.backend == backend));
    let mut against =
        for_experts.filter(|_| problem.is_experts()).chain(not_at_all.iter().filter(|it| it.backend == backend));
    let refusal = against.next().map(|wish| format!("because of {}", wish.by));
    let refusal = refusal.or_else(|| backend.refusal(inputs.card, problem));
    refusal.or_else(|| library_refusal(inputs).filter(|_| backend == Backend::CublasLt).map(String::from))
}

fn library_refusal(inputs: PlanInputs<'_>) -> Option<&'static str> {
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
    let order = match is_small {
        true => [Backend::Latency, Backend::CublasLt, Backend::DeepGemm, Backend::Cutlass],
        false => [Backend::CublasLt, Backend::DeepGemm, Backend::Cutlass, Backend::Latency],
    };
    let best_guess = |backend: Backend| backend.candidates(card, problem, tokens).first().copied();
    order.into_iter().filter(|backend| allowed.contains(backend)).find_map(best_guess)
}

fn notes(inputs: PlanInputs<'_>, gemms: &[GemmPlan]) -> Vec<String> {
    let ranges = || gemms.iter().flat_map(|problem| &problem.ranges);
    let mut notes = Vec::new();
    if let Some(Override { backend, by }) = &inputs.options.forced {
        notes.push(match gemms.iter().any(|planned| planned.problem.is_experts()) {
            true => format!("{by} selects {backend} for the experts; dense layers are not affected"),
            false => format!("{by} has no effect, since this model has no experts"),
        });
    }
    for Fault { family, reason } in inputs.options.faults.iter().filter(|it| it.family == KernelFamily::HopperAttention)
    {
        notes.push(format!("{family} is off: it failed the self-check ({reason})"));
    }
    if inputs.options.batch_invariant {
        notes.push("--batch-invariant keeps each layer, and attention, to one order of sums at every size".into());
    }
    if inputs.options.fp8_kv_cache {
        notes.push("the KV cache is E4M3 with a scale of one; a checkpoint's own KV scales are not used".into());
    }
    if let Some(source) = inputs.options.tuned.as_ref().map(|config| config.describe(inputs.card))
        && ranges().all(|range| range.source != source)
    {
        notes.push(format!("nothing {source} applies to this model, card and back end"));
    }
    if ranges().any(|range| range.source == RULE_OF_THUMB) {
        notes.push("`octavo tune` replaces the rule of thumb with measurements on this card".into());
    }
    notes
}
