//! What a first start measures inside a step of one token: the leading tiles of each GEMM.

use std::cmp::Reverse;

use octavo_ops::Program;
use octavo_resolver::{
    Backend, Card, Constants, DecodeConfig, GemmConfig, GemmPlan, GemmProblem, Plan, PlanInputs, PlanOptions, Tile,
    resolve,
};
use serde::{Deserialize, Serialize};

use super::bench::launches_of;
use super::contests::{Choice, Contest, Entrant, starting_with};
use crate::driver::Launch;
use crate::error::Result;
use crate::tune::random_step::first_layers;
use crate::tune::small_step::{SmallStep, with_choice};
use crate::verify::self_check::Check;

pub(super) const TOKENS: usize = 1;
/// Each costs a compile.
const TILES_PER_GEMM: usize = 10;

/// A step of a model's first layers and all that its plan says of it, as data that another process can be given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct OneTokenStep {
    program: Program,
    constants: Constants,
    fp8_kv_cache: bool,
    gemms: Vec<(GemmProblem, GemmConfig)>,
    /// In the order of a plan's attention shapes.
    decodes: Vec<DecodeConfig>,
}

/// The tiles to try for one GEMM of the step.
#[derive(Debug)]
pub(crate) struct RivalTiles {
    pub(crate) problem: GemmProblem,
    is_down: bool,
    tiles: Vec<Tile>,
}

impl OneTokenStep {
    /// None for a data-parallel rank, whose experts take their tokens from the other ranks.
    pub(crate) fn of(program: &Program, plan: &Plan) -> Option<Self> {
        let program = Some(first_layers(program)).filter(|_| program.mesh.dp == 1)?;
        let gemms = GemmProblem::all(&program).into_iter().map(|it| (it, plan.choice(&it, TOKENS))).collect();
        let decodes = plan.attention.iter().map(|planned| planned.decode_config(TOKENS)).collect();
        Some(Self { program, constants: plan.constants, fp8_kv_cache: plan.fp8_kv_cache, gemms, decodes })
    }

    pub(super) fn program(&self) -> &Program {
        &self.program
    }

    pub(crate) fn plan(&self, card: &Card) -> Result<Plan> {
        let options = &PlanOptions { fp8_kv_cache: self.fp8_kv_cache, ..PlanOptions::default() };
        let mut plan = resolve(PlanInputs { card, program: &self.program, step_tokens: TOKENS, options })?;
        plan.constants = self.constants;
        for (planned, &decode) in plan.attention.iter_mut().zip(&self.decodes) {
            planned.decode.iter_mut().for_each(|range| range.choice = decode);
        }
        Ok(with_choices(plan, &self.gemms))
    }

    /// For the GEMMs that `served`, the whole model's plan, leaves untuned. The largest come first. The LM head has no
    /// neighbours that matter.
    pub(crate) fn rivals(&self, served: &Plan) -> Vec<RivalTiles> {
        let is_open = |planned: &&GemmPlan| {
            let on_latency =
                |&(problem, choice): &(_, GemmConfig)| problem == planned.problem && choice.backend == Backend::Latency;
            !planned.is_tuned
                && planned.problem != GemmProblem::head(&self.program)
                && self.gemms.iter().any(on_latency)
        };
        let mut problems = Vec::from_iter(served.gemms.iter().filter(is_open).map(|planned| planned.problem));
        problems.sort_by_key(|problem| Reverse(problem.matrices().map(|matrix| matrix.bytes())));
        problems.into_iter().flat_map(|problem| RivalTiles::of(&served.card, problem)).collect()
    }

    pub(crate) fn launches(&self, plan: &Plan) -> Result<Vec<Launch>> {
        SmallStep::dry_launches(&self.program, plan, TOKENS)
    }

    /// Each entrant differs in one tile from what `plan` has.
    pub(crate) fn contest(&self, plan: &Plan, rivals: &RivalTiles) -> Contest {
        let problem = rivals.problem;
        let current = plan.choice(&problem, TOKENS);
        let others = rivals.tiles.iter().map(|&tile| rivals.placed(tile, current));
        let others = others.filter(|&choice| choice.backend.accepts(&plan.card, &problem, choice));
        let entrant = |choice| Entrant {
            choice: Choice::Gemm(problem, choice),
            timed: Vec::new(),
            checked: Check::of_gemm(&self.program, problem, TOKENS, choice),
        };
        Contest { tokens: TOKENS, entrants: starting_with(current, others).map(entrant).collect() }
    }
}

impl RivalTiles {
    fn of(card: &Card, problem: GemmProblem) -> Vec<Self> {
        let candidates = Backend::Latency.candidates(card, &problem, TOKENS);
        let leading = |is_down| {
            let mut tiles = Vec::new();
            for tile in candidates.iter().map(|choice| if is_down { choice.down_tile } else { choice.tile }) {
                if tiles.len() < TILES_PER_GEMM && !tiles.contains(&tile) {
                    tiles.push(tile);
                }
            }
            Self { problem, is_down, tiles }
        };
        match problem {
            GemmProblem::Linear(_) | GemmProblem::Logits(_) => vec![leading(false)],
            GemmProblem::Mlp { .. } | GemmProblem::Experts { .. } => vec![leading(false), leading(true)],
        }
    }

    fn placed(&self, tile: Tile, choice: GemmConfig) -> GemmConfig {
        match self.problem {
            GemmProblem::Linear(_) | GemmProblem::Logits(_) => GemmConfig { tile, down_tile: tile, ..choice },
            _ if self.is_down => GemmConfig { down_tile: tile, ..choice },
            _ => GemmConfig { tile, ..choice },
        }
    }
}

pub(super) fn with_choices(plan: Plan, choices: &[(GemmProblem, GemmConfig)]) -> Plan {
    choices.iter().fold(plan, |plan, (problem, choice)| with_choice(&plan, problem, TOKENS, *choice))
}

pub(crate) fn with_entrant(plan: &Plan, entrant: Choice) -> Plan {
    match entrant {
        Choice::Gemm(problem, choice) => with_choice(plan, &problem, TOKENS, choice),
        Choice::Decode(..) => plan.clone(),
    }
}

/// Those of the entrant's checks that run a GEMM kernel of the `step`. Any other would cost a compile for nothing.
pub(crate) fn checks_within(step: &[Launch], plan: &Plan, entrant: &Entrant) -> Vec<Check> {
    let is_served = |it: &Launch| it.kernel.file.starts_with("gemm/") && step.iter().any(|own| own.kernel == it.kernel);
    let applies = |check: &&Check| launches_of(&plan.card, plan.constants, check).iter().any(is_served);
    entrant.checked.iter().filter(applies).cloned().collect()
}
