//! The structs that attention's kernels take. The headers of `kernels/attention` describe their fields.

use bytemuck::{Pod, Zeroable};
use octavo_ops::{KvScales, Mla};

use super::MlaOperands;
use crate::driver::Ptr;
use crate::ops::batch::{Batch, KvCache};
use crate::ops::tensor::StridedRows;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct BatchParams {
    positions: Ptr,
    slots: Ptr,
    cache_rows: Ptr,
    rotations: Ptr,
    block_tables: Ptr,
    table_stride: u32,
    decodes: u32,
    fold_rows: u32,
    padding: u32,
}

impl BatchParams {
    pub(super) fn of(batch: &Batch) -> Self {
        let &Batch { positions, slots, cache_rows, rotations, block_tables, table_stride, decodes, .. } = batch;
        Self {
            positions,
            slots,
            cache_rows,
            rotations,
            block_tables,
            table_stride: table_stride as u32,
            decodes: decodes as u32,
            fold_rows: 1,
            padding: 0,
        }
    }

    pub(super) fn folded(batch: &Batch, fold_rows: usize) -> Self {
        Self { fold_rows: fold_rows as u32, ..Self::of(batch) }
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PagedPlane {
    pub(super) tables: Ptr,
    pub(super) table_stride: u32,
    pub(super) parts: u32,
    pub(super) page_size: u32,
    pub(super) first: u32,
}

impl PagedPlane {
    /// Of a cache that has its pages to itself.
    pub(super) fn whole(batch: &Batch, page_size: usize) -> Self {
        let table_stride = batch.table_stride as u32;
        Self { tables: batch.block_tables, table_stride, parts: 1, page_size: page_size as u32, first: 0 }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct MlaAppendParams {
    rows: StridedRows,
    norm_weight: Ptr,
    epsilon: f32,
    kv_scale: f32,
}

impl MlaAppendParams {
    pub(super) fn new(op: &Mla, operands: MlaOperands) -> Self {
        Self {
            rows: operands.latent.strided(),
            norm_weight: operands.latent_norm,
            epsilon: op.epsilon,
            kv_scale: operands.cache.scales.key,
        }
    }
}

/// What the kernels multiply scores by: they take exponentials in base two, of keys that are still divided by their scale.
pub(super) fn score_scale(softmax_scale: f32, cache: KvCache) -> f32 {
    softmax_scale * cache.scales.key * std::f32::consts::LOG2_E
}

/// The kernels' `KvScales`.
pub(super) fn kv_scales(KvScales { key, value }: KvScales) -> [f32; 2] {
    [key, value]
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SplitKvParams {
    pub(super) outputs: Ptr,
    pub(super) lse: Ptr,
    pub(super) splits: u32,
    pub(super) min_tiles: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct QueryTile {
    pub(super) first_row: u32,
    pub(super) tokens: u32,
    pub(super) first_position: i32,
    pub(super) keys: u32,
    pub(super) first_entry: u32,
    pub(super) first_expanded: u32,
    pub(super) resumes_at: i32,
    pub(super) leaves_at: i32,
}

/// In place of a row of `carried`.
pub(super) const NOT_CARRIED: i32 = -1;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SplitTile {
    pub(super) first_row: u32,
    pub(super) tokens: u32,
    pub(super) parts_at: u32,
    pub(super) parts: u32,
    pub(super) leaves_at: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PrefillParams {
    pub(super) query_tiles: Ptr,
    pub(super) first_jobs: Ptr,
    pub(super) next_jobs: Ptr,
    pub(super) cluster: u64,
    pub(super) queries: StridedRows,
    pub(super) output: StridedRows,
    pub(super) cache: Ptr,
    pub(super) expanded: Ptr,
    pub(super) carried: Ptr,
    pub(super) scale: f32,
    pub(super) value_scale: f32,
    pub(super) sinks: Ptr,
}
