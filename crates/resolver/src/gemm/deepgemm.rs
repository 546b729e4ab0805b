//! Tiles for `kernels/gemm/deepgemm`, ranked by a rough count of clocks that was fitted on an H100.

use octavo_ops::{Format, Matrix};

use super::tiled::{self, BLOCK_K_BYTES, Workload};
use crate::{Backend, Card, GemmConfig, GemmProblem, Tile};

const TILE_ROWS: [usize; 4] = [64, 128, 192, 256];
/// A tile's `split_k` and `cluster`.
const CLUSTERS: [(usize, usize); 5] = [(1, 1), (1, 2), (2, 1), (4, 1), (8, 1)];
const MAX_STAGES: usize = 16;
const OUT_BUFFER_BYTES: usize = 16 * 128;
/// What the sm_100 family needs for the barriers of the partial sums and the address of tensor memory.
const PARTIALS_BYTES: usize = 80;
/// A block takes all of an SM's tensor memory, so it must take more shared memory than lets two fit.
const HALF_AN_SM_BYTES: usize = 113 << 10;
/// Bytes a clock: from L2 into one SM, and from memory into all of them.
const SM_RATE: f64 = 64.0;
const MEMORY_RATE: f64 = 1750.0;
const LOAD_LATENCY: f64 = 2400.0;

impl Tile {
    /// Warpgroups share out the tokens or, in four bits, the weight rows.
    pub fn deepgemm_math_warpgroups(&self, format: Format) -> usize {
        if format.is_four_bit() { 2 } else { self.tokens.div_ceil(64) }
    }

    /// What a stage holds of each weight row.
    pub fn deepgemm_weight_bytes(format: Format) -> usize {
        if format.is_four_bit() { BLOCK_K_BYTES / 4 } else { BLOCK_K_BYTES }
    }

    /// The shared memory of a `deepgemm` block, as `kernels/gemm/deepgemm/block.cuh` lays it out.
    pub fn deepgemm_shared_bytes(&self, card: &Card, format: Format, out_buffers: usize) -> usize {
        let math_warps = self.deepgemm_math_warpgroups(format) * 4;
        let scales_and_barriers = (16 * math_warps + 4) * size_of::<f32>() + 16;
        let stage = self.tokens * BLOCK_K_BYTES + self.rows * Self::deepgemm_weight_bytes(format) + scales_and_barriers;
        let partials = if card.has_tensor_memory() { PARTIALS_BYTES } else { 0 };
        self.stages * stage + self.tokens / 16 * out_buffers * OUT_BUFFER_BYTES + 8 * math_warps + partials
    }

    /// A `deepgemm` warp has a buffer for each 64 columns of its output, or as many as fit beside the ring.
    pub fn deepgemm_out_buffers(&self, card: &Card, format: Format) -> usize {
        (2..=self.rows / 64)
            .rfind(|&buffers| self.deepgemm_shared_bytes(card, format, buffers) <= card.shared_bytes)
            .unwrap_or(1)
    }
}

pub(crate) fn refusal(card: &Card, problem: &GemmProblem) -> Option<String> {
    if card.capability != 90 && !card.has_tensor_memory() {
        return Some("it needs a GPU with WGMMA (sm_90) or tcgen05 (sm_100 and sm_103)".into());
    }
    match problem.matrices().map(|matrix| matrix.format.is_four_bit()) {
        [true, true] if card.has_tensor_memory() => Some("it takes four-bit weights only on sm_90".into()),
        [first, last] if first != last => {
            Some("it needs the gate, up and down weights all in four bits, or none".into())
        }
        _ => tiled::refusal(problem),
    }
}

pub(crate) fn accepts(card: &Card, problem: &GemmProblem, choice: GemmConfig) -> bool {
    tiled::accepts(problem, choice, |matrix, gated, tile| runs(card, matrix, gated, tile))
}

pub(crate) fn candidates(card: &Card, problem: &GemmProblem, tokens: usize) -> Vec<GemmConfig> {
    tiled::best(Backend::DeepGemm, problem, tokens, |workload, tokens| {
        let shapes =
            TILE_ROWS.map(|rows| CLUSTERS.map(|(split_k, cluster)| Tile { tokens, rows, split_k, cluster, stages: 0 }));
        let shapes = shapes.into_iter().flatten().filter(|&tile| is_sensible(card, workload, tile));
        let tiles = shapes.filter_map(|tile| deepest(card, workload.matrix.format, tile));
        let tiles = tiles.filter(|&tile| runs(card, workload.matrix, workload.gated, tile));
        tiles.map(|tile| (tile, clocks(card, workload, tile))).collect()
    })
}

