//! DeepSeek-V4's attention. Each row lists its window and its entries, and the decode kernels gather those. A prompt's
//! rows do so too, in turns that bound the scratch memory.

use std::ops::Range;

use octavo_ops::{Columns, CompressedMqa, Compressor, KvCacheId, PackedPages, VectorId};

use super::decode::{self, MAX_ROW_SPLITS, ROW_SPLIT_TOKENS, SplitSchedule};
use super::indexer::{ListShape, Selection};
use super::params::{BatchParams, PagedPlane};
use super::sparse::{MOST_ROWS, neighbours};
use super::{AttentionConfig, INDEX_HEAD_DIM, KV_LORA_RANK, QK_ROPE_HEAD_DIM};
use crate::driver::{Kernel, Ptr};
use crate::ops::batch::{Batch, PAGE_TOKENS, groups};
use crate::ops::queue::Queue;
use crate::ops::tensor::Rows;

/// An operation, and where the things that it names lie.
#[derive(Clone, Copy)]
pub(crate) struct CompressedLayer<'a> {
    pub(crate) op: &'a CompressedMqa,
    pub(crate) rows: &'a dyn Fn(Columns) -> Rows,
    pub(crate) vector: &'a dyn Fn(VectorId) -> Ptr,
    pub(crate) layout: &'a PackedPages,
    pub(crate) pages: Ptr,
    /// With an indexer, room for each row's list: `int [tokens, window + top_k]`.
    pub(crate) selected: Ptr,
}

