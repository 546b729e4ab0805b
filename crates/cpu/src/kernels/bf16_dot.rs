//! A panel's product on AVX-512's bf16 dot instruction, which multiplies two columns at once and sums in f32.

use std::arch::x86_64::*;
use std::sync::LazyLock;

use half::bf16;
use octavo_ops::reference::decode_e4m3;

use super::panel::{Line, Panel, add_scaled};
use super::{Lanes, for_each_tile};

/// Twelve inputs hold 24 of the 32 registers.
const WIDEST_TILE: usize = 12;
/// Far enough ahead to cover memory's latency, and across pages, where the CPU's own prefetcher stops.
const PREFETCH_LINES: usize = 32;

static FP8_TO_BF16: LazyLock<Fp8Tables> = LazyLock::new(Fp8Tables::new);

#[target_feature(enable = "avx512f,avx512bw,avx512vbmi,avx512bf16")]
pub(super) fn multiply(panel: Panel<'_>, inputs: &[&[u32]], outputs: &mut [Lanes]) {
    if panel.format.is_fp8() {
        let tables = *FP8_TO_BF16;
        // The tables take registers too.
        for_each_tile!(inputs.len(), WIDEST_TILE, [8, 4, 2, 1], |first, N| {
            tile::<N, 2>(panel, &inputs[first..], &mut outputs[first..], |words| tables.pairs(words))
        })
    } else {
        for_each_tile!(inputs.len(), WIDEST_TILE, [12, 8, 4, 2, 1], |first, N| {
            tile::<N, 1>(panel, &inputs[first..], &mut outputs[first..], |words| [words])
        })
    }
}

/// `pairs` turns a word of each of 16 rows into its `PAIRS` pairs of bf16 columns.
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi,avx512bf16")]
fn tile<const N: usize, const PAIRS: usize>(
    panel: Panel<'_>,
    inputs: &[&[u32]],
    outputs: &mut [Lanes],
    pairs: impl Fn(__m512i) -> [__m512i; PAIRS],
) {
    for (start, lines, scales) in panel.spans() {
        let inputs: [&[[u32; PAIRS]]; N] = std::array::from_fn(|n| &inputs[n].as_chunks().0[start..][..lines.len()]);
        let mut sums = [[_mm512_setzero_ps(); 2]; N];
        for (at, line) in lines.iter().enumerate() {
            prefetch(lines.as_ptr().wrapping_add(at + PREFETCH_LINES));
            let [upper, lower] = vectors(*line);
            let halves = [pairs(upper), pairs(lower)];
            for pair in 0..PAIRS {
                for n in 0..N {
                    let input = as_bf16(_mm512_set1_epi32(inputs[n][at][pair].cast_signed()));
                    for half in 0..2 {
                        sums[n][half] = _mm512_dpbf16_ps(sums[n][half], as_bf16(halves[half][pair]), input);
                    }
                }
            }
        }
        add_scaled(outputs, &sums.map(lanes), scales);
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn prefetch(line: *const Line) {
    _mm_prefetch::<_MM_HINT_T0>(line.cast());
    _mm_prefetch::<_MM_HINT_T0>(line.wrapping_byte_add(size_of::<__m512i>()).cast());
}

#[inline(always)]
fn vectors(line: Line) -> [__m512i; 2] {
    // SAFETY: both are 128 bytes, and any bits are valid in either.
    unsafe { std::mem::transmute(line) }
}

#[inline(always)]
fn lanes(sums: [__m512; 2]) -> Lanes {
    // SAFETY: as above.
    unsafe { std::mem::transmute(sums) }
}

#[inline(always)]
fn as_bf16(words: __m512i) -> __m512bh {
    // SAFETY: both are 64 bytes, and any bits are valid in either.
    unsafe { std::mem::transmute(words) }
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
            vectors(bytemuck::cast::<[u8; 128], _>(std::array::from_fn(|index| entry(index as u8))))
        };
        let bytes = |fp8| bf16::from_f32(decode_e4m3(fp8)).to_le_bytes();
        let source = |index: u8| {
            let (pair, word, byte) = (index / 64, index % 64 / 4, index % 4);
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
