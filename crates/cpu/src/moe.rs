//! An MoE layer, on a rank's own rows or, with data parallelism, on those of all ranks.

use candle_core::{Result, Tensor};
use octavo_ops::{Experts, Rank};
use octavo_protocol::TokenId;

use crate::gemm::PackedMatrix;
use crate::group::Group;
use crate::kernels::elementwise::add_weighted;
use crate::mlp::{FeedForward, route};
use crate::rows::{RowSlices, tensor_from_rows};

pub(crate) struct MoeLayer<'a> {
    pub(crate) op: &'a Experts,
    pub(crate) router: &'a PackedMatrix,
    pub(crate) bias: Option<&'a [f32]>,
    pub(crate) hash_table: Option<&'a [f32]>,
    pub(crate) experts: FeedForward<'a>,
}

impl MoeLayer<'_> {
    /// This rank's partial sum for its own rows, of which there may be none.
    pub(crate) fn apply(
        &self,
        group: &Group,
        tokens: &[TokenId],
        input: &Tensor,
        shared_output: Option<Tensor>,
    ) -> Result<Tensor> {
        let top_k = self.op.routing.top_k;
        // A token's listed experts travel in its row.
        let rows = &match self.hash_table {
            Some(table) => {
                let listed = |row: usize, into: &mut [f32]| {
                    into.copy_from_slice(&table[tokens[row] as usize * top_k..][..top_k])
                };
                Tensor::cat(&[input, &tensor_from_rows(tokens.len(), top_k, listed)?], 1)?.contiguous()?
            }
            None => input.clone(),
        };
        match shared_output {
            _ if group.mesh.dp > 1 => self.dispatch(group, rows, shared_output),
            Some(shared) => self.held_experts(rows)? + shared,
            None => self.held_experts(rows),
        }
    }

    fn held_experts(&self, rows: &Tensor) -> Result<Tensor> {
        let input = &rows.narrow(1, 0, self.op.input.width)?;
        let listed = self.hash_table.map(|_| rows.narrow(1, self.op.input.width, self.op.routing.top_k)).transpose()?;
        let choices = route(self.experts.arithmetic, self.op, self.router, self.bias, input, listed.as_ref())?;
        self.experts.moe(self.op, input, &choices)
    }

    /// A row's terms are added in the order of the ranks, and the shared experts last, so its bits do not depend on
    /// which rank dispatches it.
    fn dispatch(&self, group: &Group, input: &Tensor, shared_output: Option<Tensor>) -> Result<Tensor> {
        let (rows, hidden) = (input.dim(0)?, self.op.input.width);
        let Rank { index, count } = group.mesh.tp_rank(group.rank);
        let share = rows * index / count..rows * (index + 1) / count;
        let own = input.narrow(0, share.start, share.len())?;
        let by_rank = group.gather_all(&own)?;
        let first_own: usize = by_rank[..group.rank].iter().map(|rows| rows.dims()[0]).sum();
        let busy = Vec::from_iter(by_rank.iter().filter(|rows| rows.elem_count() > 0));
        if busy.is_empty() {
            return input.narrow(1, 0, hidden);
        }

        let partials = group.gather_all(&self.held_experts(&Tensor::cat(&busy, 0)?)?)?;
        let routed = partials.iter().map(|partial| partial.narrow(0, first_own, share.len()));
        let shared = shared_output.map(|shared| shared.narrow(0, share.start, share.len()));
        let terms: Vec<_> = routed.chain(shared).collect::<Result<_>>()?;
        let terms: Vec<RowSlices<'_>> = terms.iter().map(RowSlices::of).collect::<Result<_>>()?;
        tensor_from_rows(rows, hidden, |row, sums| {
            if share.contains(&row) {
                terms.iter().for_each(|term| add_weighted(sums, 1.0, term.row(row - share.start)));
            }
        })
    }
}
