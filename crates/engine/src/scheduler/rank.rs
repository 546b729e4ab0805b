//! One data-parallel rank's requests, slots and pages.
//!
//! A `sequence` waits in the queue until it is admitted to a slot, and is then `running` until it ends or is preempted.

use std::collections::BTreeMap;

use octavo_protocol::Capacity;

use super::budget::{Budget, NEW_STREAM_TOKENS, Streams};
use super::cost::{CostModel, Load};
use super::guard::NotFiniteGuard;
use super::pausing::Pausing;
use super::running::{Exit, RunningSequence};
use super::{Sequence, SequenceKey, StepBuilder, drafts};
use crate::kv::PagePool;
use crate::request::{Allowed, Event, Finish};
use crate::stats::{HostStats, Stats};

pub(super) struct RankScheduler {
    pub(super) capacity: Capacity,
    pub(super) pool: PagePool,
    pub(super) free_slots: Vec<usize>,
    pub(super) waiting: BTreeMap<SequenceKey, Sequence>,
    pub(super) running: BTreeMap<SequenceKey, RunningSequence>,
    /// Admission leaves room for every sequence to grow by this many tokens. It doubles with each preemption and
    /// shrinks as requests finish, so overload lengthens the queue and does not recompute the same work for ever.
    pub(super) headroom: usize,
    pub(super) pausing: Option<Pausing>,
    pub(super) guard: NotFiniteGuard,
    pub(super) stats: Stats,
}

impl RankScheduler {
    pub(super) fn new(capacity: Capacity, dp_rank: usize) -> Self {
        Self {
            capacity,
            pool: PagePool::new(&capacity, dp_rank),
            free_slots: capacity.slots(dp_rank).rev().collect(),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            headroom: capacity.page_tokens,
            pausing: Pausing::of(&capacity),
            guard: NotFiniteGuard::default(),
            stats: Stats { accepted_by_position: vec![0; capacity.draft_tokens], ..Stats::default() },
        }
    }

    pub(super) fn allow(&mut self, key: SequenceKey, allowed: Allowed) {
        let running = self.running.get_mut(&key).map(|running| &mut running.sequence);
        if let Some(sequence) = running.or(self.waiting.get_mut(&key)) {
            sequence.allowance.extend(allowed, sequence.tokens.len());
        }
    }

    pub(super) fn end(&mut self, key: SequenceKey, finish: Option<Finish>) {
        let tell = |sequence: &Sequence| finish.into_iter().for_each(|finish| sequence.send(Event::Finished(finish)));
        if let Some(sequence) = self.dequeue(key) {
            tell(&sequence);
        } else if let Some(running) = self.running.get_mut(&key).filter(|it| it.exit != Some(Exit::Ended)) {
            tell(&running.sequence);
            running.exit = Some(Exit::Ended);
            self.release_if_left(key);
        }
    }

    pub(super) fn stats(&self) -> Stats {
        Stats {
            running: self.requests() - self.waiting.len(),
            waiting: self.waiting.len(),
            used_pages: self.capacity.pages - self.pool.available(),
            host: HostStats { hits: self.stats.host.hits, ..self.pool.host_stats() },
            ..self.stats.clone()
        }
    }

    pub(super) fn requests(&self) -> usize {
        self.waiting.len() + self.running.values().filter(|running| running.exit != Some(Exit::Ended)).count()
    }

    /// The tokens that are queued or have yet to be prefilled.
    pub(super) fn backlog(&self) -> usize {
        self.stats.waiting_tokens + self.running.values().map(|running| running.prefill_ready().len()).sum::<usize>()
    }

    pub(super) fn streams(&self) -> Streams {
        let lengths = || self.running.values().filter_map(RunningSequence::streamed_tokens);
        Streams { all: lengths().count(), new: lengths().filter(|&tokens| tokens < NEW_STREAM_TOKENS).count() }
    }

    pub(super) fn decoding(&self) -> impl Iterator<Item = &RunningSequence> {
        self.running.values().filter(|running| running.decode_position(&self.capacity).is_some())
    }

    /// Preempts the last sequence while those before it lack pages. If only the last lacks them, it sits out.
    pub(super) fn preempt_for_pages(&mut self) {
        // Pages that are already on their way back may be enough.
        while self.running.values().all(|running| running.exit.is_none()) {
            let short: usize = self.running.values().rev().skip(1).map(|it| it.pages_lacking(&self.capacity)).sum();
            let Some((&key, last)) = self.running.iter_mut().next_back() else { return };
            if short <= self.pool.available_soon() {
                return;
            }
            last.exit = Some(Exit::Preempted);
            self.stats.preemptions += 1;
            self.headroom = (self.headroom * 2).min(self.capacity.context_tokens);
            self.release_if_left(key);
        }
    }

