//! Floating-point arithmetic. Approximate instructions give the exact answer.

use super::formats::{Bf16, F16, Format};
use super::lanewise::{compare, map};
use super::{Op, Run};

/// Calls `$lift(op, f)` with the instruction's function of up to three `$T` values.
macro_rules! arithmetic {
    ($op:ident, $T:ty, $lift:expr) => {{
        $op.ignore(&["rn", "approx", "full"]);
        match $op.name {
            "add" => $lift($op, |a: $T, b: $T, _| a + b),
            "sub" => $lift($op, |a: $T, b: $T, _| a - b),
            "mul" => $lift($op, |a: $T, b: $T, _| a * b),
            "div" => $lift($op, |a: $T, b: $T, _| a / b),
            "fma" | "mad" => $lift($op, <$T>::mul_add),
            "neg" => $lift($op, |a: $T, _, _| -a),
            "abs" => $lift($op, |a: $T, _, _| a.abs()),
            "copysign" => $lift($op, |sign: $T, a: $T, _| a.copysign(sign)),
            "min" | "max" if $op.operands.len() == 3 => {
                let is_min = $op.name == "min";
                let keeps_nan = $op.has("NaN");
                $lift($op, move |a: $T, b: $T, _| {
                    let picked = if b.is_nan() || !a.is_nan() && a.total_cmp(&b).is_lt() == is_min { a } else { b };
                    if keeps_nan && (a.is_nan() || b.is_nan()) { <$T>::NAN } else { picked }
                })
            }
            name => {
                let f: fn($T) -> $T = match name {
                    "rcp" => <$T>::recip,
                    "sqrt" => <$T>::sqrt,
                    "rsqrt" => |a| a.sqrt().recip(),
                    "ex2" => <$T>::exp2,
                    "lg2" => <$T>::log2,
                    "sin" => <$T>::sin,
                    "cos" => <$T>::cos,
                    "tanh" => <$T>::tanh,
                    _ => return None,
                };
                $lift($op, move |a, _, _| f(a))
            }
        }
    }};
}

pub(super) fn decode(op: &Op) -> Option<Run> {
    match (op.name, op.ty()?) {
        ("setp", "f32") => {
            let flushes = op.has("ftz");
            compare(op, move |a| flush(a, flushes))
        }
        ("setp", "f64") => compare(op, |a: f64| a),
        ("setp", "f16") => compare(op, F16::widen),
        ("setp", "bf16") => compare(op, Bf16::widen),
        ("testp", "f32") => match op.one_of(&["finite", "infinite", "notanumber"])? {
            "finite" => op.unary(f32::is_finite),
            "infinite" => op.unary(f32::is_infinite),
            _ => op.unary(f32::is_nan),
        },
        (_, "f32") => match op.one_of(&["rz", "rm", "rp"]) {
            Some(direction) => directed(op, Rounding::named(direction)),
            None => arithmetic!(op, f32, single),
        },
        (_, "f64") => arithmetic!(op, f64, double),
        (_, "f16" | "f16x2") => arithmetic!(op, f32, pairs::<F16>),
        (_, "bf16" | "bf16x2") => arithmetic!(op, f32, pairs::<Bf16>),
        _ => None,
    }
}

fn lift(op: &Op, f: impl Fn([u64; 3]) -> u64 + Send + Sync + 'static) -> Option<Run> {
    let first = op.value(1)?;
    map(op.value(0)?, [first, op.value(2).unwrap_or(first), op.value(3).unwrap_or(first)], f)
}

fn single(op: &Op, f: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static) -> Option<Run> {
    let (flushes, saturates) = (op.has("ftz"), op.has("sat"));
    let moves_bits = matches!(op.name, "neg" | "abs" | "copysign");
    lift(
        op,
        #[inline(always)]
        move |[a, b, c]| {
            let input = |bits: u64| flush(f32::from_bits(bits as u32), flushes);
            let result = saturate(flush(f(input(a), input(b), input(c)), flushes), saturates);
            // The GPU makes only one NaN, and it is positive, which matters to code that orders floats by their bits.
            if result.is_nan() && !moves_bits { 0x7FFF_FFFF } else { result.to_bits().into() }
        },
    )
}

fn double(op: &Op, f: impl Fn(f64, f64, f64) -> f64 + Send + Sync + 'static) -> Option<Run> {
    op.ignore(&["ftz"]);
    lift(op, move |[a, b, c]| f(f64::from_bits(a), f64::from_bits(b), f64::from_bits(c)).to_bits())
}

/// Computes both halves of the register, which serves the scalar types as well.
fn pairs<F: Format>(op: &Op, f: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static) -> Option<Run> {
    if op.name == "ex2" {
        op.ignore(&["ftz"]);
    }
    lift(
        op,
        #[inline(always)]
        move |[a, b, c]| {
            let mut bits = 0;
            for half in 0..2 {
                let input = |register: u64| F::element(register as u32, half);
                bits |= F::narrow(f(input(a), input(b), input(c))) << (16 * half);
            }
            bits.into()
        },
    )
}

/// The few operations that the maths library rounds in a chosen direction.
fn directed(op: &Op, rounding: Rounding) -> Option<Run> {
    let exact: fn(f64, f64, f64) -> f64 = match op.name {
        "add" => |a, b, _| a + b,
        "sub" => |a, b, _| a - b,
        "mul" => |a, b, _| a * b,
        "fma" => f64::mul_add,
        _ => return None,
    };
    single(op, move |a, b, c| rounding.to_f32(exact(a.into(), b.into(), c.into())))
}

#[derive(Clone, Copy)]
pub(super) enum Rounding {
    Nearest,
    ToZero,
    Down,
    Up,
}

impl Rounding {
    pub(super) fn named(modifier: &str) -> Self {
        match modifier.trim_end_matches('i') {
            "rz" => Self::ToZero,
            "rm" => Self::Down,
            "rp" => Self::Up,
            _ => Self::Nearest,
        }
    }

    pub(super) fn to_f32(self, exact: f64) -> f32 {
        let nearest = exact as f32;
        let (is_above, is_below) = (f64::from(nearest) > exact, f64::from(nearest) < exact);
        match self {
            Self::Down | Self::ToZero if is_above && (exact > 0.0 || matches!(self, Self::Down)) => nearest.next_down(),
            Self::Up | Self::ToZero if is_below && (exact < 0.0 || matches!(self, Self::Up)) => nearest.next_up(),
            _ => nearest,
        }
    }

    pub(super) fn to_whole(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::ToZero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

#[inline(always)]
pub(super) fn flush(value: f32, flushes: bool) -> f32 {
    if flushes & (value.abs() < f32::MIN_POSITIVE) { 0f32.copysign(value) } else { value }
}

/// NaN saturates to zero.
#[inline(always)]
pub(super) fn saturate(value: f32, saturates: bool) -> f32 {
    let clamped = if value > 0.0 { value.min(1.0) } else { 0.0 };
    if saturates { clamped } else { value }
}
