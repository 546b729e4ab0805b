//! `cp.async` and the bulk copies of the tensor memory accelerator. A destination holds poison until its copy lands.

use super::{Address, Op, Run, each_lane, nothing, once};
use crate::error::{Result, require};
use crate::heap::poison;
use crate::machine::{Access, Context, CopyGroups, Piece, Space, aligned, lanes, shared_address};
use crate::ptx::{Operand, Slot};
use crate::tensor_map::{Span, TensorMap};

pub(super) fn decode(op: &Op) -> Option<Run> {
    op.has("async").then_some(())?;
    op.ignore_cache_hints();
    let is_bulk = op.has("bulk");
    match op.one_of(&["commit_group", "wait_group", "wait_all", "mbarrier", "prefetch"]) {
        Some("commit_group") => once(move |cx| {
            let mask = cx.mask;
            groups(cx, is_bulk).commit(mask);
            Ok(())
        }),
        Some("wait_group" | "wait_all") => wait(op, is_bulk),
        Some("mbarrier") => arrive_when_copied(op),
        Some(_) => {
            op.ignore(&["tensor", "global", "tile", "1d", "2d", "3d", "4d", "5d"]);
            nothing()
        }
        None if is_bulk => bulk(op),
        None => small(op),
    }
}

fn groups<'a>(cx: &'a mut Context, is_bulk: bool) -> &'a mut CopyGroups {
    if is_bulk { &mut cx.warp.bulk_stores } else { &mut cx.warp.copies }
}

/// `cp.async`: 4, 8 or 16 bytes a lane, of which the last may be zeros.
fn small(op: &Op) -> Option<Run> {
    (op.space()? == Space::Shared && op.space()? == Space::Global).then_some(())?;
    // With a cache hint, ptxas 13.0 can emit an instruction that an H100 rejects.
    (!op.modifiers.contains(&"L2::cache_hint")).then_some(())?;
    let (to, from, size) = (op.address(0)?, op.address(1)?, op.value(2)?);
    let copied = op.value(3).unwrap_or(size);
    each_lane(
        #[inline(always)]
        move |cx, lane| {
            let (shared, global) = (to.get(cx), from.get(cx));
            let (size, copied) = (cx[size][lane] as usize, cx[copied][lane] as u32 as usize);
            require!(copied <= size, LAUNCH_FAILED, "a source size of {copied} in a copy of {size} bytes");
            aligned(shared, size)?;
            let mut from = std::ptr::null();
            if copied > 0 {
                aligned(global, size)?;
                from = cx.readable(Space::Global, global, copied, Access::Plain)?;
            }
            let to = claim(cx, shared, size)?;
            cx.warp.copies.push(lane, Piece { from, to, copied, size, shared });
            Ok(())
        },
    )
}

/// A copy may write at any time from its issue on. One that signals an mbarrier needs no proxy fence, even `cp.async`.
#[inline(always)]
fn claim(cx: &mut Context, shared: u64, size: usize) -> Result<*mut u8> {
    let bytes = cx.write_shared(shared, size, Access::Async, None)?;
    poison(bytes);
    Ok(bytes.as_mut_ptr())
}

fn wait(op: &Op, is_bulk: bool) -> Option<Run> {
    op.ignore(&["read"]);
    let newest = op.value(0);
    once(move |cx| {
        let mask = cx.mask;
        let keep = newest.map_or(0, |newest| cx.uniform(newest) as u32 + 1);
        for piece in groups(cx, is_bulk).take(mask, keep) {
            // The access lasts until now, so other warps must be ordered after this point too.
            if is_bulk {
                cx.read_shared(piece.shared, piece.size, Access::Async)?;
            } else {
                cx.write_shared(piece.shared, piece.size, Access::Plain, None)?;
            }
            piece.land();
        }
        Ok(())
    })
}

fn arrive_when_copied(op: &Op) -> Option<Run> {
    op.ignore(&["arrive", "b64"]);
    op.space();
    let address = op.address(0)?;
    let count = op.has("noinc").into();
    each_lane(move |cx, lane| {
        cx.with_mbarrier(address.get(cx), |mbarrier, warp| {
            mbarrier.settle()?;
            mbarrier.in_flight.extend(warp.copies.take(1 << lane, 0));
            warp.clock.release(&mut mbarrier.arrivals);
            mbarrier.arrive(count).map(drop)
        })
    })
}

