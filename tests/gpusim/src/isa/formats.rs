//! The narrow floating-point formats. Widening has no branches, so that it vectorises.

use half::{bf16, f16};

pub(crate) trait Format: 'static {
    const BITS: u32;

    /// The value in the low bits.
    fn widen(bits: u32) -> f32;
    /// Rounds to the nearest value, and ties to even.
    fn narrow(value: f32) -> u32;

    /// The value at `index` in a packed register.
    #[inline(always)]
    fn element(register: u32, index: usize) -> f32 {
        Self::widen(register >> (index as u32 * Self::BITS))
    }
}

pub(super) struct Tf32;
pub(crate) struct Bf16;
pub(super) struct F16;
pub(crate) struct E4m3;
pub(crate) struct E2m1;
pub(super) struct S8;

impl Format for Tf32 {
    const BITS: u32 = 32;

    #[inline(always)]
    fn widen(bits: u32) -> f32 {
        f32::from_bits(bits & !0x1FFF)
    }

    /// Ties go away from zero, as in `cvt.rna`.
    fn narrow(value: f32) -> u32 {
        if value.is_finite() { (value.to_bits() + 0x1000) & !0x1FFF } else { value.to_bits() }
    }
}

impl Format for Bf16 {
    const BITS: u32 = 16;

    #[inline(always)]
    fn widen(bits: u32) -> f32 {
        f32::from_bits(bits << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> u32 {
        if value.is_nan() { 0x7FFF } else { bf16::from_f32_const(value).to_bits().into() }
    }
}

impl Format for F16 {
    const BITS: u32 = 16;

    #[inline(always)]
    fn widen(bits: u32) -> f32 {
        let magnitude = bits & 0x7FFF;
        let normal = (magnitude << 13) + if magnitude < 0x7C00 { 112 << 23 } else { 224 << 23 };
        let subnormal = (magnitude as i32 as f32 / 16_777_216.0).to_bits();
        f32::from_bits((bits & 0x8000) << 16 | if magnitude < 0x400 { subnormal } else { normal })
    }

    #[inline(always)]
    fn narrow(value: f32) -> u32 {
        if value.is_nan() { 0x7FFF } else { f16::from_f32_const(value).to_bits().into() }
    }
}

impl E4m3 {
    #[inline(always)]
    pub(super) fn to_f16(bits: u32) -> u32 {
        let magnitude = bits & 0x7F;
        let normal = (magnitude << 7) + (8 << 10);
        let subnormal = ((magnitude as i32 as f32).to_bits() >> 13).saturating_sub(121 << 10);
        if magnitude == 0x7F { 0x7FFF } else { (bits & 0x80) << 8 | if magnitude < 8 { subnormal } else { normal } }
    }
}

impl Format for E4m3 {
    const BITS: u32 = 8;

    #[inline(always)]
    fn widen(bits: u32) -> f32 {
        let magnitude = bits & 0x7F;
        let normal = if magnitude == 0x7F { f32::NAN.to_bits() } else { (magnitude << 20) + (120 << 23) };
        let subnormal = (magnitude as i32 as f32 / 512.0).to_bits();
        f32::from_bits((bits & 0x80) << 24 | if magnitude < 8 { subnormal } else { normal })
    }

    /// Saturates at 448, as in `cvt.rn.satfinite`.
    #[inline(always)]
    fn narrow(value: f32) -> u32 {
        let magnitude = value.abs().min(448.0);
        let bits = magnitude.to_bits();
        let normal = ((bits + 0x7_FFFF + (bits >> 20 & 1)) >> 20).wrapping_sub(120 << 3);
        let subnormal = (magnitude * 512.0).round_ties_even() as u32;
        let code = value.to_bits() >> 24 & 0x80 | if magnitude < 1.0 / 64.0 { subnormal } else { normal };
        if value.is_nan() { 0x7F } else { code }
    }
}

impl E2m1 {
    const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
}

impl Format for E2m1 {
    const BITS: u32 = 4;

    #[inline(always)]
    fn widen(bits: u32) -> f32 {
        f32::from_bits((bits & 8) << 28 | Self::MAGNITUDES[bits as usize & 7].to_bits())
    }

    /// Saturates at 6, which NaN becomes too, as in `cvt.rn.satfinite`.
    fn narrow(value: f32) -> u32 {
        let is_passed = |&code: &usize| {
            let middle = (Self::MAGNITUDES[code] + Self::MAGNITUDES[code + 1]) / 2.0;
            value.abs() > middle || value.abs() == middle && code % 2 == 1
        };
        if value.is_nan() { 7 } else { value.to_bits() >> 28 & 8 | (0..7).filter(is_passed).count() as u32 }
    }
}

impl Format for S8 {
    const BITS: u32 = 8;

    #[inline(always)]
    fn widen(bits: u32) -> f32 {
        (bits as i8).into()
    }

    fn narrow(value: f32) -> u32 {
        (value.round_ties_even() as i8 as u8).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (F16::widen(bits.into()), f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{bits:#x}");
        }
    }

    #[test]
    fn every_e4m3_follows_the_definition() {
        for code in (0..256).filter(|code| code & 0x7F != 0x7F) {
            let (exponent, fraction) = (code as i32 >> 3 & 15, (code & 7) as f32 / 8.0);
            let magnitude = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f32.powi(exponent - 7) };
            let value = if code < 128 { magnitude } else { -magnitude };
            assert_eq!((E4m3::widen(code), F16::widen(E4m3::to_f16(code)), E4m3::narrow(value)), (value, value, code));
        }
    }

    #[test]
    fn e2m1_rounds_ties_to_even_and_saturates() {
        let rounded =
            [0.25, 0.26, 0.75, 1.25, -1.75, 2.5, 3.5, 5.0, 5.1, -99.0].map(|it| E2m1::widen(E2m1::narrow(it)));
        assert_eq!(rounded, [0.0, 0.5, 1.0, 1.0, -2.0, 2.0, 4.0, 4.0, 6.0, -6.0]);
    }

    #[test]
    fn e4m3_rounds_ties_to_even_and_saturates() {
        for code in 0..0x7E {
            assert_eq!(E4m3::narrow((E4m3::widen(code) + E4m3::widen(code + 1)) / 2.0), code + code % 2);
        }
        assert_eq!([1e9, f32::NEG_INFINITY, f32::NAN].map(E4m3::narrow), [0x7E, 0xFE, 0x7F]);
    }
}
