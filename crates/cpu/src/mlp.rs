//! Dense MLPs and mixtures of experts (MoE).

use candle_core::{Result, Tensor};
use octavo_ops::{Experts, Glu, reference};
use rayon::prelude::*;

use crate::gemm::{Arithmetic, ExpertBatch, PackedMatrix};
use crate::kernels::elementwise::{add_weighted, glu};
use crate::rows::{RowSlices, tensor_from_rows};

/// Routing one token takes about a microsecond.
const TOKENS_PER_TASK: usize = 16;
/// Experts go through both GEMMs in bundles of about this many rows, so that what lies between stays in cache.
const BUNDLE_ROWS: usize = 32;

pub(crate) struct FeedForward<'a> {
    pub(crate) arithmetic: Arithmetic,
    pub(crate) gate_up: &'a PackedMatrix,
    pub(crate) glu: Glu,
    pub(crate) down: &'a PackedMatrix,
}

impl FeedForward<'_> {
    pub(crate) fn dense(&self, input: &Tensor) -> Result<Tensor> {
        self.apply(input, vec![ExpertBatch { expert: 0, rows: (0..input.dim(0)?).collect() }])
    }

    /// Each token's weighted sum over those of its `choices` that this rank holds, and the shared experts.
    pub(crate) fn moe(&self, op: &Experts, input: &Tensor, choices: &[Vec<(usize, f32)>]) -> Result<Tensor> {
        let mut batches: Vec<_> =
            (0..self.down.shape.experts).map(|expert| ExpertBatch { expert, rows: Vec::new() }).collect();
        // For each token's terms: a local expert, the token's place in that expert's batch, and a weight.
        let mut terms = vec![Vec::new(); choices.len()];
        for (token, choices) in choices.iter().enumerate() {
            let held = choices.iter().filter(|(expert, _)| op.local_experts.contains(expert));
            let shared = (0..op.shared).map(|index| (op.local_experts.len() + index, 1.0));
            for (expert, weight) in
                held.map(|&(expert, weight)| (expert - op.local_experts.start, weight)).chain(shared)
            {
                terms[token].push((expert, batches[expert].rows.len(), weight));
                batches[expert].rows.push(token);
            }
        }
        let (bundles, starts) = bundle(batches);
        let bundles = bundles.into_par_iter().with_max_len(1);
        let outputs: Vec<Tensor> = bundles.map(|batches| self.apply(input, batches)).collect::<Result<_>>()?;
        let outputs: Vec<RowSlices<'_>> = outputs.iter().map(RowSlices::of).collect::<Result<_>>()?;
        tensor_from_rows(choices.len(), self.down.shape.rows, |token, sums| {
            for &(expert, place, weight) in &terms[token] {
                let (bundle, first_row) = starts[expert];
                add_weighted(sums, weight, outputs[bundle].row(first_row + place));
            }
        })
    }

    /// Each batch through its expert's MLP, with the outputs one below another.
    fn apply(&self, input: &Tensor, mut batches: Vec<ExpertBatch>) -> Result<Tensor> {
        let gate_up = self.gate_up.apply_batches(self.arithmetic, input, &batches)?;
        let gate_up = RowSlices::of(&gate_up)?;
        let inner = tensor_from_rows(gate_up.count, gate_up.width / 2, |index, output| {
            glu(self.arithmetic.isa, self.glu, gate_up.row(index), output);
        })?;
        batches.iter_mut().flat_map(|batch| &mut batch.rows).enumerate().for_each(|(index, row)| *row = index);
        self.down.apply_batches(self.arithmetic, &inner, &batches)
    }
}

/// Each token's experts and their weights. The router's input is never rounded: a near tie decides which experts run.
/// Under hash routing, `listed` has each token's experts.
pub(crate) fn route(
    arithmetic: Arithmetic,
    op: &Experts,
    router: &PackedMatrix,
    bias: Option<&[f32]>,
    input: &Tensor,
    listed: Option<&Tensor>,
) -> Result<Vec<Vec<(usize, f32)>>> {
    let logits = router.apply(arithmetic.exact(), input)?;
    let logits = RowSlices::of(&logits)?;
    let tokens = (0..logits.count).into_par_iter().with_min_len(TOKENS_PER_TASK);
    let listed = listed.map(RowSlices::of).transpose()?;
    let of_token = |token| match &listed {
        Some(listed) => {
            reference::route(&op.routing, &reference::hashed_logits(logits.row(token), listed.row(token)), None)
        }
        None => reference::route(&op.routing, logits.row(token), bias),
    };
    Ok(tokens.map(of_token).collect())
}

/// Gathers consecutive batches into bundles, and gives each batch's bundle and its first row there.
fn bundle(batches: Vec<ExpertBatch>) -> (Vec<Vec<ExpertBatch>>, Vec<(usize, usize)>) {
    let mut bundles = Vec::new();
    let mut starts = Vec::new();
    let mut open = Vec::new();
    let mut rows = 0;
    for batch in batches {
        if rows >= BUNDLE_ROWS && !batch.rows.is_empty() {
            bundles.push(std::mem::take(&mut open));
            rows = 0;
        }
        starts.push((bundles.len(), rows));
        rows += batch.rows.len();
        open.push(batch);
    }
    bundles.push(open);
    (bundles, starts)
}
