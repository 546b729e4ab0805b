//! Finds the keyword that keeps a schema from compiling, since llguidance does not say where its errors lie.

use std::collections::HashSet;

use serde_json::Value;

use crate::json_schema::tree::{self, Node};

/// The keywords that restrict an instance, in groups. Whether one is at fault may depend on earlier groups.
const KEYWORDS: [&str; 4] = [
    "$ref",
    "type required",
    "const enum pattern minLength maxLength minimum exclusiveMinimum maximum exclusiveMaximum multipleOf minItems \
     maxItems uniqueItems contains minContains maxContains unevaluatedItems patternProperties propertyNames \
     unevaluatedProperties dependencies dependentRequired dependentSchemas not if then else $dynamicRef \
     $dynamicAnchor $recursiveRef $recursiveAnchor",
    "format minProperties maxProperties",
];
/// Keywords that only hold subschemas, to which a `$ref` may point. They are suspected only when malformed.
const HOLDERS: &str = "properties additionalProperties items prefixItems additionalItems allOf anyOf oneOf";

pub(super) struct Culprit<'a> {
    pub node: &'a Node,
    pub keyword: &'static str,
    pub reason: String,
}

/// Bisects for the first keyword with which `compile` fails. It fails on the whole of `root`, for `reason`.
pub(super) fn blame<'a>(
    root: &'a Node,
    mut reason: String,
    is_late: &dyn Fn() -> bool,
    compile: impl Fn(&Node) -> Result<(), String>,
) -> Option<Culprit<'a>> {
    let nodes = tree::nodes(root);
    let among = |keywords: &'static str| {
        let present = move |&node: &&'a Node| {
            keywords.split(' ').filter(|keyword| node.contains_key(*keyword)).map(move |keyword| (node, keyword))
        };
        nodes.iter().flat_map(present)
    };
    let malformed = among(HOLDERS).filter(|&(node, keyword)| !holds_schemas(keyword, &node[keyword]));
    let suspects: Vec<_> = malformed.chain(KEYWORDS.into_iter().flat_map(among)).collect();

    // With fewer than `cleared` suspects the schema compiles, and with `failing` it does not.
    let (mut cleared, mut failing) = (0, suspects.len());
    while cleared < failing {
        if is_late() {
            return None;
        }
        let kept = cleared.midpoint(failing);
        match compile(&without(root, &suspects[kept..])) {
            Ok(()) => cleared = kept + 1,
            Err(cause) => (failing, reason) = (kept, cause),
        }
    }
    let (node, keyword) = suspects[failing.checked_sub(1)?];
    Some(Culprit { node, keyword, reason })
}

pub(super) fn without(root: &Node, keywords: &[(&Node, &str)]) -> Node {
    let removed: HashSet<(*const Node, &str)> =
        keywords.iter().map(|&(node, keyword)| (&raw const *node, keyword)).collect();
    tree::edit(root, |original, copy| copy.retain(|keyword, _| !removed.contains(&(&raw const *original, keyword))))
}

fn holds_schemas(keyword: &str, value: &Value) -> bool {
    let is_schema = |value: &Value| value.is_object() || value.is_boolean();
    match (keyword, value) {
        ("properties", _) => value.as_object().is_some_and(|named| named.values().all(is_schema)),
        ("items" | "prefixItems", Value::Array(list)) => list.iter().all(is_schema),
        ("allOf" | "anyOf" | "oneOf", Value::Array(list)) => !list.is_empty() && list.iter().all(is_schema),
        ("items" | "additionalItems" | "additionalProperties", _) => is_schema(value),
        _ => false,
    }
}
