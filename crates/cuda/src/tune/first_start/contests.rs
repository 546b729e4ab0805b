//! What a first start measures, with the most valuable first, since its time may run out.

use std::cmp::Reverse;
use std::fmt;

use octavo_ops::Program;
use octavo_resolver::{
    AttentionPlan, AttentionProblem, DecodeConfig, GemmConfig, GemmPlan, GemmProblem, Plan, TunedConfig,
};

use crate::ops::attention::AttentionConfig;
use crate::tune::attention::{MOST_ROWS, timed_steps};
use crate::tune::gemm::{LATENCY_ONLY_TOKENS, rivals};
use crate::verify::cases::attention::AttentionHeads;
use crate::verify::self_check::Check;

const CANDIDATES_PER_BACKEND: usize = 2;
const DECODE_CANDIDATES: usize = 5;

/// The ways to run one operation at one batch size.
#[derive(Clone, Debug)]
pub(crate) struct Contest {
    pub(crate) tokens: usize,
    /// The plan's own choice comes first.
    pub(crate) entrants: Vec<Entrant>,
}

#[derive(Clone, Debug)]
pub(crate) struct Entrant {
    pub(crate) choice: Choice,
    /// Its time is the geometric mean of these. None if it is timed inside a step.
    pub(crate) timed: Vec<Check>,
    pub(crate) checked: Vec<Check>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Choice {
    Gemm(GemmProblem, GemmConfig),
    Decode(AttentionProblem, DecodeConfig),
}

impl Choice {
    pub(crate) fn record(self, tokens: usize, micros: f64, config: &mut TunedConfig) {
        match self {
            Self::Gemm(problem, choice) => config.record_gemm(&problem, tokens, &[(choice, micros)]),
            Self::Decode(problem, choice) => config.record_decode(&problem, tokens, choice),
        }
    }
}

/// The alternate form has a GEMM's tiles too.
impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gemm(problem, choice) if f.alternate() => {
                let mut tiles = Vec::from([choice.tile, choice.down_tile].map(<[usize; 5]>::from));
                tiles.dedup();
                write!(f, "{} {problem} with tiles {tiles:?}", choice.backend)
            }
            Self::Gemm(problem, choice) => write!(f, "{} {problem}", choice.backend),
            Self::Decode(problem, choice) => write!(f, "{} decode of {}", choice.kernel, problem.shape),
        }
    }
}

/// None if every GEMM is tuned for the card. All of `kinds` are plans for one card and one size of step.
pub(crate) fn list(kinds: &[(&Program, &Plan)]) -> Vec<Contest> {
    let mut untuned: Vec<&GemmPlan> = Vec::new();
    for planned in kinds.iter().flat_map(|(_, plan)| &plan.gemms) {
        if !planned.is_tuned && untuned.iter().all(|known| known.problem != planned.problem) {
            untuned.push(planned);
        }
    }
    let Some(&(program, plan)) = kinds.first().filter(|_| !untuned.is_empty()) else { return Vec::new() };
    untuned.sort_by_key(|planned| Reverse(planned.problem.matrices().map(|matrix| matrix.bytes())));
    let gemms = untuned.into_iter().flat_map(|planned| of_gemm(plan, planned));
    let attention = plan.attention.iter().flat_map(|planned| of_attention(program, plan, planned));
    let mut contests = Vec::from_iter(gemms.chain(attention).filter(|contest| contest.entrants.len() > 1));
    let full_step = contests.iter().map(|contest| contest.tokens).max().unwrap_or(0);
    // A busy server's steps are mostly decode batches of these sizes, or full of prompts.
    let usual = [32, full_step, 128, 64, 16, 256];
    let rank = |tokens| usual.iter().position(|&size| size == tokens).unwrap_or(usual.len());
    contests.sort_by_key(|contest| (rank(contest.tokens), Reverse(contest.tokens)));
    contests
}

/// The smallest batches are left out, since only a whole step shows which of their kernels is faster.
fn of_gemm(plan: &Plan, planned: &GemmPlan) -> Vec<Contest> {
    let problem = planned.problem;
    let ranges = planned.ranges.iter().filter(|range| range.max_tokens > LATENCY_ONLY_TOKENS);
    let contest = |(tokens, planned_choice)| {
        let backends = rivals(&plan.card, &problem, tokens).filter(|backend| planned.allowed.contains(backend));
        let leading = backends.flat_map(|backend| {
            backend.candidates(&plan.card, &problem, tokens).into_iter().take(CANDIDATES_PER_BACKEND)
        });
        let entrant = |choice| {
            let checks = vec![Check::Gemm { problem, tokens, choice, routing: None }];
            Entrant { choice: Choice::Gemm(problem, choice), timed: checks.clone(), checked: checks }
        };
        Contest { tokens, entrants: starting_with(planned_choice, leading).map(entrant).collect() }
    };
    ranges.map(|range| (range.max_tokens, range.choice)).map(contest).collect()
}

fn of_attention(program: &Program, plan: &Plan, planned: &AttentionPlan) -> Vec<Contest> {
    let problem = planned.problem;
    let mut all_heads = AttentionHeads::all(program);
    all_heads.retain(|heads| heads.shape() == problem.shape);
    let is_open = |tokens: usize| tokens <= MOST_ROWS && !all_heads.is_empty();
    let ranges = planned.decode.iter().filter(|range| range.is_guessed() && is_open(range.max_tokens));
    let contest = |(rows, planned_choice)| {
        let entrant = |decode| {
            let method = AttentionConfig { decode, ..AttentionConfig::of(plan, problem.shape, rows, 1) };
            let timed = all_heads.iter().flat_map(|&heads| {
                timed_steps(rows).into_iter().map(move |it| Check::Decode { method, heads, rows, context: it.context })
            });
            let checked = all_heads.iter().map(|&heads| Check::Attention { method, heads, decodes: rows });
            Entrant { choice: Choice::Decode(problem, decode), timed: timed.collect(), checked: checked.collect() }
        };
        let leading = problem.candidates(&plan.card, rows).into_iter().take(DECODE_CANDIDATES);
        Contest { tokens: rows, entrants: starting_with(planned_choice, leading).map(entrant).collect() }
    };
    ranges.map(|range| (range.max_tokens, range.choice)).map(contest).collect()
}

pub(super) fn starting_with<T: Copy + PartialEq>(first: T, others: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
    std::iter::once(first).chain(others.filter(move |other| *other != first))
}
