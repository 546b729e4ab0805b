//! A step as the flat lists that kernels read, and the way back from their results to its rows.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use octavo_protocol::{Admission, Capacity, PageDuplicate, RowMasks, RowOutput, Step, Token, TokenId, TokenMask, Work};
use octavo_resolver::ShortPrefills;

use crate::driver::Ptr;
use crate::ops::batch::Chunk;
use crate::ops::masks::MaskPlace;
use crate::ops::queue::Queue;
use crate::ops::sampling::{LogprobsQuery, LogprobsReport, SampleParams};
use crate::ops::step::GuessRow;

/// What the device writes in place of a sampled token if the logits are not finite. It writes -2 for the samples that
/// follow a rejected draft or lack their mask.
const NOT_FINITE: i32 = -1;

/// What the host keeps for a slot.
#[derive(Clone, Copy)]
pub(crate) struct SlotState {
    pub(crate) params: SampleParams,
    query: LogprobsQuery,
    /// Those of the slot's block table, and of its sliding window's.
    pub(crate) table_lengths: [usize; 2],
}

impl SlotState {
    pub(crate) fn empty() -> Self {
        Self { params: SampleParams::padding(), query: LogprobsQuery::drawn(None, 0), table_lengths: [0; 2] }
    }

    pub(crate) fn of(admission: &Admission, vocabulary: usize) -> Self {
        let query = LogprobsQuery::drawn(admission.sampling.logprobs, vocabulary);
        Self { params: SampleParams::of(admission, vocabulary), query, table_lengths: [0; 2] }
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
    /// Its index among the sequences that sample.
    sequence: usize,
}

/// Where a sequence's samples find their masks.
#[derive(Clone, Copy)]
enum MaskPlaces {
    Shared(Option<usize>),
    /// Each has its own, from this one on.
    From(usize),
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

/// The batch holds decodes, then padding, then short prefills, then chunks, of which a layered one is the last.
#[derive(Default)]
pub(crate) struct InputBatch {
    /// The rows before the first chunk.
    pub(crate) decodes: usize,
    /// The most of those rows that one sequence has.
    pub(crate) longest_run: usize,
    pub(crate) chunks: Vec<Chunk>,
    /// The layers that the last chunk goes through, if not all, and whether it is then paused.
    pub(crate) layers: Option<Range<usize>>,
    pub(crate) pauses: bool,
    /// With no prefill, every row is sampled and the launches depend on the number of sequences alone.
    pub(crate) has_prefill: bool,
    pub(crate) duplicates: Vec<PageDuplicate>,
    /// The sequences that sample in this step, padding included.
    pub(crate) sequences: Vec<SampledSequence>,
    pub(crate) sampled: LogitRows,
    /// The prompt rows whose next token is known, and only needs its log-probability.
    pub(crate) scored: LogitRows,
    /// See [`Step::drafts`].
    pub(crate) drafts: usize,
    /// The places of the step's mask table. Those of awaited rows come first.
    pub(crate) masks: Vec<MaskPlace>,
    /// One for each decoding sequence, padding included.
    pub(crate) guesses: Vec<GuessRow>,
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
    pub(crate) guesses: Ptr,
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
        step: &Step,
        padding: usize,
        slot_states: &[SlotState],
        capacity: &Capacity,
        short_prefills: ShortPrefills,
    ) -> Self {
        let Step { ref rows, drafts, .. } = *step;
        let mut inputs = Self { drafts, output_ranges: vec![OutputRanges::default(); rows.len()], ..Self::default() };
        let masks = inputs.place_masks(step);
        let mut prefills = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            match &row.work {
                Work::Decode { .. } => {
                    inputs.output_ranges[index] = inputs.decode(&slot_states[row.slot], masks[index])
                }
                Work::Prefill { start, tokens, next, score } => prefills.push((index, *start, tokens, *next, *score)),
            }
        }
        for _ in 0..padding {
            inputs.decode(&SlotState::empty(), MaskPlaces::Shared(None));
        }
        inputs.guesses = step.guesses.iter().map(GuessRow::of).collect();
        inputs.guesses.resize(inputs.sequences.len(), GuessRow::NONE);
        inputs.has_prefill = !prefills.is_empty();
        inputs.duplicates = step.admitted.iter().filter_map(|admission| admission.duplicate).collect();
        inputs.layers = step.layered.as_ref().map(|layered| layered.layers.clone());
        inputs.pauses = step.layered.as_ref().is_some_and(|layered| layered.pauses(capacity));
        let is_layered = |index: usize| step.layered.as_ref().is_some_and(|layered| layered.slot == rows[index].slot);
        prefills.sort_by_key(|&(index, ..)| is_layered(index));
        let mut decodes = inputs.entries.len();
        let (short, long): (Vec<_>, Vec<_>) = prefills.into_iter().partition(|&(index, start, tokens, ..)| {
            let is_short = !is_layered(index) && short_prefills.takes(start, tokens.len(), decodes);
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
            if is_layered(index) && inputs.pauses {
                continue;
            }
            if let Some(alternatives) = score {
                let following = tokens[1..].iter().copied().chain(next);
                let queries = following.map(|token| LogprobsQuery::known(token, alternatives, capacity.vocabulary));
                inputs.output_ranges[index].scored = inputs.score(first_row, queries);
            }
            if next.is_none() {
                let scored = inputs.output_ranges[index].scored.clone();
                let ranges = inputs.sample_last_rows(&slot_states[row.slot], masks[index], 1);
                inputs.output_ranges[index] = OutputRanges { scored, ..ranges };
            }
        }
        inputs
    }

