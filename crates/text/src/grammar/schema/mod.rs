//! A JSON schema as a rule of a grammar: what is restated for llguidance, and what is said when it cannot be.

mod blame;
mod one_of;
mod parameters;
mod rewrite;
mod strings;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{GrammarError, JsonWhitespace};
use crate::json_schema::tree::{self, Node};
use blame::{Culprit, blame};
use one_of::Proof;
pub(super) use parameters::ParameterForm;
use parameters::ParameterWriter;

/// The parser's rows are sized for an object with this many properties.
pub(super) const MAX_PROPERTIES: usize = 1000;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Schema {
    pub source: Node,
    /// Names the schema in errors, where a request has several.
    pub label: Option<String>,
    /// What cannot be enforced is an error. Otherwise it is passed over.
    pub is_strict: bool,
    /// The text just before an instance, which is empty if it begins the answer, or none if that is not known.
    pub head: Option<String>,
    /// An instance is written as elements of this form, or else as JSON.
    pub form: Option<ParameterForm>,
}

impl Schema {
    /// The right side of a Lark rule.
    pub(super) fn rule(&self, whitespace: JsonWhitespace) -> Result<String, String> {
        self.rule_of(&self.source, whitespace, false)
    }

    pub(super) fn check_width(&self) -> Result<(), GrammarError> {
        let width = |node: &Node| {
            let listed = node.get("properties").and_then(Value::as_object).map_or(0, Node::len);
            listed.max(tree::listed(node, "required").len())
        };
        match tree::nodes(&self.source).into_iter().map(width).find(|&width| width > MAX_PROPERTIES) {
            Some(width) => {
                Err(GrammarError(format!("has an object of {width} properties, but the limit is {MAX_PROPERTIES}")))
            }
            None => Ok(()),
        }
    }

    /// Whether it has `uniqueItems`, which no grammar can hold, in a form that `sets` enforces.
    pub(super) fn has_sets(&self) -> bool {
        tree::nodes(&self.source).iter().any(|node| node.get("uniqueItems") == Some(&true.into()))
            && self.can_find_sets(&self.source)
    }

    fn can_find_sets(&self, root: &Node) -> bool {
        let is_followed = |node: &&Node| !node.contains_key("$ref") || tree::referent(root, node).is_some();
        self.head.is_some() && tree::nodes(root).iter().all(is_followed)
    }

    fn rule_of(&self, root: &Node, whitespace: JsonWhitespace, allow_overlap: bool) -> Result<String, String> {
        let proof = Proof::of(root);
        let can_find_sets = self.can_find_sets(root);
        let mut room = rewrite::MAX_KEY_PATTERN_BYTES;
        let mut has_rounded_constant = false;
        let mut schema = tree::edit(root, |original, copy| {
            rewrite::rewrite(root, original, copy, &mut room);
            if let Some(tags) = proof.tags.get(&&raw const *original) {
                rewrite::demand(copy, json!({"required": tags}));
            }
            if original.get("uniqueItems").and_then(Value::as_bool).is_some_and(|unique| !unique || can_find_sets) {
                copy.shift_remove("uniqueItems");
            }
            // `repair` would find these too, but one at a time.
            if !self.is_strict && copy.get("pattern").and_then(Value::as_str).is_some_and(|it| !strings::compiles(it)) {
                copy.shift_remove("pattern");
            }
            let constants = tree::constants(original).unwrap_or_default();
            has_rounded_constant |= constants.iter().filter_map(Value::as_number).any(rewrite::is_rounded);
        });
        if has_rounded_constant {
            return Err("has an integer that a 64-bit float cannot hold; make it a string".into());
        }
        let mut options = match whitespace {
            // Without a cap, a model that dislikes every allowed token writes spaces for ever.
            JsonWhitespace::Free => json!({"whitespace_pattern": r"[ \t\n]{1,40}"}),
            JsonWhitespace::Compact => json!({"whitespace_flexible": false}),
        };
        options["lenient"] = (!self.is_strict).into();
        options["coerce_one_of"] = (allow_overlap || proof.overlap.is_none()).into();
        if let Some(form) = &self.form {
            return ParameterWriter { form, root: &schema, options: &options, is_strict: self.is_strict }.rule();
        }
        schema.insert("x-guidance".into(), options);
        Ok(format!("%json {}", Value::Object(schema)))
    }

    /// If `compile` refuses this schema's rule, fails with the keyword and its path, or drops the keyword if the schema
    /// is not strict. The search for keywords stops when `is_late`.
    pub(super) fn repair(
        &mut self,
        whitespace: JsonWhitespace,
        is_late: &dyn Fn() -> bool,
        compile: impl Fn(String) -> Result<(), GrammarError>,
    ) -> Result<(), GrammarError> {
        loop {
            let attempt = |root: &Node, allow_overlap| {
                compile(self.rule_of(root, whitespace, allow_overlap)?).map_err(|error| error.0)
            };
            let Err(reason) = attempt(&self.source, false) else { return Ok(()) };
            let culprit = match Proof::of(&self.source).overlap {
                Some(node) if reason.starts_with("oneOf constraints") => {
                    let reason = "its branches may overlap; use anyOf, or give each a property with its own const";
                    Some(Culprit { node, keyword: "oneOf", reason: reason.into() })
                }
                _ => blame(&self.source, reason.clone(), is_late, |root| attempt(root, true)),
            };
            if self.is_strict {
                let label = self.label.as_ref().map(|label| format!("{label}: ")).unwrap_or_default();
                return Err(GrammarError(label + &culprit.map_or(reason, |culprit| self.explain(&culprit))));
            }
            let Some(Culprit { node, keyword, .. }) = culprit else {
                self.source = Node::from_iter([("type".into(), "object".into())]);
                return Ok(());
            };
            self.source = blame::without(&self.source, &[(node, keyword)]);
        }
    }

    fn explain(&self, Culprit { node, keyword, reason }: &Culprit) -> String {
        let value = &node[*keyword];
        let reason = match *keyword {
            "$ref" if tree::referent(&self.source, node).is_none() => format!("{value} is not in this schema"),
            "type" if reason.starts_with("Invalid type") => format!("{value} is not a JSON type"),
            "format" if reason.starts_with("Unknown format") => format!("{value} cannot be enforced; give a pattern"),
            _ if reason.starts_with("Unimplemented keys") => "cannot be enforced; leave it out".into(),
            _ => reason.replace("Unsatisfiable schema", "no value can fit"),
        };
        format!("`{keyword}` at {}: {reason}", tree::path(&self.source, node))
    }
}
