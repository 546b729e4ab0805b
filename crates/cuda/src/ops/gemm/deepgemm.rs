//! Launches the persistent TMA kernels of `kernels/gemm/deepgemm`.

use octavo_ops::Matrix;
use octavo_resolver::{Backend, Card, Constant, Constants, GemmConfig, Tile};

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
    let format = weight.matrix.format;
    let out_buffers = tile.deepgemm_out_buffers(card, format);
    let shared_bytes = tile.deepgemm_shared_bytes(card, format, out_buffers);
    let kernel = gemm
        .kernel("gemm/deepgemm/dense.cu", "gemm/deepgemm/grouped.cu")
        .flag("GATHERS", gemm.gathers)
        .with("CLUSTER", tile.cluster)
        .with("OUT_BUFFERS", out_buffers)
        .with("SHARED_BYTES", shared_bytes);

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
    let row_bytes = weight.matrix.row_bytes();
    let rows = weight.matrix.experts * weight.matrix.rows;
    kernel
        .launch([clusters * cluster, 1, 1], threads(card, gemm))
        .cluster(cluster)
        .shared(shared_bytes)
        .tensor_map(rows_map(input, tile.tokens))
        .tensor_map(byte_map(
            weight.values,
            [row_bytes, rows],
            row_bytes,
            [Tile::deepgemm_weight_bytes(format), tile.rows / 2],
        ))
        .tensor_map(rows_map(output, WARP_TOKENS))
}

/// A block's threads, as `block.cuh` assigns warps to roles. Roles that trade registers take whole warpgroups.
fn threads(card: &Card, TiledGemm { tile, gathers, weight, .. }: &TiledGemm) -> usize {
    let math = tile.deepgemm_math_warpgroups(weight.matrix.format) * WARPGROUP;
    let trades_registers = (card.has_tensor_memory() || math > WARPGROUP) && tile.rows > 128;
    let loading = if *gathers || trades_registers { WARPGROUP } else { 64 };
    let issuing = if trades_registers { WARPGROUP } else { 32 };
    math + loading + if card.has_tensor_memory() { issuing } else { 0 }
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
