//! A panel's GEMM on AVX-512's bf16 dot instruction, which multiplies two columns at once and sums in f32.

use std::arch::x86_64::*;
use std::sync::LazyLock;

use half::bf16;
use octavo_ops::reference::decode_e4m3;

use super::panel::{Panel, add_scaled};
use super::vector::Vector;
use super::x86::Avx512;
use super::{Lanes, PREFETCH_LINES, for_each_tile};

/// Twelve inputs hold 24 of the 32 registers.
const WIDEST_TILE: usize = 12;

static FP8_TO_BF16: LazyLock<Fp8Tables> = LazyLock::new(Fp8Tables::new);

#[target_feature(enable = "avx512f,avx512bw,avx512vbmi,avx512bf16")]
pub(super) fn multiply(panel: Panel<'_>, inputs: &[&[u32]], outputs: &mut [&mut Lanes]) {
    if panel.format.is_fp8() {
        let tables = *FP8_TO_BF16;
        // The tables take registers too.
        for_each_tile!(inputs.len(), WIDEST_TILE, [8, 4, 2, 1], |first, N| {
            tile::<N, 2>(panel, &inputs[first..], &mut outputs[first..], |words| tables.pairs(words))
        })
    } else {
        for_each_tile!(inputs.len(), WIDEST_TILE, [12, 8, 6, 4, 3, 2, 1], |first, N| {
            tile::<N, 1>(panel, &inputs[first..], &mut outputs[first..], |words| [words])
        })
    }
}

/// `pairs` turns a word of each of 16 rows into its `PAIRS` pairs of bf16 columns.
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi,avx512bf16")]
fn tile<const N: usize, const PAIRS: usize>(
    panel: Panel<'_>,
    inputs: &[&[u32]],
    outputs: &mut [&mut Lanes],
    pairs: impl Fn(__m512i) -> [__m512i; PAIRS],
) {
    for (start, lines, scales) in panel.spans() {
        let inputs: [&[[u32; PAIRS]]; N] = std::array::from_fn(|n| &inputs[n].as_chunks().0[start..][..lines.len()]);
        let mut sums = [Avx512::splat(0); N];
        for (at, line) in lines.iter().enumerate() {
            Avx512::prefetch(lines.as_ptr().wrapping_add(at + PREFETCH_LINES));
            let [upper, lower] = Avx512::load(line).0;
            let (upper, lower) = (pairs(upper), pairs(lower));
            for pair in 0..PAIRS {
                for n in 0..N {
                    // SAFETY: each input was sliced to the length of `lines`.
                    let input = _mm512_set1_epi32(unsafe { inputs[n].get_unchecked(at) }[pair].cast_signed());
                    let [upper_sum, lower_sum] = sums[n].as_floats();
                    sums[n] = Avx512([dot(upper_sum, upper[pair], input), dot(lower_sum, lower[pair], input)]);
                }
            }
        }
        add_scaled(outputs, sums, scales);
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn dot(sum: __m512, left: __m512i, right: __m512i) -> __m512i {
    // SAFETY: any bits are valid in any register.
    let [left, right] = unsafe { std::mem::transmute::<[__m512i; 2], [__m512bh; 2]>([left, right]) };
    _mm512_castps_si512(_mm512_dpbf16_ps(sum, left, right))
}

/// Every E4M3 value is a bf16 too, whose two bytes are looked up from its low seven bits.
#[derive(Clone, Copy)]
struct Fp8Tables {
    low_bytes: [__m512i; 2],
    high_bytes: [__m512i; 2],
    /// Joins the low and high bytes of each word's first two values, or of its last two.
    interleave: [__m512i; 2],
}

impl Fp8Tables {
    fn new() -> Self {
        let table = |entry: &dyn Fn(u8) -> u8| {
            Avx512::load(&bytemuck::cast::<[u8; 128], _>(std::array::from_fn(|index| entry(index as u8)))).0
        };
        let bytes = |fp8| bf16::from_f32(decode_e4m3(fp8)).to_le_bytes();
        let source = |index: u8| {
            let pair = index / 64;
            let word = index % 64 / 4;
            let byte = index % 4;
            byte % 2 * 64 + word * 4 + pair * 2 + byte / 2
        };
        Self {
            low_bytes: table(&|fp8| bytes(fp8)[0]),
            high_bytes: table(&|fp8| bytes(fp8)[1]),
            interleave: table(&source),
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
    fn pairs(&self, words: __m512i) -> [__m512i; 2] {
        let low = _mm512_permutex2var_epi8(self.low_bytes[0], words, self.low_bytes[1]);
        let high = _mm512_permutex2var_epi8(self.high_bytes[0], words, self.high_bytes[1]);
        let high = _mm512_or_si512(high, _mm512_and_si512(words, _mm512_set1_epi8(i8::MIN)));
        [
            _mm512_permutex2var_epi8(low, self.interleave[0], high),
            _mm512_permutex2var_epi8(low, self.interleave[1], high),
        ]
    }
}
