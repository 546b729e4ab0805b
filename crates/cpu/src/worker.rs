//! One rank's step: a pass over the model, then scores, tokens and drafts. Every rank of a tensor-parallel group
//! does all of it and, seeing the same logits, reaches the same tokens.

use std::ops::Range;

use candle_core::{Result, Tensor};
use octavo_ops::reference;
use octavo_protocol::{Row, RowMasks, RowOutput, Step, TokenId, Work};
use rayon::prelude::*;

use crate::interpreter::{ForwardBatch, Interpreter};
use crate::rows::{RowSlices, select_rows};
use crate::slot::CpuSlot;

/// Logits are made for this many tokens or sequences at a time, which bounds their memory.
const LOGIT_ROWS: usize = 64;

pub(crate) struct Worker {
    model: Interpreter,
    slots: Vec<CpuSlot>,
    runs_draft_layer: bool,
}

/// A row of the step as it runs. It holds its slot's state until the step ends.
struct RowState<'a> {
    row: &'a Row,
    sequence: CpuSlot,
    /// The position of the first of `tokens`.
    start: usize,
    tokens: Vec<TokenId>,
    /// Where the row's hidden states start; while drafting, where the latest one is.
    first_row: usize,
    /// How many of the last `tokens` have hidden states.
    row_count: usize,
    masks: RowMasks,
    output: RowOutput,
}

impl Worker {
    pub(crate) fn new(model: Interpreter, slots: usize, runs_draft_layer: bool) -> Self {
        Self { model, slots: (0..slots).map(|_| CpuSlot::default()).collect(), runs_draft_layer }
    }

    pub(crate) fn step(&mut self, step: &Step, await_masks: impl FnOnce() -> Vec<RowMasks>) -> Result<Vec<RowOutput>> {
        let (outputs, draft_passes) = match step.rows.len() {
            0 => self.model.skip_forward().map(|()| (Vec::new(), 0))?,
            _ => self.run_rows(step, await_masks)?,
        };
        // The step alone decides how many passes every rank makes.
        for _ in (draft_passes..step.drafts.max(1)).filter(|_| self.runs_draft_layer) {
            self.model.skip_draft()?;
        }
        Ok(outputs)
    }

