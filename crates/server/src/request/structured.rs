//! The ways to ask for structured output, which all come to one [`Answer`].

use octavo_text::Answer;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{Context, JsonObject, check_size};
use crate::error::{ApiError, Result};

/// OpenAI's `response_format`. The Responses and Messages APIs put `schema` beside `type`.
#[derive(Deserialize, ToSchema)]
pub(crate) struct OutputFormat {
    r#type: FormatKind,
    json_schema: Option<NamedSchema>,
    #[schema(value_type = Option<Object>)]
    schema: Option<JsonObject>,
    /// A structural tag has `format`, or else `structures` and `triggers`.
    format: Option<Value>,
    structures: Option<Value>,
    triggers: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum FormatKind {
    Text,
    JsonObject,
    JsonSchema,
    StructuralTag,
}

#[derive(Deserialize, ToSchema)]
struct NamedSchema {
    #[schema(value_type = Object)]
    schema: JsonObject,
}

/// vLLM's fields. The `guided_` ones are its older names.
#[derive(Deserialize, ToSchema)]
pub(crate) struct StructuredFields {
    structured_outputs: Option<StructuredOutputs>,
    guided_json: Option<Schema>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
    structural_tag: Option<Schema>,
}

/// Give one of these.
#[derive(Default, Deserialize, ToSchema)]
struct StructuredOutputs {
    json: Option<Schema>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    /// In Lark's notation or in GBNF.
    grammar: Option<String>,
    structural_tag: Option<Schema>,
    /// Not supported.
    whitespace_pattern: Option<String>,
    /// Not supported in a request; see `--structured-outputs-config`.
    disable_any_whitespace: Option<bool>,
    /// Not supported.
    disable_additional_properties: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a JSON object, or a string that holds one")]
enum Schema {
    #[schema(value_type = Object)]
    Object(JsonObject),
    Text(String),
}

impl StructuredFields {
    /// The one answer that a request asks for, here or in its route's own field, with that field's name.
    pub(crate) fn answer(
        self,
        context: &Context,
        field: &'static str,
        format: Option<OutputFormat>,
    ) -> Result<Option<(&'static str, Answer)>> {
        let has_outputs = self.structured_outputs.is_some();
        let outputs = self.structured_outputs.unwrap_or_default();
        let switches = [outputs.disable_any_whitespace, outputs.disable_additional_properties];
        if outputs.whitespace_pattern.is_some() || switches.contains(&Some(true)) {
            let problem = "whitespace_pattern and the disable_ options are not supported; leave them out";
            return Err(ApiError::invalid("structured_outputs", problem));
        }
        let StructuredOutputs { json, json_object, regex, choice, grammar, structural_tag, .. } = outputs;
        let asked = [
            ("structured_outputs.json", json.map(|schema| schema.object().map(Answer::Json))),
            ("structured_outputs.json_object", json_object.filter(|&wanted| wanted).map(|_| Ok(any_object()))),
            ("structured_outputs.regex", regex.map(Answer::Regex).map(Ok)),
            ("structured_outputs.choice", choice.map(Answer::Choice).map(Ok)),
            ("structured_outputs.grammar", grammar.map(Answer::Grammar).map(Ok)),
            ("structured_outputs.structural_tag", structural_tag.map(|tag| tag.object().map(Answer::StructuralTag))),
            ("guided_json", self.guided_json.map(|schema| schema.object().map(Answer::Json))),
            ("guided_regex", self.guided_regex.map(Answer::Regex).map(Ok)),
            ("guided_choice", self.guided_choice.map(Answer::Choice).map(Ok)),
            ("guided_grammar", self.guided_grammar.map(Answer::Grammar).map(Ok)),
            ("structural_tag", self.structural_tag.map(|tag| tag.object().map(Answer::StructuralTag))),
            (field, format.and_then(OutputFormat::answer)),
        ];
        let mut asked = asked.into_iter().filter_map(|(field, answer)| Some((field, answer?)));
        let first = asked.next();
        if has_outputs && !first.as_ref().is_some_and(|(field, _)| field.starts_with("structured_outputs")) {
            return Err(ApiError::invalid(
                "structured_outputs",
                "needs json, json_object, regex, choice, grammar or structural_tag",
            ));
        }
        let Some((field, answer)) = first else { return Ok(None) };
        if let Some((other, _)) = asked.next() {
            return Err(ApiError::invalid(other, format!("cannot be combined with {field}")));
        }
        let answer = answer.map_err(|problem| ApiError::invalid(field, problem))?;
        let bytes = match &answer {
            Answer::Json(object) | Answer::StructuralTag(object) => {
                serde_json::to_string(object).map_err(ApiError::internal)?.len()
            }
            Answer::Regex(text) | Answer::Grammar(text) => text.len(),
            Answer::Choice(choices) if choices.is_empty() => return Err(ApiError::invalid(field, "is empty")),
            Answer::Choice(choices) => choices.iter().map(|choice| choice.len() + 1).sum(),
        };
        check_size(field, bytes, "bytes", context.limits().schema_bytes, "--max-schema-bytes")?;
        Ok(Some((field, answer)))
    }
}

impl OutputFormat {
    fn answer(self) -> Option<Result<Answer, String>> {
        let schema = self.json_schema.map(|named| named.schema).or(self.schema);
        match self.r#type {
            FormatKind::Text => None,
            FormatKind::JsonObject => Some(Ok(any_object())),
            FormatKind::JsonSchema => Some(schema.map(Answer::Json).ok_or("has type json_schema but no schema".into())),
            FormatKind::StructuralTag => {
                let fields = [("format", self.format), ("structures", self.structures), ("triggers", self.triggers)];
                let given = fields.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
                Some(Ok(Answer::StructuralTag(given.collect())))
            }
        }
    }
}

impl Schema {
    fn object(self) -> Result<JsonObject, String> {
        match self {
            Self::Object(object) => Ok(object),
            Self::Text(text) => serde_json::from_str(&text).map_err(|error| error.to_string()),
        }
    }
}

fn any_object() -> Answer {
    Answer::Json(JsonObject::from_iter([("type".into(), Value::from("object"))]))
}
