//! A conversation as the Messages API spells it.

use std::collections::HashMap;

use octavo_text::{Chat, Ending, Message, Tool, ToolCall, ToolChoice};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::error::{ApiError, Result};
use crate::request::{Content, Int, JsonObject, Part, parse, pass_over, refuse, refuse_content, set_thinking, type_of};

/// How the types of the tools that Anthropic's own servers run begin.
const SERVER_TOOLS: [&str; 5] = ["web_search_", "web_fetch_", "code_execution_", TOOL_SEARCH, "advisor_"];
const TOOL_SEARCH: &str = "tool_search_tool_";

#[derive(Deserialize, ToSchema)]
pub(crate) struct DialogueFields {
    /// A last message from the assistant is continued.
    messages: Vec<Turn>,
    system: Option<Content>,
    tools: Option<Vec<ToolDefinition>>,
    tool_choice: Option<ToolUse>,
    thinking: Option<ThinkingSwitch>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<JsonObject>,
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

/// Each block is read on its own, so that an error can name it.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of blocks")]
enum Blocks {
    Text(String),
    #[schema(value_type = Vec<PastBlock>)]
    List(Vec<Value>),
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(no_recursion)]
enum PastBlock {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
    },
    RedactedThinking {},
    ToolUse {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<Blocks>,
        is_error: Option<bool>,
    },
    ToolReference {
        tool_name: String,
    },
    /// Of plain text, or of text blocks.
    Document {
        source: Value,
        title: Option<String>,
        context: Option<String>,
        citations: Option<Value>,
    },
    SearchResult {
        source: String,
        title: String,
        content: Blocks,
    },
    #[serde(other, skip_serializing)]
    Other,
}

#[derive(Deserialize, ToSchema)]
struct ToolDefinition {
    /// `custom` unless given. A server tool is left out.
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    #[schema(value_type = Option<Object>)]
    input_schema: Option<JsonObject>,
    strict: Option<bool>,
    /// The model learns of the tool where a `tool_reference` names it.
    defer_loading: Option<bool>,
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
    /// The reasoning is closed after so many tokens.
    budget_tokens: Option<Int>,
}

impl DialogueFields {
    pub(super) fn reasoning_budget(&self) -> Result<Option<Int>> {
        let budget = self.thinking.as_ref().and_then(|thinking| thinking.budget_tokens);
        budget.map(|budget| budget.within("thinking.budget_tokens", -1..=i64::MAX).map(Int)).transpose()
    }

    pub(super) fn into_chat(self) -> Result<Chat> {
        let mut chat = Chat { variables: self.chat_template_kwargs.unwrap_or_default(), ..Chat::default() };
        add_tools(self.tools.unwrap_or_default(), &mut chat)?;
        if let Some(mut system) = self.system {
            // Claude Code opens with a line that changes on every request, which would defeat the prefix cache.
            if let Content::Parts(parts) = &mut system {
                parts.retain(
                    |part| !matches!(part, Part::Text { text } if text.starts_with("x-anthropic-billing-header")),
                );
            }
            let text = system.into_text("system")?;
            chat.messages.extend((!text.is_empty()).then(|| Message::new("system", text)));
        }
        let deferred = chat.tools.iter().filter(|tool| chat.deferred_tools.contains(&tool.name));
        let mut reader = TurnReader { undescribed: deferred.map(|tool| (&*tool.name, tool)).collect() };
        for (index, turn) in self.messages.into_iter().enumerate() {
            reader.append(turn, &format!("messages[{index}].content"), &mut chat.messages)?;
        }
        if chat.messages.last().is_some_and(|last| last.role == "assistant" && last.tool_calls.is_empty()) {
            chat.ending = Ending::Continue;
        }

        let (tool_choice, one_call) = match self.tool_choice {
            None => (ToolChoice::Auto, None),
            Some(ToolUse::None {}) => (ToolChoice::None, None),
            Some(ToolUse::Auto { disable_parallel_tool_use }) => (ToolChoice::Auto, disable_parallel_tool_use),
            Some(ToolUse::Any { disable_parallel_tool_use }) => (ToolChoice::Required, disable_parallel_tool_use),
            Some(ToolUse::Tool { name }) => (ToolChoice::Named(name), None),
        };
        if let Some(thinking) = self.thinking {
            set_thinking(&mut chat.variables, thinking.r#type != "disabled", None);
        }
        Ok(Chat { tool_choice, one_call: one_call == Some(true), ..chat })
    }
}

fn add_tools(definitions: Vec<ToolDefinition>, chat: &mut Chat) -> Result<()> {
    // Without the server's search, the model could never find a deferred tool.
    let lists_all =
        definitions.iter().any(|tool| tool.r#type.as_ref().is_some_and(|kind| kind.starts_with(TOOL_SEARCH)));
    for (index, definition) in definitions.into_iter().enumerate() {
        let ToolDefinition { r#type, name, description, input_schema, strict, defer_loading } = definition;
        let missing = |field| ApiError::invalid(format!("tools[{index}].{field}"), "is required");
        match r#type.filter(|kind| kind != "custom" && input_schema.is_none()) {
            Some(kind) if SERVER_TOOLS.iter().any(|start| kind.starts_with(start)) => pass_over("hosted tool", &kind),
            Some(kind) => {
                let advice = "only Anthropic's models know it, so describe it with an `input_schema`";
                return Err(refuse(format!("tools[{index}].type"), "tool type", &kind, advice));
            }
            None => {
                let name = name.ok_or_else(|| missing("name"))?;
                let parameters = Some(input_schema.ok_or_else(|| missing("input_schema"))?);
                chat.deferred_tools.extend((defer_loading == Some(true) && !lists_all).then(|| name.clone()));
                chat.tools.push(Tool {
                    name,
                    description,
                    parameters,
                    strict: strict == Some(true),
                    ..Tool::default()
                });
            }
        }
    }
    Ok(())
}

struct TurnReader<'a> {
    /// The deferred tools that no reference has named yet.
    undescribed: HashMap<&'a str, &'a Tool>,
}

impl TurnReader<'_> {
    /// Each tool result becomes a message of its own, before the turn's text.
    fn append(&mut self, turn: Turn, path: &str, messages: &mut Vec<Message>) -> Result<()> {
        let mut message = Message::new(["system", "user", "assistant"][turn.role as usize], "");
        let mut texts = Vec::new();
        let earlier = messages.len();
        for (path, block) in turn.content.read(path)? {
            match block {
                PastBlock::Thinking { thinking } => *message.reasoning.get_or_insert_default() += &thinking,
                PastBlock::RedactedThinking {} => {}
                PastBlock::ToolUse { id, name, input } => {
                    message.tool_calls.push(ToolCall { id, name, arguments: input.to_string() });
                }
                PastBlock::ToolResult { tool_use_id, content, is_error } => {
                    let text = content.map(|content| self.texts(content, &format!("{path}.content"))).transpose()?;
                    // No template has a word for a failed call.
                    let label = if is_error == Some(true) { "Error: " } else { "" };
                    let result = Message::new("tool", label.to_owned() + &text.unwrap_or_default());
                    messages.push(Message { tool_call_id: Some(tool_use_id), ..result });
                }
                block => texts.push(self.text(block, &path)?),
            }
        }
        if messages.len() == earlier || !texts.is_empty() || !message.tool_calls.is_empty() {
            messages.push(Message { content: texts.join("\n"), ..message });
        }
        Ok(())
    }

