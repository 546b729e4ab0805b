//! A step as the flat lists that kernels read, and the way back from their results to its rows.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use octavo_protocol::{Admission, Capacity, Row, RowOutput, Token, TokenId, Work};

use crate::driver::Ptr;
use crate::ops::batch::Chunk;
use crate::ops::queue::Queue;
use crate::ops::sampling::{LogprobsQuery, LogprobsReport, SampleParams};

/// A draw's outcome, in place of a token. The other one, -2, follows a rejected draft.
const NOT_FINITE: i32 = -1;

/// What the host keeps for a slot.
#[derive(Clone, Copy)]
pub(crate) struct SlotState {
    pub(crate) draw: SampleParams,
    query: LogprobsQuery,
    /// The length of its page table.
    pub(crate) pages: usize,
}

impl SlotState {
    pub(crate) fn empty() -> Self {
        Self { draw: SampleParams::padding(), query: LogprobsQuery::drawn(None, 0), pages: 0 }
    }

    pub(crate) fn of(admission: &Admission, vocabulary: usize) -> Self {
        let query = LogprobsQuery::drawn(admission.sampling.logprobs, vocabulary);
        Self { draw: SampleParams::of(admission, vocabulary), query, pages: 0 }
    }
}

/// One row of the batch; see `kernels/step/begin_pass.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BatchRow {
    slot: i32,
    depth: i32,
    position: i32,
    token: i32,
    next: i32,
}

impl BatchRow {
    /// One of the tokens that a slot holds, or padding if there is no slot.
    fn held(slot: i32, depth: i32) -> Self {
        Self { slot, depth: if slot < 0 { -1 } else { depth }, position: -1, token: 0, next: 0 }
    }
}

/// A sequence's consecutive draws, and the rows of the batch that they come from.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SampledSequence {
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
pub(crate) struct LogitRows {
    rows: Vec<i32>,
    queries: Vec<LogprobsQuery>,
}

impl LogitRows {
    pub(crate) fn len(&self) -> usize {
        self.rows.len()
    }

    fn push(&mut self, row: usize, query: LogprobsQuery) {
        self.rows.push(row as i32);
        self.queries.push(query);
    }
}

/// The batch holds decodes, then padding, then short prefills, then chunks.
#[derive(Default)]
pub(crate) struct InputBatch {
    /// The rows before the first chunk.
    pub(crate) decodes: usize,
    pub(crate) chunks: Vec<Chunk>,
    /// With no prefill, every row draws and the launches depend on the number of turns alone.
    pub(crate) has_prefill: bool,
    pub(crate) sequences: Vec<SampledSequence>,
    pub(crate) drawing: LogitRows,
    pub(crate) scored: LogitRows,
    entries: Vec<BatchRow>,
    draws: Vec<SampleParams>,
    shares: Vec<Share>,
}

/// Where the lists lie on the device.
pub(crate) struct Tables {
    pub(crate) entries: Ptr,
    pub(crate) sequences: Ptr,
    pub(crate) draws: Ptr,
    pub(crate) drawing: LogitRowTables,
    pub(crate) scored: LogitRowTables,
    /// For each draft, a `SampleParams` for each turn.
    pub(crate) draft_draws: Vec<Ptr>,
    /// For each draft but the first, an `BatchRow` for each turn.
    pub(crate) draft_entries: Vec<Ptr>,
}

#[derive(Clone, Copy)]
pub(crate) struct LogitRowTables {
    pub(crate) rows: Ptr,
    pub(crate) queries: Ptr,
}

