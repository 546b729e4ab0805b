//! Batch-invariant attention: a token's result has the same bits in any batch.
//!
//! Every row, a prompt's too, attends as a decode row does, over a context that is split by its own length alone. All
//! of its context comes from the KV cache, so it makes no difference which step stored that.

use std::ops::Range;

use octavo_ops::{Gqa, Mla};

use super::decode::{self, MAX_ROW_SPLITS, ROW_SPLIT_TOKENS, SplitSchedule};
use super::{AttentionConfig, GqaOperands, KV_LORA_RANK, MlaOperands, prefill};
use crate::ops::batch::{Batch, groups};
use crate::ops::queue::Queue;

pub(super) fn gqa(queue: &mut Queue, config: AttentionConfig, batch: &Batch, op: &Gqa, operands: GqaOperands) {
    prefill::gqa_store_kv(queue, config, &Batch { decodes: 0, ..batch.clone() }, op, operands);
    for (rows, schedule) in row_groups(config, batch, op.heads * op.head_dim) {
        let queries = operands.queries.skip(rows.start);
        let output = operands.output.skip(rows.start);
        let batch = batch.as_decodes(rows);
        let operands = GqaOperands { queries, output, ..operands };
        queue.scope(|queue| decode::gqa(queue, config, schedule, &batch, op, operands));
    }
}

/// MLA's decode kernels append each group of rows to the KV cache before it attends.
pub(super) fn mla(queue: &mut Queue, config: AttentionConfig, batch: &Batch, op: &Mla, operands: MlaOperands) {
    for (rows, schedule) in row_groups(config, batch, op.heads * KV_LORA_RANK) {
        let operands = operands.skip(rows.start);
        let batch = batch.as_decodes(rows);
        queue.scope(|queue| decode::mla(queue, config, schedule, &batch, op, operands));
    }
}

/// Groups as many rows as have room for their partial results, each of `width` values. Decode rows go apart from the
/// prefill chunks: the host knows the chunks' positions, and launches no blocks that would have nothing to do.
pub(super) fn row_groups(
    config: AttentionConfig,
    batch: &Batch,
    width: usize,
) -> impl Iterator<Item = (Range<usize>, SplitSchedule)> {
    let size = config.scratch_limit / (MAX_ROW_SPLITS * width * size_of::<u16>());
    let decodes = groups(0..batch.decodes, size).map(|rows| (rows, SplitSchedule::ByRow { splits: MAX_ROW_SPLITS }));
    decodes.chain(groups(batch.decodes..batch.tokens, size).map(|rows| {
        let begun = batch.chunks.iter().filter(|it| it.first_row < rows.end && rows.start < it.first_row + it.tokens);
        let longest = begun.map(|chunk| chunk.start + chunk.tokens.min(rows.end - chunk.first_row)).max().unwrap_or(1);
        (rows, SplitSchedule::ByRow { splits: longest.div_ceil(ROW_SPLIT_TOKENS).min(MAX_ROW_SPLITS) })
    }))
}
