//! What a client asks of the engine, and what it hears back.

use octavo_protocol::{Logprobs, Sampling, Token, TokenId, TokenMask};

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Not empty, and within the context and the vocabulary.
    pub prompt: Vec<TokenId>,
    pub sampling: Sampling,
    /// Zero only scores the prompt.
    pub max_tokens: usize,
    /// Tokens that end the output; the one that does is reported.
    pub stop_tokens: Vec<TokenId>,
    /// Score the prompt with this many alternatives. Such a request does not read the prefix cache.
    pub prompt_logprobs: Option<usize>,
    /// Limits the first tokens. When those have been sampled, [`Event::MaskWanted`] asks about the next.
    pub allowed: Option<Allowed>,
    /// Only requests with equal salts share cached prefixes.
    pub cache_salt: Option<String>,
    /// Lower runs first.
    pub priority: i32,
    /// The data-parallel rank to run on. With none, the engine chooses.
    pub dp_rank: Option<usize>,
}

/// Which tokens may come next.
#[derive(Clone, Debug)]
pub enum Allowed {
    /// One mask, or none, for this many tokens, which is at least one. They wait for nothing.
    Run { mask: Option<TokenMask>, tokens: usize },
    /// The next token's mask, and then those that would follow the first few drafts.
    AlongDrafts { next: TokenMask, after_drafts: Vec<TokenMask> },
}

impl Allowed {
    pub fn once(mask: TokenMask) -> Self {
        Self::Run { mask: Some(mask), tokens: 1 }
    }

    pub fn always(mask: TokenMask) -> Self {
        Self::Run { mask: Some(mask), tokens: usize::MAX }
    }

    pub(crate) fn masks(&self) -> impl Iterator<Item = &TokenMask> {
        let (first, rest) = match self {
            Self::Run { mask, .. } => (mask.as_ref(), &[][..]),
            Self::AlongDrafts { next, after_drafts } => (Some(next), after_drafts.as_slice()),
        };
        first.into_iter().chain(rest)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request has left the queue.
    Started {
        cached_tokens: usize,
    },
    /// The next prompt tokens' scores, in order, starting from the second token.
    PromptScores(Vec<Logprobs>),
    Token(Token),
    /// The next token waits for [`Generation::allow`](crate::Generation::allow). The step that will sample it may have
    /// begun, and then it verifies these drafts.
    MaskWanted {
        drafts: Vec<TokenId>,
    },
    /// Always the last event.
    Finished(Finish),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finish {
    /// The last token was one of the stop tokens.
    Stop,
    /// `max_tokens` or the context was reached.
    Length,
    /// The server began to shut down before the request started, or the grace period ran out.
    ShuttingDown,
    Failed(String),
}
