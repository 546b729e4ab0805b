//! Renders a conversation with one template.
//!
//! Templates differ in what they take and in what they quietly drop. Each is tried on sample conversations when it
//! is loaded, and whatever it would lose is written for it, in the model's own dialect.

use minijinja::value::Serde;
use serde_json::{Map, Value, json};

use super::history::restate_calls;
use super::order::Order;
use super::{Chat, ChatError, Ending, Message, Tool, ToolCall, harmony};
use crate::dialect::Dialect;
use crate::template::Template;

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
pub(super) struct ProbedTemplate {
    template: Template,
    special_tokens: Map<String, Value>,
    knows_developer: bool,
    lists_tools: bool,
    reads_calls: bool,
    /// The template takes a call's arguments as JSON text, where others take an object.
    text_arguments: bool,
    call_writer: CallWriter,
    order: Order,
    order_with_tools: Order,
}

/// Marks the end of a message to be continued. Whether its space survives shows whether the template trims.
const OPEN_END: &str = "OCTAVO_OPEN_END ";

impl ProbedTemplate {
    pub(super) fn new(
        source: &str,
        special_tokens: Map<String, Value>,
        dialect: Option<Dialect>,
        max_work: u64,
    ) -> Result<Self, minijinja::Error> {
        let mut probed = Self {
            template: Template::new(source, max_work)?,
            special_tokens,
            knows_developer: source.contains("'developer'") || source.contains("\"developer\""),
            lists_tools: true,
            reads_calls: source.contains("tool_calls"),
            text_arguments: false,
            call_writer: if dialect == Some(Dialect::Harmony) { CallWriter::RestoreText } else { CallWriter::Template },
            order: Order::ANY,
            order_with_tools: Order::ANY,
        };
        let shows = |probed: &Self, rounds, calls, wanted: &[&str]| {
            let prompt = probed.render(&sample_chat(rounds, calls), dialect);
            prompt.is_ok_and(|prompt| wanted.iter().all(|text| prompt.contains(text)))
        };
        probed.lists_tools = shows(&probed, 0, 0, &["sample_tool"]);
        let argument = |number: usize| match dialect.and_then(|dialect| dialect.syntax().parameters.as_ref()) {
            Some(tags) => tags.write(&json!({"sample_key": number}).to_string()).trim_end().to_owned(),
            None => format!(r#""sample_key": {number}"#),
        };
        probed.text_arguments = !shows(&probed, 1, 1, &[&argument(0)]);
        if !shows(&probed, 2, 2, &["sample text 0", "sample text 1", &argument(3)]) {
            probed.call_writer = match dialect {
                Some(Dialect::Mistral | Dialect::MistralV11) if probed.reads_calls => CallWriter::RestoreText,
                // Granite keeps calls in a message's text. Any other template that lists tools and has no word for
                // calls was trained without them.
                Some(dialect) if probed.reads_calls || !probed.lists_tools || dialect == Dialect::Granite => {
                    CallWriter::Inline
                }
                _ => CallWriter::Template,
            };
        }
        let order = |tools: &[Tool]| {
            Order::probe(|messages| {
                probed.render(&Chat { messages, tools: tools.into(), ..Chat::default() }, dialect).ok()
            })
        };
        let plain = order(&[]);
        // Where octavo lists the tools, the template sees no more than a system message.
        let with_tools = if probed.lists_tools { order(&sample_chat(0, 0).tools) } else { plain };
        Ok(Self { order: plain, order_with_tools: with_tools, ..probed })
    }

    pub(super) fn render(&self, chat: &Chat, dialect: Option<Dialect>) -> Result<String, ChatError> {
        let mut messages = chat.messages.clone();
        for message in &mut messages {
            self.adapt(message, dialect)?;
        }
        if let Some(dialect) = dialect {
            restate_calls(dialect, &mut messages);
        }
        let tools = chat.listed_tools();
        if !tools.is_empty() && !self.lists_tools {
            describe_tools(&tools, dialect.ok_or(ChatError::NoToolFormat)?, &mut messages);
        }
        let mut messages = if tools.is_empty() { self.order } else { self.order_with_tools }.arrange(messages);
        let is_harmony = dialect == Some(Dialect::Harmony);
        if is_harmony {
            messages = harmony::pair_calls_with_results(messages);
        }
        if let Some(dialect) = dialect.filter(|_| self.call_writer == CallWriter::Inline) {
            let mut earlier = 0;
            for message in messages.iter_mut().filter(|message| !message.tool_calls.is_empty()) {
                let calls = std::mem::take(&mut message.tool_calls);
                message.content +=
                    &dialect.syntax().write_after(earlier, calls.iter().map(|call| (&*call.name, &*call.arguments)));
                earlier += calls.len();
            }
        }
        if let Some(last) = messages.last_mut().filter(|_| chat.ending == Ending::Continue) {
            last.content += OPEN_END;
        }

        let callers = messages.iter_mut().filter(|message| !message.tool_calls.is_empty());
        let dropped_texts: Vec<_> = match self.call_writer {
            CallWriter::RestoreText if is_harmony => callers.map(harmony::take_preamble).collect(),
            CallWriter::RestoreText => callers.map(|message| message.content.clone()).collect(),
            _ => Vec::new(),
        };

        let mut variables = self.special_tokens.clone();
        variables.insert("documents".into(), Value::Null);
        variables.extend(chat.variables.clone());
        if is_harmony {
            harmony::set_effort(&mut variables)?;
        }
        variables
            .insert("messages".into(), messages.iter().map(|message| self.message_json(message, is_harmony)).collect());
        let tools = tools.into_iter().map(|tool| tool_json(tool, is_harmony)).collect();
        variables.insert("tools".into(), if chat.tools.is_empty() { Value::Null } else { tools });
        variables.insert("add_generation_prompt".into(), (chat.ending == Ending::NewTurn).into());
        let mut prompt = self.template.render(Serde(&variables))?;

        if let Some(dialect) = dialect.filter(|_| self.call_writer == CallWriter::RestoreText) {
            prompt = restore_text(
                &prompt,
                &dropped_texts,
                if is_harmony { harmony::CALL_START } else { dialect.syntax().opener },
            );
        }
        if chat.ending == Ending::Continue {
            let (kept, cut) = prompt.split_at(prompt.rfind(OPEN_END.trim_end()).ok_or(ChatError::CannotContinue)?);
            prompt.truncate(if cut.starts_with(OPEN_END) { kept.len() } else { kept.trim_end().len() });
        }
        Ok(prompt)
    }

    fn adapt(&self, message: &mut Message, dialect: Option<Dialect>) -> Result<(), ChatError> {
        if message.role == "developer" && !self.knows_developer {
            message.role = "system".into();
        } else if message.role == "ipython" {
            message.role = "tool".into();
        }
        for call in message.tool_calls.iter_mut().filter(|call| call.arguments.trim().is_empty()) {
            call.arguments = "{}".into();
        }
        if dialect.is_none() && !self.reads_calls && !message.tool_calls.is_empty() {
            return Err(ChatError::NoToolFormat);
        }
        Ok(())
    }

    /// Content is never null and an empty list of calls is left out, since many templates break on either.
    fn message_json(&self, message: &Message, is_harmony: bool) -> Value {
        let mut json = json!({"role": message.role, "content": message.content});
        let Message { name, reasoning, tool_call_id, .. } = message;
        let optional = [
            ("name", name),
            ("reasoning", reasoning),
            ("reasoning_content", reasoning),
            ("thinking", if is_harmony { reasoning } else { &None }),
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

fn tool_json(tool: &Tool, is_harmony: bool) -> Value {
    let mut function = json!({"name": tool.name});
    if let Some(description) = &tool.description {
        function["description"] = json!(description);
    }
    if let Some(parameters) = &tool.parameters {
        function["parameters"] = json!(parameters);
    }
    if is_harmony {
        harmony::complete_tool(&mut function);
    }
    json!({"type": "function", "function": function})
}

/// Adds the tools, and how to call them, to the system message.
fn describe_tools(tools: &[&Tool], dialect: Dialect, messages: &mut Vec<Message>) {
    let mut text = String::from("## Tools\nThese tools are available to you.\n");
    text.extend(tools.iter().map(|tool| format!("\n{}", tool.describe())));
    text += "\nTo call one or more tools, write exactly this form, with ";
    text += match dialect.syntax().parameters {
        Some(_) => "each string as it is and any other value in JSON:\n",
        None => "each call's arguments as a JSON object:\n",
    };
    text += &dialect.syntax().write([("first_tool", "{\"key\": \"value\"}"), ("second_tool", "{}")]);
    match messages.first_mut() {
        Some(first) if first.role == "system" => first.content += &format!("\n\n{text}"),
        _ => messages.insert(0, Message::new("system", text)),
    }
}

/// Puts each calling message's text before its calls.
fn restore_text(prompt: &str, texts: &[String], opener: &str) -> String {
    let mut texts = texts.iter();
    let mut pieces = prompt.split(opener);
    let mut restored = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        restored.extend([texts.next().map_or("", String::as_str), opener, piece]);
    }
    restored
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
    let tool =
        Tool { name: "sample_tool".into(), description: Some("A sample.".into()), parameters, ..Tool::default() };
    Chat { messages, tools: vec![tool], ..Chat::default() }
}
