//! Which types of value a schema allows.

use std::cell::Cell;
use std::ops::{BitAnd, BitOr};

use serde_json::Value;

use super::tree::{self, Node};

/// A `$ref` can lead in a circle. Past these bounds a subschema allows any type.
const MAX_DEPTH: usize = 32;
const MAX_VISITS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct JsonTypes(u8);

impl JsonTypes {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const STRING: Self = Self(1);
    pub(crate) const NULL: Self = Self(2);
    pub(crate) const TRUE: Self = Self(4);
    pub(crate) const FALSE: Self = Self(8);
    pub(crate) const INTEGER: Self = Self(16);
    pub(crate) const NUMBER: Self = Self(16 | 32);
    pub(crate) const ARRAY: Self = Self(64);
    pub(crate) const OBJECT: Self = Self(128);
    pub(crate) const ANY: Self = Self(u8::MAX);

    /// `schema` is a subschema of `root`.
    pub(crate) fn of(root: &Node, schema: &Value) -> Self {
        Search { root, visits: Cell::new(0) }.value(schema, 0)
    }

    /// The types of one property of the objects that `root` allows.
    pub(crate) fn of_property(root: &Node, key: &str) -> Self {
        let own = |node: &Node| {
            let listed = node.get("properties").and_then(|properties| properties.get(key));
            listed.or(node.get("additionalProperties")).map_or(Self::ANY, |schema| Self::of(root, schema))
        };
        Search { root, visits: Cell::new(0) }.node(root, 0, &own)
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "string" => Self::STRING,
            "null" => Self::NULL,
            "boolean" => Self::TRUE | Self::FALSE,
            "integer" => Self::INTEGER,
            "number" => Self::NUMBER,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            _ => return None,
        })
    }

    pub(crate) fn of_value(value: &Value) -> Self {
        match value {
            Value::String(_) => Self::STRING,
            Value::Null => Self::NULL,
            Value::Bool(true) => Self::TRUE,
            Value::Bool(false) => Self::FALSE,
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => Self::INTEGER,
            Value::Number(_) => Self::NUMBER,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    pub(crate) fn has(self, types: Self) -> bool {
        self & types == types
    }

    /// What a subschema's own keywords allow.
    fn stated_in(node: &Node) -> Self {
        let named = |name: &Value| name.as_str().and_then(Self::named).unwrap_or(Self::ANY);
        let by_name = tree::type_names(node).iter().map(named).reduce(BitOr::bitor);
        let by_constant =
            tree::constants(node).map(|all| all.iter().map(Self::of_value).fold(Self::NONE, BitOr::bitor));
        match node.get("not") {
            Some(excluded) if *excluded == true || excluded.as_object().is_some_and(Node::is_empty) => Self::NONE,
            _ => by_name.unwrap_or(Self::ANY) & by_constant.unwrap_or(Self::ANY),
        }
    }
}

struct Search<'a> {
    root: &'a Node,
    visits: Cell<usize>,
}

impl Search<'_> {
    fn value(&self, schema: &Value, depth: usize) -> JsonTypes {
        self.branch(schema, depth, &JsonTypes::stated_in)
    }

    fn branch(&self, schema: &Value, depth: usize, own: &dyn Fn(&Node) -> JsonTypes) -> JsonTypes {
        match schema {
            Value::Object(node) => self.node(node, depth + 1, own),
            Value::Bool(false) => JsonTypes::NONE,
            _ => JsonTypes::ANY,
        }
    }

    /// Combines what `own` says of the node and of the subschemas that apply to the same instance.
    fn node(&self, node: &Node, depth: usize, own: &dyn Fn(&Node) -> JsonTypes) -> JsonTypes {
        if self.visits.replace(self.visits.get() + 1) >= MAX_VISITS || depth >= MAX_DEPTH {
            return JsonTypes::ANY;
        }
        let branches = |keyword| tree::listed(node, keyword).iter().map(|branch| self.branch(branch, depth, own));
        let choices = ["anyOf", "oneOf"].into_iter().filter_map(|keyword| branches(keyword).reduce(BitOr::bitor));
        let referent = tree::referent(self.root, node).map(|referent| self.node(referent, depth + 1, own));
        branches("allOf").chain(choices).chain(referent).fold(own(node), BitAnd::bitand)
    }
}

impl BitOr for JsonTypes {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for JsonTypes {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}
