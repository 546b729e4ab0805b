//! Which prefill chunks attend on the decode kernels.

use crate::{Constant, Plan};

/// Decides for each chunk of a step in turn.
#[derive(Clone, Copy, Debug)]
pub struct ShortPrefills {
    /// A chunk of at most this many tokens always does, since a prefill tile would be mostly empty.
    pub tokens: usize,
    /// One of at most this many does after a long context, which MLA's prefill would first have to expand.
    pub absorbed_tokens: usize,
}

impl ShortPrefills {
    /// Expanding a shorter context costs less than absorbing the chunk's queries.
    pub const ABSORBED_CONTEXT: usize = 2048;
    /// No chunk is absorbed past this many decode rows, each of which needs room for a partial result.
    const MOST_ROWS: usize = 1024;

    pub fn of(plan: &Plan) -> Self {
        let absorbs = !plan.batch_invariant && plan.attention.iter().all(|planned| planned.problem.has_wgmma());
        Self {
            tokens: plan.constants[Constant::ShortPrefillTokens],
            absorbed_tokens: if absorbs { plan.constants[Constant::AbsorbedPrefillTokens] } else { 0 },
        }
    }

    /// Whether `tokens` new tokens after `cached` ones join the `rows` decode rows that the step has so far.
    pub fn takes(self, cached: usize, tokens: usize, rows: usize) -> bool {
        let is_absorbed = tokens <= self.absorbed_tokens && cached >= Self::ABSORBED_CONTEXT;
        tokens <= self.tokens || is_absorbed && rows + tokens <= Self::MOST_ROWS
    }
}
