//! Tiles for `kernels/gemm/deepgemm`, ranked by a rough count of an H100's clocks.

use super::tiled::{self, Load, STEP_BYTES};
use crate::{Backend, Card, Choice, Layer, Tile};

const MAX_STAGES: usize = 12;
const OUT_BUFFER_BYTES: usize = 16 * 128;
/// Bytes a clock: from L2 into one SM, and from memory into all of them.
const SM_RATE: f64 = 48.0;
const MEMORY_RATE: f64 = 1750.0;

impl Tile {
    /// The shared memory of a `deepgemm` block, as `kernels/gemm/deepgemm/block.cuh` lays it out.
    pub fn deepgemm_shared_bytes(&self, out_buffers: usize) -> usize {
        let scales_and_barriers = (self.tokens.next_multiple_of(64) + 4) * size_of::<f32>() + 16;
        let stage = (self.tokens + self.rows) * STEP_BYTES + scales_and_barriers;
        self.stages * stage + self.tokens / 16 * out_buffers * OUT_BUFFER_BYTES
    }

    /// A `deepgemm` warp has a buffer for each 64 columns of its output, or as many as fit beside the ring.
    pub fn deepgemm_out_buffers(&self, card: &Card) -> usize {
        (2..=self.rows / 64).rfind(|&buffers| self.deepgemm_shared_bytes(buffers) <= card.shared_bytes).unwrap_or(1)
    }
}

pub(crate) fn refusal(card: &Card, layer: &Layer) -> Option<String> {
    if card.capability != 90 {
        return Some("it needs WGMMA, which only compute capability 9.0 has".into());
    }
    tiled::refusal(layer)
}

pub(crate) fn candidates(card: &Card, layer: &Layer, tokens: usize) -> Vec<Choice> {
    tiled::best(Backend::DeepGemm, layer, tokens, |load, tokens| {
        let widths = [64, 128, 192, 256].into_iter().filter(|&rows| load.allows(rows, load.matrix.format.is_fp8()));
        let clusters = [(1, 1), (1, 2), (2, 1), (4, 1), (8, 1)];
        widths
            .flat_map(|rows| clusters.map(|(split, cluster)| Tile { tokens, rows, split, cluster, stages: 0 }))
            .filter(|&tile| is_sensible(card, load, tile))
            .filter_map(|tile| with_stages(card, tile))
            .map(|tile| (tile, clocks(card, load, tile)))
            .collect()
    })
}

fn is_sensible(card: &Card, load: Load, tile: Tile) -> bool {
    let blocks = load.tiles(tile) * tile.split as f64;
    let mostly_padding = tile.tokens > 16 && 4.0 * load.tokens <= tile.tokens as f64;
    let splits_well = tile.split == 1 || (blocks <= card.sms as f64 && load.steps() >= 2 * tile.split);
    let shares_well = tile.cluster == 1 || (tile.tokens == 128 && load.tokens > 128.0);
    !mostly_padding && splits_well && shares_well
}

/// The narrowest tiles are for short products, and leave half of the SM for the next kernel to start in.
fn with_stages(card: &Card, tile: Tile) -> Option<Tile> {
    let room = if tile.rows == 64 { card.shared_bytes / 2 - 1024 } else { card.shared_bytes };
    let out_buffers = (tile.rows / 64).min(2);
    (3..=MAX_STAGES).map(|stages| Tile { stages, ..tile }).rfind(|tile| tile.deepgemm_shared_bytes(out_buffers) <= room)
}

fn clocks(card: &Card, load: Load, tile: Tile) -> f64 {
    let (rows, tokens) = (tile.rows as f64, load.tokens.min(tile.tokens as f64));
    let tensor_cores = 2.0 * rows * (tokens / 64.0).ceil();
    let one_warpgroup = 2.5 * rows + 150.0 * tile.rows.div_ceil(192) as f64;
    let loads = (tokens + rows / tile.cluster as f64) * STEP_BYTES as f64 / SM_RATE;
    let step = tensor_cores.max(one_warpgroup).max(loads) + 0.1 * loads;
    let parts = if tile.split > 1 { 1000.0 + 2.0 * rows * tile.split as f64 } else { 0.0 };
    let job = step * load.steps().div_ceil(tile.split) as f64 + 200.0 + 4.0 * rows + parts;
    let working = job * (load.tiles(tile) * tile.split as f64 / card.sms as f64).ceil();
    let reading = load.groups * (load.matrix.rows * load.steps() * STEP_BYTES) as f64 / MEMORY_RATE;
    working.max(reading) + 0.2 * working.min(reading)
}
