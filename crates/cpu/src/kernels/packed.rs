//! Stored numbers as a lane holds them, widened to f32.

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
        V::load(cast_ref(line)).shift_left(16 - 16 * index as u32).widen_top::<5, 10>()
    }
}

impl Packed for Fp8Quad {
    const VALUES: usize = 4;

    #[inline(always)]
    fn widen<V: Vector>(line: &[Self; LANES], index: usize) -> V {
        V::load(cast_ref(line)).shift_left(24 - 8 * index as u32).widen_top::<4, 3>()
    }
}

#[cfg(test)]
mod tests {
    use half::f16;
    use octavo_ops::reference::decode_e4m3;

    use super::*;
    use crate::kernels::{Isa, Kernel};

    /// Checks the second value of a word.
    struct Second<P>(P, f32);

    impl<P: Packed> Kernel for Second<P> {
        #[inline(always)]
        fn run<V: Vector>(self) {
            assert_eq!(P::widen::<V>(&[self.0; LANES], 1).floats(), [self.1; LANES]);
        }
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
        for isa in Isa::available() {
            for byte in (0..=u8::MAX).filter(|&byte| decode_e4m3(byte).is_finite()) {
                isa.run(Second(Fp8Quad(u32::from_le_bytes([0xFF, byte, 0xFF, 0xFF])), decode_e4m3(byte)));
            }
            for number in (0..=u16::MAX).map(f16::from_bits).filter(|number| number.is_finite()) {
                isa.run(Second(F16Pair(u32::from(number.to_bits()) << 16 | 0xFFFF), number.to_f32()));
            }
        }
    }
}
