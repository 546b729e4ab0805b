//! Anthropic's `/v1/messages`.

mod input;

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use octavo_text::Delta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::choice::{End, Output};
use crate::error::{ApiError, Result};
use crate::job::{Job, JobSpec};
use crate::kv_transfer::KvTransferParams;
use crate::reply::{Events, ReplyWriter, Usage, respond};
use crate::request::{Body, Call, Context, Int, OutputFormat, SamplingFields, Strings, StructuredFields, pass_over};
pub(super) use input::DialogueFields;

pub(crate) async fn create(call: Call) -> Result<Response> {
    respond::<MessageReply>(call).await
}

pub(crate) async fn count_tokens(call: Call) -> Result<Json<TokenCount>> {
    call.prepare(|context, body| {
        context.check_tool_sizes(body)?;
        let mut chat = body.take::<DialogueFields>()?.into_chat()?;
        Ok(Json(TokenCount { input_tokens: context.encode_chat("messages", &mut chat, false)?.0.len() }))
    })
    .await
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
    /// Reaches a template that reads `reasoning_effort`, and is otherwise passed over.
    effort: Option<String>,
    format: Option<OutputFormat>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    kv_transfer_params: Option<&'a KvTransferParams>,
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

pub(super) struct MessageReply {
    job: Arc<Job>,
    /// The index and kind of the block that a stream is in.
    open: Option<(usize, Kind)>,
    has_calls: bool,
    end: Option<End>,
}

impl ReplyWriter for MessageReply {
    fn prepare(context: &Context, body: &mut Body) -> Result<Self> {
        context.check_tool_sizes(body)?;
        let dialogue: DialogueFields = body.take()?;
        let budget = dialogue.reasoning_budget()?;
        let mut chat = dialogue.into_chat()?;
        let fields: MessageFields = body.take()?;
        let mut sampling: SamplingFields = body.take()?;
        sampling.stop = fields.stop_sequences.map(Strings::Many).or(sampling.stop);
        sampling.thinking_token_budget = budget.or(sampling.thinking_token_budget);
        match fields.output_config.as_ref().and_then(|config| config.effort.as_deref()) {
            Some(effort) if context.served.text.reads_effort() => {
                chat.variables.insert("reasoning_effort".into(), effort.into());
            }
            Some(_) => pass_over("hint", "output_config.effort"),
            None => {}
        }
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
        AnthropicMessage {
            id,
            r#type: "message",
            role: "assistant",
            model,
            content,
            stop_reason,
            stop_sequence,
            usage,
            kv_transfer_params: self.job.kv_transfer_params.get(),
        }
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
