//! Takes a batch's last chunk through some of the layers, and its other rows through all.
//!
//! Here a layer ends with its attention, and the last one with the model. No fusion spans that point, and only two bf16
//! activations cross it, so a pause changes no bit.

use std::ops::Range;

use octavo_ops::{Columns, Op, Program};

use super::LoweredModel;
use super::pass::Pass;
use crate::driver::Memory;
use crate::error::Result;
use crate::ops::batch::Batch;
use crate::ops::queue::Queue;
use crate::ops::step::gather_rows;
use crate::ops::tensor::Rows;

/// The program's layers, if a chunk can be paused between them. Only MLA that expands its context gains by that.
/// Data-parallel ranks meet in every layer, so they would have to pause together.
pub(crate) fn pausable_layers(program: &Program) -> Option<usize> {
    let attentions = || program.ops.iter().filter(|op| op.kv_cache().is_some());
    let expands = attentions().all(|op| matches!(op, Op::Mla(op) if op.sparse.is_none()));
    Some(attentions().count()).filter(|&layers| expands && layers > 1 && program.mesh.dp == 1)
}

/// Keeps a paused chunk's activations from one step to the next.
pub(crate) struct Parking {
    residual: Parked,
    attended: Parked,
}

#[derive(Clone, Copy)]
struct Parked {
    columns: Columns,
    copy: Rows,
}

impl Parking {
    /// For a program with [`pausable_layers`], all of which use the same buffers.
    pub(crate) fn new(memory: &mut Memory, program: &Program, tokens: usize) -> Result<Self> {
        let residual =
            program.ops.iter().find_map(|op| if let Op::AddNorm(op) = op { Some(op.residual) } else { None });
        let attended = program.ops.iter().find(|op| op.kv_cache().is_some()).map(Op::output);
        let mut park = |columns: Option<Columns>| -> Result<_> {
            let columns = columns.expect("a layer has attention and a residual");
            let start = memory.allocate(tokens * columns.width * size_of::<u16>())?;
            Ok(Parked { columns, copy: Rows::packed(start, columns.width) })
        };
        Ok(Self { residual: park(residual)?, attended: park(attended)? })
    }
}

impl LoweredModel {
    /// As [`Self::forward`], but the last chunk goes through only these `layers`, from the parking or into it.
    pub(crate) fn forward_layered(&self, queue: &mut Queue, batch: &Batch, layers: Range<usize>, parking: &Parking) {
        let starts = self.layer_starts();
        let (start, end, all) = (starts[layers.start], starts[layers.end], self.program.ops.len());
        let others = batch.without_last_chunk();
        let chunk_tokens = batch.tokens - others.tokens;
        let copies =
            [parking.residual, parking.attended].map(|it| (self.rows(it.columns).skip(others.tokens), it.copy));

        self.run_part(queue, &others, 0..start, parking);
        if start > 0 {
            copies.iter().for_each(|&(rows, copy)| gather_rows(queue, copy, None, rows, chunk_tokens));
        }
        self.run_part(queue, batch, start..end, parking);
        if end < all {
            copies.iter().for_each(|&(rows, copy)| gather_rows(queue, rows, None, copy, chunk_tokens));
        }
        self.run_part(queue, &others, end..all, parking);
    }

    /// The index of each layer's first operation, and then the number of operations.
    fn layer_starts(&self) -> Vec<usize> {
        let ops = &self.program.ops;
        let mut starts =
            Vec::from_iter((0..ops.len()).filter(|&index| index == 0 || ops[index - 1].kv_cache().is_some()));
        *starts.last_mut().expect("a model has operations") = ops.len();
        starts
    }

    fn run_part(&self, queue: &mut Queue, batch: &Batch, part: Range<usize>, parking: &Parking) {
        if batch.tokens == 0 || part.is_empty() {
            return;
        }
        let left = self.program.ops.len() - part.end;
        // Kernels load the residual ahead of their inputs, and it may have just been copied.
        queue.keep_next_in_order();
        queue.scope(|queue| {
            let mut pass = Pass::new(self, queue, batch);
            pass.run_all_but(&self.program.ops[part.start..], left);
            if left > 0 {
                pass.gather_shares(parking.residual.columns);
            }
        });
    }
}