/// The end of a bulk copy that is not the tile in shared memory.
enum Extent {
    Bytes(Address, Slot),
    Tensor(Address, Vec<Slot>),
}

impl Extent {
    fn spans(&self, cx: &mut Context, shared: u64) -> Result<Vec<Span>> {
        match self {
            Self::Bytes(address, size) => {
                let other = address.get(cx);
                let size = cx[*size][cx.lane] as u32 as usize;
                require!(
                    size.is_multiple_of(16) && size > 0,
                    LAUNCH_FAILED,
                    "a bulk copy of {size} bytes, not a multiple of 16"
                );
                aligned(shared, 16)?;
                aligned(other, 16)?;
                Ok(vec![Span { shared, other, present: size, size, gap: 0 }])
            }
            Self::Tensor(address, coordinates) => {
                aligned(shared, 128)?;
                aligned(address.get(cx), 64)?;
                let bytes = cx.readable(Space::Generic, address.get(cx), size_of::<TensorMap>(), Access::Plain)?;
                // SAFETY: `readable` has checked the range, and any bits make a `TensorMap`.
                let map = unsafe { bytes.cast::<TensorMap>().read_unaligned() };
                map.spans(shared, &coordinates.iter().map(|&slot| cx[slot][cx.lane] as i32).collect::<Vec<_>>())
            }
        }
    }
}

fn bulk(op: &Op) -> Option<Run> {
    let (to_space, from_space) = (op.space()?, op.space()?);
    let is_load = to_space == Space::Shared;
    let (tile, other) = if is_load { (op.address(0)?, 1) } else { (op.address(1)?, 0) };
    let (extent, next) = match &op.operands[other] {
        Operand::Address { coordinates, .. } if op.has("tensor") && op.has(&format!("{}d", coordinates.len())) => {
            op.ignore(&["tile"]);
            (Extent::Tensor(op.address(other)?, coordinates.clone()), 2)
        }
        _ => (Extent::Bytes(op.address(other)?, op.value(2)?), 3),
    };
    op.has(if is_load { "mbarrier::complete_tx::bytes" } else { "bulk_group" }).then_some(())?;
    if !is_load {
        return each_lane(move |cx, lane| {
            for span in extent.spans(cx, tile.get(cx))?.into_iter().filter(|span| span.present > 0) {
                let Span { shared, present: size, gap, .. } = span;
                require!(gap == 0, LAUNCH_FAILED, "unpacked four-bit rows can only be loaded");
                let from = cx.readable(Space::Shared, shared, size, Access::Async)?;
                let to = cx.writable(Space::Global, span.other, size, Access::Async, None)?;
                cx.warp.bulk_stores.push(lane, Piece { from, to, copied: size, size, shared });
            }
            Ok(())
        });
    }
    let (mbarrier, receivers) =
        (op.address(next)?, if op.has("multicast::cluster") { op.value(next + 1) } else { None });
    each_lane(move |cx, lane| {
        let (tile, mbarrier) = (tile.get(cx), mbarrier.get(cx));
        let Some(receivers) = receivers else { return load(cx, &extent, from_space, tile, mbarrier) };
        lanes((cx[receivers][lane] as u16).into()).try_for_each(|rank| {
            load(cx, &extent, from_space, shared_address(tile, rank as u64), shared_address(mbarrier, rank as u64))
        })
    })
}

fn load(cx: &mut Context, extent: &Extent, space: Space, tile: u64, mbarrier: u64) -> Result {
    let mut pieces = Vec::new();
    for Span { shared, other, present, size, gap } in extent.spans(cx, tile)? {
        let from = if present > 0 { cx.readable(space, other, present, Access::Async)? } else { std::ptr::null() };
        pieces.push(Piece { from, to: claim(cx, shared, size + gap)?, copied: present, size, shared });
    }
    cx.with_mbarrier(mbarrier, |mbarrier, warp| {
        mbarrier.issued_bytes += pieces.iter().map(|piece| piece.size as u64).sum::<u64>();
        mbarrier.in_flight.extend(pieces);
        warp.clock.release(&mut mbarrier.arrivals);
        Ok(())
    })
}
