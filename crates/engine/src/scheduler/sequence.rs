//! A request's tokens and its line to the client: all that outlives a preemption.

use std::sync::Arc;

use octavo_protocol::{Capacity, Logprobs, Sampling, Token, TokenId};
use tokio::sync::mpsc::UnboundedSender;

use super::allowance::Allowance;
use crate::kv::{HashChain, PageHash};
use crate::request::{Event, Finish, Request};

pub(crate) struct Sequence {
    /// The prompt, then the output so far.
    pub(crate) tokens: Vec<TokenId>,
    pub(crate) prompt_len: usize,
    /// The length of `tokens` at which the output ends.
    pub(crate) max_len: usize,
    pub(crate) sampling: Arc<Sampling>,
    pub(super) allowance: Allowance,
    pub(crate) started: bool,
    stop_tokens: Vec<TokenId>,
    prompt_logprobs: Option<usize>,
    /// How many prompt tokens' scores have been reported.
    scored: usize,
    /// None without a prefix cache.
    chain: Option<HashChain>,
    events: UnboundedSender<Event>,
}

impl Sequence {
    /// Hashes the prompt, so it is called on the client's thread and not the engine's.
    pub(crate) fn new(
        request: Request,
        events: UnboundedSender<Event>,
        capacity: &Capacity,
        prefix_caching: bool,
    ) -> Self {
        let mut chain = prefix_caching.then(|| HashChain::new(request.cache_salt.as_deref(), capacity));
        if let Some(chain) = &mut chain {
            chain.catch_up(&request.prompt);
        }
        Self {
            prompt_len: request.prompt.len(),
            max_len: request.prompt.len().saturating_add(request.max_tokens).min(capacity.context_tokens),
            allowance: Allowance::new(request.allowed, request.prompt.len()),
            tokens: request.prompt,
            sampling: Arc::new(request.sampling),
            started: false,
            stop_tokens: request.stop_tokens,
            prompt_logprobs: request.prompt_logprobs,
            scored: 0,
            chain,
            events,
        }
    }

    pub(crate) fn send(&self, event: Event) {
        // A client that has gone cancels its request by itself.
        let _ = self.events.send(event);
    }

    pub(crate) fn awaits_mask(&self) -> bool {
        !self.allowance.covers(self.tokens.len())
    }

    /// The alternatives wanted for each prompt token, while some are still unscored.
    pub(crate) fn scoring(&self) -> Option<usize> {
        self.prompt_logprobs.filter(|_| self.scored + 1 < self.prompt_len)
    }

    pub(crate) fn hashes(&self) -> &[PageHash] {
        self.chain.as_ref().map_or(&[], HashChain::hashes)
    }

    pub(crate) fn is_salted(&self) -> bool {
        self.chain.as_ref().is_some_and(HashChain::is_salted)
    }

    /// The pages that may come from the prefix cache. The last token never does, since its logits are needed.
    pub(crate) fn reusable_hashes(&self, page_tokens: usize) -> &[PageHash] {
        let pages = if self.scoring().is_some() { 0 } else { (self.tokens.len() - 1) / page_tokens };
        &self.hashes()[..pages.min(self.hashes().len())]
    }

    /// Reports the scores of a chunk at `start`, less any that were reported before a preemption.
    pub(crate) fn accept_scores(&mut self, start: usize, mut scores: Vec<Logprobs>) {
        scores.drain(..self.scored.saturating_sub(start).min(scores.len()));
        if !scores.is_empty() {
            self.scored += scores.len();
            self.send(Event::PromptScores(scores));
        }
    }

    /// Reports sampled tokens, and drops those that follow the end of the output.
    pub(crate) fn accept_tokens(&mut self, sampled: Vec<Token>) -> Option<Finish> {
        let mut finish = None;
        for token in sampled {
            if self.tokens.len() < self.max_len {
                finish = self.stop_tokens.contains(&token.id).then_some(Finish::Stop);
                self.tokens.push(token.id);
                self.send(Event::Token(token));
            }
            finish = finish.or((self.tokens.len() == self.max_len).then_some(Finish::Length));
            if finish.is_some() {
                break;
            }
        }
        if let Some(chain) = &mut self.chain {
            chain.catch_up(&self.tokens);
        }
        finish
    }
}
