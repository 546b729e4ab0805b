//! A conversation as the Responses API spells it.

use std::collections::HashSet;

use octavo_text::{Chat, Message, ToolCall, ToolChoice};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::tools::{Origins, ResponseTool, TOOL_SEARCH, Toolbox, custom_arguments, flat_name, is_hosted};
use crate::error::{ApiError, Result};
use crate::request::{
    Content, Context, JsonObject, ToolMode, allow_tools, check_size, parse, pass_over, refuse, set_thinking, type_of,
};

#[derive(Deserialize, ToSchema)]
pub(crate) struct InputFields {
    input: Input,
    instructions: Option<String>,
    #[schema(value_type = Option<Vec<ResponseTool>>)]
    tools: Option<Vec<Value>>,
    tool_choice: Option<ResponseToolChoice>,
    parallel_tool_calls: Option<bool>,
    reasoning: Option<Effort>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<JsonObject>,
}

/// Each item is read on its own, so that an error can name it.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of items")]
enum Input {
    Text(String),
    #[schema(value_type = Vec<InputItem>)]
    Items(Vec<Value>),
}

/// A message may leave out its `type`.
#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum InputItem {
    Message {
        role: Author,
        content: Content,
    },
    Reasoning {
        summary: Option<Content>,
        content: Option<Content>,
    },
    FunctionCall {
        call_id: String,
        namespace: Option<String>,
        name: String,
        arguments: String,
    },
    CustomToolCall {
        call_id: String,
        namespace: Option<String>,
        name: String,
        input: String,
    },
    ToolSearchCall {
        call_id: Option<String>,
        arguments: Value,
    },
    #[serde(alias = "custom_tool_call_output")]
    FunctionCallOutput {
        call_id: Option<String>,
        output: Content,
    },
    ToolSearchOutput {
        call_id: Option<String>,
        tools: Vec<Value>,
    },
    AdditionalTools {
        tools: Vec<Value>,
    },
    #[serde(other, skip_serializing)]
    Other,
}

/// The type of an item that leaves it out, by the first of these fields that it has.
const IMPLIED_TYPES: [(&str, &str); 5] = [
    ("role", "message"),
    ("arguments", "function_call"),
    ("output", "function_call_output"),
    ("summary", "reasoning"),
    ("id", "item_reference"),
];

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Author {
    System,
    Developer,
    User,
    Assistant,
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected \"none\", \"auto\", \"required\", an object that names a tool, or allowed_tools"
)]
enum ResponseToolChoice {
    Mode(ToolMode),
    Allowed { mode: ToolMode, tools: Vec<ToolName> },
    One(ToolName),
}

#[derive(Deserialize, ToSchema)]
struct ToolName {
    r#type: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
}

impl ToolName {
    fn is_hosted(&self) -> bool {
        self.r#type.as_deref().is_some_and(is_hosted)
    }

    fn flat(self) -> Result<String> {
        match (&self.name, self.r#type.as_deref().unwrap_or("function")) {
            (_, TOOL_SEARCH) => Ok(TOOL_SEARCH.into()),
            (Some(name), "function" | "custom") => Ok(flat_name(self.namespace.as_deref(), name)),
            (None, "function" | "custom") => Err(ApiError::invalid("tool_choice", "needs the tool's `name`")),
            (_, kind) => Err(refuse("tool_choice", "tool type", kind, "choose a `function` or a `custom` tool")),
        }
    }
}

#[derive(Deserialize, ToSchema)]
struct Effort {
    effort: Option<String>,
}

