//! A sequence that holds a slot and a block table: which row it needs next, and what a finished row means for it.

mod offers;

use std::collections::VecDeque;
use std::ops::Range;

use octavo_protocol::{
    Admission, Capacity, DeviceError, Guess, PageDuplicate, Row, RowMasks, RowOutput, TokenId, TransferId, Work,
};

use super::drafts::Match;
use super::pausing::{PausedChunk, Portion};
use super::sequence::Sequence;
use crate::kv::{Hit, PagePool, WindowTable};
use crate::request::{Event, Finish};

/// Why a sequence gets no more rows. It keeps its slot and pages until its rows in flight have committed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Exit {
    Preempted,
    Ended,
}

/// What the scheduler expects of a row that it has given to the device.
#[derive(Default)]
pub(crate) struct RowInFlight {
    /// The positions that a prefill row takes out of the last layer.
    chunk: Option<Range<usize>>,
    /// The most tokens that the row can sample.
    max_sampled: usize,
    /// How many prompt tokens the row scores.
    scores: usize,
    /// How many drafts a decode row verifies, and where they are from if not from the MTP layer.
    drafts: usize,
    guess: Option<Guess>,
}

impl RowInFlight {
    /// Holds the device to its contract, so that a faulty one is stopped before its output reaches a client.
    pub(crate) fn check(&self, output: &RowOutput, vocabulary: usize) -> Result<(), DeviceError> {
        let kept = (self.max_sampled.min(1)..=self.max_sampled).contains(&output.sampled.len())
            && output.sampled.iter().all(|token| (token.id as usize) < vocabulary)
            && output.scores.len() == self.scores;
        if kept || output.not_finite {
            return Ok(());
        }
        Err(DeviceError(format!(
            "the device returned {} scores and the tokens {:?}, for a row of {} scores and at most {} tokens below {vocabulary}",
            output.scores.len(),
            output.sampled.iter().map(|token| token.id).collect::<Vec<_>>(),
            self.scores,
            self.max_sampled,
        )))
    }
}

/// The transfer that fills the last `pages` of a sequence's cached prefix.
#[derive(Clone, Copy)]
pub(crate) struct AwaitedLoad {
    pub(crate) id: TransferId,
    pub(crate) pages: usize,
}

pub(crate) struct RunningSequence {
    pub(crate) sequence: Sequence,
    pub(crate) slot: usize,
    /// The KV cache pages of its tokens, in order.
    block_table: Vec<u32>,
    /// Those of the layers with a sliding window, if the model has any.
    pub(crate) window: Option<WindowTable>,
    /// The page that it starts from a copy of, which it holds until its first row has committed.
    copied_page: Option<u32>,
    pub(crate) exit: Option<Exit>,
    /// It gets no row until this has ended.
    pub(crate) load: Option<AwaitedLoad>,
    /// Oldest first.
    pub(crate) rows_in_flight: VecDeque<RowInFlight>,
    /// Where its last tokens have occurred before, if drafts are looked up.
    pub(super) matched: Option<Match>,
    /// What the MTP layer expects to follow its known tokens.
    layer_drafts: Vec<TokenId>,
    /// How much of the block table the device knows.
    pages_sent: usize,
    /// How much of the block table came from the prefix cache or have been offered to it.
    pages_offered: usize,
    /// How much of that has been considered for KV events.
    pages_announced: usize,
    /// How many tokens have their KV, by the rows that have committed.
    computed: usize,
    /// The positions that were known and not cached on admission, which are prefilled.
    pub(crate) prefill: Range<usize>,
    /// How many of the tokens to prefill are cached or have a row that ends with the last layer.
    prefill_planned: usize,
    /// The chunk that follows those, once it has begun.
    paused: Option<PausedChunk>,
}

impl RunningSequence {
    /// Takes the pages of all known tokens, for which there must be room, and starts to load those that are on the host.
    /// The window's pages come as each row needs them.
    pub(crate) fn new(sequence: Sequence, slot: usize, hit: &Hit, capacity: &Capacity, pool: &mut PagePool) -> Self {
        let (cached, page_tokens) = (hit.pages(), capacity.page_tokens);
        let copied_page = hit.partial.map(|partial| partial.page);
        pool.share(&hit.on_device());
        pool.share(copied_page.as_slice());
        let mut block_table = hit.cached.clone();
        let has_room = pool.grow(&mut block_table, capacity.pages_for(sequence.tokens.len()));
        assert!(has_room, "there is room for an admitted sequence");
        let prompt_pages = (sequence.prompt_len - 1) / page_tokens;
        let window = capacity
            .window_reach()
            .map(|reach| WindowTable::new(reach, capacity.window_parts, hit, prompt_pages, pool));

        let in_window = window.iter().flat_map(|window| &window.pages).zip(&hit.window);
        let in_window = in_window.filter_map(|(page, cached)| cached.is_none().then_some(page));
        let to_load = Vec::from_iter(block_table[hit.cached.len()..cached].iter().chain(in_window).copied());
        let hashes = Vec::from_iter(hit.on_host(sequence.hashes(), capacity.window_parts));
        let load =
            (!to_load.is_empty()).then(|| AwaitedLoad { id: pool.start_load(&to_load, &hashes), pages: hit.loadable });
        Self {
            slot,
            copied_page,
            exit: None,
            load,
            rows_in_flight: VecDeque::new(),
            matched: None,
            layer_drafts: Vec::new(),
            pages_sent: 0,
            pages_offered: cached,
            pages_announced: 0,
            computed: 0,
            prefill: hit.tokens(page_tokens)..sequence.tokens.len(),
            prefill_planned: hit.tokens(page_tokens),
            paused: None,
            block_table,
            window,
            sequence,
        }
    }

