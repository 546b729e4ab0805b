//! The chunks. The host knows their lengths, so it lists the work and deals it out; `kernels/attention/prefill.cuh`
//! explains bands and jobs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use octavo_ops::{Gqa, Mla};
use octavo_resolver::Constant;

use super::arguments::{Band, Prefill, base_two, new_latents, step, strided};
use super::{GqaOperands, LATENT, Method, MlaOperands, PLAIN, ROTARY, VALUE, plane_bytes};
use crate::driver::Kernel;
use crate::driver::Ptr;
use crate::ops::batch::{Batch, Chunk, PAGE_TOKENS};
use crate::ops::queue::Queue;
use crate::ops::tensor::Rows;

const JOB_ROWS: usize = 128;
const TILE_KEYS: usize = 2 * PAGE_TOKENS;

/// Puts the rows after the batch's decodes in the cache.
pub(super) fn store_grouped(queue: &mut Queue, method: Method, batch: &Batch, op: &Gqa, operands: GqaOperands) {
    const THREADS: usize = 128;
    let grid = [batch.tokens - batch.decodes, (op.kv_heads * op.head_dim / 4).div_ceil(THREADS), 1];
    let kernel = Kernel::new("attention/gqa_store_kv.cu").with("KV_HEADS", op.kv_heads).with("HEAD_DIM", op.head_dim);
    let launch = method.on_cache(kernel).launch(grid, THREADS).value(step(batch)).value(strided(operands.keys));
    queue.push(launch.value(strided(operands.values)).ptr(operands.cache.start));
}

pub(super) fn grouped(queue: &mut Queue, method: Method, batch: &Batch, op: &Gqa, operands: GqaOperands) {
    store_grouped(queue, method, batch, op, operands);
    let shape = Shape { kv_heads: op.kv_heads, group: op.heads / op.kv_heads, head_dim: op.head_dim, expanded: false };
    let prefill = argument(operands.queries, operands.output, operands.cache.start, op.softmax_scale);
    if !method.fp8_kv_cache {
        let spans: Vec<_> = batch.chunks.iter().map(|&chunk| Span { chunk, pages: 0..context_pages(chunk) }).collect();
        return attend(queue, method, batch, shape, &spans, prefill);
    }
    let page_values = 2 * op.kv_heads * op.head_dim * PAGE_TOKENS;
    let round_pages = (method.round_bytes / plane_bytes(page_values, 1)).clamp(1, operands.cache.pages);
    let expanded = queue.scratch::<u16>(round_pages * page_values);
    let prefill = Prefill { expanded, carried: carried(queue, batch, shape), ..prefill };
    for spans in rounds(&batch.chunks, round_pages) {
        widen(queue, batch, &entries(batch, &spans), (prefill.cache, page_values), page_values, expanded);
        attend(queue, method, batch, shape, &spans, prefill);
    }
}

/// Expands the contexts in rounds of bounded size. A chunk that outlasts a round carries its sums to the next.
pub(super) fn latent(queue: &mut Queue, method: Method, batch: &Batch, op: &Mla, operands: MlaOperands) {
    const WARPS: usize = 4;
    let (rows, cache) = (batch.tokens - batch.decodes, operands.cache);
    let launch =
        method.on_cache(Kernel::new("attention/mla_store_kv.cu")).launch([rows.div_ceil(WARPS), 1, 1], 32 * WARPS);
    queue.push(launch.value(step(batch)).value(new_latents(op, operands)).ptr(cache.start).int(batch.tokens));

    let page_bytes = op.heads * plane_bytes(PLAIN + VALUE, PAGE_TOKENS);
    let widened_bytes = method.widened_bytes(LATENT, PAGE_TOKENS);
    let round_pages = (method.round_bytes / (page_bytes + widened_bytes)).clamp(1, cache.pages);
    let shape = Shape { kv_heads: op.heads, group: 1, head_dim: VALUE, expanded: true };
    let prefill = Prefill {
        expanded: queue.scratch::<u8>(round_pages * page_bytes),
        carried: carried(queue, batch, shape),
        ..argument(operands.queries, operands.output, cache.start, op.softmax_scale)
    };
    let latents = if method.fp8_kv_cache { queue.scratch::<u8>(round_pages * widened_bytes) } else { cache.start };
    for spans in rounds(&batch.chunks, round_pages) {
        let entries = entries(batch, &spans);
        if method.fp8_kv_cache {
            widen(
                queue,
                batch,
                &entries,
                (cache.start, method.latent_bytes(PAGE_TOKENS)),
                LATENT * PAGE_TOKENS,
                latents,
            );
        }
        let (planes, tile_tokens) = (2 * op.heads, if method.hopper { PAGE_TOKENS } else { PAGE_TOKENS / 2 });
        let grid = [planes, (queue.card.sms / planes).clamp(1, entries.len()), 1];
        let launch =
            method.on_cache(Kernel::new("attention/mla_expand.cu")).flag("HOPPER", method.hopper).launch(grid, 256);
        let launch = launch.shared(3 * plane_bytes(LATENT, tile_tokens)).value(step(batch));
        let launch = launch.ptr(queue.table(&entries)).int(entries.len()).ptr(latents);
        queue.push(launch.ptr(operands.expansion.expanders).ptr(prefill.expanded));
        attend(queue, method, batch, shape, &spans, prefill);
    }
}

