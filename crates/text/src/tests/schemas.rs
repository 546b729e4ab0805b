//! JSON schemas that llguidance does not take as they are. `tests/test_schemas.py` has pydantic's and zod's own.

use serde_json::{Value, json};

use super::grammars::{Rig, schema};
use super::{content, mixtral};
use crate::{Chat, Delta, Tool, ToolChoice};

#[track_caller]
fn rig(source: Value) -> Rig {
    Rig::new(mixtral(), Chat::default(), schema(source)).unwrap()
}

fn in_a_property(source: Value) -> Value {
    json!({"type": "object", "required": ["a/b"], "properties": {"z": {"type": "null"}, "a/b": source}})
}

fn with_tool(parameters: Value, strict: bool) -> Chat {
    let tool = Tool { name: "f".into(), parameters: parameters.as_object().cloned(), strict, ..Tool::default() };
    let other = Tool { name: "g".into(), strict: true, ..Tool::default() };
    Chat { tools: vec![other, tool], tool_choice: ToolChoice::Required, ..Chat::default() }
}

fn call(arguments: &str) -> String {
    format!(r#"[TOOL_CALLS][{{"name": "f", "arguments": {arguments}}}]"#)
}

/// Each with its keyword, and what is said about that.
fn unenforceable() -> Vec<(Value, &'static str, &'static str)> {
    vec![
        (json!({"type": "strng"}), "type", r#""strng" is not a JSON type"#),
        (json!({"$ref": "#/$defs/gone"}), "$ref", r##""#/$defs/gone" is not in this schema"##),
        (json!({"$ref": "other.json"}), "$ref", r#""other.json" is not in this schema"#),
        (json!({"minimum": 2, "maximum": 1, "type": "integer"}), "maximum", "no value can fit"),
        (json!({"type": "string", "enum": [1]}), "enum", "no value can fit"),
        (json!({"type": "string", "pattern": "^(?!x)[a-z]+$"}), "pattern", "look-around"),
        (json!({"type": "string", "format": "ipv4network"}), "format", r#""ipv4network" cannot be enforced"#),
        (json!({"type": "string", "maxLength": "3"}), "maxLength", "Expected positive integer"),
        (json!({"type": "array", "contains": {"const": 1}}), "contains", "cannot be enforced; leave it out"),
        (json!({"not": {"type": "null"}}), "not", "cannot be enforced; leave it out"),
        (json!({"properties": {"k": "oops"}}), "properties", "schema must be an object or boolean"),
        (json!({"patternProperties": {"a": true, "b": true}}), "patternProperties", "not disjoint"),
        (json!({"const": 9_007_199_254_740_993u64}), "const", "a 64-bit float cannot hold"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf", "its branches may overlap"),
        (json!({"oneOf": [{"const": 1}, {"const": 1.0}]}), "oneOf", "its branches may overlap"),
    ]
}

#[test]
fn zods_emoji_are_those_of_every_version_of_unicode() {
    let pattern = r"^(?=[\s\S]*[\p{Extended_Pictographic}\p{Regional_Indicator}\u20E3])[\p{Extended_Pictographic}\p{Emoji_Component}]+$";
    let rig = rig(json!({"type": "string", "format": "emoji", "pattern": pattern}));
    assert!(["😀", "👍🏽", "🇳🇴", "1\u{fe0f}\u{20e3}"].iter().all(|emoji| rig.takes(&format!("\"{emoji}\""))));
    assert!(!["⚀", "😀⚀", "1", "🏽"].iter().any(|other| rig.takes(&format!("\"{other}\""))));
}

#[test]
fn a_refusal_names_the_keyword_and_its_path() {
    let refusal = |chat, answer| Rig::new(mixtral(), chat, answer).err().unwrap().to_string();
    for (source, keyword, reason) in unenforceable() {
        let nested = in_a_property(source.clone());
        for (error, place) in [
            (refusal(Chat::default(), schema(source)), format!("`{keyword}` at #: ")),
            (refusal(Chat::default(), schema(nested.clone())), format!("`{keyword}` at #/properties/a~1b: ")),
            (
                refusal(with_tool(nested, true), None),
                format!("the parameters of `f`: `{keyword}` at #/properties/a~1b: "),
            ),
        ] {
            assert!(error.starts_with(&place) && error.contains(reason), "{place}{reason} in {error}");
        }
    }
    let behind_a_reference =
        json!({"$defs": {"n": {"type": "array", "minItems": 2, "maxItems": 1}}, "$ref": "#/$defs/n"});
    assert!(refusal(Chat::default(), schema(behind_a_reference)).starts_with("`maxItems` at #/$defs/n: "));
}

#[test]
fn a_tool_that_is_not_strict_loses_only_what_cannot_be_enforced() {
    for (source, ..) in unenforceable() {
        let rig = Rig::new(mixtral(), with_tool(in_a_property(source.clone()), false), None).unwrap();
        let takes_some = |other| {
            ["2", "1", r#""x""#, "[]"].iter().any(|value| rig.takes(&call(&format!(r#"{{{other}"a/b": {value}}}"#))))
        };
        assert!(takes_some(r#""z": null, "#) && !takes_some(r#""z": 1, "#) && !rig.takes(&call("{}")), "{source}");
    }
}

#[test]
fn a_fault_that_no_instance_can_reach_is_no_refusal() {
    let unused = json!({"type": "strng", "oneOf": [{}, {}], "not": {"const": 1}});
    assert!(rig(json!({"$defs": {"unused": unused}, "type": "integer", "format": "int32"})).takes("1"));
}

#[test]
fn restated_keywords_take_what_fits_and_nothing_else() {
    let tagged = |tag: Value| json!({"type": "object", "properties": {"k": {"const": tag}}});
    let decimal = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$";
    for (source, fitting, others) in [
        (json!({"oneOf": [tagged(json!(1)), tagged(json!(2))]}), r#"{"k":1} {"k":2}"#, r#"{} {"k":3}"#),
        (
            json!({"propertyNames": {"enum": ["a.", "é"]}, "additionalProperties": {"const": 1}}),
            r#"{} {"é":1,"a.":1}"#,
            r#"{"ab":1} {"é":2}"#,
        ),
        (json!({"propertyNames": {"maxLength": 1}, "properties": {"ab": true}}), r#"{"a":1}"#, r#"{"ab":1}"#),
        (json!({"type": "string", "format": "starts_with", "pattern": "^a.*"}), r#""ab""#, r#""ba""#),
        (json!({"type": "string", "pattern": r"^(?=.*\d)(?=.*[)a-z])\w+$"}), r#""a1" "1a""#, r#""aa" "11" "a1!""#),
        (json!({"type": "string", "pattern": decimal}), r#""-1.50" ".5""#, r#""-." """#),
        (json!({"type": "string", "format": "date"}), r#""2024-02-29" "0001-12-31""#, r#""2100-02-29" "0000-01-01""#),
        (
            json!({"type": "string", "format": "uri"}),
            r#""https://u@a.b:80/c%20?d=e#f" "mailto:a@b.c" "file:///a" "http://[::1]""#,
            r#""http://" "http://a:99999""#,
        ),
        (
            json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}),
            "-9000000000000000000 1700000000123456789",
            "9223372036854775808",
        ),
        (json!({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}), "0.001 0.5", "0 0.0 0.6"),
    ] {
        let rig = rig(source.clone());
        for (texts, is_taken) in [(fitting, true), (others, false)] {
            texts.split(' ').for_each(|text| assert_eq!(rig.takes(text), is_taken, "{text} under {source}"));
        }
    }
}

#[test]
fn a_set_takes_items_in_any_order_but_none_twice() {
    let set = json!({"type": "array", "uniqueItems": true});
    let any = rig(set.clone());
    for text in
        [r#"["b", "a", "ab"]"#, "[1, 10, 1.5]", "[[1, 1], [1]]", r#"[{"a": 1}, {"a": 2}, "{"]"#, r#"["\"", "\\"]"#]
    {
        assert!(any.takes(text), "{text}");
    }
    for text in [r#"["a", "b", "a"]"#, "[1, 1.0]", "[0 , -0]", "[null,null]", r#"[{"a": 1, "b": 2}, {"b": 2, "a": 1}]"#]
    {
        assert!(!any.takes(text), "{text}");
    }
    let beside_a_list =
        json!({"properties": {"set": {"$ref": "#/$defs/set"}, "list": {"type": "array"}}, "$defs": {"set": set}});
    let in_a_call = Rig::new(mixtral(), with_tool(beside_a_list, true), None).unwrap();
    assert!(
        in_a_call.takes(&call(r#"{"set": [1, 2], "list": [1, 1]}"#)) && !in_a_call.takes(&call(r#"{"set": [1, 1]}"#))
    );
}

#[test]
fn a_set_of_few_values_never_leaves_a_reply_with_no_way_on() {
    let pair = json!({"type": "array", "items": {"type": "boolean"}, "maxItems": 2, "uniqueItems": true});
    for (items, values) in [
        (json!({"enum": ["red", "rose", "r", "é"]}), 4),
        (json!({"type": "integer", "minimum": -1, "maximum": 11}), 13),
        (
            json!({"properties": {"a": {"enum": [1, 12, null]}}, "required": ["a"], "additionalProperties": false, "type": "object"}),
            3,
        ),
        (pair, 5),
    ] {
        let rig = rig(json!({"type": "array", "items": items, "uniqueItems": true, "minItems": values}));
        for seed in 0..8 {
            let [Delta::Content(text)] = &rig.wander(seed)[..] else { panic!("{items}") };
            let mut found: Vec<_> =
                serde_json::from_str::<Vec<Value>>(text).unwrap().iter().map(Value::to_string).collect();
            found.sort();
            found.dedup();
            assert_eq!(found.len(), values, "{text}");
        }
    }
}

#[test]
fn a_record_ends_after_its_last_key() {
    let keys = json!(["a", "b"]);
    let rig = rig(
        json!({"type": "object", "propertyNames": {"enum": keys}, "required": keys, "additionalProperties": {"const": 1}}),
    );
    for seed in 0..16 {
        let [Delta::Content(text)] = &rig.wander(seed)[..] else { panic!() };
        assert_eq!(serde_json::from_str::<Value>(text).unwrap(), json!({"a": 1, "b": 1}));
    }
}

#[test]
fn compact_json_has_no_whitespace() {
    let options = crate::TextOptions { json_whitespace: crate::JsonWhitespace::Compact, ..Default::default() };
    let rig =
        Rig::new(super::mini("mixtral-mini", options), Chat::default(), schema(json!({"const": {"a": [1, " "]}})));
    assert_eq!(rig.unwrap().wander(0), [content(r#"{"a":[1," "]}"#)]);
}
