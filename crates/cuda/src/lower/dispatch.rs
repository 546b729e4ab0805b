//! An MoE layer under data parallelism: this rank's experts serve the rows of all ranks, a piece at a time.

use std::ops::Range;

use octavo_ops::{Experts, Mlp};
use octavo_resolver::{GemmProblem, InputFormat};

use super::LoweredModel;
use crate::ops::comm::{Piece, share_of};
use crate::ops::gemm;
use crate::ops::moe::Router;
use crate::ops::queue::Queue;
use crate::ops::step::gather_rows;
use crate::ops::tensor::{Fp8Rows, Input, Logits, Rows};

impl LoweredModel {
    /// Fills the operation's output for this rank's `rows`, of which there may be none. `dp_tokens` has the number of
    /// rows of each data-parallel rank. The `shared` experts run while the first tokens travel.
    pub(super) fn dispatched_experts(
        &self,
        queue: &mut Queue,
        (op, shared): (&Experts, Option<&Mlp>),
        rows: Input,
        router: &Router,
        dp_tokens: &[usize],
    ) {
        let group = self.group.expect("data-parallel ranks are a group");
        let (mut own, router, output) = self.own_share(queue, rows, router, self.rows(op.output));
        let router = &router;
        let weights = self.weights.experts(op);
        let pieces = Piece::cut_shares(dp_tokens, self.program.mesh.tp, self.step_tokens);
        let choice = |piece: &Piece| self.plan.choice(&GemmProblem::experts(&self.program, op), piece.total());
        let matrices = [weights.gate_up.matrix, weights.down.matrix];
        let format = |piece: &Piece| choice(piece).backend.input_format(&self.plan.card, matrices);
        let wants_fp8 = |piece: &Piece| format(piece).is_fp8();
        let is_ue8m0 = pieces.iter().any(|piece| format(piece) == InputFormat::Fp8Ue8m0);
        if own.fp8_copy(is_ue8m0).is_none() && pieces.iter().any(wants_fp8) {
            own.fp8 = Some(if own.tokens > 0 {
                gemm::quantise::fp8(queue, own, is_ue8m0)
            } else {
                Fp8Rows { is_ue8m0, ..queue.scratch_fp8(0, own.rows.width) }
            });
        }
        let mut shared = shared.filter(|_| own.tokens > 0);
        let mut shared_output = None;
        for piece in &pieces {
            let sent = Input { fp8: own.fp8.filter(|_| wants_fp8(piece)), ..own };
            let mut mark = queue.scratch_mark();
            let dispatch = group.dispatch(queue, piece, sent, router);
            if let Some(shared) = shared.take() {
                shared_output = Some(self.whole_mlp(queue, shared, own));
                mark = queue.scratch_mark();
            }
            let (input, router) = dispatch.receive(queue, router);
            let partial = gemm::experts(queue, choice(piece), input, &router, weights).partial;
            dispatch.combine(queue, &router, partial, shared_output, output);
            queue.release_scratch(mark);
        }
    }

    /// Each rank of a tensor-parallel group dispatches a share of its rows. The others' stay zero in the `output`, so the
    /// all-reduce that follows joins the shares.
    fn own_share(&self, queue: &mut Queue, all: Input, router: &Router, output: Rows) -> (Input, Router, Rows) {
        let Some(zeros) = self.zero_row.filter(|_| all.tokens > 0) else { return (all, router.clone(), output) };
        gather_rows(queue, Rows { start: zeros, stride: 0, ..output }, None, output, all.tokens);
        let Range { start, end } = share_of(all.tokens, self.program.mesh.tp_rank(self.program.rank.index));
        let logits = Logits { start: router.logits.start.add::<f32>(start * router.logits.stride), ..router.logits };
        let router = Router { logits, positions: router.positions.add::<i32>(start), ..router.clone() };
        // A share of the FP8 copy's scales would not be aligned for TMA.
        (Input { tokens: end - start, rows: all.rows.skip(start), fp8: None }, router, output.skip(start))
    }

    fn whole_mlp(&self, queue: &mut Queue, op: &Mlp, input: Input) -> Rows {
        let choice = self.plan.choice(&GemmProblem::mlp(&self.program, op), input.tokens);
        gemm::mlp(queue, choice, input, self.weights.mlp(op)).partial.rows
    }
}
