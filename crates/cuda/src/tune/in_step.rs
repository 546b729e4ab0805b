//! The smallest batches are tuned inside a whole step. There a kernel loads its weights while its neighbours run, so
//! what matters is whether they all fit on an SM together, which the timing of one GEMM cannot see.

use std::collections::{HashMap, HashSet};

use octavo_ops::{Matrix, Program};
use octavo_resolver::{Backend, GemmConfig, GemmProblem, Plan, PlanInputs, PlanOptions, Tile, TunedConfig, resolve};

use super::gemm::{Candidate, LATENCY_ONLY_TOKENS};
use super::random_step::{RandomStep, StepShape, first_layers};
use super::{Revision, Tuner};
use crate::driver::{Launch, Memory};
use crate::error::{Error, Result};
use crate::ops::queue::{Queue, Workspace, WorkspaceSize};

const CONTEXT_TOKENS: usize = 1024;
/// More workspace than a step of a few decode rows takes under any plan.
const ROOM: WorkspaceSize = WorkspaceSize { scratch_bytes: 256 << 20, table_bytes: 0 };
/// The factor by which a change must shorten the step. A step is timed more steadily than one GEMM, which is a small
/// part of it.
const NOISE: f64 = 1.002;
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
        let shape = StepShape { sequences: tokens, tokens: 1, context: CONTEXT_TOKENS };
        let mut staged = self.harness.stage(&|fixture| RandomStep::new(fixture, program, &plan, shape), 0)?;
        let mut memory = Memory::on(&self.harness.gpu);
        let workspace = Workspace::new(&mut memory, ROOM)?;
        let mut launches_under = |plan: Plan| {
            let mut queue = Queue::new(&card, plan.constants, workspace);
            staged.result.requeue(&mut queue, plan);
            let fits = ROOM.covers(queue.needs());
            fits.then_some(queue.launches).ok_or_else(|| Error::Setup("the model is too wide to tune in a step".into()))
        };
        let before = self.step_micros(&launches_under(plan.clone())?)?;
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
            let ahead = trials.iter().map(|(problem, _, it)| launches_under(with_choice(&plan, problem, tokens, *it)));
            self.harness.load(&ahead.collect::<Result<Vec<_>>>()?.concat())?;
            for (problem, origin, choice) in trials {
                let choice = combined(origin, plan.choice(&problem, tokens), choice);
                let trial = with_choice(&plan, &problem, tokens, choice);
                let micros = self.step_micros(&launches_under(trial.clone())?)?;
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

    fn step_micros(&mut self, launches: &[Launch]) -> Result<f64> {
        const STEPS: usize = 2;
        self.harness.load(launches)?;
        Ok(self.harness.time_launches(&[launches; STEPS].concat())?.as_secs_f64() * 1e6 / STEPS as f64)
    }
}

/// Choices that differ from this one in one GEMM's tile, by one move. The kernels may not accept them all.
fn neighbours(problem: &GemmProblem, choice: GemmConfig) -> Vec<GemmConfig> {
    let moves = |matrix: Matrix, tile: Tile| {
        let Tile { rows, split_k, cluster, stages, .. } = tile;
        let moved = [
            Tile { rows: 2 * rows, stages: stages.div_ceil(2), ..tile },
            Tile { rows: 2 * rows, split_k: split_k.div_ceil(2), ..tile },
            Tile { rows: rows / 2, stages: 2 * stages, ..tile },
            Tile { split_k: 2 * split_k, stages: stages.div_ceil(2), ..tile },
            Tile { split_k: split_k.div_ceil(2), stages: 2 * stages, ..tile },
            Tile { split_k: split_k.div_ceil(2), ..tile },
            Tile { stages: stages + stages.div_ceil(3), ..tile },
            Tile { stages: stages - stages.div_ceil(3), ..tile },
            Tile { cluster: cluster / 2, ..tile },
            Tile { cluster: 2 * cluster, ..tile },
        ];
        // No warp should be idle, and no stage of its ring.
        let k_blocks = Tile::latency_k_blocks(&matrix);
        let busy = moved.into_iter().filter(move |it| (1..=k_blocks).contains(&(it.split_k * it.cluster)));
        busy.map(move |it| Tile { stages: it.stages.min(k_blocks.div_ceil(it.split_k * it.cluster)), ..it })
    };
    match *problem {
        _ if choice.backend != Backend::Latency => Vec::new(),
        GemmProblem::Linear(matrix) | GemmProblem::Logits(matrix) => {
            moves(matrix, choice.tile).map(|tile| GemmConfig { tile, down_tile: tile, ..choice }).collect()
        }
        GemmProblem::Mlp { gate_up, down, .. } | GemmProblem::Experts { gate_up, down, .. } => {
            let second = moves(down, choice.down_tile).map(|down_tile| GemmConfig { down_tile, ..choice });
            moves(gate_up, choice.tile).map(|tile| GemmConfig { tile, ..choice }).chain(second).collect()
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

fn with_choice(plan: &Plan, problem: &GemmProblem, tokens: usize, choice: GemmConfig) -> Plan {
    let mut plan = plan.clone();
    let ranges =
        plan.gemms.iter_mut().filter(|planned| planned.problem == *problem).flat_map(|planned| &mut planned.ranges);
    ranges.filter(|range| range.max_tokens == tokens).for_each(|range| range.choice = choice);
    plan
}
