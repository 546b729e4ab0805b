//! OpenAI's `/v1/responses`, with nothing stored between requests.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use octavo_text::{Chat, Delta, Message, ToolCall, ToolChoice};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::openai::{CachedTokens, ReasoningTokens};
use crate::choice::{End, Output};
use crate::error::{ApiError, Result};
use crate::job::{Job, JobSpec};
use crate::reply::{Events, ReplyWriter, Usage, respond};
use crate::request::{
    Body, Call, Content, Context, Function, Int, JsonObject, OutputFormat, SamplingFields, StructuredFields, ToolMode,
    set_thinking,
};
use crate::state::unix_time;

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

#[derive(Deserialize, ToSchema)]
pub(super) struct InputFields {
    input: Input,
    instructions: Option<String>,
    tools: Option<Vec<FunctionTool>>,
    tool_choice: Option<FunctionChoice>,
    parallel_tool_calls: Option<bool>,
    reasoning: Option<Effort>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<JsonObject>,
}

#[derive(Deserialize, ToSchema)]
pub(super) struct ResponseFields {
    max_output_tokens: Option<Int>,
    text: Option<TextConfig>,
    truncation: Option<Truncation>,
    /// Always refused: send the earlier items in `input`.
    previous_response_id: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected a string or a list of text message, reasoning, function_call and function_call_output items"
)]
enum Input {
    Text(String),
    Items(Vec<InputItem>),
}

/// A message may leave out its `type`, so items are told apart by their fields.
#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum InputItem {
    Message { role: Author, content: Content },
    Call { call_id: String, name: String, arguments: String },
    Result { call_id: String, output: Content },
    Reasoning { summary: Content, content: Option<Content> },
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Author {
    System,
    Developer,
    User,
    Assistant,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum FunctionTool {
    Function(Function),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected \"none\", \"auto\", \"required\" or an object that names a function")]
enum FunctionChoice {
    Mode(ToolMode),
    Named { name: String },
}

#[derive(Deserialize, ToSchema)]
struct Effort {
    effort: Option<String>,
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

impl InputFields {
    fn into_chat(self) -> Chat {
        let mut messages = Vec::from_iter(self.instructions.map(|text| Message::new("system", text)));
        match self.input {
            Input::Text(text) => messages.push(Message::new("user", text)),
            Input::Items(items) => items.into_iter().for_each(|item| item.append_to(&mut messages)),
        }
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        if let Some(effort) = self.reasoning.and_then(|reasoning| reasoning.effort) {
            set_thinking(&mut variables, effort != "none", Some(effort));
        }
        Chat {
            messages,
            tools: self.tools.into_iter().flatten().map(|FunctionTool::Function(function)| function.into()).collect(),
            tool_choice: match self.tool_choice {
                None => ToolChoice::Auto,
                Some(FunctionChoice::Mode(mode)) => mode.into(),
                Some(FunctionChoice::Named { name }) => ToolChoice::Named(name),
            },
            one_call: self.parallel_tool_calls == Some(false),
            variables,
            ..Chat::default()
        }
    }
}

impl InputItem {
    /// The items of one assistant's turn come to one message.
    fn append_to(self, messages: &mut Vec<Message>) {
        fn turn(messages: &mut Vec<Message>) -> &mut Message {
            let turn = messages.pop_if(|last| last.role == "assistant");
            messages.push_mut(turn.unwrap_or_else(|| Message::new("assistant", "")))
        }
        match self {
            Self::Message { role: Author::Assistant, content } => turn(messages).content += &String::from(content),
            Self::Message { role, content } => {
                messages.push(Message::new(["system", "developer", "user"][role as usize], content));
            }
            Self::Reasoning { summary, content } => turn(messages).reasoning = Some(content.unwrap_or(summary).into()),
            Self::Call { call_id, name, arguments } => {
                turn(messages).tool_calls.push(ToolCall { id: call_id, name, arguments });
            }
            Self::Result { call_id, output } => {
                messages.push(Message { tool_call_id: Some(call_id), ..Message::new("tool", output) });
            }
        }
    }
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
    /// Items of type `reasoning`, `message` and `function_call`.
    output: Vec<Value>,
    usage: Option<ResponseUsage>,
    #[serde(flatten)]
    #[schema(ignore, value_type = Object)]
    settings: &'a JsonObject,
}

#[derive(Serialize, ToSchema)]
struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: CachedTokens,
    output_tokens: usize,
    output_tokens_details: ReasoningTokens,
    total_tokens: usize,
}

#[derive(PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Call { call_id: String, name: String },
}

struct Item {
    id: String,
    kind: Kind,
    /// The item's text, or a call's arguments.
    text: String,
    status: &'static str,
}