/// The first `values` of each of these pages of an FP8 cache, which comes with its pages' bytes.
fn widen(queue: &mut Queue, batch: &Batch, entries: &[u32], (cache, page_bytes): (Ptr, usize), values: usize, to: Ptr) {
    const THREADS: usize = 256;
    const BLOCK_BYTES: usize = 8 << 10;
    let kernel = Kernel::new("attention/widen_pages.cu").with("THREADS", THREADS).with("BLOCK_BYTES", BLOCK_BYTES);
    let launch = kernel.launch([entries.len(), values / BLOCK_BYTES, 1], THREADS).value(step(batch));
    let launch = launch.ptr(queue.table(entries));
    queue.push(launch.ptr(cache).int(page_bytes).ptr(to));
}

/// Room for sums between rounds. After a head's come a peak and a total for each lane of a quad.
fn carried(queue: &mut Queue, batch: &Batch, shape: Shape) -> Ptr {
    queue.scratch::<f32>(batch.tokens * shape.kv_heads * shape.group * (shape.head_dim + 8))
}

fn entries(batch: &Batch, spans: &[Span]) -> Vec<u32> {
    spans.iter().flat_map(|span| span.entries(batch)).collect()
}

#[derive(Clone, Copy)]
struct Shape {
    kv_heads: usize,
    group: usize,
    head_dim: usize,
    expanded: bool,
}

/// A chunk and some pages of its context, which includes its own tokens.
#[derive(Clone, Debug)]
struct Span {
    chunk: Chunk,
    pages: Range<usize>,
}

impl Span {
    /// The pages' places in the page tables.
    fn entries(&self, batch: &Batch) -> Range<u32> {
        let table = self.chunk.slot * batch.table_stride;
        (table + self.pages.start) as u32..(table + self.pages.end) as u32
    }

