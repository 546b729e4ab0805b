//! Log-probabilities, in the three shapes that clients know.

use std::borrow::Cow;

use octavo_protocol::{Logprobs, Token, TokenId};
use octavo_text::Tokenizer;
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

/// JSON has no infinity.
const FLOOR: f32 = -9999.0;

#[derive(Serialize, ToSchema)]
pub(super) struct ChatLogprobs<'a> {
    pub content: Vec<ChatPosition<'a>>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct ChatPosition<'a> {
    #[serde(flatten)]
    chosen: ChatLogprob<'a>,
    top_logprobs: Vec<ChatLogprob<'a>>,
}

#[derive(Serialize, ToSchema)]
struct ChatLogprob<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    #[schema(value_type = Vec<u32>)]
    bytes: &'a [u8],
}

/// Parallel lists. The first token of a prompt has no score.
#[derive(Default, Serialize, ToSchema)]
pub(super) struct TextLogprobs<'a> {
    tokens: Vec<Cow<'a, str>>,
    token_logprobs: Vec<Option<f32>>,
    /// Where each token begins in the choice's text, in characters.
    text_offset: Vec<usize>,
    /// The likeliest tokens and the actual one.
    #[schema(value_type = Vec<Option<std::collections::BTreeMap<String, f32>>>)]
    top_logprobs: Vec<Option<Pairs<Cow<'a, str>, f32>>>,
}

pub(super) type PromptScore<'a> = Pairs<TokenId, RankedLogprob<'a>>;

#[derive(Serialize)]
pub(super) struct RankedLogprob<'a> {
    logprob: f32,
    rank: u32,
    decoded_token: Cow<'a, str>,
}

/// A JSON object that keeps its order. Of equal keys, the first stays.
pub(super) struct Pairs<K, V>(Vec<(K, V)>);

impl<K: PartialEq, V> FromIterator<(K, V)> for Pairs<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut distinct: Vec<(K, V)> = Vec::new();
        for (key, value) in pairs {
            if distinct.iter().all(|(earlier, _)| *earlier != key) {
                distinct.push((key, value));
            }
        }
        Self(distinct)
    }
}

impl<K: Serialize, V: Serialize> Serialize for Pairs<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Speller<'a> {
    pub tokenizer: &'a Tokenizer,
    pub as_ids: bool,
}

impl<'a> Speller<'a> {
    fn spell(self, id: TokenId) -> Cow<'a, str> {
        if self.as_ids { format!("token_id:{id}").into() } else { self.tokenizer.text(id) }
    }

    pub(super) fn chat(self, tokens: &[Token]) -> ChatLogprobs<'a> {
        let entry = |&(id, logprob): &(TokenId, f32)| ChatLogprob {
            token: self.spell(id),
            logprob: logprob.max(FLOOR),
            bytes: self.tokenizer.bytes(id),
        };
        let position = |token: &Token| {
            let Logprobs { logprob, top, .. } = token.logprobs.as_ref()?;
            Some(ChatPosition { chosen: entry(&(token.id, *logprob)), top_logprobs: top.iter().map(entry).collect() })
        };
        ChatLogprobs { content: tokens.iter().filter_map(position).collect() }
    }

    pub(super) fn text<'s>(
        self,
        tokens: impl Iterator<Item = (TokenId, Option<&'s Logprobs>)>,
        alternatives: usize,
        text_offset: Vec<usize>,
    ) -> TextLogprobs<'a> {
        let mut lists = TextLogprobs { text_offset, ..TextLogprobs::default() };
        for (id, scores) in tokens {
            lists.tokens.push(self.spell(id));
            lists.token_logprobs.push(scores.map(|scores| scores.logprob.max(FLOOR)));
            lists.top_logprobs.push(scores.map(|scores| {
                ranked(id, scores, alternatives).map(|(id, logprob, _)| (self.spell(id), logprob)).collect()
            }));
        }
        lists
    }

    pub(super) fn prompt_scores(
        self,
        prompt: &[TokenId],
        scores: &[Logprobs],
        alternatives: usize,
    ) -> Vec<Option<PromptScore<'a>>> {
        let entry = |(id, logprob, rank)| (id, RankedLogprob { logprob, rank, decoded_token: self.spell(id) });
        let position = |(&id, scores)| Some(ranked(id, scores, alternatives).map(entry).collect());
        std::iter::once(None).chain(prompt[1..].iter().zip(scores).map(position)).collect()
    }
}

/// The alternatives, likeliest first, and then the actual token.
fn ranked(actual: TokenId, scores: &Logprobs, alternatives: usize) -> impl Iterator<Item = (TokenId, f32, u32)> {
    let top = scores.top.iter().take(alternatives).zip(1..).map(|(&(id, logprob), rank)| (id, logprob, rank));
    top.chain([(actual, scores.logprob, scores.rank)]).map(|(id, logprob, rank)| (id, logprob.max(FLOOR), rank))
}
