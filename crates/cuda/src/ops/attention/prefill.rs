//! Chunked prefill's launches; `schedule` divides their work.
//!
//! MLA's expanded keys and values, and an FP8 KV cache's bf16 copy, are made one *context chunk* of bounded size at a
//! time. A row whose context outlasts one carries its online softmax's state to the next.

use octavo_ops::{Gqa, Mla};
use octavo_resolver::Constant;

use super::params::{BatchParams, MlaAppendParams, PrefillParams, kv_scales, score_scale};
use super::schedule::{ContextPages, Limits, Pairing, PrefillShape, Schedule, TILE_KEYS, context_chunks, spare_rows};
use super::{
    AttentionConfig, GqaOperands, KV_LORA_RANK, MlaOperands, QK_NOPE_HEAD_DIM, QK_ROPE_HEAD_DIM, V_HEAD_DIM,
    plane_bytes, with_head_dims,
};
use crate::driver::{Kernel, Ptr};
use crate::ops::batch::{Batch, KvCache, PAGE_TOKENS};
use crate::ops::queue::Queue;
use crate::ops::tensor::Rows;

/// Appends the rows after the batch's decode rows to the KV cache.
pub(super) fn gqa_store_kv(queue: &mut Queue, config: AttentionConfig, batch: &Batch, op: &Gqa, operands: GqaOperands) {
    const THREADS: usize = 128;
    let grid = [batch.tokens - batch.decodes, (op.kv_heads * op.head_dim / 4).div_ceil(THREADS), 1];
    let kernel = Kernel::new("attention/gqa_store_kv.cu").with("KV_HEADS", op.kv_heads).with("HEAD_DIM", op.head_dim);
    let kernel = kernel.with("ROTARY_DIM", op.rotary_dim);
    let launch =
        config.on_kv_cache(kernel).launch(grid, THREADS).value(BatchParams::of(batch)).value(operands.keys.strided());
    queue.push(
        launch.value(operands.values.strided()).ptr(operands.cache.start).value(kv_scales(operands.cache.scales)),
    );
}

pub(super) fn gqa(queue: &mut Queue, config: AttentionConfig, batch: &Batch, op: &Gqa, operands: GqaOperands) {
    gqa_store_kv(queue, config, batch, op, operands);
    let shape = PrefillShape::gqa(op);
    let prefill = prefill_params(operands.queries, operands.output, operands.cache, op.softmax_scale);
    let prefill = PrefillParams { sinks: operands.sinks, ..prefill };
    if !config.fp8_kv_cache {
        let contexts = context_chunks(&batch.chunks, shape, usize::MAX).concat();
        let prefill = PrefillParams { carried: carried(queue, 0, shape), ..prefill };
        return attend(queue, config, batch, shape, &contexts, prefill);
    }
    let page_values = 2 * op.kv_heads * op.head_dim * PAGE_TOKENS;
    let max_pages = (config.scratch_limit / plane_bytes(page_values, 1)).clamp(1, operands.cache.pages);
    let expanded = queue.scratch::<u16>(max_pages * page_values);
    let prefill = PrefillParams { expanded, carried: carried(queue, batch.tokens, shape), ..prefill };
    for contexts in context_chunks(&batch.chunks, shape, max_pages) {
        widen(queue, batch, &entries(batch, &contexts), (prefill.cache, page_values), page_values, expanded);
        attend(queue, config, batch, shape, &contexts, prefill);
    }
}

pub(super) fn mla_store_kv(queue: &mut Queue, config: AttentionConfig, batch: &Batch, op: &Mla, operands: MlaOperands) {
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
}

/// Prefill does not absorb `kv_b_proj`: it expands the latents into each head's keys and values.
pub(super) fn mla(queue: &mut Queue, config: AttentionConfig, batch: &Batch, op: &Mla, operands: MlaOperands) {
    mla_store_kv(queue, config, batch, op, operands);
    mla_stored(queue, config, batch, op, operands);
}

