//! A step as the flat lists that kernels read, and the way back from their results to its rows.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use octavo_engine::{Admission, Capacity, Row, RowOutput, Token, TokenId, Work};

use crate::batch::Chunk;
use crate::queue::Queue;
use crate::sampling::{Draw, Query, Report};
use crate::tensor::Ptr;

/// A prefill of at most this many tokens attends as decodes do: a tile of prefill attention would be mostly empty.
pub(super) const SHORT_PREFILL: usize = 8;

/// A draw's outcome, in place of a token. The other one, -2, follows a rejected draft.
const NOT_FINITE: i32 = -1;

/// What the host keeps for a slot.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub(super) draw: Draw,
    query: Query,
    /// The length of its page table.
    pub(super) pages: usize,
}

impl Seat {
    pub(super) fn empty() -> Self {
        Self { draw: Draw::padding(), query: Query::drawn(None, 0), pages: 0 }
    }

    pub(super) fn of(admission: &Admission, vocabulary: usize) -> Self {
        let query = Query::drawn(admission.sampling.logprobs, vocabulary);
        Self { draw: Draw::of(admission, vocabulary), query, pages: 0 }
    }
}

/// One row of the batch; see `kernels/step/begin_pass.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    slot: i32,
    depth: i32,
    position: i32,
    token: i32,
    next: i32,
}

impl Entry {
    /// One of the tokens that a slot holds, or padding if there is no slot.
    fn held(slot: i32, depth: i32) -> Self {
        Self { slot, depth: if slot < 0 { -1 } else { depth }, position: -1, token: 0, next: 0 }
    }
}

/// A sequence's consecutive draws, and the rows of the batch that they come from.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Turn {
    first_row: i32,
    first_draw: i32,
    draws: i32,
}

/// One of the step's rows, as parts of `draws` and `scored`.
#[derive(Clone, Default)]
struct Share {
    draws: Range<usize>,
    scored: Range<usize>,
}

/// Rows of the batch that need logits, and what is asked about each.
#[derive(Default)]
pub(super) struct Picks {
    rows: Vec<i32>,
    queries: Vec<Query>,
}

impl Picks {
    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    fn push(&mut self, row: usize, query: Query) {
        self.rows.push(row as i32);
        self.queries.push(query);
    }
}

/// The batch holds decodes, then padding, then short prefills, then chunks.
#[derive(Default)]
pub(super) struct Lists {
    /// The rows before the first chunk.
    pub(super) decodes: usize,
    pub(super) chunks: Vec<Chunk>,
    /// With no prefill, every row draws and the launches depend on the number of turns alone.
    pub(super) has_prefill: bool,
    pub(super) turns: Vec<Turn>,
    pub(super) drawing: Picks,
    pub(super) scored: Picks,
    entries: Vec<Entry>,
    draws: Vec<Draw>,
    shares: Vec<Share>,
}

/// Where the lists lie on the device.
pub(super) struct Tables {
    pub(super) entries: Ptr,
    pub(super) turns: Ptr,
    pub(super) draws: Ptr,
    pub(super) drawing: PickTables,
    pub(super) scored: PickTables,
    /// For each draft, a `Draw` for each turn.
    pub(super) draft_draws: Vec<Ptr>,
    /// For each draft but the first, an `Entry` for each turn.
    pub(super) draft_entries: Vec<Ptr>,
}

#[derive(Clone, Copy)]
pub(super) struct PickTables {
    pub(super) rows: Ptr,
    pub(super) queries: Ptr,
}

