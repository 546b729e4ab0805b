//! [`Vector`] in AVX2's and AVX-512's registers.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::vector::{Fields, Vector};
use super::{LANES, Lanes};

/// `$body` for each of a vector's registers.
macro_rules! each {
    ([$($register:literal),+], |$index:ident| $body:expr) => {
        // SAFETY: these types are only made in code that `Isa` has chosen for a CPU with their features, and any
        // bits are valid in any register.
        unsafe { Self([$({ let $index = $register; $body }),+]) }
    };
}

macro_rules! vector {
    ($name:ident: $registers:tt of $float:ty, $integer:ty, $half:ty, tile $tile:literal;
     $widen:ident, $set1:ident, $sll:ident, $srl:ident, $and:ident, $or:ident, $add:ident, $min:ident, $fmadd:ident) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name(pub(super) [$integer; $registers.len()]);

        impl $name {
            #[inline(always)]
            pub(super) fn as_floats(self) -> [$float; $registers.len()] {
                // SAFETY: any bits are valid in any register.
                unsafe { transmute(self.0) }
            }
        }

        impl Vector for $name {
            const TILE: usize = $tile;

            #[inline(always)]
            fn load(words: &[u32; LANES]) -> Self {
                // SAFETY: both are 32 words, and any bits are valid in either.
                Self(unsafe { transmute::<[u32; LANES], [$integer; $registers.len()]>(*words) })
            }

            #[inline(always)]
            fn load_halves(halves: &[u16; LANES]) -> Self {
                each!($registers, |at| $widen(transmute::<[u16; LANES], [$half; $registers.len()]>(*halves)[at]))
            }

            #[inline(always)]
            fn splat(word: u32) -> Self {
                each!($registers, |_at| $set1(word.cast_signed()))
            }

            #[inline(always)]
            fn floats(self) -> Lanes {
                // SAFETY: as in `load`.
                unsafe { transmute(self.0) }
            }

            #[inline(always)]
            fn shift_left(self, bits: u32) -> Self {
                each!($registers, |at| $sll(self.0[at], Self::splat(bits).0[at]))
            }

            #[inline(always)]
            fn shift_right(self, bits: u32) -> Self {
                each!($registers, |at| $srl(self.0[at], Self::splat(bits).0[at]))
            }

            #[inline(always)]
            fn and(self, other: Self) -> Self {
                each!($registers, |at| $and(self.0[at], other.0[at]))
            }

            #[inline(always)]
            fn multiply_add(self, factor: Self, term: Self) -> Self {
                let (a, b, c) = (self.as_floats(), factor.as_floats(), term.as_floats());
                each!($registers, |at| transmute::<$float, $integer>($fmadd(a[at], b[at], c[at])))
            }

            #[inline(always)]
            fn widen_top<const EXPONENT: u32, const MANTISSA: u32>(self) -> Self {
                self.widen_by_fields::<EXPONENT, MANTISSA>()
            }

            #[inline(always)]
            fn prefetch<T>(address: *const T) {
                // Into L2, which can wait for more lines at once than L1.
                for offset in (0..size_of::<T>()).step_by(64) {
                    // SAFETY: every x86-64 CPU has it, and it cannot fault.
                    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.wrapping_byte_add(offset).cast()) }
                }
            }
        }

        impl Fields for $name {
            #[inline(always)]
            fn or(self, other: Self) -> Self {
                each!($registers, |at| $or(self.0[at], other.0[at]))
            }

            #[inline(always)]
            fn add_integers(self, other: Self) -> Self {
                each!($registers, |at| $add(self.0[at], other.0[at]))
            }

            #[inline(always)]
            fn min(self, other: Self) -> Self {
                let (a, b) = (self.as_floats(), other.as_floats());
                each!($registers, |at| transmute::<$float, $integer>($min(a[at], b[at])))
            }
        }
    };
}

vector!(Avx2: [0, 1, 2, 3] of __m256, __m256i, __m128i, tile 2; _mm256_cvtepu16_epi32, _mm256_set1_epi32,
    _mm256_sllv_epi32, _mm256_srlv_epi32, _mm256_and_si256, _mm256_or_si256, _mm256_add_epi32, _mm256_min_ps,
    _mm256_fmadd_ps);
vector!(Avx512: [0, 1] of __m512, __m512i, __m256i, tile 12; _mm512_cvtepu16_epi32, _mm512_set1_epi32,
    _mm512_sllv_epi32, _mm512_srlv_epi32, _mm512_and_si512, _mm512_or_si512, _mm512_add_epi32, _mm512_min_ps,
    _mm512_fmadd_ps);
