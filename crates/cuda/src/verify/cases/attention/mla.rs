//! Sets a step of MLA up and judges it, dense or sparse.

use candle_core::{Device, IndexOp, Tensor};
use octavo_ops::reference::{self, Rotation};
use octavo_ops::{Format, KvCacheId, Matrix, MatrixId, Mla, Rank, Sparse, VectorId};

use super::indexer::{ScoreRounding, SparseVariant, TestIndexer};
use super::judge::{AttentionCase, EPSILON, UNUSED, pairs, round_to_bf16, select_heads};
use super::kv_cache::{Plane, TestKvCache};
use crate::driver::Ptr;
use crate::error::Result;
use crate::ops::attention::context_parallel::{PartialDecode, QUERY_VALUES, RESULT_VALUES, own_part};
use crate::ops::attention::{
    INDEX_HEAD_DIM, INDEX_TOKEN_BYTES, KV_LORA_RANK, MlaOperands, MlaUpProjection, QK_NOPE_HEAD_DIM, QK_ROPE_HEAD_DIM,
    V_HEAD_DIM,
};
use crate::ops::batch::Batch;
use crate::ops::step::gather_rows;
use crate::ops::tensor::Rows;
use crate::verify::{Cost, Expectation, Fixture, row_error, sampled_rows, worst_row_error};

impl AttentionCase {
    pub(super) fn mla(
        &self,
        fixture: &mut Fixture,
        [heads, dcp]: [usize; 2],
        format: Format,
        sparse: Option<SparseVariant>,
    ) -> Result<Expectation> {
        let (qk_nope_head_dim, v_head_dim) =
            sparse.map_or((QK_NOPE_HEAD_DIM, V_HEAD_DIM), |it| (it.qk_nope_head_dim, it.v_head_dim));
        let (qk_head_dim, kv_b_rows) = (qk_nope_head_dim + QK_ROPE_HEAD_DIM, qk_nope_head_dim + v_head_dim);
        let scale = self.kv_scales().key;
        let planes = [
            Plane { width: KV_LORA_RANK, fp8: self.config.fp8_kv_cache, scale },
            Plane { width: QK_ROPE_HEAD_DIM, fp8: false, scale },
        ];
        let (batch, kv) = TestKvCache::new(fixture, self, QK_ROPE_HEAD_DIM, None, planes.to_vec())?;
        let top_k = sparse.map(|variant| variant.top_k);
        let op = Mla {
            queries: UNUSED,
            latent: UNUSED,
            latent_norm: VectorId(0),
            epsilon: EPSILON,
            kv_b_proj: MatrixId(0),
            heads,
            qk_nope_head_dim,
            qk_rope_head_dim: QK_ROPE_HEAD_DIM,
            v_head_dim,
            kv_lora_rank: KV_LORA_RANK,
            softmax_scale: 1.0 / (qk_head_dim as f32).sqrt(),
            sparse: top_k.map(|top_k| Sparse { top_k, indexer: None }),
            dcp,
            cache: KvCacheId(0),
            output: UNUSED,
        };
        let weight = fixture.random_weight(Matrix::new(1, heads * kv_b_rows, KV_LORA_RANK, format))?;
        let indexer = sparse.map(|variant| TestIndexer::new(fixture, variant, batch.tokens, &kv)).transpose()?;
        let operands = MlaOperands {
            queries: fixture.random_rows(batch.tokens, heads * qk_head_dim + 8, 1.0)?.columns(8, heads * qk_head_dim),
            latent: fixture
                .random_rows(batch.tokens, KV_LORA_RANK + QK_ROPE_HEAD_DIM + 8, 1.3)?
                .columns(8, KV_LORA_RANK + QK_ROPE_HEAD_DIM),
            output: fixture.poisoned_rows(batch.tokens, heads * v_head_dim + 8)?.columns(8, heads * v_head_dim),
            latent_norm: fixture.random_norm_weight(KV_LORA_RANK)?,
            up_projection: MlaUpProjection::new(&mut fixture.queue, &mut fixture.memory, &op, weight)?,
            cache: kv.cache,
            indexer: indexer.as_ref().map(|indexer| indexer.operands),
            selected: indexer.as_ref().map_or(Ptr::NULL, |indexer| indexer.selected),
        };
        fixture.end_setup();
        if dcp > 1 && batch.chunks.is_empty() {
            play_each_rank(fixture, PartialDecode::new(self.config, &op, operands), &batch, &op, &kv)?;
        } else {
            self.config.mla(&mut fixture.queue, &batch, &Mla { dcp: 1, ..op.clone() }, operands);
        }

        let context: usize = kv.sequences.iter().map(|sequence| sequence.start + sequence.tokens).sum();
        let bytes = kv.context_bytes(top_k)
            + sparse.map_or(0, |_| context * INDEX_TOKEN_BYTES)
            + 2 * heads * (qk_head_dim + v_head_dim) * batch.tokens
            + weight.matrix.bytes();
        let absorbed = 2 * KV_LORA_RANK + QK_ROPE_HEAD_DIM;
        let gemm = pairs(&self.step.decodes, top_k) * absorbed
            + pairs(&self.step.chunks, top_k) * sparse.map_or(qk_head_dim + v_head_dim, |_| absorbed)
            + batch.tokens * kv_b_rows * KV_LORA_RANK;
        let indexing = sparse.map_or(0, |variant| pairs(&kv.sequences, None) * variant.index_heads * INDEX_HEAD_DIM);
        let work = Cost { bytes, bf16_flops: 2 * (heads * gemm + indexing), fp8_flops: 0 };
        let rounding = ScoreRounding::new(self.config, &batch);
        Ok(Expectation::new(work, move |reader| {
            let sampled = sampled_rows(heads, 4);
            let weight = reader.weight(weight, 0)?;
            let rows_of = |head: &usize| weight.rows(head * kv_b_rows..(head + 1) * kv_b_rows);
            let kv_b_proj = round_to_bf16(&Tensor::cat(&sampled.iter().map(rows_of).collect::<Result<Vec<_>>>()?, 0)?)?;
            let latent_norm = reader.vector(operands.latent_norm, KV_LORA_RANK)?;
            kv.judge(reader, operands.output, |slot, tokens| {
                let sampled_heads = |rows: Rows| {
                    select_heads(&reader.tensor(rows, &tokens.rows)?.reshape((tokens.rows.len(), heads, ()))?, &sampled)
                };
                let rotation = Rotation::new(&kv.rope, &tokens.positions)?;
                let latents = kv.read_plane(reader, slot, 0)?;
                let rope_keys = kv.read_plane(reader, slot, 1)?;

                let new = reader.tensor(operands.latent, &tokens.rows)?;
                let new_latents = reference::rms_norm(&new.i((.., ..KV_LORA_RANK))?, &latent_norm, EPSILON)?;
                let new_rope_keys = rotation.rotate_pairs(&new.i((.., KV_LORA_RANK..))?.unsqueeze(1)?)?.squeeze(1)?;
                let stored_error = |stored: &[f32], exact: &[f32]| planes[0].error(stored, exact);
                let latent_error = worst_row_error(&tokens.select(&latents)?, &new_latents, stored_error)?;
                let key_error = worst_row_error(&tokens.select(&rope_keys)?, &new_rope_keys, row_error)?;

                let queries = sampled_heads(operands.queries)?;
                let q_rope = rotation.rotate_pairs(&queries.i((.., .., qk_nope_head_dim..))?)?;
                let queries = round_to_bf16(&Tensor::cat(&[queries.i((.., .., ..qk_nope_head_dim))?, q_rope], 2)?)?;
                let (index_error, expected) = match &indexer {
                    None => (0.0, reference::mla(&op, &queries, &latents, &rope_keys, &kv_b_proj, &tokens.positions)?),
                    Some(indexer) => {
                        let (error, selection) = indexer.judge(reader, slot, tokens, rounding)?;
                        (error, sparse_mla(&op, &queries, [&latents, &rope_keys], &kv_b_proj, &selection)?)
                    }
                };
                let output_error = worst_row_error(&sampled_heads(operands.output)?, &expected, row_error)?;
                Ok(latent_error.max(key_error).max(index_error).max(output_error))
            })
        }))
    }
}

