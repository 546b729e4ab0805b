//! Turns a call's parameter elements into a JSON object as they arrive.
//!
//! Such elements escape nothing. A value whose element does not mark its type takes that from the tool's schema.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::scan::{Cursor, Halt, partial_suffix};
use crate::dialect::{ParameterTags, TypeMarks};
use crate::json_schema::JsonTypes;
use crate::json_schema::tree::Node;

/// The schema of each tool that a reply may call.
#[derive(Clone, Debug, Default)]
pub struct ToolSchemas(pub(crate) Arc<HashMap<String, Arc<Node>>>);

#[derive(Clone, Copy, PartialEq)]
enum ValueKind {
    String,
    Json,
    /// The text will tell which of these types it has.
    OneOf(JsonTypes),
}

pub(super) struct ParameterReader {
    tags: &'static ParameterTags,
    schema: Arc<Node>,
    has_parameters: bool,
    /// What the open value is.
    open: Option<ValueKind>,
    /// The open value so far. One that can only be a string is passed on instead.
    value: String,
}

impl ParameterReader {
    pub(super) fn new(tags: &'static ParameterTags, schemas: &ToolSchemas, tool: &str) -> Self {
        let schema = schemas.0.get(tool).cloned().unwrap_or_default();
        Self { tags, schema, has_parameters: false, open: None, value: String::new() }
    }

    /// Moves what is certain from `text` to `json`, which lacks the opening brace. True once the object is closed.
    pub(super) fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        loop {
            let step = match self.open {
                Some(kind) => self.read_value(kind, false, text, json),
                None => self.read_key(text, json),
            };
            match step {
                Ok(()) => {}
                Err(Halt::Incomplete) => return false,
                Err(Halt::Mismatch) => {
                    json.push('}');
                    return true;
                }
            }
        }
    }

    /// The last of the JSON. Arguments that were cut short stay open, so that no client takes them for whole.
    pub(super) fn finish(&mut self, mut text: &str, ended_turn: bool) -> String {
        let mut json = String::new();
        if let Some(kind) = self.open
            && self.read_value(kind, true, &mut text, &mut json).is_err()
        {
            let quote = if kind == ValueKind::String { "" } else { "\"" };
            return json + quote + &escape(&(std::mem::take(&mut self.value) + text));
        }
        json + if ended_turn && text.trim().is_empty() { "}" } else { "" }
    }

    fn read_key(&mut self, text: &mut &str, json: &mut String) -> Result<(), Halt> {
        let ParameterTags { before_key, after_key, marks, before_value, padding, .. } = self.tags;
        *text = text.trim_start();
        let mut cursor = Cursor(text);
        cursor.one_of(&[before_key])?;
        let key = cursor.key_before(after_key)?;
        let marked = marks.map_or(Ok(None), |marks| read_mark(marks, &mut cursor))?;
        if !before_value.is_empty() {
            cursor.one_of(&[before_value.trim()])?;
        }
        if cursor.0.len() < padding.len() {
            return Err(Halt::Incomplete);
        }
        *text = cursor.0.strip_prefix(padding).unwrap_or(cursor.0);

        let kind = marked.unwrap_or_else(|| match JsonTypes::of_property(&self.schema, key) {
            JsonTypes::STRING => ValueKind::String,
            types => ValueKind::OneOf(types),
        });
        let comma = if std::mem::replace(&mut self.has_parameters, true) { ", " } else { "" };
        json.extend([comma, "\"", &escape(key), "\": ", if kind == ValueKind::String { "\"" } else { "" }]);
        self.open = Some(kind);
        Ok(())
    }

    fn read_value(&mut self, kind: ValueKind, is_last: bool, text: &mut &str, json: &mut String) -> Result<(), Halt> {
        let ParameterTags { end_tag, padding, .. } = self.tags;
        // An end tag that no other tag follows is part of the value.
        let mut sequels = text
            .match_indices(end_tag)
            .map(|(start, _)| (start, Cursor(&text[start + end_tag.len()..]).is_at_parameter_or_end(self.tags)));
        let end = sequels.find(|(_, sequel)| !matches!(sequel, Err(Halt::Mismatch)));
        let start = end.as_ref().map_or(text.len() - partial_suffix(text, end_tag), |(start, _)| *start);
        let certain = text[..start].strip_suffix(padding).unwrap_or(&text[..start]);
        if kind == ValueKind::String {
            *json += &escape(certain);
        } else {
            self.value += certain;
        }
        if !end.is_some_and(|(_, sequel)| sequel.is_ok() || is_last) {
            *text = &text[certain.len()..];
            return Err(Halt::Incomplete);
        }
        *text = &text[start + end_tag.len()..];
        *json += &if kind == ValueKind::String { "\"".into() } else { typed(&std::mem::take(&mut self.value), kind) };
        self.open = None;
        Ok(())
    }
}

/// Gives none if the model left the mark out.
fn read_mark(marks: TypeMarks, cursor: &mut Cursor) -> Result<Option<ValueKind>, Halt> {
    for (mark, kind) in [(marks.string, ValueKind::String), (marks.json, ValueKind::Json)] {
        match cursor.one_of(&[mark.trim_start()]) {
            Err(Halt::Mismatch) => {}
            read => return read.map(|()| Some(kind)),
        }
    }
    Ok(None)
}

/// A value's JSON. Text that is no JSON is a string whatever the schema says, for the client to refuse.
fn typed(text: &str, kind: ValueKind) -> String {
    // Qwen3-Coder's template prints these as Python does.
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        json => json,
    };
    let is_meant = |value: &Value| {
        let ValueKind::OneOf(types) = kind else { return true };
        let may_be_string = types.has(JsonTypes::STRING) || types == JsonTypes::NONE;
        !value.is_string() && (types.has(JsonTypes::of_value(value)) || !may_be_string)
    };
    match serde_json::from_str::<Value>(json) {
        Ok(value) if is_meant(&value) => json.into(),
        _ => Value::from(text).to_string(),
    }
}

/// The text as it stands between a JSON string's quotes.
fn escape(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
