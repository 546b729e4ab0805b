//! How many rows every data-parallel rank has in each pass of a step. Each rank works that out from the whole step, so
//! they need no exchange to agree.

use octavo_protocol::{Capacity, Row, Step, Work};

#[derive(Clone, Debug)]
pub(crate) struct StepSizes {
    /// In the model's pass, and in the MTP layer's first.
    pub(crate) tokens: Vec<usize>,
    /// The sequences that sample, which are the rows of the MTP layer's later passes.
    pub(crate) sequences: Vec<usize>,
}

impl StepSizes {
    pub(crate) fn of(step: &Step, capacity: &Capacity) -> Self {
        let mut sizes = Self::of_graph(capacity, 0, 0);
        for Row { slot, work, .. } in &step.rows {
            let (tokens, samples) = match work {
                Work::Decode { .. } => (1 + step.drafts, true),
                Work::Prefill { tokens, next, .. } => (tokens.len(), next.is_none()),
            };
            sizes.tokens[slot / capacity.max_num_seqs] += tokens;
            sizes.sequences[slot / capacity.max_num_seqs] += usize::from(samples);
        }
        sizes
    }

    /// All ranks replay the CUDA graph of the one with the most sequences.
    pub(crate) fn of_graph(capacity: &Capacity, sequences: usize, drafts: usize) -> Self {
        Self {
            tokens: vec![sequences * (1 + drafts); capacity.dp_ranks],
            sequences: vec![sequences; capacity.dp_ranks],
        }
    }
}
