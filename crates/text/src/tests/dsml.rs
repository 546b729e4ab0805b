//! DeepSeek-V3.2 and V4: the prompts that octavo brings, and what sets their calls apart from other elements.
//!
//! The expected prompts are those of DeepSeek's encoders.

use serde_json::{Value, json};

use super::dialects::calls_and_results;
use super::elements::{forced, models, schemas};
use super::loading::load;
use super::parsing::{calling, parse_with};
use super::prompts::{chat, fnv};
use super::{call, content, weather_tool};
use crate::dialect::Thinking;
use crate::{Chat, Dialect, Ending, Message, TextModel};

const DIALECTS: [Dialect; 2] = [Dialect::DeepSeekV32, Dialect::DeepSeekV4];
const V32: (&str, &str) = ("config.json", r#"{"architectures": ["DeepseekV32ForCausalLM"]}"#);
const V4: (&str, &str) = ("config.json", r#"{"architectures": ["DeepseekV4ForCausalLM"]}"#);

fn both() -> [TextModel; 2] {
    [V32, V4].map(|config| load(&[config]).unwrap())
}

fn with_variables(chat: Chat, variables: Value) -> Chat {
    Chat { variables: variables.as_object().cloned().unwrap(), ..chat }
}

/// The prompt after its BOS.
fn render(model: &TextModel, chat: &Chat) -> String {
    model.prompt(chat).unwrap().text.strip_prefix("<｜begin▁of▁sentence｜>").unwrap().into()
}

/// An answered question, and then one that is still being worked on.
fn agent_chat() -> Chat {
    let mut chat = chat(&[("system", "S"), ("user", "Q1"), ("assistant", "A1"), ("user", "Q2")]);
    let calls = [("a", "f", r#"{"s":"é\n","n":[1.0,null]}"#), ("b", "g", "")];
    chat.messages.extend(calls_and_results(&calls, &[("a", "of f"), ("b", "of g")]));
    chat.messages[2].reasoning = Some("R1".into());
    chat.messages[4].reasoning = Some("R2".into());
    chat.tools = vec![weather_tool()];
    with_variables(chat, json!({"thinking": true}))
}

#[test]
fn the_architecture_brings_a_template_unless_the_checkpoint_has_one() {
    let question = chat(&[("user", "a")]);
    let found = both().map(|model| (model.tool_format().unwrap(), model.prompt(&question).unwrap().layout.thinking));
    assert_eq!(found, [(Dialect::DeepSeekV32, Thinking::Never), (Dialect::DeepSeekV4, Thinking::Already)]);
    assert_eq!(load(&[V32, ("chat_template.jinja", "own")]).unwrap().prompt(&question).unwrap().text, "own");
    let other = load(&[("config.json", r#"{"architectures": ["DeepseekV3ForCausalLM"]}"#)]).unwrap();
    assert!(other.prompt(&question).unwrap_err().to_string().starts_with("this model has no chat template"));
}

#[test]
fn an_agent_s_prompt_is_the_encoder_s() {
    let invokes = "<｜DSML｜invoke name=\"f\">\n\
                   <｜DSML｜parameter name=\"s\" string=\"true\">é\n</｜DSML｜parameter>\n\
                   <｜DSML｜parameter name=\"n\" string=\"false\">[1.0, null]</｜DSML｜parameter>\n\
                   </｜DSML｜invoke>\n<｜DSML｜invoke name=\"g\">\n\n</｜DSML｜invoke>\n";
    let v32 = format!(
        "Q1<｜Assistant｜></think>A1<｜end▁of▁sentence｜><｜User｜>Q2<｜Assistant｜><think>R2</think>\n\n\
         <｜DSML｜function_calls>\n{invokes}</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n\
         <function_results>\n<result>of f</result>\n<result>of g</result>\n</function_results>\n\n<think>"
    );
    let v4 = format!(
        "Q1<｜Assistant｜><think>R1</think>A1<｜end▁of▁sentence｜><｜User｜>Q2<｜Assistant｜><think>R2</think>\n\n\
         <｜DSML｜tool_calls>\n{invokes}</｜DSML｜tool_calls><｜end▁of▁sentence｜>\
         <｜User｜><tool_result>of f</tool_result>\n\n<tool_result>of g</tool_result><｜Assistant｜><think>"
    );
    for (model, (head_digest, expected)) in both().iter().zip([(0x6e75_ac69, v32), (0xfdfa_526d, v4)]) {
        let prompt = render(model, &agent_chat());
        let (head, turns) = prompt.split_once("<｜User｜>").unwrap();
        assert_eq!(turns, expected);
        assert_eq!(fnv(head), head_digest, "{head}");
    }
}

#[test]
fn without_tools_earlier_reasoning_is_dropped() {
    let [v32, v4] = both();
    let turns = Chat { messages: agent_chat().messages[..4].into(), ..Chat::default() };
    let prompt = |model, variables| render(model, &with_variables(turns.clone(), variables));
    let expected = |earlier, last| {
        format!("S<｜User｜>Q1<｜Assistant｜>{earlier}</think>A1<｜end▁of▁sentence｜><｜User｜>Q2<｜Assistant｜>{last}")
    };
    for model in [&v32, &v4] {
        assert_eq!(prompt(model, json!({"thinking": false})), expected("", "</think>"));
        assert_eq!(prompt(model, json!({"enable_thinking": true, "reasoning_effort": "low"})), expected("", "<think>"));
    }
    let keeping = json!({"drop_thinking": false, "reasoning_effort": "low"});
    assert_eq!(prompt(&v4, keeping), expected("<think>R1", "<think>"));
}

#[test]
fn v4_opens_with_the_words_for_its_effort() {
    let model = load(&[V4]).unwrap();
    let asking = |effort: Value| with_variables(chat(&[("user", "a")]), json!({"reasoning_effort": effort}));
    for (efforts, digest, tag) in [
        (json!(["none"]), fnv(""), "</think>"),
        (json!(["minimal", "low"]), fnv(""), "<think>"),
        (json!([null, "medium", "high", "xhigh"]), 0x3804_ffb6, "<think>"),
        (json!(["max"]), 0x23e3_d6d5, "<think>"),
    ] {
        for effort in efforts.as_array().unwrap() {
            let prompt = render(&model, &asking(effort.clone()));
            let words = prompt.strip_suffix(&format!("<｜User｜>a<｜Assistant｜>{tag}"));
            assert_eq!(words.map(fnv), Some(digest), "{effort}: {prompt}");
        }
    }
    let error = model.prompt(&asking(json!("huge"))).unwrap_err().to_string();
    assert!(error.ends_with("reasoning_effort is none, minimal, low, medium, high, xhigh or max, and not \"huge\""));
}

#[test]
fn v4_sees_results_in_the_order_of_their_calls() {
    let mut chat = chat(&[("user", "a")]);
    let calls = [("x", "f", ""), ("y", "f", ""), ("x", "f", "")];
    chat.messages.extend(calls_and_results(&calls, &[("y", "2"), ("stray", "?"), ("x", "1"), ("x", "3")]));
    let results = ["1", "?", "2", "3"].map(|text| format!("<tool_result>{text}</tool_result>")).join("\n\n");
    let prompt = render(&load(&[V4]).unwrap(), &chat);
    assert!(prompt.contains(&results), "{prompt}");
}

#[test]
fn turns_that_the_format_has_no_words_for_are_rearranged() {
    let prompt = |model, messages, ending| {
        render(model, &with_variables(Chat { ending, ..chat(messages) }, json!({"thinking": false})))
    };
    let [v32, v4] = both();
    for model in [&v32, &v4] {
        let systems = &[("system", "a"), ("developer", "b"), ("user", "c"), ("system", "d")];
        assert_eq!(prompt(model, systems, Ending::NewTurn), "a\n\nb<｜User｜>c\n\nd<｜Assistant｜></think>");
        assert_eq!(prompt(model, &[("user", "a")], Ending::Closed), "<｜User｜>a");
        let begun = &[("user", "a"), ("assistant", "It is ")];
        assert_eq!(prompt(model, begun, Ending::Continue), "<｜User｜>a<｜Assistant｜></think>It is ");
    }
    let mut unanswered = agent_chat();
    unanswered.messages[6] = Message::new("user", "Stop.");
    let prompt = render(&v32, &unanswered);
    assert!(prompt.contains("of f</result>\n</function_results>\n\n</think><｜User｜>Stop."), "{prompt}");
}

fn call_with(dialect: Dialect, attribute: &str, value: &str) -> String {
    dialect.syntax().write([("f", &*json!({"k": value}).to_string())]).replace(" string=\"true\"", attribute)
}

#[test]
fn a_value_s_mark_outranks_the_schema() {
    let (string, other) = (" string=\"true\"", " string=\"false\"");
    for (kind, attribute, text, json) in [
        ("integer", string, "12", r#""12""#),
        ("string", string, "\n a</｜DSML｜parameter>\"b\"\n", r#""\n a</｜DSML｜parameter>\"b\"\n""#),
        ("string", other, "12", "12"),
        ("string", other, r#""a""#, r#""a""#),
        ("array", other, r#" [1, {"a": "<"}] "#, r#"[1, {"a": "<"}]"#),
        ("array", other, "[1,", r#""[1,""#),
        ("string", "", "12", r#""12""#),
        ("integer", "", "12", "12"),
    ] {
        let tools = schemas(json!({"properties": {"k": {"type": kind}}}));
        for dialect in DIALECTS {
            let read = parse_with(calling(dialect), &tools, &call_with(dialect, attribute, text));
            assert_eq!(read, call("f", &format!(r#"{{"k": {json}}}"#)), "{dialect:?} {kind} {attribute}");
        }
    }
}

#[test]
fn the_blank_line_before_calls_is_no_content_in_either_version_s_words() {
    for (reader, writer) in DIALECTS.into_iter().flat_map(|reader| DIALECTS.map(|writer| (reader, writer))) {
        let reply = format!("One.\n\nTwo.\n\n{}", writer.syntax().write([("f", "{}")]));
        let [name, arguments] = call("f", "{}");
        let read = parse_with(calling(reader), &schemas(json!({})), &reply);
        assert_eq!(read, [content("One.\n\nTwo."), name, arguments]);
    }
}

#[test]
fn a_grammar_holds_the_mark_to_the_schema() {
    let (string, other) = (" string=\"true\"", " string=\"false\"");
    for (schema, fitting, unfit) in [
        (json!({"type": "string"}), &[(string, "12")][..], &[(other, "12"), ("", "a")][..]),
        (json!({"type": "integer"}), &[(other, "12")], &[(string, "12"), ("", "12")]),
        (json!({"enum": ["7 days", 5, null]}), &[(string, "7 days"), (other, "null")], &[(string, "5"), (other, "7")]),
    ] {
        for model in models(Dialect::DeepSeekV4) {
            let rig = forced(model, &json!({"properties": {"k": schema}}), true).unwrap();
            let takes = |&(attribute, text): &(&str, &str)| {
                rig.takes(&format!("\n\n{}", call_with(Dialect::DeepSeekV4, attribute, text)))
            };
            assert!(fitting.iter().all(takes) && !unfit.iter().any(takes), "{schema}");
            assert!(rig.takes(&Dialect::DeepSeekV4.syntax().write([("f", "{}")])), "{schema}");
        }
    }
}
