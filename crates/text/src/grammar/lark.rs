//! Writes answers and tool calls as grammars in llguidance's Lark notation.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::schema::{ParameterForm, Schema};
use super::{Answer, GrammarError, JsonWhitespace, gbnf, tags};
use crate::TextModel;
use crate::chat::{Chat, Tool, ToolChoice};
use crate::dialect::{Head, ParameterTags, Syntax, TypeMarks};
use crate::tokenizer::Tokenizer;

/// Models like a space or a blank line before JSON and calls, above all after `</think>`.
const LEAD: &str = r"/[ \n]{1,2}/?";

/// A grammar whose JSON schemas are kept apart, so that each can be tried alone when the whole does not compile.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Lark {
    pub rules: String,
    pub schemas: Vec<Schema>,
}

impl Lark {
    pub(super) fn define(&mut self, name: &str, body: &str) {
        self.rules += &format!("{name}: {body}\n");
    }

    /// The name of a rule for the schema's instances.
    pub(super) fn json(&mut self, schema: Schema) -> String {
        self.schemas.push(schema);
        format!("json_{}", self.schemas.len() - 1)
    }

    pub(super) fn text(&self, whitespace: JsonWhitespace) -> Result<String, GrammarError> {
        let rule = |(index, schema): (usize, &Schema)| Ok(format!("\njson_{index}: {}", schema.rule(whitespace)?));
        let schemas: Result<String, String> = self.schemas.iter().enumerate().map(rule).collect();
        Ok(self.rules.clone() + &schemas.map_err(GrammarError)?)
    }

    /// An expression for an answer that is not a whole grammar by itself. `head` is the text before it in the reply.
    fn answer(&mut self, answer: &Answer, head: &str, whitespace: JsonWhitespace) -> Result<String, GrammarError> {
        Ok(match answer {
            Answer::Json(schema) => {
                let schema = Schema {
                    source: schema.clone(),
                    label: None,
                    is_strict: true,
                    head: Some(head.into()),
                    form: None,
                };
                format!("{} {}", if whitespace == JsonWhitespace::Free { LEAD } else { "" }, self.json(schema))
            }
            Answer::Regex(pattern) => regex(pattern),
            Answer::Choice(choices) => {
                let choices: Vec<_> = choices.iter().map(|choice| json!(choice).to_string()).collect();
                self.define("CHOICE", &choices.join(" | "));
                "CHOICE".into()
            }
            Answer::Grammar(_) | Answer::StructuralTag(_) => {
                return Err(GrammarError("a Lark or GBNF grammar cannot be combined with tools".into()));
            }
        })
    }

    /// As [`Self::answer`], for an answer of any kind.
    pub(super) fn nested_answer(
        &mut self,
        answer: &Answer,
        head: &str,
        model: &TextModel,
    ) -> Result<String, GrammarError> {
        let body = match answer {
            Answer::Grammar(grammar) => format!("%lark {{\n{}\n}}", own_rules(grammar)?),
            Answer::StructuralTag(tag) => tags::to_lark(tag, head, self, &model.tokenizer)?,
            _ => self.answer(answer, head, model.json_whitespace)?,
        };
        self.define("answer", &body);
        Ok("answer".into())
    }

    fn starting_with(mut self, start: &str) -> Self {
        self.define("start", start);
        self
    }
}

pub(super) fn regex(pattern: &str) -> String {
    format!("/{}/", llguidance::regex_to_lark(pattern, "dw"))
}

pub(super) fn answer(answer: &Answer, tokenizer: &Tokenizer, whitespace: JsonWhitespace) -> Result<Lark, GrammarError> {
    let mut lark = Lark::default();
    match answer {
        Answer::Grammar(grammar) => Ok(Lark { rules: own_rules(grammar)?, ..lark }),
        Answer::StructuralTag(tag) => {
            tags::to_lark(tag, "", &mut lark, tokenizer).map(|start| lark.starting_with(&start))
        }
        _ => lark.answer(answer, "", whitespace).map(|start| lark.starting_with(&start)),
    }
}

/// A client's grammar, in Lark.
fn own_rules(grammar: &str) -> Result<String, GrammarError> {
    if gbnf::is_gbnf(grammar) { gbnf::to_lark(grammar) } else { Ok(grammar.into()) }
}

