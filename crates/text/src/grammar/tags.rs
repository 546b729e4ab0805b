//! xgrammar's structural tags, which vLLM takes: free text in which a trigger opens a tag with a fixed content.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::lark::{Lark, regex};
use super::schema::Schema;
use super::{GrammarError, gbnf};
use crate::tokenizer::Tokenizer;

/// The older form lists `structures` and `triggers`, and the newer has a `format`.
#[derive(Deserialize)]
struct StructuralTag {
    format: Option<Format>,
    structures: Option<Vec<Structure>>,
    #[serde(default)]
    triggers: Vec<String>,
}

#[derive(Deserialize)]
struct Structure {
    begin: String,
    #[serde(default)]
    schema: Map<String, Value>,
    end: String,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    ConstString {
        value: String,
    },
    JsonSchema {
        json_schema: Map<String, Value>,
        style: Option<String>,
    },
    Regex {
        pattern: String,
    },
    Grammar {
        grammar: String,
    },
    AnyText {
        #[serde(default)]
        excludes: Vec<String>,
    },
    Sequence {
        elements: Vec<Format>,
    },
    Or {
        elements: Vec<Format>,
    },
    Tag(Tag),
    TriggeredTags {
        triggers: Vec<String>,
        #[serde(default)]
        excludes: Vec<String>,
        #[serde(flatten)]
        list: TagList,
    },
    TagsWithSeparator {
        separator: String,
        #[serde(flatten)]
        list: TagList,
    },
}

#[derive(Deserialize)]
struct Tag {
    begin: String,
    content: Box<Format>,
    end: String,
}

#[derive(Deserialize)]
struct TagList {
    tags: Vec<Tag>,
    #[serde(default)]
    at_least_one: bool,
    #[serde(default)]
    stop_after_first: bool,
}

/// What follows a format. Free text needs to know, since it would swallow anything.
#[derive(Clone, Copy)]
enum Then<'a> {
    Nothing,
    /// The end of the enclosing tag, which the format writes too.
    End(&'a str),
    AnotherFormat,
}

/// Adds the tag's rules to `lark`, and gives an expression for it. `head` is the text before it in the reply.
pub(super) fn to_lark(
    tag: &Map<String, Value>,
    head: &str,
    lark: &mut Lark,
    tokenizer: &Tokenizer,
) -> Result<String, GrammarError> {
    let StructuralTag { format, structures, triggers } = StructuralTag::deserialize(tag).map_err(GrammarError::new)?;
    let older = structures.map(|structures| {
        let tag = |Structure { begin, schema, end }| Tag {
            begin,
            content: Box::new(Format::JsonSchema { json_schema: schema, style: None }),
            end,
        };
        let list =
            TagList { tags: structures.into_iter().map(tag).collect(), at_least_one: false, stop_after_first: false };
        Format::TriggeredTags { triggers, excludes: Vec::new(), list }
    });
    let format = format.or(older).ok_or(GrammarError("needs a `format`, or `structures` and `triggers`".into()))?;
    Writer { lark, tokenizer, rules: 0 }.format(&format, Some(head), Then::Nothing)
}

struct Writer<'a> {
    lark: &'a mut Lark,
    tokenizer: &'a Tokenizer,
    rules: usize,
}