    /// Gives each row its places in the mask table.
    fn place_masks(&mut self, step: &Step) -> Vec<MaskPlaces> {
        let samples = 1 + self.drafts;
        self.masks = vec![MaskPlace::Missing; step.awaited.len() * samples];
        let mut share = |mask: &TokenMask| {
            self.masks.push(MaskPlace::Only(mask.clone()));
            self.masks.len() - 1
        };
        let mut places =
            Vec::from_iter(step.rows.iter().map(|row| MaskPlaces::Shared(row.mask.as_ref().map(&mut share))));
        for (index, &row) in step.awaited.iter().enumerate() {
            places[row] = MaskPlaces::From(index * samples);
        }
        places
    }

    pub(crate) fn fill_awaited_masks(&mut self, masks: &[RowMasks]) {
        for (places, masks) in self.masks.chunks_mut(1 + self.drafts).zip(masks) {
            for (place, mask) in places.iter_mut().zip(masks) {
                *place = mask.clone().map_or(MaskPlace::AnyToken, MaskPlace::Only);
            }
        }
    }

    fn decode(&mut self, slot_state: &SlotState, masks: MaskPlaces) -> OutputRanges {
        self.entries.extend((0..=self.drafts as i32).map(|depth| BatchRow::held(slot_state.params.slot, depth)));
        self.longest_run = 1 + self.drafts;
        self.sample_last_rows(slot_state, masks, 1 + self.drafts)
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
    fn sample_last_rows(&mut self, slot_state: &SlotState, masks: MaskPlaces, count: usize) -> OutputRanges {
        let first_row = self.entries.len() - count;
        let first_sample = self.sample_params.len();
        self.sequences.push(SampledSequence {
            first_row: first_row as i32,
            first_sample: first_sample as i32,
            sample_count: count as i32,
        });
        for depth in 0..count {
            let mask_place = match masks {
                MaskPlaces::Shared(place) => place,
                MaskPlaces::From(first) => Some(first + depth),
            };
            self.sample_params.push(slot_state.params.after(depth, mask_place));
            self.sampled.push(first_row + depth, slot_state.query);
        }
        OutputRanges { samples: first_sample..first_sample + count, scored: 0..0, sequence: self.sequences.len() - 1 }
    }

    /// Adds the lists to the queue's tables. Lists of the same lengths get the same addresses, which is what lets a
    /// CUDA graph be replayed on new ones.
    pub(crate) fn place(&self, queue: &mut Queue, has_draft_layer: bool) -> Tables {
        let (drafts, guesses) = if has_draft_layer { (self.drafts, &[][..]) } else { (0, &self.guesses[..]) };
        let first_params = || self.sequences.iter().map(|sequence| self.sample_params[sequence.first_sample as usize]);
        let params_at = |depth| first_params().map(|params| params.after(depth, None)).collect::<Vec<_>>();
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
            guesses: queue.new_table(if self.drafts > 0 { guesses } else { &[] }),
            draft_params: (0..drafts).map(|depth| queue.new_table(&params_at(depth))).collect(),
            draft_entries: (0..drafts as i32 - 1).map(|depth| queue.new_table(&entries_at(depth))).collect(),
        }
    }

    /// The result for each of the step's rows. `sampled` has a token or a negative code for each sample; `reports` has
    /// the samples' log-probabilities, and then the scored tokens'. `drafts` has each sequence's first draft, then
    /// each one's second, and so on.
    pub(crate) fn outputs(&self, sampled: &[i32], reports: &[LogprobsReport], drafts: &[TokenId]) -> Vec<RowOutput> {
        let (sample_reports, scored_reports) = reports.split_at(self.sample_params.len());
        let token = |sample: usize| {
            let id = sampled[sample].try_into().ok()?;
            Some(Token { id, logprobs: self.sampled.queries[sample].answer(&sample_reports[sample]) })
        };
        let score = |index: usize| self.scored.queries[index].answer(&scored_reports[index]);
        let output = |OutputRanges { samples, scored, sequence }: OutputRanges| {
            let scores: Vec<_> = scored.clone().map_while(score).collect();
            let not_finite = sampled[samples.clone()].contains(&NOT_FINITE) || scores.len() < scored.len();
            let own_drafts = drafts.iter().skip(sequence).step_by(self.sequences.len().max(1));
            let drafts = if samples.is_empty() { Vec::new() } else { own_drafts.copied().collect() };
            RowOutput { sampled: samples.map_while(token).collect(), drafts, scores, not_finite }
        };
        self.output_ranges.iter().cloned().map(output).collect()
    }
}
