//! Continuous batching: decides what each step runs. Policy only: no device, no threads and no clock.
//!
//! A step spends one `budget` on sequences whose KV is missing: decodes first, then prefills by priority and
//! arrival. A prompt that does not fit what is left goes on in later steps (chunked prefill), by `pausing` a
//! chunk between layers if its context is long. Step n+1 is planned before step n is committed, with all the `lateness`
//! that is safe. It chooses its number of `drafts`, and its masks may follow that commit. A sequence whose prefix was
//! `offload`ed gets no row until that has been loaded.
//!
//! Each data-parallel `rank` has its own queue, pages and budget, and `placement` gives it requests. Their experts tie
//! the ranks together, so a step's drafts, its time and the streams that wait for it are common to all, and a `hold`
//! starts their prompts together.

mod allowance;
mod budget;
mod commit;
mod cost;
pub(crate) mod drafts;
pub(crate) mod guard;
mod hold;
mod lateness;
mod offload;
mod pausing;
mod placement;
mod prefills;
mod rank;
mod running;
mod sequence;

use std::collections::VecDeque;
use std::num::NonZero;
use std::time::Duration;

use octavo_protocol::{Capacity, Row, RowMasks, Step};

use self::budget::Streams;
use self::cost::{CostModel, Load};
use self::drafts::{Drafter, Lookup};
use self::hold::PrefillHold;
use self::lateness::LatePlanning;
use self::rank::RankScheduler;
use self::running::RunningSequence;
pub(crate) use self::sequence::Sequence;
use crate::kv::KvEventQueue;
use crate::request::{Allowed, Finish};
use crate::stats::{Stats, StepStats};

/// Names a request and orders it: the lowest is served first and preempted last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SequenceKey {
    priority: i32,
    arrival: u64,
    pub(crate) dp_rank: usize,
}

/// A step in the making.
#[derive(Default)]
struct StepBuilder {
    step: Step,
    keys: Vec<SequenceKey>,
    /// The last arrival that may start.
    released: u64,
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
    /// That of the rank for which the others will wait.
    load: Load,
    drafts: usize,
}

pub(crate) struct Scheduler {
    capacity: Capacity,
    ranks: Vec<RankScheduler>,
    /// Oldest first.
    in_flight: VecDeque<StepInFlight>,
    /// None until a step with a chunk has been timed.
    cost: Option<CostModel>,
    /// The sequences whose masks the newest step has yet to be given.
    awaited: Vec<SequenceKey>,
    drafter: Drafter,
    hold: Option<PrefillHold>,
    /// The time of the latest step that had no prefill.
    decode_time: Duration,
    late_planning: LatePlanning,
    arrivals: u64,
    step_stats: StepStats,
}

impl Scheduler {
    pub(crate) fn new(capacity: Capacity, lookup: Option<Lookup>) -> Self {
        Self {
            capacity,
            ranks: (0..capacity.dp_ranks).map(|dp_rank| RankScheduler::new(capacity, dp_rank)).collect(),
            in_flight: VecDeque::new(),
            cost: None,
            awaited: Vec::new(),
            drafter: Drafter::new(lookup),
            hold: Some(PrefillHold::default()),
            decode_time: Duration::ZERO,
            late_planning: LatePlanning::default(),
            arrivals: 0,
            step_stats: StepStats::default(),
        }
    }

    pub(crate) fn never_hold_prefills(&mut self) {
        self.hold = None;
    }

    pub(crate) fn pause_after_every(&mut self, layers: NonZero<usize>) {
        self.ranks.iter_mut().for_each(|rank| rank.pausing = rank.pausing.map(|it| it.after_every(layers)));
    }

    /// Queues a request on the given rank, which must exist, or else on the best one.
    pub(crate) fn add(&mut self, sequence: Sequence, priority: i32, dp_rank: Option<usize>) -> SequenceKey {
        let dp_rank = dp_rank.unwrap_or_else(|| self.place(&sequence));
        self.arrivals += 1;
        let key = SequenceKey { priority, arrival: self.arrivals, dp_rank };
        self.ranks[dp_rank].enqueue(key, sequence);
        key
    }

    pub(crate) fn place(&self, sequence: &Sequence) -> usize {
        placement::place(&self.ranks, sequence, self.arrivals as usize)
    }

    pub(crate) fn allow(&mut self, key: SequenceKey, allowed: Allowed) {
        self.ranks[key.dp_rank].allow(key, allowed);
    }

    /// Ends a request, queued or running. `finish` is none when its client has gone.
    pub(crate) fn end(&mut self, key: SequenceKey, finish: Option<Finish>) {
        self.ranks[key.dp_rank].end(key, finish);
    }

    pub(crate) fn end_all(&mut self, finish: &Finish) {
        let keys = self.ranks.iter().flat_map(|rank| rank.waiting.keys().chain(rank.running.keys()));
        Vec::from_iter(keys.copied()).into_iter().for_each(|key| self.end(key, Some(finish.clone())));
    }

