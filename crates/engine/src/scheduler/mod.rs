//! Continuous batching: decides what each step runs. Policy only: no device, no threads and no clock.
//!
//! A step spends one `budget` on sequences whose KV is missing: decodes first, then prefills by priority and
//! arrival. A prompt that does not fit what is left goes on in later steps (chunked prefill). Step n+1 is planned
//! before step n is committed. It chooses its number of `drafts`, and its masks may follow that commit.
//!
//! A `sequence` waits in the queue until it is admitted to a slot, and is then `running` until it ends or is preempted.

mod allowance;
mod budget;
mod commit;
mod cost;
pub(crate) mod drafts;
pub(crate) mod guard;
mod prefills;
mod running;
mod sequence;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use octavo_protocol::{Capacity, Row, RowMasks, Step};

use self::budget::{Budget, NEW_STREAM_TOKENS, Streams};
use self::cost::{CostModel, Load};
use self::drafts::{Drafter, Lookup};
use self::guard::NotFiniteGuard;
use self::running::{Exit, RunningSequence};
pub(crate) use self::sequence::Sequence;
use crate::kv::PagePool;
use crate::request::{Allowed, Event, Finish};
use crate::stats::Stats;

/// Names a request and orders it: the lowest is served first and preempted last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SequenceKey {
    priority: i32,
    arrival: u64,
}

/// A step in the making.
#[derive(Default)]
struct StepBuilder {
    step: Step,
    keys: Vec<SequenceKey>,
}

impl StepBuilder {
    fn push(&mut self, key: SequenceKey, row: Row) {
        self.step.rows.push(row);
        self.keys.push(key);
    }
}

struct StepInFlight {
    /// Each row's sequence.
    keys: Vec<SequenceKey>,
    load: Load,
    drafts: usize,
}

pub(crate) struct Scheduler {
    capacity: Capacity,
    pool: PagePool,
    free_slots: Vec<usize>,
    waiting: BTreeMap<SequenceKey, Sequence>,
    running: BTreeMap<SequenceKey, RunningSequence>,
    /// Oldest first.
    in_flight: VecDeque<StepInFlight>,
    /// None until a step with a chunk has been timed.
    cost: Option<CostModel>,
    /// Admission leaves room for every sequence to grow by this many tokens. It doubles with each preemption and
    /// shrinks as requests finish, so overload lengthens the queue and does not recompute the same work for ever.
    headroom: usize,
    /// The sequences whose masks the newest step has yet to be given.
    awaited: Vec<SequenceKey>,
    drafter: Drafter,
    /// The time of the latest step that had no prefill.
    decode_time: Duration,
    guard: NotFiniteGuard,
    arrivals: u64,
    stats: Stats,
}

impl Scheduler {
    pub(crate) fn new(capacity: Capacity, lookup: Option<Lookup>) -> Self {
        Self {
            capacity,
            pool: PagePool::new(capacity.pages),
            free_slots: (0..capacity.max_num_seqs).rev().collect(),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            in_flight: VecDeque::new(),
            cost: None,
            headroom: capacity.page_tokens,
            awaited: Vec::new(),
            drafter: Drafter::new(lookup),
            decode_time: Duration::ZERO,
            guard: NotFiniteGuard::default(),
            arrivals: 0,
            stats: Stats { accepted_by_position: vec![0; capacity.draft_tokens], ..Stats::default() },
        }
    }

    pub(crate) fn add(&mut self, sequence: Sequence, priority: i32) -> SequenceKey {
        self.arrivals += 1;
        let key = SequenceKey { priority, arrival: self.arrivals };
        self.enqueue(key, sequence);
        key
    }

    pub(crate) fn allow(&mut self, key: SequenceKey, allowed: Allowed) {
        let running = self.running.get_mut(&key).map(|running| &mut running.sequence);
        if let Some(sequence) = running.or(self.waiting.get_mut(&key)) {
            sequence.allowance.extend(allowed, sequence.tokens.len());
        }
    }

    /// Ends a request, queued or running. `finish` is none when its client has gone.
    pub(crate) fn end(&mut self, key: SequenceKey, finish: Option<Finish>) {
        let tell = |sequence: &Sequence| finish.into_iter().for_each(|finish| sequence.send(Event::Finished(finish)));
        if let Some(sequence) = self.dequeue(key) {
            tell(&sequence);
        } else if let Some(running) = self.running.get_mut(&key).filter(|it| it.exit != Some(Exit::Ended)) {
            tell(&running.sequence);
            running.exit = Some(Exit::Ended);
            self.release_if_left(key);
        }
    }

    pub(crate) fn end_all(&mut self, finish: &Finish) {
        let keys: Vec<_> = self.waiting.keys().chain(self.running.keys()).copied().collect();
        keys.into_iter().for_each(|key| self.end(key, Some(finish.clone())));
    }

    pub(crate) fn refuse_unstarted(&mut self) {
        let unstarted: Vec<_> = self.waiting.iter().filter(|(_, it)| !it.started).map(|(&key, _)| key).collect();
        unstarted.into_iter().for_each(|key| self.end(key, Some(Finish::ShuttingDown)));
    }

    pub(crate) fn reset_prefix_cache(&mut self) {
        self.pool.forget_all();
    }

    pub(crate) fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub(crate) fn decode_time(&self) -> Duration {
        self.decode_time
    }

