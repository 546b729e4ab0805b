//! [`Vector`] in NEON's registers.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::vector::Vector;
use super::{LANES, Lanes};

const REGISTERS: usize = LANES / 4;

/// `$body` for each of a vector's registers.
macro_rules! each {
    (|$index:ident| $body:expr) => {
        each!([0, 1, 2, 3, 4, 5, 6, 7], |$index| $body)
    };
    ([$($register:literal),+], |$index:ident| $body:expr) => {
        // SAFETY: this type is only made in code that `Isa` has chosen for a CPU with NEON.
        unsafe { Self([$({ let $index = $register; $body }),+]) }
    };
}

#[derive(Clone, Copy)]
pub(super) struct Neon([uint32x4_t; REGISTERS]);

impl Neon {
    #[inline(always)]
    fn float(self, register: usize) -> float32x4_t {
        cast(self.0[register])
    }
}

impl Vector for Neon {
    const TILE: usize = 2;

    #[inline(always)]
    fn load(words: &[u32; LANES]) -> Self {
        let mut address = words.as_ptr();
        // Hiding the address makes each value of a line load it again. Held in registers, it would push out the sums.
        // SAFETY: the assembly is empty, so the address is still that of `words`.
        Self(cast(unsafe {
            asm!("/* {} */", inout(reg) address, options(nostack, readonly, preserves_flags));
            *address.cast::<[u32; LANES]>()
        }))
    }

    #[inline(always)]
    fn load_halves(halves: &[u16; LANES]) -> Self {
        each!(|at| vmovl_u16(cast::<_, [uint16x4_t; REGISTERS]>(*halves)[at]))
    }

    #[inline(always)]
    fn splat(word: u32) -> Self {
        each!(|_at| vdupq_n_u32(word))
    }

    #[inline(always)]
    fn floats(self) -> Lanes {
        cast(self.0)
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        each!(|at| vshlq_u32(self.0[at], vdupq_n_s32(bits.cast_signed())))
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        each!(|at| vshlq_u32(self.0[at], vdupq_n_s32(-bits.cast_signed())))
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        each!(|at| vandq_u32(self.0[at], other.0[at]))
    }

    #[inline(always)]
    fn multiply_add(self, factor: Self, term: Self) -> Self {
        each!(|at| cast(vfmaq_f32(term.float(at), self.float(at), factor.float(at))))
    }

    /// By way of f16, which NEON widens in place. The steps of `Fields` need more registers than the sums leave.
    #[inline(always)]
    fn widen_top<const EXPONENT: u32, const MANTISSA: u32>(self) -> Self {
        let sign_and_fields = const { (1 << 15) | ((1 << (EXPONENT + MANTISSA)) - 1) << (10 - MANTISSA) };
        let rebias = const { (1 << (16 - (1 << (EXPONENT - 1)))) as f32 };
        each!(|at| {
            let top = vshl_s16(cast(vshrn_n_u32::<16>(self.0[at])), vdup_n_s16(EXPONENT as i16 - 5));
            let halves = vreinterpret_f16_u16(vand_u16(cast(top), vdup_n_u16(sign_and_fields)));
            cast(vmulq_n_f32(vcvt_f32_f16(halves), rebias))
        })
    }

    #[inline(always)]
    fn prefetch<T>(address: *const T) {
        for offset in (0..size_of::<T>()).step_by(64) {
            let address = address.wrapping_byte_add(offset);
            // SAFETY: every 64-bit Arm CPU has it, and it cannot fault. Its intrinsic is not stable.
            unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) }
        }
    }
}
