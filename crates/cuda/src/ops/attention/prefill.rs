//! Chunked prefill. The host knows the chunks' lengths, so it lists the work and schedules it;
//! `kernels/attention/prefill.cuh` explains query tiles and jobs.
//!
//! MLA's expanded keys and values, and an FP8 KV cache's bf16 copy, are made one *context chunk* of bounded size at a
//! time. A row whose context outlasts one carries its online softmax's state to the next.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use octavo_ops::{Gqa, Mla};
use octavo_resolver::Constant;

use super::params::{BatchParams, MlaAppendParams, PrefillParams, QueryTile, kv_scales, score_scale};
use super::{
    AttentionConfig, GqaOperands, KV_LORA_RANK, MlaOperands, QK_NOPE_HEAD_DIM, QK_ROPE_HEAD_DIM, V_HEAD_DIM,
    plane_bytes,
};
use crate::driver::{Kernel, Ptr};
use crate::ops::batch::{Batch, Chunk, KvCache, PAGE_TOKENS};
use crate::ops::queue::Queue;
use crate::ops::tensor::Rows;

const JOB_ROWS: usize = 128;
const TILE_KEYS: usize = 2 * PAGE_TOKENS;

/// Appends the rows after the batch's decode rows to the KV cache.
pub(super) fn gqa_store_kv(queue: &mut Queue, config: AttentionConfig, batch: &Batch, op: &Gqa, operands: GqaOperands) {
    const THREADS: usize = 128;
    let grid = [batch.tokens - batch.decodes, (op.kv_heads * op.head_dim / 4).div_ceil(THREADS), 1];
    let kernel = Kernel::new("attention/gqa_store_kv.cu").with("KV_HEADS", op.kv_heads).with("HEAD_DIM", op.head_dim);
    let launch =
        config.on_kv_cache(kernel).launch(grid, THREADS).value(BatchParams::of(batch)).value(operands.keys.strided());
    queue.push(
        launch.value(operands.values.strided()).ptr(operands.cache.start).value(kv_scales(operands.cache.scales)),
    );
}

pub(super) fn gqa(queue: &mut Queue, config: AttentionConfig, batch: &Batch, op: &Gqa, operands: GqaOperands) {
    gqa_store_kv(queue, config, batch, op, operands);
    let shape =
        PrefillShape { kv_heads: op.kv_heads, group: op.heads / op.kv_heads, head_dim: op.head_dim, is_mla: false };
    let prefill = prefill_params(operands.queries, operands.output, operands.cache, op.softmax_scale);
    if !config.fp8_kv_cache {
        let contexts: Vec<_> =
            batch.chunks.iter().map(|&chunk| ContextPages { chunk, pages: 0..context_pages(chunk) }).collect();
        return attend(queue, config, batch, shape, &contexts, prefill);
    }
    let page_values = 2 * op.kv_heads * op.head_dim * PAGE_TOKENS;
    let max_pages = (config.scratch_limit / plane_bytes(page_values, 1)).clamp(1, operands.cache.pages);
    let expanded = queue.scratch::<u16>(max_pages * page_values);
    let prefill = PrefillParams { expanded, carried: carried(queue, batch, shape), ..prefill };
    for contexts in context_chunks(&batch.chunks, max_pages) {
        widen(queue, batch, &entries(batch, &contexts), (prefill.cache, page_values), page_values, expanded);
        attend(queue, config, batch, shape, &contexts, prefill);
    }
}

