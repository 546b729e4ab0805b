//! 32 lanes, with the few operations that the GEMMs need.

use super::{LANES, Lanes};

/// 32 words, which each operation takes as integers or as floats.
pub(crate) trait Vector: Copy {
    /// How many sums fit in the registers beside the weights.
    const TILE: usize;

    fn load(words: &[u32; LANES]) -> Self;
    /// Loads each 16-bit value into the low half of a word.
    fn load_halves(halves: &[u16; LANES]) -> Self;
    fn splat(word: u32) -> Self;
    fn floats(self) -> Lanes;

    fn shift_left(self, bits: u32) -> Self;
    fn shift_right(self, bits: u32) -> Self;
    fn and(self, other: Self) -> Self;
    /// `self * factor + term`.
    fn multiply_add(self, factor: Self, term: Self) -> Self;
    /// The finite number in the top of each word. No step meets a subnormal f32, which some CPUs handle very slowly.
    fn widen_top<const EXPONENT: u32, const MANTISSA: u32>(self) -> Self;

    /// Asks for memory that will be read soon. The address need not be valid.
    fn prefetch<T>(_: *const T) {}

    #[inline(always)]
    fn load_floats(floats: &Lanes) -> Self {
        Self::load(bytemuck::cast_ref(floats))
    }
}

/// What [`Vector::widen_top`] takes where no instruction does the widening.
pub(super) trait Fields: Vector {
    fn or(self, other: Self) -> Self;
    fn add_integers(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;

    #[inline(always)]
    fn widen_by_fields<const EXPONENT: u32, const MANTISSA: u32>(self) -> Self {
        let rebias = const { (128 - (1 << (EXPONENT - 1))) << 23 };
        let fields = const { ((1 << (EXPONENT + MANTISSA)) - 1) << (23 - MANTISSA) };
        let as_normal = self.shift_right(8 - EXPONENT).and(Self::splat(fields)).add_integers(Self::splat(rebias));
        // A subnormal has no leading one. Taking it away gives the smaller result for subnormals alone.
        let smallest_normal = f32::from_bits(rebias + (1 << 23));
        let as_subnormal =
            as_normal.multiply_add(Self::splat(2f32.to_bits()), Self::splat((-smallest_normal).to_bits()));
        as_subnormal.min(as_normal).or(self.and(Self::splat(1 << 31)))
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
    const TILE: usize = 1;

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
    fn multiply_add(self, factor: Self, term: Self) -> Self {
        // Where the build's target has no fused instruction, `mul_add` is a slow library call.
        self.each(|lane, _| (self.float(lane) * factor.float(lane) + term.float(lane)).to_bits())
    }

    #[inline(always)]
    fn widen_top<const EXPONENT: u32, const MANTISSA: u32>(self) -> Self {
        self.widen_by_fields::<EXPONENT, MANTISSA>()
    }
}

impl Fields for Portable {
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
}
