//! What one GPU can show of the collectives alone. `octavo doctor -tp N` runs them with real peers.

use octavo_ops::{Rank, Routing, Scoring};

use crate::driver::{Launch, Ptr};
use crate::error::{Error, Result};
use crate::ops::comm::{PeerBuffers, RankGroup};
use crate::verify::comm::exchange::{self, Exchange, ExchangeOutput, FULL, SMALL};
use crate::verify::comm::{DispatchShape, Traffic};
use crate::verify::terms::Terms;
use crate::verify::{Case, Cost, Expectation, Fixture, Size};

const PHASES: [&str; 4] = ["dispatch_send", "dispatch_receive", "combine_send", "combine_receive"];

pub(super) fn cases() -> Vec<Case> {
    let absent = Case::new("all-reduce gives up on an absent rank".into(), Size::Small, with_an_absent_rank);
    let dispatches = [(Size::Small, SMALL), (Size::Full, FULL)].map(|(size, sizes)| dispatch_to_itself(size, sizes));
    let all_reduces = [with_one_rank(Size::Small, SMALL, 1030), with_one_rank(Size::Full, FULL, 1100), absent];
    all_reduces.into_iter().chain(dispatches).chain([eight_ranks_in_turn()]).collect()
}

/// DeepSeek-V3's. All ranks send before any receives, so one stream can run them, and its time is eight ranks' own.
fn eight_ranks_in_turn() -> Case {
    const RANKS: usize = 8;
    Case::new("dispatch and combine of 128 tokens, eight ranks in turn".into(), Size::Timed, |fixture| {
        let scoring = Scoring::GroupedSigmoid { groups: 8, kept_groups: 4, normalise: true, scale: 2.5 };
        let routing = Routing { experts: 256, top_k: 8, scoring };
        let is_fp8 = fixture.queue.card.converts_fp8();
        // A token has two of its experts on each rank that it goes to.
        let (terms, traffic) = (Terms::bf16(2), Traffic::Even { tokens: 128 });
        let shape = DispatchShape { routing, local_experts: routing.experts / RANKS, is_fp8, terms, traffic };
        let first = lone_rank(fixture, FULL, RANKS, 1 << 32, Some(routing.experts))?;
        let rng = fixture.rng.clone();
        let mut outputs = Vec::new();
        for index in 0..RANKS {
            let mut group =
                RankGroup { peers: first.peers.map(|it| PeerBuffers { rank: index as u64, ..it }), ..first };
            group.shape.rank.index = index;
            fixture.rng = rng.clone();
            outputs.extend(exchange::queue(fixture, group, &[Exchange::Dispatch(shape)], 1)?);
        }
        let phase = |launch: &Launch| PHASES.iter().position(|&entry| entry == launch.kernel.entry());
        let (inputs, mut launches): (_, Vec<_>) = fixture.queue.launches.drain(..).partition(|it| phase(it).is_none());
        fixture.queue.launches = inputs;
        fixture.end_setup();
        launches.sort_by_key(phase);
        fixture.queue.launches = launches;
        // Each token goes to four ranks and comes back, and is written and read both ways.
        let cost = Cost { bytes: RANKS * 128 * 4 * 2 * 3 * FULL.0, ..Cost::default() };
        Ok(Expectation::new(cost, move |read| ExchangeOutput::worst_error(&outputs, read)))
    })
}

fn dispatch_to_itself(size: Size, sizes: (usize, usize)) -> Case {
    Case::new(format!("dispatch {} wide, with one rank", sizes.0), size, move |fixture| {
        let routing = Routing { experts: 16, top_k: 8, scoring: Scoring::Softmax };
        let group = lone_rank(fixture, sizes, 1, 1 << 32, Some(routing.experts))?;
        let variants = [(false, Terms::bf16(1)), (fixture.queue.card.converts_fp8(), Terms::bf16(8))];
        let shape = |(is_fp8, terms)| DispatchShape {
            routing,
            local_experts: routing.experts,
            is_fp8,
            terms,
            traffic: Traffic::Uneven { turn: 0 },
        };
        let outputs = exchange::queue(fixture, group, &variants.map(shape).map(Exchange::Dispatch), 1)?;
        Ok(Expectation::new(Cost::default(), move |read| ExchangeOutput::worst_error(&outputs, read)))
    })
}

fn with_one_rank(size: Size, sizes: (usize, usize), most_tokens: usize) -> Case {
    Case::new(format!("all-reduce {} wide, with one rank", sizes.0), size, move |fixture| {
        let group = lone_rank(fixture, sizes, 1, 1 << 32, None)?;
        let exchanges = [
            Exchange::AllReduce { tokens: 1, terms: Terms::bf16(9) },
            Exchange::AllReduce { tokens: 70, terms: Terms::int8(9) },
            Exchange::AllReduce { tokens: most_tokens, terms: Terms::bf16(2) },
            Exchange::ReduceScatter { tokens: 70, terms: Terms::int8(9) },
            Exchange::AllGather { rows: 3 },
            Exchange::AllGather { rows: 11 },
            Exchange::AllToAll { rows: 3, is_parted: true },
        ];
        let outputs = exchange::queue(fixture, group, &exchanges, 1)?;
        Ok(Expectation::new(Cost::default(), move |read| ExchangeOutput::worst_error(&outputs, read)))
    })
}

fn with_an_absent_rank(fixture: &mut Fixture) -> Result<Expectation> {
    let group = lone_rank(fixture, SMALL, 2, 0, None)?;
    let outputs = exchange::queue(fixture, group, &[Exchange::AllReduce { tokens: 1, terms: Terms::bf16(2) }], 1)?;
    let report = group.peers.map_or(Ptr::NULL, |peers| peers.report);
    Ok(Expectation::new(Cost::default(), move |read| {
        let is_spoilt = match ExchangeOutput::worst_error(&outputs, read) {
            Err(Error::Wrong(_)) => true,
            error => error?.is_infinite(),
        };
        match is_spoilt && read.values::<u32>(report, 1)? == [1] {
            true => Ok(0.0),
            false => Err(Error::Wrong("it was not reported, or left numbers behind".into())),
        }
    }))
}

/// The first of `ranks`, with inboxes for all.
fn lone_rank(
    fixture: &mut Fixture,
    sizes: (usize, usize),
    ranks: usize,
    patience_clocks: u64,
    dispatched_experts: Option<usize>,
) -> Result<RankGroup> {
    let mut group = exchange::group(fixture.queue.card, Rank { index: 0, count: ranks }, sizes, false);
    group.shape.dispatched_experts = dispatched_experts;
    group.shape.tp = if dispatched_experts.is_some() { 1 } else { ranks };
    let memory = &mut fixture.memory;
    let mut peers = PeerBuffers {
        gave_up: memory.zeroed(4)?,
        report: memory.zeroed(4)?,
        patience_clocks,
        ..PeerBuffers::default()
    };
    for inbox in &mut peers.inboxes[..ranks] {
        *inbox = group.shape.new_inboxes(memory)?;
    }
    Ok(RankGroup { peers: Some(peers), ..group })
}