    /// Leaves out the tokens that come before all of these pages.
    fn bands(&self, band_tokens: usize, first_entry: u32, first_expanded: usize) -> impl Iterator<Item = Band> {
        let (chunk, first_key, end_key) = (self.chunk, self.pages.start * PAGE_TOKENS, self.pages.end * PAGE_TOKENS);
        (0..chunk.tokens).step_by(band_tokens).filter_map(move |first| {
            let tokens = band_tokens.min(chunk.tokens - first);
            let end = chunk.start + first + tokens;
            (end > first_key).then(|| Band {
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

fn rounds(chunks: &[Chunk], round_pages: usize) -> Vec<Vec<Span>> {
    let (mut rounds, mut room) = (Vec::<Vec<Span>>::new(), 0);
    for &chunk in chunks {
        let mut first = 0;
        while first < context_pages(chunk) {
            if room == 0 {
                rounds.push(Vec::new());
                room = round_pages;
            }
            let end = context_pages(chunk).min(first + room);
            rounds.last_mut().expect("a round is open").push(Span { chunk, pages: first..end });
            (room, first) = (room - (end - first), end);
        }
    }
    rounds
}

fn argument(queries: Rows, output: Rows, cache: Ptr, softmax_scale: f32) -> Prefill {
    let (queries, output) = (strided(queries), strided(output));
    Prefill { queries, output, cache, scale: base_two(softmax_scale), ..bytemuck::Zeroable::zeroed() }
}

fn attend(queue: &mut Queue, method: Method, batch: &Batch, shape: Shape, spans: &[Span], prefill: Prefill) {
    let bands = ordered_bands(batch, shape, spans, queue.constants[Constant::L2SectionMib] << 20);
    let blocks = queue.card.sms.min(bands.len() * shape.kv_heads);
    let next_jobs = deal(&bands, shape.kv_heads, blocks);
    let prefill = Prefill { bands: queue.table(&bands), next_jobs: queue.table(&next_jobs), ..prefill };

    let specialised = |file| {
        let kernel = method.on_cache(Kernel::new(file)).with("KV_HEADS", shape.kv_heads).with("GROUP", shape.group);
        kernel.with("HEAD_DIM", shape.head_dim).flag("EXPANDED", shape.expanded)
    };
    let width = 2 * shape.head_dim + if shape.expanded { ROTARY } else { 0 };
    let launch = if method.hopper {
        let stage_bytes = plane_bytes(width, TILE_KEYS) + 4 * size_of::<u64>();
        let stages = (queue.card.shared_bytes / stage_bytes).min(3);
        let kernel = specialised("attention/prefill_hopper.cu").with("STAGES", stages);
        kernel.launch([blocks, 1, 1], 384).shared(stages * stage_bytes)
    } else {
        specialised("attention/prefill_portable.cu")
            .launch([blocks, 1, 1], 256)
            .shared(2 * plane_bytes(width, PAGE_TOKENS))
    };
    queue.push(launch.value(step(batch)).value(prefill));
}

/// The longest go first, so that the shortest even out the end; but only within sections of spans whose KV fits L2.
fn ordered_bands(batch: &Batch, shape: Shape, spans: &[Span], section_bytes: usize) -> Vec<Band> {
    let all_pages: usize = spans.iter().map(|span| span.pages.len()).sum();
    let sections = (all_pages * shape.kv_heads * plane_bytes(2 * shape.head_dim, PAGE_TOKENS)).div_ceil(section_bytes);
    let (mut bands, mut pages_before) = (Vec::new(), 0);
    for span in spans {
        bands.extend(span.bands(JOB_ROWS / shape.group, span.entries(batch).start, pages_before));
        pages_before += span.pages.len();
    }
    bands.sort_by_key(|band| (band.first_expanded as usize * sections / all_pages, Reverse(band.keys)));
    bands
}

/// Gives each job in turn to the block that will be free first, and returns each job's successor there, or -1.
fn deal(bands: &[Band], kv_heads: usize, blocks: usize) -> Vec<i32> {
    // Starting and ending a job costs about as much as a tile.
    let cost = |job: usize| (bands[job / kv_heads].keys as usize).div_ceil(TILE_KEYS) + 1;
    let mut next_jobs = vec![-1; bands.len() * kv_heads];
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
    fn over_the_rounds_each_token_meets_each_of_its_keys_once_and_finishes_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let chunk = Chunk { first_row: 0, tokens: rng.usize(1..400), start: rng.usize(..600), slot: 0 };
            let (round_pages, band_tokens) = (rng.usize(1..6), rng.usize(8..=128));
            let (mut seen, mut finished) = (vec![0; chunk.tokens], vec![false; chunk.tokens]);
            for span in rounds(&[chunk], round_pages).concat() {
                assert!(span.pages.len() <= round_pages);
                for band in span.bands(band_tokens, 0, 0) {
                    for token in 0..band.tokens {
                        let row = (band.first_row + token) as usize;
                        assert!(!finished[row] && (band.resumes == 1) == (seen[row] > 0));
                        seen[row] += (band.first_position + token as i32 + 1).clamp(0, band.keys as i32) as usize;
                        finished[row] = band.finishes == 1;
                    }
                }
            }
            assert_eq!(seen, Vec::from_iter(chunk.start + 1..=chunk.start + chunk.tokens));
            assert!(finished.iter().all(|&finished| finished));
        }
    }

    #[test]
    fn a_long_job_keeps_its_block_while_another_takes_the_short_ones() {
        let bands = [1000, 100, 100, 100].map(|keys| Band { keys, ..bytemuck::Zeroable::zeroed() });
        assert_eq!(deal(&bands, 1, 2), [-1, 2, 3, -1]);
    }
}
