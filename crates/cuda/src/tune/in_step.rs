//! The smallest batches are tuned inside a whole step. There a kernel loads its weights while its neighbours run, so
//! what matters is whether they all fit on an SM together, which the timing of one GEMM cannot see.

use std::collections::{HashMap, HashSet};

use octavo_ops::Program;
use octavo_resolver::{Backend, GemmConfig, GemmProblem, Plan, PlanInputs, PlanOptions, Tile, TunedConfig, resolve};

use super::gemm::{Candidate, LATENCY_ONLY_TOKENS};
use super::random_step::first_layers;
use super::small_step::{NOISE, SmallStep, with_choice};
use super::{Revision, Tuner};
use crate::error::Result;

const ROUNDS: usize = 3;

impl Tuner {
    /// Revises what [`Self::tune_gemm`] recorded.
    pub fn tune_in_step(&mut self, program: &Program, config: &mut TunedConfig) -> Result<Vec<Revision>> {
        let card = self.card().clone();
        let program = first_layers(program);
        let options = PlanOptions { tuned: Some(config.clone()), ..PlanOptions::default() };
        let plan = resolve(PlanInputs {
            card: &card,
            program: &program,
            step_tokens: LATENCY_ONLY_TOKENS,
            options: &options,
        })?;
        let sizes = (0..=LATENCY_ONLY_TOKENS.ilog2()).map(|exponent| 1 << exponent);
        sizes.map(|tokens| self.descend(&program, plan.clone(), tokens, config)).collect()
    }

    /// Tries each GEMM problem's candidates, then the winners' neighbours, and keeps any that shortens the step.
    fn descend(
        &mut self,
        program: &Program,
        mut plan: Plan,
        tokens: usize,
        config: &mut TunedConfig,
    ) -> Result<Revision> {
        let card = self.card().clone();
        let mut step = SmallStep::stage(&mut self.harness, program, &plan, tokens)?;
        let before = step.micros_under(&mut self.harness, plan.clone())?;
        let mut best = before;
        let mut tried = HashSet::new();
        let mut improving: Vec<_> =
            GemmProblem::all(program).into_iter().filter(|it| *it != GemmProblem::head(program)).collect();
        for round in 0..ROUNDS {
            let mut trials = Vec::new();
            for problem in improving.drain(..) {
                let current = plan.choice(&problem, tokens);
                let mut choices =
                    if round == 0 { Backend::Latency.candidates(&card, &problem, tokens) } else { vec![] };
                choices.extend(neighbours(&problem, current));
                choices.retain(|&it| {
                    it != current && it.backend.accepts(&card, &problem, it) && tried.insert((problem, it))
                });
                trials.extend(choices.into_iter().map(|choice| (problem, current, choice)));
            }
            let ahead =
                trials.iter().map(|(problem, _, it)| step.launches_under(with_choice(&plan, problem, tokens, *it)));
            self.harness.load(&ahead.collect::<Result<Vec<_>>>()?.concat())?;
            for (problem, origin, choice) in trials {
                let choice = combined(origin, plan.choice(&problem, tokens), choice);
                let trial = with_choice(&plan, &problem, tokens, choice);
                let micros = step.micros_under(&mut self.harness, trial.clone())?;
                if micros * NOISE < best {
                    (best, plan) = (micros, trial);
                    improving.push(problem);
                }
            }
            improving.dedup();
        }
        for problem in GemmProblem::all(program).into_iter().filter(|it| *it != GemmProblem::head(program)) {
            let candidate = Candidate { tokens, choice: plan.choice(&problem, tokens) };
            if tried.iter().any(|it| it.0 == problem) && self.passes(&problem, candidate, &mut HashMap::new())? {
                let alone = self.harness.time(&candidate.case(&problem))?;
                config.record_gemm(&problem, tokens, &[(candidate.choice, alone.as_secs_f64() * 1e6)]);
            }
        }
        Ok(Revision { subject: format!("{tokens} tokens"), micros_before: before, micros_after: best })
    }
}

/// Choices that differ from this one in one GEMM's tile, by one move. The kernels may not accept them all.
fn neighbours(problem: &GemmProblem, choice: GemmConfig) -> Vec<GemmConfig> {
    match *problem {
        _ if choice.backend != Backend::Latency => Vec::new(),
        GemmProblem::Linear(matrix) | GemmProblem::Logits(matrix) => {
            choice.tile.latency_neighbours(&matrix).map(|tile| GemmConfig { tile, down_tile: tile, ..choice }).collect()
        }
        GemmProblem::Mlp { gate_up, down, .. } | GemmProblem::Experts { gate_up, down, .. } => {
            let second = choice.down_tile.latency_neighbours(&down).map(|down_tile| GemmConfig { down_tile, ..choice });
            choice.tile.latency_neighbours(&gate_up).map(|tile| GemmConfig { tile, ..choice }).chain(second).collect()
        }
    }
}

/// Applies to `current` the change that `candidate` makes to `origin`, so that a gain in the other GEMM's tile is kept.
fn combined(origin: GemmConfig, current: GemmConfig, candidate: GemmConfig) -> GemmConfig {
    if (current.backend, current.tile.tokens) != (candidate.backend, candidate.tile.tokens) {
        return candidate;
    }
    let newer = |tile: fn(&GemmConfig) -> Tile| {
        if tile(&candidate) == tile(&origin) { tile(&current) } else { tile(&candidate) }
    };
    GemmConfig { tile: newer(|it| it.tile), down_tile: newer(|it| it.down_tile), ..candidate }
}
