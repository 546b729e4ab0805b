//! Proves that the branches of a `oneOf` exclude each other, which makes it an `anyOf` that a grammar can hold.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use crate::grammar::sets::are_equal;
use crate::json_schema::tree::{self, Node};

/// Comparisons in one schema. What is left unproved by then counts as overlapping.
const MAX_STEPS: usize = 1_000_000;
const MAX_DEPTH: usize = 32;

pub(super) struct Proof<'a> {
    root: &'a Node,
    steps: usize,
    /// The first subschema whose `oneOf` may overlap.
    pub overlap: Option<&'a Node>,
    /// Optional properties that tell branches apart, such as pydantic's tags with defaults. A reply must have them.
    pub tags: HashMap<*const Node, Vec<&'a str>>,
}

impl<'a> Proof<'a> {
    pub(super) fn of(root: &'a Node) -> Self {
        let mut proof = Self { root, steps: 0, overlap: None, tags: HashMap::new() };
        for node in tree::nodes(root) {
            if !proof.branches_are_disjoint(node) {
                proof.overlap.get_or_insert(node);
            }
        }
        proof
    }

    fn branches_are_disjoint(&mut self, node: &'a Node) -> bool {
        let branches = tree::listed(node, "oneOf");
        let are_objects = types(node).is_some_and(|types| types == ["object"]);
        branches.iter().enumerate().all(|(index, one)| {
            branches[..index].iter().all(|other| match (one.as_object(), other.as_object()) {
                (Some(one), Some(other)) => self.are_disjoint(one, other, are_objects, 0),
                _ => false,
            })
        })
    }

    fn are_disjoint(&mut self, one: &'a Node, other: &'a Node, are_objects: bool, depth: usize) -> bool {
        self.steps += 1;
        if self.steps > MAX_STEPS || depth > MAX_DEPTH {
            return false;
        }
        if let (Some(ones), Some(others)) = (tree::constants(one), tree::constants(other)) {
            self.steps += ones.len() * others.len();
            return self.steps <= MAX_STEPS && !ones.iter().any(|one| others.iter().any(|other| are_equal(one, other)));
        }
        if let (Some(ones), Some(others)) = (types(one), types(other))
            && !ones.iter().any(|kind| others.contains(kind))
        {
            return true;
        }
        for (split, whole) in [(one, other), (other, one)] {
            if let Some(cases) = self.cases(split) {
                return cases.into_iter().all(|case| self.are_disjoint(case, whole, are_objects, depth + 1));
            }
        }
        let is_object = |node| types(node).is_some_and(|types| types == ["object"]);
        (are_objects || is_object(one) || is_object(other)) && self.differ_in_a_property(one, other, depth)
    }

    /// Subschemas of which every instance of `node` fits at least one.
    fn cases(&self, node: &'a Node) -> Option<Vec<&'a Node>> {
        let listed = ["anyOf", "oneOf"].map(|keyword| tree::listed(node, keyword));
        match listed.into_iter().find(|branches| !branches.is_empty()) {
            Some(branches) => branches.iter().map(Value::as_object).collect(),
            None => tree::referent(self.root, node).map(|referent| vec![referent]),
        }
    }

    fn differ_in_a_property(&mut self, one: &'a Node, other: &'a Node, depth: usize) -> bool {
        let properties = |node: &'a Node| node.get("properties").and_then(Value::as_object);
        let (Some(ones), Some(others)) = (properties(one), properties(other)) else { return false };
        let demanded: HashSet<_> = [one, other]
            .into_iter()
            .flat_map(|node| tree::listed(node, "required"))
            .filter_map(Value::as_str)
            .collect();
        self.steps += ones.len() + demanded.len();
        let shared = ones.iter().filter_map(|(name, a)| Some((name, a.as_object()?, others.get(name)?.as_object()?)));
        let (required, optional): (Vec<_>, Vec<_>) = shared.partition(|(name, ..)| demanded.contains(name.as_str()));
        if required.into_iter().any(|(_, a, b)| self.are_disjoint(a, b, false, depth + 1)) {
            return true;
        }
        let root = self.root;
        let is_tag = |node| tree::constants(tree::referent(root, node).unwrap_or(node)).is_some();
        let mut tags = optional.into_iter().filter(|&(_, a, b)| is_tag(a) && is_tag(b));
        let Some((name, ..)) = tags.find(|(_, a, b)| self.are_disjoint(a, b, false, depth + 1)) else { return false };
        for node in [one, other] {
            let tags = self.tags.entry(node).or_default();
            if !tags.contains(&name.as_str()) {
                tags.push(name);
            }
        }
        true
    }
}

/// The JSON types that the node itself allows, where it says. An integer is a number.
fn types(node: &Node) -> Option<Vec<&str>> {
    let Some(declared) = node.get("type") else {
        let type_of = |value: &Value| match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        let mut types: Vec<_> = tree::constants(node)?.iter().map(type_of).collect();
        types.dedup();
        return Some(types);
    };
    let names = declared.as_array().map_or(std::slice::from_ref(declared), Vec::as_slice);
    names.iter().map(|name| name.as_str().map(|name| if name == "integer" { "number" } else { name })).collect()
}
