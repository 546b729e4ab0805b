//! Attention whose result for a token has the same bits in any batch.
//!
//! Every row, a prompt's too, attends as a decode row does, over a context that is cut by its own length alone. All of
//! its context comes from the cache, so it makes no difference which step stored that.

use std::ops::Range;

use octavo_ops::{Gqa, Mla};

use super::decode::{self, Cut, MOST_ROW_PARTS, ROW_PART_TOKENS};
use super::{GqaOperands, LATENT, Method, MlaOperands, ROTARY, prefill};
use crate::ops::batch::Batch;
use crate::ops::queue::Queue;

pub(super) fn grouped(queue: &mut Queue, method: Method, batch: &Batch, op: &Gqa, operands: GqaOperands) {
    prefill::store_grouped(queue, method, &Batch { decodes: 0, ..batch.clone() }, op, operands);
    for (rows, cut) in rounds(method, batch, op.heads * op.head_dim) {
        let (queries, output) = (operands.queries.skip(rows.start), operands.output.skip(rows.start));
        let (batch, operands) = (as_decodes(batch, rows, op.head_dim), GqaOperands { queries, output, ..operands });
        queue.scope(|queue| decode::grouped(queue, method, cut, &batch, op, operands));
    }
}

/// Each round stores its own rows before it attends.
pub(super) fn latent(queue: &mut Queue, method: Method, batch: &Batch, op: &Mla, operands: MlaOperands) {
    for (rows, cut) in rounds(method, batch, op.heads * LATENT) {
        let [queries, latent, output] =
            [operands.queries, operands.latent, operands.output].map(|all| all.skip(rows.start));
        let (batch, operands) = (as_decodes(batch, rows, ROTARY), MlaOperands { queries, latent, output, ..operands });
        queue.scope(|queue| decode::latent(queue, method, cut, &batch, op, operands));
    }
}

/// As many rows at a time as have room for their parts, each of `width` values. Decode rows go apart from the chunks,
/// whose positions the host knows: it spares those the blocks that would have nothing to do.
fn rounds(method: Method, batch: &Batch, width: usize) -> impl Iterator<Item = (Range<usize>, Cut)> {
    let size = (method.round_bytes / (MOST_ROW_PARTS * width * size_of::<u16>())).max(1);
    let divided =
        move |rows: Range<usize>| rows.clone().step_by(size).map(move |first| first..rows.end.min(first + size));
    let decodes = divided(0..batch.decodes).map(|rows| (rows, Cut::ByRow { parts: MOST_ROW_PARTS }));
    decodes.chain(divided(batch.decodes..batch.tokens).map(|rows| {
        let begun = batch.chunks.iter().filter(|it| it.first_row < rows.end && rows.start < it.first_row + it.tokens);
        let longest = begun.map(|chunk| chunk.start + chunk.tokens.min(rows.end - chunk.first_row)).max().unwrap_or(1);
        (rows, Cut::ByRow { parts: longest.div_ceil(ROW_PART_TOKENS).min(MOST_ROW_PARTS) })
    }))
}

/// For heads of which `rotated` values turn.
fn as_decodes(batch: &Batch, rows: Range<usize>, rotated: usize) -> Batch {
    let [token_ids, positions, slots, cache_rows] =
        [batch.token_ids, batch.positions, batch.slots, batch.cache_rows].map(|all| all.add::<i32>(rows.start));
    let (tokens, rotations) = (rows.len(), batch.rotations.add::<f32>(rows.start * rotated));
    Batch { tokens, decodes: tokens, chunks: Vec::new(), token_ids, positions, slots, cache_rows, rotations, ..*batch }
}
