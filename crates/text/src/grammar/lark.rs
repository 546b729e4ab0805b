//! Writes answers and tool calls as grammars in llguidance's Lark notation.

use serde_json::{Map, Value, json};

use super::Answer;
use crate::chat::{Chat, Tool, ToolChoice};
use crate::format::{Head, Syntax};
use crate::tokenizer::Tokenizer;

/// Models like a space or a blank line before JSON and calls, above all after `</think>`.
const LEAD: &str = r"/[ \n]{1,2}/?";

pub(super) fn answer(answer: &Answer) -> String {
    match answer {
        Answer::Lark(grammar) => grammar.clone(),
        _ => format!("start: answer\n{}", answer_rule(answer)),
    }
}

fn answer_rule(answer: &Answer) -> String {
    match answer {
        Answer::Json(schema) => format!("answer: {LEAD} json\njson: {}\n", json_rule(schema.clone(), true)),
        Answer::Regex(regex) => format!("answer: /{}/\n", llguidance::regex_to_lark(regex, "dw")),
        Answer::Choice(choices) => {
            let choices: Vec<_> = choices.iter().map(|choice| json!(choice).to_string()).collect();
            format!("answer: CHOICE\nCHOICE: {}\n", choices.join(" | "))
        }
        Answer::Lark(_) => unreachable!("a Lark grammar stands alone"),
    }
}

/// Where a schema is not `exact`, keywords that llguidance lacks are passed over.
fn json_rule(mut schema: Map<String, Value>, exact: bool) -> String {
    // Without a cap on whitespace, a model that dislikes every allowed token writes spaces for ever.
    let options = json!({"whitespace_pattern": r"[ \t\n]{1,40}", "lenient": !exact, "coerce_one_of": !exact});
    schema.insert("x-guidance".into(), options);
    format!("%json {}", Value::Object(schema))
}

pub(super) struct Calls {
    opener: String,
    /// Defines `calls`, which is all that follows the opener.
    rules: String,
}

impl Calls {
    pub(super) fn new(chat: &Chat, syntax: &Syntax, tokenizer: &Tokenizer) -> Self {
        let literal = |text: &str| literal(text, syntax.markers, tokenizer);
        let named = if let ToolChoice::Named(name) = &chat.tool_choice { Some(name) } else { None };
        let mut alternatives = Vec::new();
        let mut rules = String::new();
        for (index, tool) in chat.tools.iter().filter(|tool| named.is_none_or(|name| *name == tool.name)).enumerate() {
            let head = literal(&[syntax.before_name, &tool.name, syntax.before_arguments].concat());
            alternatives.push(format!("{head} arguments_{index}"));
            rules += &format!("arguments_{index}: {}\n", json_rule(arguments_schema(tool), tool.strict));
        }
        rules += &format!("call: ({}) {}\n", alternatives.join(" | "), literal(syntax.after_arguments));

        let is_single = chat.one_call || named.is_some();
        let more = if is_single { String::new() } else { format!("({} call)*", literal(syntax.separator)) };
        let space = if matches!(syntax.head, Head::Object) && syntax.open == "[" { "\" \"?" } else { "" };
        rules += &format!("calls: {space} {} call {more} {}\n", literal(syntax.open), literal(syntax.close));
        Self { opener: literal(syntax.opener), rules }
    }

    pub(super) fn alone(&self) -> String {
        format!("start: {LEAD} {} calls\n{}", self.opener, self.rules)
    }

    pub(super) fn or(&self, answer: &Answer) -> String {
        format!("start: answer | {LEAD} {} calls\n{}{}", self.opener, answer_rule(answer), self.rules)
    }

    pub(super) fn after_opener(&self) -> String {
        format!("start: calls\n{}", self.rules)
    }
}

fn arguments_schema(tool: &Tool) -> Map<String, Value> {
    let mut schema = tool.parameters.clone().unwrap_or_default();
    schema.insert("type".into(), "object".into());
    // Keys that a tool does not list are of no use to it, and an open object lets a model ramble.
    if schema.len() == 1 || schema.contains_key("properties") && !schema.contains_key("allOf") {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    schema
}

/// Fixed text, in which each marker that the vocabulary holds must be that one token.
fn literal(text: &str, markers: &[&str], tokenizer: &Tokenizer) -> String {
    let split = markers.iter().find_map(|marker| Some((text.split_once(marker)?, tokenizer.id_of(marker)?)));
    match split {
        Some(((before, after), token)) => {
            format!("{} <[{token}]> {}", literal(before, markers, tokenizer), literal(after, markers, tokenizer))
        }
        None if text.is_empty() => String::new(),
        None => json!(text).to_string(),
    }
}
