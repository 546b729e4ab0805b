//! One sequence on the engine: its events become [`Output`]s, one a token.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::stream::{self, BoxStream, StreamExt};
use octavo_engine::{Allowed, Event, Finish, Generation, PinnedPages, Request};
use octavo_protocol::{Logprobs, Token, TokenId};
use octavo_text::{Delta, ReplyReader};

use crate::error::{ApiError, Result};
use crate::grammar::Matcher;
use crate::job::Job;
use crate::masks::MaskSource;
use crate::request_metrics::{Ending, Timeline};

/// A piece of one choice, or all of it.
#[derive(Default)]
pub(crate) struct Output {
    pub index: usize,
    /// Only the first piece has the prompt's scores and its cached tokens.
    pub is_first: bool,
    pub prompt_scores: Vec<Logprobs>,
    pub cached_tokens: usize,
    pub tokens: Vec<Token>,
    pub reasoning_tokens: usize,
    pub deltas: Vec<Delta>,
    /// Why the choice ended; set only in its last piece.
    pub end: Option<End>,
}

impl Output {
    pub(crate) fn append(&mut self, next: Self) {
        if next.is_first {
            *self = next;
            return;
        }
        self.tokens.extend(next.tokens);
        self.reasoning_tokens += next.reasoning_tokens;
        next.deltas.into_iter().for_each(|delta| delta.append_to(&mut self.deltas));
        self.end = next.end;
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum End {
    Length,
    /// The model's own end-of-sequence token.
    Natural,
    StopToken(TokenId),
    StopString(String),
}

pub(crate) struct Choice {
    job: Arc<Job>,
    index: usize,
    generation: Generation,
    max_tokens: usize,
    reader: ReplyReader,
    mask_source: Option<MaskSource>,
    matcher: Option<Matcher>,
    /// The tokens that those two have yet to hear of.
    tokens_since_mask: Vec<TokenId>,
    timeline: Timeline,
    /// A prefill server's KV, which stays in the host pool until the engine has loaded it.
    pub pulled: Option<PinnedPages>,
}

impl Choice {
    pub(crate) fn submit(
        job: Arc<Job>,
        index: usize,
        dp_rank: Option<usize>,
        first: Allowed,
        mask_source: Option<MaskSource>,
        matcher: Option<Matcher>,
    ) -> Self {
        let served = &job.served;
        let prompt = job.prompt_of(index).to_vec();
        let max_tokens = job.request.max_tokens.min(served.capacity.context_tokens - prompt.len());
        let mut request = Request { prompt, max_tokens, allowed: Some(first), dp_rank, ..job.request.clone() };
        request.sampling.seed = request.sampling.seed.wrapping_add((index % job.n) as u64);
        let reader = ReplyReader::new(served.text.tokenizer.clone(), job.reader.clone());
        let generation = served.engine.submit(request);
        let timeline =
            Timeline::new(served.clone(), generation.dp_rank(), job.arrived, job.prompt_of(index).len(), max_tokens);
        Self {
            generation,
            mask_source,
            matcher,
            tokens_since_mask: Vec::new(),
            job,
            index,
            max_tokens,
            reader,
            timeline,
            pulled: None,
        }
    }

    pub(crate) fn dp_rank(&self) -> usize {
        self.generation.dp_rank()
    }

    /// Ends after an error or the last output, and frees the sequence as it hands that over.
    pub(crate) fn outputs(self) -> BoxStream<'static, Result<Output>> {
        let next = async |choice: Option<Box<Self>>| {
            let mut choice = choice?;
            let output = choice.next().await;
            match &output {
                Ok(Output { end: None, .. }) => return Some((output, Some(choice))),
                Ok(Output { end: Some(End::Length), .. }) => choice.timeline.end(Ending::Length),
                Ok(_) => choice.timeline.end(Ending::Stop),
                Err(error) => {
                    tracing::warn!(id = choice.job.id, cause = ?error.message, "a request failed");
                    choice.timeline.end(Ending::Error);
                }
            }
            Some((output, None))
        };
        stream::unfold(Some(Box::new(self)), next).boxed()
    }

    async fn next(&mut self) -> Result<Output> {
        let mut output = Output { index: self.index, is_first: self.timeline.tokens() == 0, ..Output::default() };
        loop {
            match self.next_event().await? {
                Some(Event::Started { cached_tokens }) => {
                    self.job.has_started.store(true, Relaxed);
                    self.pulled = None;
                    self.timeline.start(cached_tokens);
                    output.cached_tokens = cached_tokens;
                }
                Some(Event::PromptScores(scores)) => output.prompt_scores.extend(scores),
                Some(Event::Token(token)) => {
                    self.timeline.token();
                    output.end = self.read(token.id, &mut output);
                    self.tokens_since_mask.extend(self.mask_source.is_some().then_some(token.id));
                    output.tokens.push(token);
                    break;
                }
                Some(Event::MaskWanted { drafts }) => self.allow_next(drafts).await?,
                // `read` sees every other end at its last token, so this request asked for no tokens.
                Some(Event::Finished(Finish::Length | Finish::Stop)) => {
                    output.end = Some(End::Length);
                    break;
                }
                Some(Event::Finished(Finish::ShuttingDown)) => return Err(ApiError::shutting_down()),
                Some(Event::Finished(Finish::Failed(cause))) => return Err(ApiError::internal(cause)),
                None => return Err(ApiError::internal("the engine said no more")),
            }
        }
        match output.end {
            Some(End::Natural) => self.reader.finish_turn(&mut output.deltas),
            Some(_) => self.reader.finish(&mut output.deltas),
            None => {}
        }
        Ok(output)
    }

    async fn next_event(&mut self) -> Result<Option<Event>> {
        if !self.job.has_started.load(Relaxed) {
            let event = self.job.served.until_drain(async { Ok(self.generation.recv().await) }).await;
            if event.is_ok() || !self.job.has_started.load(Relaxed) {
                return event;
            }
        }
        Ok(self.generation.recv().await)
    }

    /// Knowing the end here, and not an event later, lets the last token and the finish reason share a chunk.
    fn read(&mut self, token: TokenId, output: &mut Output) -> Option<End> {
        let stops = self.job.request.stop_tokens.contains(&token);
        if !stops || self.job.reader.keep_stop_string {
            let reasoning_before = self.reader.reasoning_tokens();
            let stop_string = self.reader.push(token, &mut output.deltas);
            output.reasoning_tokens = self.reader.reasoning_tokens() - reasoning_before;
            if let Some(stop) = stop_string {
                return Some(End::StopString(stop));
            }
        }
        match stops {
            true if self.job.served.text.end_tokens.contains(&token) => Some(End::Natural),
            true => Some(End::StopToken(token)),
            false => (self.timeline.tokens() >= self.max_tokens).then_some(End::Length),
        }
    }

    async fn allow_next(&mut self, drafts: Vec<TokenId>) -> Result<()> {
        let source = self
            .mask_source
            .as_mut()
            .ok_or_else(|| ApiError::internal("a mask was wanted for a request that has none"))?;
        let new_tokens = std::mem::take(&mut self.tokens_since_mask);
        let of_grammar = match &mut self.matcher {
            Some(matcher) => matcher.masks_after(&new_tokens, &drafts).await?,
            None => Vec::new(),
        };
        self.generation.allow(source.allowed_after(&new_tokens, &drafts, &of_grammar)?);
        Ok(())
    }
}
