//! How long a decode step takes with each number of drafts, for each size of batch.
//!
//! Contexts change a step's time more than drafts do, so only neighbouring steps are compared. What is not known, or
//! was measured long ago, is taken to be as cheap as it can be, and so gets tried if that would pay.

use std::collections::HashMap;

use octavo_protocol::{MAX_DRAFTS, STEPS_IN_FLIGHT};

/// The least that a draft adds to a step, as a share.
const LEAST_DRAFT_COST: f64 = 0.04;
/// A time that is not measured again sinks to its least over about this many steps.
const MEMORY_STEPS: f64 = 1000.0;
/// This many steps after a change show what the change costs. Later ones show how all steps are changing.
const COMPARED_STEPS: usize = 3;
/// A step moves a time this share of the way.
const LEARNING_RATE: f64 = 0.4;
/// A step counts as no more than this factor off what was expected, since the host may have been held up.
const GREATEST_SURPRISE: f64 = 1.25;
/// A first time is the median of this many steps, since a wrong one can keep its drafts from being tried again for long.
const FIRST_STEPS: usize = 3;

/// Seconds, by the number of drafts.
#[derive(Clone, Copy, Default)]
struct Times([Option<f64>; MAX_DRAFTS + 1]);

impl Times {
    /// The least that the other times allow: drafts cost something, and no row costs more than the first.
    fn least(&self, drafts: usize) -> Option<f64> {
        let bound = |(other, seconds): (usize, &Option<f64>)| match other {
            _ if other < drafts => Some((*seconds)? * (1.0 + LEAST_DRAFT_COST * (drafts - other) as f64)),
            _ if other > drafts => Some((*seconds)? * (1 + drafts) as f64 / (1 + other) as f64),
            _ => None,
        };
        self.0.iter().enumerate().filter_map(bound).reduce(f64::max)
    }

    fn scale(&mut self, factor: f64) {
        self.0.iter_mut().flatten().for_each(|seconds| *seconds *= factor);
    }
}

#[derive(Clone, Copy)]
struct LastStep {
    size: usize,
    context: usize,
    drafts: usize,
    to_compare: usize,
}

#[derive(Default)]
pub(super) struct StepTimes {
    by_size: HashMap<usize, Times>,
    /// The times of the first few steps of each size and number of drafts.
    trials: HashMap<(usize, usize), Vec<f64>>,
    last: Option<LastStep>,
}

impl StepTimes {
    /// A time that can be compared with others for the same number of sequences.
    pub(super) fn relative(&self, sequences: usize, drafts: usize) -> f64 {
        let times = self.by_size.get(&sequences.next_power_of_two());
        let known = times.and_then(|times| times.0[drafts].or_else(|| times.least(drafts)));
        known.unwrap_or(1.0 + LEAST_DRAFT_COST * drafts as f64)
    }

    /// `context` is that of all the sequences together.
    pub(super) fn learn(&mut self, sequences: usize, context: usize, drafts: usize, seconds: f64) {
        let size = sequences.next_power_of_two();
        let is_known = self.by_size.get(&size).is_some_and(|times| times.0[drafts].is_some());
        let Some(seconds) = (if is_known { Some(seconds) } else { self.first_time(size, drafts, seconds) }) else {
            return;
        };
        let times = self.by_size.entry(size).or_default();
        let like = self.last.filter(|last| last.size == size && last.context.abs_diff(context) <= 256 + context / 4);
        let to_compare = like.map_or(0, |last| if last.drafts == drafts { last.to_compare } else { COMPARED_STEPS });
        self.last = Some(LastStep { size, context, drafts, to_compare: to_compare.saturating_sub(1) });

        let expected = *times.0[drafts].get_or_insert(seconds);
        let correction = (seconds / expected).clamp(1.0 / GREATEST_SURPRISE, GREATEST_SURPRISE).powf(LEARNING_RATE);
        match (like, to_compare) {
            (None, _) => times.scale(seconds / expected),
            (Some(_), 0) => times.scale(correction),
            (Some(_), _) => times.0[drafts] = Some(expected * correction),
        }
        for other in (0..=MAX_DRAFTS).filter(|&other| other != drafts) {
            if let Some((least, seconds)) = times.least(other).zip(times.0[other].as_mut()) {
                *seconds += (least - *seconds) / MEMORY_STEPS;
            }
        }
    }

    /// Notes a step of a new kind, and gives that kind's time once enough have been seen.
    fn first_time(&mut self, size: usize, drafts: usize, seconds: f64) -> Option<f64> {
        let trials = self.trials.entry((size, drafts)).or_default();
        trials.push(seconds);
        // A GPU has a graph for each step in flight, and uploads it during its first replay.
        let usual = trials.get_mut(STEPS_IN_FLIGHT..STEPS_IN_FLIGHT + FIRST_STEPS)?;
        usual.sort_by(f64::total_cmp);
        Some(usual[FIRST_STEPS / 2])
    }
}