    pub(crate) fn block_tables(&self) -> impl Iterator<Item = &[u32]> {
        std::iter::once(self.block_table.as_slice()).chain(self.window.iter().map(|window| window.pages.as_slice()))
    }

    /// Its tables, and any page that it has yet to copy.
    pub(crate) fn held_pages(&self) -> impl Iterator<Item = &[u32]> {
        std::iter::once(self.copied_page.as_slice()).chain(self.block_tables())
    }

    /// None once it has had a row.
    pub(crate) fn admission(&self) -> Option<Admission> {
        (self.pages_sent == 0).then(|| Admission {
            slot: self.slot,
            tokens: self.sequence.tokens.as_slice().into(),
            prompt_len: self.sequence.prompt_len,
            sampling: self.sequence.sampling.clone(),
            duplicate: self.copied_page.map(|from| PageDuplicate { from, to: self.block_table[self.pages_offered] }),
        })
    }

    /// The fewest tokens that the rows in flight will add.
    fn min_tokens_coming(&self) -> usize {
        self.rows_in_flight.iter().map(|row| row.max_sampled.min(1)).sum()
    }

    pub(crate) fn max_tokens_coming(&self) -> usize {
        self.rows_in_flight.iter().map(|row| row.max_sampled).sum()
    }

    /// The tokens that the rows in flight will add if their guesses are right.
    pub(crate) fn hoped_tokens_coming(&self) -> usize {
        let hoped = |row: &RowInFlight| if row.guess.is_some() { row.max_sampled } else { row.max_sampled.min(1) };
        self.rows_in_flight.iter().map(hoped).sum()
    }

    /// The positions that could be prefilled now. The last one samples, so it waits for its mask.
    pub(crate) fn prefill_ready(&self) -> Range<usize> {
        let sits_out = self.exit.is_some() || self.load.is_some();
        let end = if sits_out { 0 } else { self.prefill.end - usize::from(self.sequence.awaits_mask()) };
        self.prefill_planned..end.max(self.prefill_planned)
    }

    /// A sequence that leaves gives its paused chunk up.
    pub(super) fn paused_chunk(&self) -> Option<&PausedChunk> {
        self.paused.as_ref().filter(|_| self.exit.is_none())
    }

    /// How many tokens the output has or is sure to get, if it has begun and will need further rows.
    pub(crate) fn streamed_tokens(&self) -> Option<usize> {
        let length = self.sequence.tokens.len() + self.min_tokens_coming();
        let streams = self.exit.is_none() && self.prefill_planned == self.prefill.end && length < self.sequence.max_len;
        streams.then(|| length - self.sequence.prompt_len)
    }

    /// Whether this sequence's prefill is on its way to offering the page that `other` has at `index`.
    pub(crate) fn will_offer(&self, other: &Sequence, index: usize, page_tokens: usize) -> bool {
        self.exit.is_none()
            && (self.pages_offered..(self.prefill.end - 1) / page_tokens).contains(&index)
            && self.sequence.hashes().get(index) == other.hashes().get(index)
    }

    /// The latest position at which a decode row would begin, if one can run now. A sequence whose mask is overdue sits
    /// out until that comes.
    pub(crate) fn decode_position(&self, capacity: &Capacity) -> Option<usize> {
        let longest = self.sequence.tokens.len() + self.max_tokens_coming();
        let ready =
            self.streamed_tokens().is_some() && !self.sequence.awaits_mask() && longest < capacity.context_tokens;
        ready.then(|| longest - 1)
    }

    /// How many more pages the next row needs, at the least. A chunk in flight will give back some of its window's.
    pub(crate) fn pages_lacking(&self, capacity: &Capacity) -> usize {
        let to_prefill = self.prefill_ready().next().filter(|_| self.rows_in_flight.is_empty());
        let wanted = self.decode_position(capacity).or(to_prefill).map_or(0, |next| capacity.pages_for(next + 1));
        let in_window = self.window.as_ref().map_or(0, |window| wanted.saturating_sub(window.end()) * window.parts);
        wanted.saturating_sub(self.block_table.len()) + in_window
    }

    /// The position before which a chunk must end, if its window can have `available` more pages.
    pub(crate) fn window_limit(&self, capacity: &Capacity, available: usize) -> usize {
        let tokens = |window: &WindowTable| (window.end() + available / window.parts) * capacity.page_tokens;
        self.window.as_ref().map_or(usize::MAX, |window| tokens(window).saturating_sub(2 * capacity.draft_tokens))
    }