    pub(crate) fn refuse_unstarted(&mut self) {
        let waiting = self.ranks.iter().flat_map(|rank| &rank.waiting);
        let unstarted: Vec<_> = waiting.filter(|(_, it)| !it.started).map(|(&key, _)| key).collect();
        unstarted.into_iter().for_each(|key| self.end(key, Some(Finish::ShuttingDown)));
    }

    pub(crate) fn reset_prefix_cache(&mut self) {
        self.ranks.iter_mut().for_each(|rank| rank.pool.forget_all());
    }

    /// Takes a queue for each rank, or none.
    pub(crate) fn send_kv_events_to(&mut self, queues: &[KvEventQueue]) {
        self.ranks.iter_mut().zip(queues).for_each(|(rank, queue)| rank.pool.send_events_to(queue.clone()));
    }

    #[cfg(test)]
    pub(crate) fn cached_hashes(&self, tier: crate::Tier) -> impl Iterator<Item = crate::kv::PageHash> {
        self.ranks.iter().flat_map(move |rank| rank.pool.cached_hashes(tier))
    }

    pub(crate) fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub(crate) fn decode_time(&self) -> Duration {
        self.decode_time
    }

    /// How long after the only step in flight has begun the next should be planned. Prompts that are here wait for none.
    pub(crate) fn planning_delay(&self) -> Duration {
        let running = self.in_flight.front().filter(|_| self.ranks.iter().all(|rank| rank.backlog() == 0));
        running.map_or(Duration::ZERO, |step| self.late_planning.delay(step.load))
    }

    /// Whether the only step in flight awaits masks. Nothing is planned or committed before [`Self::take_masks`] then.
    pub(crate) fn masks_are_due(&self) -> bool {
        !self.awaited.is_empty() && self.in_flight.len() == 1
    }

    pub(crate) fn lacks_masks(&self) -> bool {
        self.awaited.iter().any(|key| self.ranks[key.dp_rank].running[key].lacks_mask())
    }

    pub(crate) fn all_requests_lack_masks(&self) -> bool {
        self.ranks.iter().all(|rank| rank.waiting.is_empty() && rank.running.values().all(RunningSequence::lacks_mask))
    }

    /// The masks of each awaited row. One whose masks have not come gets none, and runs again when they have.
    pub(crate) fn take_masks(&mut self) -> Vec<RowMasks> {
        let take = |key: SequenceKey| {
            let running = self.ranks[key.dp_rank].running.get_mut(&key);
            let running = running.expect("a sequence runs until its rows have committed");
            self.step_stats.late_masks += u64::from(running.lacks_mask());
            running.take_masks()
        };
        self.awaited.drain(..).map(take).collect()
    }

    pub(crate) fn stats_by_rank(&self) -> impl Iterator<Item = Stats> {
        self.ranks.iter().map(RankScheduler::stats)
    }

    pub(crate) fn stats(&self) -> Stats {
        self.stats_by_rank().reduce(Stats::plus).expect("there is a rank")
    }

    pub(crate) fn step_stats(&self) -> &StepStats {
        &self.step_stats
    }

    /// The next step, if anything can run.
    pub(crate) fn plan(&mut self) -> Option<Step> {
        self.ranks.iter_mut().for_each(RankScheduler::preempt_for_pages);
        let streams = self.ranks.iter().map(RankScheduler::streams).fold(Streams::default(), Streams::plus);
        // Drafts that suit the fullest batch fit all others.
        let fullest = self.ranks.iter().max_by_key(|rank| rank.decoding().count())?;
        let mut builder = StepBuilder::default();
        builder.step.drafts = self.drafter.choose(fullest.decoding(), &self.capacity);
        let release = |hold: &mut PrefillHold| hold.release(self.arrivals, &self.ranks, streams.all, self.cost);
        builder.released = self.hold.as_mut().map_or(self.arrivals, release);
        let budgets = Vec::from_iter(self.ranks.iter_mut().map(|rank| rank.plan(&mut builder, streams, self.cost)));
        if builder.keys.is_empty() {
            return None;
        }
        self.step_stats.cut_short += u64::from(budgets.iter().any(|budget| budget.ran_out_of_time));
        self.step_stats.paused += u64::from(builder.step.layered.as_ref().is_some_and(|it| it.pauses(&self.capacity)));
        let weight = |load: &Load| self.cost.map_or(load.tokens() as f64, |cost| cost.seconds(*load));
        let loads = budgets.iter().map(|budget| budget.load);
        let load = loads.max_by(|left, right| weight(left).total_cmp(&weight(right)))?;
        self.awaited = builder.step.awaited.iter().map(|&row| builder.keys[row]).collect();
        self.in_flight.push_back(StepInFlight { keys: builder.keys, load, drafts: builder.step.drafts });
        Some(builder.step)
    }

    #[cfg(test)]
    pub(crate) fn audit(&self) {
        self.ranks.iter().enumerate().for_each(|(dp_rank, rank)| rank.audit(dp_rank));
    }
}