    /// Whether the only step in flight awaits masks. Nothing is planned or committed before [`Self::take_masks`] then.
    pub(crate) fn masks_are_due(&self) -> bool {
        !self.awaited.is_empty() && self.in_flight.len() == 1
    }

    pub(crate) fn lacks_masks(&self) -> bool {
        self.awaited.iter().any(|key| self.running[key].lacks_mask())
    }

    pub(crate) fn all_requests_lack_masks(&self) -> bool {
        self.waiting.is_empty() && self.running.values().all(RunningSequence::lacks_mask)
    }

    /// The masks of each awaited row. One whose masks have not come gets none, and runs again when they have.
    pub(crate) fn take_masks(&mut self) -> Vec<RowMasks> {
        let take = |key| {
            let running = self.running.get_mut(&key).expect("a sequence runs until its rows have committed");
            self.stats.late_masks += u64::from(running.lacks_mask());
            running.take_masks()
        };
        self.awaited.drain(..).map(take).collect()
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats {
            running: self.running.values().filter(|running| running.exit != Some(Exit::Ended)).count(),
            waiting: self.waiting.len(),
            used_pages: self.capacity.pages - self.pool.available(),
            ..self.stats.clone()
        }
    }

    /// The next step, if anything can run.
    pub(crate) fn plan(&mut self) -> Option<Step> {
        let mut builder = StepBuilder::default();
        self.preempt_for_pages();
        let streams = self.streams();
        let decodes = self.plan_decodes(&mut builder);
        let mut budget = Budget::new(self.capacity.step_tokens, decodes, streams, self.cost);
        let prefilling = || self.running.values().filter(|running| !running.prefill_ready().is_empty());
        prefilling().for_each(|running| budget.stretch_for(running.prefill.clone()));
        // A prefill that needs several more steps lends up to half of each to much shorter ones.
        let first_prefill = prefilling().next().map(RunningSequence::prefill_ready);
        if let Some(long) = first_prefill.filter(|positions| !budget.holds(positions.clone())) {
            let mut loan = budget.lend_half();
            self.plan_prefills(&mut builder, &mut loan, long.len() / 2);
            budget.take_back(&loan);
        }
        self.plan_prefills(&mut builder, &mut budget, usize::MAX);
        if builder.keys.is_empty() {
            return None;
        }
        self.stats.count_step(budget.load.tokens());
        self.stats.steps_cut_short += u64::from(budget.ran_out_of_time);
        self.awaited = builder.step.awaited.iter().map(|&row| builder.keys[row]).collect();
        self.in_flight.push_back(StepInFlight { keys: builder.keys, load: budget.load, drafts: builder.step.drafts });
        Some(builder.step)
    }

    /// Preempts the last sequence while those before it lack pages. If only the last lacks them, it sits out.
    fn preempt_for_pages(&mut self) {
        // Pages that are already on their way back may be enough.
        while self.running.values().all(|running| running.exit.is_none()) {
            let short: usize = self.running.values().rev().skip(1).map(|it| it.pages_lacking(&self.capacity)).sum();
            let Some((&key, last)) = self.running.iter_mut().next_back() else { return };
            if short <= self.pool.available() {
                return;
            }
            last.exit = Some(Exit::Preempted);
            self.stats.preemptions += 1;
            self.headroom = (self.headroom * 2).min(self.capacity.context_tokens);
            self.release_if_left(key);
        }
    }

    fn streams(&self) -> Streams {
        let lengths = || self.running.values().filter_map(RunningSequence::streamed_tokens);
        Streams { all: lengths().count(), new: lengths().filter(|&tokens| tokens < NEW_STREAM_TOKENS).count() }
    }

    fn plan_decodes(&mut self, builder: &mut StepBuilder) -> Load {
        let decoding = self.running.values().filter(|running| running.decode_position(&self.capacity).is_some());
        let drafts = self.drafter.choose(decoding, &self.capacity);
        builder.step.drafts = drafts;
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
    fn release_if_left(&mut self, key: SequenceKey) {
        let left = |_: &SequenceKey, running: &mut RunningSequence| {
            running.exit.is_some() && running.rows_in_flight.is_empty()
        };
        let Some((_, running)) = self.running.extract_if(key..=key, left).next() else { return };
        self.pool.release(&running.block_table);
        self.free_slots.push(running.slot);
        if running.exit == Some(Exit::Preempted) {
            self.enqueue(key, running.sequence);
        } else {
            self.headroom = (self.headroom * 15 / 16).max(self.capacity.page_tokens);
        }
    }

    fn enqueue(&mut self, key: SequenceKey, sequence: Sequence) {
        self.stats.waiting_tokens += sequence.tokens.len();
        self.waiting.insert(key, sequence);
    }

    fn dequeue(&mut self, key: SequenceKey) -> Option<Sequence> {
        self.waiting.remove(&key).inspect(|sequence| self.stats.waiting_tokens -= sequence.tokens.len())
    }

    /// Panics if a page, a slot or a queued token is lost or counted twice.
    #[cfg(test)]
    pub(crate) fn audit(&self) {
        self.pool.audit(self.running.values().map(|running| running.block_table.as_slice()));
        let mut slots: Vec<_> = self.running.values().map(|it| it.slot).chain(self.free_slots.clone()).collect();
        slots.sort_unstable();
        assert!(slots.into_iter().eq(0..self.capacity.max_num_seqs));
        assert_eq!(self.stats.waiting_tokens, self.waiting.values().map(|it| it.tokens.len()).sum());
    }
}
