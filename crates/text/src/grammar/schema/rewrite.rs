//! Restates keywords that llguidance lacks by those that it has.
//!
//! The result allows no instance that the original forbids. What cannot be restated stays, for llguidance to refuse.
//! No subschema moves, so every `$ref` still finds its own.

use std::collections::HashSet;

use serde_json::{Number, Value, json};

use super::strings::{self, Format};
use crate::json_schema::tree::{self, Node};

/// llguidance reads a bound as an `f64` and then spells it as an `i64`. This is the largest that is both.
const MAX_BOUND: f64 = i64::MAX as f64 - 1024.0;
/// From here on, adding one to an `f64` may not change it.
const MAX_EXACT_INTEGER: f64 = (1u64 << 53) as f64;

/// One `$ref` can give many objects the same long list of keys, so the patterns written for keys have a limit.
pub(super) const MAX_KEY_PATTERN_BYTES: usize = 1 << 20;

/// `copy` is the copy of `original`, a subschema of `root`. `room` is what is left of [`MAX_KEY_PATTERN_BYTES`].
pub(super) fn rewrite(root: &Node, original: &Node, copy: &mut Node, room: &mut usize) {
    // llguidance takes these notes for restrictions, which it cannot have beside a recursive `$ref`.
    copy.retain(|keyword, _| keyword != "discriminator" && keyword != "deprecated");
    format(original, copy);
    pattern(original, copy);
    huge_bounds(copy);
    narrow_range(copy);
    if let Some(names) = original.get("propertyNames").and_then(|names| property_names(root, original, names, room)) {
        copy.shift_remove("propertyNames");
        demand(copy, names);
    }
    if original.get("not").is_some_and(|excluded| *excluded == json!({}) || *excluded == true) {
        copy.shift_remove("not");
        demand(copy, false.into());
    }
}

/// Adds a subschema that an instance must fit too.
pub(super) fn demand(node: &mut Node, also: Value) {
    if also != true
        && let Value::Array(all) = node.entry("allOf").or_insert(json!([]))
    {
        all.push(also);
    }
}

fn format(original: &Node, copy: &mut Node) {
    let Some(name) = original.get("format").and_then(Value::as_str) else { return };
    let has_pattern = original.contains_key("pattern")
        || tree::listed(original, "allOf").iter().any(|part| part.get("pattern").is_some());
    match strings::format(name, has_pattern || tree::constants(original).is_some()) {
        Format::Kept => return,
        Format::Dropped => {}
        Format::Pattern(pattern) => drop(copy.insert("pattern".into(), pattern.into())),
    }
    copy.shift_remove("format");
}

fn pattern(original: &Node, copy: &mut Node) {
    let Some(pattern) = original.get("pattern").and_then(Value::as_str) else { return };
    let mut patterns = strings::without_look_ahead(pattern);
    copy.extend(patterns.pop().map(|last| ("pattern".into(), last.into())));
    patterns.into_iter().for_each(|pattern| demand(copy, json!({"pattern": pattern})));
}

/// Moves a huge bound, such as an int64's or a float's, inwards to the next that llguidance reads exactly.
fn huge_bounds(node: &mut Node) {
    let lower = [("minimum", false), ("exclusiveMinimum", true)].map(|(keyword, open)| (keyword, open, -1.0));
    let upper = [("maximum", false), ("exclusiveMaximum", true)].map(|(keyword, open)| (keyword, open, 1.0));
    for (keyword, is_exclusive, outwards) in lower.into_iter().chain(upper) {
        let Some(Value::Number(number)) = node.get(keyword) else { continue };
        let Some(bound) = number.as_f64().filter(|bound| bound.abs() >= MAX_EXACT_INTEGER) else { continue };
        let reach = bound * outwards;
        let reach = if is_exclusive || is_rounded(number) { reach.next_down() } else { reach };
        node[keyword] = (reach.min(MAX_BOUND) * outwards).into();
    }
}

/// Between two bounds with the same whole part, llguidance lets in the whole number although it is excluded.
fn narrow_range(node: &mut Node) {
    const HAIR: f64 = 1e-9;
    let bound = |node: &Node, keywords: [&str; 2]| keywords.iter().find_map(|keyword| node.get(*keyword)?.as_f64());
    let (lower, upper) = (["exclusiveMinimum", "minimum"], ["exclusiveMaximum", "maximum"]);
    let (Some(least), Some(most)) = (bound(node, lower), bound(node, upper)) else { return };
    let (keyword, nearer_zero, inwards) = if most > 0.0 { (lower[0], least, 1.0) } else { (upper[0], most, -1.0) };
    if node.get(keyword).is_some_and(Value::is_number)
        && nearer_zero.fract() == 0.0
        && (0.0..1.0).contains(&(most - least))
    {
        node[keyword] = (nearer_zero + inwards * HAIR.min((most - least) / 1024.0)).into();
    }
}

/// Whether this is an integer that llguidance would take for another.
pub(super) fn is_rounded(number: &Number) -> bool {
    number.as_i128().is_some_and(|integer| integer as f64 as i128 != integer || (integer as f64).abs() > MAX_BOUND)
}

/// A schema that holds an object's keys to `names`, as `z.record` and a `dict` with typed keys ask.
fn property_names(root: &Node, object: &Node, names: &Value, room: &mut usize) -> Option<Value> {
    const READ: [&str; 7] = ["type", "const", "enum", "pattern", "format", "minLength", "maxLength"];
    const NOTES: [&str; 5] = ["title", "description", "default", "examples", "$comment"];
    let Value::Object(names) = names else { return (*names == true).then_some(true.into()) };
    let names = tree::referent(root, names).filter(|_| names.len() == 1).unwrap_or(names);
    if *room == 0
        || !names.keys().all(|keyword| READ.contains(&keyword.as_str()) || NOTES.contains(&keyword.as_str()))
        || names.get("type").is_some_and(|kind| kind != "string")
    {
        return None;
    }
    let mut patterns = Vec::new();
    if let Some(constants) = tree::constants(names) {
        let words: Vec<_> = constants.iter().map(|word| word.as_str().map(strings::escape)).collect::<Option<_>>()?;
        patterns.push(format!("^(?:{})$", words.join("|")));
    }
    match (names.get("pattern"), names.get("format")) {
        (Some(pattern), _) => patterns.extend(strings::without_look_ahead(pattern.as_str()?)),
        (None, Some(format)) => patterns.push(strings::pattern_of(format.as_str()?)?),
        (None, None) => {}
    }
    if names.contains_key("minLength") || names.contains_key("maxLength") {
        let length = |keyword| names.get(keyword).map(Value::to_string);
        let (least, most) = (length("minLength").unwrap_or("0".into()), length("maxLength").unwrap_or_default());
        patterns.push(format!("^(?s:.){{{least},{most}}}$"));
    }
    *room = room.saturating_sub(patterns.iter().map(String::len).sum());
    let [pattern] = patterns.as_slice() else { return patterns.is_empty().then_some(true.into()) };
    let mut keys = json!({"patternProperties": {pattern: true}, "additionalProperties": false});
    // With no name left for the pattern, llguidance would allow a comma after which no key can come.
    let required: HashSet<_> = tree::listed(object, "required").iter().collect();
    if tree::constants(names).is_some_and(|names| names.iter().all(|name| required.contains(name))) {
        keys["maxProperties"] = required.len().into();
    }
    Some(keys)
}
