//! Stored numbers as a lane holds them, widened to f32 by steps that every vector unit has.

use bytemuck::{Pod, Zeroable};
use half::bf16;

pub(crate) trait Packed: Pod + Send + Sync {
    /// How many consecutive values one holds.
    const VALUES: usize;

    fn value(self, index: usize) -> f32;
}

/// A type that the KV cache can be kept in.
pub(crate) trait Cached: Packed {
    fn narrow(value: f32) -> Self;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Bf16Pair(u32);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct F16Pair(u32);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Fp8Quad(u32);

impl Packed for f32 {
    const VALUES: usize = 1;

    #[inline(always)]
    fn value(self, _: usize) -> f32 {
        self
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
    fn value(self, _: usize) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl Cached for bf16 {
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Packed for Bf16Pair {
    const VALUES: usize = 2;

    #[inline(always)]
    fn value(self, index: usize) -> f32 {
        f32::from_bits(if index == 0 { self.0 << 16 } else { self.0 & 0xFFFF_0000 })
    }
}

impl Packed for F16Pair {
    const VALUES: usize = 2;

    #[inline(always)]
    fn value(self, index: usize) -> f32 {
        widen::<5, 10>(self.0 << (16 - 16 * index))
    }
}

impl Packed for Fp8Quad {
    const VALUES: usize = 4;

    #[inline(always)]
    fn value(self, index: usize) -> f32 {
        widen::<4, 3>(self.0 << (24 - 8 * index))
    }
}

/// The finite number in the top of `bits`. No step meets a subnormal f32, which some CPUs handle very slowly.
#[inline(always)]
fn widen<const EXPONENT: u32, const MANTISSA: u32>(bits: u32) -> f32 {
    let rebias = const { (128 - (1 << (EXPONENT - 1))) << 23 };
    let fields = const { ((1 << (EXPONENT + MANTISSA)) - 1) << (23 - MANTISSA) };
    let as_normal = f32::from_bits((bits >> (8 - EXPONENT) & fields).wrapping_add(rebias));
    // A subnormal has no leading one. Taking it away gives the smaller result for subnormals alone.
    let as_subnormal = as_normal + as_normal - f32::from_bits(rebias + (1 << 23));
    let magnitude = if as_subnormal < as_normal { as_subnormal } else { as_normal };
    f32::from_bits(magnitude.to_bits() | bits & 1 << 31)
}

#[cfg(test)]
mod tests {
    use half::f16;
    use octavo_ops::reference::decode_e4m3;

    use super::*;

    #[test]
    fn every_finite_number_widens_exactly_beside_any_neighbours() {
        for byte in (0..=u8::MAX).filter(|&byte| decode_e4m3(byte).is_finite()) {
            assert_eq!(Fp8Quad(u32::from_le_bytes([0xFF, byte, 0xFF, 0xFF])).value(1), decode_e4m3(byte));
        }
        for number in (0..=u16::MAX).map(f16::from_bits).filter(|number| number.is_finite()) {
            assert_eq!(F16Pair(u32::from(number.to_bits()) << 16 | 0xFFFF).value(1), number.to_f32());
        }
    }
}
