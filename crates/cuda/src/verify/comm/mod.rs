//! Checks of the collectives. All ranks run an `exchange` together, under `stress`, at start-up and for `doctor`.

mod dispatch;
mod doctor;
pub(super) mod exchange;
mod stress;

use std::collections::BTreeSet;

pub(crate) use dispatch::{DispatchShape, Traffic};
pub use doctor::{GroupReport, check_group};
pub(crate) use exchange::Exchange;
use octavo_ops::{Op, Program};
use octavo_resolver::{AllReduceProblem, Card, CommBackend};
pub(crate) use stress::Stress;

use super::dry_run;
use super::terms::Terms;
use crate::driver::{Kernel, Launch};
use crate::error::Result;
use crate::ops::comm::{
    ALL_REDUCE_KERNEL, COMBINE_KERNEL, DISPATCH_KERNEL, GATHER_ROWS_KERNEL, REDUCE_SCATTER_KERNEL, RankGroup,
};
use crate::runtime::RankPlan;

/// Enough for several blocks and ranks, and a multiple of no number of ranks.
const TWO_SHOT_TOKENS: usize = 67;
const ONE_SHOT_TOKENS: usize = 3;
const SHARED_LOGIT_ROWS: usize = 11;

/// An exchange for each variant of the collectives that any of these ranks can launch; none for a single rank.
/// Every rank runs them all, since an exchange needs all ranks.
pub(crate) fn exchanges_for<'a>(program: &Program, rank_plans: impl Iterator<Item = &'a RankPlan>) -> Vec<Exchange> {
    let rank_plans = Vec::from_iter(rank_plans);
    let mut exchanges = if program.mesh.tp > 1 { all_reduces(&rank_plans) } else { Vec::new() };
    if program.mesh.dcp > 1 {
        exchanges.extend([false, true].map(|is_parted| Exchange::AllToAll { rows: 3, is_parted }));
    }
    if program.mesh.dp > 1 {
        exchanges.extend(dispatches(program, &Vec::from_iter(rank_plans.iter().flat_map(|it| it.launches.keys()))));
    }
    exchanges
}

fn all_reduces(rank_plans: &[&RankPlan]) -> Vec<Exchange> {
    let mut sizes = BTreeSet::new();
    for RankPlan { plan, launches, .. } in rank_plans {
        let comm = plan.comm.as_ref().expect("a plan for several ranks has collectives");
        let tokens_and_terms = |kernel: &Kernel| {
            let tokens = match kernel.constant("TWO_SHOT")? {
                0 => ONE_SHOT_TOKENS.min(comm.one_shot_max_tokens),
                _ => TWO_SHOT_TOKENS.max(comm.one_shot_max_tokens + 1),
            };
            Some((tokens, Terms::of(kernel)?))
        };
        match comm.backend {
            CommBackend::Custom => {
                sizes.extend(launches.keys().filter(|it| it.file == ALL_REDUCE_KERNEL).filter_map(tokens_and_terms));
            }
            // The kernels around NCCL have checks of their own, and every node must list the same exchanges.
            CommBackend::Nccl => sizes.extend([(1, Terms::bf16(1)), (TWO_SHOT_TOKENS, Terms::bf16(2))]),
        }
    }
    let all_reduces = sizes.into_iter().map(|(tokens, terms)| Exchange::AllReduce { tokens, terms });
    let named = |file| rank_plans.iter().flat_map(|it| it.launches.keys()).filter(move |kernel| kernel.file == file);
    let scattered = BTreeSet::from_iter(named(REDUCE_SCATTER_KERNEL).filter_map(Terms::of));
    let reduce_scatters = scattered.into_iter().map(|terms| Exchange::ReduceScatter { tokens: TWO_SHOT_TOKENS, terms });
    let rows = [2].into_iter().chain(named(GATHER_ROWS_KERNEL).next().map(|_| SHARED_LOGIT_ROWS));
    all_reduces.chain(reduce_scatters).chain(rows.map(|rows| Exchange::AllGather { rows })).collect()
}

/// Each variant comes with another turn of busy and idle ranks, and over peer memory every rank is both.
fn dispatches(program: &Program, kernels: &[&Kernel]) -> Vec<Exchange> {
    let named = |file| kernels.iter().filter(move |kernel| kernel.file == file);
    let formats = BTreeSet::from_iter(named(DISPATCH_KERNEL).map(|kernel| kernel.constant("FP8") == Some(1)));
    let terms = BTreeSet::from_iter(named(COMBINE_KERNEL).filter_map(|kernel| Terms::of(kernel)));
    let mut shapes = Vec::new();
    for op in program.all_ops() {
        let Op::Experts(op) = op else { continue };
        for (&is_fp8, &terms) in formats.iter().flat_map(|format| terms.iter().map(move |terms| (format, terms))) {
            let shape = DispatchShape {
                routing: op.routing,
                local_experts: op.local_experts.len(),
                is_fp8,
                terms,
                traffic: Traffic::Uneven { turn: 0 },
            };
            if !shapes.contains(&shape) {
                shapes.push(shape);
            }
        }
    }
    let turns =
        shapes.iter().cycle().zip(0..shapes.len().max(program.rank.count.min(AllReduceProblem::MAX_CUSTOM_RANKS)));
    turns
        .map(|(&shape, turn)| Exchange::Dispatch(DispatchShape { traffic: Traffic::Uneven { turn }, ..shape }))
        .collect()
}

/// What the exchanges launch on one rank of the group.
pub(super) fn launches(card: &Card, group: RankGroup, exchanges: &[Exchange]) -> Result<Vec<Launch>> {
    Ok(dry_run(card, &|fixture| exchange::queue(fixture, group, exchanges, 1))?.launches)
}
