//! GBNF and structural tags.

use serde_json::{Value, json};

use super::grammars::Rig;
use super::{mixtral, weather_tool};
use crate::{Answer, Chat};

#[track_caller]
fn check(answer: Answer, fitting: &[&str], others: &[&str]) {
    let rig = Rig::new(mixtral(), Chat::default(), Some(answer)).unwrap();
    fitting.iter().for_each(|text| assert!(rig.takes(text), "{text:?} was refused"));
    others.iter().for_each(|text| assert!(!rig.takes(text), "{text:?} was taken"));
}

fn refusal(answer: Answer) -> String {
    Rig::new(mixtral(), Chat::default(), Some(answer)).err().unwrap().to_string()
}

fn gbnf(grammar: &str) -> Answer {
    Answer::Grammar(grammar.into())
}

fn tag(tag: Value) -> Answer {
    Answer::StructuralTag(tag.as_object().unwrap().clone())
}

fn format(format: Value) -> Answer {
    tag(json!({"type": "structural_tag", "format": format}))
}

#[test]
fn gbnf_is_matched_exactly() {
    check(gbnf(r#"root ::= "a" | "b""#), &["a", "b"], &["ab", " a", ""]);
    check(gbnf(r#"root ::= ("a" | "ab") "bc""#), &["abc", "abbc"], &["ab"]);
    check(
        gbnf(r##"root ::= [^a-c\]#-] "\x41\u00e9\"#\n" . [/-]{2,3}"##),
        &["dAé\"#\n\n/-"],
        &["]Aé\"#\n\n/-", "dAé\"#\n\n/"],
    );
    let lists = r#"
        # A list may hold lists.
        root ::= "[" ws (any-item ("," ws any-item)*)? "]"
        any-item ::= root
            | [1-9] [0-9]{0,2}  # up to 999
        ws ::= | " "
    "#;
    check(gbnf(lists), &["[]", "[ 1, [20,[]],999]"], &["[1000]", "[[]", "[  ]"]);
    check(gbnf(r#"start: "a ::= b""#), &["a ::= b"], &["b"]);
}

#[test]
fn bad_gbnf_is_refused_with_its_fault() {
    for (grammar, fault) in [
        (r#"start ::= "a""#, "has no rule `root`"),
        ("root ::= word", "has no rule `word`"),
        ("root ::= \"a\"\nroot ::= \"b\"", "the rule `root` is defined twice"),
        ("root ::= x\nx ::= \"a", "line 2: a string or a class is not closed"),
        (r"root ::= [\d]", r"line 1: `\d` is not an escape in GBNF"),
        ("root ::= <think>", "line 1: '<' is not GBNF"),
    ] {
        assert_eq!(refusal(gbnf(grammar)), fault);
    }
}

#[test]
fn a_trigger_binds_its_tag_and_the_text_around_is_free() {
    let set = json!({"type": "array", "items": {"type": "integer"}, "uniqueItems": true});
    let tags = [("<f=a>", set), ("<f=b>", json!({"const": "b"}))];
    let structures = tags.clone().map(|(begin, schema)| json!({"begin": begin, "schema": schema, "end": "</f>"}));
    let tags = tags.map(|(begin, schema)| json!({"begin": begin, "content": {"type": "json_schema", "json_schema": schema}, "end": "</f>"}));
    let triggered = |at_least_one, stop_after_first| {
        format(
            json!({"type": "triggered_tags", "triggers": ["<f="], "tags": tags, "at_least_one": at_least_one, "stop_after_first": stop_after_first}),
        )
    };
    for answer in [tag(json!({"structures": structures, "triggers": ["<f="]})), triggered(false, false)] {
        let fitting = ["", "no <f tag", r#"So: <f=a>[1, 2]</f><f=b>"b"</f> done"#];
        check(answer, &fitting, &["<f=c>", "x<f=a>[1, 1]</f>", "x <f=b>[]</f>", "<f=a>[]"]);
    }
    check(triggered(true, false), &["<f=a>[]</f> and <f=a>[]</f>."], &["", "x<f=a>[]</f>"]);
    check(triggered(false, true), &["x", "x<f=a>[]</f>"], &["<f=a>[]</f>x"]);
    check(triggered(true, true), &["<f=a>[]</f>"], &["x", "<f=a>[]</f>x"]);
}

#[test]
fn a_tag_may_begin_with_a_special_token_and_stand_beside_tools() {
    let structures = json!([{"begin": "[TOOL_CALLS]!", "schema": {"const": 1}, "end": ";"}]);
    let chat = Chat { tools: vec![weather_tool()], ..Chat::default() };
    let rig =
        Rig::new(mixtral(), chat, Some(tag(json!({"structures": structures, "triggers": ["[TOOL_CALLS]"]})))).unwrap();
    assert!(rig.takes("[TOOL_CALLS]!1;") && rig.takes("a[TOOL_CALLS]!1;b") && !rig.takes("a[TOOL_CALLS]!2;"));
}

#[test]
fn formats_nest() {
    let note =
        json!({"type": "tag", "begin": "<n>", "content": {"type": "any_text", "excludes": ["no"]}, "end": "</n>"});
    let digits = json!({"begin": "(", "content": {"type": "regex", "pattern": r"\d+"}, "end": ")"});
    let list = json!({"type": "tags_with_separator", "tags": [digits], "separator": ";", "at_least_one": true});
    let word = json!({"type": "grammar", "grammar": r#"root ::= "w" root?"#});
    let last = json!({"type": "or", "elements": [list, word, {"type": "const_string", "value": "none"}]});
    let fitting = ["<n>a </ b</n>(1);(23)", "<n></n>none", "<n></n>ww"];
    check(
        format(json!({"type": "sequence", "elements": [note, last]})),
        &fitting,
        &["<n>a</n>", "<n>no</n>w", "<n></n>x</n>w"],
    );
}

#[test]
fn a_bad_structural_tag_is_refused_with_its_fault() {
    let structure = |schema| json!([{"begin": "<a>", "schema": schema, "end": "</a>"}]);
    let text = json!({"type": "any_text"});
    for (answer, fault) in [
        (tag(json!({})), "needs a `format`, or `structures` and `triggers`"),
        (tag(json!({"structures": structure(json!({})), "triggers": ["<b"]})), r#"no trigger begins the tag "<a>""#),
        (
            tag(json!({"structures": structure(json!({"type": "strng"})), "triggers": ["<"]})),
            r#"the schema after "<a>": `type` at #"#,
        ),
        (format(json!({"type": "qwen_xml_parameter"})), "unknown variant `qwen_xml_parameter`"),
        (format(json!({"type": "or", "elements": []})), "`elements` is empty"),
        (format(json!({"type": "sequence", "elements": [text, text]})), "free text must end the reply"),
    ] {
        let error = refusal(answer);
        assert!(error.starts_with(fault), "{error}");
    }
}
