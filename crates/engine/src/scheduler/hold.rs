//! Holds prompts back, so that data-parallel ranks prefill in the same steps.
//!
//! A step lasts as long as its slowest rank's rows, so one rank's prompt stalls every stream for nearly as long as a
//! prompt on each rank would.

use super::cost::{CostModel, Load};
use super::rank::RankScheduler;

/// A prompt is held for at most a second for this many streams on each rank. The fuller the node, the sooner every rank
/// has a prompt, and the more a stall costs.
const STREAMS_A_SECOND: f64 = 8.0;
/// The limit is this many times its prefill too, within the range below.
const PREFILLS_HELD: f64 = 3.0;
const LONGEST_HOLD_SECONDS: [f64; 2] = [1.0, 3.0];

/// It tells the time by the steps that have run.
#[derive(Default)]
pub(super) struct PrefillHold {
    /// None while no prompt is held.
    held_seconds: Option<f64>,
    /// Requests up to this arrival are held no more.
    released: u64,
}

impl PrefillHold {
    pub(super) fn note_step(&mut self, seconds: f64) {
        self.held_seconds.iter_mut().for_each(|held| *held += seconds);
    }

    /// Gives the last of all `arrivals` that may start in the next step, for which `streams` wait.
    pub(super) fn release(
        &mut self,
        arrivals: u64,
        ranks: &[RankScheduler],
        streams: usize,
        cost: Option<CostModel>,
    ) -> u64 {
        let held = self.held_seconds.unwrap_or(0.0);
        // With fewer streams than ranks, another prompt is unlikely to come soon.
        let may_hold = arrivals > self.released && (2..=streams).contains(&ranks.len());
        let holds = may_hold && cost.is_some_and(|cost| held < self.patience(ranks, streams, cost));
        self.held_seconds = holds.then_some(held);
        if !holds {
            self.released = arrivals;
        }
        self.released
    }

    /// Prompts wait until each rank has one, or until they have lost as much time as their prefill will cost the streams.
    fn patience(&self, ranks: &[RankScheduler], streams: usize, cost: CostModel) -> f64 {
        let stall = |positions| cost.seconds(Load::of_chunk(positions)) - cost.seconds(Load::default());
        let stalls = Vec::from_iter(ranks.iter().filter_map(|rank| rank.prompt_after(self.released)).map(stall));
        if stalls.is_empty() || stalls.len() == ranks.len() {
            return 0.0;
        }
        let longest = stalls.iter().copied().fold(0.0, f64::max);
        let [least, most] = LONGEST_HOLD_SECONDS;
        let limit =
            (PREFILLS_HELD * longest).clamp(least, most).min(streams as f64 / ranks.len() as f64 / STREAMS_A_SECOND);
        limit.min(longest * streams as f64 / stalls.len() as f64)
    }
}
