//! Barriers, mbarriers and fences.

use super::{Members, Op, Run, each_lane, flow, nothing, once};
use crate::error::require;
use crate::machine::{Context, Flow, lanes};

pub(super) fn decode(op: &Op) -> Option<Run> {
    match op.name {
        "bar" if op.has("warp") && op.has("sync") => {
            op.members.set(Members::Listed(op.value(0)?));
            nothing()
        }
        "barrier" if op.has("cluster") => cluster_barrier(op),
        "bar" | "barrier" => block_barrier(op),
        "mbarrier" => mbarrier(op),
        _ => {
            op.ignore_ordering();
            op.ignore(&["gl", "sync_restrict::shared::cta", "sync_restrict::shared::cluster"]);
            op.space();
            if op.has("mbarrier_init") {
                return nothing();
            }
            let is_proxy = op.has("proxy") && op.has("async");
            once(move |cx| {
                if is_proxy {
                    cx.blocks.iter_mut().for_each(|block| cx.warp.clock.release(&mut block.shadow.proxy_fenced));
                } else {
                    fence(cx);
                }
                Ok(())
            })
        }
    }
}

/// Orders this warp after every earlier fence of its block, which is more than hardware promises.
pub(super) fn fence(cx: &mut Context) {
    let fenced = &mut cx.blocks[cx.warp.rank].fenced;
    cx.warp.clock.release(fenced);
    cx.warp.clock.acquire(fenced);
}

fn block_barrier(op: &Op) -> Option<Run> {
    op.converge();
    op.ignore(&["cta"]);
    let waits = !op.has("arrive");
    let last = op.operands.len().checked_sub(1)?;
    let reduction = if op.has("red") {
        let tally: fn([u32; 2]) -> u32 = match (op.one_of(&["popc", "and", "or"])?, op.ty()?) {
            ("popc", _) => |[_, ayes]| ayes,
            ("and", _) => |[noes, _]| (noes == 0).into(),
            _ => |[_, ayes]| (ayes > 0).into(),
        };
        Some((op.value(0)?, op.value(last)?, tally))
    } else {
        None
    };
    let (id, threads) = match reduction {
        Some(_) => (op.value(1)?, op.value(2).filter(|_| last == 3)),
        None => (op.value(0)?, op.value(1)),
    };
    flow(move |cx| {
        let id = cx.uniform(id) as u32;
        let threads = threads.map(|threads| cx.uniform(threads) as u32);
        require!(id < 16, LAUNCH_FAILED, "there is no barrier {id}");
        require!(threads.unwrap_or(0) % 32 == 0, LAUNCH_FAILED, "a barrier's thread count must be a multiple of 32");
        let ayes = reduction.map_or(0, |(_, predicate, _)| cx.row(predicate).ballot() & cx.mask);
        let expected = threads.map_or(cx.block().live_warps, |threads| threads / 32);
        let barrier = &mut cx.blocks[cx.warp.rank].barriers[id as usize];
        let ticket = cx.warp.barrier_ticket.take().unwrap_or_else(|| {
            barrier.arrived_warps += 1;
            barrier.votes[0] += (cx.mask & !ayes).count_ones();
            barrier.votes[1] += ayes.count_ones();
            cx.warp.clock.release(&mut barrier.arrivals);
            barrier.generation
        });
        if ticket == barrier.generation {
            barrier.open_if_full(expected);
        }
        if !waits {
            return Ok(Flow::Next);
        }
        if ticket == barrier.generation {
            cx.warp.barrier_ticket = Some(ticket);
            return Ok(Flow::Wait);
        }
        cx.warp.clock.acquire(&barrier.released);
        if let Some((result, _, tally)) = reduction {
            let outcome = tally(barrier.outcome);
            cx.set(result, [outcome.into(); 32]);
        }
        Ok(Flow::Next)
    })
}

fn cluster_barrier(op: &Op) -> Option<Run> {
    op.converge();
    op.ignore_ordering();
    if op.one_of(&["arrive", "wait"])? == "arrive" {
        return once(|cx| {
            cx.warp.cluster_ticket = cx.cluster_barrier.generation;
            cx.cluster_barrier.arrived_warps += 1;
            cx.warp.clock.release(&mut cx.cluster_barrier.arrivals);
            Ok(())
        });
    }
    flow(|cx| {
        cx.cluster_barrier.open_if_full(cx.blocks.iter().map(|block| block.live_warps).sum());
        if cx.warp.cluster_ticket == cx.cluster_barrier.generation {
            return Ok(Flow::Wait);
        }
        cx.warp.clock.acquire(&cx.cluster_barrier.released);
        Ok(Flow::Next)
    })
}

fn mbarrier(op: &Op) -> Option<Run> {
    op.ignore_ordering();
    op.ignore(&["b64"]);
    op.space();
    match op.one_of(&["init", "inval", "arrive", "try_wait", "test_wait", "expect_tx"])? {
        "init" => {
            let address = op.address(0)?;
            let count = op.value(1)?;
            each_lane(move |cx, lane| cx.init_mbarrier(address.get(cx), cx[count][lane] as u32))
        }
        "inval" => {
            let address = op.address(0)?;
            each_lane(move |cx, _| cx.invalidate_mbarrier(address.get(cx)))
        }
        "try_wait" => wait(op, true),
        "test_wait" => wait(op, false),
        first => {
            // `expect_tx` stands either alone, or beside `arrive` in either order.
            let (arrives, expects) =
                (first == "arrive" || op.has("arrive"), first == "expect_tx" || op.has("expect_tx"));
            let position = usize::from(arrives);
            let (state, address, amount) = (op.value(0), op.address(position)?, op.value(position + 1));
            each_lane(move |cx, lane| {
                let amount = amount.map_or(1, |amount| cx[amount][lane] as u32);
                require!(amount < 1 << 20, LAUNCH_FAILED, "{amount} is more than an mbarrier can count");
                let phase = cx.with_mbarrier(address.get(cx), |mbarrier, warp| {
                    mbarrier.settle()?;
                    mbarrier.expected_bytes += if expects { amount.into() } else { 0 };
                    warp.clock.release(&mut mbarrier.arrivals);
                    mbarrier.arrive(if expects { arrives.into() } else { amount })
                })?;
                if let Some(state) = state {
                    cx[state][lane] = phase;
                }
                Ok(())
            })
        }
    }
}

/// `try_wait` may block for as long as it likes. Here it blocks until it succeeds, so a deadlock is plain to see.
fn wait(op: &Op, blocks: bool) -> Option<Run> {
    op.ignore(&["parity"]);
    let (result, address, phase) = (op.value(0)?, op.address(1)?, op.value(2)?);
    flow(move |cx| {
        let mut outcomes = [0; 32];
        let mut last = None;
        for lane in lanes(cx.mask) {
            cx.lane = lane;
            let question = (address.get(cx), cx[phase][lane] & 1);
            let is_over = match last {
                Some((same, is_over)) if same == question => is_over,
                _ => cx.with_mbarrier(question.0, |mbarrier, warp| {
                    mbarrier.settle()?;
                    let is_over = mbarrier.phase & 1 != question.1;
                    if is_over {
                        mbarrier.phases_seen = mbarrier.phase;
                        warp.clock.acquire(&mbarrier.released);
                    }
                    Ok(is_over)
                })?,
            };
            if blocks && !is_over {
                cx.warp.awaits_mbarrier = true;
                return Ok(Flow::Wait);
            }
            cx.warp.has_polled |= !is_over;
            (outcomes[lane], last) = (is_over.into(), Some((question, is_over)));
        }
        cx.set(result, outcomes);
        Ok(Flow::Next)
    })
}
