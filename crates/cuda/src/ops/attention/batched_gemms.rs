//! Absorbed MLA's two GEMMs with `kv_b_proj`, for many rows on Hopper. A block keeps a head's weights and streams rows
//! past them; `decode` has the kernels for few rows, which start sooner.

use octavo_ops::Mla;
use octavo_resolver::AttentionShape;

use super::decode::SplitSchedule;
use super::params::{BatchParams, MlaAppendParams, SplitKvParams};
use super::{AttentionConfig, KV_LORA_RANK, MlaOperands, QK_ROPE_HEAD_DIM, plane_bytes, with_head_dims};
use crate::driver::{Kernel, Ptr, TensorMap};
use crate::ops::batch::Batch;
use crate::ops::queue::Queue;
use crate::ops::tensor::Rows;

/// These kernels take a step of more rows than this, if it also has more queries than the next.
const FEW_ROWS: usize = 16;
const FEW_QUERIES: usize = 2048;
/// The outputs of a warpgroup that absorbs, and of a block that merges.
const COLUMNS: usize = 128;

/// The choice is the same throughout each range of a plan, whose ends are powers of two.
pub(super) fn suit(shape: AttentionShape, decode_rows: usize) -> bool {
    let (AttentionShape::Mla { heads } | AttentionShape::SparseMla { heads }) = shape else { return false };
    decode_rows > FEW_ROWS && decode_rows.next_power_of_two() * heads > FEW_QUERIES
}

/// Moves `box_rows` rows of 64 values at a time.
fn tensor_map(values: Rows, rows: usize, box_rows: usize) -> TensorMap {
    TensorMap {
        start: values.start,
        value_bytes: size_of::<u16>(),
        shape: vec![values.width, rows],
        strides: vec![plane_bytes(values.stride, 1)],
        tile: vec![64, box_rows],
        swizzle_bytes: 128,
        l2_promotion: true,
    }
}

/// Into how many ranges the rows go so that `blocks` blocks for each fill the card, but none is less than a tile.
fn row_ranges(queue: &Queue, batch: &Batch, blocks: usize, tile_rows: usize) -> usize {
    (queue.card.sms / blocks).clamp(1, batch.decodes.div_ceil(tile_rows))
}

pub(super) fn absorb(
    queue: &mut Queue,
    config: AttentionConfig,
    batch: &Batch,
    (op, operands): (&Mla, MlaOperands),
    absorbed: Ptr,
) {
    const ROWS: usize = 64;
    const STAGES: usize = 2;
    // Shared memory holds all of a head of DeepSeek's, and half of one of GLM-5's.
    let warpgroups = if op.qk_nope_head_dim <= 128 { 4 } else { 2 };
    let outputs = warpgroups * COLUMNS;
    let shared_bytes = plane_bytes(op.qk_nope_head_dim, outputs + STAGES * ROWS) + plane_bytes(outputs, ROWS) + 64;
    let slices = KV_LORA_RANK / outputs;
    let grid = [slices, op.heads, row_ranges(queue, batch, slices * op.heads, ROWS)];
    let kernel = config.on_kv_cache(Kernel::new("attention/mla_absorb_wgmma.cu")).with("HEADS", op.heads);
    let launch = with_head_dims(kernel, op).with("WARPGROUPS", warpgroups).launch(grid, 128 * warpgroups);
    let w_uk_t = Rows::packed(operands.up_projection.w_uk_t, op.qk_nope_head_dim);
    let results = Rows::packed(absorbed, op.heads * (KV_LORA_RANK + QK_ROPE_HEAD_DIM));
    let launch = launch
        .shared(shared_bytes)
        .tensor_map(tensor_map(operands.queries, batch.decodes, ROWS))
        .tensor_map(tensor_map(w_uk_t, op.heads * KV_LORA_RANK, COLUMNS))
        .tensor_map(tensor_map(results, batch.decodes, 16));
    let launch = launch.value(BatchParams::of(batch)).value(MlaAppendParams::new(op, operands));
    queue.push(launch.ptr(operands.cache.start).value(operands.queries.strided()).ptr(absorbed));
}

/// Merges the partial results of an even schedule.
pub(super) fn merge(
    queue: &mut Queue,
    config: AttentionConfig,
    batch: &Batch,
    (op, operands): (&Mla, MlaOperands),
    split_kv: SplitKvParams,
) {
    const SLOTS: usize = 32;
    const STAGES: usize = 5;
    const MOST_ROWS: usize = 1024;
    // Two tiles of products, two numbers for each row, and the LSEs.
    let besides_stages = (2 * SLOTS * (COLUMNS + 4) + 2 * MOST_ROWS) * size_of::<f32>() + 1024;
    let slices = op.v_head_dim / COLUMNS;
    let ranges = row_ranges(queue, batch, slices * op.heads, SLOTS).max(batch.decodes.div_ceil(MOST_ROWS));
    let kernel = with_head_dims(SplitSchedule::Even.mla_kernel("attention/mla_merge_wgmma.cu", config, op), op);
    let kernel = kernel.with("HEADS", op.heads).with("STAGES", STAGES).with("MOST_ROWS", MOST_ROWS);
    let launch = kernel.launch([slices, op.heads, ranges], 256);
    let launch = launch.shared(STAGES * plane_bytes(KV_LORA_RANK, SLOTS) + besides_stages);
    let launch = launch.value(BatchParams::folded(batch, config.fold_rows)).value(split_kv);
    queue.push(launch.ptr(operands.up_projection.kv_b_proj).value(operands.output.strided()));
}
