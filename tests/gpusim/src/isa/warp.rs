//! Instructions that pass values between the lanes of a warp.

use super::convert::Integer;
use super::{Members, Op, Run, once};
use crate::error::require;
use crate::machine::{Context, POISON_ROW, lanes};

pub(super) fn decode(op: &Op) -> Option<Run> {
    let ty = op.ty();
    match op.name {
        "activemask" => {
            let result = op.value(0)?;
            once(move |cx| {
                cx.set(result, [cx.mask.into(); 32]);
                Ok(())
            })
        }
        "shfl" => shuffle(op),
        "elect" => {
            across(op, |_, lane, members| (members.trailing_zeros().into(), members.trailing_zeros() as usize == lane))
        }
        "vote" => {
            let predicate = op.value(1)?;
            let tally: fn(u32, u32) -> u32 = match op.one_of(&["ballot", "any", "all", "uni"])? {
                "ballot" => |ayes, _| ayes,
                "any" => |ayes, _| (ayes != 0).into(),
                "all" => |ayes, members| (ayes == members).into(),
                _ => |ayes, members| (ayes == 0 || ayes == members).into(),
            };
            agreed(op, move |cx, members| tally(cx.row(predicate).ballot() & members, members).into())
        }
        "match" => {
            let (source, integer, needs_all) =
                (op.value(1)?, Integer::named(ty?)?, op.one_of(&["any", "all"])? == "all");
            across(op, move |cx, lane, members| {
                let is_peer = |&other: &usize| integer.extend(cx[source][other] ^ cx[source][lane]) == 0;
                let peers: u32 = lanes(members).filter(is_peer).map(|other| 1 << other).sum();
                (if needs_all && peers != members { 0 } else { peers.into() }, peers == members)
            })
        }
        _ => {
            let source = op.value(1)?;
            let integer = Integer::named(ty?)?;
            let combine: fn(i128, i128) -> i128 = match op.one_of(&["add", "min", "max", "and", "or", "xor"])? {
                "add" => |a, b| a + b,
                "min" => i128::min,
                "max" => i128::max,
                "and" => |a, b| a & b,
                "or" => |a, b| a | b,
                _ => |a, b| a ^ b,
            };
            agreed(op, move |cx, members| {
                lanes(members).map(|lane| integer.value(cx[source][lane])).reduce(combine).unwrap_or(0) as u64
            })
        }
    }
}

fn shuffle(op: &Op) -> Option<Run> {
    let (source, amount, bounds) = (op.value(1)?, op.value(2)?, op.value(3)?);
    let mode = op.one_of(&["up", "down", "bfly", "idx"])?.as_bytes()[0];
    across(
        op,
        #[inline(always)]
        move |cx, lane, members| {
            let (amount, bounds, own) = (cx[amount][lane] as i32 & 31, cx[bounds][lane] as i32, lane as i32);
            let segment = bounds >> 8 & 31;
            let limit = own & segment | bounds & 31 & !segment;
            let wanted = match mode {
                b'u' => own - amount,
                b'd' => own + amount,
                b'b' => own ^ amount,
                _ => own & segment | amount & !segment,
            };
            let is_inside = if mode == b'u' { wanted >= limit } else { wanted <= limit };
            let from = if is_inside { wanted as usize } else { lane };
            (if members >> from & 1 == 1 { cx[source][from] } else { POISON_ROW.0[0] }, is_inside)
        },
    )
}

/// An instruction whose last operand lists its lanes. `f` gives one lane's result and its optional predicate.
fn across(op: &Op, f: impl Fn(&Context, usize, u32) -> (u64, bool) + Send + Sync + 'static) -> Option<Run> {
    let (results, listed) = (op.values(0)?, op.value(op.operands.len() - 1)?);
    op.has("sync").then(|| op.members.set(Members::Listed(listed)))?;
    once(
        #[inline(always)]
        move |cx| {
            let (mut values, mut predicates) = ([0; 32], [0; 32]);
            for lane in lanes(cx.mask) {
                let members = cx[listed][lane] as u32;
                require!(members >> lane & 1 == 1, LAUNCH_FAILED, "lane {lane} is not in its own mask, {members:#x}");
                let (value, predicate) = f(cx, lane, members & cx.mask);
                (values[lane], predicates[lane]) = (value, predicate.into());
            }
            cx.set(results[0], values);
            if let Some(&predicate) = results.get(1) {
                cx.set(predicate, predicates);
            }
            Ok(())
        },
    )
}

/// An instruction whose result is the same for all of the listed lanes, and so is computed once for them.
fn agreed(op: &Op, f: impl Fn(&Context, u32) -> u64 + Send + Sync + 'static) -> Option<Run> {
    let (result, listed) = (op.value(0)?, op.value(2)?);
    op.has("sync").then(|| op.members.set(Members::Listed(listed)))?;
    once(move |cx| {
        let mut values = [0; 32];
        let mut last = (0, 0);
        for lane in lanes(cx.mask) {
            let members = cx[listed][lane] as u32;
            require!(members >> lane & 1 == 1, LAUNCH_FAILED, "lane {lane} is not in its own mask, {members:#x}");
            if members != last.0 {
                last = (members, f(cx, members & cx.mask));
            }
            values[lane] = last.1;
        }
        cx.set(result, values);
        Ok(())
    })
}