/// Decodes as the last rank of a context-parallel group, whose others have the same queries. Each rank in turn takes every
/// `dcp`th of the cache's pages as its own, and copies stand in for the exchanges.
fn play_each_rank(fixture: &mut Fixture, step: PartialDecode, batch: &Batch, op: &Mla, kv: &TestKvCache) -> Result<()> {
    let (rows, count) = (batch.decodes, op.dcp);
    let table_stride = batch.table_stride.div_ceil(count);
    let mut parts = Vec::new();
    for index in 0..count {
        let of_table = |table: &Vec<i32>| {
            Vec::from_iter((0..table_stride).map(|page| table.get(page * count + index).copied().unwrap_or(-1)))
        };
        let block_tables = fixture.upload(&Vec::from_iter(kv.tables.iter().flat_map(of_table)))?;
        parts.push(own_part(
            &mut fixture.queue,
            &Batch { block_tables, table_stride, ..batch.clone() },
            Rank { index, count },
        ));
    }
    let queue = &mut fixture.queue;
    let [query_width, result_width] = [QUERY_VALUES, RESULT_VALUES].map(|values| op.heads * values);
    let [queries, results] = [query_width, result_width].map(|width| queue.scratch_rows(rows, count * width));
    for (index, part) in parts.iter().enumerate() {
        let own = Rows::packed(step.absorb(queue, part), query_width);
        gather_rows(queue, own, None, queries.columns(index * query_width, query_width), rows);
    }
    for (index, part) in parts.iter().enumerate() {
        let all_heads = Rows::packed(step.attend(queue, part, queries.start), count * result_width);
        let [from, to] =
            [(all_heads, count - 1), (results, index)].map(|(all, at)| all.columns(at * result_width, result_width));
        gather_rows(queue, from, None, to, rows);
    }
    step.merge(queue, batch, results.start);
    Ok(())
}

/// Each token's MLA over a context of only the positions that it has selected.
fn sparse_mla(
    op: &Mla,
    queries: &Tensor,
    [latents, rope_keys]: [&Tensor; 2],
    kv_b_proj: &Tensor,
    selection: &[Vec<usize>],
) -> Result<Tensor> {
    let of_token = |(token, selected): (usize, &Vec<usize>)| {
        let indices = Tensor::from_iter(selected.iter().map(|&position| position as u32), &Device::Cpu)?;
        let (latents, rope_keys) = (latents.index_select(&indices, 0)?, rope_keys.index_select(&indices, 0)?);
        reference::mla(op, &queries.narrow(0, token, 1)?, &latents, &rope_keys, kv_b_proj, &[selected.len() - 1])
    };
    Ok(Tensor::cat(&selection.iter().enumerate().map(of_token).collect::<Result<Vec<_>, _>>()?, 0)?)
}
