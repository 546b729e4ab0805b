//! 32 lanes, with the few operations that the products need.

use super::{LANES, Lanes};

/// 32 words, which each operation takes as integers or as floats.
pub(crate) trait Vector: Copy {
    /// How many sums fit in the registers beside the weights.
    const TILE: usize;

    fn load(words: &[u32; LANES]) -> Self;
    /// Each into the low half of a word.
    fn load_halves(halves: &[u16; LANES]) -> Self;
    fn splat(word: u32) -> Self;
    fn floats(self) -> Lanes;

    fn shift_left(self, bits: u32) -> Self;
    fn shift_right(self, bits: u32) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn add_integers(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    /// `self * factor + term`.
    fn multiply_add(self, factor: Self, term: Self) -> Self;

    /// Asks for memory that will be read soon. The address need not be valid.
    fn prefetch<T>(_: *const T) {}

    #[inline(always)]
    fn load_floats(floats: &Lanes) -> Self {
        Self::load(bytemuck::cast_ref(floats))
    }
}

/// Plain arrays, for the compiler to vectorise.
#[derive(Clone, Copy)]
pub(super) struct Portable([u32; LANES]);

impl Portable {
    #[inline(always)]
    fn each(mut self, word: impl Fn(usize, u32) -> u32) -> Self {
        for lane in 0..LANES {
            self.0[lane] = word(lane, self.0[lane]);
        }
        self
    }

    #[inline(always)]
    fn float(&self, lane: usize) -> f32 {
        f32::from_bits(self.0[lane])
    }
}

impl Vector for Portable {
    const TILE: usize = if cfg!(target_arch = "aarch64") { 2 } else { 1 };

    #[inline(always)]
    fn load(words: &[u32; LANES]) -> Self {
        Self(*words)
    }

    #[inline(always)]
    fn load_halves(halves: &[u16; LANES]) -> Self {
        Self::splat(0).each(|lane, _| halves[lane].into())
    }

    #[inline(always)]
    fn splat(word: u32) -> Self {
        Self([word; LANES])
    }

    #[inline(always)]
    fn floats(self) -> Lanes {
        bytemuck::cast(self.0)
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        self.each(|_, word| word << bits)
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        self.each(|_, word| word >> bits)
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        self.each(|lane, word| word & other.0[lane])
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        self.each(|lane, word| word | other.0[lane])
    }

    #[inline(always)]
    fn add_integers(self, other: Self) -> Self {
        self.each(|lane, word| word.wrapping_add(other.0[lane]))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.each(|lane, word| if self.float(lane) < other.float(lane) { word } else { other.0[lane] })
    }

    #[inline(always)]
    fn multiply_add(self, factor: Self, term: Self) -> Self {
        self.each(|lane, _| {
            let (a, b, c) = (self.float(lane), factor.float(lane), term.float(lane));
            // Where the build's target has no fused instruction, `mul_add` is a slow library call.
            if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { a * b + c }.to_bits()
        })
    }
}
