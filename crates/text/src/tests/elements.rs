//! The dialects that write arguments as elements.

use std::sync::Arc;

use serde_json::{Value, json};

use super::grammars::Rig;
use super::parsing::{calling, parse_with};
use super::{call, content, mini, with_tokens};
use crate::parse::Parser;
use crate::{
    Chat, Delta, Dialect, GrammarError, ReasoningFormat, TextModel, TextOptions, Tool, ToolChoice, ToolSchemas,
};

/// Those whose elements mark no type.
const UNMARKED: [Dialect; 4] = [Dialect::Qwen3Coder, Dialect::Glm45, Dialect::Glm47, Dialect::MiniMax];

/// One tool, `f`.
pub(super) fn schemas(schema: Value) -> ToolSchemas {
    ToolSchemas(Arc::new([("f".into(), Arc::new(schema.as_object().cloned().unwrap()))].into()))
}

#[test]
fn a_value_takes_its_type_from_the_schema() {
    for (schema, text, json) in [
        (json!({"type": "string"}), "12", r#""12""#),
        (json!({"type": "string"}), "\n  a \"b\" \\n\n", r#""\n  a \"b\" \\n\n""#),
        (json!({"type": "string"}), "", r#""""#),
        (json!({"type": "string"}), "a</parameter>b</arg_value> c", r#""a</parameter>b</arg_value> c""#),
        (json!({"type": "integer"}), " 123456789012345678901234567890 ", "123456789012345678901234567890"),
        (json!({"type": "integer"}), "1.5", "1.5"),
        (json!({"type": "integer"}), "many", r#""many""#),
        (json!({"type": "boolean"}), "True", "true"),
        (json!({"type": "array"}), r#"[1, {"a": "<"}]"#, r#"[1, {"a": "<"}]"#),
        (json!({"type": ["string", "null"]}), "None", "null"),
        (json!({"anyOf": [{"type": "string"}, {"type": "null"}]}), "12", r#""12""#),
        (json!({"anyOf": [{"not": {}}, {"type": "string"}]}), "12", r#""12""#),
        (json!({"type": ["string", "integer"]}), "1.5", r#""1.5""#),
        (json!({"enum": ["1", "true"]}), "true", r#""true""#),
        (json!({"allOf": [{"$ref": "#/$defs/code"}]}), "12", r#""12""#),
        (json!({"$ref": "#/properties/k"}), "12", "12"),
        (json!({}), "{\"a\": 1}", "{\"a\": 1}"),
        (json!({}), "\"a\"", r#""\"a\"""#),
    ] {
        let tools = schemas(json!({"properties": {"k": schema}, "$defs": {"code": {"type": "string"}}}));
        for dialect in UNMARKED {
            let reply = dialect.syntax().write([("f", &*json!({"k": text}).to_string())]);
            let expected = call("f", &format!(r#"{{"k": {json}}}"#));
            assert_eq!(parse_with(calling(dialect), &tools, &reply), expected, "{dialect:?} {schema}");
        }
    }
}

#[test]
fn arguments_are_closed_only_if_the_model_ended_its_turn_between_them() {
    let tools = schemas(json!({"properties": {"a": {"type": "string"}}}));
    let cut_short = |text| {
        let (mut parser, mut deltas) = (Parser::new(calling(Dialect::Glm47), tools.clone()), Vec::new());
        parser.push(text, &mut deltas);
        parser.finish(false, &mut deltas);
        deltas
    };
    let whole = "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value>";
    assert_eq!(parse_with(calling(Dialect::Glm47), &tools, whole), call("f", r#"{"a": "x"}"#));
    assert_eq!(cut_short(whole), call("f", r#"{"a": "x""#));
    for (text, json) in [("a</arg_key><arg_value>x", r#"{"a": "x"#), ("b</arg_key><arg_value>1", r#"{"b": "1"#)] {
        assert_eq!(
            parse_with(calling(Dialect::Glm47), &tools, &format!("<tool_call>f<arg_key>{text}")),
            call("f", json)
        );
    }
    let prose = "a <tool_call> is closed by </tool_call>";
    assert_eq!(parse_with(calling(Dialect::Glm47), &tools, prose), [content(prose)]);
}

/// The dialect's markers are spelled out, plain tokens or special ones.
pub(super) fn models(dialect: Dialect) -> [TextModel; 3] {
    let options =
        || TextOptions { tool_format: Some(dialect), reasoning: Some(ReasoningFormat::Off), ..Default::default() };
    let with_markers = |special| with_tokens(dialect.syntax().markers, special, options());
    [mini("deepseek-v3-mini", options()), with_markers(false), with_markers(true)]
}

pub(super) fn forced(model: TextModel, parameters: &Value, strict: bool) -> Result<Rig, GrammarError> {
    let tool = Tool { name: "f".into(), parameters: parameters.as_object().cloned(), strict, ..Tool::default() };
    Rig::new(model, Chat { tools: vec![tool], tool_choice: ToolChoice::Named("f".into()), ..Chat::default() }, None)
}

#[test]
fn a_strict_call_holds_each_value_to_its_schema() {
    let parameters = json!({
        "properties": {
            "text": {"type": "string"},
            "code": {"type": "string", "pattern": "^[A-Z]+$", "maxLength": 3},
            "has": {"type": "string", "pattern": "b|c"},
            "day": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
            "mail": {"type": "string", "format": "email"},
            "n": {"type": "integer", "minimum": 10},
            "either": {"type": ["string", "integer"]},
            "size": {"anyOf": [{"const": "auto"}, {"type": "integer", "maximum": 5}]},
            "tree": {"$ref": "#/$defs/tree"},
            "same": {"$ref": "#/properties/code"},
        },
        "required": ["text"],
        "$defs": {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
    });
    let cases = [
        ("text", json!(["", "a <b> \"c\"\n\n</param", "12"]), json!([])),
        ("code", json!(["ABC"]), json!(["ABCD", "abc", ""])),
        ("has", json!(["abd", "c"]), json!(["ad"])),
        ("day", json!(["2024-02-29", null]), json!(["2023-02-29"])),
        ("mail", json!(["a.b@example.org"]), json!(["a.b"])),
        ("n", json!([10, 345]), json!([9, "ten"])),
        ("either", json!([7, "7 days"]), json!([])),
        ("size", json!(["auto", 5]), json!(["none", 6])),
        ("tree", json!([[[], [[]]]]), json!([[1]])),
        ("same", json!(["A"]), json!(["a"])),
        ("unlisted", json!([]), json!([1])),
    ];
    let dialects = UNMARKED.into_iter().chain([Dialect::DeepSeekV32, Dialect::DeepSeekV4]);
    for (dialect, model) in dialects.flat_map(|dialect| models(dialect).map(|model| (dialect, model))) {
        let rig = forced(model, &parameters, true).unwrap();
        let write = |arguments: &Value| dialect.syntax().write([("f", &*arguments.to_string())]);
        assert!(!rig.takes(&write(&json!({"n": 10}))), "{dialect:?}");
        for (key, fitting, unfit) in &cases {
            for value in fitting.as_array().unwrap() {
                let arguments = json!({"text": "a", *key: value});
                assert!(rig.takes(&write(&arguments)), "{dialect:?} {arguments}");
                let [_, Delta::Arguments(read)] = &rig.read(&write(&arguments))[..] else { panic!("{arguments}") };
                assert_eq!(serde_json::from_str::<Value>(read).unwrap(), arguments, "{dialect:?}");
            }
            for value in unfit.as_array().unwrap() {
                assert!(!rig.takes(&write(&json!({"text": "a", *key: value}))), "{dialect:?} {key}: {value}");
            }
        }
    }
}

#[test]
fn an_open_object_takes_other_keys_and_a_root_may_be_a_reference() {
    let takes = |parameters: Value, arguments: &str| {
        let [model, ..] = models(Dialect::Qwen3Coder);
        forced(model, &parameters, true).unwrap().takes(&Dialect::Qwen3Coder.syntax().write([("f", arguments)]))
    };
    let open = json!({"properties": {"a": {"const": "x"}}, "additionalProperties": {"type": "integer"}});
    assert!(takes(open.clone(), r#"{"a": "x", "ab": 1, "c": 2}"#) && takes(open.clone(), "{}"));
    assert!(!takes(open.clone(), r#"{"a": 1}"#) && !takes(open, r#"{"b": "x"}"#));
    let referring =
        json!({"$ref": "#/$defs/f", "$defs": {"f": {"properties": {"a": {"const": 1}}, "required": ["a"]}}});
    assert!(takes(referring.clone(), r#"{"a": 1}"#) && !takes(referring, r#"{"a": 2}"#));
}

#[test]
fn what_elements_cannot_enforce_is_refused_if_strict_and_else_passed_over() {
    let property = |schema| json!({"properties": {"a": schema}, "required": ["a"]});
    for (parameters, fault) in [
        (property(json!({"type": "string", "not": {"const": "y"}})), "`not` at #/properties/a"),
        (property(json!({"type": "string", "format": "song"})), "`format` at #/properties/a: \"song\" cannot be"),
        (property(json!({"type": "string", "pattern": r"\bx"})), "`pattern` at #/properties/a"),
        (property(json!({"enum": ["</parameter>"]})), "`enum` at #/properties/a: this model's calls cannot have"),
        (json!({"$ref": "#/$defs/f", "required": ["a"], "$defs": {"f": {}}}), "`$ref` cannot bind all parameters"),
        (property(json!({"type": "strng"})), "`type` at #/properties/a: \"strng\" is not a JSON type"),
        (property(json!({"$ref": "#/$defs/none"})), "`$ref` at #/properties/a"),
        (property(json!({"$ref": "#/properties/a"})), "refers to itself"),
        (property(json!({"uniqueItems": true, "items": {}})), "`uniqueItems` at #/properties/a"),
        (property(json!({"oneOf": [{"type": "string"}, {"maxLength": 1}]})), "its branches may overlap"),
        (json!({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}), "`anyOf` cannot bind all parameters at once"),
        (json!({"properties": {"a": {}, "b>": {}}, "required": ["b>"]}), "cannot have the key \"b>\""),
    ] {
        let rig = |strict| forced(models(Dialect::Qwen3Coder).into_iter().next().unwrap(), &parameters, strict);
        let error = rig(true).err().expect(fault).to_string();
        assert!(error.starts_with("the parameters of `f`: ") && error.contains(fault), "{error}");
        assert!(rig(false).unwrap().takes(&Dialect::Qwen3Coder.syntax().write([("f", r#"{"a": "x"}"#)])), "{fault}");
    }
}
