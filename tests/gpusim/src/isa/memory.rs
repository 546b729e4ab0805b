//! Loads, stores and atomics.

use std::sync::Mutex;

use super::convert::Integer;
use super::{Op, Run, bits_of, each_lane, flow, nothing, once};
use crate::machine::{Access, Context, Space};

/// Launches on different host threads run at the same time.
static ATOMICS: Mutex<()> = Mutex::new(());

pub(super) fn decode(op: &Op) -> Option<Run> {
    let space = op.space().unwrap_or(Space::Generic);
    let ordering = op.one_of(&["volatile", "cv", "relaxed", "acquire", "release", "acq_rel"]);
    let fences = matches!(ordering, Some("acquire" | "release" | "acq_rel"));
    let plain = if op.has("nc") { Access::ReadOnly } else { Access::Plain };
    let access = if ordering.is_some() { Access::Atomic } else { plain };
    op.ignore_ordering();
    op.ignore_cache_hints();
    let run = match op.name {
        "prefetch" | "createpolicy" => {
            op.ignore(&["tensormap", "fractional", "b64"]);
            nothing()
        }
        "atom" | "red" => atomic(op, space),
        _ => {
            let ty = op.ty()?;
            let count = op.take(|word| word.strip_prefix('v')?.parse().ok()).unwrap_or(1);
            macro_rules! shapes {
                ($($shape:pat => $size:literal x $count:literal),*) => {
                    match (bits_of(ty)? / 8, count) {
                        $($shape if op.name == "st" => store::<$size, $count>(op, space, access),
                          $shape => load::<$size, $count>(op, space, access, ty.starts_with('s')),)*
                        _ => None,
                    }
                };
            }
            shapes!(
                (1, 1) => 1 x 1, (1, 2) => 1 x 2, (1, 4) => 1 x 4, (2, 1) => 2 x 1, (2, 2) => 2 x 2, (2, 4) => 2 x 4,
                (4, 1) => 4 x 1, (4, 2) => 4 x 2, (4, 4) => 4 x 4, (8, 1) => 8 x 1, (8, 2) => 8 x 2
            )
        }
    }?;
    if op.has("async") && op.has("mbarrier::complete_tx::bytes") {
        return counted_store(op, run);
    }
    if !fences {
        return Some(run);
    }
    once(move |cx| {
        super::sync::fence(cx);
        run(cx)?;
        super::sync::fence(cx);
        Ok(())
    })
}

fn load<const SIZE: usize, const COUNT: usize>(op: &Op, space: Space, access: Access, is_signed: bool) -> Option<Run> {
    let (results, address) = (op.vector::<COUNT>(0)?, op.address(1)?);
    let sign = u64::from(is_signed) << (8 * SIZE - 1);
    each_lane(
        #[inline(always)]
        move |cx, lane| {
            let mut elements = [[0; SIZE]; COUNT];
            cx.load(space, address.get(cx), access, elements.as_flattened_mut())?;
            cx.warp.has_polled |= access == Access::Atomic;
            for (&result, element) in results.iter().zip(&elements) {
                cx[result][lane] = (from_bytes(element) ^ sign).wrapping_sub(sign);
            }
            Ok(())
        },
    )
}

fn store<const SIZE: usize, const COUNT: usize>(op: &Op, space: Space, access: Access) -> Option<Run> {
    let (address, sources) = (op.address(0)?, op.vector::<COUNT>(1)?);
    each_lane(
        #[inline(always)]
        move |cx, lane| {
            let mut elements = [[0; SIZE]; COUNT];
            for (element, &source) in elements.iter_mut().zip(&sources) {
                element.copy_from_slice(&cx[source][lane].to_le_bytes()[..SIZE]);
            }
            cx.store(space, address.get(cx), access, elements.as_flattened())
        },
    )
}

/// `st.async`, whose bytes an mbarrier counts. It lands at once: a reader that does not wait is caught as a race.
fn counted_store(op: &Op, store: Run) -> Option<Run> {
    let bytes = op.values(1)?.len() as u32 * bits_of(op.modifiers.last()?)? / 8;
    let mbarrier = op.address(2)?;
    let count = each_lane(move |cx, _| {
        cx.with_mbarrier(mbarrier.get(cx), |mbarrier, warp| {
            mbarrier.issued_bytes += u64::from(bytes);
            warp.clock.release(&mut mbarrier.arrivals);
            mbarrier.arrive(0).map(drop)
        })
    })?;
    flow(move |cx| store(cx).and_then(|_| count(cx)))
}

fn atomic(op: &Op, space: Space) -> Option<Run> {
    let (result, first) = if op.name == "atom" { (Some(op.value(0)?), 1) } else { (None, 0) };
    let (address, b) = (op.address(first)?, op.value(first + 1)?);
    let c = op.value(first + 2).unwrap_or(b);
    let ty = op.ty()?;
    let update: fn(i128, i128, i128) -> i128 = op.take(|name| {
        Some(match (name, ty) {
            ("add", "f32") => |old, b, _| (f32::from_bits(old as u32) + f32::from_bits(b as u32)).to_bits().into(),
            ("add", _) => |old, b, _| old + b,
            ("min", _) => |old: i128, b, _| old.min(b),
            ("max", _) => |old: i128, b, _| old.max(b),
            ("and", _) => |old, b, _| old & b,
            ("or", _) => |old, b, _| old | b,
            ("xor", _) => |old, b, _| old ^ b,
            ("exch", _) => |_, b, _| b,
            ("cas", _) => |old, b, c| if old == b { c } else { old },
            ("inc", _) => |old, b, _| if old >= b { 0 } else { old + 1 },
            ("dec", _) => |old, b, _| if old == 0 || old > b { b } else { old - 1 },
            _ => return None::<fn(i128, i128, i128) -> i128>,
        })
    })?;
    let integer = Integer::named(if ty == "f32" { "b32" } else { ty })?;
    let size = bits_of(ty)? as usize / 8;
    each_lane(move |cx: &mut Context, lane| {
        let _alone = ATOMICS.lock().unwrap();
        let address = address.get(cx);
        let mut bytes = [0; 8];
        cx.load(space, address, Access::Atomic, &mut bytes[..size])?;
        let [old, b, c] = [from_bytes(&bytes), cx[b][lane], cx[c][lane]].map(|bits| integer.value(bits));
        match update(old, b, c) {
            new if new != old => cx.store(space, address, Access::Atomic, &new.to_le_bytes()[..size])?,
            _ => cx.warp.has_polled |= result.is_some(),
        }
        if let Some(result) = result {
            cx[result][lane] = old as u64;
        }
        Ok(())
    })
}

#[inline(always)]
fn from_bytes(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}
