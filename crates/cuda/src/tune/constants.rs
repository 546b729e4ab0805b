//! Tries other values for the constants that were fitted on an H100, each on the steps that it affects.

use octavo_ops::Program;
use octavo_resolver::{Constant, PlanInputs, PlanOptions, TunedConfig, resolve};

use super::random_step::first_layers;
use super::{Revision, STEP_NOISE, StepShape, Tuner};
use crate::error::Result;

impl Tuner {
    /// Records a constant only where another value is faster, since one config holds them for all of a card's models.
    /// A constant that affects no step of up to `step_tokens` is left out.
    pub fn tune_constants(
        &mut self,
        program: &Program,
        step_tokens: usize,
        config: &mut TunedConfig,
    ) -> Result<Vec<Revision>> {
        let program = &first_layers(program);
        let options = &PlanOptions { tuned: Some(config.clone()), ..PlanOptions::default() };
        let mut plan = resolve(PlanInputs { card: self.card(), program, step_tokens, options })?;
        let mut revisions = Vec::new();
        for constant in Constant::ALL {
            let mut shapes = affected_steps(constant);
            shapes.retain(|shape| shape.sequences * shape.tokens <= step_tokens);
            if shapes.is_empty() {
                continue;
            }
            let current = plan.constants[constant];
            let micros_before = self.mean_step_micros(program, &plan, &shapes)?;
            let mut micros_after = micros_before;
            for &value in constant.candidates().iter().filter(|&&value| value != current) {
                let mut rival = plan.clone();
                rival.constants[constant] = value;
                let micros = self.mean_step_micros(program, &rival, &shapes)?;
                if micros * STEP_NOISE < micros_after {
                    config.record_constant(constant, value);
                    plan = rival;
                    micros_after = micros;
                }
            }
            let subject = format!("{} {}", constant.name(), plan.constants[constant]);
            revisions.push(Revision { subject, micros_before, micros_after });
        }
        Ok(revisions)
    }
}

fn affected_steps(constant: Constant) -> Vec<StepShape> {
    let decode = |sequences| StepShape { sequences, tokens: 1, context: 1024 };
    let prefill = |sequences, tokens, context| StepShape { sequences, tokens, context };
    match constant {
        Constant::PdlWaitNanos => vec![decode(1), decode(8)],
        Constant::ExpertsMaySpill => vec![decode(1), decode(8), decode(32)],
        Constant::ShortPrefillTokens => {
            constant.candidates().iter().flat_map(|&tokens| [prefill(1, tokens, 0), prefill(1, tokens, 4096)]).collect()
        }
        Constant::AbsorbedPrefillTokens => [48, 96, 160, 224].map(|tokens| prefill(1, tokens, 32 << 10)).into(),
        Constant::PermuteAboveRows => vec![prefill(1, 1024, 0), prefill(1, 4096, 0)],
        Constant::Int8OutputsAboveTokens => [1, 2, 4, 8].map(|sequences| prefill(sequences, 1024, 0)).into(),
        Constant::L2SectionMib => vec![prefill(4, 256, 8192), prefill(8, 1024, 0)],
        // It depends on the links, which one card cannot show.
        Constant::SharesAboveTokens => Vec::new(),
    }
}
