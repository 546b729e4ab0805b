//! Lifts a function of scalars to an instruction over 32 lanes.

use super::{Op, Run, once};
use crate::ptx::Slot;

/// A type that a lane of a register can hold. Signed integers are stored sign-extended.
pub(super) trait Lane: Copy + 'static {
    fn unpack(bits: u64) -> Self;
    fn pack(self) -> u64;
}

macro_rules! lane {
    ($($T:ty),*: |$bits:ident| $unpack:expr, |$value:ident| $pack:expr) => {$(
        impl Lane for $T {
            #[inline(always)]
            fn unpack($bits: u64) -> Self {
                $unpack
            }

            #[inline(always)]
            fn pack(self) -> u64 {
                let $value = self;
                $pack
            }
        }
    )*};
}

lane!(u8, i8, u16, i16, u32, i32, u64, i64: |bits| bits as Self, |value| value as u64);
lane!(bool: |bits| bits & 1 == 1, |value| value.into());
lane!(f32: |bits| f32::from_bits(bits as u32), |value| value.to_bits().into());
lane!(f64: |bits| f64::from_bits(bits), |value| value.to_bits());

/// Computes every lane, active or not, so that the loop vectorises: `f` must not panic on any input.
pub(super) fn map<const N: usize>(
    result: Slot,
    sources: [Slot; N],
    f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Option<Run> {
    once(
        #[inline(always)]
        move |cx| {
            let mut rows = [&[0; 32]; N];
            for (row, &source) in rows.iter_mut().zip(&sources) {
                *row = &cx[source];
            }
            let mut values = [0; 32];
            for (lane, value) in values.iter_mut().enumerate() {
                let mut inputs = [0; N];
                for (input, row) in inputs.iter_mut().zip(&rows) {
                    *input = row[lane];
                }
                *value = f(inputs);
            }
            cx.set(result, values);
            Ok(())
        },
    )
}

macro_rules! arities {
    ($($name:ident($($input:ident: $T:ident = $position:literal),*);)*) => {
        impl Op<'_> {$(
            pub(super) fn $name<$($T: Lane,)* R: Lane>(
                &self,
                f: impl Fn($($T),*) -> R + Send + Sync + 'static,
            ) -> Option<Run> {
                let sources = [$(self.value($position)?),*];
                map(self.value(0)?, sources, #[inline(always)] move |[$($input),*]| f($($T::unpack($input)),*).pack())
            }
        )*}
    };
}

arities! {
    unary(a: A = 1);
    binary(a: A = 1, b: B = 2);
    ternary(a: A = 1, b: B = 2, c: C = 3);
    quaternary(a: A = 1, b: B = 2, c: C = 3, d: D = 4);
}

/// `setp`, for any type that `key` maps to ordered values. A predicate operand is combined with the result.
pub(super) fn compare<T: Lane, K: PartialOrd>(op: &Op, key: impl Fn(T) -> K + Send + Sync + 'static) -> Option<Run> {
    // Whether the test passes when the first operand is less, equal, greater, or neither.
    let [less, equal, greater, unordered] = op.take(|test| {
        let [less, equal, greater] = match test.trim_end_matches('u') {
            "lt" | "lo" => [true, false, false],
            "le" | "ls" => [true, true, false],
            "eq" => [false, true, false],
            "ne" => [true, false, true],
            "ge" | "hs" => [false, true, true],
            "gt" | "hi" => [false, false, true],
            "num" => [true; 3],
            "nan" => [false; 3],
            _ => return None,
        };
        Some([less, equal, greater, test.ends_with('u') || test == "nan"])
    })?;
    let test = move |a: T, b: T| {
        let (a, b) = (key(a), key(b));
        let (lt, eq, gt) = (a < b, a == b, a > b);
        lt & less | eq & equal | gt & greater | !(lt | eq | gt) & unordered
    };
    match op.one_of(&["and", "or"]) {
        Some(logic) => {
            let is_and = logic == "and";
            op.ternary(move |a, b, c: bool| if is_and { test(a, b) & c } else { test(a, b) | c })
        }
        None => op.binary(test),
    }
}
