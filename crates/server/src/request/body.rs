//! A JSON body from which several structs each take their own fields.
//!
//! Unlike `#[serde(flatten)]`, this keeps the path to a bad value, and shows which fields nobody took.

use std::collections::BTreeMap;

use octavo_protocol::TokenId;
use serde::de::value::MapDeserializer;
use serde::de::{DeserializeOwned, Error, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::Value;
use serde_json::value::RawValue;

use super::pass_over;
use super::prompt_ids::{PROMPT, WithPromptIds};
use crate::error::{ApiError, Result};

/// Fields that would change the result and that octavo cannot honour, with the values that ask for nothing.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("audio", &[]),
    ("background", &["false"]),
    ("best_of", &["1"]),
    ("chat_template", &[]),
    ("conversation", &[]),
    ("function_call", &["\"none\""]),
    ("functions", &["[]"]),
    ("kv_transfer_params", &["{}"]),
    ("logits_processors", &["[]"]),
    ("logprob_token_ids", &["[]"]),
    ("mcp_servers", &["[]"]),
    ("modalities", &["[\"text\"]"]),
    ("prompt_embeds", &[]),
    ("suffix", &["\"\""]),
    ("top_logprobs", &["0"]),
    ("use_beam_search", &["false"]),
    ("web_search_options", &[]),
];

const VALUE_BYTES: usize = size_of::<Value>();

pub(crate) struct Body<'a> {
    /// The fields not yet taken. Nulls mean "not given", and are left out.
    fields: BTreeMap<String, &'a RawValue>,
    /// What belongs in the list `prompt`, which is then empty among the fields.
    prompt_ids: Option<Vec<TokenId>>,
}

impl<'a> Body<'a> {
    pub(super) fn parse(bytes: &'a [u8], reads_prompt_ids: bool, max_depth: usize, max_bytes: usize) -> Result<Self> {
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            return Err(ApiError::bad_request("the body is in UTF-16; send it in UTF-8"));
        }
        let text = str::from_utf8(bytes).map_err(|error| ApiError::bad_request(format!("the body has {error}")))?;
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let not_an_object = |error| ApiError::bad_request(format!("the body is not a JSON object: {error}"));
        let (mut fields, prompt_ids) = match reads_prompt_ids.then(|| WithPromptIds::parse(text)).flatten() {
            Some(WithPromptIds { fields, ids }) => (fields, ids),
            None => (serde_json::from_str(text).map_err(not_an_object)?, None),
        };
        fields.retain(|_, value| value.get() != "null");
        let mut parsed_bytes = 0;
        for (name, value) in &fields {
            let mut extent = Extent::of(value.get());
            if let Some(ids) = prompt_ids.as_ref().filter(|_| name == PROMPT) {
                extent.bytes += ids.len().saturating_sub(1) * VALUE_BYTES;
            }
            if extent.depth >= max_depth {
                return Err(ApiError::invalid(
                    name,
                    format!("is nested more than {max_depth} deep (--max-json-depth)"),
                ));
            }
            parsed_bytes += extent.bytes;
            if parsed_bytes > max_bytes {
                let problem = format!("has too many values to parse in {max_bytes} bytes, half of --max-prepare-bytes");
                return Err(ApiError::invalid(name, problem));
            }
        }
        Ok(Self { fields, prompt_ids })
    }

    /// Only after [`Call::read_prompt_ids`](super::Call::read_prompt_ids), and only for plain ids.
    pub(crate) fn take_prompt_ids(&mut self) -> Option<Vec<TokenId>> {
        self.prompt_ids.take()
    }

    /// A field that has not been taken, as it was sent.
    pub(crate) fn json_of(&self, field: &str) -> Option<&'a str> {
        self.fields.get(field).map(|value| value.get())
    }

    pub(crate) fn discard(&mut self, field: &str) {
        self.fields.remove(field);
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self) -> Result<T> {
        serde_path_to_error::deserialize(self).map_err(|error| explain("", &error))
    }

    /// Deals with the fields that nobody took.
    pub(crate) fn finish(&mut self) -> Result<()> {
        for (name, value) in std::mem::take(&mut self.fields) {
            let is_value = |text: &&str| value.get().chars().filter(|c| !c.is_whitespace()).eq(text.chars());
            match UNSUPPORTED.iter().find(|(unsupported, _)| *unsupported == name) {
                Some((_, harmless)) if harmless.iter().any(is_value) => {}
                Some(_) => return Err(ApiError::invalid(name, "is not supported; leave it out")),
                None => pass_over("unknown request field", &name),
            }
        }
        Ok(())
    }
}

impl<'a> Deserializer<'a> for &mut Body<'a> {
    type Error = serde_json::Error;

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        let fields = names.iter().filter_map(|&name| Some((name, self.fields.remove(name)?)));
        visitor.visit_map(MapDeserializer::new(fields))
    }

    fn deserialize_any<V: Visitor<'a>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(Error::custom("only a struct can take fields from a body"))
    }

    forward_to_deserialize_any! {
        <W: Visitor<'a>> bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

/// Reads a value that lies at `path` in a request.
pub(crate) fn parse<T: DeserializeOwned>(path: &str, value: Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| explain(path, &error))
}

pub(crate) fn type_of(value: &Value) -> Option<&str> {
    value.get("type")?.as_str()
}

fn explain(outer_path: &str, error: &serde_path_to_error::Error<serde_json::Error>) -> ApiError {
    let message = error.inner().to_string();
    // The position is within the field, where it would mislead.
    let problem = message.rsplit_once(" at line ").map_or(&*message, |(problem, _)| problem);
    let missing = problem.strip_prefix("missing field `").and_then(|name| name.strip_suffix('`'));
    let inner_path = error.path().iter().next().map(|_| error.path().to_string());
    let path = [Some(outer_path), inner_path.as_deref(), missing].into_iter().flatten().filter(|part| !part.is_empty());
    ApiError::invalid(path.collect::<Vec<_>>().join("."), missing.map_or(problem, |_| "is required"))
}

/// What valid JSON will cost to parse.
#[derive(Default)]
struct Extent {
    /// Of its arrays and objects.
    depth: usize,
    /// About what it takes as a `Value`, but for its strings' text.
    bytes: usize,
}

impl Extent {
    fn of(json: &str) -> Self {
        let mut extent = Self::default();
        let mut depth = 0;
        let mut in_string = false;
        let mut escaped = false;
        for byte in json.bytes() {
            match byte {
                _ if escaped => escaped = false,
                b'"' => in_string = !in_string,
                _ if in_string => escaped = byte == b'\\',
                b'[' | b'{' => {
                    depth += 1;
                    extent.depth = extent.depth.max(depth);
                    // A list starts with room for four.
                    extent.bytes += 4 * VALUE_BYTES;
                }
                b']' | b'}' => depth -= 1,
                b',' | b':' => extent.bytes += VALUE_BYTES,
                _ => {}
            }
        }
        extent
    }
}
