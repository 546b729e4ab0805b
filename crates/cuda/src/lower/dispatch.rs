//! An MoE layer under data parallelism: this rank's experts serve the rows of all ranks, a piece at a time.

use octavo_ops::{Experts, Mlp};
use octavo_resolver::GemmProblem;

use super::LoweredModel;
use crate::ops::comm::Piece;
use crate::ops::gemm;
use crate::ops::moe::Router;
use crate::ops::queue::Queue;
use crate::ops::tensor::{Input, Rows};

impl LoweredModel {
    /// Fills the operation's output for this rank's `own` rows, of which there may be none. `dp_tokens` has the number
    /// of rows of each rank. The `shared` experts run while the first tokens travel.
    pub(super) fn dispatched_experts(
        &self,
        queue: &mut Queue,
        (op, shared): (&Experts, Option<&Mlp>),
        mut own: Input,
        router: &Router,
        dp_tokens: &[usize],
    ) {
        let group = self.group.expect("data-parallel ranks are a group");
        let weights = self.weights.experts(op);
        let pieces = Piece::cut(dp_tokens, self.step_tokens);
        let choice = |piece: &Piece| self.plan.choice(&GemmProblem::experts(&self.program, op), piece.total());
        let wants_fp8 =
            |piece: &Piece| choice(piece).backend.rounds_to_fp8(&self.plan.card, weights.gate_up.matrix.format);
        if own.fp8.is_none() && pieces.iter().any(wants_fp8) {
            own.fp8 = Some(if own.tokens > 0 {
                gemm::tiled::quantise(queue, own)
            } else {
                queue.scratch_fp8(0, own.rows.width)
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
            dispatch.combine(queue, &router, partial, shared_output, self.rows(op.output));
            queue.release_scratch(mark);
        }
    }

    fn whole_mlp(&self, queue: &mut Queue, op: &Mlp, input: Input) -> Rows {
        let choice = self.plan.choice(&GemmProblem::mlp(&self.program, op), input.tokens);
        gemm::mlp(queue, choice, input, self.weights.matrix(op.gate_up), self.weights.matrix(op.down)).partial.rows
    }
}
