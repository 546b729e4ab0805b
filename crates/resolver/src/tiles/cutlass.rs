//! Tiles for `kernels/gemm/cutlass`, ranked by a rough count of an A100's clocks.

use octavo_ops::Format;

use super::tiled::{self, Load, STEP_BYTES};
use crate::{Backend, Card, Choice, Layer, Tile};

const MAX_STAGES: usize = 8;
/// Bytes a clock from L2 into one SM.
const SM_RATE: f64 = 24.0;

impl Tile {
    /// The shared memory of a `cutlass` block. It `widens` when its weights are FP8 and its activations are not.
    pub fn cutlass_shared_bytes(&self, widens: bool) -> usize {
        let token_bytes = if widens { 2 * STEP_BYTES } else { STEP_BYTES } + size_of::<f32>();
        self.stages * (self.rows * STEP_BYTES + self.tokens * token_bytes + 128)
    }
}

/// Whether FP8 weights meet FP8 activations, or are widened to meet 16-bit ones.
pub(crate) fn multiplies_in_fp8(card: &Card) -> bool {
    card.capability >= 89 && std::env::var("WIDEN").is_err()
}

pub(crate) fn refusal(_card: &Card, layer: &Layer) -> Option<String> {
    tiled::refusal(layer)
}

pub(crate) fn candidates(card: &Card, layer: &Layer, tokens: usize) -> Vec<Choice> {
    tiled::best(Backend::Cutlass, layer, tokens, |load, tokens| {
        let format = load.matrix.format;
        let fp8_input = format.is_fp8() && multiplies_in_fp8(card);
        // Partial sums double the registers that a tile takes.
        let largest = if fp8_input || format == Format::Fp8Block { 128 * 128 } else { 128 * 256 };
        [32, 64, 128, 256]
            .into_iter()
            .filter(|&rows| load.allows(rows, fp8_input) && rows * tokens <= largest)
            .map(|rows| Tile { tokens, rows, split: 1, cluster: 1, stages: 0 })
            .filter_map(|tile| with_stages(card, tile, format.is_fp8() && !fp8_input))
            .map(|tile| (tile, clocks(card, load, tile)))
            .collect()
    })
}

/// Two blocks on an SM cover each other's waits, so small tiles take only half of it.
fn with_stages(card: &Card, tile: Tile, widens: bool) -> Option<Tile> {
    let deepest = |stages: std::ops::RangeInclusive<usize>, room| {
        stages.map(|stages| Tile { stages, ..tile }).rfind(|tile| tile.cutlass_shared_bytes(widens) <= room)
    };
    deepest(3..=MAX_STAGES, card.shared_bytes / 2 - 1024).or_else(|| deepest(2..=4, card.shared_bytes))
}

fn clocks(card: &Card, load: Load, tile: Tile) -> f64 {
    let (rows, tokens) = (tile.rows as f64, tile.tokens as f64);
    let loads = (rows + load.tokens.min(tokens)) * STEP_BYTES as f64 / SM_RATE;
    let step = rows * tokens / 16.0 + 0.5 * loads + 100.0;
    (step * load.steps() as f64 + 1000.0) * (load.tiles(tile) / card.sms as f64).ceil()
}
