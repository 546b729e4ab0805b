//! Tiles for `kernels/gemm/deepgemm`, ranked by a rough count of clocks that was fitted on an H100.

use octavo_ops::{Format, Matrix, SCALE_BLOCK};

use super::tiled::{self, BLOCK_K_BYTES, Workload};
use crate::{Backend, Card, DeepGemmLayout, GemmConfig, GemmProblem, InputFormat, Tile};

const TILE_ROWS: [usize; 4] = [64, 128, 192, 256];
/// A tile's `split_k` and `cluster`.
const CLUSTERS: [(usize, usize); 5] = [(1, 1), (1, 2), (2, 1), (4, 1), (8, 1)];
const MAX_STAGES: usize = 16;
const TENSOR_MEMORY_COLUMNS: usize = 512;
/// A block takes all of an SM's tensor memory, so it must take more shared memory than lets two fit.
const HALF_AN_SM_BYTES: usize = 113 << 10;
/// Bytes a clock: from L2 into one SM, and from memory into all of them.
const SM_RATE: f64 = 64.0;
const MEMORY_RATE: f64 = 1750.0;
const LOAD_LATENCY: f64 = 2400.0;

pub(crate) fn refusal(card: &Card, problem: &GemmProblem) -> Option<String> {
    if card.capability != 90 && !card.has_tensor_memory() {
        return Some("it needs a GPU with WGMMA (sm_90) or tcgen05 (sm_100 and sm_103)".into());
    }
    match problem.matrices().map(|matrix| matrix.format.is_four_bit()) {
        [true, true] if card.has_tensor_memory() => four_bit_refusal(card, problem).or_else(|| tiled::refusal(problem)),
        [first, last] if first != last => {
            Some("it needs the gate, up and down weights all in four bits, or none".into())
        }
        _ => tiled::refusal(problem),
    }
}

/// On tcgen05, only the block-scaled MMAs take four bits.
fn four_bit_refusal(card: &Card, problem: &GemmProblem) -> Option<String> {
    let matrices = problem.matrices();
    if matrices[0].format == Format::Int4 || matrices[0].format != matrices[1].format {
        return Some("tcgen05 takes four-bit weights only if they are all MXFP4 or all NVFP4".into());
    }
    if !Backend::DeepGemm.input_format(card, matrices).is_block_scaled() {
        return Some("tcgen05 would round activations that the checkpoint keeps in 16 bits".into());
    }
    let ragged = matrices.into_iter().find(|matrix| !matrix.cols.is_multiple_of(SCALE_BLOCK))?;
    Some(format!("it needs a multiple of {SCALE_BLOCK} columns, not {}", ragged.cols))
}

/// Who applies the scales on tcgen05, and why.
pub(crate) fn scaling(card: &Card, problem: &GemmProblem) -> Option<&'static str> {
    match Backend::DeepGemm.input_format(card, problem.matrices()) {
        InputFormat::Fp8Ue8m0 => Some("block-scaled MMAs, since the checkpoint's scales are ue8m0"),
        InputFormat::Fp4Pairs => Some("block-scaled MMAs, with each activation as two NVFP4 terms"),
        InputFormat::Fp8 if card.has_tensor_memory() => Some("f32 scales, since the checkpoint's are not all ue8m0"),
        InputFormat::Fp8 | InputFormat::Bf16 => None,
    }
}

pub(crate) fn accepts(card: &Card, problem: &GemmProblem, choice: GemmConfig) -> bool {
    let input = Backend::DeepGemm.input_format(card, problem.matrices());
    tiled::accepts(problem, choice, |matrix, gated, tile| {
        runs(card, matrix, gated, DeepGemmLayout { tile, input, weight: matrix.format })
    })
}

pub(crate) fn candidates(card: &Card, problem: &GemmProblem, tokens: usize) -> Vec<GemmConfig> {
    let input = Backend::DeepGemm.input_format(card, problem.matrices());
    tiled::best(Backend::DeepGemm, problem, tokens, |workload, tokens| {
        let shapes =
            TILE_ROWS.map(|rows| CLUSTERS.map(|(split_k, cluster)| Tile { tokens, rows, split_k, cluster, stages: 0 }));
        let shapes =
            shapes.into_iter().flatten().map(|tile| DeepGemmLayout { tile, input, weight: workload.matrix.format });
        let layouts =
            shapes.filter(|&shape| is_sensible(card, workload, shape)).filter_map(|shape| deepest(card, shape));
        let layouts = layouts.filter(|&layout| runs(card, workload.matrix, workload.gated, layout));
        layouts.map(|layout| (layout.tile, clocks(card, workload, layout))).collect()
    })
}

fn runs(card: &Card, matrix: Matrix, gated: bool, layout: DeepGemmLayout) -> bool {
    let DeepGemmLayout { tile, input, .. } = layout;
    let shaped = if layout.widens() {
        (tile.rows, tile.split_k, tile.cluster) == (256, 1, 1)
    } else {
        TILE_ROWS.contains(&tile.rows)
            && CLUSTERS.contains(&(tile.split_k, tile.cluster))
            && (!gated || tiled::can_gate(matrix, tile, input.is_fp8()))
    };
    // Factors come for 128 rows at a time, and a block-scaled MMA reads 128 tokens, which must lie within its stage.
    let takes_factors = || tile.rows.is_multiple_of(128) && layout.stage_bytes() >= 128 * BLOCK_K_BYTES;
    // The parts of a split sum meet where the ring was.
    let parts_fit = || {
        let parts_bytes = tile.tokens.next_multiple_of(16 * tile.split_k) * tile.rows * size_of::<f32>();
        tile.split_k == 1 || parts_bytes <= tile.stages * layout.stage_bytes()
    };
    shaped
        && (2..=MAX_STAGES).contains(&tile.stages)
        && fits(card, layout, 1)
        && (!card.has_tensor_memory() || layout.shared_bytes(card, 1) > HALF_AN_SM_BYTES)
        && (!input.is_block_scaled() || takes_factors())
        && parts_fit()
}

