//! Chooses decode attention's kernel and KV splits for each number of rows.

use octavo_ops::Program;
use octavo_resolver::{Plan, PlanInputs, PlanOptions, TunedConfig, resolve};

use super::random_step::first_layers;
use super::{Revision, STEP_NOISE, StepShape, Tuner};
use crate::error::Result;
use crate::ops::attention::AttentionConfig;
use crate::verify::cases::attention::{self, AttentionHeads};

/// More rows than this fill the card whatever their config.
pub(super) const MOST_ROWS: usize = 256;
const SHORT_CONTEXT: usize = 1024;
const LONGEST_CONTEXT: usize = 32 << 10;
/// The most tokens that the rows of a timed step hold together.
const CACHED_TOKENS: usize = 256 << 10;

impl Tuner {
    /// Records the fastest config that is right, for each range of up to `most_rows` decode rows.
    pub fn tune_attention(
        &mut self,
        program: &Program,
        most_rows: usize,
        fp8_kv_cache: bool,
        config: &mut TunedConfig,
    ) -> Result<Vec<Revision>> {
        let program = &first_layers(program);
        let options = &PlanOptions { tuned: Some(config.clone()), fp8_kv_cache, ..PlanOptions::default() };
        let plan = resolve(PlanInputs { card: self.card(), program, step_tokens: most_rows.min(MOST_ROWS), options })?;
        let mut revisions = Vec::new();
        for (index, planned) in plan.attention.iter().enumerate() {
            for (range, rows) in planned.decode.iter().map(|range| range.max_tokens).enumerate() {
                let with = |decode| {
                    let mut plan = plan.clone();
                    plan.attention[index].decode[range].choice = decode;
                    plan
                };
                let current = planned.decode_config(rows);
                let shapes = timed_steps(rows);
                let micros_before = self.mean_step_micros(program, &plan, &shapes)?;
                let mut best = current;
                let mut micros_after = micros_before;
                for rival in planned.problem.candidates(&plan.card, rows).into_iter().filter(|&it| it != current) {
                    let rival_plan = with(rival);
                    let micros = self.mean_step_micros(program, &rival_plan, &shapes)?;
                    if micros * STEP_NOISE < micros_after && self.attention_passes(program, &rival_plan, rows)? {
                        best = rival;
                        micros_after = micros;
                    }
                }
                config.record_decode(&planned.problem, rows, best);
                let kv_splits = planned.problem.shape.kv_splits(&plan.card, best);
                let subject =
                    format!("{rows} rows of {}: {}, {kv_splits} KV splits", planned.problem.shape, best.kernel);
                revisions.push(Revision { subject, micros_before, micros_after });
            }
        }
        Ok(revisions)
    }

    fn attention_passes(&mut self, program: &Program, plan: &Plan, rows: usize) -> Result<bool> {
        for heads in AttentionHeads::all(program) {
            let method = AttentionConfig::of(plan, heads.shape(), rows, 1);
            let name = format!("{:?} for {} at {rows} rows", method.decode, heads.shape());
            if !self.matches_reference(&attention::step_case(name, method, heads, rows))? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// One config serves every length of context, so it is timed on a short one and a long one.
pub(super) fn timed_steps(rows: usize) -> Vec<StepShape> {
    let mut contexts = vec![SHORT_CONTEXT, (CACHED_TOKENS / rows).min(LONGEST_CONTEXT)];
    contexts.dedup();
    contexts.into_iter().map(|context| StepShape { sequences: rows, tokens: 1, context }).collect()
}
