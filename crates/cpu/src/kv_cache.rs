//! One layer's paged KV cache, and the attention over it.
//!
//! Under context parallelism the scheduler's page is as many times longer as there are ranks, and each keeps one part.

use std::sync::{Arc, PoisonError, RwLock};

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::{Device, Result, Tensor};
use half::bf16;
use octavo_ops::{KvCacheId, KvSpec, Op, Program, Rank};
use rayon::prelude::*;

use crate::gemm::Arithmetic;
use crate::kernels::LANES;
use crate::kernels::attention::{HeadShape, PAGE_TOKENS, Query, attend};
use crate::kernels::packed::Cached;
use crate::memory::Mapped;
use crate::rows::RowSlices;

/// A multiple of every kernel's tile.
const QUERIES_PER_TASK: usize = 24;

/// Consecutive tokens of one sequence. A batch's rows are its segments' tokens, end to end.
#[derive(Clone, Copy)]
pub(crate) struct Segment<'a> {
    pub(crate) start: usize,
    pub(crate) length: usize,
    pub(crate) block_table: &'a [u32],
}

impl Segment<'_> {
    pub(crate) fn positions(&self) -> std::ops::Range<usize> {
        self.start..self.start + self.length
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheShape {
    kv_heads: usize,
    head: HeadShape,
    window: Option<usize>,
}

impl CacheShape {
    /// The cache that an operation uses. A latent is both key and value, so it is kept in both of their layouts.
    pub(crate) fn of(op: &Op) -> Option<(KvCacheId, Self)> {
        let (id, kv_heads, key_dim, v_head_dim, window) = match op {
            Op::Gqa(op) => (op.cache, op.kv_heads, op.head_dim, op.head_dim, op.window),
            Op::Mla(op) => (op.cache, 1, op.kv_lora_rank + op.qk_rope_head_dim, op.kv_lora_rank, None),
            _ => return None,
        };
        Some((id, Self { kv_heads, head: HeadShape { key_dim, v_head_dim }, window }))
    }

    fn page_bytes(self, float32: bool) -> usize {
        self.kv_heads * self.head.lines() * LANES * if float32 { size_of::<f32>() } else { size_of::<bf16>() }
    }

    fn lines(self, page: u32, kv_head: usize) -> std::ops::Range<usize> {
        let first = (page as usize * self.kv_heads + kv_head) * self.head.lines();
        first..first + self.head.lines()
    }
}

/// The bytes of one page, in all of a rank's layers together.
pub(crate) fn page_bytes(program: &Program, float32: bool) -> usize {
    let spec = KvSpec::of(program);
    let owners = program.all_ops().filter_map(CacheShape::of).filter(|&(id, _)| !spec.borrows(id));
    owners.map(|(_, shape)| shape.page_bytes(float32)).sum()
}

/// Queries, keys and values after RoPE, with a row for each token and its heads side by side.
pub(crate) struct Qkv<'a> {
    pub(crate) queries: &'a Tensor,
    pub(crate) keys: &'a Tensor,
    pub(crate) values: &'a Tensor,
}

/// Attention over the tokens that this rank keeps.
pub(crate) struct Attended {
    pub(crate) values: Tensor,
    /// For each token and head. It is minus infinity where there was nothing to attend to.
    pub(crate) lse: Tensor,
}

impl Attended {
    /// The values, had each head's softmax held one more logit, with a value of zero.
    pub(crate) fn with_sinks(self, sinks: &[f32]) -> Result<Tensor> {
        let kept = (Tensor::new(sinks, &Device::Cpu)?.broadcast_sub(&self.lse)?.exp()? + 1.0)?.recip()?;
        let by_head = self.values.reshape((self.values.dim(0)?, sinks.len(), ()))?;
        by_head.broadcast_mul(&kept.unsqueeze(2)?)?.flatten_from(1)
    }
}

pub(crate) struct PagedKvCache {
    shape: CacheShape,
    dcp_rank: Rank,
    arithmetic: Arithmetic,
    pages: LayerPages,
}

/// One layer's pages. Copies to and from the host run beside the steps, and lock them for one page at a time.
#[derive(Clone)]
pub(crate) struct LayerPages {
    pub(crate) page_bytes: usize,
    pub(crate) bytes: Arc<RwLock<Mapped<u8>>>,
}

impl PagedKvCache {
    pub(crate) fn new(shape: CacheShape, dcp_rank: Rank, arithmetic: Arithmetic, pages: usize) -> Result<Self> {
        let page_bytes = shape.page_bytes(arithmetic.float32);
        let bytes = Arc::new(RwLock::new(Mapped::zeroed(pages * page_bytes)?));
        Ok(Self { shape, dcp_rank, arithmetic, pages: LayerPages { page_bytes, bytes } })
    }

