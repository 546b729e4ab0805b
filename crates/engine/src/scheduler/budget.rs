//! How much prefill a step may take on: `step_tokens` at most and, while streams wait for the step, a limit in time.

use std::ops::Range;

use super::cost::{CostModel, Load, SHORTEST_CHUNK};
use super::pausing::{PausedChunk, Pausing, Portion};

/// The gap between a stream's tokens that steps aim for. On a device too slow for that, a step may still take as long
/// as its decodes and [`USUAL_PREFILL_TOKENS`] with no context would, since smaller steps cost too much throughput.
const USUAL_GAP_SECONDS: f64 = 0.036;
const USUAL_PREFILL_TOKENS: usize = 2048;
/// The gap beside a long prompt, or in a burst of new requests. On a slow device it is that of a full step of short
/// prompts, whose attention adds about an eighth.
const LONGEST_GAP_SECONDS: f64 = 0.114;
/// Each cut reads the weights and the context again, so gaps grow before a prompt is cut into more steps than this.
const MOST_CUTS: f64 = 4.0;
/// A pause costs so much less than a cut that even a long prompt stretches a step only to this many usual gaps.
const LONGEST_PAUSED_GAP: f64 = 2.0;
/// A stream with fewer tokens is new. While most are, a burst is being admitted, and it is best to get that over with.
/// One that would take more full steps than this is paced from its start: streams that begin faster than paced steps
/// admit prompts also end so, and their clients' next prompts would queue.
pub(super) const NEW_STREAM_TOKENS: usize = 4;
/// A step that time cuts short still fills its GEMMs' tiles.
const TILE_TOKENS: usize = 128;

/// The requests that are generating, and so wait for every step.
#[derive(Clone, Copy, Default)]
pub(super) struct Streams {
    pub(super) all: usize,
    pub(super) new: usize,
}

impl Streams {
    pub(super) fn plus(self, other: Self) -> Self {
        Self { all: self.all + other.all, new: self.new + other.new }
    }
}

#[derive(Clone, Copy)]
struct TimeLimit {
    cost: CostModel,
    seconds: f64,
    usual_seconds: f64,
    longest_seconds: f64,
}

pub(super) struct Budget {
    /// What the step holds so far.
    pub(super) load: Load,
    /// Whether time has kept a prompt's tokens out of the step.
    pub(super) ran_out_of_time: bool,
    step_tokens: usize,
    time: Option<TimeLimit>,
    /// The next chunk runs even if there is no time for it, so that prompts always move.
    owes_chunk: bool,
    pausing: Option<Pausing>,
    /// Those of the device's one paused chunk, for which the step keeps room.
    paused_tokens: usize,
}

impl Budget {
    /// For a step that holds its `decodes`, with a `backlog` of prompt tokens. Until there is a cost model, only tokens count.
    pub(super) fn new(
        step_tokens: usize,
        decodes: Load,
        streams: Streams,
        backlog: usize,
        cost: Option<CostModel>,
    ) -> Self {
        let is_burst = 2 * streams.new > streams.all && backlog <= NEW_STREAM_TOKENS * step_tokens;
        let time = cost.filter(|_| streams.all > 0).map(|cost| {
            let with = |prefill_tokens| cost.seconds(decodes + Load { prefill_tokens, ..Load::default() });
            let longest_seconds = LONGEST_GAP_SECONDS.max(with(step_tokens) * 9.0 / 8.0);
            let usual_seconds = USUAL_GAP_SECONDS.max(with(USUAL_PREFILL_TOKENS)).min(longest_seconds);
            let seconds = if is_burst { longest_seconds } else { usual_seconds };
            TimeLimit { cost, seconds, usual_seconds, longest_seconds }
        });
        Self {
            load: decodes,
            ran_out_of_time: false,
            step_tokens,
            time,
            owes_chunk: true,
            pausing: None,
            paused_tokens: 0,
        }
    }

    /// Lets chunks be paused, on a device that may hold one already.
    pub(super) fn with_pausing(self, pausing: Option<Pausing>, paused: Option<&PausedChunk>) -> Self {
        Self { pausing, paused_tokens: paused.map_or(0, |chunk| chunk.positions.len()), ..self }
    }

    /// Whether another prompt may start. None overtakes one that was cut.
    pub(super) fn is_open(&self) -> bool {
        self.load.tokens() < self.step_tokens && !self.ran_out_of_time
    }

    /// Lengthens the step if it is to serve a prefill of all these positions: for a long one, and by the time to read
    /// its context, which every cut would only spend again, unless it can be paused instead.
    pub(super) fn stretch_for(&mut self, prefill: Range<usize>) {
        if let Some(time) = &mut self.time {
            let may_pause = self.pausing.is_some_and(|pausing| pausing.suits(&prefill));
            let chunk = Load::of_chunk(prefill);
            let whole = time.cost.seconds(chunk);
            let reading = whole - time.cost.seconds(Load { chunk_context: 0, ..chunk });
            let overrun = if may_pause { 0.0 } else { reading };
            let longest_part = if may_pause { LONGEST_PAUSED_GAP * time.usual_seconds } else { f64::INFINITY };
            let part = (whole / MOST_CUTS).min(longest_part);
            time.seconds = part.max(time.usual_seconds + overrun).clamp(time.seconds, time.longest_seconds);
        }
    }

