//! The smallest batches are tuned inside a whole step. There a kernel loads its weights while its neighbours run, so
//! what matters is whether they all fit on an SM together, which the timing of one layer cannot see.

use std::collections::HashMap;

use octavo_ops::{Matrix, MatrixId, Op, Program};
use octavo_resolver::{Backend, Choice, Facts, Layer, Plan, Preferences, TunedConfig, resolve};

use super::{Entrant, LATENCY_ALONE, Tuner};
use crate::error::{Error, Result};
use crate::launch::Launch;
use crate::memory::Memory;
use crate::model::{RandomStep, StepShape};
use crate::queue::{Needs, Queue, Workspace};

/// Enough to pass DeepSeek's three dense layers, and to overflow L2.
const LAYERS: usize = 7;
const CONTEXT_TOKENS: usize = 1024;
/// More than a step of a few decode rows takes under any plan.
const ROOM: Needs = Needs { scratch_bytes: 256 << 20, table_bytes: 0 };
/// A step is timed more steadily than a layer, and a layer is a small part of it.
const NOISE: f64 = 1.002;

impl Tuner {
    /// Revises what [`Self::tune`] recorded. Gives each batch size, with the microseconds that the model's first
    /// layers took before and after.
    pub fn tune_in_step(&mut self, program: &Program, config: &mut TunedConfig) -> Result<Vec<(usize, f64, f64)>> {
        let (card, program) = (self.card().clone(), first_layers(program));
        let preferences = Preferences { tuned: Some(config.clone()), ..Preferences::default() };
        let plan =
            resolve(Facts { card: &card, program: &program, step_tokens: LATENCY_ALONE, preferences: &preferences })?;
        let sizes = (0..=LATENCY_ALONE.ilog2()).map(|exponent| 1 << exponent);
        sizes.map(|tokens| self.descend(&program, plan.clone(), tokens, config)).collect()
    }

    /// Tries each layer's candidates in turn, and keeps any that shortens the step.
    fn descend(
        &mut self,
        program: &Program,
        mut plan: Plan,
        tokens: usize,
        config: &mut TunedConfig,
    ) -> Result<(usize, f64, f64)> {
        let (card, shape) = (self.card().clone(), StepShape { sequences: tokens, tokens: 1, context: CONTEXT_TOKENS });
        let mut staged = self.bench.stage(&|scene| RandomStep::new(scene, program, &plan, shape), 0)?;
        let mut memory = Memory::on(&self.bench.gpu);
        let workspace = Workspace::new(&mut memory, ROOM)?;
        let mut launches_under = |plan: Plan| {
            let mut queue = Queue::new(&card, workspace);
            staged.result.requeue(&mut queue, plan);
            let fits = ROOM.covers(queue.needs());
            fits.then_some(queue.launches).ok_or_else(|| Error::Setup("the model is too wide to tune in a step".into()))
        };
        let before = self.step_micros(&launches_under(plan.clone())?)?;
        let mut best = before;
        for layer in Layer::all(program).into_iter().filter(|layer| *layer != Layer::head(program)) {
            let candidates = Backend::Latency.candidates(&card, &layer, tokens);
            let trials = candidates.iter().map(|&choice| launches_under(with_choice(&plan, &layer, tokens, choice)));
            self.bench.kernels.prepare(&trials.collect::<Result<Vec<_>>>()?.concat())?;
            let (untouched, mut kept) = (plan.choice(&layer, tokens), None);
            // The first product's alternatives come first, so each of the second's meets the first's winner.
            for candidate in candidates.iter().copied() {
                let choice = combined(candidates[0], kept.unwrap_or(untouched), candidate);
                let micros = self.step_micros(&launches_under(with_choice(&plan, &layer, tokens, choice))?)?;
                if micros * NOISE < best && self.passes(&layer, Entrant { tokens, choice }, &mut HashMap::new())? {
                    (best, kept) = (micros, Some(choice));
                }
            }
            if let Some(choice) = kept {
                let alone = self.bench.time(&Entrant { tokens, choice }.case(&layer))?;
                config.record(&layer, tokens, &[(choice, alone.as_secs_f64() * 1e6)]);
                plan = with_choice(&plan, &layer, tokens, choice);
            }
        }
        Ok((tokens, before, best))
    }

    fn step_micros(&mut self, launches: &[Launch]) -> Result<f64> {
        const STEPS: usize = 2;
        self.bench.kernels.prepare(launches)?;
        Ok(self.bench.time_launches(&[launches; STEPS].concat())?.as_secs_f64() * 1e6 / STEPS as f64)
    }
}

/// A candidate that varies only the second product, with the first product as it is now.
fn combined(guess: Choice, current: Choice, candidate: Choice) -> Choice {
    let varies_down = candidate.tile == guess.tile && candidate.down_tile != guess.down_tile;
    if varies_down && current.tile.tokens == candidate.tile.tokens {
        Choice { tile: current.tile, ..candidate }
    } else {
        candidate
    }
}

fn with_choice(plan: &Plan, layer: &Layer, tokens: usize, choice: Choice) -> Plan {
    let mut plan = plan.clone();
    let ranges =
        plan.layers.iter_mut().filter(|planned| planned.layer == *layer).flat_map(|planned| &mut planned.ranges);
    ranges.filter(|range| range.max_tokens == tokens).for_each(|range| range.choice = choice);
    plan
}

/// The rest of the model's weights shrink to nothing, so that any model fits the card.
fn first_layers(program: &Program) -> Program {
    let norms = program.ops.iter().enumerate().filter(|(_, op)| matches!(op, Op::AddNorm(_)));
    let end = norms.map(|(index, _)| index + 1).nth(2 * LAYERS).unwrap_or(program.ops.len());
    let mut cut = Program { ops: program.ops[..end].to_vec(), draft: None, ..program.clone() };
    let matrices = |op: &Op| match op {
        Op::Embed(op) => vec![op.table],
        Op::Project(op) => vec![op.weight],
        Op::AttendLatent(op) => vec![op.expand],
        Op::Mlp(op) => vec![op.gate_up, op.down],
        Op::Experts(op) => vec![op.router, op.gate_up, op.down],
        Op::AddNorm(_) | Op::Norm(_) | Op::Attend(_) => Vec::new(),
    };
    let used: Vec<_> = cut.ops.iter().flat_map(matrices).chain([cut.head.weight]).collect();
    for (id, matrix) in cut.matrices.iter_mut().enumerate() {
        if !used.contains(&MatrixId(id)) {
            *matrix = Matrix { groups: 0, ..*matrix };
        }
    }
    cut
}
