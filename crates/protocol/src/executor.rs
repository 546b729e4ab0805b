//! The seam between the scheduler and a device.
//!
//! A running sequence holds a *slot*. The device keeps each slot's length, last token, drafts, block table and
//! penalty counts, so a step can be planned before the previous one's tokens have reached the host.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::sampling::{Logprobs, Sampling, Token, TokenId, TokenMask};

/// The most steps that are submitted and not yet collected: the scheduler plans one while the device runs another.
pub const STEPS_IN_FLIGHT: usize = 2;

/// What a device has room for.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Capacity {
    /// The size of the KV cache, in pages (vLLM's blocks) of `page_tokens` each.
    pub pages: usize,
    pub page_tokens: usize,
    pub max_num_seqs: usize,
    /// Tokens in one step. A decode row counts as `1 + draft_tokens`.
    pub step_tokens: usize,
    /// The longest sequence, counting both prompt and output.
    pub context_tokens: usize,
    /// The width of the logits.
    pub vocabulary: usize,
    /// MTP drafts verified by each decode row. With `n` of them, a row that ends at position `p` may also write the
    /// KV of the next `n` positions, even past `context_tokens`, and its block table must cover them.
    pub draft_tokens: usize,
}

impl Capacity {
    /// The length of the block table of a sequence of `tokens`, with room for the drafts that a row verifies and for
    /// those that it makes. No table is longer than that of `context_tokens`.
    pub fn pages_for(&self, tokens: usize) -> usize {
        (tokens + 2 * self.draft_tokens).div_ceil(self.page_tokens)
    }

    /// Shortens the context to what the KV cache holds, so that a sequence that runs alone can always finish.
    pub fn usable(self) -> Result<Self, DeviceError> {
        let kv_tokens = self.pages * self.page_tokens;
        let context_tokens = self.context_tokens.min(kv_tokens.saturating_sub(2 * self.draft_tokens));
        if context_tokens == 0 || self.max_num_seqs == 0 {
            return Err(DeviceError(format!(
                "{} slots and a KV cache of {kv_tokens} tokens fit no request",
                self.max_num_seqs
            )));
        }
        if self.step_tokens <= self.draft_tokens {
            let Self { step_tokens, draft_tokens, .. } = self;
            return Err(DeviceError(format!(
                "a step of {step_tokens} tokens cannot hold one token and its {draft_tokens} drafts"
            )));
        }
        Ok(Self { context_tokens, ..self })
    }
}

/// Runs steps in the order submitted. At most [`STEPS_IN_FLIGHT`] are in flight.
pub trait Executor {
    fn capacity(&self) -> Capacity;

    /// Starts a step and returns without waiting for it.
    fn submit(&mut self, step: &Step) -> Result<(), DeviceError>;

    /// Waits for the oldest step in flight, and gives one output for each of its rows.
    fn collect(&mut self, deadline: Duration) -> Result<Vec<RowOutput>, DeviceError>;
}

impl<E: Executor + ?Sized> Executor for Box<E> {
    fn capacity(&self) -> Capacity {
        E::capacity(self)
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        E::submit(self, step)
    }

    fn collect(&mut self, deadline: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        E::collect(self, deadline)
    }
}

/// The device can no longer be used.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub String);

/// One forward pass of continuous batching, in which prefill chunks and decodes run together.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Step {
    /// Applied before the rows run.
    pub admitted: Vec<Admission>,
    /// A step has at least one row, and no two of its rows share a slot.
    pub rows: Vec<Row>,
}

/// Gives a slot to a new or resumed sequence, and empties its block table. The sequence's first row is a
/// [`Work::Prefill`].
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Admission {
    pub slot: usize,
    /// The prompt, then whatever was generated before a preemption. Penalties count these.
    pub tokens: Arc<[TokenId]>,
    pub prompt_len: usize,
    pub sampling: Arc<Sampling>,
}

/// One sequence's part of a step.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Row {
    pub slot: usize,
    /// Appended to the slot's block table.
    pub new_pages: Vec<u32>,
    pub work: Work,
    /// Limits the token that this row samples. A masked row accepts no drafts.
    pub mask: Option<TokenMask>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Work {
    /// Tokens that the host knows: a whole prompt, or one chunk of a chunked prefill.
    Prefill {
        /// The position of the first of `tokens`.
        start: usize,
        tokens: Vec<TokenId>,
        /// The known token that follows `tokens`. Without one, the row samples it.
        next: Option<TokenId>,
        /// Score each following known token (`tokens[1..]`, then `next`) with this many alternatives.
        score: Option<usize>,
    },
    /// The token that the slot sampled last, and its drafts, at the position that the device holds.
    Decode {
        /// The latest position at which the slot's last token can be; exact without drafts.
        max_position: usize,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct RowOutput {
    /// Empty for an unfinished prefill. Otherwise one token, and one more for each accepted draft.
    pub sampled: Vec<Token>,
    /// One for each scored prompt token.
    pub scores: Vec<Logprobs>,
    /// The row's logits held a NaN or an infinity, or nothing was allowed, so its output means nothing.
    pub not_finite: bool,
}
