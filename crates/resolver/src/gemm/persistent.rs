//! The tiles that `kernels/gemm/latency/persistent_grouped.cu` runs, and its shared memory.

use octavo_ops::{Format, Matrix};

use super::latency::{MAX_ROWS, MAX_WARP_K_BLOCKS};
use crate::{Card, Tile};

/// The registers that a thread can spare for activations, in a block of `MAX_WARPS`.
const MAX_ACTIVATION_WORDS: usize = 64;
const MAX_WARPS: usize = 16;
const MAX_SLOTS: usize = 8;
/// Longer FP8 and bf16 rows are cut into parts, so that a ring has a few slots.
const MAX_SLOT_BYTES: usize = 64 << 10;

/// A team's ring of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PersistentLayout {
    pub slots: usize,
    /// The slots that a warp's rows fill.
    pub parts: usize,
    pub shared_bytes: usize,
}

impl PersistentLayout {
    /// A `latency` tile of sorted pairs is persistent if its ring is deeper than a warp's share of a row, and so runs
    /// on into later rows.
    pub fn of(card: &Card, matrix: &Matrix, tile: Tile) -> Option<Self> {
        let k_blocks = Tile::latency_k_blocks(matrix);
        let warp_k_blocks = k_blocks.div_ceil(tile.split_k);
        let (row_tiles, teams) = tile.latency_warps();
        let (rows, token_tiles) = (16 * row_tiles, tile.tokens / 8);
        let activation_words = warp_k_blocks * token_tiles * 32 / matrix.format.value_bytes(2);
        let suits = card.has_clusters()
            && tile.cluster == 1
            && row_tiles.max(token_tiles) <= 2
            && tile.stages > warp_k_blocks
            && (1..=MAX_ACTIVATION_WORDS).contains(&activation_words)
            && teams * tile.split_k <= MAX_WARPS
            && matrix.rows.is_multiple_of(rows);
        if !suits {
            return None;
        }
        let can_cut = !matrix.format.is_four_bit() && k_blocks.is_multiple_of(tile.split_k);
        let mut cuts = (1..=warp_k_blocks).filter(|&parts| can_cut && warp_k_blocks.is_multiple_of(parts));
        let parts = cuts.find(|parts| rows * matrix.row_bytes() / parts <= MAX_SLOT_BYTES).unwrap_or(1);
        let slots = tile.stages * parts / warp_k_blocks;

        let weights = rows * (matrix.row_bytes() / parts + if parts > 1 { 16 } else { 0 });
        let sums = tile.split_k * rows * tile.tokens;
        let scales = if matrix.format == Format::Fp8Block { 2 * (k_blocks / parts).next_multiple_of(2) } else { rows };
        let slot_bytes = weights + (sums + scales + rows) * size_of::<f32>() + 2 * size_of::<u64>();
        let shared_bytes = teams * slots * slot_bytes;
        (slots <= MAX_SLOTS && shared_bytes <= card.shared_bytes).then_some(Self { slots, parts, shared_bytes })
    }
}

/// The tiles of `tokens` that fill an SM with warps and slots, the best guess first.
pub(super) fn tiles(card: &Card, matrix: &Matrix, tokens: usize) -> Vec<Tile> {
    let k_blocks = Tile::latency_k_blocks(matrix);
    let splits = (1..=MAX_WARPS).rev().filter(|&split_k| k_blocks.is_multiple_of(split_k));
    let widest = |(split_k, warp_rows): (usize, usize)| {
        let teams = (MAX_WARPS.div_ceil(2 * split_k)..=MAX_WARPS / split_k).rev();
        let shapes = teams.map(|teams| Tile { tokens, rows: teams * warp_rows, split_k, cluster: 1, stages: 0 });
        let mut shapes = shapes.filter(|tile| tile.rows <= MAX_ROWS && 16 * tile.latency_warps().0 == warp_rows);
        shapes.find_map(|shape| deepest(card, matrix, shape))
    };
    splits.flat_map(|split_k| [(split_k, 32), (split_k, 16)]).filter_map(widest).collect()
}

/// The tile with as many slots as fit, if that is more than one.
fn deepest(card: &Card, matrix: &Matrix, shape: Tile) -> Option<Tile> {
    let slots = |tile: &Tile| PersistentLayout::of(card, matrix, *tile).map_or(0, |layout| layout.slots);
    let rings = (1..=MAX_WARP_K_BLOCKS).rev().map(|stages| Tile { stages, ..shape });
    rings.max_by_key(slots).filter(|tile| slots(tile) > 1)
}
