//! What the engine reports about itself.

use std::time::Duration;

/// The upper edges of [`Stats::steps_by_time`], in seconds.
pub const STEP_TIME_BUCKETS: [f64; 12] = [0.002, 0.005, 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12, 0.25, 1.0, 5.0];
/// The upper edges of [`Stats::steps_by_tokens`].
pub const STEP_TOKEN_BUCKETS: [usize; 13] = [1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384];

/// The load at one moment, and totals since the start.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stats {
    pub running: usize,
    /// New and preempted requests.
    pub waiting: usize,
    pub waiting_tokens: usize,
    /// Pages that running requests hold. Those that only the prefix cache holds count as free.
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
    /// The time of all steps together.
    pub step_time: Duration,
    /// Steps in each of [`STEP_TIME_BUCKETS`], then those above the last. Not cumulative.
    pub steps_by_time: [u64; STEP_TIME_BUCKETS.len() + 1],
    /// Steps that left prefill for later, so as not to hold up streams.
    pub steps_cut_short: u64,
    /// Rows that sampled nothing, because their masks came too late.
    pub late_masks: u64,
    /// Rows that verified drafts, and those drafts.
    pub drafts: u64,
    pub draft_tokens: u64,
    /// How often the first, second, … draft was accepted.
    pub accepted_by_position: Vec<u64>,
    /// Requests that failed because their logits were not finite.
    pub not_finite: u64,
}

impl Stats {
    pub(crate) fn count_step(&mut self, tokens: usize) {
        self.step_tokens += tokens as u64;
        self.steps_by_tokens[STEP_TOKEN_BUCKETS.partition_point(|&edge| edge < tokens)] += 1;
    }

    pub(crate) fn count_step_time(&mut self, time: Duration) {
        self.step_time += time;
        self.steps_by_time[STEP_TIME_BUCKETS.partition_point(|&edge| edge < time.as_secs_f64())] += 1;
    }

    pub(crate) fn count_drafts(&mut self, verified: usize, accepted: usize) {
        self.drafts += u64::from(verified > 0);
        self.draft_tokens += verified as u64;
        self.accepted_by_position[..accepted].iter_mut().for_each(|count| *count += 1);
    }
}