impl Writer<'_> {
    /// An expression for the format. `head` is the text just before it, if that is known.
    fn format(&mut self, format: &Format, head: Option<&str>, then: Then) -> Result<String, GrammarError> {
        let body = match format {
            Format::ConstString { value } => self.literal(value)?,
            Format::JsonSchema { style: Some(style), .. } if style != "json" => {
                return Err(GrammarError(format!("the `style` {style:?} is not supported; use \"json\"")));
            }
            Format::JsonSchema { json_schema, .. } => {
                let label = head.filter(|head| !head.is_empty()).map(|head| format!("the schema after {head:?}"));
                let head = head.map(String::from);
                self.lark.json(Schema { source: json_schema.clone(), label, is_strict: true, head, form: None })
            }
            Format::Regex { pattern } => regex(pattern),
            Format::Grammar { grammar } => self.rule("rule", "", &format!("%lark {{\n{}}}", gbnf::to_lark(grammar)?)),
            Format::AnyText { excludes } => {
                let text = self.text(excludes);
                return self.last_text(&text, then);
            }
            Format::Sequence { elements } => {
                let part = |(index, element)| {
                    let then = if index + 1 == elements.len() { then } else { Then::AnotherFormat };
                    self.format(element, head.filter(|_| index == 0), then)
                };
                return group(elements.iter().enumerate().map(part), " ", "elements");
            }
            Format::Or { elements } => {
                return group(elements.iter().map(|element| self.format(element, head, then)), " | ", "elements");
            }
            Format::Tag(tag) => self.whole_tag(tag)?,
            Format::TriggeredTags { triggers, excludes, list } => {
                return self.triggered(triggers, excludes, list, then);
            }
            Format::TagsWithSeparator { separator, list } => {
                let tag = group(list.tags.iter().map(|tag| self.whole_tag(tag)), " | ", "tags")?;
                let more = format!("({} {tag})*", self.literal(separator)?);
                let more = if list.stop_after_first { "" } else { &more };
                format!("({tag} {more}){}", if list.at_least_one { "" } else { "?" })
            }
        };
        self.followed(body, then)
    }

    fn followed(&self, body: String, then: Then) -> Result<String, GrammarError> {
        Ok(if let Then::End(end) = then { format!("{body} {}", self.literal(end)?) } else { body })
    }

    fn whole_tag(&mut self, tag: &Tag) -> Result<String, GrammarError> {
        Ok(format!("{} {}", self.literal(&tag.begin)?, self.rest_of_tag(tag)?))
    }

    /// A rule for all that follows a tag's `begin`.
    fn rest_of_tag(&mut self, tag: &Tag) -> Result<String, GrammarError> {
        let head = Some(tag.begin.as_str()).filter(|begin| !begin.is_empty());
        let rest = self.format(&tag.content, head, Then::End(&tag.end))?;
        Ok(self.rule("rule", "", &rest))
    }

    fn triggered(
        &mut self,
        triggers: &[String],
        excludes: &[String],
        list: &TagList,
        then: Then,
    ) -> Result<String, GrammarError> {
        let text = self.text(excludes);
        let (mut at_once, mut after_text) = (Vec::new(), Vec::new());
        for tag in &list.tags {
            let trigger =
                triggers.iter().filter(|it| !it.is_empty() && tag.begin.starts_with(*it)).min_by_key(|it| it.len());
            let trigger = trigger.ok_or_else(|| GrammarError(format!("no trigger begins the tag {:?}", tag.begin)))?;
            let rest = self.rest_of_tag(tag)?;
            at_once.push(Ok(format!("{} {rest}", self.literal(&tag.begin)?)));
            after_text.push(Ok(format!("{} {rest}", self.text_until(&text, &tag.begin, trigger.len())?)));
        }
        let at_once = group(at_once.into_iter(), " | ", "tags")?;
        let after_text = group(after_text.into_iter(), " | ", "tags")?;
        Ok(match (list.at_least_one, list.stop_after_first) {
            (true, true) => self.followed(at_once, then)?,
            (true, false) => format!("{at_once} {after_text}* {}", self.last_text(&text, then)?),
            (false, true) => format!("({} | {})", self.followed(after_text, then)?, self.last_text(&text, then)?),
            (false, false) => format!("{after_text}* {}", self.last_text(&text, then)?),
        })
    }

    /// A terminal for any text that holds none of `excludes`.
    fn text(&mut self, excludes: &[String]) -> String {
        const ANY: &str = "/(?s:.*)/";
        let lacks: String = excludes.iter().map(|word| format!(" & ~({ANY} {} {ANY})", json!(word))).collect();
        self.rule("TEXT", "", &format!("{ANY}{lacks}"))
    }

    fn last_text(&mut self, text: &str, then: Then) -> Result<String, GrammarError> {
        match then {
            Then::Nothing | Then::End("") => Ok(text.into()),
            Then::End(end) => self.text_until(text, end, end.len()),
            Then::AnotherFormat => {
                Err(GrammarError("free text must end the reply, or lie in a tag with an `end`".into()))
            }
        }
    }

    /// Free text and then `marker`, whose first `trigger` bytes end the text however the model spells them.
    fn text_until(&mut self, text: &str, marker: &str, trigger: usize) -> Result<String, GrammarError> {
        let (trigger, rest) = marker.split_at(trigger);
        let until = |writer: &mut Self, end: &str| writer.rule("until", "[lazy]", &format!("{text} {}", json!(end)));
        let spelled = format!("{} {}", until(self, trigger), self.literal(rest)?);
        // A special token is no text, so it ends the text by itself.
        Ok(match self.special_tokens(marker)?.first() {
            Some(&(start, _)) if start < trigger.len() => {
                let before = self.rule("TEXT", "", &format!("{text} {}", json!(marker[..start])));
                format!("({spelled} | {before} {})", self.literal(&marker[start..])?)
            }
            _ => spelled,
        })
    }

    /// Fixed text, in which a special token stands for itself.
    fn literal(&self, text: &str) -> Result<String, GrammarError> {
        let (mut lark, mut done) = (String::new(), 0);
        for (start, token) in self.special_tokens(text)? {
            lark += &format!("{} <[{token}]> ", json!(text[done..start]));
            done = start + self.tokenizer.bytes(token).len();
        }
        Ok(lark + &json!(text[done..]).to_string())
    }

    /// The special tokens in a text, each with its place.
    fn special_tokens(&self, text: &str) -> Result<Vec<(usize, u32)>, GrammarError> {
        let tokens = self.tokenizer.encode(text, false).map_err(GrammarError::new)?;
        let mut done = 0;
        let place = |token| {
            let spelling = self.tokenizer.text(token);
            let start = done + text[done..].find(&*spelling)?;
            done = start + spelling.len();
            Some((start, token))
        };
        Ok(tokens.into_iter().filter(|&token| self.tokenizer.is_special(token)).filter_map(place).collect())
    }

    /// Defines a rule with a new name, and gives that.
    fn rule(&mut self, stem: &str, attributes: &str, body: &str) -> String {
        self.rules += 1;
        let name = format!("{stem}_{}", self.rules);
        self.lark.define(&format!("{name}{attributes}"), body);
        name
    }
}

fn group(
    parts: impl Iterator<Item = Result<String, GrammarError>>,
    joint: &str,
    field: &str,
) -> Result<String, GrammarError> {
    let parts: Vec<_> = parts.collect::<Result<_, _>>()?;
    if parts.is_empty() {
        return Err(GrammarError(format!("`{field}` is empty")));
    }
    Ok(format!("({})", parts.join(joint)))
}
