//! Chooses each step's number of drafts, for the most expected tokens a second.
//!
//! The `times` of steps are measured. So are the odds of a draft: the MTP layer's by its depth, and those of one from a
//! `lookup` by the length of the match that it continues.

mod lookup;
mod times;

use octavo_protocol::{Capacity, Guess, MAX_DRAFTS};

pub use self::lookup::Lookup;
pub(super) use self::lookup::Match;
use self::lookup::MatchOdds;
use self::times::StepTimes;
use super::cost::Load;
use super::running::RunningSequence;

/// What has been seen of the MTP layer's drafts fades over this many steps, so a layer that was given up on is retried.
const MEMORY_STEPS: f64 = 512.0;
/// Odds follow about this many of the latest tries.
const MEMORY_TRIES: f64 = 256.0;
/// The odds of the layer's first draft, until some have been verified. Each later one's start as those before it.
const HOPED_ODDS: f64 = 0.9;
/// Another number of drafts must promise this much more, since after a change the layer has made too few or too many.
const GAIN_WORTH_A_CHANGE: f64 = 1.03;

/// How often something has come true lately.
#[derive(Clone, Copy, Default)]
struct Tally {
    hits: f64,
    tries: f64,
}

impl Tally {
    fn count(&mut self, hit: bool) {
        self.fade(MEMORY_TRIES);
        self.hits += f64::from(u8::from(hit));
        self.tries += 1.0;
    }

    fn fade(&mut self, memory: f64) {
        self.hits -= self.hits / memory;
        self.tries -= self.tries / memory;
    }

    /// `prior` weighs as much as two tries.
    fn odds(&self, prior: f64) -> f64 {
        (self.hits + 2.0 * prior) / (self.tries + 2.0)
    }
}

enum Source {
    /// For each depth, how often its draft was accepted once those before it had been.
    Layer([Tally; MAX_DRAFTS]),
    Lookup(Lookup, MatchOdds),
}

pub(super) struct Drafter {
    source: Source,
    times: StepTimes,
    chosen: usize,
}

impl Drafter {
    pub(super) fn new(lookup: Option<Lookup>) -> Self {
        let from_lookup = |lookup| Source::Lookup(lookup, MatchOdds::default());
        let source = lookup.map_or(Source::Layer(Default::default()), from_lookup);
        Self { source, times: StepTimes::default(), chosen: 0 }
    }

    /// The drafts for a step in which these sequences decode. No sequence is left out to make room for them.
    pub(super) fn choose<'a>(
        &mut self,
        decoding: impl Iterator<Item = &'a RunningSequence>,
        capacity: &Capacity,
    ) -> usize {
        if capacity.draft_tokens == 0 {
            return 0;
        }
        let (sequences, accepted) = self.expect(decoding);
        let keeps = |drafts| matches!(self.source, Source::Layer(_)) && drafts == self.chosen;
        let rate = |drafts: usize| {
            let tokens = sequences as f64 + accepted[..drafts].iter().sum::<f64>();
            tokens / self.times.relative(sequences, drafts) * if keeps(drafts) { GAIN_WORTH_A_CHANGE } else { 1.0 }
        };
        let fitting = capacity.draft_lengths().filter(|drafts| sequences * (1 + drafts) <= capacity.step_tokens);
        self.chosen = fitting.max_by(|&left, &right| rate(left).total_cmp(&rate(right))).unwrap_or(0);
        self.chosen
    }

    /// The number of sequences, and how many of them would accept a draft at each depth. With none it plans for one,
    /// whose prompt may end in this step.
    fn expect<'a>(&self, decoding: impl Iterator<Item = &'a RunningSequence>) -> (usize, [f64; MAX_DRAFTS]) {
        match &self.source {
            Source::Layer(tallies) => {
                let sequences = decoding.count().max(1);
                let (mut odds, mut accepting) = (HOPED_ODDS, sequences as f64);
                let accepted = tallies.map(|tally| {
                    odds = tally.odds(odds);
                    accepting *= odds;
                    accepting
                });
                (sequences, accepted)
            }
            Source::Lookup(_, odds) => {
                let (mut sequences, mut accepted) = (0, [0.0; MAX_DRAFTS]);
                for running in decoding {
                    sequences += 1;
                    // The tokens in flight must follow the match too.
                    let lasting = running.matched.into_iter().flat_map(|matched| odds.of_lasting(matched));
                    let drafts = lasting.skip(running.hoped_tokens_coming());
                    accepted.iter_mut().zip(drafts).for_each(|(sum, odds)| *sum += odds);
                }
                (sequences.max(1), accepted)
            }
        }
    }

    /// Learns from a row that gave a sequence its last `sampled` tokens, and had `verified` drafts.
    pub(super) fn note_row(&mut self, running: &mut RunningSequence, verified: usize, sampled: usize) {
        match &mut self.source {
            Source::Layer(tallies) => {
                let tried = tallies.iter_mut().take(verified.min(sampled));
                tried.enumerate().for_each(|(depth, tally)| tally.count(depth + 1 < sampled));
            }
            Source::Lookup(lookup, odds) => {
                let tokens = &running.sequence.tokens;
                let kept = running.matched.and_then(|matched| odds.follow(matched, tokens, sampled));
                running.matched = kept.or_else(|| lookup.find(tokens));
            }
        }
    }

    /// Learns from a step that took `seconds`, if that time is one of decodes alone.
    pub(super) fn note_step(&mut self, load: Load, drafts: usize, seconds: Option<f64>) {
        if let Source::Layer(tallies) = &mut self.source {
            tallies.iter_mut().for_each(|tally| tally.fade(MEMORY_STEPS));
        }
        if let Some(seconds) = seconds {
            self.times.learn(load.decode_tokens / (1 + drafts), load.decode_context, drafts, seconds);
        }
    }
}

/// The guess for a sequence's next row, if it has a match.
pub(super) fn guess(running: &RunningSequence, drafts: usize) -> Option<Guess> {
    let known = &running.sequence.tokens;
    let following = running.matched.filter(|_| drafts > 0)?.continuation(known);
    let tokens = following.take(running.max_tokens_coming() + drafts).collect();
    Some(Guess { slot: running.slot, start: known.len(), tokens })
}
