//! Follows a JSON value byte by byte, and remembers the items of each open array that must not repeat them.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::Value;

use super::are_equal;
use crate::json_schema::tree::{self, Node};

/// The grammar has checked the syntax, so this only finds where values begin and end.
#[derive(Clone)]
pub(super) struct Scan {
    schema: Arc<Node>,
    open: Vec<Container>,
    lexeme: Lexeme,
    /// The text since the outermost set began, with no whitespace but one space after each number or word.
    pub text: Vec<u8>,
    pub is_done: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Lexeme {
    Between,
    String {
        start: usize,
        is_escaped: bool,
    },
    /// A number, `true`, `false` or `null`.
    Word,
}

#[derive(Clone)]
enum Container {
    /// The key is none until it has been read.
    Object {
        key: Option<Arc<str>>,
    },
    Array {
        index: usize,
        set: Option<Set>,
    },
}

#[derive(Clone)]
struct Set {
    /// Where the unfinished item begins in the text, if a bracket or a comma has promised one.
    start: Option<usize>,
    items: Vec<Arc<(Vec<u8>, Value)>>,
}

impl Scan {
    pub(super) fn new(schema: Arc<Node>) -> Self {
        Self { schema, open: Vec::new(), lexeme: Lexeme::Between, text: Vec::new(), is_done: false }
    }

    /// False if the byte completes an item that its set has already.
    pub(super) fn push(&mut self, byte: u8) -> bool {
        match self.lexeme {
            Lexeme::String { start, is_escaped } => {
                self.text.push(byte);
                if byte == b'"' && !is_escaped {
                    self.lexeme = Lexeme::Between;
                    return self.end_string(start);
                }
                self.lexeme = Lexeme::String { start, is_escaped: byte == b'\\' && !is_escaped };
                true
            }
            Lexeme::Word if !byte.is_ascii_whitespace() && !b",]}".contains(&byte) => {
                self.text.push(byte);
                true
            }
            Lexeme::Word => {
                self.text.push(b' ');
                self.lexeme = Lexeme::Between;
                self.end_value() && self.push(byte)
            }
            Lexeme::Between => self.is_done || byte.is_ascii_whitespace() || self.begin(byte),
        }
    }

    fn begin(&mut self, byte: u8) -> bool {
        if !self.is_in_set() {
            self.text.clear();
        }
        self.text.push(byte);
        let end = self.text.len();
        match (byte, self.open.last_mut()) {
            (b'{', _) => self.open.push(Container::Object { key: None }),
            (b'[', _) => {
                let set = self.next_is_set().then(|| Set { start: Some(end), items: Vec::new() });
                self.open.push(Container::Array { index: 0, set });
            }
            (_, None) => self.is_done = true,
            (b'}' | b']', _) => {
                self.open.pop();
                return self.end_value();
            }
            (b',', Some(Container::Object { key })) => *key = None,
            (b',', Some(Container::Array { index, set })) => {
                *index += 1;
                set.iter_mut().for_each(|set| set.start = Some(end));
            }
            (b':', _) => {}
            (b'"', _) => self.lexeme = Lexeme::String { start: end - 1, is_escaped: false },
            _ => self.lexeme = Lexeme::Word,
        }
        true
    }

    fn end_string(&mut self, start: usize) -> bool {
        let Some(Container::Object { key: key @ None }) = self.open.last_mut() else { return self.end_value() };
        *key = Some(serde_json::from_slice::<String>(&self.text[start..]).unwrap_or_default().into());
        true
    }

    fn end_value(&mut self) -> bool {
        self.is_done = self.open.is_empty();
        let Some(Container::Array { set: Some(set), .. }) = self.open.last_mut() else { return true };
        let Some(text) = set.start.take().map(|start| &self.text[start..]) else { return true };
        // A number too large for an `f64` does not parse, and is compared as text.
        let value = serde_json::from_slice(text).unwrap_or_else(|_| String::from_utf8_lossy(text).into());
        let is_new = !set.items.iter().any(|item| are_equal(&item.1, &value));
        set.items.push(Arc::new((text.to_vec(), value)));
        is_new
    }

    fn sets(&self) -> impl Iterator<Item = &Set> {
        self.open.iter().filter_map(|container| match container {
            Container::Array { set, .. } => set.as_ref(),
            Container::Object { .. } => None,
        })
    }

    pub(super) fn is_in_set(&self) -> bool {
        self.sets().next().is_some()
    }

    pub(super) fn is_in_string(&self) -> bool {
        matches!(self.lexeme, Lexeme::String { .. })
    }

    /// Each text that would make an unfinished item the same as an earlier one.
    pub(super) fn repeats(&self) -> impl Iterator<Item = &[u8]> {
        self.sets().filter_map(|set| Some((set, &self.text[set.start?..]))).flat_map(|(set, begun)| {
            // `-0` is `0`, though neither begins the other.
            let number = (self.lexeme == Lexeme::Word).then(|| serde_json::from_slice::<Value>(begun).ok()).flatten();
            set.items.iter().filter_map(move |item| {
                let is_same = number.as_ref().is_some_and(|number| are_equal(number, &item.1));
                if is_same { Some(&[][..]) } else { item.0.strip_prefix(begun) }
            })
        })
    }

    /// Whether any subschema that may apply to the next value asks for unique items.
    fn next_is_set(&self) -> bool {
        let root = &*self.schema;
        let descend =
            |nodes: Vec<_>, container| alternatives(root, nodes.into_iter().flat_map(|node| members(node, container)));
        let nodes = self.open.iter().fold(alternatives(root, [root]), descend);
        nodes.iter().any(|node| node.get("uniqueItems") == Some(&true.into()))
    }
}

/// The subschemas of `node` that may apply to the container's current member.
fn members<'a>(node: &'a Node, container: &Container) -> Vec<&'a Node> {
    let members: Vec<&Value> = match container {
        Container::Object { key } => {
            let named = node.get("properties").and_then(|properties| properties.get(key.as_deref()?));
            let by_pattern =
                node.get("patternProperties").and_then(Value::as_object).into_iter().flat_map(Node::values);
            named.or(node.get("additionalProperties")).into_iter().chain(by_pattern).collect()
        }
        Container::Array { index, .. } => {
            match ["prefixItems", "items"].iter().find_map(|keyword| tree::listed(node, keyword).get(*index)) {
                Some(item) => vec![item],
                None => ["items", "additionalItems"].iter().filter_map(|keyword| node.get(*keyword)).collect(),
            }
        }
    };
    members.into_iter().filter_map(Value::as_object).collect()
}

/// These subschemas, and all that they refer to or combine.
fn alternatives<'a>(root: &'a Node, nodes: impl IntoIterator<Item = &'a Node>) -> Vec<&'a Node> {
    let mut pending = Vec::from_iter(nodes);
    let mut seen = HashSet::new();
    let mut found = Vec::new();
    while let Some(node) = pending.pop() {
        if seen.insert(&raw const *node) {
            let branches = ["allOf", "anyOf", "oneOf"].into_iter().flat_map(|keyword| tree::listed(node, keyword));
            pending.extend(branches.filter_map(Value::as_object).chain(tree::referent(root, node)));
            found.push(node);
        }
    }
    found
}
