//! OpenAI's `/v1/responses`, with nothing stored between requests.

mod input;
mod item;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use octavo_protocol::Token;
use octavo_text::{Chat, Delta};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::logprobs::Speller;
use super::openai::ReasoningTokens;
use crate::choice::{End, Output};
use crate::error::{ApiError, Result};
use crate::job::{Job, JobSpec};
use crate::kv_transfer::KvTransferParams;
use crate::reply::{Events, ReplyWriter, Usage, respond};
use crate::request::{Body, Call, Context, Int, JsonObject, OutputFormat, SamplingFields, StructuredFields, pass_over};
use crate::state::unix_time;
pub(super) use input::InputFields;
use item::{Item, Kind};
use tools::Origins;

const LOGPROBS: &str = "message.output_text.logprobs";

/// The request's settings that a response repeats, with their defaults in JSON.
const REPEATED: [(&str, &str); 9] = [
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("reasoning", "null"),
    ("text", r#"{"format": {"type": "text"}}"#),
    ("tool_choice", r#""auto""#),
    ("tools", "[]"),
    ("truncation", r#""disabled""#),
];

pub(crate) async fn create(call: Call) -> Result<Response> {
    respond::<ResponseReply>(call).await
}

pub(crate) async fn count_tokens(call: Call) -> Result<Json<InputTokens>> {
    call.prepare(|context, body| {
        context.check_tool_sizes(body)?;
        let (mut chat, _) = read_chat(context, body)?;
        let input_tokens = context.encode_chat("input", &mut chat, false)?.0.len();
        Ok(Json(InputTokens { object: "response.input_tokens", input_tokens }))
    })
    .await
}

fn read_chat(context: &Context, body: &mut Body) -> Result<(Chat, Origins)> {
    let StoredFields { previous_response_id, prompt } = body.take()?;
    if previous_response_id.is_some() {
        let problem = "responses are not stored; send the earlier items in `input`";
        return Err(ApiError::invalid("previous_response_id", problem).with_status(StatusCode::NOT_FOUND));
    }
    if prompt.is_some() {
        return Err(ApiError::invalid("prompt", "prompts are not stored; send the text in `instructions` and `input`"));
    }
    body.take::<InputFields>()?.into_chat(context)
}

#[derive(Serialize, ToSchema)]
pub(crate) struct InputTokens {
    object: &'static str,
    input_tokens: usize,
}

/// Always refused, since nothing is stored.
#[derive(Deserialize, ToSchema)]
pub(super) struct StoredFields {
    previous_response_id: Option<String>,
    prompt: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
pub(super) struct ResponseFields {
    max_output_tokens: Option<Int>,
    text: Option<TextConfig>,
    truncation: Option<Truncation>,
    /// Of these, `message.output_text.logprobs` acts.
    include: Option<Vec<String>>,
    /// Alternatives at each position of a message's text.
    top_logprobs: Option<Int>,
}

#[derive(Deserialize, ToSchema)]
struct TextConfig {
    format: Option<OutputFormat>,
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Truncation {
    Auto,
    Disabled,
}

/// The reply, which also repeats the request's settings.
#[derive(Serialize, ToSchema)]
pub(super) struct ModelResponse<'a> {
    id: String,
    object: &'a str,
    created_at: u64,
    model: &'a str,
    /// `in_progress`, `completed`, `incomplete` or `failed`.
    status: &'a str,
    incomplete_details: Option<Value>,
    error: Option<Value>,
    /// Items of type `reasoning`, `message`, `function_call`, `custom_tool_call` and `tool_search_call`.
    output: Vec<Value>,
    usage: Option<ResponseUsage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kv_transfer_params: Option<&'a KvTransferParams>,
    #[serde(flatten)]
    #[schema(ignore, value_type = Object)]
    settings: &'a JsonObject,
}

#[derive(Serialize, ToSchema)]
struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: CacheUsage,
    output_tokens: usize,
    output_tokens_details: ReasoningTokens,
    total_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct CacheUsage {
    cached_tokens: usize,
    /// Always 0: caching is not counted apart from the rest of the prompt.
    cache_write_tokens: usize,
}

pub(super) struct ResponseReply {
    job: Arc<Job>,
    created_at: u64,
    settings: JsonObject,
    origins: Origins,
    items: Vec<Item>,
    /// Scored tokens whose text the parser still holds back.
    unshown: Vec<Token>,
    status: &'static str,
    events_sent: usize,
}

impl ReplyWriter for ResponseReply {
    fn prepare(context: &Context, body: &mut Body) -> Result<Self> {
        context.check_tool_sizes(body)?;
        let repeat = |(name, default): (&str, &str)| {
            let value = serde_json::from_str(body.json_of(name).unwrap_or(default));
            Ok((name.to_owned(), value.map_err(|error| ApiError::invalid(name, error))?))
        };
        let settings = REPEATED.into_iter().map(repeat).collect::<Result<_>>()?;
        let fields: ResponseFields = body.take()?;
        let mut sampling: SamplingFields = body.take()?;
        if fields.truncation == Some(Truncation::Auto) {
            sampling.truncate_prompt_tokens.get_or_insert(Int(-1));
        }
        let (chat, origins) = read_chat(context, body)?;
        let format = fields.text.and_then(|text| text.format);
        let answer = body.take::<StructuredFields>()?.answer(context, "text.format", format)?;
        let max_tokens = fields.max_output_tokens.map(|count| ("max_output_tokens", count));
        let included = fields.include.unwrap_or_default();
        included.iter().filter(|name| *name != LOGPROBS).for_each(|name| pass_over("value of `include`", name));
        let alternatives = context.alternatives("top_logprobs", fields.top_logprobs)?.unwrap_or(0);
        let logprobs = (alternatives > 0 || included.iter().any(|name| name == LOGPROBS)).then_some(alternatives);
        let spec = JobSpec { max_tokens, logprobs, ..JobSpec::for_chat(context, "input", chat, answer, false)? };
        let job = Job::new(context, sampling, spec)?;
        Ok(Self {
            job: Arc::new(job),
            created_at: unix_time(),
            settings,
            origins,
            items: Vec::new(),
            unshown: Vec::new(),
            status: "in_progress",
            events_sent: 0,
        })
    }

    fn job(&self) -> &Arc<Job> {
        &self.job
    }

    /// Joining the pieces first would lose which tokens made which item.
    fn gather(&mut self, _: &mut Output, piece: Output) {
        self.stream(piece, Usage::default(), &mut Events::new());
    }

    fn whole(self, _: Vec<Output>, usage: Usage) -> Response {
        Json(self.response(Some(usage))).into_response()
    }

    fn stream(&mut self, output: Output, _: Usage, events: &mut Events) {
        if output.is_first {
            self.send_response("created", None, events);
            self.send_response("in_progress", None, events);
        }
        if output.reasoning_tokens == 0 && !matches!(output.end, Some(End::Natural | End::StopToken(_))) {
            self.unshown.extend(output.tokens.into_iter().filter(|token| token.logprobs.is_some()));
        }
        for delta in output.deltas {
            let (kind, text) = match delta {
                Delta::Reasoning(text) => (Some(Kind::Reasoning), text),
                Delta::Content(text) => (Some(Kind::Message), text),
                Delta::Call(name) => {
                    (Some(Kind::Call { call_id: self.job.new_call_id(), tool: self.origins.of(name) }), String::new())
                }
                Delta::Arguments(text) => (None, text),
            };
            if let Some(kind) = kind.filter(|kind| self.items.last().is_none_or(|last| last.kind != *kind)) {
                self.finish_item("completed", events);
                self.start_item(kind, events);
            }
            self.extend_item(&text, events);
        }
        if self.items.last().is_some_and(|item| matches!(item.kind, Kind::Call { .. })) {
            self.unshown.clear();
        }
        if let Some(end) = output.end {
            self.status = if end == End::Length { "incomplete" } else { "completed" };
            self.finish_item(self.status, events);
        }
    }

    fn close(&mut self, usage: Usage, events: &mut Events) {
        self.send_response(self.status, Some(usage), events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        if self.events_sent == 0 {
            self.send_response("created", None, events);
        }
        self.status = "failed";
        let error = Some(json!({"code": "server_error", "message": error.message}));
        let response = json!({"response": ModelResponse { error, ..self.response(None) }});
        self.send("failed", response, events);
    }
}

impl ResponseReply {
    fn response(&self, usage: Option<Usage>) -> ModelResponse<'_> {
        ModelResponse {
            id: format!("resp_{}", self.job.id),
            object: "response",
            created_at: self.created_at,
            model: self.job.served.name(),
            status: self.status,
            incomplete_details: (self.status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            error: None,
            output: self.items.iter().map(Item::to_json).collect(),
            usage: usage.map(|usage| ResponseUsage {
                input_tokens: usage.prompt,
                input_tokens_details: CacheUsage { cached_tokens: usage.cached, cache_write_tokens: 0 },
                output_tokens: usage.completion,
                output_tokens_details: ReasoningTokens { reasoning_tokens: usage.reasoning },
                total_tokens: usage.prompt + usage.completion,
            }),
            kv_transfer_params: self.job.kv_transfer_params.get(),
            settings: &self.settings,
        }
    }

    fn start_item(&mut self, kind: Kind, events: &mut Events) {
        let item = self.items.push_mut(Item::new(kind));
        let json = item.to_json();
        let part = item.part();
        self.send("output_item.added", json!({"output_index": self.items.len() - 1, "item": json}), events);
        if let Some(part) = part {
            self.send_in_item("content_part.added", json!({"part": part}), events);
        }
    }

    fn extend_item(&mut self, text: &str, events: &mut Events) {
        let Some(item) = self.items.last_mut().filter(|_| !text.is_empty()) else { return };
        item.text += text;
        let earlier = item.logprobs.len();
        if item.kind == Kind::Message {
            let speller = Speller { tokenizer: &self.job.served.text.tokenizer, as_ids: false };
            item.logprobs
                .extend(speller.chat(&std::mem::take(&mut self.unshown)).content.iter().map(|scores| json!(scores)));
        }
        if let Some(channel) = item.channel().filter(|_| self.job.stream) {
            let fields = json!({"delta": text, "logprobs": item.logprobs[earlier..]});
            self.send_in_item(&format!("{channel}.delta"), fields, events);
        }
    }

    fn finish_item(&mut self, status: &'static str, events: &mut Events) {
        let Some(item) = self.items.last_mut() else { return };
        item.status = status;
        let json = item.to_json();
        for (name, fields) in item.closing_events() {
            self.send_in_item(name, fields, events);
        }
        self.send("output_item.done", json!({"output_index": self.items.len() - 1, "item": json}), events);
    }

    fn send_response(&mut self, name: &str, usage: Option<Usage>, events: &mut Events) {
        self.send(name, json!({"response": self.response(usage)}), events);
    }

    /// An event about the text of the last item.
    fn send_in_item(&mut self, name: &str, mut fields: Value, events: &mut Events) {
        let index = self.items.len() - 1;
        fields["item_id"] = json!(self.items[index].id);
        fields["output_index"] = json!(index);
        fields["content_index"] = json!(0);
        self.send(name, fields, events);
    }

    fn send(&mut self, name: &str, mut fields: Value, events: &mut Events) {
        fields["sequence_number"] = json!(self.events_sent);
        self.events_sent += 1;
        events.named(&format!("response.{name}"), fields);
    }
}
