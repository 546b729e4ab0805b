//! A conversation as OpenAI's chat API spells it, and the way from any conversation to its tokens.

use std::collections::HashSet;

use octavo_protocol::TokenId;
use octavo_text::{Chat, Ending, Message, ReplyLayout, Tool, ToolCall, ToolChoice};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{Body, Content, Context, JsonObject, check_size};
use crate::error::{ApiError, Result};

#[derive(Deserialize, ToSchema)]
pub(crate) struct ConversationFields {
    messages: Vec<ChatMessage>,
    tools: Option<Vec<ChatTool>>,
    tool_choice: Option<ChatToolChoice>,
    /// True unless given.
    parallel_tool_calls: Option<bool>,
    /// True unless the last message is continued.
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    /// Variables for the chat template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<JsonObject>,
    documents: Option<Vec<Value>>,
    /// Reaches the template. `none` turns thinking off where the template can, and anything else turns it on.
    reasoning_effort: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct ChatMessage {
    role: String,
    content: Option<Content>,
    name: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    tool_call_id: Option<String>,
}

/// `ipython` is Llama's word for `tool`. Most templates drop a message with any other role, and say nothing.
const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];

#[derive(Deserialize, ToSchema)]
struct PastCall {
    id: Option<String>,
    function: PastFunction,
}

#[derive(Deserialize, ToSchema)]
struct PastFunction {
    name: String,
    /// JSON text, or the object itself.
    arguments: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct ChatTool {
    function: Function,
}

#[derive(Deserialize, ToSchema)]
struct Function {
    name: String,
    description: Option<String>,
    #[schema(value_type = Option<Object>)]
    parameters: Option<JsonObject>,
    /// Hold the arguments to `parameters` even when the call is not forced.
    strict: Option<bool>,
}

impl From<Function> for Tool {
    fn from(Function { name, description, parameters, strict }: Function) -> Self {
        Self { name, description, parameters, strict: strict == Some(true), ..Self::default() }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected \"none\", \"auto\", \"required\", an object that names a function, or allowed_tools"
)]
enum ChatToolChoice {
    Mode(ToolMode),
    Named { function: Function },
    Allowed { allowed_tools: AllowedTools },
}

#[derive(Deserialize, ToSchema)]
struct AllowedTools {
    mode: ToolMode,
    tools: Vec<ChatTool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ToolMode {
    None,
    Auto,
    Required,
}

impl From<ToolMode> for ToolChoice {
    fn from(mode: ToolMode) -> Self {
        match mode {
            ToolMode::None => Self::None,
            ToolMode::Auto => Self::Auto,
            ToolMode::Required => Self::Required,
        }
    }
}

impl ConversationFields {
    pub(crate) fn into_chat(self) -> Result<Chat> {
        let ending = match (self.continue_final_message == Some(true), self.add_generation_prompt) {
            (true, Some(true)) => {
                return Err(ApiError::invalid("continue_final_message", "cannot be set with add_generation_prompt"));
            }
            (true, _) => Ending::Continue,
            (false, Some(false)) => Ending::Closed,
            (false, _) => Ending::NewTurn,
        };
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        variables.extend(self.documents.map(|documents| ("documents".into(), documents.into())));
        if let Some(effort) = self.reasoning_effort {
            set_thinking(&mut variables, effort != "none", Some(effort));
        }
        let mut chat = Chat {
            messages: self.messages.into_iter().enumerate().map(ChatMessage::into_message).collect::<Result<_>>()?,
            tools: self.tools.into_iter().flatten().map(|tool| tool.function.into()).collect(),
            one_call: self.parallel_tool_calls == Some(false),
            variables,
            ending,
            ..Chat::default()
        };
        match self.tool_choice {
            None => {}
            Some(ChatToolChoice::Mode(mode)) => chat.tool_choice = mode.into(),
            Some(ChatToolChoice::Named { function }) => chat.tool_choice = ToolChoice::Named(function.name),
            Some(ChatToolChoice::Allowed { allowed_tools: AllowedTools { mode, tools } }) => {
                allow_tools(&mut chat, mode, tools.into_iter().map(|tool| tool.function.name).collect())?;
            }
        }
        Ok(chat)
    }
}

impl ChatMessage {
    fn into_message((index, message): (usize, Self)) -> Result<Message> {
        if !ROLES.contains(&&*message.role) {
            return Err(ApiError::invalid(format!("messages[{index}].role"), format!("must be one of {ROLES:?}")));
        }
        let call = |PastCall { id, function }| ToolCall {
            id: id.unwrap_or_default(),
            name: function.name,
            arguments: match function.arguments {
                Some(Value::String(text)) => text,
                other => other.map(|arguments| arguments.to_string()).unwrap_or_default(),
            },
        };
        let field = format!("messages[{index}].content");
        let (content, thinking) = match message.content {
            Some(content) if message.role == "assistant" => content.into_reply(field)?,
            Some(content) => (content.into_text(field)?, None),
            None => (String::new(), None),
        };
        Ok(Message {
            role: message.role,
            content,
            name: message.name,
            reasoning: message.reasoning.or(message.reasoning_content).or(thinking),
            tool_calls: message.tool_calls.into_iter().flatten().map(call).collect(),
            tool_call_id: message.tool_call_id,
        })
    }
}

/// Lets the reply call only some tools. The prompt still lists all, and so stays cached.
pub(crate) fn allow_tools(chat: &mut Chat, mode: ToolMode, names: HashSet<String>) -> Result<()> {
    chat.tool_choice = match mode {
        ToolMode::Required if names.is_empty() => {
            return Err(ApiError::invalid(
                "tool_choice",
                "requires a call, but allows no tool that the model can call",
            ));
        }
        _ if names.is_empty() => ToolChoice::None,
        mode => mode.into(),
    };
    chat.allowed_tools = Some(names);
    Ok(())
}

/// DeepSeek's templates read `thinking`, and Qwen's `enable_thinking`. A variable that is set already stays.
pub(crate) fn set_thinking(variables: &mut JsonObject, think: bool, effort: Option<String>) {
    variables.entry("thinking").or_insert(think.into());
    variables.entry("enable_thinking").or_insert(think.into());
    variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
}

impl Context {
    /// Templates print these fields with indentation, which can multiply their size. Call before taking them.
    pub(crate) fn check_tool_sizes(&self, body: &Body) -> Result<()> {
        ["tools", "chat_template_kwargs"].into_iter().try_for_each(|field| {
            let bytes = body.json_of(field).map_or(0, str::len);
            check_size(field, bytes, "bytes", self.limits().schema_bytes, "--max-schema-bytes")
        })
    }

    /// `field` is what the route calls its conversation.
    pub(crate) fn encode_chat(
        &self,
        field: &str,
        chat: &mut Chat,
        add_special_tokens: bool,
    ) -> Result<(Vec<TokenId>, ReplyLayout)> {
        if chat.messages.is_empty() {
            return Err(ApiError::invalid(field, "needs at least one message"));
        }
        check_size(field, chat.messages.len(), "messages", self.limits().messages, "--max-messages")?;
        for (name, value) in &self.served.settings.template_variables {
            chat.variables.entry(name).or_insert_with(|| value.clone());
        }
        let prompt = self.served.text.prompt(chat).map_err(|error| ApiError::from_chat(error, field))?;
        Ok((self.encode(field, &prompt.text, add_special_tokens)?, prompt.layout))
    }
}
