//! Bounds the work of compiling a grammar, which cannot be interrupted once it has begun.

use serde_json::{Map, Value};

use super::lark::Lark;
use super::{Answer, GrammarError};

const MAX_PARTS: usize = 20_000;
/// llguidance's time grows with the square of an object's properties.
pub(super) const MAX_PROPERTIES: usize = 1000;
/// With `minProperties` or `maxProperties`, llguidance's time grows with the cube of an object's properties.
const MAX_COUNTED_PROPERTIES: usize = 100;

/// The most that llguidance can recurse on `lark`, which was written from this answer and any tools.
pub(super) fn count_parts(lark: &Lark, answer: Option<&Answer>) -> Result<usize, GrammarError> {
    let count = |marks: &[u8]| lark.rules.bytes().filter(|byte| marks.contains(byte)).count();
    let of_rules = match answer {
        Some(Answer::Grammar(_) | Answer::StructuralTag(_)) => {
            lark.rules.split_whitespace().count() + count(b"([{?*+|,\"/")
        }
        _ => 0,
    };
    let of_schemas: Result<usize, _> = lark.schemas.iter().map(|schema| values_in(&schema.source)).sum();
    let parts = (of_rules + of_schemas?).max(count(b"([{\n") + lark.schemas.len());
    if parts > MAX_PARTS {
        return Err(GrammarError(format!("has {parts} parts, but the limit is {MAX_PARTS}")));
    }
    Ok(parts)
}

fn values_in(schema: &Map<String, Value>) -> Result<usize, GrammarError> {
    let listed = schema.get("properties").and_then(Value::as_object).map_or(0, Map::len);
    let properties = schema.get("required").and_then(Value::as_array).map_or(0, Vec::len).max(listed);
    let is_counted = ["minProperties", "maxProperties"].iter().any(|key| schema.contains_key(*key));
    let limit = if is_counted { MAX_COUNTED_PROPERTIES } else { MAX_PROPERTIES };
    if properties > limit {
        return Err(GrammarError(format!("has an object of {properties} properties, but the limit is {limit}")));
    }
    schema.values().map(values).sum()
}

fn values(value: &Value) -> Result<usize, GrammarError> {
    Ok(1 + match value {
        Value::Object(fields) => values_in(fields)?,
        Value::Array(items) => items.iter().map(values).sum::<Result<_, _>>()?,
        _ => 0,
    })
}
