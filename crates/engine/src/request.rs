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
    /// Limits the first token. Each later token then waits for a mask of its own.
    pub first_mask: Option<TokenMask>,
    /// Only requests with equal salts share cached prefixes.
    pub cache_salt: Option<String>,
    /// Lower runs first.
    pub priority: i32,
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