fn runs(card: &Card, matrix: Matrix, gated: bool, tile: Tile) -> bool {
    let shaped = if matrix.format.is_four_bit() {
        (tile.rows, tile.split_k, tile.cluster) == (256, 1, 1)
    } else {
        TILE_ROWS.contains(&tile.rows)
            && CLUSTERS.contains(&(tile.split_k, tile.cluster))
            && (!gated || tiled::can_gate(matrix, tile, matrix.format.is_fp8()))
    };
    // The parts of a split sum meet where the ring was.
    let parts_fit = || {
        let parts_bytes = tile.tokens.next_multiple_of(16 * tile.split_k) * tile.rows * size_of::<f32>();
        tile.split_k == 1 || parts_bytes <= tile.stages * (tile.tokens + tile.rows) * BLOCK_K_BYTES
    };
    shaped
        && (2..=MAX_STAGES).contains(&tile.stages)
        && tile.deepgemm_shared_bytes(card, matrix.format, 1) <= card.shared_bytes
        && (!card.has_tensor_memory() || tile.deepgemm_shared_bytes(card, matrix.format, 1) > HALF_AN_SM_BYTES)
        && parts_fit()
}

fn is_sensible(card: &Card, workload: Workload, tile: Tile) -> bool {
    let blocks = workload.tiles(tile) * tile.split_k as f64;
    let mostly_padding = tile.tokens > 16 && workload.tokens + 3.0 * workload.spread() <= tile.tokens as f64 / 2.0;
    let splits_well = tile.split_k == 1 || (blocks <= card.sms as f64 && workload.k_blocks() >= 2 * tile.split_k);
    let shares_well = tile.cluster == 1 || (tile.tokens == 128 && workload.tokens > 128.0);
    let spills = card.has_tensor_memory() && tile.split_k > 1 && (tile.tokens, tile.rows) == (128, 256);
    // Narrow experts' down GEMM is bound by its stores, which leave narrow tiles faster.
    let waits_on_stores = workload.active_experts > 1.0
        && !workload.gated
        && !workload.matrix.format.is_four_bit()
        && workload.k_blocks() <= 2
        && workload.tokens > 128.0
        && tile.rows > 128;
    !mostly_padding && splits_well && shares_well && !spills && !waits_on_stores
}

/// The tile with as many stages as fit. Short GEMMs wait on memory, and gain more from a deep ring than from leaving
/// room for the next kernel.
fn deepest(card: &Card, format: Format, tile: Tile) -> Option<Tile> {
    let fits = |tile: &Tile| tile.deepgemm_shared_bytes(card, format, (tile.rows / 64).min(2)) <= card.shared_bytes;
    (2..=MAX_STAGES).map(|stages| Tile { stages, ..tile }).rfind(fits)
}

fn clocks(card: &Card, workload: Workload, tile: Tile) -> f64 {
    let (rows, tokens) = (tile.rows as f64, workload.tokens.min(tile.tokens as f64));
    // By NVIDIA's figures, tcgen05 takes 128 tokens in the time that WGMMA takes 64, and memory is over twice as fast.
    let (tokens_at_once, memory_rate) =
        if card.has_tensor_memory() { (128.0, 2.3 * MEMORY_RATE) } else { (64.0, MEMORY_RATE) };
    let tensor_cores = 2.0 * rows * (tokens / tokens_at_once).ceil();
    let one_warpgroup = 2.5 * rows + 100.0 * tile.rows.div_ceil(192) as f64;
    let loads = (tokens + rows / tile.cluster as f64) * BLOCK_K_BYTES as f64 / SM_RATE;
    let k_block_clocks =
        tensor_cores.max(one_warpgroup).max(loads).max(LOAD_LATENCY / tile.stages as f64) + 0.2 * loads;
    let job = k_block_clocks * workload.k_blocks().div_ceil(tile.split_k) as f64 + 200.0 + 4.0 * rows;

    // A cluster stays within one group of SMs, so large ones leave some idle.
    let sms = card.sms as f64 * if tile.split_k > 2 { 0.85 } else { 1.0 };
    let working = job * (workload.tiles(tile) * tile.split_k as f64 / sms).ceil();
    let reading = workload.active_experts * (workload.matrix.rows * workload.matrix.row_bytes()) as f64 / memory_rate;
    let adding_parts = if tile.split_k > 1 { 1000.0 + 0.35 * rows * tokens.max(32.0) } else { 0.0 };
    working.max(reading) + 0.3 * working.min(reading) + adding_parts
}