impl InputFields {
    pub(super) fn into_chat(self, context: &Context) -> Result<(Chat, Origins)> {
        let toolbox = Toolbox::new(self.tools.unwrap_or_default())?;
        let mut reader = ItemReader {
            messages: Vec::from_iter(self.instructions.map(|text| Message::new("system", text))),
            known_tools: toolbox.tools.iter().map(|tool| tool.name.clone()).collect(),
            toolbox,
        };
        let listed = reader.toolbox.tools.len();
        match self.input {
            Input::Text(text) => reader.messages.push(Message::new("user", text)),
            Input::Items(items) => {
                items
                    .into_iter()
                    .enumerate()
                    .try_for_each(|(index, item)| reader.read(item, &format!("input[{index}]")))?;
            }
        }
        let ItemReader { messages, toolbox: Toolbox { tools, origins, deferred, .. }, .. } = reader;
        let loaded_bytes = tools[listed..].iter().map(|tool| tool.describe().len()).sum();
        check_size("input", loaded_bytes, "bytes of tools", context.limits().schema_bytes, "--max-schema-bytes")?;

        let mut chat = Chat {
            messages,
            tools,
            deferred_tools: deferred,
            one_call: self.parallel_tool_calls == Some(false),
            variables: self.chat_template_kwargs.unwrap_or_default(),
            ..Chat::default()
        };
        if let Some(effort) = self.reasoning.and_then(|reasoning| reasoning.effort) {
            set_thinking(&mut chat.variables, effort != "none", Some(effort));
        }
        match self.tool_choice {
            None => {}
            Some(ResponseToolChoice::Mode(mode)) => chat.tool_choice = mode.into(),
            Some(ResponseToolChoice::One(tool)) => chat.tool_choice = ToolChoice::Named(tool.flat()?),
            Some(ResponseToolChoice::Allowed { mode, tools }) => {
                let names = tools.into_iter().filter(|tool| !tool.is_hosted()).map(ToolName::flat);
                allow_tools(&mut chat, mode, names.collect::<Result<_>>()?)?;
            }
        }
        Ok((chat, origins))
    }
}

struct ItemReader {
    messages: Vec<Message>,
    toolbox: Toolbox,
    known_tools: HashSet<String>,
}

impl ItemReader {
    fn read(&mut self, mut item: Value, path: &str) -> Result<()> {
        let implied = IMPLIED_TYPES.into_iter().find(|(field, _)| item.get(field).is_some());
        if let (None, Some((_, kind))) = (type_of(&item), implied) {
            item["type"] = kind.into();
        }
        let kind = type_of(&item).unwrap_or_default().to_owned();
        let at = |field| format!("{path}.{field}");
        match parse(path, item)? {
            InputItem::Message { role: Author::Assistant, content } => {
                let (text, reasoning) = content.into_reply(at("content"))?;
                self.turn().content += &text;
                self.reason(reasoning);
            }
            InputItem::Message { role, content } => {
                let role = ["system", "developer", "user"][role as usize];
                self.messages.push(Message::new(role, content.into_text(at("content"))?));
            }
            InputItem::Reasoning { summary, content } => {
                let text = |content: Option<Content>| content.map(|content| content.into_text(path)).transpose();
                self.reason(text(content)?.filter(|text| !text.is_empty()).or(text(summary)?));
            }
            InputItem::FunctionCall { call_id, namespace, name, arguments } => {
                self.call(call_id, flat_name(namespace.as_deref(), &name), arguments);
            }
            InputItem::CustomToolCall { call_id, namespace, name, input } => {
                self.call(call_id, flat_name(namespace.as_deref(), &name), custom_arguments(&input));
            }
            InputItem::ToolSearchCall { call_id, arguments } => {
                self.call(call_id.unwrap_or_default(), TOOL_SEARCH.into(), arguments.to_string());
            }
            InputItem::FunctionCallOutput { call_id, output } => self.result(call_id, output.into_text(at("output"))?),
            InputItem::ToolSearchOutput { call_id, tools } => {
                let text = self.toolbox.load(tools, &at("tools"), &mut self.known_tools)?;
                self.result(call_id, text);
            }
            InputItem::AdditionalTools { tools } => {
                let text = self.toolbox.load(tools, &at("tools"), &mut self.known_tools)?;
                self.messages.push(Message::new("developer", text));
            }
            InputItem::Other if is_hosted(&kind) => pass_over("hosted tool's record", &kind),
            InputItem::Other if kind == "item_reference" => {
                let advice = "nothing is stored, so set `store: false`, which makes a client send each item whole";
                return Err(refuse(path, "item type", &kind, advice));
            }
            InputItem::Other => {
                return Err(refuse(path, "item type", &kind, "send messages, reasoning, and tools' calls and outputs"));
            }
        }
        Ok(())
    }

    /// The items of one assistant's turn come to one message.
    fn turn(&mut self) -> &mut Message {
        let turn = self.messages.pop_if(|last| last.role == "assistant");
        self.messages.push_mut(turn.unwrap_or_else(|| Message::new("assistant", "")))
    }

    fn reason(&mut self, text: Option<String>) {
        if let Some(text) = text {
            *self.turn().reasoning.get_or_insert_default() += &text;
        }
    }

    fn call(&mut self, id: String, name: String, arguments: String) {
        self.turn().tool_calls.push(ToolCall { id, name, arguments });
    }

    fn result(&mut self, id: Option<String>, text: String) {
        self.messages.push(Message { tool_call_id: Some(id.unwrap_or_default()), ..Message::new("tool", text) });
    }
}
