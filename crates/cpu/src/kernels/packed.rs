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

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct E8m0Quad(u32);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Fp4Octet(u32);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Int4Octet(u32);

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

impl Packed for E8m0Quad {
    const VALUES: usize = 4;

    /// The smallest, 2^-127, becomes zero.
    #[inline(always)]
    fn widen<V: Vector>(line: &[Self; LANES], index: usize) -> V {
        V::load(cast_ref(line)).shift_left(24 - 8 * index as u32).shift_right(1).and(V::splat(0xFF << 23))
    }
}

impl Packed for Fp4Octet {
    const VALUES: usize = 8;

    #[inline(always)]
    fn widen<V: Vector>(line: &[Self; LANES], index: usize) -> V {
        V::load(cast_ref(line)).shift_left(28 - 4 * index as u32).widen_top::<2, 1>()
    }
}

impl Packed for Int4Octet {
    const VALUES: usize = 8;

    /// As E4M3, a byte below 16 is that many 512ths.
    #[inline(always)]
    fn widen<V: Vector>(line: &[Self; LANES], index: usize) -> V {
        let top_byte = V::load(cast_ref(line)).shift_right(4 * index as u32).and(V::splat(0xF)).shift_left(24);
        top_byte.widen_top::<4, 3>().multiply_add(V::splat(512f32.to_bits()), V::splat((-8f32).to_bits()))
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