impl InputBatch {
    /// `padding` counts sequences. A prefill of at most `short_prefill` tokens attends as decode rows do.
    pub(crate) fn new(
        rows: &[Row],
        padding: usize,
        slot_states: &[SlotState],
        capacity: &Capacity,
        short_prefill: usize,
    ) -> Self {
        let mut inputs = Self { shares: vec![Share::default(); rows.len()], ..Self::default() };
        let mut prefills = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            match &row.work {
                Work::Decode { .. } => {
                    inputs.shares[index].draws = inputs.decode(&slot_states[row.slot], row.mask.is_some(), capacity);
                }
                Work::Prefill { start, tokens, next, score } => prefills.push((index, *start, tokens, *next, *score)),
            }
        }
        for _ in 0..padding {
            inputs.decode(&SlotState::empty(), false, capacity);
        }
        inputs.has_prefill = !prefills.is_empty();
        prefills.sort_by_key(|(_, _, tokens, ..)| tokens.len() > short_prefill);
        for (index, start, tokens, next, score) in prefills {
            let (row, first_row) = (&rows[index], inputs.entries.len());
            let chunk = Chunk { first_row, tokens: tokens.len(), start, slot: row.slot };
            inputs.prefill(chunk, tokens, next);
            inputs.chunks.extend((chunk.tokens > short_prefill).then_some(chunk));
            if let Some(alternatives) = score {
                let following = tokens[1..].iter().copied().chain(next);
                let queries = following.map(|token| LogprobsQuery::known(token, alternatives, capacity.vocabulary));
                inputs.shares[index].scored = inputs.score(first_row, queries);
            }
            if next.is_none() {
                inputs.shares[index].draws = inputs.take_turn(&slot_states[row.slot], row.mask.is_some(), 1);
            }
        }
        inputs.decodes = inputs.chunks.first().map_or(inputs.entries.len(), |chunk| chunk.first_row);
        inputs
    }

    fn decode(&mut self, slot_state: &SlotState, masked: bool, capacity: &Capacity) -> Range<usize> {
        self.entries
            .extend((0..=capacity.draft_tokens as i32).map(|depth| BatchRow::held(slot_state.draw.slot, depth)));
        self.take_turn(slot_state, masked, 1 + capacity.draft_tokens)
    }

    fn prefill(&mut self, chunk: Chunk, tokens: &[TokenId], next: Option<TokenId>) {
        let entry = |(index, &token): (usize, &TokenId)| BatchRow {
            slot: chunk.slot as i32,
            depth: -1,
            position: (chunk.start + index) as i32,
            token: token as i32,
            next: tokens.get(index + 1).copied().or(next).map_or(-1, |next| next as i32),
        };
        self.entries.extend(tokens.iter().enumerate().map(entry));
    }

    fn score(&mut self, first_row: usize, queries: impl Iterator<Item = LogprobsQuery>) -> Range<usize> {
        let first = self.scored.len();
        queries.zip(first_row..).for_each(|(query, row)| self.scored.push(row, query));
        first..self.scored.len()
    }

    /// Draws from the batch's latest `draws` rows.
    fn take_turn(&mut self, slot_state: &SlotState, masked: bool, draws: usize) -> Range<usize> {
        let (first_row, first_draw) = (self.entries.len() - draws, self.draws.len());
        self.sequences.push(SampledSequence {
            first_row: first_row as i32,
            first_draw: first_draw as i32,
            draws: draws as i32,
        });
        for depth in 0..draws {
            self.draws.push(slot_state.draw.after(depth, masked));
            self.drawing.push(first_row + depth, slot_state.query);
        }
        first_draw..first_draw + draws
    }

    /// Lists of the same lengths get the same addresses, which is what lets a graph be replayed on new ones.
    pub(crate) fn place(&self, queue: &mut Queue, drafts: usize) -> Tables {
        let firsts = || self.sequences.iter().map(|turn| self.draws[turn.first_draw as usize]);
        let draws_at = |depth| firsts().map(|draw| draw.after(depth, false)).collect::<Vec<_>>();
        let entries_at = |depth| firsts().map(|draw| BatchRow::held(draw.slot, depth)).collect::<Vec<_>>();
        let mut place = |logit_rows: &LogitRows| LogitRowTables {
            rows: queue.new_table(&logit_rows.rows),
            queries: queue.new_table(&logit_rows.queries),
        };
        Tables {
            drawing: place(&self.drawing),
            scored: place(&self.scored),
            entries: queue.new_table(&self.entries),
            sequences: queue.new_table(&self.sequences),
            draws: queue.new_table(&self.draws),
            draft_draws: (0..drafts).map(|depth| queue.new_table(&draws_at(depth))).collect(),
            draft_entries: (0..drafts as i32 - 1).map(|depth| queue.new_table(&entries_at(depth))).collect(),
        }
    }

    /// `sampled` has each draw's outcome. `reports` has the draws' and then the scored tokens'.
    pub(crate) fn outputs(&self, sampled: &[i32], reports: &[LogprobsReport]) -> Vec<RowOutput> {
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
