//! How a sequence's tokens are chosen, and what is reported about them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub type TokenId = u32;

/// The most alternatives that a request may ask for at each position.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// One bit a token, set where the token is allowed: token `t` is bit `t % 32` of word `t / 32`.
pub type TokenMask = Arc<[u32]>;

/// Applied to the logits in the order of the fields. Every value and token id has been checked by the caller.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Sampling {
    /// No id occurs twice. A bias of `-inf` forbids its token.
    pub logit_bias: Vec<(TokenId, f32)>,
    /// `held_back` tokens are forbidden until this many tokens have been generated.
    pub min_tokens: usize,
    pub held_back: Vec<TokenId>,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the output.
    pub repetition_penalty: f32,
    /// Subtracted for each time that a token is in the output.
    pub frequency_penalty: f32,
    /// Subtracted once if a token is in the output.
    pub presence_penalty: f32,
    /// Zero is greedy; ties go to the lower id.
    pub temperature: f32,
    pub min_p: f32,
    /// Zero keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    /// A token's noise depends only on this, its position and its id, so batching and drafts do not change it.
    pub seed: u64,
    /// Report each generated token's log-probability with this many alternatives.
    pub logprobs: Option<usize>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            logit_bias: Vec::new(),
            min_tokens: 0,
            held_back: Vec::new(),
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            temperature: 1.0,
            min_p: 0.0,
            top_k: 0,
            top_p: 1.0,
            seed: 0,
            logprobs: None,
        }
    }
}

/// Log-probabilities, taken from the model's own logits, before any bias, penalty, mask or temperature.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Logprobs {
    pub logprob: f32,
    /// The token's place among all tokens, where the likeliest is 1.
    pub rank: u32,
    /// The alternatives, likeliest first.
    pub top: Vec<(TokenId, f32)>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Token {
    pub id: TokenId,
    pub logprobs: Option<Logprobs>,
}
