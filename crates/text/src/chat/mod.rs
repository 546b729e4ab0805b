//! A conversation, and how it becomes a prompt.

pub(crate) mod built_in;
mod harmony;
mod history;
mod order;
mod render;

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::dialect::{Dialect, END_THINK, ReasoningFormat, ReplyLayout, THINK, Thinking, is_name};
use crate::template::dumps;
use crate::{LoadError, TextOptions};
use render::ProbedTemplate;

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// Tools that the head of the prompt leaves out, since a message describes each when it is needed.
    pub deferred_tools: HashSet<String>,
    pub tool_choice: ToolChoice,
    /// The only tools that the reply may call. The model still sees the others.
    pub allowed_tools: Option<HashSet<String>>,
    /// The reply holds at most one call.
    pub one_call: bool,
    /// More variables for the template, such as `thinking` or `documents`.
    pub variables: Map<String, Value>,
    pub ending: Ending,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: String,
    pub content: String,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    pub tool_call_id: Option<String>,
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text.
    pub arguments: String,
}

#[derive(Clone, Debug, Default)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema.
    pub parameters: Option<Map<String, Value>>,
    /// Arguments must fit the schema even when the call was not forced.
    pub strict: bool,
    /// A narrower schema for the grammar, which the model is not shown.
    pub enforced_parameters: Option<Map<String, Value>>,
}

impl Tool {
    /// The tool's definition, as text for the model.
    pub fn describe(&self) -> String {
        let description = self.description.as_deref().unwrap_or_default();
        let parameters = dumps(&self.parameters.clone().unwrap_or_default().into());
        format!("### {}\nDescription: {description}\n\nParameters: {parameters}\n", self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    /// The model sees the tools, but its reply is read as text.
    None,
    #[default]
    Auto,
    Required,
    Named(String),
}

/// How the prompt ends.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ending {
    /// With the start of an assistant's turn.
    #[default]
    NewTurn,
    /// In the middle of the last message.
    Continue,
    /// After the last message.
    Closed,
}

#[derive(Debug)]
pub struct Prompt {
    pub text: String,
    pub layout: ReplyLayout,
}

#[derive(Debug, thiserror::Error)]
pub enum ChatError {
    #[error("this model has no chat template; send a text completion, or start the server with --chat-template")]
    NoTemplate,
    #[error("the chat template refused the conversation: {0}")]
    Template(String),
    #[error("the chat template needs more work than --max-template-work allows")]
    TooMuchWork,
    #[error("this model's tool call format is not known; start the server with --tool-call-parser")]
    NoToolFormat,
    #[error("a tool's name must be 1 to 256 bytes, with no outer space, control character or any of < [ {{ \" ` \\")]
    ToolName,
    #[error("a forced or allowed call needs its tool in `tools`, and a hosted tool does not count")]
    UnlistedTool,
    #[error("the chat template does not show the last message, so it cannot be continued")]
    CannotContinue,
    /// The model's dialect has no way to say what this field asks.
    #[error("{problem}")]
    Inexpressible { field: &'static str, problem: String },
}

impl From<minijinja::Error> for ChatError {
    fn from(error: minijinja::Error) -> Self {
        match error.kind() {
            minijinja::ErrorKind::OutOfFuel => Self::TooMuchWork,
            kind => Self::Template(error.detail().map_or_else(|| kind.to_string(), str::to_owned)),
        }
    }
}

pub(crate) struct Prompter {
    default: ProbedTemplate,
    for_tools: Option<ProbedTemplate>,
    reasoning: ReasoningFormat,
    pub dialect: Option<Dialect>,
    pub reads_effort: bool,
}

impl Prompter {
    pub(crate) fn new(
        default: &str,
        for_tools: Option<&str>,
        special_tokens: Map<String, Value>,
        has_token: impl Fn(&str) -> bool,
        options: &TextOptions,
    ) -> Result<Self, LoadError> {
        let names_harmony = options.reasoning == Some(ReasoningFormat::Channels);
        let named = options.tool_format.or(names_harmony.then_some(Dialect::Harmony));
        let dialect = Dialect::find(named, for_tools.unwrap_or(default), &has_token);
        let is_harmony = dialect == Some(Dialect::Harmony);
        if options.reasoning.is_some() && names_harmony != is_harmony {
            let problem = "Harmony writes calls and reasoning alike, so --tool-call-parser openai and --reasoning-parser \
                           openai_gptoss go together; drop both flags, or give those";
            return Err(LoadError::new("the parsers", problem));
        }
        let thinks = default.contains(THINK) || default.contains(END_THINK);
        let found = match () {
            () if is_harmony => ReasoningFormat::Channels,
            () if thinks => ReasoningFormat::Tagged,
            () => ReasoningFormat::Off,
        };
        let probed = |source| {
            ProbedTemplate::new(source, special_tokens.clone(), dialect, options.max_template_work)
                .map_err(|error| LoadError::new("the chat template", error))
        };
        Ok(Self {
            default: probed(default)?,
            for_tools: for_tools.map(probed).transpose()?,
            reasoning: options.reasoning.unwrap_or(found),
            dialect,
            reads_effort: default.contains("reasoning_effort"),
        })
    }

