//! The launches of one step: fill the batch, run the model, score, sample, accept, and draft.

use std::ops::Range;

use octavo_ops::Program;
use octavo_protocol::Capacity;
use octavo_resolver::{LM_HEAD_TOKENS, ShortPrefills};

use super::input_batch::{InputBatch, LogitRowTables, Tables};
use super::step_sizes::StepSizes;
use crate::driver::{Memory, Ptr};
use crate::error::Result;
use crate::lower::{LoweredModel, Parking};
use crate::ops::batch::Batch;
use crate::ops::comm::{GatheredRows, Shares};
use crate::ops::queue::{Queue, Workspace};
use crate::ops::sampling::{LogprobsQuery, LogprobsReport, SampleParams, Sampler};
use crate::ops::step::{Samples, Slots, copy_pages, fetch_tables, gather_rows};
use crate::ops::tensor::{Logits, Rows};

/// The pinned memory through which one step in flight talks to the host.
#[derive(Clone, Copy, Default)]
pub(super) struct HostAddresses {
    /// The queue's tables, which the step's first kernel fetches.
    pub(super) tables: Ptr,
    /// `int [samples]`.
    pub(super) sampled: Ptr,
    /// `LogprobsReport [samples + scored]`.
    pub(super) reports: Ptr,
    /// `int [drafts, sequences]`.
    pub(super) drafts: Ptr,
}

/// What sampling leaves for each row of logits.
#[derive(Clone, Copy)]
struct Results {
    /// `u64 [rows]`.
    winners: Option<Ptr>,
    /// `LogprobsReport [rows]`.
    reports: Option<Ptr>,
}

impl Results {
    fn starting_at(self, row: usize) -> impl Iterator<Item = GatheredRows> {
        let winners = self.winners.map(|start| GatheredRows::exact::<u64>(start.add::<u64>(row)));
        let reports = self.reports.map(|start| GatheredRows::exact::<LogprobsReport>(start.add::<LogprobsReport>(row)));
        winners.into_iter().chain(reports)
    }
}

pub(super) struct ModelRunner {
    pub(super) model: LoweredModel,
    pub(super) slots: Slots,
    /// Present if a chunk can be paused.
    parking: Option<Parking>,
    /// Without one, any drafts are the host's guesses.
    pub(super) has_draft_layer: bool,
    vocabulary: usize,
    head_scale: f32,
}

impl ModelRunner {
    pub(super) fn new(
        memory: &mut Memory,
        program: &Program,
        model: LoweredModel,
        capacity: &Capacity,
    ) -> Result<Self> {
        let slots = Slots::new(memory, capacity, &program.rope)?;
        let has_draft_layer = capacity.draft_tokens > 0 && program.draft.is_some();
        let parking = capacity.pausable_layers.map(|_| Parking::new(memory, program, capacity.most_paused_tokens()));
        let parking = parking.transpose()?;
        Ok(Self {
            model,
            slots,
            parking,
            has_draft_layer,
            vocabulary: program.vocabulary,
            head_scale: program.head.scale,
        })
    }

