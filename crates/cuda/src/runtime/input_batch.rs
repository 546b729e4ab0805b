//! A step as the flat lists that kernels read, and the way back from their results to its rows.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use octavo_protocol::{Admission, Capacity, Row, RowOutput, Token, TokenId, Work};
use octavo_resolver::ShortPrefills;

use crate::driver::Ptr;
use crate::ops::batch::Chunk;
use crate::ops::queue::Queue;
use crate::ops::sampling::{LogprobsQuery, LogprobsReport, SampleParams};

/// What the device writes in place of a sampled token if the logits are not finite. It writes -2 for the samples that
/// follow a rejected draft.
const NOT_FINITE: i32 = -1;

/// What the host keeps for a slot.
#[derive(Clone, Copy)]
pub(crate) struct SlotState {
    pub(crate) params: SampleParams,
    query: LogprobsQuery,
    /// The pages in the slot's block table.
    pub(crate) pages: usize,
}

impl SlotState {
    pub(crate) fn empty() -> Self {
        Self { params: SampleParams::padding(), query: LogprobsQuery::drawn(None, 0), pages: 0 }
    }

    pub(crate) fn of(admission: &Admission, vocabulary: usize) -> Self {
        let query = LogprobsQuery::drawn(admission.sampling.logprobs, vocabulary);
        Self { params: SampleParams::of(admission, vocabulary), query, pages: 0 }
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
    /// A decode row, whose token and position the device takes from the slot. A negative slot makes it padding.
    fn held(slot: i32, depth: i32) -> Self {
        Self { slot, depth: if slot < 0 { -1 } else { depth }, position: -1, token: 0, next: 0 }
    }
}

/// A sequence's consecutive samples, and the rows of the batch that they come from.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SampledSequence {
    first_row: i32,
    first_sample: i32,
    sample_count: i32,
}

/// Where the results for one of the step's rows lie among the batch's samples and scored tokens.
#[derive(Clone, Default)]
struct OutputRanges {
    samples: Range<usize>,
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
    /// The most of those rows that one sequence has.
    pub(crate) longest_run: usize,
    pub(crate) chunks: Vec<Chunk>,
    /// With no prefill, every row is sampled and the launches depend on the number of sequences alone.
    pub(crate) has_prefill: bool,
    /// The sequences that sample in this step, padding included.
    pub(crate) sequences: Vec<SampledSequence>,
    pub(crate) sampled: LogitRows,
    /// The prompt rows whose next token is known, and only needs its log-probability.
    pub(crate) scored: LogitRows,
    entries: Vec<BatchRow>,
    sample_params: Vec<SampleParams>,
    output_ranges: Vec<OutputRanges>,
}

/// Where an [`InputBatch`]'s lists lie on the device.
pub(crate) struct Tables {
    pub(crate) entries: Ptr,
    pub(crate) sequences: Ptr,
    pub(crate) sample_params: Ptr,
    pub(crate) sampled: LogitRowTables,
    pub(crate) scored: LogitRowTables,
    /// For each draft, a `SampleParams` for each sampled sequence.
    pub(crate) draft_params: Vec<Ptr>,
    /// For each draft but the first, a `BatchRow` for each sampled sequence.
    pub(crate) draft_entries: Vec<Ptr>,
}

#[derive(Clone, Copy)]
pub(crate) struct LogitRowTables {
    pub(crate) rows: Ptr,
    pub(crate) queries: Ptr,
}