    /// Gives the rows' outputs, and how many passes the draft layer has made.
    fn run_rows(
        &mut self,
        step: &Step,
        await_masks: impl FnOnce() -> Vec<RowMasks>,
    ) -> Result<(Vec<RowOutput>, usize)> {
        for admission in &step.admitted {
            self.slots[admission.slot] = CpuSlot::new(admission);
            if let Some(duplicate) = admission.duplicate {
                self.model.kv_pages().iter().for_each(|layer| layer.copy_page(duplicate));
            }
        }
        for guess in &step.guesses {
            let slot = &mut self.slots[guess.slot];
            slot.drafts = guess.drafts(slot.tokens.len(), step.drafts).into();
        }
        let slots = step.rows.iter().map(|row| (row, std::mem::take(&mut self.slots[row.slot])));
        let mut jobs: Vec<_> = slots.map(|(row, slot)| RowState::new(row, slot, step.drafts)).collect();
        let mut batch = ForwardBatch::default();
        let mut wanted = Vec::new();
        for job in &mut jobs {
            let end = batch.push(job.start, &job.tokens, &job.sequence) + job.tokens.len();
            let needs_only_last = !self.runs_draft_layer && matches!(job.row.work, Work::Prefill { score: None, .. });
            job.first_row = wanted.len();
            job.row_count = if needs_only_last { 1 } else { job.tokens.len() };
            wanted.extend(end - job.row_count..end);
        }
        let hidden = self.model.forward(&batch, &wanted)?;

        if !step.awaited.is_empty() {
            step.awaited.iter().zip(await_masks()).for_each(|(&index, masks)| jobs[index].masks = masks);
        }
        self.sample(&mut jobs, &hidden)?;
        for job in &mut jobs {
            self.score(job, &hidden)?;
        }
        let draft_passes = if self.runs_draft_layer { self.draft(&mut jobs, &hidden, step.drafts)? } else { 0 };
        let finish = |job: RowState<'_>| {
            let drafts = job.sequence.drafts.clone();
            self.slots[job.row.slot] = job.sequence;
            RowOutput { drafts, ..job.output }
        };
        Ok((jobs.into_iter().map(finish).collect(), draft_passes))
    }

    fn sample(&self, jobs: &mut [RowState<'_>], hidden: &Tensor) -> Result<()> {
        let mut jobs: Vec<_> = jobs.iter_mut().filter(|job| !job.sampled_rows().is_empty()).collect();
        self.with_logits(&mut jobs, hidden, RowState::sampled_rows, |job, logits, rows| {
            job.output = job.sequence.extend(rows.map(|row| logits.row(row)), &job.masks);
        })
    }

    fn score(&self, job: &mut RowState<'_>, hidden: &Tensor) -> Result<()> {
        let Work::Prefill { tokens, next, score: Some(top), .. } = &job.row.work else { return Ok(()) };
        let known: Vec<TokenId> = tokens[1..].iter().chain(next).copied().collect();
        for (chunk, known) in known.chunks(LOGIT_ROWS).enumerate() {
            let logits = self.model.logits(&hidden.narrow(0, job.first_row + chunk * LOGIT_ROWS, known.len())?)?;
            let logits = RowSlices::of(&logits)?;
            let scores =
                known.par_iter().enumerate().map(|(row, &token)| reference::logprobs(logits.row(row), token, *top));
            job.output.scores.par_extend(scores);
            job.output.not_finite |= !(0..known.len()).flat_map(|row| logits.row(row)).all(|logit| logit.is_finite());
        }
        Ok(())
    }

    /// Runs the draft (MTP) layer over every position whose next token is now known, to fill its cache, and then once more
    /// for each further draft, on its own last guess. Gives the number of passes.
    fn draft(&mut self, jobs: &mut [RowState<'_>], hidden: &Tensor, drafts: usize) -> Result<usize> {
        let mut batch = ForwardBatch::default();
        let mut kept_rows = Vec::new();
        for job in jobs.iter_mut().filter(|job| !job.masks.is_empty()) {
            let following = job.following_tokens();
            kept_rows.extend(job.first_row..job.first_row + following.len());
            job.first_row = batch.push(job.start, &following, &job.sequence) + following.len() - 1;
        }
        if kept_rows.is_empty() {
            return Ok(0);
        }
        let mut hidden = self.model.draft(&batch, select_rows(hidden, kept_rows)?)?;

        let mut jobs: Vec<_> = jobs.iter_mut().filter(|job| !job.output.sampled.is_empty()).collect();
        for guessed in 1..=drafts {
            let own_row = |job: &RowState<'_>| job.first_row..job.first_row + 1;
            self.with_logits(&mut jobs, &hidden, own_row, |job, logits, rows| {
                job.sequence.guess(logits.row(rows.start))
            })?;
            if guessed == drafts || jobs.is_empty() {
                return Ok(guessed);
            }
            let mut batch = ForwardBatch::default();
            let last = select_rows(&hidden, jobs.iter().map(|job| job.first_row))?;
            for RowState { sequence, first_row, .. } in jobs.iter_mut().map(|job| &mut **job) {
                let position = sequence.tokens.len() - 2 + guessed;
                *first_row = batch.push(position, &sequence.drafts[guessed - 1..], sequence);
            }
            hidden = self.model.draft(&batch, last)?;
        }
        Ok(1)
    }

    /// Calls `take` for each job, in parallel, with the logits of the hidden states that it `wants`.
    fn with_logits<'a>(
        &self,
        jobs: &mut [&mut RowState<'a>],
        hidden: &Tensor,
        wants: impl Fn(&RowState<'a>) -> Range<usize>,
        take: impl Fn(&mut RowState<'a>, &RowSlices<'_>, Range<usize>) + Sync,
    ) -> Result<()> {
        for jobs in jobs.chunks_mut(LOGIT_ROWS) {
            let mut wanted = Vec::new();
            let mut places = Vec::new();
            for rows in jobs.iter().map(|job| wants(job)) {
                places.push(wanted.len()..wanted.len() + rows.len());
                wanted.extend(rows);
            }
            let logits = self.model.logits(&select_rows(hidden, wanted)?)?;
            let logits = RowSlices::of(&logits)?;
            jobs.par_iter_mut().zip(places).for_each(|(job, place)| take(job, &logits, place));
        }
        Ok(())
    }
}

impl<'a> RowState<'a> {
    fn new(row: &'a Row, mut sequence: CpuSlot, drafts: usize) -> Self {
        sequence.block_table.extend(&row.new_pages);
        sequence.window_table.extend(&row.new_window_pages);
        sequence.drafts.truncate(drafts);
        let (start, tokens) = match &row.work {
            Work::Prefill { start, tokens, .. } => (*start, tokens.clone()),
            Work::Decode { .. } => {
                let start = sequence.tokens.len() - 1;
                (start, [&sequence.tokens[start..], &sequence.drafts].concat())
            }
        };
        let masks = vec![row.mask.clone(); 1 + drafts];
        Self { row, sequence, start, tokens, first_row: 0, row_count: 0, masks, output: RowOutput::default() }
    }

    /// The hidden states that the row may sample from.
    fn sampled_rows(&self) -> Range<usize> {
        let end = self.first_row + self.row_count;
        match self.row.work {
            Work::Prefill { next: Some(_), .. } => end..end,
            Work::Prefill { next: None, .. } => end - 1..end,
            Work::Decode { .. } => self.first_row..end,
        }
    }

    /// The token that follows each of the row's tokens, leaving out rejected drafts.
    fn following_tokens(&self) -> Vec<TokenId> {
        let sampled = self.output.sampled.iter().map(|token| token.id);
        match &self.row.work {
            Work::Prefill { tokens, next, .. } => tokens[1..].iter().chain(next).copied().chain(sampled).collect(),
            Work::Decode { .. } => sampled.collect(),
        }
    }
}
