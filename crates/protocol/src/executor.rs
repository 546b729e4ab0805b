//! The seam between the scheduler and a device.
//!
//! A running sequence holds a *slot*. The device keeps each slot's length, last token, drafts, block table and
//! penalty counts, so a step can be planned before the previous one's tokens have reached the host.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::sampling::{Logprobs, Sampling, Token, TokenId, TokenMask};
use crate::transfer::{HostRegion, Transfer, TransferEnd};

/// The most steps that are submitted and not yet collected: the scheduler plans one while the device runs another.
pub const STEPS_IN_FLIGHT: usize = 2;

/// The most drafts that a row can verify.
pub const MAX_DRAFTS: usize = 7;

/// What a device has room for on each of its data-parallel ranks.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Capacity {
    /// Each has pages and [slots](Self::slots) of its own, and all run every step together.
    pub dp_ranks: usize,
    /// The size of the KV cache, in pages (vLLM's blocks) of `page_tokens` each.
    pub pages: usize,
    pub page_tokens: usize,
    /// The size of the host pool, which keeps copies of pages. Zero without offloading.
    pub host_pages: usize,
    pub max_num_seqs: usize,
    /// Tokens in one step. A decode row counts as one and its drafts.
    pub step_tokens: usize,
    /// The longest sequence, counting both prompt and output.
    pub context_tokens: usize,
    /// The width of the logits.
    pub vocabulary: usize,
    /// The most drafts in a step. With `n` of them, a row that ends at position `p` may also write the KV of the next
    /// `n` positions, even past `context_tokens`, and its block table must cover them.
    pub draft_tokens: usize,
    /// How many tokens the layers with a sliding window see, their own included. A sequence then has a second block table
    /// for those layers, with pages from the same pool.
    pub window: Option<usize>,
    /// How many pages the window's table has for the tokens of one page of the other. They follow each other there.
    pub window_parts: usize,
    /// The model's layers, if the device can pause a chunk between any two of them: see [`LayeredChunk`]. None that has
    /// several data-parallel ranks can.
    pub pausable_layers: Option<usize>,
}

impl Capacity {
    /// The slots of one data-parallel rank.
    pub fn slots(&self, dp_rank: usize) -> Range<usize> {
        dp_rank * self.max_num_seqs..(dp_rank + 1) * self.max_num_seqs
    }

    /// The KV cache of all data-parallel ranks together.
    pub fn total_pages(&self) -> usize {
        self.dp_ranks * self.pages
    }

    /// The length of the block table of a sequence of `tokens`, with room for the drafts that a row verifies and for
    /// those that it makes. No table is longer than that of `context_tokens`.
    pub fn pages_for(&self, tokens: usize) -> usize {
        (tokens + 2 * self.draft_tokens).div_ceil(self.page_tokens)
    }

    /// How many pages before a token's own its sliding window can reach into.
    pub fn window_reach(&self) -> Option<usize> {
        self.window.map(|window| (window - 1).div_ceil(self.page_tokens))
    }

    /// The most pages that a sequence holds for its sliding window, which is while it fills every step in flight.
    pub fn max_window_pages(&self) -> usize {
        self.window_reach()
            .map_or(0, |reach| self.window_parts * (reach + 1 + self.pages_for(STEPS_IN_FLIGHT * self.step_tokens)))
    }

    /// The longest [`LayeredChunk`].
    pub fn most_paused_tokens(&self) -> usize {
        self.step_tokens / 2
    }

    /// The numbers of drafts that a step may have, in rising order. They are few, since each needs CUDA graphs.
    pub fn draft_lengths(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        let most = self.draft_tokens;
        std::iter::successors(Some(0), move |&drafts| (drafts < most).then(|| most.min(2 * drafts + 1)))
    }

    /// Shortens the context to what the KV cache holds, so that a sequence that runs alone can always finish.
    pub fn usable(self) -> Result<Self, DeviceError> {
        let pages = self.pages.saturating_sub(self.max_window_pages()).max(self.pages / (1 + self.window_parts));
        let kv_tokens = pages * self.page_tokens;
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

    /// Lets the newest step go on to sample, with the masks of each of its [`Step::awaited`] rows. It is called once for
    /// a step that has such rows, when the step before has been collected.
    fn supply_masks(&mut self, masks: &[RowMasks]) -> Result<(), DeviceError>;

    /// Waits for the oldest step in flight, and gives one output for each of its rows. An executor over some of the
    /// data-parallel ranks gives those of their rows.
    fn collect(&mut self, deadline: Duration) -> Result<Vec<RowOutput>, DeviceError>;

    /// Starts any new `transfers`, and gives those that have ended since the last call. It never waits. An executor over
    /// some of the data-parallel ranks ends the others' transfers at once. Only one with host pages is called.
    fn transfer(&mut self, _transfers: &[Transfer]) -> Result<Vec<TransferEnd>, DeviceError> {
        Err(DeviceError("the device has no host pool".into()))
    }

    /// The host pool's memory in this process, in the order of the ranks.
    fn host_regions(&self) -> Vec<HostRegion> {
        Vec::new()
    }
}

impl<E: Executor + ?Sized> Executor for Box<E> {
    fn capacity(&self) -> Capacity {
        E::capacity(self)
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        E::submit(self, step)
    }

    fn supply_masks(&mut self, masks: &[RowMasks]) -> Result<(), DeviceError> {
        E::supply_masks(self, masks)
    }

    fn collect(&mut self, deadline: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        E::collect(self, deadline)
    }

