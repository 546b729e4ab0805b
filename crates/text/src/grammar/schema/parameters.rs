//! A tool's schema as a grammar of parameter elements, in which a string is raw text and any other value is JSON.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::strings;
use crate::grammar::lark::regex;
use crate::json_schema::JsonTypes;
use crate::json_schema::tree::{self, Node};

const ANY: &str = "/(?s:.*)/";
/// llguidance's words for the same faults, which `Schema::repair` knows.
const UNIMPLEMENTED: &str = "Unimplemented keys";
const UNSATISFIABLE: &str = "Unsatisfiable schema";

/// Keywords that restrict the arguments as a whole, which a list of elements has no place for.
const OBJECT_KEYWORDS: &str = "$ref allOf anyOf oneOf not if const enum patternProperties propertyNames minProperties \
                               maxProperties dependencies dependentRequired dependentSchemas unevaluatedProperties";
/// A schema of only these restricts nothing but the type.
const PLAIN_KEYWORDS: [&str; 6] = ["type", "anyOf", "title", "description", "default", "examples"];
const MAX_DEPTH: usize = 32;

/// A dialect's tags, spelled for one vocabulary.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::grammar) struct ParameterForm {
    /// Lark for all that lies before a key, between it and a value of each kind, and after a value in JSON.
    pub before_key: String,
    pub before_string: String,
    pub before_json: String,
    pub after_json: String,
    /// The text that closes a string, and Lark for the rest of its element.
    pub string_end: String,
    pub after_string: String,
    /// No key can hold the first of these, and no value the second.
    pub after_key: String,
    pub end_tag: String,
}

pub(super) struct ParameterWriter<'a> {
    pub form: &'a ParameterForm,
    pub root: &'a Node,
    /// llguidance's options for the values in JSON.
    pub options: &'a Value,
    pub is_strict: bool,
}

