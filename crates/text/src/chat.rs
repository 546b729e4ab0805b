//! A conversation, and how it becomes a prompt.
//!
//! Templates differ in what they take and in what they quietly drop. Each is tried on a sample conversation when it
//! is loaded, and whatever it would lose is written for it, in the model's own format.

use minijinja::value::Serde;
use serde_json::{Map, Value, json};

use crate::TextOptions;
use crate::format::{END_THINK, MAX_NAME_BYTES, ReasoningFormat, ReplyLayout, THINK, Thinking, ToolFormat, ends_name};
use crate::template::{Template, dumps};

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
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
    #[error("a forced call needs its tool in `tools`")]
    UnlistedTool,
    #[error("the chat template does not show the last message, so it cannot be continued")]
    CannotContinue,
}

impl From<minijinja::Error> for ChatError {
    fn from(error: minijinja::Error) -> Self {
        match error.kind() {
            minijinja::ErrorKind::OutOfFuel => Self::TooMuchWork,
            kind => Self::Template(error.detail().map_or_else(|| kind.to_string(), str::to_owned)),
        }
    }
}

/// Who writes the calls of earlier turns.
#[derive(Clone, Copy, PartialEq)]
enum CallWriter {
    Template,
    /// octavo writes the calls, as part of each message's text.
    Inline,
    /// The template writes the calls, and octavo puts back the text that it drops before them.
    RestoreText,
}

/// A template, with what rendering a sample conversation has shown about it.
struct ProbedTemplate {
    template: Template,
    special_tokens: Map<String, Value>,
    knows_developer: bool,
    lists_tools: bool,
    reads_calls: bool,
    /// The template takes a call's arguments as JSON text, where others take an object.
    text_arguments: bool,
    call_writer: CallWriter,
}

pub(crate) struct Prompter {
    default: ProbedTemplate,
    for_tools: Option<ProbedTemplate>,
    reasoning: ReasoningFormat,
    pub tool_format: Option<ToolFormat>,
}

impl Prompter {
    pub(crate) fn new(
        default: &str,
        for_tools: Option<&str>,
        special_tokens: Map<String, Value>,
        has_token: impl Fn(&str) -> bool,
        options: &TextOptions,
    ) -> Result<Self, minijinja::Error> {
        let tool_format = options.tool_format.or_else(|| ToolFormat::detect(for_tools.unwrap_or(default), &has_token));
        let tool_format = tool_format.map(|format| format.for_vocabulary(&has_token));
        let thinks = default.contains(THINK) || default.contains(END_THINK);
        let probed =
            |source| ProbedTemplate::new(source, special_tokens.clone(), tool_format, options.max_template_work);
        Ok(Self {
            default: probed(default)?,
            for_tools: for_tools.map(probed).transpose()?,
            reasoning: options.reasoning.unwrap_or(if thinks { ReasoningFormat::Tagged } else { ReasoningFormat::Off }),
            tool_format,
        })
    }

    pub(crate) fn prompt(&self, chat: &Chat) -> Result<Prompt, ChatError> {
        chat.check_tools()?;
        let may_call = !chat.tools.is_empty() && chat.tool_choice != ToolChoice::None;
        let tools = may_call.then(|| self.tool_format.ok_or(ChatError::NoToolFormat)).transpose()?;
        let probed = self.for_tools.as_ref().filter(|_| !chat.tools.is_empty()).unwrap_or(&self.default);
        let text = probed.render(chat, self.tool_format)?;
        let layout = ReplyLayout { thinking: self.thinking(chat, &text), tools, one_call: chat.one_call };
        Ok(Prompt { text, layout })
    }

    fn thinking(&self, chat: &Chat, prompt: &str) -> Thinking {
        let begun = chat.messages.last().filter(|_| chat.ending == Ending::Continue).map_or("", |last| &last.content);
        let prompt = prompt.trim_end();
        match self.reasoning {
            ReasoningFormat::Off => Thinking::Never,
            _ if prompt.ends_with(THINK) || begun.rfind(THINK) > begun.rfind(END_THINK) => Thinking::Already,
            _ if prompt.ends_with(END_THINK) || !begun.is_empty() => Thinking::Never,
            ReasoningFormat::Tagged => Thinking::Maybe,
            ReasoningFormat::Leading => Thinking::Already,
        }
    }
}

