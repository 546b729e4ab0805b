//! Stored numbers as a lane holds them, widened to f32 by steps that every vector unit has.

use bytemuck::{Pod, Zeroable, cast_ref};
use half::bf16;

use super::LANES;
use super::vector::Vector;

pub(crate) trait Packed: Pod + Send + Sync {
    /// How many consecutive values one holds.
    const VALUES: usize;

    /// The value at `index` in each lane.
    fn widen<V: Vector>(line: &[Self; LANES], index: usize) -> V;
}

/// A type that the KV cache can be kept in.
pub(crate) trait Cached: Packed {
    fn narrow(value: f32) -> Self;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Bf16Pair(u32);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct F16Pair(u32);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Fp8Quad(u32);

impl Packed for f32 {
    const VALUES: usize = 1;

    #[inline(always)]
    fn widen<V: Vector>(line: &[Self; LANES], _: usize) -> V {
        V::load_floats(line)
    }
}

impl Cached for f32 {
    fn narrow(value: f32) -> Self {
        value
    }
}

impl Packed for bf16 {
    const VALUES: usize = 1;

    #[inline(always)]
    fn widen<V: Vector>(line: &[Self; LANES], _: usize) -> V {
        V::load_halves(cast_ref(line)).shift_left(16)
    }
}

impl Cached for bf16 {
    /// As `bf16::from_f32`, but with no branch, so that loops of it vectorise.
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let nearest_even = bits.wrapping_add(0x7FFF).wrapping_add(bits >> 16 & 1) >> 16;
        Self::from_bits(if value.is_nan() { Self::NAN.to_bits() } else { nearest_even as u16 })
    }
}

impl Packed for Bf16Pair {
    const VALUES: usize = 2;

    #[inline(always)]
    fn widen<V: Vector>(line: &[Self; LANES], index: usize) -> V {
        let words = V::load(cast_ref(line));
        if index == 0 { words.shift_left(16) } else { words.and(V::splat(0xFFFF_0000)) }
    }
}

impl Packed for F16Pair {
    const VALUES: usize = 2;

    #[inline(always)]
    fn widen<V: Vector>(line: &[Self; LANES], index: usize) -> V {
        widen_top::<V, 5, 10>(V::load(cast_ref(line)).shift_left(16 - 16 * index as u32))
    }
}

impl Packed for Fp8Quad {
    const VALUES: usize = 4;

    #[inline(always)]
    fn widen<V: Vector>(line: &[Self; LANES], index: usize) -> V {
        widen_top::<V, 4, 3>(V::load(cast_ref(line)).shift_left(24 - 8 * index as u32))
    }
}

/// The finite number in the top of each word. No step meets a subnormal f32, which some CPUs handle very slowly.
#[inline(always)]
fn widen_top<V: Vector, const EXPONENT: u32, const MANTISSA: u32>(words: V) -> V {
    let rebias = const { (128 - (1 << (EXPONENT - 1))) << 23 };
    let fields = const { ((1 << (EXPONENT + MANTISSA)) - 1) << (23 - MANTISSA) };
    let as_normal = words.shift_right(8 - EXPONENT).and(V::splat(fields)).add_integers(V::splat(rebias));
    // A subnormal has no leading one. Taking it away gives the smaller result for subnormals alone.
    let smallest_normal = f32::from_bits(rebias + (1 << 23));
    let as_subnormal = as_normal.multiply_add(V::splat(2f32.to_bits()), V::splat((-smallest_normal).to_bits()));
    as_subnormal.min(as_normal).or(words.and(V::splat(1 << 31)))
}

#[cfg(test)]
mod tests {
    use half::f16;
    use octavo_ops::reference::decode_e4m3;

    use super::*;
    use crate::kernels::vector::Portable;

    fn second<P: Packed>(packed: P) -> f32 {
        P::widen::<Portable>(&[packed; LANES], 1).floats()[0]
    }

    #[test]
    fn narrowing_rounds_to_nearest_even() {
        for high in 0..=u32::from(u16::MAX) {
            for value in [0, 0x7FFF, 0x8000, 0x8001, 0xFFFF].map(|low| f32::from_bits(high << 16 | low)) {
                assert!(bf16::narrow(value) == bf16::from_f32(value) || value.is_nan() && bf16::narrow(value).is_nan());
            }
        }
    }

    #[test]
    fn every_finite_number_widens_exactly_beside_any_neighbours() {
        for byte in (0..=u8::MAX).filter(|&byte| decode_e4m3(byte).is_finite()) {
            assert_eq!(second(Fp8Quad(u32::from_le_bytes([0xFF, byte, 0xFF, 0xFF]))), decode_e4m3(byte));
        }
        for number in (0..=u16::MAX).map(f16::from_bits).filter(|number| number.is_finite()) {
            assert_eq!(second(F16Pair(u32::from(number.to_bits()) << 16 | 0xFFFF)), number.to_f32());
        }
    }
}
