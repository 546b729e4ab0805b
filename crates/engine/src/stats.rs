//! What the engine reports about itself.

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
    /// Rows that verified drafts; each verified [`Capacity::draft_tokens`](octavo_protocol::Capacity::draft_tokens) of them.
    pub drafts: u64,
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

    pub(crate) fn count_draft(&mut self, accepted: usize) {
        self.drafts += 1;
        self.accepted_by_position[..accepted].iter_mut().for_each(|count| *count += 1);
    }
}
