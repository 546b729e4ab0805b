//! Sparse MLA (DeepSeek's DSA): the indexer selects each row's tokens, and the decode kernels gather those.
//!
//! Every row has a selection of its own, so a prompt's rows attend as decode rows do. The first `top_k` tokens of a
//! sequence select their whole context, and take the dense prefill, which has under a third of the arithmetic.

use std::ops::Range;

use octavo_ops::{Indexer, Mla, Sparse};
use octavo_resolver::AttentionShape;

use super::decode::{self, SplitSchedule};
use super::indexer::{ListShape, Selection};
use super::params::{BatchParams, PagedPlane};
use super::{
    AttentionConfig, INDEX_HEAD_DIM, INDEX_TOKEN_BYTES, KV_LORA_RANK, MlaOperands, QK_ROPE_HEAD_DIM, invariant, prefill,
};
use crate::driver::{Kernel, Ptr};
use crate::ops::batch::{Batch, Chunk, PAGE_TOKENS, groups};
use crate::ops::queue::Queue;
use crate::ops::tensor::Rows;

/// Each block of the decode kernels reads every row's position, so more rows than this run in turns.
pub(super) const MOST_ROWS: usize = 1024;
/// See `kernels/attention/batch.cuh`.
const EARLY_GATHER_ROWS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct IndexerOperands {
    pub(crate) queries: Rows,
    pub(crate) key: Rows,
    pub(crate) head_weights: Rows,
    /// `float [INDEX_HEAD_DIM]`, as is the bias.
    pub(crate) key_norm: Ptr,
    pub(crate) key_bias: Ptr,
    pub(crate) interleaved: bool,
    pub(crate) cache: Ptr,
}

impl IndexerOperands {
    pub(super) fn store_keys(self, queue: &mut Queue, batch: &Batch) {
        const THREADS: usize = 128;
        let kernel = Kernel::new("attention/indexer_store.cu").flag("INTERLEAVED", self.interleaved);
        let launch = kernel.launch([(batch.tokens * INDEX_HEAD_DIM / 8).div_ceil(THREADS), 1, 1], THREADS);
        let launch =
            launch.value(BatchParams::of(batch)).value(self.key.strided()).ptr(self.key_norm).ptr(self.key_bias);
        queue.push(launch.float(Indexer::EPSILON).ptr(self.cache).int(batch.tokens));
    }

    fn selection(self, config: AttentionConfig, batch: &Batch, shape: ListShape) -> Selection {
        let Self { queries, head_weights, interleaved, cache, .. } = self;
        let keys = (cache, PagedPlane::whole(batch, (PAGE_TOKENS * INDEX_TOKEN_BYTES) >> 10));
        Selection {
            shape,
            config,
            queries,
            head_weights,
            first_rotary: 0,
            interleaved,
            keys,
            kv: PagedPlane::whole(batch, PAGE_TOKENS),
        }
    }
}

pub(super) fn list_shape(Sparse { top_k, .. }: Sparse) -> ListShape {
    ListShape { recent: 0, ratio: 1, top_k }
}

pub(super) fn mla(
    queue: &mut Queue,
    config: AttentionConfig,
    batch: &Batch,
    (op, sparse): (&Mla, Sparse),
    operands: MlaOperands,
) {
    let (shape, top_k) = (list_shape(sparse), sparse.top_k);
    let dense_end = if AttentionShape::can_expand(op) && !config.batch_invariant { top_k } else { 0 };
    let (dense, sparse): (Vec<_>, Vec<_>) = batch.chunks.iter().map(|chunk| chunk.split_at(dense_end)).unzip();
    let [dense, sparse] = [dense, sparse].map(|parts| Vec::from_iter(parts.into_iter().filter(|part| part.tokens > 0)));

    if let Some(indexer) = operands.indexer {
        indexer.store_keys(queue, batch);
        // Only the device knows the decode rows' positions.
        let decodes = (0..batch.decodes, batch.table_stride * PAGE_TOKENS);
        for (rows, context) in std::iter::once(decodes).chain(neighbours(&sparse)) {
            for rows in groups(rows, config.scratch_limit / Selection::score_bytes(shape, context)) {
                let lists = (operands.selected.add::<i32>(rows.start * top_k), top_k);
                queue
                    .scope(|queue| indexer.selection(config, batch, shape).queue(queue, batch, (rows, context), lists));
            }
        }
    }
    if !dense.is_empty() {
        queue.scope(|queue| prefill::mla(queue, config, &Batch { chunks: dense, ..batch.clone() }, op, operands));
    }

    let turns: Vec<_> = if config.batch_invariant {
        invariant::row_groups(config, batch, op.heads * KV_LORA_RANK).collect()
    } else {
        let row_bytes = op.heads * (2 * KV_LORA_RANK + QK_ROPE_HEAD_DIM) * size_of::<u16>();
        let runs = std::iter::once(0..batch.decodes).chain(neighbours(&sparse).map(|(rows, _)| rows));
        let turns = runs.flat_map(|rows| groups(rows, MOST_ROWS.min(config.scratch_limit / row_bytes)));
        turns.map(|rows| (rows, SplitSchedule::Even)).collect()
    };
    for (rows, schedule) in turns {
        // A few rows gather ahead of their wait, and may select what an earlier launch of this step has stored.
        if rows.start > 0 && rows.len() <= EARLY_GATHER_ROWS {
            queue.keep_next_in_order();
        }
        let block_tables = operands.selected.add::<i32>(rows.start * top_k);
        let operands = operands.skip(rows.start);
        let batch = Batch { block_tables, table_stride: top_k, ..batch.as_decodes(rows) };
        queue.scope(|queue| decode::mla(queue, config, schedule, &batch, op, operands));
    }
}

/// The rows of each run of chunks that adjoin, and its longest context.
pub(super) fn neighbours(chunks: &[Chunk]) -> impl Iterator<Item = (Range<usize>, usize)> {
    chunks.chunk_by(|left, right| left.first_row + left.tokens == right.first_row).map(|run| {
        let tokens: usize = run.iter().map(|chunk| chunk.tokens).sum();
        let context = run.iter().map(|chunk| chunk.start + chunk.tokens).fold(0, usize::max);
        (run[0].first_row..run[0].first_row + tokens, context)
    })
}

#[test]
fn the_kernels_gather_early_for_as_many_rows() {
    let header = include_str!("../../../../../kernels/attention/batch.cuh");
    assert!(header.contains(&format!("EARLY_GATHER_ROWS = {EARLY_GATHER_ROWS};")));
}
