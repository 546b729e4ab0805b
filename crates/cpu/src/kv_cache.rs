//! One layer's paged KV cache, and the attention over it.
//!
//! Under context parallelism the scheduler's page is as many times longer as there are ranks, and each keeps one part.

use std::sync::{Arc, PoisonError, RwLock};

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::{Device, Result, Tensor};
use half::bf16;
use octavo_ops::{KvCacheId, KvSpec, Op, PackedPages, Program, Rank, reference};
use octavo_protocol::PageDuplicate;
use rayon::prelude::*;

use crate::compressed::PackedKvCache;
use crate::gemm::Arithmetic;
use crate::kernels::LANES;
use crate::kernels::attention::{HeadShape, PAGE_TOKENS, Query, attend};
use crate::kernels::indexer::index_scores;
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
    pub(crate) fn all(program: &Program) -> impl Iterator<Item = (KvCacheId, Self)> {
        let keys_alone = |key_dim| Self { kv_heads: 1, head: HeadShape { key_dim, v_head_dim: 0 }, window: None };
        let of_indexers = program.indexers().map(move |indexer| (indexer.cache, keys_alone(indexer.key.width)));
        program.all_ops().filter_map(Self::of).chain(of_indexers)
    }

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
    if let Some(layout) = PackedPages::of(program, PAGE_TOKENS) {
        return PackedKvCache::page_bytes(&layout, float32);
    }
    let spec = KvSpec::of(program);
    let owners = CacheShape::all(program).filter(|&(id, _)| !spec.borrows(id));
    owners.map(|(_, shape)| shape.page_bytes(float32)).sum()
}

/// Queries, keys and values after RoPE, with a row for each token and its heads side by side.
pub(crate) struct Qkv<'a> {
    pub(crate) queries: &'a Tensor,
    pub(crate) keys: &'a Tensor,
    pub(crate) values: &'a Tensor,
    pub(crate) selection: Option<&'a Selection>,
}

/// For each row, the positions that sparse attention reads, in rising order.
pub(crate) type Selection = Vec<Vec<usize>>;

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

impl LayerPages {
    pub(crate) fn copy_page(&self, PageDuplicate { from, to }: PageDuplicate) {
        let start = |page: u32| page as usize * self.page_bytes;
        let mut bytes = self.bytes.write().unwrap_or_else(PoisonError::into_inner);
        bytes.copy_within(start(from)..start(from + 1), start(to));
    }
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
            self.read::<f32>(segments, &queries, heads.selection, scale)
        } else {
            self.store::<bf16>(segments, &keys, &values);
            self.read::<bf16>(segments, &queries, heads.selection, scale)
        }
    }

    /// Stores an indexer's keys, and selects each row's `top_k` tokens.
    pub(crate) fn index(&mut self, segments: &[Segment<'_>], inputs: [&Tensor; 3], top_k: usize) -> Result<Selection> {
        match self.arithmetic.float32 {
            true => self.index_as::<f32>(segments, inputs, top_k),
            false => self.index_as::<bf16>(segments, inputs, top_k),
        }
    }

    fn index_as<C: Cached>(
        &mut self,
        segments: &[Segment<'_>],
        [queries, keys, head_weights]: [&Tensor; 3],
        top_k: usize,
    ) -> Result<Selection> {
        let (queries, keys, head_weights) =
            (RowSlices::of(queries)?, RowSlices::of(keys)?, RowSlices::of(head_weights)?);
        self.store::<C>(segments, &keys, &keys);
        let bytes = self.pages.bytes.read().unwrap_or_else(PoisonError::into_inner);
        let lines = cast_slice::<u8, [C; LANES]>(&bytes);
        let select = |(row, (block_table, position)): (usize, (&[u32], usize))| {
            if position < top_k {
                return (0..=position).collect();
            }
            let pages = block_table[..=position / PAGE_TOKENS].iter().map(|&page| &lines[self.shape.lines(page, 0)]);
            let scores =
                index_scores(self.arithmetic.isa, &Vec::from_iter(pages), queries.row(row), head_weights.row(row));
            reference::select_tokens(&scores[..=position], top_k)
        };
        Ok(Vec::from_iter(tokens(segments)).into_par_iter().enumerate().map(select).collect())
    }

    fn store<C: Cached>(&mut self, segments: &[Segment<'_>], keys: &RowSlices<'_>, values: &RowSlices<'_>) {
        let Self { shape, dcp_rank, .. } = *self;
        let mut bytes = self.pages.bytes.write().unwrap_or_else(PoisonError::into_inner);
        let lines = cast_slice_mut::<u8, [C; LANES]>(&mut bytes);
        let HeadShape { key_dim, v_head_dim } = shape.head;
        for (row, (block_table, position)) in tokens(segments).enumerate() {
            let place = kept_before(dcp_rank, position);
            if kept_before(dcp_rank, position + 1) == place {
                continue;
            }
            for (kv_head, key) in keys.row(row).chunks(key_dim).enumerate() {
                let value = &values.row(row)[kv_head * v_head_dim..][..v_head_dim];
                let page = &mut lines[shape.lines(block_table[place / PAGE_TOKENS], kv_head)];
                shape.head.store(page, place % PAGE_TOKENS, key, value);
            }
        }
    }

    fn read<C: Cached>(
        &self,
        segments: &[Segment<'_>],
        queries: &RowSlices<'_>,
        selection: Option<&Selection>,
        scale: f32,
    ) -> Result<Attended> {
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
                    selected: selection.map(|selection| selection[row].as_slice()),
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

/// Each row's block table and position.
fn tokens<'a>(segments: &[Segment<'a>]) -> impl Iterator<Item = (&'a [u32], usize)> {
    segments.iter().flat_map(|segment| segment.positions().map(|position| (segment.block_table, position)))
}

/// How many of a sequence's positions below `end` a rank keeps.
fn kept_before(Rank { index, count }: Rank, end: usize) -> usize {
    let whole_page = count * PAGE_TOKENS;
    end / whole_page * PAGE_TOKENS + (end % whole_page).saturating_sub(index * PAGE_TOKENS).min(PAGE_TOKENS)
}
