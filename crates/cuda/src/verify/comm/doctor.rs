//! `octavo doctor -tp N`: our own collectives and NCCL's under the same stress, and the time of an all-reduce by each.

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use octavo_ops::{Rank, Routing, Scoring};

use super::exchange::{self, Exchange, FULL, SMALL};
use super::stress::Stress;
use super::{DispatchShape, Traffic};
use crate::driver::Gpu;
use crate::error::{Error, Result};
use crate::ops::comm::{CommShape, MAX_DP_RANKS, RankGroup};
use crate::runtime::{Communicator, Placement, RankContext};
use crate::verify::terms::Terms;

/// How long each way of connecting may take. NCCL's own waits have no end.
const DEADLINE: Duration = Duration::from_secs(300);
/// Tokens and terms. The sizes lie on both sides of the change from one shot to two, and the last takes two pieces.
const STRESSED: [(usize, Terms); 8] = [
    (1, Terms::bf16(9)),
    (17, Terms::bf16(2)),
    (2, Terms::bf16(1)),
    (16, Terms::bf16(9)),
    (3, Terms::bf16(2)),
    (150, Terms::bf16(1)),
    (1, Terms::bf16(2)),
    (1100, Terms::int8(9)),
];
const LOCAL_EXPERTS: usize = 8;
const TIMED_TOKENS: [usize; 4] = [1, 16, 128, 1024];

#[derive(Debug)]
pub enum GroupReport {
    /// `times` has the time of one all-reduce, add and norm for some numbers of tokens.
    Passed {
        name: String,
        worst_error: f32,
        times: Vec<(usize, Duration)>,
    },
    Failed {
        name: String,
        fault: String,
    },
    Unavailable {
        name: String,
        reason: String,
    },
}

/// Runs a rank on each of `devices`, and reports on each way to connect them. `small` takes a mini model's shapes.
pub fn check_group(devices: &[usize], small: bool, mut report: impl FnMut(GroupReport)) -> Result<()> {
    let placement = Placement { devices: devices.into(), nodes: None, peer_wait: DEADLINE };
    let gpus = placement.open()?;
    let unavailable = |name: &str, reason| GroupReport::Unavailable { name: name.into(), reason };
    let peer_access = match gpus.len() {
        ..=octavo_resolver::AllReduceProblem::MAX_CUSTOM_RANKS => Communicator::enable_peer_access(&gpus),
        _ => Err("there are more than eight ranks".into()),
    };
    report(match peer_access {
        Ok(()) => check_backend(&placement, &gpus, true, small)?,
        Err(reason) => unavailable("octavo's own collectives", reason),
    });
    report(match check_backend(&placement, &gpus, false, small) {
        Err(Error::Setup(reason)) => unavailable("NCCL", reason),
        checked => checked?,
    });
    Ok(())
}

fn check_backend(placement: &Placement, gpus: &[Arc<Gpu>], custom: bool, small: bool) -> Result<GroupReport> {
    let count = gpus.len();
    let check_rank = move |context: &RankContext| {
        let rank = Rank { index: context.index, count };
        let group = exchange::group(&context.gpu.card, rank, if small { SMALL } else { FULL }, context.gpu.sharers > 1);
        let shape = CommShape { dispatched_experts: Some(count * LOCAL_EXPERTS), ..group.shape };
        let group = RankGroup { shape, peers: group.peers.filter(|_| custom), ..group };
        stress(context, &Communicator::connect(context, group)?, small)
    };
    let (sender, reports) = channel();
    let placement = placement.clone();
    let gpus = gpus.to_vec();
    std::thread::spawn(move || drop(sender.send(placement.on_each_rank(&gpus, check_rank))));
    let silent = |_| Error::Wrong(format!("the ranks gave no answer in {DEADLINE:?}"));
    Ok(reports.recv_timeout(DEADLINE).map_err(silent)??.swap_remove(0))
}

fn stress(context: &RankContext, communicator: &Communicator, small: bool) -> Result<GroupReport> {
    let name = communicator.describe();
    let all_reduces = if small { &STRESSED[..3] } else { &STRESSED[..] };
    let all_reduces = all_reduces.iter().map(|&(tokens, terms)| Exchange::AllReduce { tokens, terms });
    let tokens = if small { 67 } else { 4099 };
    let reduce_scatter = communicator.group.peers.map(|_| Exchange::ReduceScatter { tokens, terms: Terms::bf16(2) });
    let all_reduces = all_reduces.chain(reduce_scatter);
    let all_gathers = [1, if small { 11 } else { 70 }].map(|rows| Exchange::AllGather { rows });
    let all_to_alls = [(1, false), (if small { 3 } else { 500 }, true)]
        .map(|(rows, is_parted)| Exchange::AllToAll { rows, is_parted });
    let ranks = communicator.group.shape.rank.count;
    // With many more experts to a token than ranks, every token would go to every rank.
    let top_k = ranks.clamp(2, 8);
    let routing = Routing { experts: ranks * LOCAL_EXPERTS, top_k, scoring: Scoring::Softmax };
    let dispatch = |turn: usize| {
        let is_fp8 = turn % 2 == 1 && context.gpu.card.converts_fp8();
        Exchange::Dispatch(DispatchShape {
            routing,
            local_experts: LOCAL_EXPERTS,
            is_fp8,
            terms: Terms::bf16(top_k),
            traffic: Traffic::Uneven { turn },
        })
    };
    let dispatches = (0..if small { 2 } else { ranks }).filter(|_| ranks <= MAX_DP_RANKS).map(dispatch);
    let exchanges = Vec::from_iter(all_reduces.chain(all_gathers).chain(all_to_alls).chain(dispatches));
    let stress = Stress { exchanges: &exchanges, repeats: 1, rounds: if small { 2 } else { 40 } };
    let worst_error = match stress.run(context, communicator)? {
        Ok(passed) => passed.worst_error,
        Err(fault) => return Ok(GroupReport::Failed { name, fault }),
    };
    let mut times = Vec::new();
    for tokens in TIMED_TOKENS.into_iter().filter(|_| !small) {
        match Stress::time_all_reduce(context, communicator, tokens)? {
            Ok(time) => times.push((tokens, time)),
            Err(fault) => return Ok(GroupReport::Failed { name, fault }),
        }
    }
    Ok(GroupReport::Passed { name, worst_error, times })
}
