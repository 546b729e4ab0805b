//! A device whose model is a hash, and whose KV really lives in pages.
//!
//! The KV at a position is the hash of the tokens up to it; the draft layer's also covers the next token. Each row
//! reads its whole context through its block table and panics at a wrong cell, so a page that was lost, freed early or
//! shared wrongly cannot go unseen. It reads the pages of its sliding window too, whose cells differ from the others.
//! A layered chunk must go through each layer once, in order, and its KV is rubbish until it has.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use octavo_protocol::{
    Capacity, DeviceError, Executor, LayeredChunk, Logprobs, MAX_DRAFTS, PageDuplicate, Row, RowMasks, RowOutput,
    STEPS_IN_FLIGHT, Step, Token, TokenId, TokenMask, Transfer, TransferEnd, Work,
};

use super::Reply;
use super::fake_host::FakeHost;
use crate::{Allowed, Finish, Request};

/// Logits are not finite wherever the context holds this token. It is never sampled.
pub(super) const POISON: TokenId = 31;

/// The fake model samples only ids below this, so that stop tokens and equal continuations are common.
const SAMPLED_IDS: TokenId = 8;

/// With this seed the model repeats the last ten tokens for ever.
pub(super) const PARROT: u64 = u64::MAX;

fn mix(state: u64, token: TokenId) -> u64 {
    let mixed = (state ^ u64::from(token + 1)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    mixed ^ (mixed >> 29)
}

fn kv_of(tokens: &[TokenId]) -> u64 {
    tokens.iter().fold(1, |state, &token| mix(state, token))
}

fn sample(context: &[TokenId], seed: u64, mask: Option<&TokenMask>) -> TokenId {
    if seed == PARROT {
        return context[context.len() - 10];
    }
    // As with a real model, a mask changes the token only if it forbids it.
    let wanted = (mix(kv_of(context) ^ seed, 0) % u64::from(SAMPLED_IDS)) as TokenId;
    let mut ids = (wanted..SAMPLED_IDS).chain(0..wanted);
    ids.find(|id| mask.is_none_or(|mask| mask[0] >> id & 1 == 1)).unwrap()
}

/// The score of the last of `tokens`.
fn score(tokens: &[TokenId]) -> Logprobs {
    Logprobs { logprob: -f32::from(kv_of(tokens) as u16), rank: 1, top: Vec::new() }
}

/// The grammar of every constrained request. In each twenty tokens, twelve have masks that depend on the output so far,
/// four share one, and four are free.
fn mask_after(output: &[TokenId]) -> Option<TokenMask> {
    match output.len() % 20 {
        ..12 => Some([0xff ^ 1 << (kv_of(output) % 8)].into()),
        12..16 => Some([0x3f].into()),
        _ => None,
    }
}

/// That grammar's answer to the engine.
pub(super) fn allowed_after(output: &[TokenId], drafts: &[TokenId]) -> Allowed {
    let mask = mask_after(output);
    match output.len() % 20 {
        ..12 => {
            let ahead = (1..=drafts.len()).map_while(|count| mask_after(&[output, &drafts[..count]].concat()));
            Allowed::AlongDrafts { next: mask.unwrap(), after_drafts: ahead.collect() }
        }
        phase => Allowed::Run { mask, tokens: 4 - phase % 4 },
    }
}

/// What a request must get, worked out with no engine.
pub(super) fn solo(request: &Request, capacity: &Capacity) -> Reply {
    let mut tokens = request.prompt.clone();
    let prompt_len = request.prompt.len();
    let scores = request.prompt_logprobs.map(|_| (2..=prompt_len).map(|end| score(&tokens[..end])).collect());
    let mut finish = Finish::Length;
    while finish == Finish::Length && tokens.len() < capacity.context_tokens.min(prompt_len + request.max_tokens) {
        let mask = request.allowed.as_ref().and_then(|_| mask_after(&tokens[prompt_len..]));
        let token = sample(&tokens, request.sampling.seed, mask.as_ref());
        tokens.push(token);
        if request.stop_tokens.contains(&token) {
            finish = Finish::Stop;
        }
    }
    Reply { scores: scores.unwrap_or_default(), tokens: tokens.split_off(prompt_len), finish: Some(finish) }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Cell {
    pub(super) kv: u64,
    pub(super) draft_kv: u64,
}

impl Cell {
    fn of_window(self, part: usize) -> Self {
        Self { kv: mix(self.kv, POISON), draft_kv: part as u64 }
    }
}

#[derive(Clone, Default)]
struct Slot {
    tokens: Vec<TokenId>,
    drafts: Vec<TokenId>,
    seed: u64,
    pages: Vec<u32>,
    window_pages: Vec<u32>,
}

#[derive(Debug, PartialEq)]
struct Parked {
    slot: usize,
    positions: Range<usize>,
    next_layer: usize,
}

pub(super) struct Fake {
    capacity: Capacity,
    cells: Vec<Cell>,
    pub(super) host: FakeHost,
    slots: Vec<Slot>,
    parked: Option<Parked>,
    /// Each step, and the masks that it has been supplied with.
    in_flight: VecDeque<(Step, Vec<RowMasks>)>,
    has_draft_layer: bool,
    luck: fastrand::Rng,
}

impl Fake {
    pub(super) fn new(capacity: Capacity) -> Self {
        Self::with_draft_layer(capacity, capacity.draft_tokens > 0)
    }

    pub(super) fn with_draft_layer(capacity: Capacity, has_draft_layer: bool) -> Self {
        Self {
            capacity,
            cells: vec![
                Cell::default();
                capacity.dp_ranks * (capacity.pages + capacity.host_pages) * capacity.page_tokens
            ],
            host: FakeHost::new(),
            slots: vec![Slot::default(); capacity.dp_ranks * capacity.max_num_seqs],
            parked: None,
            in_flight: VecDeque::new(),
            has_draft_layer,
            luck: fastrand::Rng::with_seed(0),
        }
    }

    pub(super) fn host_page(&mut self, dp_rank: usize, page: u32) -> &mut [Cell] {
        let Capacity { host_pages, page_tokens, .. } = self.capacity;
        let page = self.capacity.total_pages() + dp_rank * host_pages + page as usize;
        &mut self.cells[page * page_tokens..][..page_tokens]
    }

    /// What any server of this model computes for the page at `index` of a prompt. The window's follow its full pages.
    pub(super) fn right_page(&self, prompt: &[TokenId], index: usize) -> Vec<Cell> {
        let full_pages = (prompt.len() - 1) / self.capacity.page_tokens;
        if index >= full_pages {
            let (in_window, parts) = (index - full_pages, self.capacity.window_parts);
            let same_tokens = full_pages.saturating_sub(self.capacity.window_reach().unwrap()) + in_window / parts;
            let full = self.right_page(prompt, same_tokens);
            return full.into_iter().map(|cell| cell.of_window(in_window % parts)).collect();
        }
        let cell = |position: usize| {
            let kv = kv_of(&prompt[..=position]);
            Cell { kv, draft_kv: if self.has_draft_layer { mix(kv, prompt[position + 1]) } else { 0 } }
        };
        (index * self.capacity.page_tokens..).take(self.capacity.page_tokens).map(cell).collect()
    }

    /// Gives whether the row has left the last layer.
    fn run_layers(&mut self, row: &Row, layered: Option<&LayeredChunk>) -> bool {
        let Some(layered @ LayeredChunk { slot, layers }) = layered.filter(|it| it.slot == row.slot) else {
            assert!(self.parked.as_ref().is_none_or(|it| it.slot != row.slot), "a paused chunk has layers left");
            return true;
        };
        let Work::Prefill { start, tokens, .. } = &row.work else { panic!("only a chunk is layered") };
        assert!(tokens.len() <= self.capacity.most_paused_tokens());
        assert!(!layers.is_empty() && Some(layers.end) <= self.capacity.pausable_layers);
        let positions = *start..start + tokens.len();
        let before = |next_layer| Parked { slot: *slot, positions: positions.clone(), next_layer };
        let resumed = self.parked.take().filter(|it| it.slot == *slot);
        assert_eq!(resumed, (layers.start > 0).then(|| before(layers.start)));
        if !layered.pauses(&self.capacity) {
            return true;
        }
        self.parked = Some(before(layers.end));
        let Slot { pages, window_pages, .. } = &mut self.slots[*slot];
        pages.extend(&row.new_pages);
        window_pages.extend(&row.new_window_pages);
        let page_tokens = self.capacity.page_tokens;
        for position in positions {
            self.cells[pages[position / page_tokens] as usize * page_tokens + position % page_tokens] = Cell::default();
        }
        false
    }

    fn run(&mut self, row: Row, drafts: usize, masks: &RowMasks) -> RowOutput {
        let Capacity { pages, page_tokens, max_num_seqs, context_tokens, draft_tokens, .. } = self.capacity;
        let slot = &mut self.slots[row.slot];
        slot.pages.extend(row.new_pages);
        slot.window_pages.extend(row.new_window_pages);
        assert!(
            slot.pages.len().max(slot.window_pages.len() / self.capacity.window_parts)
                <= self.capacity.pages_for(context_tokens)
        );
        let mut output = RowOutput::default();
        let (start, known, verified) = match row.work {
            Work::Prefill { start, tokens, next, score: scoring } => {
                let end = start + tokens.len();
                assert_eq!((&tokens[..], next), (&slot.tokens[start..end], slot.tokens.get(end).copied()));
                let scored = (start + 2..=slot.tokens.len().min(end + 1)).filter(|_| scoring.is_some());
                output.scores = scored.map(|end| score(&slot.tokens[..end])).collect();
                (start, tokens.len(), next.is_none().then_some(0))
            }
            Work::Decode { max_position } => {
                let position = slot.tokens.len() - 1;
                assert!(position == max_position || draft_tokens > 0 && position < max_position);
                assert!(max_position < context_tokens);
                (position, 1, Some(drafts))
            }
        };
        // As on a GPU, drafts that the slot lacks are made up.
        slot.drafts.resize(drafts, 0);
        for (depth, mask) in masks.iter().enumerate().take(verified.map_or(0, |drafts| 1 + drafts)) {
            let id = sample(&slot.tokens, slot.seed, mask.as_ref());
            slot.tokens.push(id);
            output.sampled.push(Token { id, logprobs: None });
            if slot.drafts.get(depth) != Some(&id) {
                break;
            }
        }
        let samples = output.sampled.len();
        let positions = start..start + known + samples - usize::from(verified.is_some());
        if self.has_draft_layer && verified.is_some() {
            let mut ahead = slot.tokens.clone();
            for _ in 0..drafts {
                let right = sample(&ahead, slot.seed, None);
                ahead.push(if self.luck.u8(..4) == 0 { self.luck.u32(..SAMPLED_IDS) } else { right });
            }
            slot.drafts = ahead.split_off(slot.tokens.len());
            output.drafts = slot.drafts.clone();
        }

        assert!(slot.pages.iter().chain(&slot.window_pages).all(|&page| (page as usize) < pages));
        let address = |table: &[u32], position: usize| {
            let page = row.slot / max_num_seqs * pages + table[position / page_tokens] as usize;
            page * page_tokens + position % page_tokens
        };
        // Kernels load the window's first page whole.
        let first_seen = self.capacity.window.map(|window| (start + 1).saturating_sub(window) / page_tokens);
        let parts = self.capacity.window_parts;
        let table_of = |part| Vec::from_iter(slot.window_pages.iter().copied().skip(part).step_by(parts));
        let window_tables = Vec::from_iter((0..parts).map(table_of));
        let window_at = |position| {
            window_tables.iter().filter(move |_| first_seen.is_some_and(|page| position / page_tokens >= page))
        };
        let mut kv = kv_of(&[]);
        for position in 0..positions.end {
            kv = mix(kv, slot.tokens[position]);
            let full = Cell { kv, draft_kv: if self.has_draft_layer { mix(kv, slot.tokens[position + 1]) } else { 0 } };
            for (table, right) in
                window_at(position).zip((0..).map(|part| full.of_window(part))).chain([(&slot.pages, full)])
            {
                let cell = &mut self.cells[address(table, position)];
                if positions.contains(&position) {
                    *cell = right;
                }
                assert_eq!(*cell, right, "the KV of slot {} at {position}", row.slot);
            }
        }
        // Rejected drafts, and the new ones, leave rubbish behind the row.
        for position in positions.end..start + known + verified.unwrap_or(0) + drafts {
            for table in window_at(position).chain([&slot.pages]) {
                self.cells[address(table, position)] = Cell::default();
            }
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
        let tokens = |row: &Row| match &row.work {
            Work::Prefill { tokens, .. } => tokens.len(),
            Work::Decode { .. } => 1 + step.drafts,
        };
        assert!(!step.rows.is_empty() && step.rows.iter().all(|row| tokens(row) > 0));
        assert!(step.rows.is_sorted_by_key(|row| row.slot / self.capacity.max_num_seqs));
        for slots in (0..self.capacity.dp_ranks).map(|dp_rank| self.capacity.slots(dp_rank)) {
            let (part, masks) = step.part(slots.clone());
            assert!(part.rows.iter().map(tokens).sum::<usize>() <= self.capacity.step_tokens);
            let awaited = part.awaited.iter().map(|&row| slots.start + part.rows[row].slot);
            assert!(awaited.eq(step.awaited[masks].iter().map(|&row| step.rows[row].slot)));
        }
        assert!(self.capacity.draft_lengths().any(|drafts| drafts == step.drafts));
        assert!(step.guesses.iter().all(|guess| !self.has_draft_layer && guess.tokens.len() <= 1 + 2 * MAX_DRAFTS));
        assert!(self.in_flight.iter().all(|(step, masks)| step.awaited.len() == masks.len()), "masks are owed");
        assert!(step.rows.iter().all(|row| step.rows.iter().filter(|other| other.slot == row.slot).count() == 1));
        for admission in &step.admitted {
            let rows_of = |step: &Step| step.rows.iter().any(|row| row.slot == admission.slot);
            assert!(
                rows_of(step) && !self.in_flight.iter().any(|(step, _)| rows_of(step)),
                "a slot is reused only once it is idle"
            );
        }
        self.in_flight.push_back((step.clone(), Vec::new()));
        assert!(self.in_flight.len() <= STEPS_IN_FLIGHT);
        Ok(())
    }

    fn supply_masks(&mut self, masks: &[RowMasks]) -> Result<(), DeviceError> {
        let [(_, supplied)] = self.in_flight.make_contiguous() else { panic!("the step before has been collected") };
        *supplied = masks.into();
        Ok(())
    }

    fn collect(&mut self, _deadline: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        let (step, supplied) = self.in_flight.pop_front().expect("a step is in flight");
        let mut masks: Vec<_> = step.rows.iter().map(|row| vec![row.mask.clone(); 1 + step.drafts]).collect();
        assert_eq!(step.awaited.len(), supplied.len());
        step.awaited.iter().zip(supplied).for_each(|(&row, supplied)| masks[row] = supplied);
        for admission in step.admitted {
            self.parked.take_if(|parked| parked.slot == admission.slot);
            if let Some(PageDuplicate { from, to }) = admission.duplicate {
                let Capacity { pages, page_tokens, max_num_seqs, .. } = self.capacity;
                let start = |page: u32| (admission.slot / max_num_seqs * pages + page as usize) * page_tokens;
                self.cells.copy_within(start(from)..start(from + 1), start(to));
            }
            let tokens = admission.tokens.to_vec();
            self.slots[admission.slot] = Slot { tokens, seed: admission.sampling.seed, ..Slot::default() };
        }
        for guess in &step.guesses {
            let slot = &mut self.slots[guess.slot];
            slot.drafts = guess.drafts(slot.tokens.len(), step.drafts).into();
        }
        let run = |(row, masks)| match self.run_layers(&row, step.layered.as_ref()) {
            true => self.run(row, step.drafts, &masks),
            false => RowOutput::default(),
        };
        Ok(step.rows.into_iter().zip(masks).map(run).collect())
    }

    fn transfer(&mut self, transfers: &[Transfer]) -> Result<Vec<TransferEnd>, DeviceError> {
        Ok(self.host.transfer(transfers, &self.capacity, &mut self.cells))
    }
}
