//! Launches the persistent TMA kernels of `kernels/gemm/deepgemm`.

use octavo_ops::{Format, Matrix};
use octavo_resolver::{Backend, Card, Constant, Constants, DeepGemmLayout, GemmConfig, InputFormat};

use super::tiled::{BLOCK_K_BYTES, TiledGemm, TiledOperand};
use crate::driver::{Launch, Ptr, TensorMap};
use crate::ops::tensor::{PartialSum, Weight};

const WARPGROUP: usize = 128;
/// The tokens that a warp stores.
const WARP_TOKENS: usize = 16;

/// Whether the grouped GEMM reads a copy of its input that is permuted by expert, or gathers the tokens as it loads.
pub(super) fn wants_permuted_input(constants: Constants, choice: GemmConfig, gate_up: Weight) -> bool {
    let is_wide = gate_up.matrix.rows > constants[Constant::PermuteAboveRows];
    choice.backend == Backend::DeepGemm && choice.tile.tokens == 128 && is_wide
}

/// The multiples in which an expert's tiles are filled. Widening four-bit weights costs a nearly empty tile as much as
/// a full one, and only the MMAs of a well-filled one hide it.
pub(super) fn fill_step(card: &Card, GemmConfig { backend, tile, .. }: GemmConfig, matrices: [Matrix; 2]) -> usize {
    const NARROWEST_MMA_TOKENS: usize = 32;
    let layout = DeepGemmLayout { tile, input: backend.input_format(card, matrices), weight: matrices[0].format };
    if backend == Backend::DeepGemm && layout.widens() { NARROWEST_MMA_TOKENS } else { tile.tokens }
}

/// Whether the experts' outputs are stored as INT8. That pays where they are most of the down GEMM's traffic, and its
/// error is small beside that of FP8 activations.
pub(super) fn writes_int8(constants: Constants, choice: GemmConfig, tokens: usize, down: Weight) -> bool {
    const WIDEST_EXPERT: usize = 512;
    let Matrix { rows, cols, format, .. } = down.matrix;
    let has_whole_pieces = [rows, choice.down_tile.rows].iter().all(|it| it.is_multiple_of(PartialSum::INT8_PIECE));
    let pays = tokens > constants[Constant::Int8OutputsAboveTokens] && cols <= WIDEST_EXPERT;
    choice.backend == Backend::DeepGemm && format.is_fp8() && has_whole_pieces && pays
}

pub(super) fn launch(card: &Card, gemm: &TiledGemm) -> Launch {
    let TiledGemm { tile, input, weight, output, .. } = *gemm;
    let layout = DeepGemmLayout { tile, input: input.format, weight: weight.matrix.format };
    let out_buffers = layout.out_buffers(card);
    let shared_bytes = layout.shared_bytes(card, out_buffers);
    let kernel = gemm
        .kernel("gemm/deepgemm/dense.cu", "gemm/deepgemm/grouped.cu")
        .flag("GATHERS", gemm.gathers)
        .with("CLUSTER", tile.cluster)
        .with("OUT_BUFFERS", out_buffers)
        .with("SHARED_BYTES", shared_bytes);
    let kernel =
        if card.has_tensor_memory() { kernel.flag("BLOCK_SCALED", input.format.is_block_scaled()) } else { kernel };

    let (token_tiles, column_tiles) = gemm.tiles();
    let jobs = token_tiles.div_ceil(tile.cluster) * column_tiles;
    let clusters = if tile.split_k > 1 { jobs } else { jobs.min((card.sms / tile.cluster).max(1)) };
    let cluster = tile.cluster * tile.split_k;

    let rows_map = |operand: TiledOperand, tile_rows| {
        byte_map(
            operand.start,
            [operand.row_bytes, gemm.tokens.rows()],
            operand.stride_bytes,
            [BLOCK_K_BYTES, tile_rows],
        )
    };
    kernel
        .launch([clusters * cluster, 1, 1], threads(card, layout, gemm.gathers))
        .cluster(cluster)
        .shared(shared_bytes)
        .tensor_map(rows_map(input, tile.tokens))
        .tensor_map(weight_map(weight, layout))
        .tensor_map(rows_map(output, WARP_TOKENS))
}

/// A block's threads, as `block.cuh` assigns warps to roles. Roles that trade registers take whole warpgroups.
fn threads(card: &Card, layout: DeepGemmLayout, gathers: bool) -> usize {
    let math = layout.math_warpgroups() * WARPGROUP;
    let trades_registers = (card.has_tensor_memory() || math > WARPGROUP) && layout.tile.rows > 128;
    let loading = if gathers || trades_registers { WARPGROUP } else { 64 };
    let issuing = if trades_registers { WARPGROUP } else { 32 };
    math + loading + if card.has_tensor_memory() { issuing } else { 0 }
}

fn weight_map(Weight { matrix, values, .. }: Weight, layout: DeepGemmLayout) -> TensorMap {
    let (row_bytes, rows) = (matrix.row_bytes(), matrix.experts * matrix.rows);
    let map = byte_map(values, [row_bytes, rows], row_bytes, [layout.weight_row_bytes(), layout.tile.rows / 2]);
    match (matrix.format, layout.input) {
        // TMA unpacks no other rows, so the kernel copies those without the map.
        (Format::Mxfp4, InputFormat::Fp8Ue8m0) if row_bytes.is_multiple_of(32) => {
            TensorMap { value_bytes: TensorMap::UNPACKED_FP4, shape: vec![matrix.cols, rows], ..map }
        }
        (_, InputFormat::Fp4Pairs) => TensorMap { swizzle_bytes: layout.weight_row_bytes(), ..map },
        _ => map,
    }
}

fn byte_map(start: Ptr, shape: [usize; 2], stride: usize, tile: [usize; 2]) -> TensorMap {
    TensorMap {
        start,
        value_bytes: 1,
        shape: shape.to_vec(),
        strides: vec![stride],
        tile: tile.into(),
        swizzle_bytes: if tile[0] == BLOCK_K_BYTES { BLOCK_K_BYTES } else { 0 },
        l2_promotion: true,
    }
}
