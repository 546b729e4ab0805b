//! The tiles that `kernels/gemm/latency/persistent_grouped.cu` runs, and its shared memory.

use octavo_ops::Matrix;

use super::latency::{MAX_ROWS, MAX_WARP_K_BLOCKS};
use crate::{Card, Tile};

/// A thread of a block of `MAX_WARPS` has registers for this many K blocks of eight tokens' activations.
const MAX_HELD_K_BLOCKS: usize = 2;
const MAX_WARPS: usize = 16;
const MAX_SLOTS: usize = 8;

/// A team's ring of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PersistentLayout {
    pub slots: usize,
    pub shared_bytes: usize,
}

impl PersistentLayout {
    /// A `latency` tile of sorted pairs is persistent if its ring is deeper than a warp's share of a row, and so runs
    /// on into later rows.
    pub fn of(card: &Card, matrix: &Matrix, tile: Tile) -> Option<Self> {
        let warp_k_blocks = Tile::latency_k_blocks(matrix).div_ceil(tile.split_k);
        let (row_tiles, teams) = tile.latency_warps();
        let (rows, token_tiles) = (16 * row_tiles, tile.tokens / 8);
        let suits = card.has_clusters()
            && matrix.format.is_four_bit()
            && tile.cluster == 1
            && row_tiles <= 2
            && tile.stages > warp_k_blocks
            && (1..=MAX_HELD_K_BLOCKS).contains(&(warp_k_blocks * token_tiles))
            && teams * tile.split_k <= MAX_WARPS
            && matrix.rows.is_multiple_of(rows);
        let slots = tile.stages / warp_k_blocks;
        // Each row has a scale, a bias, and every warp's sums.
        let row_floats = 2 + tile.split_k * tile.tokens;
        let slot_bytes = rows * (matrix.row_bytes() + row_floats * size_of::<f32>()) + 2 * size_of::<u64>();
        let shared_bytes = teams * slots * slot_bytes;
        (suits && slots <= MAX_SLOTS && shared_bytes <= card.shared_bytes).then_some(Self { slots, shared_bytes })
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
