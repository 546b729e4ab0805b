//! Keeps the spellings of control tokens in a client's text from becoming those tokens.
//!
//! Each such spelling gets a [`BREAK`] after its first character, before the template adds the real ones. The
//! tokenizer looks for control tokens first and drops the breaks after, so the text is tokenised as any other.

use aho_corasick::{AhoCorasick, BuildError};
use serde_json::Value;

use crate::chat::Chat;

/// One of the code points that Unicode sets aside for a program's own use.
pub(crate) const BREAK: char = '\u{fdd0}';

pub(crate) struct ControlTokens(AhoCorasick);

impl ControlTokens {
    /// Takes every added token, since DeepSeek does not mark those of its turns as special.
    pub(crate) fn new(added: impl Iterator<Item = String>) -> Result<Self, BuildError> {
        AhoCorasick::new(added.filter(|token| token.trim().chars().count() > 1)).map(Self)
    }

    /// An assistant's own text is left alone, as it may hold the tags of its reasoning.
    pub(crate) fn escape_chat(&self, chat: &mut Chat) {
        for message in &mut chat.messages {
            let content = (message.role != "assistant").then_some(&mut message.content);
            let calls =
                message.tool_calls.iter_mut().flat_map(|call| [&mut call.id, &mut call.name, &mut call.arguments]);
            let texts = content.into_iter().chain(&mut message.name).chain(&mut message.tool_call_id).chain(calls);
            texts.for_each(|text| self.escape(text));
        }
        for tool in &mut chat.tools {
            tool.description.iter_mut().for_each(|text| self.escape(text));
            tool.parameters.iter_mut().for_each(|schema| self.escape_object(schema));
        }
        self.escape_object(&mut chat.variables);
    }

    fn escape_object(&self, object: &mut serde_json::Map<String, Value>) {
        for (mut key, mut value) in std::mem::take(object) {
            self.escape(&mut key);
            self.escape_value(&mut value);
            object.insert(key, value);
        }
    }

    fn escape_value(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.escape(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape_value(item)),
            Value::Object(object) => self.escape_object(object),
            _ => {}
        }
    }

    fn escape(&self, text: &mut String) {
        let found = self.0.find_overlapping_iter(text.as_str());
        let mut breaks: Vec<_> = found.map(|found| text.ceil_char_boundary(found.start() + 1)).collect();
        if breaks.is_empty() {
            return;
        }
        breaks.sort_unstable();
        let mut escaped = String::new();
        let mut copied = 0;
        for place in breaks {
            escaped += &text[copied..place];
            escaped.push(BREAK);
            copied = place;
        }
        *text = escaped + &text[copied..];
    }
}
