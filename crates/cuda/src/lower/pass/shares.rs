//! Sequence parallelism. In a large step each tensor-parallel rank sums, adds and norms only its share of the tokens,
//! and the ranks then exchange the smallest form that the next operations can read.

use octavo_ops::{AddNorm, Columns, Op};
use octavo_resolver::Constant;

use super::Pass;
use crate::lower::LoweredModel;
use crate::ops::batch::Batch;
use crate::ops::comm::{GatheredRows, RankGroup, Shares};
use crate::ops::tensor::PartialSum;

/// NCCL would need both an all-reduce and an all-gather. Data-parallel ranks divide their tokens for a dispatch instead.
pub(super) fn of_pass(model: &LoweredModel, batch: &Batch) -> Option<(RankGroup, Shares)> {
    let group = model.tp_group().filter(|group| group.peers.is_some() && model.program.mesh.dp == 1)?;
    let is_large = batch.tokens > model.plan.constants[Constant::SharesAboveTokens];
    is_large.then(|| (group, Shares::of_tokens(group.shape.rank, batch.tokens)))
}

impl Pass<'_, '_> {
    /// Gives every rank the whole residual, for a pass over other rows, whose shares will differ.
    pub(in crate::lower) fn gather_shares(&mut self, residual: Columns) {
        if let Some((group, shares)) = self.shares {
            group.all_gather_rows(self.queue, GatheredRows::bf16(self.model.rows(residual)), shares);
        }
    }

    pub(super) fn complete_share<'o>(
        &mut self,
        (group, shares): (RankGroup, Shares),
        partial: PartialSum,
        op: &AddNorm,
        rest: &'o [Op],
    ) -> &'o [Op] {
        let (readers, later) =
            rest.split_at(rest.iter().take_while(|it| it.inputs().first() == Some(&op.output)).count());
        let is_read_later = self.is_read_later(op.output, later);
        let projection = |reader: &'o Op| match reader {
            Op::Linear(linear) if linear.is_replicated && linear.output.width.is_multiple_of(8) => Some(linear),
            _ => None,
        };
        let projections: Option<Vec<_>> = readers.iter().map(projection).collect();
        if let Some(projections) = projections.filter(|_| !is_read_later) {
            self.taken = shares;
            let norm = self.add_norm(partial, op, rest);
            group.reduce_scatter_add_norm(self.queue, norm, shares);
            for projection in projections {
                self.project(projection.input, None, projection);
                group.all_gather_rows(self.queue, GatheredRows::bf16(self.model.rows(projection.output)), shares);
            }
            self.taken = Shares::undivided(self.batch.tokens);
            return later;
        }

        let norm = self.add_norm(partial, op, rest);
        group.reduce_scatter_add_norm(self.queue, norm, shares);
        // The FP8 copy goes to the first reader, and from shared experts on to the routed. A router reads only a share.
        let takes_the_copy = |(index, reader): (usize, &Op)| {
            (index == 0 || matches!(reader, Op::Experts(_))) && self.wants_fp8(reader, op.output)
        };
        let needs_bf16 = is_read_later || !readers.iter().enumerate().all(takes_the_copy);
        let bf16 = norm.output.filter(|_| needs_bf16).map(GatheredRows::bf16);
        for rows in norm.fp8_output.map(GatheredRows::fp8).into_iter().chain(bf16) {
            group.all_gather_rows(self.queue, rows, shares);
        }
        rest
    }
}