    pub(crate) fn prompt(&self, chat: &Chat) -> Result<Prompt, ChatError> {
        chat.check_tools()?;
        let may_call = !chat.tools.is_empty() && chat.tool_choice != ToolChoice::None;
        let tools = may_call.then(|| self.dialect.ok_or(ChatError::NoToolFormat)).transpose()?;
        tools.map_or(Ok(()), |dialect| chat.check_names(dialect))?;
        let probed = self.for_tools.as_ref().filter(|_| !chat.tools.is_empty()).unwrap_or(&self.default);
        let text = probed.render(chat, self.dialect)?;
        let must_call = may_call && chat.tool_choice != ToolChoice::Auto;
        let layout = match self.reasoning {
            // The prompt ends inside a message's text, which is the last of its turn.
            ReasoningFormat::Channels if chat.ending == Ending::Continue && must_call => {
                let problem = "this model cannot call a tool in a message that it continues; end with a user's message";
                return Err(ChatError::Inexpressible { field: "tool_choice", problem: problem.into() });
            }
            ReasoningFormat::Channels if chat.ending == Ending::Continue => ReplyLayout::default(),
            _ => ReplyLayout { tools, one_call: chat.one_call, must_call, ..self.thinking(chat, &text) },
        };
        Ok(Prompt { layout, text })
    }

    fn thinking(&self, chat: &Chat, prompt: &str) -> ReplyLayout {
        let begun = chat.messages.last().filter(|_| chat.ending == Ending::Continue).map_or("", |last| &last.content);
        let prompt = prompt.trim_end();
        let follows_result = chat.messages.last().is_some_and(|last| last.role == "tool");
        let thinking = match self.reasoning {
            ReasoningFormat::Off => Thinking::Never,
            ReasoningFormat::Channels => Thinking::Channels,
            _ if prompt.ends_with(THINK) || begun.rfind(THINK) > begun.rfind(END_THINK) => Thinking::Already,
            _ if prompt.ends_with(END_THINK) || !begun.is_empty() => Thinking::Never,
            // GLM-4.5's prompt ends before the newline that follows the role.
            ReasoningFormat::Tagged if self.dialect == Some(Dialect::Glm45) => Thinking::MaybeOnNewLine,
            ReasoningFormat::Tagged => Thinking::Maybe,
            // DeepSeek-V3.1 goes on after a result in the same turn, whose reasoning has been closed.
            ReasoningFormat::Leading if follows_result && prompt.contains(END_THINK) => Thinking::Maybe,
            ReasoningFormat::Leading => {
                return ReplyLayout { thinking: Thinking::Already, unopened: true, ..ReplyLayout::default() };
            }
        };
        ReplyLayout { thinking, ..ReplyLayout::default() }
    }
}

impl Chat {
    /// Drops the tools that the reply may not call, which is for its grammar, once the prompt is written.
    pub fn keep_allowed_tools(&mut self) {
        if let Some(allowed) = &self.allowed_tools {
            self.tools.retain(|tool| allowed.contains(&tool.name));
        }
    }

    /// The tools for the head of the prompt. With none there, the model would not learn how to write a call.
    fn listed_tools(&self) -> Vec<&Tool> {
        let listed: Vec<_> = self.tools.iter().filter(|tool| !self.deferred_tools.contains(&tool.name)).collect();
        if listed.is_empty() { self.tools.iter().collect() } else { listed }
    }

    fn check_names(&self, dialect: Dialect) -> Result<(), ChatError> {
        for Tool { name, .. } in &self.tools {
            if let Some(character) = name.chars().find(|&character| dialect.syntax().ends_name(character)) {
                let problem = format!("this model cannot write {character:?} in a tool's name; rename {name:?}");
                return Err(ChatError::Inexpressible { field: "tools", problem });
            }
        }
        Ok(())
    }

    fn check_tools(&self) -> Result<(), ChatError> {
        let names: HashSet<_> = self.tools.iter().map(|tool| &tool.name).collect();
        match &self.tool_choice {
            _ if !self.tools.iter().all(|tool| is_name(&tool.name)) => Err(ChatError::ToolName),
            ToolChoice::Required if self.tools.is_empty() => Err(ChatError::UnlistedTool),
            ToolChoice::Named(name) if !names.contains(name) => Err(ChatError::UnlistedTool),
            _ if self.allowed_tools.iter().flatten().any(|name| !names.contains(name)) => Err(ChatError::UnlistedTool),
            _ => Ok(()),
        }
    }
}