/// Prefill does not absorb `kv_b_proj`: it expands the latents into each head's keys and values.
pub(super) fn mla(queue: &mut Queue, config: AttentionConfig, batch: &Batch, op: &Mla, operands: MlaOperands) {
    const WARPS: usize = 4;
    let rows = batch.tokens - batch.decodes;
    let cache = operands.cache;
    let launch =
        config.on_kv_cache(Kernel::new("attention/mla_store_kv.cu")).launch([rows.div_ceil(WARPS), 1, 1], 32 * WARPS);
    queue.push(
        launch
            .value(BatchParams::of(batch))
            .value(MlaAppendParams::new(op, operands))
            .ptr(cache.start)
            .int(batch.tokens),
    );

    let page_bytes = op.heads * plane_bytes(QK_NOPE_HEAD_DIM + V_HEAD_DIM, PAGE_TOKENS);
    let widened_bytes = config.widened_bytes(KV_LORA_RANK, PAGE_TOKENS);
    let max_pages = (config.scratch_limit / (page_bytes + widened_bytes)).clamp(1, cache.pages);
    let shape = PrefillShape { kv_heads: op.heads, group: 1, head_dim: V_HEAD_DIM, is_mla: true };
    let prefill = PrefillParams {
        expanded: queue.scratch::<u8>(max_pages * page_bytes),
        carried: carried(queue, batch, shape),
        // The values are expanded from the latent, which has the keys' scale.
        value_scale: cache.scales.key,
        ..prefill_params(operands.queries, operands.output, cache, op.softmax_scale)
    };
    let latents = if config.fp8_kv_cache { queue.scratch::<u8>(max_pages * widened_bytes) } else { cache.start };
    for contexts in context_chunks(&batch.chunks, max_pages) {
        let entries = entries(batch, &contexts);
        if config.fp8_kv_cache {
            widen(
                queue,
                batch,
                &entries,
                (cache.start, config.mla_cached_bytes(PAGE_TOKENS)),
                KV_LORA_RANK * PAGE_TOKENS,
                latents,
            );
        }
        let planes = 2 * op.heads;
        let tile_tokens = if config.hopper { PAGE_TOKENS } else { PAGE_TOKENS / 2 };
        let grid = [planes, (queue.card.sms / planes).clamp(1, entries.len()), 1];
        let launch =
            config.on_kv_cache(Kernel::new("attention/mla_expand.cu")).flag("HOPPER", config.hopper).launch(grid, 256);
        let launch = launch.shared(3 * plane_bytes(KV_LORA_RANK, tile_tokens)).value(BatchParams::of(batch));
        let launch = launch.ptr(queue.table(&entries)).int(entries.len()).ptr(latents);
        queue.push(launch.ptr(operands.up_projection.kv_b_proj).ptr(prefill.expanded));
        attend(queue, config, batch, shape, &contexts, prefill);
    }
}

/// Copies the first `values` of each of these pages of an FP8 KV cache as bf16. The cache comes with its page's size.
fn widen(queue: &mut Queue, batch: &Batch, entries: &[u32], (cache, page_bytes): (Ptr, usize), values: usize, to: Ptr) {
    const THREADS: usize = 256;
    const BLOCK_BYTES: usize = 8 << 10;
    let kernel = Kernel::new("attention/widen_pages.cu").with("THREADS", THREADS).with("BLOCK_BYTES", BLOCK_BYTES);
    let launch = kernel.launch([entries.len(), values / BLOCK_BYTES, 1], THREADS).value(BatchParams::of(batch));
    let launch = launch.ptr(queue.table(entries));
    queue.push(launch.ptr(cache).int(page_bytes).ptr(to));
}

/// Room for each head's state between context chunks: its sums, then a maximum and a total for each lane of a quad.
fn carried(queue: &mut Queue, batch: &Batch, shape: PrefillShape) -> Ptr {
    queue.scratch::<f32>(batch.tokens * shape.kv_heads * shape.group * (shape.head_dim + 8))
}

fn entries(batch: &Batch, contexts: &[ContextPages]) -> Vec<u32> {
    contexts.iter().flat_map(|context| context.entries(batch)).collect()
}

#[derive(Clone, Copy)]
struct PrefillShape {
    kv_heads: usize,
    group: usize,
    head_dim: usize,
    is_mla: bool,
}