/// As [`mla`], for chunks that are in the KV cache already.
pub(super) fn mla_stored(queue: &mut Queue, config: AttentionConfig, batch: &Batch, op: &Mla, operands: MlaOperands) {
    let cache = operands.cache;

    let page_bytes = op.heads * plane_bytes(QK_NOPE_HEAD_DIM + V_HEAD_DIM, PAGE_TOKENS);
    let widened_bytes = config.widened_bytes(KV_LORA_RANK, PAGE_TOKENS);
    let max_pages = (config.scratch_limit / (page_bytes + widened_bytes)).clamp(1, cache.pages);
    let shape = PrefillShape::mla(op.heads);
    let prefill = PrefillParams {
        expanded: queue.scratch::<u8>(max_pages * page_bytes),
        carried: carried(queue, batch.tokens, shape),
        // The values are expanded from the latent, which has the keys' scale.
        value_scale: cache.scales.key,
        ..prefill_params(operands.queries, operands.output, cache, op.softmax_scale)
    };
    let latents = if config.fp8_kv_cache { queue.scratch::<u8>(max_pages * widened_bytes) } else { cache.start };
    for contexts in context_chunks(&batch.chunks, shape, max_pages) {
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
        let launch = config
            .on_kv_cache(with_head_dims(Kernel::new("attention/mla_expand.cu"), op))
            .flag("HOPPER", config.hopper)
            .launch(grid, 256);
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

/// Room for the unfinished states of split tiles' parts, and then for those of `rows` rows between context chunks. A
/// head's state is its sums, then a maximum and a total for each lane of a quad.
fn carried(queue: &mut Queue, rows: usize, shape: PrefillShape) -> Ptr {
    let rows = spare_rows(shape, queue.card.sms) + rows;
    queue.scratch::<f32>(rows * shape.kv_heads * shape.group * (shape.head_dim + 8))
}

fn entries(batch: &Batch, contexts: &[ContextPages]) -> Vec<u32> {
    contexts.iter().flat_map(|context| context.entries(batch.table_stride)).collect()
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
    let limits = Limits {
        sms: queue.card.sms,
        section_bytes: queue.constants[Constant::L2SectionMib] << 20,
        min_key_parts: config.min_key_parts,
        pairing: if config.hopper { config.pairing } else { Pairing::Never },
    };
    let Schedule { query_tiles, split_tiles, cluster, lists } =
        Schedule::new(contexts, batch.table_stride, shape, limits);
    let blocks = lists.first_jobs.len();
    let prefill = PrefillParams {
        query_tiles: queue.table(&query_tiles),
        first_jobs: queue.table(&lists.first_jobs),
        next_jobs: queue.table(&lists.next_jobs),
        cluster: cluster as u64,
        ..prefill
    };

    let specialised = |file| {
        let kernel =
            config.on_kv_cache(Kernel::new(file)).with("KV_HEADS", shape.kv_heads).with("GQA_GROUP", shape.group);
        let kernel = kernel.with("HEAD_DIM", shape.head_dim).with("ROTARY_DIM", shape.rotary_dim);
        kernel.with("WINDOW", shape.window.unwrap_or(0)).flag("SINKS", shape.has_sinks).flag("MLA", shape.is_mla)
    };
    let width = 2 * shape.head_dim + if shape.is_mla { QK_ROPE_HEAD_DIM } else { 0 };
    let pipelined = |file, more_bytes: usize| {
        let stage_bytes = plane_bytes(width, TILE_KEYS) + 4 * size_of::<u64>();
        let stages = ((queue.card.shared_bytes - more_bytes) / stage_bytes).min(3);
        specialised(file).with("STAGES", stages).launch([blocks, 1, 1], 384).shared(stages * stage_bytes + more_bytes)
    };
    let launch = if config.hopper {
        pipelined("attention/prefill_hopper.cu", 0)
    } else if config.prefills_on_tcgen05 {
        // The two GEMMs' barriers, and the address of tensor memory.
        pipelined("attention/prefill_tcgen05.cu", 5 * size_of::<u64>())
    } else {
        specialised("attention/prefill_portable.cu")
            .launch([blocks, 1, 1], 256)
            .shared(2 * plane_bytes(width, PAGE_TOKENS))
    };
    queue.push(launch.cluster(cluster).value(BatchParams::of(batch)).value(prefill));

    // Its grid is empty in most steps. It is queued all the same, so that start-up learns of it from any prefill.
    const THREADS: usize = 256;
    let heads = shape.kv_heads * shape.group;
    let grid = [(shape.tile_tokens() * heads * shape.head_dim / 8).div_ceil(THREADS), split_tiles.len(), 1];
    let kernel = Kernel::new("attention/prefill_merge.cu").with("HEADS", heads).with("HEAD_DIM", shape.head_dim);
    let launch = kernel.flag("SINKS", shape.has_sinks).launch(grid, THREADS).ptr(queue.table(&split_tiles));
    queue.push(launch.ptr(prefill.carried).value(prefill.output).float(prefill.value_scale).ptr(prefill.sinks));
}