    /// The cache of another layer, in the same memory.
    pub(crate) fn lend(&self, shape: CacheShape) -> Self {
        Self { shape, pages: self.pages(), ..*self }
    }

    pub(crate) fn pages(&self) -> LayerPages {
        self.pages.clone()
    }

    /// Stores the keys and values, then attends.
    pub(crate) fn attend(&mut self, segments: &[Segment<'_>], heads: Qkv<'_>, scale: f32) -> Result<Attended> {
        let queries = RowSlices::of(heads.queries)?;
        let keys = RowSlices::of(heads.keys)?;
        let values = RowSlices::of(heads.values)?;
        if self.arithmetic.float32 {
            self.store::<f32>(segments, &keys, &values);
            self.read::<f32>(segments, &queries, scale)
        } else {
            self.store::<bf16>(segments, &keys, &values);
            self.read::<bf16>(segments, &queries, scale)
        }
    }

    fn store<C: Cached>(&mut self, segments: &[Segment<'_>], keys: &RowSlices<'_>, values: &RowSlices<'_>) {
        let Self { shape, dcp_rank, .. } = *self;
        let mut bytes = self.pages.bytes.write().unwrap_or_else(PoisonError::into_inner);
        let lines = cast_slice_mut::<u8, [C; LANES]>(&mut bytes);
        let tokens =
            segments.iter().flat_map(|segment| segment.positions().map(|position| (segment.block_table, position)));
        for (row, (block_table, position)) in tokens.enumerate() {
            let place = kept_before(dcp_rank, position);
            if kept_before(dcp_rank, position + 1) == place {
                continue;
            }
            let heads = keys.row(row).chunks(shape.head.key_dim).zip(values.row(row).chunks(shape.head.v_head_dim));
            for (kv_head, (key, value)) in heads.enumerate() {
                let page = &mut lines[shape.lines(block_table[place / PAGE_TOKENS], kv_head)];
                shape.head.store(page, place % PAGE_TOKENS, key, value);
            }
        }
    }

    fn read<C: Cached>(&self, segments: &[Segment<'_>], queries: &RowSlices<'_>, scale: f32) -> Result<Attended> {
        let CacheShape { kv_heads, head, window } = self.shape;
        let bytes = self.pages.bytes.read().unwrap_or_else(PoisonError::into_inner);
        let lines = cast_slice::<u8, [C; LANES]>(&bytes);
        let heads = queries.width / head.key_dim;
        let mut output = vec![0.0; queries.count * heads * head.v_head_dim];
        let mut lse = vec![f32::NEG_INFINITY; queries.count * heads];

        // The queries that read the same keys go together: those of one segment and one KV head.
        let mut readers: Vec<Vec<Query<'_>>> = (0..segments.len() * kv_heads).map(|_| Vec::new()).collect();
        let tokens =
            segments.iter().enumerate().flat_map(|(index, segment)| segment.positions().map(move |at| (index, at)));
        let mut results = output.chunks_mut(head.v_head_dim).zip(&mut lse);
        for (row, (segment, position)) in tokens.enumerate() {
            let end = kept_before(self.dcp_rank, position + 1);
            let start = window.map_or(0, |window| end.saturating_sub(window));
            for (index, (vector, (output, lse))) in queries.row(row).chunks(head.key_dim).zip(&mut results).enumerate()
            {
                let kv_head = index / (heads / kv_heads);
                readers[segment * kv_heads + kv_head].extend((end > 0).then_some(Query {
                    vector,
                    visible: start..end,
                    output,
                    lse,
                }));
            }
        }
        readers.into_par_iter().enumerate().for_each(|(index, mut queries)| {
            let segment = &segments[index / kv_heads];
            let kv_head = index % kv_heads;
            let pages: Vec<_> =
                segment.block_table.iter().map(|&page| &lines[self.shape.lines(page, kv_head)]).collect();
            let tasks = queries.par_chunks_mut(QUERIES_PER_TASK);
            tasks.for_each(|queries| attend(self.arithmetic.isa, &pages, queries, scale));
        });
        Ok(Attended {
            values: Tensor::from_vec(output, (queries.count, heads * head.v_head_dim), &Device::Cpu)?,
            lse: Tensor::from_vec(lse, (queries.count, heads), &Device::Cpu)?,
        })
    }
}

/// How many of a sequence's positions below `end` a rank keeps.
fn kept_before(Rank { index, count }: Rank, end: usize) -> usize {
    let whole_page = count * PAGE_TOKENS;
    end / whole_page * PAGE_TOKENS + (end % whole_page).saturating_sub(index * PAGE_TOKENS).min(PAGE_TOKENS)
}