/// A prefill chunk and some pages of its context, which includes its own tokens.
#[derive(Clone, Debug)]
struct ContextPages {
    chunk: Chunk,
    pages: Range<usize>,
}

impl ContextPages {
    /// The pages' indices in the block tables.
    fn entries(&self, batch: &Batch) -> Range<u32> {
        let table = self.chunk.slot * batch.table_stride;
        (table + self.pages.start) as u32..(table + self.pages.end) as u32
    }

    /// The chunk's tokens in tiles, less the tiles that come before all of these pages.
    fn query_tiles(
        &self,
        tile_tokens: usize,
        first_entry: u32,
        first_expanded: usize,
    ) -> impl Iterator<Item = QueryTile> {
        let chunk = self.chunk;
        let first_key = self.pages.start * PAGE_TOKENS;
        let end_key = self.pages.end * PAGE_TOKENS;
        (0..chunk.tokens).step_by(tile_tokens).filter_map(move |first| {
            let tokens = tile_tokens.min(chunk.tokens - first);
            let end = chunk.start + first + tokens;
            (end > first_key).then(|| QueryTile {
                first_row: (chunk.first_row + first) as u32,
                tokens: tokens as u32,
                first_position: (chunk.start + first) as i32 - first_key as i32,
                keys: (end.min(end_key) - first_key) as u32,
                first_entry,
                first_expanded: first_expanded as u32,
                resumes: (first_key > 0).into(),
                finishes: (end <= end_key).into(),
            })
        })
    }
}

fn context_pages(chunk: Chunk) -> usize {
    (chunk.start + chunk.tokens).div_ceil(PAGE_TOKENS)
}

fn context_chunks(chunks: &[Chunk], max_pages: usize) -> Vec<Vec<ContextPages>> {
    let mut context_chunks = Vec::<Vec<ContextPages>>::new();
    let mut room = 0;
    for &chunk in chunks {
        let mut first = 0;
        while first < context_pages(chunk) {
            if room == 0 {
                context_chunks.push(Vec::new());
                room = max_pages;
            }
            let end = context_pages(chunk).min(first + room);
            context_chunks.last_mut().expect("a context chunk is open").push(ContextPages { chunk, pages: first..end });
            room -= end - first;
            first = end;
        }
    }
    context_chunks
}

fn prefill_params(queries: Rows, output: Rows, cache: KvCache, softmax_scale: f32) -> PrefillParams {
    PrefillParams {
        queries: queries.strided(),
        output: output.strided(),
        cache: cache.start,
        scale: score_scale(softmax_scale, cache),
        value_scale: cache.scales.value,
        ..bytemuck::Zeroable::zeroed()
    }
}

fn attend(
    queue: &mut Queue,
    config: AttentionConfig,
    batch: &Batch,
    shape: PrefillShape,
    contexts: &[ContextPages],
    prefill: PrefillParams,
) {
    let query_tiles = ordered_query_tiles(batch, shape, contexts, queue.constants[Constant::L2SectionMib] << 20);
    let blocks = queue.card.sms.min(query_tiles.len() * shape.kv_heads);
    let next_jobs = schedule_jobs(&query_tiles, shape.kv_heads, blocks);
    let prefill =
        PrefillParams { query_tiles: queue.table(&query_tiles), next_jobs: queue.table(&next_jobs), ..prefill };

    let specialised = |file| {
        let kernel =
            config.on_kv_cache(Kernel::new(file)).with("KV_HEADS", shape.kv_heads).with("GQA_GROUP", shape.group);
        kernel.with("HEAD_DIM", shape.head_dim).flag("MLA", shape.is_mla)
    };
    let width = 2 * shape.head_dim + if shape.is_mla { QK_ROPE_HEAD_DIM } else { 0 };
    let launch = if config.hopper {
        let stage_bytes = plane_bytes(width, TILE_KEYS) + 4 * size_of::<u64>();
        let stages = (queue.card.shared_bytes / stage_bytes).min(3);
        let kernel = specialised("attention/prefill_hopper.cu").with("STAGES", stages);
        kernel.launch([blocks, 1, 1], 384).shared(stages * stage_bytes)
    } else {
        specialised("attention/prefill_portable.cu")
            .launch([blocks, 1, 1], 256)
            .shared(2 * plane_bytes(width, PAGE_TOKENS))
    };
    queue.push(launch.value(BatchParams::of(batch)).value(prefill));
}

