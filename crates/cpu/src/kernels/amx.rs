//! A bf16 panel's GEMM on Intel's AMX. A panel's lines are already in AMX's layout: pairs of columns, by row.
//!
//! Tiles 0 to 3 hold sums, two for each 16 inputs; 4 and 5 hold those inputs, and 6 and 7 the panel's two halves. The
//! compiler never uses a tile, so they last from one `asm!` to the next.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use super::panel::{Line, Panel, add_scaled};
use super::vector::Vector;
use super::x86::Avx512;
use super::{LANES, Lanes, PREFETCH_LINES};

/// A tile has up to this many rows, each of as many words.
const SIDE: usize = 16;

/// Linux lends the tiles only to a process that has asked for them.
pub(super) static IS_USABLE: LazyLock<bool> = LazyLock::new(|| {
    const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
    const REQUEST_PERMISSION: usize = 0x1023;
    const TILE_DATA: usize = 18;
    // SAFETY: the call takes only numbers.
    __cpuid_count(7, 0).edx & BF16_AND_TILES == BF16_AND_TILES
        && unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) } == 0
});

/// # Safety
/// [`IS_USABLE`] must hold.
#[target_feature(enable = "avx512f,avx512bw")]
pub(super) unsafe fn multiply(panel: Panel<'_>, inputs: &[&[u32]], outputs: &mut [&mut Lanes]) {
    let (blocks, rest) = panel.lines.as_chunks::<SIDE>();
    let padded = (!rest.is_empty()).then(|| std::array::from_fn(|at| rest.get(at).copied().unwrap_or_default()));
    for (inputs, outputs) in inputs.chunks(2 * SIDE).zip(outputs.chunks_mut(2 * SIDE)) {
        let start = inputs[0].as_ptr();
        let words = inputs[0].len();
        let is_in_place = |(row, input): (usize, &&[u32])| {
            std::ptr::eq(*input, std::ptr::slice_from_raw_parts(start.wrapping_add(row * words), words))
        };
        assert!(words >= panel.lines.len().next_multiple_of(SIDE) && inputs.iter().enumerate().all(is_in_place));
        // SAFETY: the inputs lie end to end, and each has a word for every line of the blocks.
        let sums = unsafe { sum(blocks.iter().chain(&padded), start, words, inputs.len()) };
        for (row, sums) in sums[..inputs.len()].iter().enumerate() {
            add_scaled(&mut outputs[row..], [Avx512::load_floats(sums)], &panel.scales[0]);
        }
    }
}

/// The dot products with `count` inputs, at most 32, which lie `words` apart.
#[inline(always)]
unsafe fn sum<'a>(
    blocks: impl Iterator<Item = &'a [Line; SIDE]>,
    inputs: *const u32,
    words: usize,
    count: usize,
) -> [Lanes; 2 * SIDE] {
    let (first, second) = (count.min(SIDE), count.saturating_sub(SIDE).max(1));
    let shapes = describe([first, first, second, second, first, second, SIDE, SIDE]);
    let mut sums = [[0.0; LANES]; 2 * SIDE];
    let line_bytes = size_of::<Line>();
    let input_bytes = words * size_of::<u32>();
    // SAFETY: a tile is loaded and stored by its own rows alone, which the caller's inputs and `sums` have.
    unsafe {
        // Loading the configuration also clears the tiles.
        asm!("ldtilecfg [{}]", in(reg) &shapes, options(nostack, readonly));
        for (index, block) in blocks.enumerate() {
            (0..SIDE).for_each(|line| Avx512::prefetch(block.as_ptr().wrapping_add(line + PREFETCH_LINES)));
            asm!(
                "tileloadd tmm4, [{inputs} + {input_bytes}]",
                "tileloadd tmm6, [{block} + {line_bytes}]",
                "tdpbf16ps tmm0, tmm4, tmm6",
                "tileloadd tmm7, [{block} + {line_bytes} + 64]",
                "tdpbf16ps tmm1, tmm4, tmm7",
                inputs = in(reg) inputs.wrapping_add(index * SIDE),
                input_bytes = in(reg) input_bytes,
                block = in(reg) block,
                line_bytes = in(reg) line_bytes,
                options(nostack, readonly),
            );
            if count > SIDE {
                asm!(
                    "tileloadd tmm5, [{inputs} + {input_bytes}]",
                    "tdpbf16ps tmm2, tmm5, tmm6",
                    "tdpbf16ps tmm3, tmm5, tmm7",
                    inputs = in(reg) inputs.wrapping_add((words + index) * SIDE),
                    input_bytes = in(reg) input_bytes,
                    options(nostack, readonly),
                );
            }
        }
        asm!(
            "tilestored [{sums} + {row_bytes}], tmm0",
            "tilestored [{sums} + {row_bytes} + 64], tmm1",
            "tilestored [{sums} + {row_bytes} + {half}], tmm2",
            "tilestored [{sums} + {row_bytes} + {half} + 64], tmm3",
            "tilerelease",
            sums = in(reg) &mut sums,
            row_bytes = in(reg) size_of::<Lanes>(),
            half = const SIDE * size_of::<Lanes>(),
            options(nostack),
        );
    }
    sums
}

/// What `ldtilecfg` reads: the first palette, and each tile's bytes a row and its rows.
fn describe(rows: [usize; 8]) -> [u8; 64] {
    let mut shapes = [0; 64];
    shapes[0] = 1;
    for (tile, rows) in rows.into_iter().enumerate() {
        (shapes[16 + 2 * tile], shapes[48 + tile]) = ((SIDE * size_of::<u32>()) as u8, rows as u8);
    }
    shapes
}