pub(super) struct Calls {
    opener: String,
    /// Defines `calls`, which is all that follows the opener.
    lark: Lark,
}

impl Calls {
    pub(super) fn new(chat: &Chat, syntax: &Syntax, tokenizer: &Tokenizer) -> Self {
        let literal = |text: &str| literal(text, syntax.markers, tokenizer);
        let named = if let ToolChoice::Named(name) = &chat.tool_choice { Some(name) } else { None };
        let mut alternatives = Vec::new();
        let mut lark = Lark::default();
        let form = syntax.parameters.as_ref().map(|tags| parameter_form(tags, syntax.markers, tokenizer));
        for tool in chat.tools.iter().filter(|tool| named.is_none_or(|name| *name == tool.name)) {
            let head = [syntax.before_name, &tool.name, syntax.before_arguments].concat();
            let (name, head) = match syntax.head {
                Head::Numbered => {
                    let id = literal(&[syntax.before_name, &tool.name, ":"].concat());
                    (format!("{id} /[0-9]{{1,6}}/ {}", literal(syntax.before_arguments)), None)
                }
                _ => (literal(&head), Some(head).filter(|_| form.is_none())),
            };
            let label = Some(format!("the parameters of `{}`", tool.name));
            let schema =
                Schema { source: arguments_schema(tool), label, is_strict: tool.strict, head, form: form.clone() };
            alternatives.push(format!("{name} {}", lark.json(schema)));
        }
        let if_none = syntax.parameters.as_ref().map(|tags| tags.if_none).filter(|text| !text.is_empty());
        let if_none = if_none.map(|text| format!("({})? ", literal(text))).unwrap_or_default();
        lark.define("call", &format!("({}) {if_none}{}", alternatives.join(" | "), literal(syntax.after_arguments)));

        let is_single = chat.one_call || named.is_some();
        let more = if is_single { String::new() } else { format!("({} call)*", literal(syntax.separator)) };
        let space = if matches!(syntax.head, Head::Object) && syntax.open == "[" { "\" \"?" } else { "" };
        lark.define("calls", &format!("{space} {} call {more} {}", literal(syntax.open), literal(syntax.close)));
        Self { opener: literal(syntax.opener), lark }
    }

    pub(super) fn alone(self) -> Lark {
        self.lark.starting_with(&format!("{LEAD} {} calls", self.opener))
    }

    pub(super) fn or(mut self, answer: &Answer, whitespace: JsonWhitespace) -> Result<Lark, GrammarError> {
        let answer = self.lark.answer(answer, "", whitespace)?;
        Ok(self.lark.starting_with(&format!("{answer} | {LEAD} {} calls", self.opener)))
    }

    /// The rules with no start, among them `call`.
    pub(super) fn into_rules(self) -> Lark {
        self.lark
    }

    pub(super) fn after_opener(self) -> Lark {
        self.lark.starting_with("calls")
    }
}

fn parameter_form(tags: &ParameterTags, markers: &[&str], tokenizer: &Tokenizer) -> ParameterForm {
    let &ParameterTags { before_key, after_key, marks, before_value, padding, end_tag, gap, .. } = tags;
    let TypeMarks { string, json } = marks.unwrap_or_default();
    let literal = |parts: &[&str]| literal(&parts.concat(), markers, tokenizer);
    // A special token is no text, so it ends a string by itself.
    let is_special = |marker: &&&str| tokenizer.id_of(marker).is_some_and(|token| tokenizer.is_special(token));
    let first_special = markers.iter().filter(is_special).filter_map(|marker| end_tag.find(marker)).min();
    let (spelled_end, special_end) = end_tag.split_at(first_special.unwrap_or(end_tag.len()));
    ParameterForm {
        before_key: literal(&[before_key]),
        before_string: literal(&[after_key, string, before_value, padding]),
        before_json: literal(&[after_key, json, before_value, padding]),
        after_json: literal(&[padding, end_tag, gap]),
        string_end: [padding, spelled_end].concat(),
        after_string: literal(&[special_end, gap]),
        after_key: after_key.into(),
        end_tag: end_tag.into(),
    }
}

fn arguments_schema(tool: &Tool) -> Map<String, Value> {
    let mut schema = tool.enforced_parameters.as_ref().or(tool.parameters.as_ref()).cloned().unwrap_or_default();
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
