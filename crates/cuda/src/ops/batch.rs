//! Which tokens a step runs, and where their KV lies.

use std::ops::Range;

use octavo_ops::KvScales;

use crate::driver::Ptr;

pub(crate) const PAGE_TOKENS: usize = 64;

/// A step's attention metadata. The device arrays are complete before the step's first model kernel starts, so kernels
/// may read them, and the KV of earlier steps, ahead of `pdl_wait`.
#[derive(Clone, Debug)]
pub(crate) struct Batch {
    /// Rows of every activation, padding included.
    pub(crate) tokens: usize,
    /// How many rows, at the front, take the decode kernels. Neighbours may be consecutive tokens of one sequence. Only
    /// the device knows their positions, so that one CUDA graph serves every step of this size.
    pub(crate) decodes: usize,
    /// The most decode rows that one sequence has.
    pub(crate) longest_run: usize,
    /// The prefill chunks, whose rows follow the decode rows in order. A CUDA graph has none.
    pub(crate) chunks: Vec<Chunk>,
    /// Under data parallelism, the `tokens` of every rank in this pass.
    pub(crate) dp_tokens: Vec<usize>,
    /// `int [tokens]`.
    pub(crate) token_ids: Ptr,
    /// `int [tokens]`; -1 marks a padding row, which must leave the cache alone and yield finite values.
    pub(crate) positions: Ptr,
    /// `int [tokens]`: the row of `block_tables`.
    pub(crate) slots: Ptr,
    /// `int [tokens]`: vLLM's slot mapping, `page * PAGE_TOKENS + position % PAGE_TOKENS`, or -1.
    pub(crate) cache_rows: Ptr,
    /// `float2 [tokens, rope_pairs]`: each pair's cosine and sine.
    pub(crate) rotations: Ptr,
    /// `float [rope_pairs]`.
    pub(crate) frequencies: Ptr,
    pub(crate) rope_pairs: usize,
    /// `int [slots, table_stride]`.
    pub(crate) block_tables: Ptr,
    pub(crate) table_stride: usize,
    /// Take the places of `cache_rows` and `block_tables` in the layers of a sliding window. Where its pages come in
    /// parts, the tables are as many times longer, and the rows mean nothing.
    pub(crate) window_rows: Ptr,
    pub(crate) window_tables: Ptr,
}

impl Batch {
    pub(crate) fn in_window(&self) -> Self {
        Self { cache_rows: self.window_rows, block_tables: self.window_tables, ..self.clone() }
    }

    pub(crate) fn without_last_chunk(&self) -> Self {
        let (last, others) = self.chunks.split_last().expect("the batch has a chunk");
        Self { tokens: last.first_row, chunks: others.into(), ..self.clone() }
    }

    /// Some of the rows as a batch of decode rows.
    pub(crate) fn as_decodes(&self, rows: Range<usize>) -> Self {
        let [token_ids, positions, slots, cache_rows] =
            [self.token_ids, self.positions, self.slots, self.cache_rows].map(|all| all.add::<i32>(rows.start));
        let tokens = rows.len();
        let rotations = self.rotations.add::<[f32; 2]>(rows.start * self.rope_pairs);
        Self {
            tokens,
            decodes: tokens,
            chunks: Vec::new(),
            token_ids,
            positions,
            slots,
            cache_rows,
            rotations,
            ..self.clone()
        }
    }
}

/// Rows in groups of `size`, or of one if that is none.
pub(crate) fn groups(rows: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let size = size.max(1);
    rows.clone().step_by(size).map(move |first| first..rows.end.min(first + size))
}

/// A chunk of chunked prefill: consecutive prompt tokens of one sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Chunk {
    pub(crate) first_row: usize,
    pub(crate) tokens: usize,
    /// The first token's position; the KV before it is in the cache.
    pub(crate) start: usize,
    pub(crate) slot: usize,
}

impl Chunk {
    /// The tokens before a position, and the others. Either may be none.
    pub(crate) fn split_at(self, position: usize) -> (Self, Self) {
        let before = position.saturating_sub(self.start).min(self.tokens);
        let Self { first_row, tokens, start, slot } = self;
        let rest = Self { first_row: first_row + before, tokens: tokens - before, start: start + before, slot };
        (Self { tokens: before, ..self }, rest)
    }
}

/// One layer's KV: `pages * PAGE_TOKENS` tokens, zeroed at start-up. The layout in a page is attention's own.
/// A page's unused rows may hold anything that an earlier sequence left, NaN included.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KvCache {
    pub(crate) start: Ptr,
    pub(crate) pages: usize,
    /// One, unless the cache is FP8.
    pub(crate) scales: KvScales,
}
