//! Launches the persistent TMA kernels of `kernels/gemm/deepgemm`.

use octavo_resolver::{Backend, Card, Choice};

use super::tiled::{Operand, Product, STEP_BYTES};
use crate::launch::{Launch, TensorMap};
use crate::tensor::{Ptr, Weight};

const WARPGROUP: usize = 128;
/// The tokens that a warp stores.
const WARP_TOKENS: usize = 16;

/// Gathering in its loads slows a product that is bound by arithmetic by about a tenth. A sorted copy costs less once
/// the experts are wide enough.
pub(super) fn wants_sorted_input(choice: Choice, gate_up: Weight) -> bool {
    choice.backend == Backend::DeepGemm && choice.tile.tokens == 128 && gate_up.matrix.rows > 3072
}

pub(super) fn launch(card: &Card, product: &Product) -> Launch {
    let Product { tile, input, weight, output, .. } = *product;
    let out_buffers = tile.deepgemm_out_buffers(card);
    let shared_bytes = tile.deepgemm_shared_bytes(card, out_buffers);
    let kernel = product
        .kernel("gemm/deepgemm/dense.cu", "moe/deepgemm/grouped.cu")
        .flag("GATHERS", product.gathers)
        .with("CLUSTER", tile.cluster)
        .with("OUT_BUFFERS", out_buffers)
        .with("SHARED_BYTES", shared_bytes);

    let (token_tiles, column_tiles) = product.tiles();
    let jobs = token_tiles.div_ceil(tile.cluster) * column_tiles;
    let clusters = if tile.split > 1 { jobs } else { jobs.min((card.sms / tile.cluster).max(1)) };
    let cluster = tile.cluster * tile.split;

    let rows_map = |operand: Operand, tile_rows| {
        byte_map(operand.start, [operand.row_bytes, product.tokens.rows()], operand.stride_bytes, tile_rows)
    };
    let (row_bytes, rows) = (weight.matrix.row_bytes(), weight.matrix.groups * weight.matrix.rows);
    kernel
        .launch([clusters * cluster, 1, 1], threads(card, product))
        .cluster(cluster)
        .shared(shared_bytes)
        .tensor_map(rows_map(input, tile.tokens))
        .tensor_map(byte_map(weight.values, [row_bytes, rows], row_bytes, tile.rows / 2))
        .tensor_map(rows_map(output, WARP_TOKENS))
}

/// As `block.cuh` deals out its roles. Roles that trade registers take whole warpgroups.
fn threads(card: &Card, Product { tile, gathers, .. }: &Product) -> usize {
    let math = tile.tokens.div_ceil(64) * WARPGROUP;
    let trades_registers = (card.has_tensor_memory() || math > WARPGROUP) && tile.rows > 128;
    let loading = if *gathers || trades_registers { WARPGROUP } else { 64 };
    let issuing = if trades_registers { WARPGROUP } else { 32 };
    math + loading + if card.has_tensor_memory() { issuing } else { 0 }
}

fn byte_map(start: Ptr, shape: [usize; 2], stride: usize, tile_rows: usize) -> TensorMap {
    let (shape, strides, tile) = (shape.to_vec(), vec![stride], vec![STEP_BYTES, tile_rows]);
    TensorMap { start, value_bytes: 1, shape, strides, tile, swizzle_bytes: STEP_BYTES, fetches_ahead: true }
}
