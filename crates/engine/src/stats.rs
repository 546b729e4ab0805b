//! What the engine reports about itself.

use std::time::Duration;

/// The upper edges of [`StepStats::by_time`], in seconds.
pub const STEP_TIME_BUCKETS: [f64; 12] = [0.002, 0.005, 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12, 0.25, 1.0, 5.0];
/// The upper edges of [`Stats::steps_by_tokens`].
pub const STEP_TOKEN_BUCKETS: [usize; 13] = [1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384];

/// The load at one moment, and totals since the start, of one data-parallel rank or of all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stats {
    pub running: usize,
    /// New and preempted requests.
    pub waiting: usize,
    pub waiting_tokens: usize,
    /// Pages that running requests or transfers hold. Those that only the prefix cache holds count as free.
    pub used_pages: usize,
    /// Prompt tokens looked up in the prefix cache.
    pub prefix_queries: u64,
    /// Prompt tokens found in the prefix cache.
    pub prefix_hits: u64,
    pub preemptions: u64,
    /// Tokens in all steps together.
    pub step_tokens: u64,
    /// Steps in each of [`STEP_TOKEN_BUCKETS`], then those above the last. Not cumulative.
    pub steps_by_tokens: [u64; STEP_TOKEN_BUCKETS.len() + 1],
    /// Rows that verified drafts, and those drafts.
    pub drafts: u64,
    pub draft_tokens: u64,
    /// How often the first, second, … draft was accepted.
    pub accepted_by_position: Vec<u64>,
    /// Requests that failed because their logits were not finite.
    pub not_finite: u64,
    pub host: HostStats,
}

/// The same for the host pool.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HostStats {
    pub used_pages: usize,
    /// Pages that are leased to another server, or kept for a request whose KV comes from one.
    pub pinned_pages: usize,
    pub loading_pages: usize,
    /// Pages that are being copied out, or wait for that.
    pub storing_pages: usize,
    /// Prompt tokens that were loaded. [`Stats::prefix_hits`] leaves them out.
    pub hits: u64,
    pub loaded_pages: u64,
    pub stored_pages: u64,
    /// Pages that were not stored, for lack of room or time.
    pub skipped_pages: u64,
    pub failed_pages: u64,
}

impl HostStats {
    fn plus(self, other: Self) -> Self {
        Self {
            used_pages: self.used_pages + other.used_pages,
            pinned_pages: self.pinned_pages + other.pinned_pages,
            loading_pages: self.loading_pages + other.loading_pages,
            storing_pages: self.storing_pages + other.storing_pages,
            hits: self.hits + other.hits,
            loaded_pages: self.loaded_pages + other.loaded_pages,
            stored_pages: self.stored_pages + other.stored_pages,
            skipped_pages: self.skipped_pages + other.skipped_pages,
            failed_pages: self.failed_pages + other.failed_pages,
        }
    }
}

/// Totals of what is common to all ranks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepStats {
    /// The time of all steps together.
    pub time: Duration,
    /// Steps in each of [`STEP_TIME_BUCKETS`], then those above the last. Not cumulative.
    pub by_time: [u64; STEP_TIME_BUCKETS.len() + 1],
    /// Steps that left prefill for later, so as not to hold up streams.
    pub cut_short: u64,
    /// Those of them that paused a chunk between layers.
    pub paused: u64,
    /// Rows that sampled nothing, because their masks came too late.
    pub late_masks: u64,
}

impl StepStats {
    pub(crate) fn count_time(&mut self, time: Duration) {
        self.time += time;
        self.by_time[STEP_TIME_BUCKETS.partition_point(|&edge| edge < time.as_secs_f64())] += 1;
    }
}

impl Stats {
    pub(crate) fn plus(self, other: Self) -> Self {
        let accepted = self.accepted_by_position.iter().zip(other.accepted_by_position);
        Self {
            running: self.running + other.running,
            waiting: self.waiting + other.waiting,
            waiting_tokens: self.waiting_tokens + other.waiting_tokens,
            used_pages: self.used_pages + other.used_pages,
            prefix_queries: self.prefix_queries + other.prefix_queries,
            prefix_hits: self.prefix_hits + other.prefix_hits,
            preemptions: self.preemptions + other.preemptions,
            step_tokens: self.step_tokens + other.step_tokens,
            steps_by_tokens: std::array::from_fn(|index| self.steps_by_tokens[index] + other.steps_by_tokens[index]),
            drafts: self.drafts + other.drafts,
            draft_tokens: self.draft_tokens + other.draft_tokens,
            accepted_by_position: accepted.map(|(own, others)| own + others).collect(),
            not_finite: self.not_finite + other.not_finite,
            host: self.host.plus(other.host),
        }
    }

    pub(crate) fn count_step(&mut self, tokens: usize) {
        self.step_tokens += tokens as u64;
        self.steps_by_tokens[STEP_TOKEN_BUCKETS.partition_point(|&edge| edge < tokens)] += 1;
    }

    pub(crate) fn count_drafts(&mut self, verified: usize, accepted: usize) {
        self.drafts += u64::from(verified > 0);
        self.draft_tokens += verified as u64;
        self.accepted_by_position[..accepted].iter_mut().for_each(|count| *count += 1);
    }
}
