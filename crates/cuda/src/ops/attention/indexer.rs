//! The indexer's scores and top-k, which fill each row's list of the KV that it attends to.

use std::ops::Range;

use super::params::{BatchParams, PagedPlane};
use super::{AttentionConfig, INDEX_HEAD_DIM, INDEX_TOKEN_BYTES};
use crate::driver::{Kernel, Launch, Ptr};
use crate::ops::batch::{Batch, PAGE_TOKENS};
use crate::ops::queue::Queue;
use crate::ops::tensor::Rows;

/// A row of scores has room for whole tiles of this many keys.
const TILE_KEYS: usize = 64;
/// A warp of the top-k reads this many scores at once, whatever the end of its row.
const WARP_SCORES: usize = 32 * 32;

/// The constants that say how long a row's list is: up to `recent` tokens, and then up to `top_k` of the entries that
/// each stand for `ratio` tokens. All are zero where attention has no lists.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ListShape {
    pub(super) recent: usize,
    pub(super) ratio: usize,
    pub(super) top_k: usize,
}

impl ListShape {
    pub(super) fn specialise(self, kernel: Kernel) -> Kernel {
        kernel.with("RECENT", self.recent).with("RATIO", self.ratio).with("TOP_K", self.top_k)
    }

    /// The longest list of any row with at most this context.
    pub(super) fn length(self, context: usize) -> usize {
        self.recent + self.top_k.min(context / self.ratio)
    }
}

pub(super) struct Selection {
    pub(super) shape: ListShape,
    pub(super) config: AttentionConfig,
    pub(super) queries: Rows,
    pub(super) head_weights: Rows,
    /// RoPE turns a head's values from this one on.
    pub(super) first_rotary: usize,
    pub(super) interleaved: bool,
    pub(super) keys: (Ptr, PagedPlane),
    /// What the lists name rows of.
    pub(super) kv: PagedPlane,
}

impl Selection {
    pub(super) fn score_bytes(shape: ListShape, context: usize) -> usize {
        Self::score_stride(shape, context) * size_of::<u32>()
    }

    fn score_stride(shape: ListShape, context: usize) -> usize {
        (context / shape.ratio).next_multiple_of(TILE_KEYS)
    }

    /// Selects for `rows` of the batch, whose contexts are at most `context` long, into `int [rows, list_stride]`.
    pub(super) fn queue(
        &self,
        queue: &mut Queue,
        batch: &Batch,
        (rows, context): (Range<usize>, usize),
        (lists, list_stride): (Ptr, usize),
    ) {
        let is_decode = rows.start < batch.decodes;
        let stride = Self::score_stride(self.shape, context);
        let scores = queue.scratch::<u32>(rows.len() * stride + WARP_SCORES);
        let params = BatchParams::of(&batch.as_decodes(rows.clone()));
        let with_operands = |launch| self.with_operands(launch, batch, rows.clone(), self.keys.0, (scores, stride));

        if !is_decode && self.config.scores_prompts_in_int8() {
            self.score_in_int8(queue, batch, rows.clone(), (scores, stride));
        } else if self.config.hopper {
            /// From here on, reading a sequence's keys once saves more than a fold's empty columns cost.
            const SHORTEST_FOLDED_RUN: usize = 3;
            let folds = !is_decode || batch.longest_run >= SHORTEST_FOLDED_RUN;
            queue.push(with_operands(self.scores_by_wgmma(batch, queue.card.sms, folds, false)).ptr(Ptr::NULL));
        } else {
            const WARPS: usize = 4;
            /// Decode rows' contexts are uneven, and even the longest must spread over many SMs.
            const MIN_DECODE_SPLITS: usize = 64;
            let splits = (2 * WARPS * queue.card.sms).div_ceil(rows.len());
            let splits = splits.max(if is_decode { MIN_DECODE_SPLITS } else { 1 }).min(stride / PAGE_TOKENS + 1);
            let kernel = self.scores_kernel("attention/indexer_scores.cu", batch);
            let launch = kernel.launch([(rows.len() * splits).div_ceil(WARPS), 1, 1], 32 * WARPS);
            queue.push(with_operands(launch).int(splits));
        }
        let launch = self.top_k(rows.len(), is_decode).value(params).ptr(scores).int(stride);
        queue.push(launch.value(self.kv).ptr(lists).int(list_stride));
    }

