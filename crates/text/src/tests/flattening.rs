//! Lark grammars as the pattern of a tool's one string.

use proptest::prelude::*;
use serde_json::json;

use super::grammars::Rig;
use super::{mini, with_think_tags};
use crate::{Chat, Dialect, ReasoningFormat, TextOptions, Tool, ToolChoice, lark_to_regex};

const ROOM: usize = 1 << 16;

/// Whether the grammar takes a call with each input.
fn takes(dialect: Dialect, lark: &str, inputs: &[&str]) -> Vec<bool> {
    let pattern = format!("^(?:{})$", lark_to_regex(lark, ROOM).unwrap());
    let schema = json!({"properties": {"input": {"type": "string", "pattern": pattern}}, "required": ["input"]});
    let enforced_parameters = schema.as_object().cloned();
    let tool = Tool { name: "f".into(), strict: true, enforced_parameters, ..Tool::default() };
    let options =
        TextOptions { tool_format: Some(dialect), reasoning: Some(ReasoningFormat::Off), ..Default::default() };
    let chat = Chat { tools: vec![tool], tool_choice: ToolChoice::Required, ..Chat::default() };
    let rig = Rig::new(mini("deepseek-v3-mini", options), chat, None).unwrap();
    let call = |input| dialect.syntax().write([("f", &*json!({"input": input}).to_string())]);
    inputs.iter().map(|input| rig.takes(&call(input))).collect()
}

#[test]
fn a_grammar_of_lines_binds_a_call_in_every_dialect() {
    let lark = r#"
        start: "*** Begin" LF file+ "*** End" LF?
        file: "*** Add: " /(.+)/ LF line+
        line: ("+" | "-") /(.*)/ LF -> changed
        %import common.LF
    "#;
    let good = "*** Begin\n*** Add: a/é.c\n+\tputs(\"\\n\");\n-\n*** End\n";
    let inputs = [good, &good.replace("\n-", "\n?"), &good.replace("*** End\n", ""), &format!("x{good}")];
    for dialect in with_think_tags() {
        assert_eq!(takes(dialect, lark, &inputs), [true, false, false, false], "{dialect:?}");
    }
}

#[test]
fn each_form_of_lark_keeps_its_meaning() {
    for (lark, taken, refused) in [
        ("?start: a // one\n  # or\n  | B\n!a.2: \"a.\"\nB: /b|c/", &["a.", "b", "c"][..], &["ax", "bc", ""][..]),
        (r#"start: "ab"i+ ["0".."9"] /\/x/i"#, &["aBAb/X", "ab7/x"], &["abb/x", "ab77/x"]),
        ("start: \"a\" ~ 2..3 \"b\"~1 (\"c\"\n\"d\"){,1} \"e\"{2,}", &["aabee", "aaabcdeee"], &["abee", "aabe"]),
        ("start: N \"^$\"\n%import common.NUMBER -> N", &["1.5e3^$", ".5^$"], &["1.5", "e^$"]),
        (
            "start: PAIR (\"+\" FLOAT)*\nPAIR: \"a\" \"b\"\n%import common (FLOAT, LF)\n%ignore \" \"\n%ignore LF",
            &["ab+1.", " ab +\n.5 "],
            &["a b", "ab+1 .5"],
        ),
    ] {
        let expected = [vec![true; taken.len()], vec![false; refused.len()]].concat();
        assert_eq!(takes(Dialect::Hermes, lark, &[taken, refused].concat()), expected, "{lark}");
    }
}

#[test]
fn what_cannot_be_flattened_is_named() {
    let chain = |rules: usize, body: fn(usize) -> String| {
        format!(
            "start: r0\n{}r{rules}: \"a\"",
            String::from_iter((0..rules).map(|n| format!("r{n}: {}\n", body(n + 1))))
        )
    };
    for (lark, problem) in [
        ("start: a\na: b\nb: a?", "`a` refers to itself"),
        ("a: \"a\"", "has no rule `start`"),
        ("start: A\nA: b\nb: \"b\"", "a terminal cannot hold the rule `b`"),
        ("start: \"a\"\nstart: \"b\"", "line 2: `start` is defined twice"),
        ("start: (\"a\"]", "line 1: expected a name, but found `]`"),
        ("start: (\"a\"", "a bracket is never closed"),
        ("start: /a", "a / is never closed"),
        ("\nstart: %json {}", "line 2: expected a name, but found `%json`"),
        ("start[lazy]: /a/", "expected `:`"),
        ("%import common.NOTHING", "`common` has no `NOTHING`"),
        (&chain(40, |n| format!("r{n} r{n}")), "is too large to enforce"),
        (&chain(100, |n| format!("r{n}")), "nested more than 64 deep"),
    ] {
        let error = lark_to_regex(lark, ROOM).unwrap_err().to_string();
        assert!(error.contains(problem), "{lark}: {error}");
    }
}

proptest! {
    #[test]
    fn no_text_panics(lark in r#"(start:|%ignore|%import common|->|\.\.|[aA1é"/\\()\[\]{}~|?*,.:# \n]){0,20}"#) {
        prop_assert!(lark_to_regex(&lark, 100).ok().is_none_or(|regex| regex.len() <= 100));
    }
}
