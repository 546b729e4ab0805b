//! One item of a response's output.

use serde_json::{Value, json};

use super::tools::{Origin, ToolKind, custom_input};

#[derive(PartialEq)]
pub(super) enum Kind {
    Reasoning,
    Message,
    Call { call_id: String, tool: Origin },
}

pub(super) struct Item {
    pub id: String,
    pub kind: Kind,
    /// The item's text, or a call's arguments.
    pub text: String,
    pub logprobs: Vec<Value>,
    pub status: &'static str,
}

impl Item {
    pub(super) fn new(kind: Kind) -> Self {
        let prefix = match &kind {
            Kind::Reasoning => "rs",
            Kind::Message => "msg",
            Kind::Call { tool, .. } => ["fc", "ctc", "tsc"][tool.kind as usize],
        };
        let id = format!("{prefix}_{:032x}", fastrand::u128(..));
        Self { id, kind, text: String::new(), logprobs: Vec::new(), status: "in_progress" }
    }

    /// The prefix of the names of the events that carry this item's text as it comes, if any do.
    pub(super) fn channel(&self) -> Option<&'static str> {
        match &self.kind {
            Kind::Reasoning => Some("reasoning_text"),
            Kind::Message => Some("output_text"),
            Kind::Call { tool, .. } => (tool.kind == ToolKind::Function).then_some("function_call_arguments"),
        }
    }

    pub(super) fn part(&self) -> Option<Value> {
        let Self { text, logprobs, .. } = self;
        match self.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Kind::Message => {
                Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}))
            }
            Kind::Call { .. } => None,
        }
    }

    /// The events that end this item, but for the last. A custom tool's input is known only once its JSON is whole.
    pub(super) fn closing_events(&self) -> Vec<(&'static str, Value)> {
        let Self { text, logprobs, .. } = self;
        let mut events = match &self.kind {
            Kind::Reasoning => vec![("reasoning_text.done", json!({"text": text, "logprobs": []}))],
            Kind::Message => vec![("output_text.done", json!({"text": text, "logprobs": logprobs}))],
            Kind::Call { tool, .. } => match tool.kind {
                ToolKind::Function => {
                    vec![("function_call_arguments.done", json!({"name": tool.name, "arguments": text}))]
                }
                ToolKind::Custom => {
                    let input = custom_input(text);
                    let delta = ("custom_tool_call_input.delta", json!({"delta": input}));
                    vec![delta, ("custom_tool_call_input.done", json!({"input": input}))]
                }
                ToolKind::Search => Vec::new(),
            },
        };
        events.extend(self.part().map(|part| ("content_part.done", json!({"part": part}))));
        events
    }

    pub(super) fn to_json(&self) -> Value {
        let Self { id, status, text, .. } = self;
        let content = Vec::from_iter(self.part().filter(|_| !text.is_empty()));
        let mut json = match &self.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Message => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { call_id, tool: Origin { kind, namespace, name } } => {
                let mut call = match kind {
                    ToolKind::Function => json!({"type": "function_call", "name": name, "arguments": text}),
                    ToolKind::Custom => json!({"type": "custom_tool_call", "name": name, "input": custom_input(text)}),
                    ToolKind::Search => {
                        let arguments = serde_json::from_str(text).unwrap_or_else(|_| json!(text));
                        json!({"type": "tool_search_call", "execution": "client", "arguments": arguments})
                    }
                };
                call["call_id"] = json!(call_id);
                if let Some(namespace) = namespace {
                    call["namespace"] = json!(namespace);
                }
                call
            }
        };
        json["id"] = json!(id);
        json["status"] = json!(status);
        json
    }
}
