//! Tiles for `kernels/gemm/cutlass`, ranked by a rough count of an A100's clocks.

use std::ops::RangeInclusive;

use octavo_ops::{Format, Matrix};

use super::tiled::{self, BLOCK_K_BYTES, Workload};
use crate::{Backend, Card, GemmConfig, GemmProblem, Tile};

const TILE_ROWS: [usize; 4] = [32, 64, 128, 256];
const MAX_STAGES: usize = 8;
/// Bytes a clock from L2 into one SM.
const SM_RATE: f64 = 24.0;

impl Tile {
    /// The shared memory of a `cutlass` block. It `widens` when its weights are FP8 and its activations are not.
    pub fn cutlass_shared_bytes(&self, widens: bool) -> usize {
        let token_bytes = if widens { 2 * BLOCK_K_BYTES } else { BLOCK_K_BYTES } + size_of::<f32>();
        self.stages * (self.rows * BLOCK_K_BYTES + self.tokens * token_bytes + 128)
    }
}

/// Whether FP8 weights meet FP8 activations, or are widened to meet 16-bit ones.
pub(crate) fn multiplies_in_fp8(card: &Card) -> bool {
    card.converts_fp8()
}

pub(crate) fn refusal(_card: &Card, problem: &GemmProblem) -> Option<String> {
    tiled::refusal(problem)
}

pub(crate) fn accepts(card: &Card, problem: &GemmProblem, choice: GemmConfig) -> bool {
    tiled::accepts(problem, choice, |matrix, gated, tile| runs(card, matrix, gated, tile))
}

pub(crate) fn candidates(card: &Card, problem: &GemmProblem, tokens: usize) -> Vec<GemmConfig> {
    tiled::best(Backend::Cutlass, problem, tokens, |workload, tokens| {
        let deepest = |rows, stages: RangeInclusive<usize>, room| {
            let tiles = stages.map(|stages| Tile { tokens, rows, split_k: 1, cluster: 1, stages });
            let mut tiles = tiles.filter(|&tile| runs(card, workload.matrix, workload.gated, tile));
            tiles.rfind(|tile| tile.cutlass_shared_bytes(widens(card, workload.matrix)) <= room)
        };
        // Two blocks on an SM cover each other's waits, so small tiles take only half of it.
        let tiles = TILE_ROWS.into_iter().filter_map(|rows| {
            deepest(rows, 3..=MAX_STAGES, card.shared_bytes / 2 - 1024).or_else(|| deepest(rows, 2..=4, usize::MAX))
        });
        tiles.map(|tile| (tile, clocks(card, workload, tile))).collect()
    })
}

fn widens(card: &Card, matrix: Matrix) -> bool {
    matrix.format.is_fp8() && !multiplies_in_fp8(card)
}

fn runs(card: &Card, matrix: Matrix, gated: bool, tile: Tile) -> bool {
    let fp8_input = matrix.format.is_fp8() && multiplies_in_fp8(card);
    // Partial sums double the registers that a tile takes, and widened four-bit weights add half.
    let largest = if fp8_input || matrix.format == Format::Fp8Block || matrix.format.is_four_bit() {
        128 * 128
    } else {
        128 * 256
    };
    let shaped =
        TILE_ROWS.contains(&tile.rows) && tile.rows * tile.tokens <= largest && (tile.split_k, tile.cluster) == (1, 1);
    shaped
        && (2..=MAX_STAGES).contains(&tile.stages)
        && (!gated || tiled::can_gate(matrix, tile, fp8_input))
        && tile.cutlass_shared_bytes(widens(card, matrix)) <= card.shared_bytes
}

fn clocks(card: &Card, workload: Workload, tile: Tile) -> f64 {
    let (rows, tokens) = (tile.rows as f64, tile.tokens as f64);
    let loads = (rows + workload.tokens.min(tokens)) * BLOCK_K_BYTES as f64 / SM_RATE;
    let k_block_clocks = rows * tokens / 16.0 + 0.5 * loads + 100.0;
    (k_block_clocks * workload.k_blocks() as f64 + 1000.0) * (workload.tiles(tile) / card.sms as f64).ceil()
}