impl ParameterWriter<'_> {
    /// The right side of a Lark rule. Parameters come in the schema's order.
    pub(super) fn rule(&self) -> Result<String, String> {
        let adds_to_ref = |keyword: &str| keyword != "$ref" && self.root.contains_key(keyword);
        let is_only_ref = !OBJECT_KEYWORDS.split_whitespace().chain(["properties", "required"]).any(adds_to_ref);
        let object = tree::referent(self.root, self.root).filter(|_| is_only_ref).unwrap_or(self.root);
        if let Some(keyword) = OBJECT_KEYWORDS.split_whitespace().find(|keyword| object.contains_key(*keyword)) {
            self.refuse(format!("`{keyword}` cannot bind all parameters at once in this model's calls; leave it out"))?;
        }
        let unlisted = object.get("additionalProperties").unwrap_or(&Value::Bool(true));
        let required: Vec<_> = tree::listed(object, "required").iter().filter_map(Value::as_str).collect();
        let mut properties = object.get("properties").and_then(Value::as_object).cloned().unwrap_or_default();
        required.iter().for_each(|&key| _ = properties.entry(key).or_insert_with(|| unlisted.clone()));

        let (mut start, mut rules) = (String::new(), String::new());
        for (index, (key, schema)) in properties.iter().enumerate() {
            let is_required = required.contains(&key.as_str());
            let is_writable = crate::dialect::is_key(key) && !key.contains(&self.form.after_key);
            match self.element(index, &json!(key).to_string(), schema)? {
                Some(element) if is_writable => {
                    start += &format!(" element_{index}{}", if is_required { "" } else { "?" });
                    rules += &element;
                }
                _ if !is_required => {}
                Some(_) => return Err(format!("this model's calls cannot have the key {key:?}; rename it")),
                None => return Err(UNSATISFIABLE.into()),
            }
        }
        if let Some(element) = self.element(properties.len(), "OTHER_KEY", unlisted)? {
            let not_listed: String = properties.keys().map(|key| format!(" & ~{}", json!(key))).collect();
            start += &format!(" element_{}*", properties.len());
            rules += &format!("{element}OTHER_KEY: /[0-9A-Za-z_.-]{{1,64}}/{not_listed}\n");
        }
        Ok(if start.is_empty() { "\"\"".into() } else { format!("%lark {{\nstart:{start}\n{rules}}}") })
    }

    /// The rules of `element_INDEX`, or none if no value fits.
    fn element(&self, index: usize, key: &str, schema: &Value) -> Result<Option<String>, String> {
        let ParameterForm {
            before_key, before_string, before_json, after_json, string_end, after_string, end_tag, ..
        } = self.form;
        let types = JsonTypes::of(self.root, schema);
        let define = |value: &str| format!("element_{index}: {before_key} {key} {value}\n");
        let as_json = |schema| format!("{before_json} {} {after_json}", self.json(schema));
        if types == JsonTypes::NONE {
            return Ok(None);
        }
        let Some(mut text) = self.strings(schema, 0)? else { return Ok(Some(define(&as_json(schema.clone())))) };
        let others = if before_string == before_json {
            part_from_strings(schema, types, &mut text)
        } else {
            (types != JsonTypes::STRING).then(|| schema.clone())
        };
        let mut value = format!("{before_string} TEXT_{index} {after_string}");
        if let Some(others) = others {
            value = format!("({value} | {})", as_json(others));
        }
        // A lexeme takes all that it can, so the text and its end must be one.
        let text = format!("(({text}) & ~({ANY} {} {ANY})) {}", json!(end_tag), json!(string_end));
        Ok(Some(format!("{}TEXT_{index}: {text}\n", define(&value))))
    }

    /// A value's schema on its own, which takes the root along if it refers to that.
    fn json(&self, schema: Value) -> String {
        let mut alone = Node::from_iter([("allOf".into(), json!([schema]))]);
        if tree::nodes(&alone).iter().any(|node| node.contains_key("$ref")) {
            alone.insert("$defs".into(), json!({"tool": self.root}));
            alone = tree::edit(&alone, |_, copy| {
                copy.shift_remove("$id");
                if let Some(Value::String(target)) = copy.get_mut("$ref")
                    && (target == "#" || target.starts_with("#/"))
                {
                    target.insert_str(1, "/$defs/tool");
                }
            });
        }
        alone.insert("x-guidance".into(), self.options.clone());
        format!("%json {}", Value::Object(alone))
    }

    /// A terminal for the strings that fit, or none if no string does.
    fn strings(&self, schema: &Value, depth: usize) -> Result<Option<String>, String> {
        if !JsonTypes::of(self.root, schema).has(JsonTypes::STRING) {
            return Ok(None);
        }
        schema.as_object().map_or(Ok(ANY.into()), |node| self.strings_of(node, depth + 1)).map(Some)
    }

    fn strings_of(&self, node: &Node, depth: usize) -> Result<String, String> {
        if depth > MAX_DEPTH {
            return Err("refers to itself with no object or array between".into());
        }
        if tree::type_names(node).iter().any(|name| name.as_str().and_then(JsonTypes::named).is_none()) {
            self.refuse("Invalid type".into())?;
        }
        if ["not", "if", "$dynamicRef", "$recursiveRef"].iter().any(|keyword| node.contains_key(*keyword)) {
            self.refuse(UNIMPLEMENTED.into())?;
        }
        let mut demands = vec![ANY.to_owned()];
        if let Some(constants) = tree::constants(node) {
            let words: Vec<_> = constants.iter().filter(|word| word.is_string()).map(Value::to_string).collect();
            if words.iter().any(|word| word.contains(&self.form.end_tag)) {
                return Err(format!("this model's calls cannot have {} in a value", self.form.end_tag));
            }
            demands.push(format!("({})", words.join(" | ")));
        }
        demands.extend(node.get("pattern").and_then(Value::as_str).map(search));
        if let Some(format) = node.get("format").and_then(Value::as_str) {
            match strings::pattern_of_built_in(format) {
                Some(pattern) => demands.push(regex(&pattern)),
                None => self.refuse("Unknown format".into())?,
            }
        }
        let [least, most] = ["minLength", "maxLength"].map(|keyword| node.get(keyword).map(Value::to_string));
        if least.is_some() || most.is_some() {
            demands.push(format!("/(?s:.){{{},{}}}/", least.unwrap_or("0".into()), most.unwrap_or_default()));
        }
        if node.contains_key("$ref") {
            demands.push(self.strings_of(tree::referent(self.root, node).ok_or(UNIMPLEMENTED)?, depth + 1)?);
        }
        for (keyword, joint) in [("allOf", " & "), ("anyOf", " | "), ("oneOf", " | ")] {
            let branches = tree::listed(node, keyword).iter().filter_map(|it| self.strings(it, depth).transpose());
            let branches = branches.collect::<Result<Vec<_>, _>>()?;
            if keyword == "oneOf" && branches.len() > 1 && self.options["coerce_one_of"] == false {
                self.refuse("oneOf constraints".into())?;
            }
            demands.extend((!branches.is_empty()).then(|| format!("({})", branches.join(joint))));
        }
        Ok(format!("({})", demands.join(" & ")))
    }

    /// What cannot be enforced is passed over unless the tool is strict.
    fn refuse(&self, reason: String) -> Result<(), String> {
        if self.is_strict { Err(reason) } else { Ok(()) }
    }
}

/// With no mark, the parser reads a string that looks like another allowed type as that, so then it must fit as that too.
/// Makes the terminal `text` say so, and gives a schema for the values that it no longer takes.
fn part_from_strings(schema: &Value, types: JsonTypes, text: &mut String) -> Option<Value> {
    let is_plain = |node: &&Node| node.keys().all(|keyword| PLAIN_KEYWORDS.contains(&keyword.as_str()));
    let mut others = Vec::new();
    if schema.as_object().is_some_and(|node| !tree::nodes(node).iter().all(is_plain)) {
        let rivals = [(JsonTypes::INTEGER, "number", "[0-9-]"), (JsonTypes::ARRAY, "array", r"\[")];
        for (rival, name, first) in rivals.into_iter().chain([(JsonTypes::OBJECT, "object", r"\{")]) {
            if types.has(rival) {
                *text += &format!(r" & ~/\s*{first}(?s:.*)/");
                others.push(name);
            }
        }
    }
    for (constant, spelling) in [(JsonTypes::NULL, "null"), (JsonTypes::TRUE, "true"), (JsonTypes::FALSE, "false")] {
        *text += &if types.has(constant) { format!(" | \"{spelling}\"") } else { String::new() };
    }
    (!others.is_empty()).then(|| json!({"type": others, "allOf": [schema]}))
}

/// A schema's pattern may match anywhere in a string, but for its anchors. A terminal must match all of it.
fn search(pattern: &str) -> String {
    let before = if pattern.replace("[^", "").contains('^') { "" } else { ANY };
    let after = if pattern.contains('$') { "" } else { ANY };
    format!("({before} {} {after})", regex(&format!("(?:{pattern})")))
}
