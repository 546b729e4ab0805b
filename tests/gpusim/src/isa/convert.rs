//! Moves, and conversions between types and between address spaces.

use super::float::{Rounding, flush, saturate};
use super::formats::{Bf16, E2m1, E4m3, F16, Format, Tf32};
use super::lanewise::map;
use super::{Op, Run, bits_of, once};
use crate::machine::{SHARED_WINDOW, Space, shared_address};
use crate::ptx::Operand;

pub(super) fn decode(op: &Op) -> Option<Run> {
    let (space, ty) = (op.space(), op.ty());
    match op.name {
        "mov" => mov(op, ty?),
        "selp" => op.ternary(|a: u64, b: u64, picks_a: bool| if picks_a { a } else { b }),
        "cvt" => cvt(op, ty?, op.ty()?),
        "cvta" => match (op.has("to"), space?) {
            (true, Space::Shared) => op.unary(|generic: u32| generic),
            (false, Space::Shared) => op.unary(|shared: u32| SHARED_WINDOW | u64::from(shared)),
            _ => op.unary(|address: u64| address),
        },
        "mapa" => op.binary(|address: u64, rank: u32| shared_address(address, rank.into())),
        _ => match space? {
            Space::Shared => op.unary(|address: u64| address >> 32 << 32 == SHARED_WINDOW),
            Space::Global => op.unary(|address: u64| address < SHARED_WINDOW),
            Space::Generic => None,
        },
    }
}

fn mov(op: &Op, ty: &str) -> Option<Run> {
    let results = op.values(0)?;
    if let Operand::Timer = op.operands.get(1)? {
        return once(move |cx| {
            // Time passes only when it is read, so a bounded wait never expires because the simulation is slow.
            cx.warp.nanoseconds += 32;
            cx.warp.has_polled = true;
            cx.set(results[0], [cx.warp.nanoseconds; 32]);
            Ok(())
        });
    }
    let sources = op.values(1)?;
    if let ([_], [_]) = (&results[..], &sources[..]) {
        return op.unary(|bits: u64| bits);
    }
    let width = bits_of(ty).filter(|&bits| bits <= 64)? / results.len().max(sources.len()) as u32;
    let part = move |bits: u64, index: u32| (bits & ((1 << width) - 1)) << (index * width);
    match sources[..] {
        [a, b] => map(results[0], [a, b], move |[a, b]| part(a, 0) | part(b, 1)),
        [a, b, c, d] => {
            map(results[0], [a, b, c, d], move |[a, b, c, d]| part(a, 0) | part(b, 1) | part(c, 2) | part(d, 3))
        }
        [packed] => once(move |cx| {
            let mut rest = cx[packed];
            for &result in &results {
                cx.set(result, rest);
                rest.iter_mut().for_each(|bits| *bits >>= width);
            }
            Ok(())
        }),
        _ => None,
    }
}

fn cvt(op: &Op, to: &str, from: &str) -> Option<Run> {
    match (to, from) {
        ("f32", "bf16") => op.unary(Bf16::widen),
        ("f32", "f16") => op.unary(F16::widen),
        ("bf16", "f32") if op.has("rn") => op.unary(Bf16::narrow),
        ("tf32", "f32") if op.has("rna") => op.unary(Tf32::narrow),
        ("bf16x2", "f32") if op.has("rn") => op.binary(|high, low| Bf16::narrow(high) << 16 | Bf16::narrow(low)),
        ("f16" | "f16x2", "f32") if op.has("rn") => {
            let limit = if op.has("satfinite") { 65504.0 } else { f32::INFINITY };
            let narrow = move |value: f32| F16::narrow(value.clamp(-limit, limit));
            if to == "f16" { op.unary(narrow) } else { op.binary(move |high, low| narrow(high) << 16 | narrow(low)) }
        }
        ("e4m3x2", "f32") if op.has("rn") && op.has("satfinite") => {
            op.binary(|high, low| E4m3::narrow(high) << 8 | E4m3::narrow(low))
        }
        ("e4m3x2", "f16x2") if op.has("rn") && op.has("satfinite") => {
            op.unary(|pair| E4m3::narrow(F16::element(pair, 1)) << 8 | E4m3::narrow(F16::element(pair, 0)))
        }
        ("f16x2", "e4m3x2") if op.has("rn") => op.unary(|pair: u32| E4m3::to_f16(pair >> 8) << 16 | E4m3::to_f16(pair)),
        ("e2m1x2", "f32") if op.has("rn") && op.has("satfinite") => {
            op.binary(|high, low| E2m1::narrow(high) << 4 | E2m1::narrow(low))
        }
        ("f16x2", "e2m1x2") if op.has("rn") => {
            op.unary(|pair: u32| F16::narrow(E2m1::element(pair, 1)) << 16 | F16::narrow(E2m1::element(pair, 0)))
        }
        _ => match (Integer::named(to), Integer::named(from)) {
            (Some(to), Some(from)) if op.has("sat") => op.unary(move |bits| to.clamp(from.value(bits))),
            (Some(to), Some(from)) => op.unary(move |bits| to.extend(from.extend(bits))),
            _ => through_f64(op, to, from),
        },
    }
}

