//! Latent attention in its absorbed form: each head's key rows take its query into the latent's space, all heads
//! attend over the one cached latent, and each head's value rows take the result back out.

use candle_core::{D, Result, Tensor};
use octavo_ops::{Matrix, Mla};

use crate::attention::{Cache, Heads, Segment};
use crate::product::{Arithmetic, Batch, Panels};
use crate::rows::tensor_from_rows;

/// The two halves of `kv_b_proj` in f32, with a group for each head. The keys' half is transposed, which its scales
/// would not survive as stored.
pub(crate) struct Absorbed {
    into_latent: Panels,
    out_of_latent: Panels,
}

impl Absorbed {
    pub(crate) fn new(op: &Mla, expand: &Panels) -> Result<Self> {
        let real = tensor_from_rows(expand.shape.rows, op.kv_lora_rank, |row, values| expand.read_row(row, values))?;
        let by_head = real.reshape((op.heads, op.qk_nope_head_dim + op.v_head_dim, op.kv_lora_rank))?;
        Ok(Self {
            into_latent: Panels::from_tensor(&by_head.narrow(1, 0, op.qk_nope_head_dim)?.t()?)?,
            out_of_latent: Panels::from_tensor(&by_head.narrow(1, op.qk_nope_head_dim, op.v_head_dim)?)?,
        })
    }

    pub(crate) fn bytes(expand: &Matrix) -> usize {
        expand.rows * expand.cols * size_of::<f32>()
    }

    /// `queries` and `keys` are rotated, and the latent that starts each key is normed.
    pub(crate) fn attend(
        &self,
        arithmetic: Arithmetic,
        op: &Mla,
        cache: &mut Cache,
        segments: &[Segment<'_>],
        [queries, keys]: [&Tensor; 2],
    ) -> Result<Tensor> {
        let tokens = queries.dim(0)?;
        let rows = |head| (0..tokens).map(|token| token * op.heads + head).collect();
        let batches: Vec<Batch> = (0..op.heads).map(|head| Batch { group: head, rows: rows(head) }).collect();
        // From a row for each token and head to `[tokens, heads, width]`.
        let each_head = |matrix: &Panels, input: &Tensor| {
            let output = matrix.apply_batches(arithmetic, input, &batches)?;
            output.reshape((op.heads, tokens, matrix.shape.rows))?.transpose(0, 1)?.contiguous()
        };

        let queries = queries.reshape((tokens, op.heads, op.qk_nope_head_dim + op.qk_rope_head_dim))?;
        let plain = each_head(&self.into_latent, &queries.flatten_to(1)?.narrow(1, 0, op.qk_nope_head_dim)?)?;
        let rotary = queries.narrow(D::Minus1, op.qk_nope_head_dim, op.qk_rope_head_dim)?.contiguous()?;
        let queries = &Tensor::cat(&[plain, rotary], D::Minus1)?.flatten_from(1)?;
        let values = &keys.narrow(1, 0, op.kv_lora_rank)?;
        let mixed = cache.attend(segments, Heads { queries, keys, values }, op.softmax_scale)?;
        each_head(&self.out_of_latent, &mixed.reshape((tokens * op.heads, op.kv_lora_rank))?)?.flatten_from(1)
    }
}