    fn transfer(&mut self, transfers: &[Transfer]) -> Result<Vec<TransferEnd>, DeviceError> {
        E::transfer(self, transfers)
    }

    fn host_regions(&self) -> Vec<HostRegion> {
        E::host_regions(self)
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
    /// A step has at least one row, and no two of its rows share a slot. They are in the order of their data-parallel
    /// ranks, of which some may have none.
    pub rows: Vec<Row>,
    /// How many drafts each decode row verifies, and how many an MTP layer makes for each row that samples. It is one of
    /// [`Capacity::draft_lengths`]. Where a slot has fewer drafts, the device may make up the rest.
    pub drafts: usize,
    /// The decode rows' drafts, for a model with no MTP layer.
    pub guesses: Vec<Guess>,
    /// The indices of the decode rows whose masks depend on the step before. The model runs without them, and sampling
    /// waits for [`Executor::supply_masks`].
    pub awaited: Vec<usize>,
    pub layered: Option<LayeredChunk>,
}

impl Step {
    /// The part that concerns one data-parallel rank's `slots`, which it numbers from zero, and which of the supplied masks are its own.
    pub fn part(&self, slots: Range<usize>) -> (Cow<'_, Self>, Range<usize>) {
        if slots.start == 0 && self.rows.last().is_none_or(|row| row.slot < slots.end) {
            return (Cow::Borrowed(self), 0..self.awaited.len());
        }
        let own = |slot| slots.contains(&slot).then(|| slot - slots.start);
        let rows_before = |end| self.rows.partition_point(|row| row.slot < end);
        let [first_mask, end_mask] =
            [slots.start, slots.end].map(|end| self.awaited.partition_point(|&row| row < rows_before(end)));
        let admitted = self.admitted.iter().filter_map(|it| own(it.slot).map(|slot| Admission { slot, ..it.clone() }));
        let part = Self {
            admitted: admitted.collect(),
            rows: self.rows.iter().filter_map(|it| own(it.slot).map(|slot| Row { slot, ..it.clone() })).collect(),
            drafts: self.drafts,
            guesses: self
                .guesses
                .iter()
                .filter_map(|it| own(it.slot).map(|slot| Guess { slot, ..it.clone() }))
                .collect(),
            awaited: self.awaited[first_mask..end_mask].iter().map(|row| row - rows_before(slots.start)).collect(),
            layered: self.layered.clone().and_then(|it| own(it.slot).map(|slot| LayeredChunk { slot, ..it })),
        };
        (Cow::Owned(part), first_mask..end_mask)
    }
}

/// A prefill row that goes through only some of the layers, while the step's other rows go through all. Later steps repeat
/// the row with the layers that follow, and it has no output before the last. The device keeps one paused chunk, which is
/// lost when another begins.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LayeredChunk {
    pub slot: usize,
    pub layers: Range<usize>,
}

impl LayeredChunk {
    /// Whether layers are left for a later step.
    pub fn pauses(&self, capacity: &Capacity) -> bool {
        Some(self.layers.end) != capacity.pausable_layers
    }
}

/// What the host expects a sequence's tokens to be. It starts before any that are still being sampled, and the device
/// takes the drafts from wherever the sequence has got to.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Guess {
    pub slot: usize,
    /// The position of the first of `tokens`.
    pub start: usize,
    /// At most `1 + 2 * MAX_DRAFTS`: those of the step in flight, and then the drafts.
    pub tokens: Vec<TokenId>,
}

impl Guess {
    /// Up to `count` drafts for the sequence when it has `length` tokens.
    pub fn drafts(&self, length: usize, count: usize) -> &[TokenId] {
        let rest = self.tokens.get(length - self.start..).unwrap_or_default();
        &rest[..count.min(rest.len())]
    }
}

/// The mask, if any, of a row's next token and of the token after each draft. The row samples no more tokens than this
/// has entries; with none it leaves its sequence where it was.
pub type RowMasks = Vec<Option<TokenMask>>;

/// Gives a slot to a new or resumed sequence, and empties its block table. The sequence's first row is a
/// [`Work::Prefill`].
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Admission {
    pub slot: usize,
    /// The prompt, then whatever was generated before a preemption. Penalties count these.
    pub tokens: Arc<[TokenId]>,
    pub prompt_len: usize,
    pub sampling: Arc<Sampling>,
    /// Fills the page inside which that row starts.
    pub duplicate: Option<PageDuplicate>,
}

/// A copy of one page of the KV cache to another, in every layer. No row in flight writes the page that it reads.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct PageDuplicate {
    pub from: u32,
    pub to: u32,
}

/// One sequence's part of a step.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Row {
    pub slot: usize,
    /// Appended to the slot's block table.
    pub new_pages: Vec<u32>,
    /// Appended to its table for the [sliding window](Capacity::window). An entry wholly behind the window of the row's
    /// first token may be another sequence's page.
    pub new_window_pages: Vec<u32>,
    pub work: Work,
    /// Limits every token that this row samples.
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
    /// One token, and one more for each accepted draft. Empty for an unfinished prefill, and where masks were late.
    pub sampled: Vec<Token>,
    /// The MTP layer's guesses at the tokens that follow `sampled`.
    pub drafts: Vec<TokenId>,
    /// One for each scored prompt token.
    pub scores: Vec<Logprobs>,
    /// The row's logits held a NaN or an infinity, or nothing was allowed, so its output means nothing.
    pub not_finite: bool,
}