impl CompressedLayer<'_> {
    /// As much of [`Self::attend`] as fills the caches.
    pub(crate) fn store_kv(self, queue: &mut Queue, batch: &Batch) {
        let batch = &self.with_own_rope(batch);
        self.op.compressors().for_each(|compressor| self.compress(queue, batch, compressor));
        self.prepare(queue, batch, 0..batch.tokens, 0);
    }

    pub(crate) fn attend(self, queue: &mut Queue, config: AttentionConfig, batch: &Batch) {
        let (op, batch) = (self.op, &self.with_own_rope(batch));
        op.compressors().for_each(|compressor| self.compress(queue, batch, compressor));
        let shape = ListShape {
            recent: op.window,
            ratio: op.compressor.map_or(1, |compressor| compressor.ratio),
            top_k: op.compressor.map_or(0, |_| op.indexer.map_or(i32::MAX as usize, |indexer| indexer.top_k)),
        };
        // Only the device knows the decode rows' positions.
        let decodes = (0..batch.decodes, batch.table_stride * PAGE_TOKENS);
        for (rows, context) in std::iter::once(decodes).chain(neighbours(&batch.chunks)) {
            let splits = shape.length(context).div_ceil(ROW_SPLIT_TOKENS).min(MAX_ROW_SPLITS);
            let (schedule, partials) = if config.batch_invariant {
                (SplitSchedule::ByRow { splits }, MAX_ROW_SPLITS)
            } else {
                (SplitSchedule::Even, 1)
            };
            let row_bytes = (1 + partials) * op.queries.width * size_of::<u16>()
                + shape.length(context) * size_of::<i32>()
                + op.indexer.map_or(0, |_| Selection::score_bytes(shape, context));
            for rows in groups(rows, MOST_ROWS.min(config.scratch_limit / row_bytes)) {
                queue.scope(|queue| {
                    let prepared = self.prepare(queue, batch, rows.clone(), op.heads());
                    let listed = self.list(queue, config, batch, (rows.clone(), context), shape);
                    let operands = decode::MqaOperands {
                        queries: prepared,
                        pages: self.pages,
                        sinks: (self.vector)(op.sinks),
                        output: (self.rows)(op.output).skip(rows.start),
                    };
                    decode::mqa(queue, config, schedule, &listed, (op, shape), operands);
                });
            }
        }
    }

    fn with_own_rope(self, batch: &Batch) -> Batch {
        let first = self.op.rope_pairs.start;
        Batch {
            rotations: batch.rotations.add::<[f32; 2]>(first),
            frequencies: batch.frequencies.add::<f32>(first),
            ..batch.clone()
        }
    }

    fn plane(self, batch: &Batch, cache: KvCacheId) -> PagedPlane {
        let kibibytes = |values: usize| values * size_of::<u16>() / 1024;
        let place = self.layout.place(cache);
        let main = PagedPlane {
            first: kibibytes(place.first) as u32,
            ..PagedPlane::whole(batch, kibibytes(self.layout.page_values))
        };
        let Some(part) = place.window_part else { return main };
        let parts = self.layout.window_parts as u32;
        PagedPlane {
            tables: batch.window_tables.add::<i32>(part),
            table_stride: main.table_stride * parts,
            parts,
            ..main
        }
    }

    fn compress(self, queue: &mut Queue, batch: &Batch, compressor: Compressor) {
        let Compressor { ratio, width, values, gates, position_bias, norm, pending, entries } = compressor;
        let (params, pending) = (BatchParams::of(batch), self.plane(batch, pending));
        let kernel = Kernel::new("attention/compressor_store.cu").with("CHANNELS", values.width);
        let launch = kernel.launch([batch.tokens, 1, 1], (values.width / 8).next_multiple_of(32)).value(params);
        let [values_at, gates_at] = [values, gates].map(|columns| (self.rows)(columns).strided());
        queue.push(launch.value(values_at).value(gates_at).ptr(self.pages).value(pending));

        let kernel = Kernel::new("attention/compress.cu").with("WIDTH", width).with("CHANNELS", values.width);
        let launch = kernel.with("RATIO", ratio).launch([batch.tokens, 1, 1], (width / 8).next_multiple_of(32));
        let launch = launch.value(params).ptr(self.pages).value(pending).value(self.plane(batch, entries));
        let launch = launch.ptr((self.vector)(position_bias)).ptr((self.vector)(norm));
        queue.push(launch.float(self.op.epsilon).ptr(batch.frequencies));
    }

    /// Appends some rows to the window's cache, and gives that many of their heads' queries.
    fn prepare(self, queue: &mut Queue, batch: &Batch, rows: Range<usize>, heads: usize) -> Ptr {
        const WARPS: usize = 4;
        let op = self.op;
        let prepared = queue.scratch::<u16>(rows.len() * heads * KV_LORA_RANK);
        let [kv, queries] = [op.kv, op.queries].map(|columns| (self.rows)(columns).skip(rows.start).strided());
        let kernel = Kernel::new("attention/mqa_prepare.cu").with("ROPE_PAIRS", batch.rope_pairs);
        let launch = kernel.launch([rows.len(), (1 + heads).div_ceil(WARPS), 1], 32 * WARPS);
        let launch = launch.value(BatchParams::of(&batch.as_decodes(rows))).value(kv).ptr((self.vector)(op.kv_norm));
        let launch = launch.float(op.epsilon).ptr(self.pages).value(self.plane(batch, op.cache));
        queue.push(launch.value(queries).ptr(prepared).int(heads));
        prepared
    }

    /// Gives the rows as a batch whose block tables are their lists.
    fn list(
        self,
        queue: &mut Queue,
        config: AttentionConfig,
        batch: &Batch,
        (rows, context): (Range<usize>, usize),
        shape: ListShape,
    ) -> Batch {
        let (op, own) = (self.op, batch.as_decodes(rows.clone()));
        let stride = op.indexer.map_or(shape.length(context), |indexer| op.window + indexer.top_k);
        let lists = match op.indexer {
            Some(_) => self.selected.add::<i32>(rows.start * stride),
            None => queue.scratch::<i32>(rows.len() * stride),
        };
        let window = self.plane(batch, op.cache);
        let entries = op.compressor.map_or(window, |compressor| self.plane(batch, compressor.entries));
        let unselected = op.compressor.filter(|_| op.indexer.is_none()).map_or(0, |compressor| compressor.ratio);
        let kernel = Kernel::new("attention/mqa_list.cu").with("RECENT", op.window).with("RATIO", unselected);
        let launch = kernel.launch([rows.len(), 1, 1], 128).value(BatchParams::of(&own));
        queue.push(launch.value(window).value(entries).ptr(lists).int(stride));
        if let Some(indexer) = op.indexer {
            let selection = Selection {
                shape,
                config,
                queries: (self.rows)(indexer.queries),
                head_weights: (self.rows)(indexer.head_weights),
                first_rotary: INDEX_HEAD_DIM - QK_ROPE_HEAD_DIM,
                interleaved: true,
                keys: (self.pages, self.plane(batch, indexer.keys.entries)),
                kv: entries,
            };
            selection.queue(queue, batch, (rows, context), (lists, stride));
        }
        Batch { block_tables: lists, table_stride: stride, ..own }
    }
}
