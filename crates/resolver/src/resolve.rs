//! From facts to a plan: the user's wishes first, then measurements, then a rule of thumb.

use octavo_ops::Program;

use crate::card::Card;
use crate::choice::{Backend, Choice, Layer};
use crate::invariant;
use crate::plan::{Attention, Family, Fault, LayerPlan, Plan, Range};
use crate::tuned::TunedConfig;

/// The oldest cards with bf16 tensor cores and asynchronous copies.
const OLDEST_CAPABILITY: u32 = 80;
/// Up to here a dense product is bound by reading its weights.
const DENSE_LATENCY_TOKENS: usize = 16;
/// The same, for the tokens that an expert gets on average.
const EXPERT_LATENCY_TOKENS: usize = 8;
const RULE_OF_THUMB: &str = "rule of thumb";

#[derive(Clone, Copy, Debug)]
pub struct Facts<'a> {
    pub card: &'a Card,
    pub program: &'a Program,
    pub step_tokens: usize,
    pub preferences: &'a Preferences,
}

#[derive(Clone, Debug, Default)]
pub struct Preferences {
    /// Runs every expert layer at every size.
    pub forced: Option<Wish>,
    pub not_for_experts: Vec<Wish>,
    pub not_at_all: Vec<Wish>,
    /// Outranks the built-in configs.
    pub tuned: Option<TunedConfig>,
    pub batch_invariant: bool,
    pub fp8_cache: bool,
    /// A kernel that fails its check ends start-up, even where another could stand in.
    pub strict_kernels: bool,
    /// What the checks have found so far.
    pub faults: Vec<Fault>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wish {
    pub backend: Backend,
    /// The flag or variable, as the user wrote it.
    pub by: String,
}

/// Names the layer or the file at fault, with every reason.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct PlanError(pub(crate) String);

pub fn resolve(facts: Facts<'_>) -> Result<Plan, PlanError> {
    let Facts { card, program, preferences, .. } = facts;
    if card.capability < OLDEST_CAPABILITY {
        let fix = "use an A100 or newer, or pass --device cpu";
        return Err(PlanError(format!("{card} is older than sm_{OLDEST_CAPABILITY}, which the kernels need; {fix}")));
    }
    if preferences.fp8_cache && !card.converts_fp8() {
        return Err(PlanError(format!("--kv-cache-dtype fp8 needs sm_89 or later, not {card}; leave the flag out")));
    }
    let layers = Layer::all(program);
    if let Some(config) = &preferences.tuned {
        layers.iter().try_for_each(|layer| config.check(layer))?;
    }
    let built_in = TunedConfig::built_in(card)?;
    let configs: Vec<_> = preferences.tuned.iter().chain(&built_in).collect();
    let layers = layers.into_iter().map(|layer| plan_layer(facts, &configs, layer)).collect::<Result<Vec<_>, _>>()?;
    let Preferences { batch_invariant, fp8_cache, faults, .. } = preferences.clone();
    let is_faulty = faults.iter().any(|fault| fault.family == Family::HopperAttention);
    let attention = if is_faulty { Attention::Portable } else { Attention::best(card) };
    Ok(Plan { card: card.clone(), attention, batch_invariant, fp8_cache, faults, notes: notes(facts, &layers), layers })
}

fn plan_layer(facts: Facts<'_>, configs: &[&TunedConfig], layer: Layer) -> Result<LayerPlan, PlanError> {
    let refused = |backend| refusal(facts, backend, &layer);
    if let Some(forced) = facts.preferences.forced.as_ref().filter(|_| layer.is_experts())
        && let Some(reason) = refused(forced.backend)
    {
        let Wish { backend, by } = forced;
        let fix = "choose another back end, or leave the choice to octavo";
        return Err(PlanError(format!("{by} asks for {backend}, which cannot run {layer}: {reason}; {fix}")));
    }
    let allowed: Vec<_> = Backend::ALL.into_iter().filter(|&backend| refused(backend).is_none()).collect();

    let best = |tokens, allowed: &[Backend]| {
        let measured = |config: &&TunedConfig| {
            Some((config.fastest(facts.card, &layer, tokens, allowed)?, config.describe(facts.card)))
        };
        let guessed = || Some((rule_of_thumb(facts.card, &layer, tokens, allowed)?, RULE_OF_THUMB.into()));
        configs.iter().find_map(measured).or_else(guessed)
    };
    let range = |max_tokens| {
        let (choice, source) = match facts.preferences.batch_invariant {
            true => invariant::choose(facts.card, &layer, max_tokens, &allowed, best)?,
            false => best(max_tokens, &allowed)?,
        };
        Some(Range { max_tokens, choice, source })
    };
    let Some(ranges) = layer.sizes(facts.program, facts.step_tokens).map(range).collect::<Option<Vec<_>>>() else {
        let reason = |backend| format!("{backend}: {}", refused(backend).unwrap_or("no tile fits".into()));
        let reasons = Backend::ALL.map(reason).join("; ");
        return Err(PlanError(format!("no back end can run {layer} on {} ({reasons})", facts.card)));
    };

    let rivals = Backend::ALL.into_iter().filter(|&backend| backend != Backend::CublasLt || !layer.is_experts());
    let unused = rivals.filter(|&backend| ranges.iter().all(|it| it.choice.backend != backend));
    let unused = unused.map(|it| (it, refused(it).unwrap_or("another is preferred at every size".into()))).collect();
    Ok(LayerPlan { layer, ranges, unused })
}

fn refusal(facts: Facts<'_>, backend: Backend, layer: &Layer) -> Option<String> {
    let Preferences { forced, not_for_experts, not_at_all, faults, .. } = facts.preferences;
    if let Some(fault) = faults.iter().find(|fault| fault.family == Family::Products(backend)) {
        return Some(format!("it failed the self-check ({})", fault.reason));
    }
    let displacing = forced.iter().filter(|wish| wish.backend != backend);
    let for_experts = displacing.chain(not_for_experts.iter().filter(|wish| wish.backend == backend));
    let mut against =
        for_experts.filter(|_| layer.is_experts()).chain(not_at_all.iter().filter(|it| it.backend == backend));
    let refusal = against.next().map(|wish| format!("because of {}", wish.by));
    let refusal = refusal.or_else(|| backend.refusal(facts.card, layer));
    refusal.or_else(|| library_refusal(facts).filter(|_| backend == Backend::CublasLt).map(String::from))
}

fn library_refusal(facts: Facts<'_>) -> Option<&'static str> {
    if facts.program.rank.count > 1 {
        return Some("it loads kernels as it meets new sizes, which can deadlock ranks that wait for each other");
    }
    facts.preferences.batch_invariant.then_some("its order of sums changes with the batch")
}

fn rule_of_thumb(card: &Card, layer: &Layer, tokens: usize, allowed: &[Backend]) -> Option<Choice> {
    let is_small = match *layer {
        Layer::Experts { routed, top_k, .. } => tokens * top_k <= EXPERT_LATENCY_TOKENS * routed,
        Layer::Project(_) | Layer::Logits(_) | Layer::Mlp { .. } => tokens <= DENSE_LATENCY_TOKENS,
    };
    let order = match is_small {
        true => [Backend::Latency, Backend::CublasLt, Backend::DeepGemm, Backend::Cutlass],
        false => [Backend::CublasLt, Backend::DeepGemm, Backend::Cutlass, Backend::Latency],
    };
    let best_guess = |backend: Backend| backend.candidates(card, layer, tokens).first().copied();
    order.into_iter().filter(|backend| allowed.contains(backend)).find_map(best_guess)
}

fn notes(facts: Facts<'_>, layers: &[LayerPlan]) -> Vec<String> {
    let ranges = || layers.iter().flat_map(|layer| &layer.ranges);
    let mut notes = Vec::new();
    if let Some(Wish { backend, by }) = &facts.preferences.forced {
        notes.push(match layers.iter().any(|planned| planned.layer.is_experts()) {
            true => format!("{by} selects {backend} for the experts; dense layers are not affected"),
            false => format!("{by} has no effect, since this model has no experts"),
        });
    }
    for Fault { family, reason } in facts.preferences.faults.iter().filter(|it| it.family == Family::HopperAttention) {
        notes.push(format!("{family} is off: it failed the self-check ({reason})"));
    }
    if facts.preferences.batch_invariant {
        notes.push("--batch-invariant keeps each layer, and attention, to one order of sums at every size".into());
    }
    if facts.preferences.fp8_cache {
        notes.push("the KV cache is E4M3 with a scale of one; a checkpoint's own KV scales are not used".into());
    }
    if let Some(source) = facts.preferences.tuned.as_ref().map(|config| config.describe(facts.card))
        && ranges().all(|range| range.source != source)
    {
        notes.push(format!("nothing {source} applies to this model, card and back end"));
    }
    if ranges().any(|range| range.source == RULE_OF_THUMB) {
        notes.push("`octavo tune` replaces the rule of thumb with measurements on this card".into());
    }
    notes
}
