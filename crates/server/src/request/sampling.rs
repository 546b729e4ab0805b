//! The fields that say how tokens are chosen and when they stop.

use std::collections::BTreeMap;
use std::sync::Arc;

use octavo_protocol::{Sampling, TokenId, TokenMask};
use octavo_text::{BadWords, ReaderOptions, ReasoningBudget, ReplyLayout};
use serde::Deserialize;
use utoipa::ToSchema;

use super::values::number_within;
use super::{Context, Int, Strings, check_size};
use crate::error::{ApiError, Result};
use crate::masks::{MaskSource, mask_of};

const MAX_STOP_TOKENS: usize = 128;
const MAX_STOP_STRING_BYTES: usize = 1024;
const MAX_BAD_WORDS: usize = 1024;
const MAX_BAD_WORD_BYTES: usize = 1024;
const MAX_SALT_BYTES: usize = 1024;

/// Fields of every route that generates. Those with no default here take the model's, then OpenAI's.
#[derive(Deserialize, ToSchema)]
pub(crate) struct SamplingFields {
    /// Send the reply as server-sent events.
    #[serde(default)]
    pub stream: bool,
    /// 0 to 2; 0 is greedy.
    temperature: Option<f64>,
    /// Above 0, up to 1.
    top_p: Option<f64>,
    /// 0 and -1 keep every token.
    top_k: Option<Int>,
    /// 0 to 1.
    min_p: Option<f64>,
    /// -2 to 2.
    #[serde(default)]
    presence_penalty: f64,
    /// -2 to 2.
    #[serde(default)]
    frequency_penalty: f64,
    /// 0.01 to 100.
    repetition_penalty: Option<f64>,
    /// -1 asks for a random one.
    seed: Option<Int>,
    /// Token ids, as strings, to biases, which are clamped to ±100.
    #[serde(default)]
    logit_bias: BTreeMap<String, f64>,
    allowed_token_ids: Option<Vec<Int>>,
    /// Words whose last token is banned after their other tokens.
    #[serde(default)]
    bad_words: Vec<String>,
    /// Close the reasoning after so many tokens; -1 sets no limit. Not for text completions.
    pub thinking_token_budget: Option<Int>,
    pub stop: Option<Strings>,
    stop_token_ids: Option<Vec<Int>>,
    #[serde(default)]
    include_stop_str_in_output: bool,
    #[serde(default)]
    ignore_eos: bool,
    /// No stop of any kind comes before this many tokens.
    min_tokens: Option<Int>,
    /// True unless given.
    skip_special_tokens: Option<bool>,
    /// Keep only so many tokens of a prompt; -1 keeps what fits.
    pub truncate_prompt_tokens: Option<Int>,
    #[serde(default)]
    truncation_side: Side,
    /// Only requests with equal salts share cached prefixes.
    cache_salt: Option<String>,
    /// Lower runs first.
    priority: Option<Int>,
}

/// The end of a prompt that loses tokens.
#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Side {
    #[default]
    Left,
    Right,
}

impl SamplingFields {
    /// The engine's request, but for its prompt, its masks and its log-probabilities.
    pub(crate) fn request(&self, context: &Context, max_tokens: usize) -> Result<octavo_engine::Request> {
        let served = &context.served;
        let mut stop_tokens = context.tokens("stop_token_ids", self.stop_token_ids.as_deref().unwrap_or_default())?;
        check_size("stop_token_ids", stop_tokens.len(), "ids", MAX_STOP_TOKENS, "fixed")?;
        if !self.ignore_eos {
            stop_tokens.extend(served.text.end_tokens.iter().filter(|&&id| (id as usize) < served.capacity.vocabulary));
        }
        stop_tokens.sort_unstable();
        stop_tokens.dedup();

        let min_tokens = self.min_tokens.unwrap_or_default().within("min_tokens", 0..=max_tokens)?;
        let held_back = if min_tokens > 0 { stop_tokens.clone() } else { Vec::new() };
        let salt_bytes = self.cache_salt.as_ref().map_or(0, String::len);
        check_size("cache_salt", salt_bytes, "bytes", MAX_SALT_BYTES, "fixed")?;
        let priority = self.priority.unwrap_or_default().within("priority", i32::MIN..=i32::MAX)?;
        Ok(octavo_engine::Request {
            sampling: Sampling { min_tokens, held_back, ..self.sampling(context)? },
            max_tokens,
            stop_tokens,
            cache_salt: self.cache_salt.clone(),
            priority: context.priority.unwrap_or(priority),
            dp_rank: context.dp_rank,
            ..Default::default()
        })
    }