    /// Each chunk's keys are quantised just before its scores, so one copy serves them all in turn.
    fn score_in_int8(&self, queue: &mut Queue, batch: &Batch, rows: Range<usize>, (scores, stride): (Ptr, usize)) {
        let (keys, scales) = (queue.scratch::<u8>(stride * INDEX_HEAD_DIM), queue.scratch::<f32>(stride));
        for chunk in &batch.chunks {
            let own = rows.start.max(chunk.first_row)..rows.end.min(chunk.first_row + chunk.tokens);
            if own.is_empty() {
                continue;
            }
            let count = (chunk.start + own.end - chunk.first_row) / self.shape.ratio;
            // A context that is selected whole gets empty grids, so that start-up learns of these kernels from any chunk.
            let [tiles, sms] =
                if count > self.shape.top_k { [count.div_ceil(TILE_KEYS), queue.card.sms] } else { [0; 2] };
            let kernel = Kernel::new("attention/indexer_quantise.cu").with("RATIO", self.shape.ratio);
            let launch = kernel.launch([tiles, 1, 1], 4 * TILE_KEYS).ptr(self.keys.0).value(self.keys.1);
            queue.push(launch.int(chunk.slot).int(count).ptr(keys).ptr(scales));
            let scores = (scores.add::<u32>((own.start - rows.start) * stride), stride);
            let launch = self.scores_by_wgmma(batch, sms, true, true);
            queue.push(self.with_operands(launch, batch, own, keys, scores).ptr(scales));
        }
    }

    fn with_operands(
        &self,
        launch: Launch,
        batch: &Batch,
        rows: Range<usize>,
        keys: Ptr,
        (scores, stride): (Ptr, usize),
    ) -> Launch {
        let [queries, head_weights] = [self.queries, self.head_weights].map(|all| all.skip(rows.start).strided());
        let launch = launch.value(BatchParams::of(&batch.as_decodes(rows))).value(queries).value(head_weights);
        launch.ptr(keys).value(self.keys.1).ptr(scores).int(stride)
    }

    fn scores_kernel(&self, file: &'static str, batch: &Batch) -> Kernel {
        let kernel = self.shape.specialise(Kernel::new(file)).with("HEADS", self.head_weights.width);
        let kernel = kernel.flag("INTERLEAVED", self.interleaved).with("FIRST_ROTARY", self.first_rotary);
        kernel.with("ROPE_PAIRS", batch.rope_pairs)
    }

    fn scores_by_wgmma(&self, batch: &Batch, sms: usize, folds: bool, is_int8: bool) -> Launch {
        const STAGES: usize = 4;
        const UNFOLDED_BLOCKS_PER_SM: usize = 2;
        const WIDEST_MMA: usize = 256;
        const MOST_GROUP_ROWS: usize = 8;
        let heads = self.head_weights.width.next_power_of_two();
        let (warpgroups, group_rows, blocks) = if folds {
            (2, MOST_GROUP_ROWS.min(WIDEST_MMA / heads), sms)
        } else {
            (1, 1, UNFOLDED_BLOCKS_PER_SM * sms)
        };
        let kernel = self.scores_kernel("attention/indexer_scores_wgmma.cu", batch).with("PADDED_HEADS", heads);
        let kernel = kernel.with("WARPGROUPS", warpgroups).with("GROUP_ROWS", group_rows).with("STAGES", STAGES);
        let head_bytes = if is_int8 { INDEX_HEAD_DIM } else { INDEX_TOKEN_BYTES };
        let shared_bytes = (STAGES * TILE_KEYS + warpgroups * group_rows * heads) * head_bytes;
        kernel.flag("INT8", is_int8).launch([blocks, 1, 1], 128 * (warpgroups + 1)).shared(shared_bytes)
    }

    fn top_k(&self, rows: usize, is_decode: bool) -> Launch {
        /// A decode row gets all of an SM. A prompt's rows share one, so that one reads while another waits.
        const DECODE_THREADS: usize = 1024;
        const PREFILL_THREADS: usize = 512;
        /// A shortlist's room for tokens that then lose.
        const SPARE_PLACES: usize = 2048;
        let threads = if is_decode { DECODE_THREADS } else { PREFILL_THREADS };
        let places = (self.shape.top_k + SPARE_PLACES).next_multiple_of(threads);
        let kernel = self.shape.specialise(Kernel::new("attention/indexer_top_k.cu")).with("THREADS", threads);
        kernel.with("PLACES", places).launch([rows, 1, 1], threads).shared(places * size_of::<i32>())
    }
}