    pub(super) fn new_queue(&self, workspace: Workspace) -> Queue<'_> {
        Queue::new(&self.model.plan.card, self.model.plan.constants, workspace)
    }

    pub(super) fn short_prefills(&self) -> ShortPrefills {
        ShortPrefills::of(&self.model.plan)
    }

    /// Fills an empty queue with the step's launches, and gives how many of them can run before the masks have come.
    pub(super) fn step(&self, queue: &mut Queue, inputs: &InputBatch, sizes: &StepSizes, host: HostAddresses) -> usize {
        if inputs.decodes == 0 && inputs.chunks.is_empty() {
            return self.idle_step(queue, inputs.drafts, sizes);
        }
        let tables = inputs.place(queue, self.has_draft_layer);
        if inputs.has_prefill {
            let layers = if inputs.duplicates.is_empty() { Vec::new() } else { self.model.layer_pages() };
            copy_pages(queue, &layers, &inputs.duplicates);
        }
        if !self.has_draft_layer && inputs.drafts > 0 && !inputs.guesses.is_empty() {
            self.slots.take_guesses(queue, tables.guesses, inputs.guesses.len());
        }
        let batch = self.slots.begin_pass(queue, tables.entries, inputs.decodes, &inputs.chunks);
        let batch = Batch { longest_run: inputs.longest_run, dp_tokens: sizes.tokens.clone(), ..batch };
        let batch = self.forward(queue, inputs, batch);
        self.score(queue, inputs.scored.len(), tables.scored, host.reports.add::<LogprobsReport>(inputs.sampled.len()));
        let last_rows = (!inputs.sequences.is_empty()).then(|| self.sample(queue, inputs, &tables, host));
        // Other ranks' drafts wait for their masks, so even a rank that samples nothing holds its own back.
        let before_drafts = 1 + queue.launches.len();
        let runs_draft_layer = self.has_draft_layer && batch.tokens > 0;
        if runs_draft_layer && inputs.drafts == 0 {
            // Sampling has changed only the batch's tokens, which the embedding waits for. So the weights load meanwhile.
            self.model.fill_draft_cache(queue, &self.slots.shifted(batch));
        } else if runs_draft_layer {
            self.run_draft_layer(queue, batch);
            match last_rows {
                Some(last_rows) => self.draft(queue, inputs.sequences.len(), last_rows, &tables, sizes, host.drafts),
                None => self.skip_later_drafts(queue, inputs.drafts, sizes),
            }
        }
        fetch_tables(queue, host.tables);
        queue.launches.iter().position(Sampler::reads_masks).unwrap_or(before_drafts)
    }

    /// Runs the model, and gives the rows that have left its last layer.
    fn forward(&self, queue: &mut Queue, inputs: &InputBatch, batch: Batch) -> Batch {
        after_earlier_launches(queue, |queue| match inputs.layers.clone() {
            Some(layers) => {
                let parking = self.parking.as_ref().expect("only a device that can pause gets a layered chunk");
                self.model.forward_layered(queue, &batch, layers, parking);
            }
            None => self.model.forward(queue, &batch),
        });
        if inputs.pauses { batch.without_last_chunk() } else { batch }
    }

    /// A data-parallel rank with no rows still runs its experts for the others, in every pass that they make.
    fn idle_step(&self, queue: &mut Queue, drafts: usize, sizes: &StepSizes) -> usize {
        after_earlier_launches(queue, |queue| self.model.skip_forward(queue, &sizes.tokens));
        let first_part = queue.launches.len();
        if self.has_draft_layer && drafts > 0 {
            self.model.skip_draft(queue, &sizes.tokens);
            self.skip_later_drafts(queue, drafts, sizes);
        }
        first_part
    }

    fn skip_later_drafts(&self, queue: &mut Queue, drafts: usize, sizes: &StepSizes) {
        (1..drafts).for_each(|_| self.model.skip_draft(queue, &sizes.sequences));
    }

    fn score(&self, queue: &mut Queue, count: usize, logit_rows: LogitRowTables, reports: Ptr) {
        let results = Results { winners: None, reports: Some(reports) };
        self.with_logits(queue, self.model.hidden(), Some(logit_rows.rows), count, results, |queue, sampler, first| {
            sampler.report(
                queue,
                logit_rows.queries.add::<LogprobsQuery>(first),
                Ptr::NULL,
                reports.add::<LogprobsReport>(first),
            );
        });
    }

    /// Samples and accepts tokens, and gives the row of the batch that each sequence's last accepted token came from.
    fn sample(&self, queue: &mut Queue, inputs: &InputBatch, tables: &Tables, host: HostAddresses) -> Ptr {
        let count = inputs.sampled.len();
        let LogitRowTables { rows, queries } = tables.sampled;
        let samples = Samples { params: tables.sample_params, winners: queue.scratch::<u64>(count) };
        let rows = inputs.has_prefill.then_some(rows);
        let results = Results { winners: Some(samples.winners), reports: Some(host.reports) };
        self.with_logits(queue, self.model.hidden(), rows, count, results, |queue, sampler, first| {
            let winners = samples.winners.add::<u64>(first);
            sampler.draw(queue, samples.params.add::<SampleParams>(first), self.slots.sequences, winners);
            sampler.report(
                queue,
                queries.add::<LogprobsQuery>(first),
                winners,
                host.reports.add::<LogprobsReport>(first),
            );
        });
        self.slots.accept_tokens(queue, tables.sequences, inputs.sequences.len(), samples, host.sampled)
    }

    /// The MTP layer runs on prefills too, since that fills its own KV cache.
    fn run_draft_layer(&self, queue: &mut Queue, batch: Batch) {
        after_earlier_launches(queue, |queue| self.model.draft(queue, &self.slots.shifted(batch)));
    }

    /// Samples each sequence's first draft from the pass that has just run, and each later one from a pass of its own.
    /// A draft gets the noise that its position's real token will get, so the two agree as often as they can.
    fn draft(
        &self,
        queue: &mut Queue,
        sequences: usize,
        last_rows: Ptr,
        tables: &Tables,
        sizes: &StepSizes,
        reported: Ptr,
    ) {
        let hidden = self.model.hidden();
        let winners = queue.scratch::<u64>(sequences);
        let sample_from = |queue: &mut Queue, hidden: Rows, depth: usize| {
            let params = tables.draft_params[depth];
            let results = Results { winners: Some(winners), reports: None };
            self.with_logits(queue, hidden, None, sequences, results, |queue, sampler, first| {
                sampler.draw(queue, params.add::<SampleParams>(first), self.slots.sequences, winners.add::<u64>(first));
            });
            self.slots.keep_drafts(
                queue,
                Samples { params, winners },
                sequences,
                reported.add::<i32>(depth * sequences),
            );
        };
        let latest = queue.scratch_rows(sequences, hidden.width);
        gather_rows(queue, hidden, Some(last_rows), latest, sequences);
        sample_from(queue, latest, 0);
        if !tables.draft_entries.is_empty() {
            gather_rows(queue, latest, None, hidden, sequences);
        }
        for (&entries, depth) in tables.draft_entries.iter().zip(1..) {
            let batch = self.slots.begin_pass(queue, entries, sequences, &[]);
            self.run_draft_layer(queue, Batch { dp_tokens: sizes.sequences.clone(), ..batch });
            sample_from(queue, hidden, depth);
        }
    }

    /// Runs the LM head on the listed `rows` of `hidden`, or else on its first ones, a bounded number at a time.
    /// `work` gets each slice's logits and the index of its first row, and fills those rows of the `results`.
    /// Tensor-parallel ranks divide a large slice's rows among them, and then exchange only the results.
    fn with_logits(
        &self,
        queue: &mut Queue,
        hidden: Rows,
        rows: Option<Ptr>,
        count: usize,
        results: Results,
        work: impl Fn(&mut Queue, Sampler, usize),
    ) {
        for slice in (0..count).step_by(LM_HEAD_TOKENS).map(|first| first..count.min(first + LM_HEAD_TOKENS)) {
            queue.scope(|queue| {
                let input = select(queue, hidden, rows, &slice);
                let stride = self.vocabulary.next_multiple_of(4);
                let tp_group = self.model.tp_group();
                let shares = tp_group.and_then(|tp_group| tp_group.shares_of_logits(slice.len()));
                let sampled = shares.unwrap_or(Shares::undivided(slice.len()));
                let logits = Logits { start: queue.scratch::<f32>(sampled.longest() * stride), stride };
                let own = tp_group.map_or(logits, |tp_group| tp_group.logits_shard(queue, slice.len()));
                self.model.logits(queue, input, slice.len(), own);
                if let Some(tp_group) = tp_group {
                    tp_group.gather_logits(queue, own, (slice.len(), shares), logits);
                }
                let sampler = Sampler::new(logits, sampled.own().len(), self.vocabulary, self.head_scale);
                work(queue, sampler, slice.start + sampled.own().start);
                if let Some((tp_group, shares)) = tp_group.zip(shares) {
                    results.starting_at(slice.start).for_each(|rows| tp_group.all_gather_rows(queue, rows, shares));
                }
            });
        }
    }
}

fn select(queue: &mut Queue, hidden: Rows, rows: Option<Ptr>, slice: &Range<usize>) -> Rows {
    let Some(rows) = rows else { return hidden.skip(slice.start) };
    let gathered = queue.scratch_rows(slice.len(), hidden.width);
    gather_rows(queue, hidden, Some(rows.add::<i32>(slice.start)), gathered, slice.len());
    gathered
}

/// Turns PDL off for a pass's first launch, since the pass's kernels read the batch ahead of their inputs.
fn after_earlier_launches(queue: &mut Queue, pass: impl FnOnce(&mut Queue)) {
    queue.keep_next_in_order();
    queue.scope(pass);
}