    fn texts(&mut self, blocks: Blocks, path: &str) -> Result<String> {
        let texts = blocks.read(path)?.into_iter().map(|(path, block)| self.text(block, &path));
        Ok(texts.collect::<Result<Vec<_>>>()?.join("\n"))
    }

    fn text(&mut self, block: PastBlock, path: &str) -> Result<String> {
        match block {
            PastBlock::Text { text } => Ok(text),
            PastBlock::ToolReference { tool_name } => {
                let definition = self.undescribed.remove(&*tool_name).map(Tool::describe).unwrap_or_default();
                Ok(format!("The tool {tool_name} is available.\n{definition}"))
            }
            PastBlock::Document { mut source, title, context, citations } => {
                if citations.is_some_and(|citations| citations["enabled"] == true) {
                    pass_over("hint", "citations");
                }
                let path = format!("{path}.source");
                let field = match type_of(&source) {
                    Some("text") => "data",
                    Some("content") => "content",
                    kind => {
                        let advice = "send the document's text, in a source of type `text`";
                        return Err(refuse(path, "document source", kind.unwrap_or_default(), advice));
                    }
                };
                let path = format!("{path}.{field}");
                let text = self.texts(parse(&path, source[field].take())?, &path)?;
                Ok(title.into_iter().chain(context).chain([text]).collect::<Vec<_>>().join("\n"))
            }
            PastBlock::SearchResult { source, title, content } => {
                Ok([title, source, self.texts(content, &format!("{path}.content"))?].join("\n"))
            }
            _ => Err(ApiError::invalid(path, "must be a text, document, search_result or tool_reference block")),
        }
    }
}

impl Blocks {
    /// Each block with its path, less the traces of server tools.
    fn read(self, path: &str) -> Result<Vec<(String, PastBlock)>> {
        let values = match self {
            Self::Text(text) => return Ok(vec![(path.into(), PastBlock::Text { text })]),
            Self::List(values) => values,
        };
        let mut blocks = Vec::new();
        for (index, mut value) in values.into_iter().enumerate() {
            let path = format!("{path}[{index}]");
            if let Some(fields) = value.as_object_mut().filter(|fields| fields.contains_key("text")) {
                fields.entry("type").or_insert("text".into());
            }
            let kind = type_of(&value).unwrap_or_default().to_owned();
            match parse(&path, value)? {
                PastBlock::Other if kind == "server_tool_use" || kind.ends_with("_tool_result") => {
                    pass_over("hosted tool's record", &kind);
                }
                PastBlock::Other => return Err(refuse_content(path, &kind)),
                block => blocks.push((path, block)),
            }
        }
        Ok(blocks)
    }
}
