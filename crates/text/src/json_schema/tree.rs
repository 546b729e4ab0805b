//! Walks and edits the subschemas of a JSON schema. A subschema is known by its address in the original.

use std::ptr;

use serde_json::{Map, Value};

pub(crate) type Node = Map<String, Value>;

/// Keywords whose value maps names to subschemas.
const BY_NAME: [&str; 5] = ["properties", "patternProperties", "dependentSchemas", "$defs", "definitions"];
/// Keywords whose value is an instance. Any other may hold subschemas, since a `$ref` can point anywhere.
const INSTANCES: [&str; 4] = ["const", "enum", "default", "examples"];

/// Each subschema directly below `node`, with its keyword and its name or index under that.
fn children(node: &Node) -> impl Iterator<Item = (&str, Option<String>, &Node)> {
    let keywords = node.iter().filter(|(keyword, _)| !INSTANCES.contains(&keyword.as_str()));
    keywords.flat_map(|(keyword, value)| {
        let members: Vec<_> = match value {
            Value::Object(named) if BY_NAME.contains(&keyword.as_str()) => {
                named.iter().map(|(name, member)| (Some(name.clone()), member)).collect()
            }
            Value::Array(list) => {
                list.iter().zip(0..).map(|(member, index)| (Some(index.to_string()), member)).collect()
            }
            _ => vec![(None, value)],
        };
        members.into_iter().filter_map(|(name, member)| Some((keyword.as_str(), name, member.as_object()?)))
    })
}

/// The root and all its subschemas, parents first.
pub(crate) fn nodes(root: &Node) -> Vec<&Node> {
    std::iter::once(root).chain(children(root).flat_map(|(_, _, child)| nodes(child))).collect()
}

/// A copy of the schema, in which `change` has had each subschema's original and its copy.
pub(crate) fn edit(root: &Node, mut change: impl FnMut(&Node, &mut Node)) -> Node {
    fn descend(original: &Node, copy: &mut Node, change: &mut impl FnMut(&Node, &mut Node)) {
        for (keyword, name, child) in children(original) {
            let member = match (&mut copy[keyword], name) {
                (Value::Array(list), Some(index)) => index.parse().ok().and_then(|index: usize| list.get_mut(index)),
                (named, Some(name)) => named.get_mut(name),
                (only, None) => Some(only),
            };
            if let Some(Value::Object(member)) = member {
                descend(child, member, change);
            }
        }
        change(original, copy);
    }
    let mut copy = root.clone();
    descend(root, &mut copy, &mut change);
    copy
}

/// Where a subschema lies, as a `$ref` would say it.
pub(crate) fn path(root: &Node, target: &Node) -> String {
    fn below(node: &Node, target: &Node) -> Option<String> {
        if ptr::eq(node, target) {
            return Some(String::new());
        }
        children(node).find_map(|(keyword, name, child)| {
            let rest = below(child, target)?;
            let step = |name: &str| format!("/{}", name.replace('~', "~0").replace('/', "~1"));
            Some(step(keyword) + &name.as_deref().map(step).unwrap_or_default() + &rest)
        })
    }
    format!("#{}", below(root, target).unwrap_or_default())
}

/// What the node's `$ref` points to, if that is a path from the root to an object.
pub(crate) fn referent<'a>(root: &'a Node, node: &Node) -> Option<&'a Node> {
    let pointer = node.get("$ref")?.as_str()?.strip_prefix('#')?;
    if pointer.is_empty() {
        return Some(root);
    }
    let pointer = pointer.strip_prefix('/')?;
    let (keyword, rest) = pointer.split_at(pointer.find('/').unwrap_or(pointer.len()));
    root.get(keyword)?.pointer(rest)?.as_object()
}

/// The subschemas that a keyword such as `anyOf` lists.
pub(crate) fn listed<'a>(node: &'a Node, keyword: &str) -> &'a [Value] {
    node.get(keyword).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// The values that `const` or `enum` allows.
pub(crate) fn constants(node: &Node) -> Option<&[Value]> {
    node.get("const").map(std::slice::from_ref).or_else(|| Some(node.get("enum")?.as_array()?))
}

/// The one or several values of `type`.
pub(crate) fn type_names(node: &Node) -> &[Value] {
    match node.get("type") {
        Some(Value::Array(names)) => names,
        name => name.map_or(&[], std::slice::from_ref),
    }
}