    fn sampling(&self, context: &Context) -> Result<Sampling> {
        let defaults = &context.served.text.sampling_defaults;
        let number = |field, given: Option<f64>, default: Option<f64>, neutral, range| {
            number_within(field, given.or(default).unwrap_or(neutral), range)
        };
        let temperature = number("temperature", self.temperature, defaults.temperature, 1.0, 0.0..=2.0)?;
        let top_p = number("top_p", self.top_p, defaults.top_p, 1.0, 0.0..=1.0)?;
        if top_p == 0.0 {
            return Err(ApiError::invalid("top_p", "must be above 0; for greedy sampling set temperature to 0"));
        }
        let top_k = self.top_k.or(defaults.top_k.map(|k| Int(k as i64))).unwrap_or_default();
        let top_k = usize::try_from(top_k.within("top_k", -1..=i64::MAX)?).unwrap_or(0);
        let repetition = (self.repetition_penalty, defaults.repetition_penalty);
        Ok(Sampling {
            logit_bias: self.logit_bias(context)?,
            repetition_penalty: number("repetition_penalty", repetition.0, repetition.1, 1.0, 0.01..=100.0)?,
            frequency_penalty: number_within("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?,
            presence_penalty: number_within("presence_penalty", self.presence_penalty, -2.0..=2.0)?,
            // Dividing by less could overflow the logits.
            temperature: if temperature == 0.0 { 0.0 } else { temperature.max(0.01) },
            min_p: number("min_p", self.min_p, defaults.min_p, 0.0, 0.0..=1.0)?,
            top_k: if top_k < context.served.capacity.vocabulary { top_k } else { 0 },
            top_p,
            seed: match self.seed {
                None | Some(Int(-1)) => context.served.seeds.lock().map_err(ApiError::internal)?.u64(..),
                Some(seed) => seed.0.cast_unsigned(),
            },
            ..Sampling::default()
        })
    }

    fn logit_bias(&self, context: &Context) -> Result<Vec<(TokenId, f32)>> {
        let entry = |(key, bias): (&String, &f64)| {
            let id = key.parse().map_err(|_| ApiError::invalid("logit_bias", format!("{key:?} is not a token id")))?;
            Ok((context.token("logit_bias", Int(id))?, bias.clamp(-100.0, 100.0) as f32))
        };
        // "7" and "07" are one token.
        let distinct: BTreeMap<_, _> = self.logit_bias.iter().map(entry).collect::<Result<_>>()?;
        Ok(distinct.into_iter().collect())
    }

    /// What limits the tokens of `request`, but for a grammar.
    pub(crate) fn masks(
        &self,
        context: &Context,
        layout: ReplyLayout,
        request: &octavo_engine::Request,
    ) -> Result<MaskSource> {
        Ok(MaskSource {
            vocabulary: context.served.capacity.vocabulary,
            allowed_tokens: self.allowed_tokens(context, &request.sampling.held_back)?,
            bad_words: self.bad_words(context)?,
            budget: self.budget(context, layout, request)?,
        })
    }

    fn bad_words(&self, context: &Context) -> Result<Option<BadWords>> {
        let words = &self.bad_words;
        check_size("bad_words", words.len(), "words", MAX_BAD_WORDS, "fixed")?;
        if words.iter().any(|word| word.trim().is_empty() || word.len() > MAX_BAD_WORD_BYTES) {
            return Err(ApiError::invalid(
                "bad_words",
                format!("each must have 1 to {MAX_BAD_WORD_BYTES} bytes, and not only spaces"),
            ));
        }
        let words = (!words.is_empty()).then(|| BadWords::new(&context.served.text.tokenizer, words));
        words.transpose().map_err(|error| ApiError::invalid("bad_words", error))
    }

    fn budget(
        &self,
        context: &Context,
        layout: ReplyLayout,
        request: &octavo_engine::Request,
    ) -> Result<Option<ReasoningBudget>> {
        const FIELD: &str = "thinking_token_budget";
        let limit = self.thinking_token_budget.unwrap_or(Int(-1)).within(FIELD, -1..=i64::MAX)?;
        let limit = usize::try_from(limit).ok().filter(|&limit| limit < request.max_tokens);
        let budget = limit.and_then(|limit| ReasoningBudget::new(context.served.text.tokenizer.clone(), layout, limit));
        for &token in budget.iter().flat_map(ReasoningBudget::closer) {
            if request.sampling.held_back.contains(&context.token(FIELD, Int(token.into()))?) {
                return Err(ApiError::invalid(
                    FIELD,
                    "cannot close the reasoning with a stop token that min_tokens holds back",
                ));
            }
        }
        Ok(budget)
    }

    fn allowed_tokens(&self, context: &Context, held_back: &[TokenId]) -> Result<Option<TokenMask>> {
        let Some(ids) = &self.allowed_token_ids else { return Ok(None) };
        let tokens = context.tokens("allowed_token_ids", ids)?;
        if tokens.iter().all(|token| held_back.contains(token)) {
            return Err(ApiError::invalid("allowed_token_ids", "leaves no token to start with"));
        }
        Ok(Some(mask_of(&tokens, context.served.capacity.vocabulary)))
    }

    pub(crate) fn reader(self, context: &Context, layout: ReplyLayout, min_tokens: usize) -> Result<ReaderOptions> {
        // As in vLLM, a lone empty string asks for nothing.
        let stop = self.stop.filter(|stop| !matches!(stop, Strings::One(text) if text.is_empty()));
        let stops = stop.map(Vec::from).unwrap_or_default();
        check_size("stop", stops.len(), "strings", context.limits().stop_strings, "--max-stop-strings")?;
        if stops.iter().any(|stop| !(1..=MAX_STOP_STRING_BYTES).contains(&stop.len())) {
            return Err(ApiError::invalid("stop", format!("each must have 1 to {MAX_STOP_STRING_BYTES} bytes")));
        }
        Ok(ReaderOptions {
            layout,
            stop_strings: Arc::from(stops),
            keep_stop_string: self.include_stop_str_in_output,
            min_tokens,
            keep_special_tokens: self.skip_special_tokens == Some(false),
            ..ReaderOptions::default()
        })
    }

    /// Applies `truncate_prompt_tokens`. `room` is the most tokens that could be kept.
    pub(crate) fn truncate(&self, prompt: &mut Vec<TokenId>, room: usize) -> Result<()> {
        let keep = match self.truncate_prompt_tokens {
            None => return Ok(()),
            Some(Int(-1)) => room,
            Some(count) => count.within("truncate_prompt_tokens", 1..=usize::MAX >> 1)?,
        };
        match self.truncation_side {
            Side::Left => drop(prompt.drain(..prompt.len().saturating_sub(keep))),
            Side::Right => prompt.truncate(keep),
        }
        Ok(())
    }
}
