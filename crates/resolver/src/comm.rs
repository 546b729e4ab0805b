//! What carries a step's collectives. Tensor parallelism has an all-reduce after each layer and an all-gather of logits;
//! data parallelism has a dispatch and a combine around the experts.

use std::fmt;

use octavo_ops::Program;
use serde::Serialize;

use crate::plan::RULE_OF_THUMB;
use crate::{Card, KernelFamily, PlanError, PlanInputs, PlannedKernel, TunedConfig};

const OVER_PEER_MEMORY: &str = "over peer memory, to the ranks of a token's experts";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CommBackend {
    /// Our own kernels, which write into their peers' memory and fuse the norm.
    Custom,
    Nccl,
}

/// Everything that decides how fast an all-reduce is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllReduceProblem {
    pub ranks: usize,
    pub hidden_size: usize,
    pub ranks_share_cards: bool,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CommPlan {
    pub problem: AllReduceProblem,
    pub backend: CommBackend,
    /// Whether the ranks are data-parallel.
    pub dispatches: bool,
    /// That of a tensor-parallel group, if it has several ranks.
    pub all_reduce: Option<AllReduceProblem>,
    /// Up to here the custom all-reduce sends every rank's rows to all, in one hop. Above, it takes two hops and the
    /// fewest bytes. Both give the same bits.
    pub one_shot_max_tokens: usize,
    /// Where `one_shot_max_tokens` comes from, or why NCCL is needed.
    pub source: String,
}

impl AllReduceProblem {
    /// The most ranks that the custom kernels join; see `kernels/comm/inbox.cuh`.
    pub const MAX_CUSTOM_RANKS: usize = 8;
    /// The custom all-reduce sums a larger step in pieces of this many tokens, which bounds its buffers.
    pub const PIECE_TOKENS: usize = 1024;

    pub fn of(program: &Program, ranks_share_cards: bool) -> Self {
        Self { ranks: program.rank.count, hidden_size: program.head.input.width, ranks_share_cards }
    }

    /// How many blocks may wait for peers. On a shared card they must leave room for the peers' largest clusters.
    pub fn waiting_blocks(&self, card: &Card) -> usize {
        if self.ranks_share_cards { card.sms.div_ceil(4) } else { card.sms }
    }

    /// The most tokens that the one-shot kernel can take: a waiting block for each, and a buffer row for each rank.
    pub fn one_shot_limit(&self, card: &Card) -> usize {
        self.waiting_blocks(card).min(Self::PIECE_TOKENS / self.ranks)
    }

    /// One hop wins for as long as each token and receiver has an SM of its own.
    pub fn guess_one_shot_max_tokens(&self, card: &Card) -> usize {
        self.one_shot_limit(card).min(card.sms / self.ranks)
    }
}

pub(crate) fn resolve(inputs: PlanInputs<'_>, configs: &[&TunedConfig]) -> Result<Option<CommPlan>, PlanError> {
    let PlanInputs { card, program, options, .. } = inputs;
    let problem = AllReduceProblem::of(program, options.ranks_share_cards);
    if problem.ranks == 1 {
        return Ok(None);
    }
    let dispatches = program.mesh.dp > 1;
    let all_reduce = (program.mesh.tp > 1).then_some(AllReduceProblem { ranks: program.mesh.tp, ..problem });
    let plan = |backend, one_shot_max_tokens, source| CommPlan {
        problem,
        backend,
        dispatches,
        all_reduce,
        one_shot_max_tokens,
        source,
    };
    if let Some(reason) = custom_refusal(inputs, problem) {
        if options.batch_invariant {
            let conflict = "--batch-invariant cannot be kept with NCCL, whose order of sums varies";
            return Err(PlanError(format!("{conflict}; NCCL is needed, since {reason}")));
        }
        return Ok(Some(plan(CommBackend::Nccl, 0, reason)));
    }
    let Some(problem) = all_reduce else { return Ok(Some(plan(CommBackend::Custom, 0, OVER_PEER_MEMORY.into()))) };
    let tuned = |config: &&TunedConfig| Some((config.one_shot_max_tokens(&problem)?, config.describe(card)));
    let guess = || (problem.guess_one_shot_max_tokens(card), RULE_OF_THUMB.into());
    let (tokens, source) = configs.iter().find_map(tuned).unwrap_or_else(guess);
    // A config may come from a card with more SMs.
    let one_shot_max_tokens = tokens.min(problem.one_shot_limit(card));
    Ok(Some(plan(CommBackend::Custom, one_shot_max_tokens, source)))
}

fn custom_refusal(inputs: PlanInputs<'_>, problem: AllReduceProblem) -> Option<String> {
    if let Some(fault) = inputs.options.fault(KernelFamily::CustomAllReduce) {
        let collective = if inputs.program.mesh.dp > 1 { "dispatch" } else { "all-reduce" };
        return Some(format!("our own {collective} failed its check: {}", fault.reason));
    }
    let is_too_many = problem.ranks > AllReduceProblem::MAX_CUSTOM_RANKS;
    inputs
        .options
        .no_custom_all_reduce
        .clone()
        .or_else(|| is_too_many.then(|| "there are more than eight ranks".into()))
}

impl CommPlan {
    pub(crate) fn kernels(&self, max_tokens: usize) -> Vec<PlannedKernel> {
        let planned = |operation: &str, kernel: &str, max_tokens| PlannedKernel {
            operation: operation.into(),
            kernel: kernel.into(),
            max_tokens,
        };
        let backend = self.backend.to_string();
        let dispatch = || planned(&format!("dispatch and combine, {}", self.problem), &backend, max_tokens);
        let mut kernels = Vec::from_iter(self.dispatches.then(dispatch));
        let Some(all_reduce) = self.all_reduce.map(|problem| format!("all-reduce, {problem}")) else { return kernels };
        kernels.push(planned("all-gather of logits", &backend, max_tokens));
        if self.backend == CommBackend::Nccl {
            kernels.push(planned(&all_reduce, "nccl", max_tokens));
            return kernels;
        }
        if self.one_shot_max_tokens > 0 {
            kernels.push(planned(&all_reduce, "custom one-shot", self.one_shot_max_tokens.min(max_tokens)));
        }
        if self.one_shot_max_tokens < max_tokens {
            kernels.push(planned(&all_reduce, "custom two-shot", max_tokens));
        }
        kernels
    }
}

impl fmt::Display for CommBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Also the problem's key in a tuned config, so it must not change.
impl fmt::Display for AllReduceProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sharing = if self.ranks_share_cards { ", sharing cards" } else { "" };
        write!(f, "{} ranks, {} wide{sharing}", self.ranks, self.hidden_size)
    }
}

impl fmt::Display for CommPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { problem, backend, dispatches, all_reduce, one_shot_max_tokens, source } = self;
        let shots = format!("one-shot up to {one_shot_max_tokens} tokens, then two-shot ({source})");
        let dispatch = dispatches.then_some(("dispatch and combine", *problem, OVER_PEER_MEMORY));
        let all_reduce = all_reduce.map(|problem| ("all-reduce and all-gather", problem, shots.as_str()));
        dispatch.into_iter().chain(all_reduce).try_for_each(|(collectives, problem, how)| match backend {
            CommBackend::Custom => writeln!(f, "  {collectives}, {problem}: {backend}, {how}"),
            CommBackend::Nccl => writeln!(f, "  {collectives}, {problem}: {backend}\n    custom is off: {source}"),
        })
    }
}