fn fits(card: &Card, layout: DeepGemmLayout, out_buffers: usize) -> bool {
    layout.shared_bytes(card, out_buffers) <= card.shared_bytes
        && layout.tensor_memory_columns() <= TENSOR_MEMORY_COLUMNS
}

fn k_blocks(workload: Workload, input: InputFormat) -> usize {
    if input.is_block_scaled() { workload.matrix.cols / SCALE_BLOCK } else { workload.k_blocks() }
}

fn is_sensible(card: &Card, workload: Workload, layout: DeepGemmLayout) -> bool {
    let (tile, k_blocks) = (layout.tile, k_blocks(workload, layout.input));
    let blocks = workload.tiles(tile) * tile.split_k as f64;
    let mostly_padding = tile.tokens > 16 && workload.tokens + 3.0 * workload.spread() <= tile.tokens as f64 / 2.0;
    let splits_well = tile.split_k == 1 || (blocks <= card.sms as f64 && k_blocks >= 2 * tile.split_k);
    let shares_well = tile.cluster == 1 || (tile.tokens == 128 && workload.tokens > 128.0);
    let spills = card.has_tensor_memory() && tile.split_k > 1 && (layout.math_warpgroups(), tile.rows) == (2, 256);
    // Narrow experts' down GEMM is bound by its stores, which leave narrow tiles faster.
    let waits_on_stores = workload.active_experts > 1.0
        && !workload.gated
        && !layout.widens()
        && k_blocks <= 2
        && workload.tokens > 128.0
        && tile.rows > 128;
    !mostly_padding && splits_well && shares_well && !spills && !waits_on_stores
}

/// The tile with as many stages as fit. Short GEMMs wait on memory, and gain more from a deep ring than from leaving
/// room for the next kernel.
fn deepest(card: &Card, layout @ DeepGemmLayout { tile, input, .. }: DeepGemmLayout) -> Option<DeepGemmLayout> {
    // No block-scaled MMA waits for the epilogue, which can do with one buffer.
    let out_buffers = if input.is_block_scaled() { 1 } else { (tile.rows / 64).min(2) };
    let with_stages = |stages| DeepGemmLayout { tile: Tile { stages, ..tile }, ..layout };
    (2..=MAX_STAGES).map(with_stages).rfind(|&layout| fits(card, layout, out_buffers))
}

/// The time of a dense problem's launches, each of which costs `launch_clocks` besides.
pub(super) fn dense_clocks(
    card: &Card,
    problem: &GemmProblem,
    tokens: usize,
    choice: GemmConfig,
    launch_clocks: f64,
) -> f64 {
    let input = Backend::DeepGemm.input_format(card, problem.matrices());
    let gemms = if matches!(problem, GemmProblem::Mlp { .. }) { 2 } else { 1 };
    let of_gemm = |(matrix, tile): (Matrix, Tile)| {
        // A block whose partner has no tokens takes as long.
        let tokens = if tile.cluster > 1 { tokens.next_multiple_of(tile.cluster * tile.tokens) } else { tokens };
        let workload = Workload { matrix, gated: false, active_experts: 1.0, tokens: tokens as f64 };
        launch_clocks + clocks(card, workload, DeepGemmLayout { tile, input, weight: matrix.format })
    };
    problem.matrices().into_iter().zip([choice.tile, choice.down_tile]).take(gemms).map(of_gemm).sum()
}

fn clocks(card: &Card, workload: Workload, DeepGemmLayout { tile, input, .. }: DeepGemmLayout) -> f64 {
    let (rows, tokens) = (tile.rows as f64, workload.tokens.min(tile.tokens as f64));
    // By NVIDIA's figures, tcgen05 takes 128 tokens in the time that WGMMA takes 64, and memory is over twice as fast.
    let (tokens_at_once, memory_rate) =
        if card.has_tensor_memory() { (128.0, 2.3 * MEMORY_RATE) } else { (64.0, MEMORY_RATE) };
    let tensor_cores = 2.0 * rows * (tokens / tokens_at_once).ceil();
    let one_warpgroup = if input.is_block_scaled() { 0.0 } else { 2.5 * rows + 100.0 * tile.rows.div_ceil(192) as f64 };
    let loads = (tokens + rows / tile.cluster as f64) * BLOCK_K_BYTES as f64 / SM_RATE;
    let k_block_clocks =
        tensor_cores.max(one_warpgroup).max(loads).max(LOAD_LATENCY / tile.stages as f64) + 0.2 * loads;
    let job = k_block_clocks * k_blocks(workload, input).div_ceil(tile.split_k) as f64 + 200.0 + 4.0 * rows;

    // A cluster stays within one group of SMs, so large ones leave some idle.
    let sms = card.sms as f64 * if tile.split_k > 2 { 0.85 } else { 1.0 };
    let working = job * (workload.tiles(tile) * tile.split_k as f64 / sms).ceil();
    let reading = workload.active_experts * (workload.matrix.rows * workload.matrix.row_bytes()) as f64 / memory_rate;
    let adding_parts = if tile.split_k > 1 { 1000.0 + 0.35 * rows * tokens.max(32.0) } else { 0.0 };
    working.max(reading) + 0.3 * working.min(reading) + adding_parts
}
