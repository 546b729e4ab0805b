//! Multi-head latent attention (MLA) in its absorbed form: `W_UK` takes each head's query into the latent's space, all
//! heads attend over the one cached latent, and `W_UV` takes each head's result back out.

use candle_core::{D, Result, Tensor};
use octavo_ops::{Matrix, Mla};

use crate::gemm::{Arithmetic, ExpertBatch, PackedMatrix};
use crate::group::Group;
use crate::kernels::elementwise::add_weighted;
use crate::kv_cache::{Attended, PagedKvCache, Qkv, Segment};
use crate::rows::{RowSlices, tensor_from_rows};

/// The two halves of `kv_b_proj` in f32, with each head packed as an expert. `W_UK` is transposed, which its scales
/// would not survive as stored.
pub(crate) struct AbsorbedMla {
    w_uk: PackedMatrix,
    w_uv: PackedMatrix,
}

impl AbsorbedMla {
    pub(crate) fn new(op: &Mla, kv_b_proj: &PackedMatrix) -> Result<Self> {
        let real =
            tensor_from_rows(kv_b_proj.shape.rows, op.kv_lora_rank, |row, values| kv_b_proj.read_row(row, values))?;
        let by_head = real.reshape((op.heads, op.qk_nope_head_dim + op.v_head_dim, op.kv_lora_rank))?;
        Ok(Self {
            w_uk: PackedMatrix::from_tensor(&by_head.narrow(1, 0, op.qk_nope_head_dim)?.t()?)?,
            w_uv: PackedMatrix::from_tensor(&by_head.narrow(1, op.qk_nope_head_dim, op.v_head_dim)?)?,
        })
    }

    pub(crate) fn bytes(kv_b_proj: &Matrix) -> usize {
        kv_b_proj.rows * kv_b_proj.cols * size_of::<f32>()
    }

    /// `queries` and `keys` are rotated, and `values` is the normed latent that starts each key.
    pub(crate) fn attend(
        &self,
        arithmetic: Arithmetic,
        group: &Group,
        op: &Mla,
        cache: &mut PagedKvCache,
        segments: &[Segment<'_>],
        Qkv { queries, keys, values, selection }: Qkv<'_>,
    ) -> Result<Tensor> {
        let tokens = queries.dim(0)?;
        let rows = |head| (0..tokens).map(|token| token * op.heads + head).collect();
        let batches: Vec<ExpertBatch> =
            (0..op.heads).map(|head| ExpertBatch { expert: head, rows: rows(head) }).collect();
        // From a row for each token and head to `[tokens, heads, width]`.
        let each_head = |matrix: &PackedMatrix, input: &Tensor| {
            let output = matrix.apply_batches(arithmetic, input, &batches)?;
            output.reshape((op.heads, tokens, matrix.shape.rows))?.transpose(0, 1)?.contiguous()
        };

        let queries = queries.reshape((tokens, op.heads, op.qk_nope_head_dim + op.qk_rope_head_dim))?;
        let plain = each_head(&self.w_uk, &queries.flatten_to(1)?.narrow(1, 0, op.qk_nope_head_dim)?)?;
        let rotary = queries.narrow(D::Minus1, op.qk_nope_head_dim, op.qk_rope_head_dim)?.contiguous()?;
        let queries = &Tensor::cat(&[plain, rotary], D::Minus1)?.flatten_from(1)?;
        let mut attend =
            |queries: &Tensor| cache.attend(segments, Qkv { queries, keys, values, selection }, op.softmax_scale);
        let mixed = match op.dcp {
            1 => attend(queries)?.values,
            _ => merge(group, op, &attend(&Tensor::cat(&group.gather_dcp(queries)?, 1)?.contiguous()?)?)?,
        };
        each_head(&self.w_uv, &mixed.reshape((tokens * op.heads, op.kv_lora_rank))?)?.flatten_from(1)
    }
}

/// Joins what each rank of a context-parallel group has found for this rank's heads, weighing each by its LSE.
fn merge(group: &Group, op: &Mla, own: &Attended) -> Result<Tensor> {
    let (values, lses) = (group.gather_dcp(&own.values)?, group.gather_dcp(&own.lse)?);
    let values: Vec<RowSlices<'_>> = values.iter().map(RowSlices::of).collect::<Result<_>>()?;
    let lses: Vec<RowSlices<'_>> = lses.iter().map(RowSlices::of).collect::<Result<_>>()?;
    let first_head = group.dcp_rank().index * op.heads;
    tensor_from_rows(values[0].count * op.heads, op.kv_lora_rank, |row, sums| {
        let (token, head) = (row / op.heads, first_head + row % op.heads);
        let lses = lses.iter().map(|lse| lse.row(token)[head]);
        let largest = lses.clone().fold(f32::NEG_INFINITY, f32::max);
        let weights = lses.map(|lse| (lse - largest).exp());
        let total: f32 = weights.clone().sum();
        for (weight, values) in weights.zip(&values) {
            add_weighted(sums, weight / total, &values.row(token)[head * op.kv_lora_rank..][..op.kv_lora_rank]);
        }
    })
}