impl Chat {
    fn check_tools(&self) -> Result<(), ChatError> {
        let is_name =
            |name: &str| (1..=MAX_NAME_BYTES).contains(&name.len()) && name.trim() == name && !name.contains(ends_name);
        match &self.tool_choice {
            _ if !self.tools.iter().all(|tool| is_name(&tool.name)) => Err(ChatError::ToolName),
            ToolChoice::Required if self.tools.is_empty() => Err(ChatError::UnlistedTool),
            ToolChoice::Named(name) if !self.tools.iter().any(|tool| tool.name == *name) => {
                Err(ChatError::UnlistedTool)
            }
            _ => Ok(()),
        }
    }
}

/// Marks the end of a message to be continued. Whether its space survives shows whether the template trims.
const OPEN_END: &str = "OCTAVO_OPEN_END ";

impl ProbedTemplate {
    fn new(
        source: &str,
        special_tokens: Map<String, Value>,
        format: Option<ToolFormat>,
        max_work: u64,
    ) -> Result<Self, minijinja::Error> {
        let mut probed = Self {
            template: Template::new(source, max_work)?,
            special_tokens,
            knows_developer: source.contains("'developer'") || source.contains("\"developer\""),
            lists_tools: true,
            reads_calls: source.contains("tool_calls"),
            text_arguments: false,
            call_writer: CallWriter::Template,
        };
        let shows = |probed: &Self, rounds, calls, wanted: &[&str]| {
            let prompt = probed.render(&sample_chat(rounds, calls), format);
            prompt.is_ok_and(|prompt| wanted.iter().all(|text| prompt.contains(text)))
        };
        probed.lists_tools = shows(&probed, 0, 0, &["sample_tool"]);
        probed.text_arguments = !shows(&probed, 1, 1, &[r#""sample_key": 0"#]);
        if !shows(&probed, 2, 2, &["sample text 0", "sample text 1", r#""sample_key": 3"#]) {
            probed.call_writer = match format {
                Some(format) if format.is_mistral() && probed.reads_calls => CallWriter::RestoreText,
                // Granite keeps calls in a message's text. Any other template that lists tools and has no word for
                // calls was trained without them.
                Some(format) if probed.reads_calls || !probed.lists_tools || format == ToolFormat::Granite => {
                    CallWriter::Inline
                }
                _ => CallWriter::Template,
            };
        }
        Ok(probed)
    }

    fn render(&self, chat: &Chat, format: Option<ToolFormat>) -> Result<String, ChatError> {
        let mut messages = chat.messages.clone();
        for message in &mut messages {
            self.adapt(message, format)?;
        }
        if !chat.tools.is_empty() && !self.lists_tools {
            describe_tools(&chat.tools, format.ok_or(ChatError::NoToolFormat)?, &mut messages);
        }
        if let Some(last) = messages.last_mut().filter(|_| chat.ending == Ending::Continue) {
            last.content += OPEN_END;
        }

        let mut variables = self.special_tokens.clone();
        variables.insert("documents".into(), Value::Null);
        variables.extend(chat.variables.clone());
        variables.insert("messages".into(), messages.iter().map(|message| self.message_json(message)).collect());
        let tools = chat.tools.iter().map(tool_json).collect();
        variables.insert("tools".into(), if chat.tools.is_empty() { Value::Null } else { tools });
        variables.insert("add_generation_prompt".into(), (chat.ending == Ending::NewTurn).into());
        let mut prompt = self.template.render(Serde(&variables))?;

        if let Some(format) = format.filter(|_| self.call_writer == CallWriter::RestoreText) {
            prompt = restore_text(&prompt, &messages, format.syntax().opener);
        }
        if chat.ending == Ending::Continue {
            let (kept, cut) = prompt.split_at(prompt.rfind(OPEN_END.trim_end()).ok_or(ChatError::CannotContinue)?);
            prompt.truncate(if cut.starts_with(OPEN_END) { kept.len() } else { kept.trim_end().len() });
        }
        Ok(prompt)
    }

    fn adapt(&self, message: &mut Message, format: Option<ToolFormat>) -> Result<(), ChatError> {
        if message.role == "developer" && !self.knows_developer {
            message.role = "system".into();
        }
        for call in message.tool_calls.iter_mut().filter(|call| call.arguments.trim().is_empty()) {
            call.arguments = "{}".into();
        }
        if format.is_some_and(ToolFormat::is_mistral) {
            let ids = message.tool_calls.iter_mut().map(|call| &mut call.id).chain(&mut message.tool_call_id);
            ids.for_each(|id| *id = nine_characters(id));
        }
        match format {
            _ if message.tool_calls.is_empty() => {}
            Some(format) if self.call_writer == CallWriter::Inline => {
                let calls = std::mem::take(&mut message.tool_calls);
                message.content += &format.syntax().write(calls.iter().map(|call| (&*call.name, &*call.arguments)));
            }
            None if !self.reads_calls => return Err(ChatError::NoToolFormat),
            _ => {}
        }
        Ok(())
    }

    /// Content is never null and an empty list of calls is left out, since many templates break on either.
    fn message_json(&self, message: &Message) -> Value {
        let mut json = json!({"role": message.role, "content": message.content});
        let Message { name, reasoning, tool_call_id, .. } = message;
        let optional = [
            ("name", name),
            ("reasoning", reasoning),
            ("reasoning_content", reasoning),
            ("tool_call_id", tool_call_id),
        ];
        for (key, text) in optional.into_iter().filter(|(_, text)| text.is_some()) {
            json[key] = json!(text);
        }
        let call_json = |ToolCall { id, name, arguments }: &ToolCall| {
            // Arguments that do not parse reach the prompt as text.
            let object = (!self.text_arguments).then(|| serde_json::from_str(arguments).ok()).flatten();
            let arguments = object.unwrap_or_else(|| json!(arguments));
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        };
        if !message.tool_calls.is_empty() {
            json["tool_calls"] = message.tool_calls.iter().map(call_json).collect();
        }
        json
    }
}

fn tool_json(tool: &Tool) -> Value {
    let mut function = json!({"name": tool.name});
    if let Some(description) = &tool.description {
        function["description"] = json!(description);
    }
    if let Some(parameters) = &tool.parameters {
        function["parameters"] = json!(parameters);
    }
    json!({"type": "function", "function": function})
}

/// Adds the tools, and how to call them, to the system message.
fn describe_tools(tools: &[Tool], format: ToolFormat, messages: &mut Vec<Message>) {
    let mut text = String::from("## Tools\nThese tools are available to you.\n");
    for Tool { name, description, parameters, .. } in tools {
        let description = description.as_deref().unwrap_or_default();
        let parameters = dumps(&parameters.clone().unwrap_or_default().into());
        text += &format!("\n### {name}\nDescription: {description}\n\nParameters: {parameters}\n");
    }
    text += "\nTo call one or more tools, write exactly this form, with each call's arguments as a JSON object:\n";
    text += &format.syntax().write([("first_tool", "{\"key\": \"value\"}"), ("second_tool", "{}")]);
    match messages.first_mut() {
        Some(first) if first.role == "system" => first.content += &format!("\n\n{text}"),
        _ => messages.insert(0, Message::new("system", text)),
    }
}

/// Puts each calling message's text before its calls.
fn restore_text(prompt: &str, messages: &[Message], opener: &str) -> String {
    let mut callers = messages.iter().filter(|message| !message.tool_calls.is_empty());
    let mut pieces = prompt.split(opener);
    let mut restored = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        restored.extend([callers.next().map_or("", |message| &message.content), opener, piece]);
    }
    restored
}

fn nine_characters(id: &str) -> String {
    let id = format!("{:0>9}", id.replace(|character: char| !character.is_ascii_alphanumeric(), ""));
    id[id.len() - 9..].to_owned()
}

/// Rounds of an assistant's text and calls, each followed by their results.
fn sample_chat(rounds: usize, calls: usize) -> Chat {
    let mut messages = vec![Message::new("user", "sample question")];
    for round in 0..rounds {
        let call = |number| ToolCall {
            id: format!("{number:09}"),
            name: "sample_call".into(),
            arguments: format!(r#"{{"sample_key": {number}}}"#),
        };
        let tool_calls: Vec<_> = (round * calls..(round + 1) * calls).map(call).collect();
        let result =
            |call: &ToolCall| Message { tool_call_id: Some(call.id.clone()), ..Message::new("tool", "result") };
        let results: Vec<_> = tool_calls.iter().map(result).collect();
        messages.push(Message { tool_calls, ..Message::new("assistant", format!("sample text {round}")) });
        messages.extend(results);
    }
    let parameters = json!({"type": "object", "properties": {}}).as_object().cloned();
    let tool = Tool { name: "sample_tool".into(), description: Some("A sample.".into()), parameters, strict: false };
    Chat { messages, tools: vec![tool], ..Chat::default() }
}
