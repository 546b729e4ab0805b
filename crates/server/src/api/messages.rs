//! Anthropic's `/v1/messages`.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use octavo_text::{Chat, Delta, Ending, Message, Tool, ToolCall, ToolChoice};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::choice::{End, Output};
use crate::error::{ApiError, Result};
use crate::job::{Job, JobSpec};
use crate::reply::{Events, ReplyWriter, Usage, respond};
use crate::request::{
    Body, Call, Content, Context, Int, JsonObject, OutputFormat, SamplingFields, Strings, StructuredFields,
    set_thinking,
};

pub(crate) async fn create(call: Call) -> Result<Response> {
    respond::<MessageReply>(call).await
}

pub(crate) async fn count_tokens(call: Call) -> Result<Json<TokenCount>> {
    call.prepare(|context, body| {
        context.check_tool_sizes(body)?;
        let mut chat = body.take::<DialogueFields>()?.into_chat();
        Ok(Json(TokenCount { input_tokens: context.encode_chat("messages", &mut chat, false)?.0.len() }))
    })
    .await
}

#[derive(Deserialize, ToSchema)]
pub(super) struct DialogueFields {
    /// A last message from the assistant is continued.
    messages: Vec<Turn>,
    system: Option<Content>,
    tools: Option<Vec<CustomTool>>,
    tool_choice: Option<ToolUse>,
    thinking: Option<ThinkingSwitch>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<JsonObject>,
}

#[derive(Deserialize, ToSchema)]
pub(super) struct MessageFields {
    max_tokens: Int,
    stop_sequences: Option<Vec<String>>,
    output_config: Option<OutputConfig>,
    /// The older name of `output_config.format`.
    output_format: Option<OutputFormat>,
}

#[derive(Deserialize, ToSchema)]
struct OutputConfig {
    format: Option<OutputFormat>,
}

