//! `/v1/completions`.

use std::sync::Arc;

use axum::response::Response;
use octavo_protocol::TokenId;
use octavo_text::{Delta, Grammar, ReplyOffsets, prompt_offsets};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::logprobs::TextLogprobs;
use super::openai::{ChoiceStatus, CompletionFields, Envelope, PromptDetails};
use crate::choice::Output;
use crate::error::{ApiError, Result};
use crate::job::{Job, JobSpec};
use crate::reply::{Events, ReplyWriter, Usage, respond};
use crate::request::{Body, Call, Context, Int, SamplingFields, StructuredFields, check_size};

/// OpenAI's default, for this route only.
const DEFAULT_MAX_TOKENS: Int = Int(16);

pub(crate) async fn create(call: Call) -> Result<Response> {
    respond::<TextReply>(call.read_prompt_ids()).await
}

#[derive(Deserialize, ToSchema)]
pub(super) struct TextFields {
    prompt: Prompts,
    /// Report each token's log-probability, with this many alternatives.
    logprobs: Option<Int>,
}

#[derive(ToSchema)]
#[serde(untagged)]
enum Prompts {
    Text(String),
    Tokens(Vec<Int>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<Int>>),
}

/// The derived form would first copy every token id into a tree, which takes several times as long.
impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        serde_json::from_str(json)
            .map(Self::Text)
            .or_else(|_| serde_json::from_str(json).map(Self::Tokens))
            .or_else(|_| serde_json::from_str(json).map(Self::Texts))
            .or_else(|_| serde_json::from_str(json).map(Self::TokenLists))
            .map_err(|_| D::Error::custom("expected a string or a list of token ids, or a list of either"))
    }
}

impl Prompts {
    /// Each prompt's tokens, and the texts if they came as text.
    fn encode(self, context: &Context, add_special_tokens: bool) -> Result<(Vec<Vec<TokenId>>, Vec<String>)> {
        let (lists, texts) = match self {
            Self::Text(text) => (Vec::new(), vec![text]),
            Self::Texts(texts) => (Vec::new(), texts),
            Self::Tokens(list) => (vec![list], Vec::new()),
            Self::TokenLists(lists) => (lists, Vec::new()),
        };
        check_size("prompt", lists.len() + texts.len(), "prompts", context.limits().choices, "--max-choices")?;
        let listed = lists.iter().map(|list| context.tokens("prompt", list));
        let encoded = texts.iter().map(|text| context.encode("prompt", text, add_special_tokens));
        Ok((listed.chain(encoded).collect::<Result<_>>()?, texts))
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct TextChoice<'a> {
    text: String,
    logprobs: Option<TextLogprobs<'a>>,
    #[serde(flatten)]
    status: ChoiceStatus,
    #[serde(flatten)]
    prompt: PromptDetails<'a>,
}

pub(super) struct TextReply {
    envelope: Envelope,
    /// Each prompt's text, under `echo`.
    echoes: Option<Vec<String>>,
    /// Each choice's `text_offset` so far.
    offsets: Vec<ReplyOffsets>,
}

impl ReplyWriter for TextReply {
    fn prepare(context: &Context, body: &mut Body) -> Result<Self> {
        let TextFields { prompt, logprobs } = body.take()?;
        let mut fields: CompletionFields = body.take()?;
        let sampling: SamplingFields = body.take()?;
        if sampling.thinking_token_budget.is_some_and(|budget| budget != Int(-1)) {
            return Err(ApiError::invalid(
                "thinking_token_budget",
                "needs a chat, since a text completion has no reasoning",
            ));
        }
        let answer =
            body.take::<StructuredFields>()?.answer(context, "response_format", fields.response_format.take())?;
        let (prompts, texts) = match body.take_prompt_ids() {
            Some(ids) => context.check_tokens("prompt", &ids).map(|()| (vec![ids], Vec::new()))?,
            None => prompt.encode(context, fields.add_special_tokens != Some(false))?,
        };
        let logprobs = context.alternatives("logprobs", logprobs)?;
        let prompt_logprobs = context.alternatives("prompt_logprobs", fields.prompt_logprobs)?;
        let grammar = answer.map(|(field, answer)| match Grammar::for_answer(&answer, &context.served.text) {
            Ok(grammar) => Ok((field, grammar)),
            Err(error) => Err(ApiError::invalid(field, error)),
        });
        let spec = JobSpec {
            prompts,
            prompt_field: "prompt",
            n: fields.n,
            max_tokens: Some(("max_tokens", fields.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS))),
            echo: fields.echo,
            logprobs,
            prompt_logprobs: prompt_logprobs.max(logprobs.filter(|_| fields.echo)),
            grammar: grammar.transpose()?,
            ..JobSpec::default()
        };
        let is_verbatim = !texts.is_empty() && sampling.truncate_prompt_tokens.is_none();
        let job = Job::new(context, sampling, spec)?;

        let decode = |prompt: &Vec<_>| context.served.text.tokenizer.decode(prompt, false).map_err(ApiError::internal);
        let echoes =
            fields.echo.then(|| if is_verbatim { Ok(texts) } else { job.prompts.iter().map(decode).collect() });
        let echoes: Option<Vec<String>> = echoes.transpose()?;
        context.check_echo(echoes.iter().flatten().map(String::len).sum(), job.n)?;
        Ok(Self {
            echoes,
            offsets: vec![ReplyOffsets::default(); job.choices()],
            envelope: Envelope::new(job, &fields, "cmpl", "text_completion")?,
        })
    }

    fn job(&self) -> &Arc<Job> {
        &self.envelope.job
    }

    fn whole(self, outputs: Vec<Output>, usage: Usage) -> Response {
        let choices = outputs.iter().map(|output| self.choice(output, &mut ReplyOffsets::default())).collect();
        self.envelope.whole(choices, PromptDetails::default(), usage)
    }

    fn stream(&mut self, output: Output, usage: Usage, events: &mut Events) {
        let mut offsets = std::mem::take(&mut self.offsets[output.index]);
        self.envelope.chunk(self.choice(&output, &mut offsets), PromptDetails::default(), usage, events);
        self.offsets[output.index] = offsets;
    }

    fn close(&mut self, usage: Usage, events: &mut Events) {
        self.envelope.close(usage, events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        Envelope::fail(error, events);
    }
}

impl TextReply {
    fn choice(&self, output: &Output, offsets: &mut ReplyOffsets) -> TextChoice<'_> {
        let job = self.job();
        let (mut text, prompt) = match &self.echoes {
            Some(echoes) if output.is_first => (echoes[output.index / job.n].clone(), job.prompt_of(output.index)),
            _ => (String::new(), &[][..]),
        };
        let logprobs = job.request.sampling.logprobs.map(|alternatives| {
            let tokenizer = &job.served.text.tokenizer;
            if output.is_first {
                *offsets = ReplyOffsets::after(&text);
            }
            let mut places = prompt_offsets(tokenizer, &text, prompt);
            places.extend(
                output.tokens.iter().map(|token| offsets.next(tokenizer, token.id, job.reader.keep_special_tokens)),
            );
            let scores = std::iter::once(None).chain(output.prompt_scores.iter().map(Some));
            let generated = output.tokens.iter().map(|token| (token.id, token.logprobs.as_ref()));
            self.envelope.speller().text(prompt.iter().copied().zip(scores).chain(generated), alternatives, places)
        });
        for delta in &output.deltas {
            if let Delta::Content(more) = delta {
                text += more;
            }
        }
        TextChoice {
            text,
            logprobs,
            status: self.envelope.status(output),
            prompt: self.envelope.prompt_details(output),
        }
    }
}