impl InputBatch {
    /// `padding` counts sequences.
    pub(crate) fn new(
        rows: &[Row],
        padding: usize,
        slot_states: &[SlotState],
        capacity: &Capacity,
        short_prefills: ShortPrefills,
    ) -> Self {
        let mut inputs = Self { output_ranges: vec![OutputRanges::default(); rows.len()], ..Self::default() };
        let mut prefills = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            match &row.work {
                Work::Decode { .. } => {
                    inputs.output_ranges[index].samples =
                        inputs.decode(&slot_states[row.slot], row.mask.is_some(), capacity);
                }
                Work::Prefill { start, tokens, next, score } => prefills.push((index, *start, tokens, *next, *score)),
            }
        }
        for _ in 0..padding {
            inputs.decode(&SlotState::empty(), false, capacity);
        }
        inputs.has_prefill = !prefills.is_empty();
        let mut decodes = inputs.entries.len();
        let (short, long): (Vec<_>, Vec<_>) = prefills.into_iter().partition(|&(_, start, tokens, ..)| {
            let is_short = short_prefills.takes(start, tokens.len(), decodes);
            decodes += if is_short { tokens.len() } else { 0 };
            is_short
        });
        inputs.decodes = decodes;
        inputs.longest_run = short.iter().map(|(_, _, tokens, ..)| tokens.len()).fold(inputs.longest_run, usize::max);
        for (index, start, tokens, next, score) in short.into_iter().chain(long) {
            let row = &rows[index];
            let first_row = inputs.entries.len();
            let chunk = Chunk { first_row, tokens: tokens.len(), start, slot: row.slot };
            inputs.prefill(chunk, tokens, next);
            inputs.chunks.extend((first_row >= decodes).then_some(chunk));
            if let Some(alternatives) = score {
                let following = tokens[1..].iter().copied().chain(next);
                let queries = following.map(|token| LogprobsQuery::known(token, alternatives, capacity.vocabulary));
                inputs.output_ranges[index].scored = inputs.score(first_row, queries);
            }
            if next.is_none() {
                inputs.output_ranges[index].samples =
                    inputs.sample_last_rows(&slot_states[row.slot], row.mask.is_some(), 1);
            }
        }
        inputs
    }

    fn decode(&mut self, slot_state: &SlotState, masked: bool, capacity: &Capacity) -> Range<usize> {
        self.entries
            .extend((0..=capacity.draft_tokens as i32).map(|depth| BatchRow::held(slot_state.params.slot, depth)));
        self.longest_run = 1 + capacity.draft_tokens;
        self.sample_last_rows(slot_state, masked, 1 + capacity.draft_tokens)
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

    /// Has one sequence sample from each of the batch's last `count` rows, and gives those samples' indices.
    fn sample_last_rows(&mut self, slot_state: &SlotState, masked: bool, count: usize) -> Range<usize> {
        let first_row = self.entries.len() - count;
        let first_sample = self.sample_params.len();
        self.sequences.push(SampledSequence {
            first_row: first_row as i32,
            first_sample: first_sample as i32,
            sample_count: count as i32,
        });
        for depth in 0..count {
            self.sample_params.push(slot_state.params.after(depth, masked));
            self.sampled.push(first_row + depth, slot_state.query);
        }
        first_sample..first_sample + count
    }

    /// Adds the lists to the queue's tables. Lists of the same lengths get the same addresses, which is what lets a
    /// CUDA graph be replayed on new ones.
    pub(crate) fn place(&self, queue: &mut Queue, drafts: usize) -> Tables {
        let first_params = || self.sequences.iter().map(|sequence| self.sample_params[sequence.first_sample as usize]);
        let params_at = |depth| first_params().map(|params| params.after(depth, false)).collect::<Vec<_>>();
        let entries_at = |depth| first_params().map(|params| BatchRow::held(params.slot, depth)).collect::<Vec<_>>();
        let mut place = |logit_rows: &LogitRows| LogitRowTables {
            rows: queue.new_table(&logit_rows.rows),
            queries: queue.new_table(&logit_rows.queries),
        };
        Tables {
            sampled: place(&self.sampled),
            scored: place(&self.scored),
            entries: queue.new_table(&self.entries),
            sequences: queue.new_table(&self.sequences),
            sample_params: queue.new_table(&self.sample_params),
            draft_params: (0..drafts).map(|depth| queue.new_table(&params_at(depth))).collect(),
            draft_entries: (0..drafts as i32 - 1).map(|depth| queue.new_table(&entries_at(depth))).collect(),
        }
    }

    /// The result for each of the step's rows. `sampled` has a token or a negative code for each sample; `reports` has
    /// the samples' log-probabilities, and then the scored tokens'.
    pub(crate) fn outputs(&self, sampled: &[i32], reports: &[LogprobsReport]) -> Vec<RowOutput> {
        let (sample_reports, scored_reports) = reports.split_at(self.sample_params.len());
        let token = |sample: usize| {
            let id = sampled[sample].try_into().ok()?;
            Some(Token { id, logprobs: self.sampled.queries[sample].answer(&sample_reports[sample]) })
        };
        let score = |index: usize| self.scored.queries[index].answer(&scored_reports[index]);
        let output = |OutputRanges { samples, scored }: OutputRanges| {
            let scores: Vec<_> = scored.clone().map_while(score).collect();
            let not_finite = sampled[samples.clone()].contains(&NOT_FINITE) || scores.len() < scored.len();
            RowOutput { sampled: samples.map_while(token).collect(), scores, not_finite }
        };
        self.output_ranges.iter().cloned().map(output).collect()
    }
}