fn through_f64(op: &Op, to: &str, from: &str) -> Option<Run> {
    let (flushes, saturates) = (op.has("ftz"), op.has("sat"));
    let to_whole = op.one_of(&["rni", "rzi", "rmi", "rpi"]).map(Rounding::named);
    let directions: &[&str] = if to == "f32" { &["rn", "rz", "rm", "rp"] } else { &["rn"] };
    let rounding = op.one_of(directions).map_or(Rounding::Nearest, Rounding::named);
    let (to, from) = (Number::named(to)?, Number::named(from)?);
    op.unary(move |bits: u64| {
        let value = match from {
            Number::Integer(integer) if integer.is_signed => integer.extend(bits) as i64 as f64,
            Number::Integer(integer) => integer.extend(bits) as f64,
            Number::Bf16 => Bf16::widen(bits as u32).into(),
            Number::F16 => F16::widen(bits as u32).into(),
            Number::F32 => flush(f32::from_bits(bits as u32), flushes).into(),
            Number::F64 => f64::from_bits(bits),
        };
        let value = to_whole.map_or(value, |rounding| rounding.to_whole(value));
        let single = saturate(flush(rounding.to_f32(value), flushes), saturates);
        match to {
            Number::Integer(integer) => integer.clamp(value as i128),
            Number::Bf16 => Bf16::narrow(single).into(),
            Number::F16 => F16::narrow(single).into(),
            Number::F32 => single.to_bits().into(),
            Number::F64 => value.to_bits(),
        }
    })
}

#[derive(Clone, Copy)]
enum Number {
    Integer(Integer),
    Bf16,
    F16,
    F32,
    F64,
}

impl Number {
    fn named(ty: &str) -> Option<Self> {
        Some(match ty {
            "bf16" => Self::Bf16,
            "f16" => Self::F16,
            "f32" => Self::F32,
            "f64" => Self::F64,
            _ => Self::Integer(Integer::named(ty)?),
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Integer {
    bits: u32,
    is_signed: bool,
}

impl Integer {
    pub(super) fn named(ty: &str) -> Option<Self> {
        let bits = ty.strip_prefix(['u', 's', 'b'])?.parse().ok().filter(|&bits| bits <= 64)?;
        Some(Self { bits, is_signed: ty.starts_with('s') })
    }

    #[inline(always)]
    pub(super) fn extend(self, bits: u64) -> u64 {
        let sign = u64::from(self.is_signed) << (self.bits - 1);
        (bits & u64::MAX >> (64 - self.bits) ^ sign).wrapping_sub(sign)
    }

    pub(super) fn value(self, bits: u64) -> i128 {
        if self.is_signed { (self.extend(bits) as i64).into() } else { self.extend(bits).into() }
    }

    fn clamp(self, value: i128) -> u64 {
        let least = -(i128::from(self.is_signed) << (self.bits - 1));
        value.clamp(least, least + (1 << self.bits) - 1) as u64
    }
}