#[derive(Deserialize, ToSchema)]
struct Turn {
    role: Speaker,
    content: Blocks,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Speaker {
    System,
    User,
    Assistant,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of text, thinking, tool_use and tool_result blocks")]
enum Blocks {
    Text(String),
    List(Vec<PastBlock>),
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum PastBlock {
    Text { text: String },
    Thinking { thinking: String },
    RedactedThinking {},
    ToolUse { id: String, name: String, input: Value },
    ToolResult { tool_use_id: String, content: Option<Content> },
}

#[derive(Deserialize, ToSchema)]
struct CustomTool {
    name: String,
    description: Option<String>,
    #[schema(value_type = Object)]
    input_schema: JsonObject,
    strict: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum ToolUse {
    None {},
    Auto { disable_parallel_tool_use: Option<bool> },
    Any { disable_parallel_tool_use: Option<bool> },
    Tool { name: String },
}

#[derive(Deserialize, ToSchema)]
struct ThinkingSwitch {
    /// `disabled` turns thinking off where the template can, and anything else turns it on.
    r#type: String,
}

impl DialogueFields {
    fn into_chat(self) -> Chat {
        let system = self.system.map(|mut system| {
            // One client opens with a line that changes on every request, which would defeat the prefix cache.
            if let Content::Parts(parts) = &mut system {
                parts.retain(|part| !part.text.starts_with("x-anthropic-billing-header"));
            }
            Message::new("system", system)
        });
        let mut messages = Vec::from_iter(system.filter(|system| !system.content.is_empty()));
        self.messages.into_iter().for_each(|turn| turn.append_to(&mut messages));
        let continues = messages.last().is_some_and(|last| last.role == "assistant" && last.tool_calls.is_empty());

        let (tool_choice, one_call) = match self.tool_choice {
            None => (ToolChoice::Auto, None),
            Some(ToolUse::None {}) => (ToolChoice::None, None),
            Some(ToolUse::Auto { disable_parallel_tool_use }) => (ToolChoice::Auto, disable_parallel_tool_use),
            Some(ToolUse::Any { disable_parallel_tool_use }) => (ToolChoice::Required, disable_parallel_tool_use),
            Some(ToolUse::Tool { name }) => (ToolChoice::Named(name), None),
        };
        let tool = |CustomTool { name, description, input_schema, strict }| Tool {
            name,
            description,
            parameters: Some(input_schema),
            strict: strict == Some(true),
        };
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        if let Some(thinking) = self.thinking {
            set_thinking(&mut variables, thinking.r#type != "disabled", None);
        }
        Chat {
            messages,
            tools: self.tools.into_iter().flatten().map(tool).collect(),
            tool_choice,
            one_call: one_call == Some(true),
            variables,
            ending: if continues { Ending::Continue } else { Ending::NewTurn },
        }
    }
}

impl Turn {
    /// Each tool result becomes a message of its own, before the turn's text.
    fn append_to(self, messages: &mut Vec<Message>) {
        let blocks = match self.content {
            Blocks::Text(text) => vec![PastBlock::Text { text }],
            Blocks::List(blocks) => blocks,
        };
        let mut message = Message::new(["system", "user", "assistant"][self.role as usize], "");
        let mut texts = Vec::new();
        let earlier = messages.len();
        for block in blocks {
            match block {
                PastBlock::Text { text } => texts.push(text),
                PastBlock::Thinking { thinking } => *message.reasoning.get_or_insert_default() += &thinking,
                PastBlock::RedactedThinking {} => {}
                PastBlock::ToolUse { id, name, input } => {
                    message.tool_calls.push(ToolCall { id, name, arguments: input.to_string() });
                }
                PastBlock::ToolResult { tool_use_id, content } => {
                    let result = Message::new("tool", content.map(String::from).unwrap_or_default());
                    messages.push(Message { tool_call_id: Some(tool_use_id), ..result });
                }
            }
        }
        if messages.len() == earlier || !texts.is_empty() || !message.tool_calls.is_empty() {
            messages.push(Message { content: texts.join("\n"), ..message });
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct TokenCount {
    input_tokens: usize,
}

#[derive(Serialize, ToSchema)]
pub(super) struct AnthropicMessage<'a> {
    id: String,
    r#type: &'a str,
    role: &'a str,
    model: &'a str,
    content: Vec<Block>,
    /// `end_turn`, `max_tokens`, `stop_sequence` or `tool_use`.
    stop_reason: Option<&'a str>,
    stop_sequence: Option<&'a str>,
    usage: MessageUsage,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text { text: String },
    Thinking { thinking: String, signature: String },
    ToolUse { id: String, name: String, input: Value },
}

#[derive(Serialize, ToSchema)]
struct MessageUsage {
    /// Prompt tokens, less those read from the prefix cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    output_tokens: usize,
}

impl From<Usage> for MessageUsage {
    fn from(Usage { prompt, cached, completion, .. }: Usage) -> Self {
        Self { input_tokens: prompt - cached, cache_read_input_tokens: cached, output_tokens: completion }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Thinking,
    ToolUse,
}

struct MessageReply {
    job: Arc<Job>,
    /// The index and kind of the block that a stream is in.
    open: Option<(usize, Kind)>,
    has_calls: bool,
    end: Option<End>,
}

impl ReplyWriter for MessageReply {
    fn prepare(context: &Context, body: &mut Body) -> Result<Self> {
        context.check_tool_sizes(body)?;
        let chat = body.take::<DialogueFields>()?.into_chat();
        let fields: MessageFields = body.take()?;
        let mut sampling: SamplingFields = body.take()?;
        sampling.stop = fields.stop_sequences.map(Strings::Many).or(sampling.stop);
        let format = fields.output_config.and_then(|config| config.format).or(fields.output_format);
        let answer = body.take::<StructuredFields>()?.answer(context, "output_config.format", format)?;
        let spec = JobSpec::for_chat(context, "messages", chat, answer, false)?;
        let job = Job::new(context, sampling, JobSpec { max_tokens: Some(("max_tokens", fields.max_tokens)), ..spec })?;
        Ok(Self { job: Arc::new(job), open: None, has_calls: false, end: None })
    }

    fn job(&self) -> &Arc<Job> {
        &self.job
    }

    fn whole(mut self, mut outputs: Vec<Output>, usage: Usage) -> Response {
        let Output { deltas, end, .. } = outputs.remove(0);
        self.end = end;
        let mut blocks = Vec::new();
        for delta in deltas {
            match (delta, blocks.last_mut()) {
                (Delta::Content(text), _) => blocks.push(Block::Text { text }),
                (Delta::Reasoning(thinking), _) => {
                    blocks.push(Block::Thinking { thinking, signature: self.signature() })
                }
                (Delta::Call(name), _) => blocks.push(self.begin_call(name)),
                (Delta::Arguments(text), Some(Block::ToolUse { input, .. })) => {
                    *input = serde_json::from_str(&text).unwrap_or_else(|_| json!({"INVALID_JSON": text}));
                }
                (Delta::Arguments(_), _) => {}
            }
        }
        Json(self.message(blocks, usage)).into_response()
    }

    fn stream(&mut self, output: Output, usage: Usage, events: &mut Events) {
        if output.is_first {
            events.named("message_start", json!({"message": self.message(Vec::new(), usage)}));
        }
        for delta in output.deltas {
            let kind = self.open.map(|(_, kind)| kind);
            match delta {
                Delta::Content(text) => {
                    if kind != Some(Kind::Text) {
                        self.start_block(Kind::Text, Block::Text { text: String::new() }, events);
                    }
                    self.extend_block(json!({"type": "text_delta", "text": text}), events);
                }
                Delta::Reasoning(thinking) => {
                    if kind != Some(Kind::Thinking) {
                        let block = Block::Thinking { thinking: String::new(), signature: String::new() };
                        self.start_block(Kind::Thinking, block, events);
                    }
                    self.extend_block(json!({"type": "thinking_delta", "thinking": thinking}), events);
                }
                Delta::Call(name) => {
                    let block = self.begin_call(name);
                    self.start_block(Kind::ToolUse, block, events);
                }
                Delta::Arguments(text) => {
                    self.extend_block(json!({"type": "input_json_delta", "partial_json": text}), events);
                }
            }
        }
        self.end = output.end;
    }

    fn close(&mut self, usage: Usage, events: &mut Events) {
        self.stop_block(events);
        let AnthropicMessage { stop_reason, stop_sequence, usage, .. } = self.message(Vec::new(), usage);
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        events.named("message_delta", json!({"delta": delta, "usage": usage}));
        events.named("message_stop", json!({}));
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.named("error", json!({"error": error.for_anthropic().error}));
    }
}

impl MessageReply {
    fn message(&self, content: Vec<Block>, usage: Usage) -> AnthropicMessage<'_> {
        let (stop_reason, stop_sequence) = match &self.end {
            None => (None, None),
            Some(End::Length) => (Some("max_tokens"), None),
            Some(End::StopString(stop)) => (Some("stop_sequence"), Some(stop.as_str())),
            Some(_) => (Some(if self.has_calls { "tool_use" } else { "end_turn" }), None),
        };
        let id = format!("msg_{}", self.job.id);
        let model = self.job.served.name();
        let usage = usage.into();
        AnthropicMessage { id, r#type: "message", role: "assistant", model, content, stop_reason, stop_sequence, usage }
    }

    fn begin_call(&mut self, name: String) -> Block {
        self.has_calls = true;
        Block::ToolUse { id: self.job.new_call_id(), name, input: json!({}) }
    }

    /// Clients expect a signature on a thinking block, though nothing checks it.
    fn signature(&self) -> String {
        self.job.id.clone()
    }

    fn start_block(&mut self, kind: Kind, block: Block, events: &mut Events) {
        self.stop_block(events);
        let index = self.open.map_or(0, |(index, _)| index + 1);
        events.named("content_block_start", json!({"index": index, "content_block": block}));
        self.open = Some((index, kind));
    }

    fn extend_block(&self, delta: Value, events: &mut Events) {
        events.named("content_block_delta", json!({"index": self.open.map(|(index, _)| index), "delta": delta}));
    }

    fn stop_block(&self, events: &mut Events) {
        let Some((index, kind)) = self.open else { return };
        if kind == Kind::Thinking {
            self.extend_block(json!({"type": "signature_delta", "signature": self.signature()}), events);
        }
        events.named("content_block_stop", json!({"index": index}));
    }
}