impl Lists {
    /// `padding` counts sequences.
    pub(super) fn new(rows: &[Row], padding: usize, seats: &[Seat], capacity: &Capacity) -> Self {
        let mut lists = Self { shares: vec![Share::default(); rows.len()], ..Self::default() };
        let mut prefills = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            match &row.work {
                Work::Decode { .. } => {
                    lists.shares[index].draws = lists.decode(&seats[row.slot], row.mask.is_some(), capacity);
                }
                Work::Prefill { start, tokens, next, score } => prefills.push((index, *start, tokens, *next, *score)),
            }
        }
        for _ in 0..padding {
            lists.decode(&Seat::empty(), false, capacity);
        }
        lists.has_prefill = !prefills.is_empty();
        prefills.sort_by_key(|(_, _, tokens, ..)| tokens.len() > SHORT_PREFILL);
        for (index, start, tokens, next, score) in prefills {
            let (row, first_row) = (&rows[index], lists.entries.len());
            lists.prefill(Chunk { first_row, tokens: tokens.len(), start, slot: row.slot }, tokens, next);
            if let Some(alternatives) = score {
                let following = tokens[1..].iter().copied().chain(next);
                let queries = following.map(|token| Query::known(token, alternatives, capacity.vocabulary));
                lists.shares[index].scored = lists.score(first_row, queries);
            }
            if next.is_none() {
                lists.shares[index].draws = lists.take_turn(&seats[row.slot], row.mask.is_some(), 1);
            }
        }
        lists.decodes = lists.chunks.first().map_or(lists.entries.len(), |chunk| chunk.first_row);
        lists
    }

    fn decode(&mut self, seat: &Seat, masked: bool, capacity: &Capacity) -> Range<usize> {
        self.entries.extend((0..=capacity.draft_tokens as i32).map(|depth| Entry::held(seat.draw.slot, depth)));
        self.take_turn(seat, masked, 1 + capacity.draft_tokens)
    }

    fn prefill(&mut self, chunk: Chunk, tokens: &[TokenId], next: Option<TokenId>) {
        let entry = |(index, &token): (usize, &TokenId)| Entry {
            slot: chunk.slot as i32,
            depth: -1,
            position: (chunk.start + index) as i32,
            token: token as i32,
            next: tokens.get(index + 1).copied().or(next).map_or(-1, |next| next as i32),
        };
        self.entries.extend(tokens.iter().enumerate().map(entry));
        if chunk.tokens > SHORT_PREFILL {
            self.chunks.push(chunk);
        }
    }

    fn score(&mut self, first_row: usize, queries: impl Iterator<Item = Query>) -> Range<usize> {
        let first = self.scored.len();
        queries.zip(first_row..).for_each(|(query, row)| self.scored.push(row, query));
        first..self.scored.len()
    }

    /// Draws from the batch's latest `draws` rows.
    fn take_turn(&mut self, seat: &Seat, masked: bool, draws: usize) -> Range<usize> {
        let (first_row, first_draw) = (self.entries.len() - draws, self.draws.len());
        self.turns.push(Turn { first_row: first_row as i32, first_draw: first_draw as i32, draws: draws as i32 });
        for depth in 0..draws {
            self.draws.push(seat.draw.after(depth, masked));
            self.drawing.push(first_row + depth, seat.query);
        }
        first_draw..first_draw + draws
    }

    /// Lists of the same lengths get the same addresses, which is what lets a graph be replayed on new ones.
    pub(super) fn place(&self, queue: &mut Queue, drafts: usize) -> Tables {
        let firsts = || self.turns.iter().map(|turn| self.draws[turn.first_draw as usize]);
        let draws_at = |depth| firsts().map(|draw| draw.after(depth, false)).collect::<Vec<_>>();
        let entries_at = |depth| firsts().map(|draw| Entry::held(draw.slot, depth)).collect::<Vec<_>>();
        let mut place =
            |picks: &Picks| PickTables { rows: queue.new_table(&picks.rows), queries: queue.new_table(&picks.queries) };
        Tables {
            drawing: place(&self.drawing),
            scored: place(&self.scored),
            entries: queue.new_table(&self.entries),
            turns: queue.new_table(&self.turns),
            draws: queue.new_table(&self.draws),
            draft_draws: (0..drafts).map(|depth| queue.new_table(&draws_at(depth))).collect(),
            draft_entries: (0..drafts as i32 - 1).map(|depth| queue.new_table(&entries_at(depth))).collect(),
        }
    }

    /// `sampled` has each draw's outcome. `reports` has the draws' and then the scored tokens'.
    pub(super) fn outputs(&self, sampled: &[i32], reports: &[Report]) -> Vec<RowOutput> {
        let (drawn_reports, scored_reports) = reports.split_at(self.draws.len());
        let token = |draw: usize| {
            let id = sampled[draw].try_into().ok()?;
            Some(Token { id, logprobs: self.drawing.queries[draw].answer(&drawn_reports[draw]) })
        };
        let score = |index: usize| self.scored.queries[index].answer(&scored_reports[index]);
        let output = |Share { draws, scored }: Share| {
            let scores: Vec<_> = scored.clone().map_while(score).collect();
            let not_finite = sampled[draws.clone()].contains(&NOT_FINITE) || scores.len() < scored.len();
            RowOutput { sampled: draws.map_while(token).collect(), scores, not_finite }
        };
        self.shares.iter().cloned().map(output).collect()
    }
}
