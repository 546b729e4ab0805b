//! The seam between the scheduler and a device.
//!
//! A running sequence holds a *slot*. The device keeps each slot's length, last token, drafts, page table and
//! penalty counts, so a step can be planned before the previous one's tokens have reached the host.

use std::sync::Arc;
use std::time::Duration;

use crate::sampling::{Logprobs, Sampling, Token, TokenId, TokenMask};

/// The most steps that are submitted and not yet collected: the scheduler plans one while the device runs another.
pub const STEPS_IN_FLIGHT: usize = 2;

/// What a device has room for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    pub pages: usize,
    pub page_tokens: usize,
    pub max_num_seqs: usize,
    /// Tokens in one step. A decode row counts as `1 + draft_tokens`.
    pub step_tokens: usize,
    /// Prompt and output together.
    pub context_tokens: usize,
    /// The width of the logits.
    pub vocabulary: usize,
    /// Drafts verified by each decode row. With `n` of them, a row that ends at position `p` may also write the
    /// KV of the next `n` positions, even past `context_tokens`, and its page table must cover them.
    pub draft_tokens: usize,
}

impl Capacity {
    /// The page table of a sequence of `tokens`, with room for the drafts that a row verifies and for those that it
    /// makes. No table is longer than that of `context_tokens`.
    pub fn pages_for(&self, tokens: usize) -> usize {
        (tokens + 2 * self.draft_tokens).div_ceil(self.page_tokens)
    }

    /// Cuts the context down to what the pages hold, so that a sequence that runs alone can always finish.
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
            let (step, drafts) = (self.step_tokens, self.draft_tokens);
            return Err(DeviceError(format!("a step of {step} tokens cannot hold one token and its {drafts} drafts")));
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

/// The device can no longer be used.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub String);

#[derive(Clone, Debug, Default)]
pub struct Step {
    /// Applied before the rows run.
    pub admitted: Vec<Admission>,
    /// At least one, and at most one for a slot.
    pub rows: Vec<Row>,
}

/// Gives a slot to a new or resumed sequence, and empties its page table. Its first row is a [`Work::Prefill`].
#[derive(Clone, Debug)]
pub struct Admission {
    pub slot: usize,
    /// The prompt, then whatever was generated before a preemption. Penalties count these.
    pub tokens: Arc<[TokenId]>,
    pub prompt_len: usize,
    pub sampling: Arc<Sampling>,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub slot: usize,
    /// Appended to the slot's page table.
    pub new_pages: Vec<u32>,
    pub work: Work,
    /// Limits the token that this row samples. A masked row accepts no drafts.
    pub mask: Option<TokenMask>,
}

#[derive(Clone, Debug)]
pub enum Work {
    /// Tokens that the host knows.
    Prefill {
        /// The position of the first of `tokens`.
        start: usize,
        tokens: Vec<TokenId>,
        /// The known token that follows them. With none, the row samples one.
        next: Option<TokenId>,
        /// Score each following known token (`tokens[1..]`, then `next`) with this many alternatives.
        score: Option<usize>,
    },
    /// The token that the slot sampled last, and its drafts, at the position that the device holds.
    Decode {
        /// The latest position at which that token can be; exact without drafts.
        max_position: usize,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RowOutput {
    /// None from an unfinished prefill; otherwise one, and one more for each accepted draft.
    pub sampled: Vec<Token>,
    /// One for each scored prompt token.
    pub scores: Vec<Logprobs>,
    /// The row's logits held a NaN or an infinity, or nothing was allowed, so its output means nothing.
    pub not_finite: bool,
}