    /// Whether a chunk of all these positions would fit.
    pub(super) fn holds(&self, chunk: Range<usize>) -> bool {
        self.load.tokens() + chunk.len() <= self.step_tokens && self.has_time_for(chunk)
    }

    fn has_time_for(&self, chunk: Range<usize>) -> bool {
        self.affords(Load::of_chunk(chunk))
    }

    fn affords(&self, more: Load) -> bool {
        self.time.is_none_or(|time| time.cost.seconds(self.load + more) <= time.seconds)
    }

    /// Spends what it can on the first of these positions.
    pub(super) fn take(&mut self, positions: Range<usize>) -> Option<Portion> {
        match self.chunk_to_pause(&positions) {
            // Waiting for the paused chunk to end costs less than a cut.
            Some(_) if self.paused_tokens > 0 => {
                self.ran_out_of_time = true;
                None
            }
            Some(chunk) => self.take_layers(chunk),
            None => Some(self.take_tokens(positions)).filter(|&tokens| tokens > 0).map(Portion::Tokens),
        }
    }

    /// The first of these positions, if they are too slow for this step and are better paused than cut.
    fn chunk_to_pause(&self, &Range { start, end }: &Range<usize>) -> Option<PausedChunk> {
        let pausing = self.pausing?;
        let held = self.load.tokens() - self.load.layered_tokens;
        let positions = start..end.min(start + pausing.step_tokens.saturating_sub(held));
        let is_too_slow = pausing.layers_a_step < pausing.layers || !self.has_time_for(positions.clone());
        (pausing.suits(&positions) && is_too_slow).then_some(PausedChunk { positions, layers: 0..pausing.layers })
    }

    /// Spends what it can on the layers that a chunk has left.
    pub(super) fn take_layers(&mut self, chunk: PausedChunk) -> Option<Portion> {
        let pausing = self.pausing.expect("only a device that can pause has such a chunk");
        let (tokens, left) = (chunk.positions.len(), chunk.layers.len());
        let load = |layers| Load::of_layers(chunk.positions.clone(), layers, pausing.layers);
        let most = (1..=left.min(pausing.layers_a_step)).rfind(|&layers| self.affords(load(layers)));
        let most = most.or(self.owes_chunk.then_some(1)).filter(|_| self.load.tokens() + tokens <= self.step_tokens);
        self.ran_out_of_time |= most != Some(left);
        // Equal parts take no more steps than full ones, and leave shorter gaps.
        let layers = left.div_ceil(left.div_ceil(most?));
        self.load = self.load + load(layers);
        self.owes_chunk = false;
        self.paused_tokens = tokens;
        Some(Portion::Layers(chunk, layers))
    }

    /// Gives how many of these positions it can take through all layers.
    fn take_tokens(&mut self, Range { start, end }: Range<usize>) -> usize {
        let held = self.load.tokens();
        let wanted = (end - start).min(self.step_tokens - held);
        let mut tokens = wanted;
        if wanted > 0 && !self.has_time_for(start..start + wanted) {
            let whole_tiles = (0..(held + wanted).div_ceil(TILE_TOKENS)).rev().map(|tiles| tiles * TILE_TOKENS);
            let mut cuts = whole_tiles.map_while(|total| total.checked_sub(held).filter(|&cut| cut >= SHORTEST_CHUNK));
            let owed = if self.owes_chunk { wanted.min(SHORTEST_CHUNK) } else { 0 };
            tokens = cuts.find(|&cut| self.has_time_for(start..start + cut)).unwrap_or(owed);
            self.ran_out_of_time |= tokens < wanted;
        }
        self.load = self.load + Load::of_chunk(start..start + tokens);
        self.owes_chunk &= tokens == 0;
        tokens
    }

    /// A budget of half of what is left, which pauses nothing. [`Self::take_back`] ends the loan.
    pub(super) fn lend_half(&self) -> Self {
        let halved =
            |time: TimeLimit| TimeLimit { seconds: time.cost.seconds(self.load).midpoint(time.seconds), ..time };
        let time = self.time.map(halved).map(|time| TimeLimit { longest_seconds: time.seconds, ..time });
        let held = self.load.tokens();
        let step_tokens = held.midpoint(self.step_tokens).min(self.step_tokens - self.paused_tokens).max(held);
        Self { step_tokens, time, pausing: None, ..*self }
    }

    pub(super) fn take_back(&mut self, loan: &Self) {
        self.load = loan.load;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agents_usual_turn_is_not_cut_but_a_long_one_is() {
        let cost = CostModel::new(Load::default(), 0.01);
        let first_chunk = |tokens: usize| {
            let streams = Streams { all: 15, new: 0 };
            let mut budget = Budget::new(8192, Load::of_decode(15, 15 * 32_000), streams, tokens, Some(cost));
            budget.stretch_for(32_000..32_000 + tokens);
            budget.take_tokens(32_000..32_000 + tokens)
        };
        assert_eq!(first_chunk(600), 600);
        assert_eq!(first_chunk(2000), 640 - 15);
    }
}
