//! The structs that attention's kernels take. The headers of `kernels/attention` describe their fields.

use bytemuck::{Pod, Zeroable};
use octavo_ops::Mla;

use super::MlaOperands;
use crate::driver::Ptr;
use crate::ops::batch::Batch;
use crate::ops::tensor::Rows;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Step {
    positions: Ptr,
    slots: Ptr,
    cache_rows: Ptr,
    rotations: Ptr,
    block_tables: Ptr,
    table_stride: u32,
    decodes: u32,
}

pub(super) fn step(batch: &Batch) -> Step {
    let &Batch { positions, slots, cache_rows, rotations, block_tables, .. } = batch;
    let (table_stride, decodes) = (batch.table_stride as u32, batch.decodes as u32);
    Step { positions, slots, cache_rows, rotations, block_tables, table_stride, decodes }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Strided {
    start: Ptr,
    stride: u64,
}

pub(super) fn strided(rows: Rows) -> Strided {
    Strided { start: rows.start, stride: rows.stride as u64 }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct NewLatents {
    rows: Strided,
    norm_weight: Ptr,
    epsilon: f32,
    padding: u32,
}

pub(super) fn new_latents(op: &Mla, operands: MlaOperands) -> NewLatents {
    NewLatents { rows: strided(operands.latent), norm_weight: operands.latent_norm, epsilon: op.epsilon, padding: 0 }
}

/// The kernels take their exponentials in base two.
pub(super) fn base_two(softmax_scale: f32) -> f32 {
    softmax_scale * std::f32::consts::LOG2_E
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Parts {
    pub(super) values: Ptr,
    pub(super) log_totals: Ptr,
    pub(super) shares: u32,
    pub(super) least_tiles: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Band {
    pub(super) first_row: u32,
    pub(super) tokens: u32,
    pub(super) first_position: i32,
    pub(super) keys: u32,
    pub(super) first_entry: u32,
    pub(super) first_expanded: u32,
    pub(super) resumes: u32,
    pub(super) finishes: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Prefill {
    pub(super) bands: Ptr,
    pub(super) next_jobs: Ptr,
    pub(super) queries: Strided,
    pub(super) output: Strided,
    pub(super) cache: Ptr,
    pub(super) expanded: Ptr,
    pub(super) carried: Ptr,
    pub(super) scale: f32,
    pub(super) padding: u32,
}
