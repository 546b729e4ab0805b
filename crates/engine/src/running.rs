//! A sequence that holds a slot and pages: which row it needs next, and what a finished row means for it.

use crate::pages::PagePool;
use crate::request::Finish;
use crate::sequence::Sequence;
use octavo_protocol::{Admission, Capacity, DeviceError, Row, RowOutput, Work};

/// Why a sequence gets no more rows. It keeps its slot and pages until those in flight have committed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Exit {
    Preempted,
    Ended,
}

/// What is remembered of a row while it is in flight.
pub(crate) struct Promise {
    /// The positions of a prefill row.
    chunk: Option<std::ops::Range<usize>>,
    /// The most tokens that the row can sample.
    pub(crate) most_tokens: usize,
    scores: usize,
}

impl Promise {
    /// Holds the device to its contract, so that a faulty one is stopped before its output reaches a client.
    pub(crate) fn check(&self, output: &RowOutput, vocabulary: usize) -> Result<(), DeviceError> {
        let kept = (self.most_tokens.min(1)..=self.most_tokens).contains(&output.sampled.len())
            && output.sampled.iter().all(|token| (token.id as usize) < vocabulary)
            && output.scores.len() == self.scores;
        if kept || output.not_finite {
            return Ok(());
        }
        Err(DeviceError(format!(
            "the device returned {} scores and the tokens {:?}, for a row of {} scores and at most {} tokens below {vocabulary}",
            output.scores.len(),
            output.sampled.iter().map(|token| token.id).collect::<Vec<_>>(),
            self.scores,
            self.most_tokens,
        )))
    }
}

pub(crate) struct Running {
    pub(crate) sequence: Sequence,
    pub(crate) slot: usize,
    pub(crate) pages: Vec<u32>,
    pub(crate) exit: Option<Exit>,
    pub(crate) rows_in_flight: usize,
    /// How many of `pages` the device knows.
    pages_sent: usize,
    /// How many of `pages` came from the prefix cache or have been offered to it.
    pages_offered: usize,
    /// The tokens known on admission, which are prefilled.
    prefill_len: usize,
    /// How many of those are cached or have a row.
    prefill_planned: usize,
    /// The fewest and the most tokens that the rows in flight will add.
    least_coming: usize,
    most_coming: usize,
}

impl Running {
    /// Starts from the `cached` pages, which the caller has shared.
    pub(crate) fn new(sequence: Sequence, slot: usize, cached: Vec<u32>, page_tokens: usize) -> Self {
        Self {
            slot,
            exit: None,
            rows_in_flight: 0,
            pages_sent: 0,
            pages_offered: cached.len(),
            prefill_len: sequence.tokens.len(),
            prefill_planned: cached.len() * page_tokens,
            least_coming: 0,
            most_coming: 0,
            pages: cached,
            sequence,
        }
    }

    pub(crate) fn admission(&self) -> Admission {
        Admission {
            slot: self.slot,
            tokens: self.sequence.tokens.as_slice().into(),
            prompt_len: self.sequence.prompt_len,
            sampling: self.sequence.sampling.clone(),
        }
    }

    /// The tokens that could be prefilled now. The last one samples, so it waits for its mask.
    pub(crate) fn prefill_ready(&self) -> usize {
        let missing = if self.exit.is_some() { 0 } else { self.prefill_len - self.prefill_planned };
        missing.saturating_sub(self.sequence.awaits_mask().into())
    }

    /// Whether this sequence's prefill is on its way to offering the page that `other` has at `index`.
    pub(crate) fn will_offer(&self, other: &Sequence, index: usize, page_tokens: usize) -> bool {
        self.exit.is_none()
            && (self.pages_offered..(self.prefill_len - 1) / page_tokens).contains(&index)
            && self.sequence.hashes().get(index) == other.hashes().get(index)
    }

    /// The latest position at which a decode row would begin, if one can run now.
    fn decode_position(&self, capacity: &Capacity) -> Option<usize> {
        let known = self.sequence.tokens.len();
        let ready = self.exit.is_none()
            && self.prefill_planned == self.prefill_len
            && !self.sequence.awaits_mask()
            && known + self.least_coming < self.sequence.max_len
            && known + self.most_coming < capacity.context_tokens;
        ready.then(|| known + self.most_coming - 1)
    }

    /// The pages that its next decode row lacks.
    pub(crate) fn pages_short(&self, capacity: &Capacity) -> usize {
        let wanted = self.decode_position(capacity).map_or(0, |position| capacity.pages_for(position + 1));
        wanted.saturating_sub(self.pages.len())
    }

    pub(crate) fn plan_decode(&mut self, capacity: &Capacity, pool: &mut PagePool) -> Option<(Row, Promise)> {
        let max_position = self.decode_position(capacity)?;
        if !pool.grow(&mut self.pages, capacity.pages_for(max_position + 1)) {
            return None;
        }
        let most_tokens = if self.sequence.constrained { 1 } else { 1 + capacity.draft_tokens };
        Some(self.launch(Work::Decode { max_position }, Promise { chunk: None, most_tokens, scores: 0 }))
    }

    pub(crate) fn plan_prefill(&mut self, tokens: usize) -> (Row, Promise) {
        let chunk = self.prefill_planned..self.prefill_planned + tokens;
        self.prefill_planned = chunk.end;
        let (next, score) = (self.sequence.tokens.get(chunk.end).copied(), self.sequence.scoring());
        let work =
            Work::Prefill { start: chunk.start, tokens: self.sequence.tokens[chunk.clone()].into(), next, score };
        let most_tokens = usize::from(next.is_none());
        let scores = score.map_or(0, |_| tokens - most_tokens);
        self.launch(work, Promise { chunk: Some(chunk), most_tokens, scores })
    }

    fn launch(&mut self, work: Work, promise: Promise) -> (Row, Promise) {
        self.rows_in_flight += 1;
        self.least_coming += promise.most_tokens.min(1);
        self.most_coming += promise.most_tokens;
        let new_pages = self.pages[self.pages_sent..].to_vec();
        self.pages_sent = self.pages.len();
        let mask = self.sequence.mask.take_if(|_| promise.most_tokens > 0);
        (Row { slot: self.slot, new_pages, work, mask }, promise)
    }

    /// Notes that the oldest row in flight is back, whatever becomes of its output.
    pub(crate) fn land(&mut self, promise: &Promise) {
        self.rows_in_flight -= 1;
        self.least_coming -= promise.most_tokens.min(1);
        self.most_coming -= promise.most_tokens;
    }

    /// Reports a row's output to the client, and offers the pages that the row completed to the prefix cache.
    pub(crate) fn accept(
        &mut self,
        promise: Promise,
        output: RowOutput,
        page_tokens: usize,
        pool: &mut PagePool,
    ) -> Option<Finish> {
        if let Some(chunk) = &promise.chunk {
            self.sequence.accept_scores(chunk.start, output.scores);
        }
        let finish = self.sequence.accept_tokens(output.sampled);
        let computed = promise.chunk.map_or(self.sequence.tokens.len() - 1, |chunk| chunk.end);
        for &hash in self.sequence.hashes().iter().take(computed / page_tokens).skip(self.pages_offered) {
            pool.offer(self.pages[self.pages_offered], hash);
            self.pages_offered += 1;
        }
        finish
    }
}
