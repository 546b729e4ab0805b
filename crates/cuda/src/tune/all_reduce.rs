//! Finds the number of tokens above which the custom all-reduce is faster in two shots than in one.

use std::time::Duration;

use octavo_ops::{Program, Rank};
use octavo_resolver::{AllReduceProblem, TunedConfig};

use crate::error::{Error, Result};
use crate::ops::comm::{CommShape, PeerBuffers, RankGroup};
use crate::runtime::{Communicator, Placement, RankContext};
use crate::verify::comm::Stress;

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AllReduceTiming {
    pub tokens: usize,
    pub one_shot: Duration,
    pub two_shot: Duration,
}

/// Runs a rank on each of `devices`, and records the last size before the first that two shots win.
pub fn tune_all_reduce(program: &Program, devices: &[usize], config: &mut TunedConfig) -> Result<Vec<AllReduceTiming>> {
    if !(2..=AllReduceProblem::MAX_CUSTOM_RANKS).contains(&devices.len()) {
        return Err(Error::Setup("the custom all-reduce joins 2 to 8 ranks; name one card in --devices".into()));
    }
    let placement = Placement { devices: devices.into(), nodes: None, peer_wait: Duration::ZERO };
    let gpus = placement.open()?;
    Communicator::enable_peer_access(&gpus).map_err(|reason| {
        Error::Setup(format!("the all-reduce cannot be timed: {reason}; name one card in --devices"))
    })?;
    let problem = AllReduceProblem::of(program, gpus[0].sharers > 1);
    let shape = CommShape::of(program);
    let timings = placement.on_each_rank(&gpus, move |context| time_rank(context, problem, shape))?.swap_remove(0);
    let won_by_one_shot = timings.iter().take_while(|timing| timing.one_shot <= timing.two_shot);
    config.record_all_reduce(&problem, won_by_one_shot.last().map_or(0, |timing| timing.tokens));
    Ok(timings)
}

fn time_rank(context: &RankContext, problem: AllReduceProblem, shape: CommShape) -> Result<Vec<AllReduceTiming>> {
    let group = RankGroup {
        shape: CommShape {
            rank: Rank { index: context.index, count: problem.ranks },
            tp: problem.ranks,
            dispatched_experts: None,
            ..shape
        },
        peers: Some(PeerBuffers::default()),
        ranks_share_cards: problem.ranks_share_cards,
        one_shot_max_tokens: 0,
    };
    let mut communicator = Communicator::connect(context, group)?;
    let mut time = |tokens, one_shot_max_tokens| {
        communicator.group.one_shot_max_tokens = one_shot_max_tokens;
        let failed =
            |fault| Error::Wrong(format!("the all-reduce failed its check: {fault}; run `octavo doctor -tp N`"));
        Stress::time_all_reduce(context, &communicator, tokens)?.map_err(failed)
    };
    let limit = problem.one_shot_limit(&context.gpu.card);
    let sizes = (0..).map(|exponent| 1 << exponent).take_while(|&tokens| tokens < limit).chain([limit]);
    sizes
        .map(|tokens| Ok(AllReduceTiming { tokens, one_shot: time(tokens, limit)?, two_shot: time(tokens, 0)? }))
        .collect()
}
