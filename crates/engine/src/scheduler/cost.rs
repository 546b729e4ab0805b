//! Predicts how long a step with prefill takes, and learns that from the steps that have run.

use std::array;
use std::ops::{Add, Range};

/// A shorter chunk spends most of its time on costs that it does not share: reading the weights, and its context.
pub(crate) const SHORTEST_CHUNK: usize = 256;

const TERMS: usize = 6;
/// What one of each of [`Load::terms`] costs, in tokens, until steps have shown better. These are an H100's.
const FIRST_GUESS: [f64; TERMS] = [1000.0, 1.0, 1.0 / 16_000.0, 1.0 / 60.0, 1.0 / 600.0, 400.0];
/// The standard deviations, as shares, of one step's time about the model and of a price's change from step to step.
const NOISE: f64 = 0.08;
const DRIFT: f64 = 0.02;
/// A step that is further off than this share was probably held up by something else.
const LARGEST_SURPRISE: f64 = 0.4;

/// The work in a step.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub(crate) prefill_tokens: usize,
    pub(crate) decode_tokens: usize,
    /// Pairs of a query and a key in chunks.
    pub(crate) pairs: usize,
    /// Cached tokens that chunks read, and with MLA expand.
    pub(crate) chunk_context: usize,
    pub(crate) decode_context: usize,
    /// Those of the prefill tokens that go through only some layers, and the share of the layers that they skip.
    pub(crate) layered_tokens: usize,
    pub(crate) skipped_share: f64,
}

impl Load {
    pub(crate) fn of_chunk(Range { start, end }: Range<usize>) -> Self {
        let tokens = end - start;
        // A few tokens attend as decodes do, which expands nothing.
        let chunk_context = start * tokens.min(SHORTEST_CHUNK) / SHORTEST_CHUNK;
        Self { prefill_tokens: tokens, pairs: tokens * (start + end) / 2, chunk_context, ..Self::default() }
    }

    /// A chunk that goes through `layers` of `all`.
    pub(crate) fn of_layers(chunk: Range<usize>, layers: usize, all: usize) -> Self {
        let whole = Self::of_chunk(chunk);
        Self {
            pairs: whole.pairs * layers / all,
            chunk_context: whole.chunk_context * layers / all,
            layered_tokens: whole.prefill_tokens,
            skipped_share: (all - layers) as f64 / all as f64,
            ..whole
        }
    }

    pub(crate) fn of_decode(tokens: usize, context: usize) -> Self {
        Self { decode_tokens: tokens, decode_context: context, ..Self::default() }
    }

    pub(crate) fn tokens(&self) -> usize {
        self.prefill_tokens + self.decode_tokens
    }

    /// The first is the step itself, which reads every weight once. The last takes its place in layers that run no chunk,
    /// since a few tokens need only a few of the experts.
    fn terms(&self) -> [f64; TERMS] {
        let has_other_chunk = self.prefill_tokens - self.layered_tokens >= SHORTEST_CHUNK;
        let no_chunk = if has_other_chunk { 0.0 } else { self.skipped_share };
        let tokens = self.tokens() as f64 - self.skipped_share * self.layered_tokens as f64;
        [1.0 - no_chunk, tokens, self.pairs as f64, self.chunk_context as f64, self.decode_context as f64, no_chunk]
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            prefill_tokens: self.prefill_tokens + other.prefill_tokens,
            decode_tokens: self.decode_tokens + other.decode_tokens,
            pairs: self.pairs + other.pairs,
            chunk_context: self.chunk_context + other.chunk_context,
            decode_context: self.decode_context + other.decode_context,
            layered_tokens: self.layered_tokens + other.layered_tokens,
            // A step has at most one layered chunk.
            skipped_share: self.skipped_share.max(other.skipped_share),
        }
    }
}

/// A price in seconds for each term of a [`Load`]. A Kalman filter follows their logarithms, so no price turns negative,
/// and an error is put down to the terms that are least known and took most of the step.
#[derive(Clone, Copy)]
pub(crate) struct CostModel {
    prices: [f64; TERMS],
    covariance: [[f64; TERMS]; TERMS],
}

impl CostModel {
    /// The first guess, scaled to one measured step.
    pub(crate) fn new(load: Load, seconds: f64) -> Self {
        let scale = seconds / dot(FIRST_GUESS, load.terms());
        // The part that all prices share lets them move together, if that step was a slow one.
        let covariance = array::from_fn(|row| array::from_fn(|column| if row == column { 1.0 } else { 0.5 }));
        Self { prices: FIRST_GUESS.map(|price| price * scale), covariance }
    }

    pub(crate) fn seconds(&self, load: Load) -> f64 {
        dot(self.prices, load.terms())
    }

    pub(crate) fn learn(&mut self, load: Load, seconds: f64) {
        let predicted = self.seconds(load);
        let terms = load.terms();
        let shares = array::from_fn(|term| self.prices[term] * terms[term] / predicted);
        let leverage = self.covariance.map(|row| dot(row, shares));
        let variance = dot(leverage, shares) + NOISE * NOISE;
        let surprise = (seconds / predicted).ln().clamp(-LARGEST_SURPRISE, LARGEST_SURPRISE);
        for (term, row) in self.covariance.iter_mut().enumerate() {
            let gain = leverage[term] / variance;
            self.prices[term] *= (gain * surprise).clamp(-1.0, 1.0).exp();
            row.iter_mut().zip(leverage).for_each(|(entry, other)| *entry -= gain * other);
            // Doubt about a price that no step shows must not grow for ever.
            if row[term] < 1.0 {
                row[term] += DRIFT * DRIFT;
            }
        }
    }
}

fn dot(left: [f64; TERMS], right: [f64; TERMS]) -> f64 {
    left.into_iter().zip(right).map(|(left, right)| left * right).sum()
}