/// The longest tiles go first, so that the shortest even out the end; but only within sections whose KV fits L2.
fn ordered_query_tiles(
    batch: &Batch,
    shape: PrefillShape,
    contexts: &[ContextPages],
    section_bytes: usize,
) -> Vec<QueryTile> {
    let all_pages: usize = contexts.iter().map(|context| context.pages.len()).sum();
    let sections = (all_pages * shape.kv_heads * plane_bytes(2 * shape.head_dim, PAGE_TOKENS)).div_ceil(section_bytes);
    let mut query_tiles = Vec::new();
    let mut pages_before = 0;
    for context in contexts {
        query_tiles.extend(context.query_tiles(JOB_ROWS / shape.group, context.entries(batch).start, pages_before));
        pages_before += context.pages.len();
    }
    query_tiles.sort_by_key(|tile| (tile.first_expanded as usize * sections / all_pages, Reverse(tile.keys)));
    query_tiles
}

/// Gives each job in turn to the block that will be free first, and returns each job's successor there, or -1.
fn schedule_jobs(query_tiles: &[QueryTile], kv_heads: usize, blocks: usize) -> Vec<i32> {
    // Starting and ending a job costs about as much as a tile.
    let cost = |job: usize| (query_tiles[job / kv_heads].keys as usize).div_ceil(TILE_KEYS) + 1;
    let mut next_jobs = vec![-1; query_tiles.len() * kv_heads];
    let mut ends: BinaryHeap<_> = (0..blocks).map(|job| Reverse((cost(job), job))).collect();
    for job in blocks..next_jobs.len() {
        let mut earliest = ends.peek_mut().expect("there is a block");
        let Reverse((end, last_job)) = *earliest;
        next_jobs[last_job] = job as i32;
        *earliest = Reverse((end + cost(job), job));
    }
    next_jobs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn over_the_context_chunks_each_token_meets_each_of_its_keys_once_and_finishes_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let chunk = Chunk { first_row: 0, tokens: rng.usize(1..400), start: rng.usize(..600), slot: 0 };
            let max_pages = rng.usize(1..6);
            let tile_tokens = rng.usize(8..=128);
            let mut seen = vec![0; chunk.tokens];
            let mut finished = vec![false; chunk.tokens];
            for context in context_chunks(&[chunk], max_pages).concat() {
                assert!(context.pages.len() <= max_pages);
                for tile in context.query_tiles(tile_tokens, 0, 0) {
                    for token in 0..tile.tokens {
                        let row = (tile.first_row + token) as usize;
                        assert!(!finished[row] && (tile.resumes == 1) == (seen[row] > 0));
                        seen[row] += (tile.first_position + token as i32 + 1).clamp(0, tile.keys as i32) as usize;
                        finished[row] = tile.finishes == 1;
                    }
                }
            }
            assert_eq!(seen, Vec::from_iter(chunk.start + 1..=chunk.start + chunk.tokens));
            assert!(finished.iter().all(|&finished| finished));
        }
    }

    #[test]
    fn a_long_job_keeps_its_block_while_another_takes_the_short_ones() {
        let query_tiles = [1000, 100, 100, 100].map(|keys| QueryTile { keys, ..bytemuck::Zeroable::zeroed() });
        assert_eq!(schedule_jobs(&query_tiles, 1, 2), [-1, 2, 3, -1]);
    }
}