    /// Adds this rank's rows, if it has any, to a step for which `streams` wait, and gives what they have spent.
    pub(super) fn plan(&mut self, builder: &mut StepBuilder, streams: Streams, cost: Option<CostModel>) -> Budget {
        let decodes = self.plan_decodes(builder);
        let paused = self.paused_chunk();
        let mut budget = Budget::new(self.capacity.step_tokens, decodes, streams, self.backlog(), cost)
            .with_pausing(self.pausing, paused.as_ref().map(|(_, chunk)| chunk));
        let prefilling = || self.running.values().filter(|running| !running.prefill_ready().is_empty());
        prefilling().for_each(|running| budget.stretch_for(running.prefill.clone()));
        // A prefill that needs several more steps lends up to half of each to much shorter ones.
        let first_prefill = prefilling().next().map(RunningSequence::prefill_ready);
        if let Some(long) = first_prefill.filter(|positions| !budget.holds(positions.clone())) {
            let mut loan = budget.lend_half();
            self.plan_prefills(builder, &mut loan, long.len() / 2);
            budget.take_back(&loan);
        }
        // Whatever its place in the order, since other prompts may be waiting for it to end.
        if let Some((key, chunk)) = paused
            && let Some(portion) = budget.take_layers(chunk)
        {
            self.plan_portion(builder, key, portion);
        }
        self.plan_prefills(builder, &mut budget, usize::MAX);
        if budget.load.tokens() > 0 {
            let unfinished = self.paused_chunk().map_or(0, |_| budget.load.layered_tokens);
            self.stats.count_step(budget.load.tokens() - unfinished);
        }
        budget
    }

    fn plan_decodes(&mut self, builder: &mut StepBuilder) -> Load {
        let drafts = builder.step.drafts;
        let mut load = Load::default();
        for (&key, running) in &mut self.running {
            if load.tokens() + 1 + drafts > self.capacity.step_tokens {
                break;
            }
            let guess = drafts::guess(running, drafts);
            if let Some((row, awaits_masks)) =
                running.plan_decode(&self.capacity, &mut self.pool, drafts, guess.clone())
            {
                builder.step.guesses.extend(guess);
                builder.step.awaited.extend(awaits_masks.then_some(builder.keys.len()));
                builder.push(key, row);
                load = load + Load::of_decode(1 + drafts, running.sequence.tokens.len());
            }
        }
        load
    }

    /// Frees the slot and pages of a sequence that has left and has no row in flight. Nothing else frees them.
    pub(super) fn release_if_left(&mut self, key: SequenceKey) {
        let left = |_: &SequenceKey, running: &mut RunningSequence| {
            running.exit.is_some() && running.rows_in_flight.is_empty()
        };
        let Some((_, mut running)) = self.running.extract_if(key..=key, left).next() else { return };
        running.keep_on_host(&mut self.pool, &self.capacity);
        running.offer_last_page(&mut self.pool, &self.capacity);
        running.held_pages().for_each(|pages| self.pool.release(pages));
        self.free_slots.push(running.slot);
        if running.exit == Some(Exit::Preempted) {
            self.enqueue(key, running.sequence);
        } else {
            self.headroom = (self.headroom * 15 / 16).max(self.capacity.page_tokens);
        }
    }

    pub(super) fn enqueue(&mut self, key: SequenceKey, sequence: Sequence) {
        self.stats.waiting_tokens += sequence.tokens.len();
        self.waiting.insert(key, sequence);
    }

    pub(super) fn dequeue(&mut self, key: SequenceKey) -> Option<Sequence> {
        self.waiting.remove(&key).inspect(|sequence| self.stats.waiting_tokens -= sequence.tokens.len())
    }

    /// Panics if a page, a slot or a queued token is lost or counted twice.
    #[cfg(test)]
    pub(super) fn audit(&self, dp_rank: usize) {
        self.pool.audit(self.running.values().flat_map(RunningSequence::held_pages));
        assert!(self.running.values().all(|it| it.load.is_none() || it.rows_in_flight.is_empty()));
        assert!(self.running.values().filter_map(RunningSequence::paused_chunk).count() <= 1);
        let mut slots: Vec<_> = self.running.values().map(|it| it.slot).chain(self.free_slots.clone()).collect();
        slots.sort_unstable();
        assert!(slots.into_iter().eq(self.capacity.slots(dp_rank)));
        assert_eq!(self.stats.waiting_tokens, self.waiting.values().map(|it| it.tokens.len()).sum());
    }
}
