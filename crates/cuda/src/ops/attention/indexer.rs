//! The indexer's scores and top-k, which fill each row's list of the KV that it attends to.

use std::ops::Range;

use super::params::{BatchParams, PagedPlane};
use crate::driver::{Kernel, Ptr};
use crate::ops::batch::{Batch, PAGE_TOKENS};
use crate::ops::queue::Queue;
use crate::ops::tensor::Rows;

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
        context / shape.ratio * size_of::<f32>()
    }

    /// Selects for `rows` of the batch, whose contexts are at most `context` long, into `int [rows, list_stride]`.
    pub(super) fn queue(
        &self,
        queue: &mut Queue,
        batch: &Batch,
        (rows, context): (Range<usize>, usize),
        (lists, list_stride): (Ptr, usize),
    ) {
        const WARPS: usize = 4;
        /// Decode rows' contexts are uneven, and even the longest must spread over many SMs.
        const MIN_DECODE_SPLITS: usize = 64;
        let keys = context / self.shape.ratio;
        let min_splits = if rows.start < batch.decodes { MIN_DECODE_SPLITS } else { 1 };
        let splits = (2 * WARPS * queue.card.sms).div_ceil(rows.len()).max(min_splits).min(keys / PAGE_TOKENS + 1);
        let params = BatchParams::of(&batch.as_decodes(rows.clone()));
        let scores = queue.scratch::<f32>(rows.len() * keys);

        let kernel =
            self.shape.specialise(Kernel::new("attention/indexer_scores.cu")).with("HEADS", self.head_weights.width);
        let kernel = kernel.flag("INTERLEAVED", self.interleaved).with("FIRST_ROTARY", self.first_rotary);
        let launch = kernel
            .with("ROPE_PAIRS", batch.rope_pairs)
            .launch([(rows.len() * splits).div_ceil(WARPS), 1, 1], 32 * WARPS);
        let [queries, head_weights] = [self.queries, self.head_weights].map(|all| all.skip(rows.start).strided());
        let launch = launch.value(params).value(queries).value(head_weights).ptr(self.keys.0).value(self.keys.1);
        queue.push(launch.ptr(scores).int(keys).int(splits));

        let launch = self.shape.specialise(Kernel::new("attention/indexer_top_k.cu")).launch([rows.len(), 1, 1], 1024);
        queue.push(launch.value(params).ptr(scores).int(keys).value(self.kv).ptr(lists).int(list_stride));
    }
}
