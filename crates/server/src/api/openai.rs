//! What OpenAI's chat and text completions have in common.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use octavo_protocol::TokenId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::logprobs::{PromptScore, Speller};
use crate::choice::{End, Output};
use crate::error::{ApiError, Result};
use crate::job::Job;
use crate::kv_transfer::KvTransferParams;
use crate::reply::{Events, Usage};
use crate::request::{Int, OutputFormat};
use crate::state::unix_time;

#[derive(Deserialize, ToSchema)]
pub(super) struct CompletionFields {
    /// Samples for each prompt.
    pub n: Option<Int>,
    pub max_tokens: Option<Int>,
    /// Start the reply with the prompt; in a chat, with the last message if that is the assistant's.
    #[serde(default)]
    pub echo: bool,
    pub response_format: Option<OutputFormat>,
    /// Score the prompt, with this many alternatives at each position.
    pub prompt_logprobs: Option<Int>,
    /// True for a text prompt and false for a chat, unless given.
    pub add_special_tokens: Option<bool>,
    stream_options: Option<StreamOptions>,
    #[serde(default)]
    return_token_ids: bool,
    /// Spell the tokens of log-probabilities as `token_id:N`.
    #[serde(default)]
    return_tokens_as_token_ids: bool,
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
struct StreamOptions {
    /// End with a chunk that has the usage and no choices.
    include_usage: Option<bool>,
    /// Also put the usage so far on every chunk.
    continuous_usage_stats: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Completion<'a, Choice> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<CompletionUsage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kv_transfer_params: Option<&'a KvTransferParams>,
    #[serde(flatten)]
    prompt: PromptDetails<'a>,
}

/// Details of the prompt that a request may ask for. A chat has them beside its choices, a text completion in each.
#[derive(Default, Serialize, ToSchema)]
pub(super) struct PromptDetails<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<u32>>)]
    prompt_token_ids: Option<&'a [TokenId]>,
    /// Null for the first token; for each other, token ids to their scores. Null in a whole reply that did not ask.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Option<Object>>>)]
    prompt_logprobs: Option<Option<Vec<Option<PromptScore<'a>>>>>,
}

/// The fields that every choice has.
#[derive(Serialize, ToSchema)]
pub(super) struct ChoiceStatus {
    index: usize,
    /// `stop`, `length` or `tool_calls`; null until the last chunk.
    pub finish_reason: Option<&'static str>,
    /// The stop string or token id that ended the reply.
    stop_reason: Option<serde_json::Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize, ToSchema)]
struct CompletionUsage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: CachedTokens,
    completion_tokens_details: ReasoningTokens,
}

#[derive(Serialize, ToSchema)]
struct CachedTokens {
    cached_tokens: usize,
}

#[derive(Serialize, ToSchema)]
pub(super) struct ReasoningTokens {
    pub reasoning_tokens: usize,
}

/// Wraps choices, as a whole reply or as chunks.
pub(super) struct Envelope {
    pub job: Arc<Job>,
    id: String,
    object: &'static str,
    created: u64,
    final_usage: bool,
    running_usage: bool,
    token_ids: bool,
    ids_as_text: bool,
    prompt_alternatives: Option<usize>,
}

impl Envelope {
    pub(super) fn new(job: Job, fields: &CompletionFields, id_prefix: &str, object: &'static str) -> Result<Self> {
        if fields.stream_options.is_some() && !job.stream {
            return Err(ApiError::invalid("stream_options", "needs `stream` to be true"));
        }
        let options = fields.stream_options.unwrap_or_default();
        let final_usage = options.include_usage == Some(true);
        Ok(Self {
            id: format!("{id_prefix}-{}", job.id),
            job: Arc::new(job),
            object,
            created: unix_time(),
            final_usage,
            running_usage: final_usage && options.continuous_usage_stats == Some(true),
            token_ids: fields.return_token_ids,
            ids_as_text: fields.return_tokens_as_token_ids,
            prompt_alternatives: fields.prompt_logprobs.map(|count| count.0 as usize),
        })
    }

    pub(super) fn speller(&self) -> Speller<'_> {
        Speller { tokenizer: &self.job.served.text.tokenizer, as_ids: self.ids_as_text }
    }

    pub(super) fn status(&self, output: &Output) -> ChoiceStatus {
        ChoiceStatus {
            index: output.index,
            finish_reason: output.end.as_ref().map(|end| if *end == End::Length { "length" } else { "stop" }),
            stop_reason: match &output.end {
                Some(End::StopToken(id)) => Some((*id).into()),
                Some(End::StopString(text)) => Some(text.as_str().into()),
                _ => None,
            },
            token_ids: self.token_ids.then(|| output.tokens.iter().map(|token| token.id).collect()),
        }
    }

    pub(super) fn prompt_details(&self, output: &Output) -> PromptDetails<'_> {
        let prompt = self.job.prompt_of(output.index);
        let scores = |count| self.speller().prompt_scores(prompt, &output.prompt_scores, count);
        let scores = self.prompt_alternatives.filter(|_| output.is_first).map(scores);
        PromptDetails {
            prompt_token_ids: (output.is_first && self.token_ids).then_some(prompt),
            prompt_logprobs: (scores.is_some() || !self.job.stream).then_some(scores),
        }
    }

    pub(super) fn whole(&self, choices: Vec<impl Serialize>, prompt: PromptDetails, usage: Usage) -> Response {
        Json(self.wrap(choices, prompt, Some(usage))).into_response()
    }

    pub(super) fn chunk(&self, choice: impl Serialize, prompt: PromptDetails, usage: Usage, events: &mut Events) {
        events.data(&self.wrap(vec![choice], prompt, self.running_usage.then_some(usage)));
    }

    pub(super) fn close(&self, usage: Usage, events: &mut Events) {
        if self.final_usage {
            events.data(&self.wrap(Vec::<()>::new(), PromptDetails::default(), Some(usage)));
        }
        events.done();
    }

    pub(super) fn fail(error: &ApiError, events: &mut Events) {
        events.data(&error.for_openai());
        events.done();
    }

    fn wrap<'a, C>(&'a self, choices: Vec<C>, prompt: PromptDetails<'a>, usage: Option<Usage>) -> Completion<'a, C> {
        let usage = usage.map(|usage| CompletionUsage {
            prompt_tokens: usage.prompt,
            completion_tokens: usage.completion,
            total_tokens: usage.prompt + usage.completion,
            prompt_tokens_details: CachedTokens { cached_tokens: usage.cached },
            completion_tokens_details: ReasoningTokens { reasoning_tokens: usage.reasoning },
        });
        let Self { id, object, created, .. } = self;
        let (model, kv_transfer_params) = (self.job.served.name(), self.job.kv_transfer_params.get());
        Completion { id, object, created: *created, model, choices, usage, kv_transfer_params, prompt }
    }
}
