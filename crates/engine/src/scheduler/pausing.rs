//! Layered prefill (arXiv:2510.08055): a chunk that is too slow for one step stays whole, and goes through some of the
//! layers in each of several. Cutting it by tokens would have MLA expand its context again for every cut.

use std::num::NonZero;
use std::ops::Range;

use octavo_protocol::Capacity;

use super::cost::SHORTEST_CHUNK;

/// Expanding this many tokens takes about a tenth of a usual step. After fewer it is better to cut a chunk by tokens.
const LONG_CONTEXT: usize = 8192;

/// Which chunks may be paused between layers.
#[derive(Clone, Copy)]
pub(super) struct Pausing {
    pub(super) layers: usize,
    /// The most that such a chunk goes through in one step, whatever the time.
    pub(super) layers_a_step: usize,
    /// The most tokens that a step holds once it has begun such a chunk. The rest are for streams and short prompts.
    pub(super) step_tokens: usize,
    least_context: usize,
    least_tokens: usize,
}

impl Pausing {
    pub(super) fn of(capacity: &Capacity) -> Option<Self> {
        capacity.pausable_layers.map(|layers| Self {
            layers,
            layers_a_step: layers,
            step_tokens: capacity.most_paused_tokens(),
            least_context: LONG_CONTEXT,
            least_tokens: SHORTEST_CHUNK,
        })
    }

    /// For tests, whose prompts are short and whose steps' times mean nothing.
    pub(super) fn after_every(self, layers: NonZero<usize>) -> Self {
        Self { layers_a_step: layers.get(), least_context: 0, least_tokens: 1, ..self }
    }

    pub(super) fn suits(&self, chunk: &Range<usize>) -> bool {
        chunk.start >= self.least_context && chunk.len() >= self.least_tokens
    }
}

/// A chunk that has yet to go through the `layers` that are left.
#[derive(Clone)]
pub(super) struct PausedChunk {
    pub(super) positions: Range<usize>,
    pub(super) layers: Range<usize>,
}

/// What a step does for a prefill.
pub(super) enum Portion {
    /// Takes its next tokens through the whole model.
    Tokens(usize),
    /// Takes a chunk through this many of the layers that it has left.
    Layers(PausedChunk, usize),
}
