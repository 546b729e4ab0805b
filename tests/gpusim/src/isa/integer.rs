//! Integer, bit and predicate arithmetic.

use super::lanewise::compare;
use super::{Op, Run};

/// The instructions that exist for every integer type. `$Wide` has twice the bits of `$T`.
macro_rules! arithmetic {
    ($op:ident, $T:ty, $Wide:ty) => {{
        let wide = |a: $T, b: $T| a as $Wide * b as $Wide;
        let high = move |a: $T, b: $T| (wide(a, b) >> <$T>::BITS) as $T;
        match ($op.name, $op.one_of(&["lo", "hi", "wide"])) {
            ("mul", Some("hi")) => $op.binary(high),
            ("mad", Some("hi")) => $op.ternary(move |a, b, c: $T| high(a, b).wrapping_add(c)),
            ("mul", Some("wide")) => $op.binary(move |a, b| wide(a, b) as u64),
            ("mad", Some("wide")) => $op.ternary(move |a, b, c: u64| (wide(a, b) as u64).wrapping_add(c)),
            ("mul", _) => $op.binary(<$T>::wrapping_mul),
            ("mad", _) => $op.ternary(|a: $T, b: $T, c: $T| a.wrapping_mul(b).wrapping_add(c)),
            ("div", _) => $op.binary(|a: $T, b: $T| a.checked_div(b).unwrap_or(!0)),
            ("rem", _) => $op.binary(|a: $T, b: $T| a.checked_rem(b).unwrap_or(!0)),
            ("min", _) => $op.binary(<$T>::min),
            ("max", _) => $op.binary(<$T>::max),
            ("abs", _) => $op.unary(|a: $T| a.abs_diff(0)),
            // Shifts by the whole width or more leave only the sign.
            ("shr", _) => $op.binary(|a: $T, by: u32| a.unbounded_shr(by)),
            ("clz", _) => $op.unary(<$T>::leading_zeros),
            ("popc", _) => $op.unary(<$T>::count_ones),
            ("brev", _) => $op.unary(<$T>::reverse_bits),
            ("bfe", _) => $op.ternary(|a: $T, start: u8, length: u8| {
                let spare = <$T>::BITS.saturating_sub(length.into());
                if length == 0 { 0 } else { a.unbounded_shr(start.into()) << spare >> spare }
            }),
            _ => None,
        }
    }};
}

pub(super) fn decode(op: &Op) -> Option<Run> {
    let ty = op.ty()?;
    match op.name {
        // The low bits of these do not depend on the type.
        _ if ty.ends_with("x2") => None,
        "add" => op.binary(u64::wrapping_add),
        "sub" => op.binary(u64::wrapping_sub),
        "neg" => op.unary(u64::wrapping_neg),
        "and" => op.binary(|a: u64, b: u64| a & b),
        "or" => op.binary(|a: u64, b: u64| a | b),
        "xor" => op.binary(|a: u64, b: u64| a ^ b),
        "not" => op.unary(|a: u64| !a),
        "shl" => op.binary(u64::unbounded_shl),
        "bfi" => op.quaternary(|field: u64, base: u64, start: u8, length: u8| {
            let mask = (!u64::MAX.unbounded_shl(length.into())).unbounded_shl(start.into());
            base & !mask | field.unbounded_shl(start.into()) & mask
        }),
        "lop3" => op.quaternary(|a: u32, b: u32, c: u32, table: u8| {
            let pick = |value: u32, bit: u8| if bit == 0 { !value } else { value };
            let term = |row: u8| pick(a, row & 4) & pick(b, row & 2) & pick(c, row & 1);
            (0..8).fold(0, |bits, row| bits | term(row) & u32::from(table >> row & 1).wrapping_neg())
        }),
        "prmt" => op.ternary(|low: u32, high: u32, selectors: u32| {
            (0..4).fold(0, |bits, index| {
                let selector = selectors >> (4 * index);
                let byte = (join(low, high) >> (8 * (selector & 7))) as i8;
                bits | u32::from(if selector & 8 == 0 { byte } else { byte >> 7 } as u8) << (8 * index)
            })
        }),
        "shf" => {
            let is_left = op.one_of(&["l", "r"])? == "l";
            let wraps = op.one_of(&["wrap", "clamp"])? == "wrap";
            op.ternary(move |low: u32, high: u32, by: u32| {
                let by = if wraps { by % 32 } else { by.min(32) };
                join(low, high) >> if is_left { 32 - by } else { by }
            })
        }
        "bfind" if ty == "u32" => {
            let flip = if op.has("shiftamt") { 31 } else { 0 };
            op.unary(move |a: u32| a.checked_ilog2().map_or(u32::MAX, |position| position ^ flip))
        }
        "setp" => match ty {
            "s16" => compare(op, |a: i16| a),
            "s32" => compare(op, |a: i32| a),
            "s64" => compare(op, |a: i64| a),
            "u16" | "b16" => compare(op, |a: u16| a),
            "u32" | "b32" => compare(op, |a: u32| a),
            "u64" | "b64" => compare(op, |a: u64| a),
            _ => None,
        },
        _ => match ty {
            "s16" => arithmetic!(op, i16, i32),
            "s32" => arithmetic!(op, i32, i64),
            "s64" => arithmetic!(op, i64, i128),
            "u16" | "b16" => arithmetic!(op, u16, u32),
            "u32" | "b32" => arithmetic!(op, u32, u64),
            "u64" | "b64" => arithmetic!(op, u64, u128),
            _ => None,
        },
    }
}

#[inline(always)]
pub(super) fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}
