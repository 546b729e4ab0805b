//! A device whose model is a hash, and whose KV really lives in pages.
//!
//! The KV at a position is the hash of the tokens up to it; the draft layer's also covers the next token. Each row
//! reads its whole context through its block table and panics at a wrong cell, so a page that was lost, freed early or
//! shared wrongly cannot go unseen.

use std::collections::VecDeque;
use std::time::Duration;

use octavo_protocol::{
    Capacity, DeviceError, Executor, Logprobs, Row, RowOutput, STEPS_IN_FLIGHT, Step, Token, TokenId, TokenMask, Work,
};

use super::Reply;
use crate::{Finish, Request};

/// Logits are not finite wherever the context holds this token. It is never sampled.
pub(super) const POISON: TokenId = 31;

/// The fake model samples only ids below this, so that stop tokens and equal continuations are common.
const SAMPLED_IDS: TokenId = 8;

fn mix(state: u64, token: TokenId) -> u64 {
    let mixed = (state ^ u64::from(token + 1)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    mixed ^ (mixed >> 29)
}

fn kv_of(tokens: &[TokenId]) -> u64 {
    tokens.iter().fold(1, |state, &token| mix(state, token))
}

fn sample(context: &[TokenId], seed: u64, mask: Option<&TokenMask>) -> TokenId {
    let allowed: Vec<_> = (0..SAMPLED_IDS).filter(|id| mask.is_none_or(|mask| mask[0] >> id & 1 == 1)).collect();
    allowed[(mix(kv_of(context) ^ seed, 0) % allowed.len() as u64) as usize]
}

/// The score of the last of `tokens`.
fn score(tokens: &[TokenId]) -> Logprobs {
    Logprobs { logprob: -f32::from(kv_of(tokens) as u16), rank: 1, top: Vec::new() }
}

/// The grammar of every constrained request: a different mask for each output token.
pub(super) fn mask_after(output_len: usize) -> TokenMask {
    [1 << (output_len % 8) | 1 << (output_len * 3 % 7)].into()
}

/// What a request must get, worked out with no engine.
pub(super) fn solo(request: &Request, capacity: &Capacity) -> Reply {
    let mut tokens = request.prompt.clone();
    let prompt_len = request.prompt.len();
    let scores = request.prompt_logprobs.map(|_| (2..=prompt_len).map(|end| score(&tokens[..end])).collect());
    let mut finish = Finish::Length;
    while finish == Finish::Length && tokens.len() < capacity.context_tokens.min(prompt_len + request.max_tokens) {
        let mask = request.first_mask.as_ref().map(|_| mask_after(tokens.len() - prompt_len));
        let token = sample(&tokens, request.sampling.seed, mask.as_ref());
        tokens.push(token);
        if request.stop_tokens.contains(&token) {
            finish = Finish::Stop;
        }
    }
    Reply { scores: scores.unwrap_or_default(), tokens: tokens.split_off(prompt_len), finish: Some(finish) }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Cell {
    kv: u64,
    draft_kv: u64,
}

#[derive(Clone, Default)]
struct Slot {
    tokens: Vec<TokenId>,
    seed: u64,
    pages: Vec<u32>,
}

pub(super) struct Fake {
    capacity: Capacity,
    cells: Vec<Cell>,
    slots: Vec<Slot>,
    in_flight: VecDeque<Step>,
    luck: fastrand::Rng,
}

impl Fake {
    pub(super) fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            cells: vec![Cell::default(); capacity.pages * capacity.page_tokens],
            slots: vec![Slot::default(); capacity.max_num_seqs],
            in_flight: VecDeque::new(),
            luck: fastrand::Rng::with_seed(0),
        }
    }

    fn run(&mut self, row: Row) -> RowOutput {
        let Capacity { page_tokens, context_tokens, draft_tokens, .. } = self.capacity;
        let slot = &mut self.slots[row.slot];
        slot.pages.extend(row.new_pages);
        assert!(slot.pages.len() <= self.capacity.pages_for(context_tokens));
        let mut output = RowOutput::default();
        let (positions, samples, rejected) = match row.work {
            Work::Prefill { start, tokens, next, score: scoring } => {
                let end = start + tokens.len();
                assert_eq!((&tokens[..], next), (&slot.tokens[start..end], slot.tokens.get(end).copied()));
                let scored = (start + 2..=slot.tokens.len().min(end + 1)).filter(|_| scoring.is_some());
                output.scores = scored.map(|end| score(&slot.tokens[..end])).collect();
                (start..end, usize::from(next.is_none()), 0)
            }
            Work::Decode { max_position } => {
                let position = slot.tokens.len() - 1;
                assert!(position == max_position || draft_tokens > 0 && position < max_position);
                assert!(max_position < context_tokens);
                let accepted = if row.mask.is_some() { 0 } else { self.luck.usize(..=draft_tokens) };
                (position..position + 1 + accepted, 1 + accepted, draft_tokens - accepted)
            }
        };
        for _ in 0..samples {
            let id = sample(&slot.tokens, slot.seed, row.mask.as_ref());
            slot.tokens.push(id);
            output.sampled.push(Token { id, logprobs: None });
        }

        let address =
            |position: usize| slot.pages[position / page_tokens] as usize * page_tokens + position % page_tokens;
        let mut kv = kv_of(&[]);
        for position in 0..positions.end {
            kv = mix(kv, slot.tokens[position]);
            let right = Cell { kv, draft_kv: if draft_tokens > 0 { mix(kv, slot.tokens[position + 1]) } else { 0 } };
            if positions.contains(&position) {
                self.cells[address(position)] = right;
            }
            assert_eq!(self.cells[address(position)], right, "the KV of slot {} at {position}", row.slot);
        }
        // Rejected drafts, and the new ones, leave rubbish behind the row.
        for position in positions.end..positions.end + rejected + draft_tokens {
            self.cells[address(position)] = Cell::default();
        }
        output.not_finite = samples > 0 && slot.tokens.contains(&POISON);
        output
    }
}

impl Executor for Fake {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        let tokens = step.rows.iter().map(|row| match &row.work {
            Work::Prefill { tokens, .. } => tokens.len(),
            Work::Decode { .. } => 1 + self.capacity.draft_tokens,
        });
        assert!(tokens.clone().all(|tokens| tokens > 0) && (1..=self.capacity.step_tokens).contains(&tokens.sum()));
        assert!(step.rows.iter().all(|row| step.rows.iter().filter(|other| other.slot == row.slot).count() == 1));
        for admission in &step.admitted {
            let rows_of = |step: &Step| step.rows.iter().any(|row| row.slot == admission.slot);
            assert!(rows_of(step) && !self.in_flight.iter().any(rows_of), "a slot is reused only once it is idle");
        }
        self.in_flight.push_back(step.clone());
        assert!(self.in_flight.len() <= STEPS_IN_FLIGHT);
        Ok(())
    }

    fn collect(&mut self, _deadline: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        let step = self.in_flight.pop_front().expect("a step is in flight");
        for admission in step.admitted {
            let tokens = admission.tokens.to_vec();
            self.slots[admission.slot] = Slot { tokens, seed: admission.sampling.seed, pages: Vec::new() };
        }
        Ok(step.rows.into_iter().map(|row| self.run(row)).collect())
    }
}
