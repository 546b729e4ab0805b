//! Puts a plan together from its parts.

use crate::constants::NEVER;
use crate::plan::RULE_OF_THUMB;
use crate::{
    Constant, Constants, KernelFamily, Override, Plan, PlanInputs, TunedConfig, attention, comm, gemm, support,
};

/// Names the operation or the file at fault, with every reason.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct PlanError(pub(crate) String);

pub fn resolve(inputs: PlanInputs<'_>) -> Result<Plan, PlanError> {
    let PlanInputs { card, options, .. } = inputs;
    support::check(inputs)?;
    let built_in = TunedConfig::built_in(card)?;
    let configs = Vec::from_iter(options.tuned.iter().chain(&options.measured).chain(&built_in));
    let mut plan = Plan {
        card: card.clone(),
        gemms: gemm::plan::resolve(inputs, &configs)?,
        attention: attention::resolve(inputs, &configs)?,
        comm: comm::resolve(inputs, &configs)?,
        constants: Constants::resolve(card, &configs),
        constant_sources: Constants::sources(card, &configs),
        batch_invariant: options.batch_invariant,
        fp8_kv_cache: options.fp8_kv_cache,
        faults: options.faults.clone(),
        notes: Vec::new(),
    };
    if options.batch_invariant {
        plan.constants[Constant::Int8OutputsAboveTokens] = NEVER;
        plan.constant_sources[Constant::Int8OutputsAboveTokens as usize] = "for --batch-invariant".into();
    }
    plan.notes = notes(inputs, &plan);
    Ok(plan)
}

fn notes(inputs: PlanInputs<'_>, plan: &Plan) -> Vec<String> {
    let options = inputs.options;
    let mut notes = Vec::new();
    if let Some(Override { backend, by }) = &options.forced {
        notes.push(match plan.experts() {
            Some(_) => format!("{by} selects {backend} for the experts; dense layers are not affected"),
            None => format!("{by} has no effect, since this model has no experts"),
        });
    }
    if let Some(fault) = options.fault(KernelFamily::HopperAttention) {
        notes.push(format!("{} is off: it failed the self-check ({})", fault.family, fault.reason));
    }
    if options.batch_invariant {
        notes.push("--batch-invariant keeps each layer, and attention, to one order of sums at every size".into());
    }
    if options.fp8_kv_cache {
        notes.push("the KV cache is E4M3, with the checkpoint's KV scales if it has any".into());
    }
    let gemm_sources = || plan.gemms.iter().flat_map(|gemm| &gemm.ranges).map(|range| &range.source);
    let decode_sources = plan.attention.iter().flat_map(|attention| &attention.decode).map(|range| &range.source);
    let mut sources = gemm_sources().chain(decode_sources).chain(plan.comm.iter().map(|comm| &comm.source));
    if let Some(tuned) = options.tuned.as_ref().map(|config| config.describe(inputs.card))
        && !sources.any(|source| *source == tuned)
        && !plan.constant_sources.contains(&tuned)
    {
        notes.push(format!("nothing {tuned} applies to this model, card and back end"));
    }
    if gemm_sources().any(|source| source == RULE_OF_THUMB) {
        notes.push("`octavo tune` replaces the rule of thumb with measurements on this card".into());
    }
    notes
}