    /// Lengthens the block tables for a row that ends at `end`, for which there must be pages.
    fn grow(&mut self, capacity: &Capacity, pool: &mut PagePool, end: usize) {
        let pages = capacity.pages_for(end);
        let has_room = pool.grow(&mut self.block_table, pages) && self.window.iter_mut().all(|it| it.grow(pool, pages));
        assert!(has_room, "a row's pages have been counted");
    }

    /// Gives a decode row, and whether it must await its masks.
    pub(crate) fn plan_decode(
        &mut self,
        capacity: &Capacity,
        pool: &mut PagePool,
        drafts: usize,
        guess: Option<Guess>,
    ) -> Option<(Row, bool)> {
        let max_position = self.decode_position(capacity)?;
        if self.pages_lacking(capacity) > pool.available() {
            return None;
        }
        self.grow(capacity, pool, max_position + 1);
        let awaits_masks = !self.sequence.allowance.covers(max_position + 1 + drafts);
        let pending = RowInFlight { max_sampled: 1 + drafts, drafts, guess, ..RowInFlight::default() };
        Some((self.issue_row(Work::Decode { max_position }, pending, awaits_masks), awaits_masks))
    }

    pub(super) fn plan_prefill(&mut self, capacity: &Capacity, pool: &mut PagePool, portion: Portion) -> Row {
        let chunk = match portion {
            Portion::Tokens(tokens) => self.prefill_planned..self.prefill_planned + tokens,
            Portion::Layers(PausedChunk { positions, layers }, count) => {
                let layers = layers.start + count..layers.end;
                self.paused = (!layers.is_empty()).then(|| PausedChunk { positions: positions.clone(), layers });
                positions
            }
        };
        self.grow(capacity, pool, chunk.end);
        let next = self.sequence.tokens.get(chunk.end).copied();
        let score = self.sequence.scoring();
        let work =
            Work::Prefill { start: chunk.start, tokens: self.sequence.tokens[chunk.clone()].into(), next, score };
        if self.paused.is_some() {
            let pending = RowInFlight { chunk: Some(chunk.start..chunk.start), ..RowInFlight::default() };
            return self.issue_row(work, pending, false);
        }
        self.prefill_planned = chunk.end;
        let max_sampled = usize::from(next.is_none());
        let scores = score.map_or(0, |_| chunk.len() - max_sampled);
        self.issue_row(work, RowInFlight { chunk: Some(chunk), max_sampled, scores, ..RowInFlight::default() }, false)
    }

    fn issue_row(&mut self, work: Work, pending: RowInFlight, awaits_masks: bool) -> Row {
        let new_pages = self.block_table[self.pages_sent..].to_vec();
        self.pages_sent = self.block_table.len();
        let new_window_pages = self.window.as_mut().map_or(Vec::new(), WindowTable::take_unsent);
        let mask = self.sequence.allowance.mask().filter(|_| pending.max_sampled > 0 && !awaits_masks).cloned();
        self.rows_in_flight.push_back(pending);
        Row { slot: self.slot, new_pages, new_window_pages, work, mask }
    }

    /// The drafts of a row that follows the known tokens directly.
    pub(crate) fn drafts_of<'a>(&'a self, row: &'a RowInFlight) -> &'a [TokenId] {
        match &row.guess {
            Some(guess) => guess.drafts(self.sequence.tokens.len(), row.drafts),
            None => &self.layer_drafts[..row.drafts.min(self.layer_drafts.len())],
        }
    }

    pub(crate) fn ask_for_mask(&mut self) {
        let drafts = self.rows_in_flight.front().map_or(Vec::new(), |row| self.drafts_of(row).to_vec());
        if !drafts.is_empty() {
            self.sequence.allowance.expect_masks_after_drafts();
        }
        self.sequence.send(Event::MaskWanted { drafts });
    }

    /// Whether a client that is still there has yet to send the next token's mask.
    pub(crate) fn lacks_mask(&self) -> bool {
        self.exit != Some(Exit::Ended) && self.sequence.awaits_mask()
    }

    /// The masks that have come for its only row in flight, which then samples no more tokens than that.
    pub(crate) fn take_masks(&mut self) -> RowMasks {
        let row = self.rows_in_flight.front_mut().expect("an awaited row is in flight");
        let masks = self.sequence.allowance.take_masks(self.sequence.tokens.len(), row.max_sampled);
        row.max_sampled = masks.len();
        masks
    }

    /// Reports a row's output to the client, and offers the pages that the row completed to the prefix cache.
    pub(crate) fn accept(
        &mut self,
        pending: RowInFlight,
        output: RowOutput,
        capacity: &Capacity,
        pool: &mut PagePool,
    ) -> Option<Finish> {
        pool.release(self.copied_page.take().as_slice());
        self.layer_drafts = if output.sampled.is_empty() { Vec::new() } else { output.drafts };
        if let Some(chunk) = &pending.chunk {
            self.sequence.accept_scores(chunk.start, output.scores);
        }
        let finish = self.sequence.accept_tokens(output.sampled);
        self.computed = pending.chunk.map_or(self.sequence.tokens.len() - 1, |chunk| chunk.end);
        self.offer_full_pages(pool, capacity);
        finish
    }
}