impl Item {
    /// The prefix of the names of the events that carry this item's text.
    fn channel(&self) -> &'static str {
        match self.kind {
            Kind::Reasoning => "reasoning_text",
            Kind::Message => "output_text",
            Kind::Call { .. } => "function_call_arguments",
        }
    }

    fn part(&self) -> Option<Value> {
        match self.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            Kind::Message => Some(json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": []})),
            Kind::Call { .. } => None,
        }
    }

    fn to_json(&self) -> Value {
        let Self { id, status, text, .. } = self;
        let content = Vec::from_iter(self.part().filter(|_| !text.is_empty()));
        match &self.kind {
            Kind::Reasoning => {
                json!({"type": "reasoning", "id": id, "status": status, "summary": [], "content": content})
            }
            Kind::Message => {
                json!({"type": "message", "id": id, "status": status, "role": "assistant", "content": content})
            }
            Kind::Call { call_id, name } => json!({
                "type": "function_call", "id": id, "status": status,
                "call_id": call_id, "name": name, "arguments": text,
            }),
        }
    }
}

struct ResponseReply {
    job: Arc<Job>,
    created_at: u64,
    settings: JsonObject,
    items: Vec<Item>,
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
        if fields.previous_response_id.is_some() {
            let problem = "responses are not stored; send the earlier items in `input`";
            return Err(ApiError::invalid("previous_response_id", problem).with_status(StatusCode::NOT_FOUND));
        }
        if fields.truncation == Some(Truncation::Auto) {
            sampling.truncate_prompt_tokens.get_or_insert(Int(-1));
        }
        let chat = body.take::<InputFields>()?.into_chat();
        let format = fields.text.and_then(|text| text.format);
        let answer = body.take::<StructuredFields>()?.answer(context, "text.format", format)?;
        let max_tokens = fields.max_output_tokens.map(|count| ("max_output_tokens", count));
        let job = Job::new(
            context,
            sampling,
            JobSpec { max_tokens, ..JobSpec::for_chat(context, "input", chat, answer, false)? },
        )?;
        let job = Arc::new(job);
        let created_at = unix_time();
        Ok(Self { job, created_at, settings, items: Vec::new(), status: "in_progress", events_sent: 0 })
    }

    fn job(&self) -> &Arc<Job> {
        &self.job
    }

    fn whole(mut self, mut outputs: Vec<Output>, usage: Usage) -> Response {
        self.stream(outputs.remove(0), usage, &mut Events::new());
        Json(self.response(Some(usage))).into_response()
    }

    fn stream(&mut self, output: Output, _: Usage, events: &mut Events) {
        if output.is_first {
            self.send_response("created", None, events);
            self.send_response("in_progress", None, events);
        }
        for delta in output.deltas {
            let (kind, text) = match delta {
                Delta::Reasoning(text) => (Some(Kind::Reasoning), text),
                Delta::Content(text) => (Some(Kind::Message), text),
                Delta::Call(name) => (Some(Kind::Call { call_id: self.job.new_call_id(), name }), String::new()),
                Delta::Arguments(text) => (None, text),
            };
            if let Some(kind) = kind.filter(|kind| self.items.last().is_none_or(|last| last.kind != *kind)) {
                self.finish_item("completed", events);
                self.start_item(kind, events);
            }
            if let Some(item) = self.items.last_mut().filter(|_| !text.is_empty()) {
                item.text += &text;
                let name = format!("{}.delta", item.channel());
                self.send_in_item(&name, json!({"delta": text, "logprobs": []}), events);
            }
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
                input_tokens_details: CachedTokens { cached_tokens: usage.cached },
                output_tokens: usage.completion,
                output_tokens_details: ReasoningTokens { reasoning_tokens: usage.reasoning },
                total_tokens: usage.prompt + usage.completion,
            }),
            settings: &self.settings,
        }
    }

    fn start_item(&mut self, kind: Kind, events: &mut Events) {
        let id = format!("item_{:032x}", fastrand::u128(..));
        let item = self.items.push_mut(Item { id, kind, text: String::new(), status: "in_progress" });
        let json = item.to_json();
        let part = item.part();
        self.send("output_item.added", json!({"output_index": self.items.len() - 1, "item": json}), events);
        if let Some(part) = part {
            self.send_in_item("content_part.added", json!({"part": part}), events);
        }
    }

    fn finish_item(&mut self, status: &'static str, events: &mut Events) {
        let Some(item) = self.items.last_mut() else { return };
        item.status = status;
        let name = format!("{}.done", item.channel());
        let json = item.to_json();
        let part = item.part();
        let text = match &item.kind {
            Kind::Call { name, .. } => json!({"name": name, "arguments": item.text}),
            _ => json!({"text": item.text, "logprobs": []}),
        };
        self.send_in_item(&name, text, events);
        if let Some(part) = part {
            self.send_in_item("content_part.done", json!({"part": part}), events);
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
