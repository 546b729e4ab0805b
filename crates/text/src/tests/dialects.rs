//! Each published template against the dialect that is found for it.

use serde_json::{Value, json};

use super::elements::schemas;
use super::grammars::{Rig, schema};
use super::parsing::parse_with;
use super::prompts::{chat, published_prompter};
use super::{content, mini, reasoning};
use crate::dialect::Thinking;
use crate::{
    BudgetStep, Chat, Delta, Dialect, Message, ReasoningBudget, ReasoningFormat, ReplyLayout, TextOptions, Tool,
    ToolCall,
};

const FAMILIES: [(&str, Dialect, Thinking); 15] = [
    ("deepseek_v32", Dialect::DeepSeekV32, Thinking::Never),
    ("deepseek_v4", Dialect::DeepSeekV4, Thinking::Already),
    ("Qwen3-30B-A3B", Dialect::Hermes, Thinking::Maybe),
    ("Qwen3-Instruct-2507", Dialect::Hermes, Thinking::Never),
    ("Qwen3-Coder", Dialect::Qwen3Coder, Thinking::Never),
    ("GLM-4.5", Dialect::Glm45, Thinking::MaybeOnNewLine),
    ("GLM-4.6", Dialect::Glm45, Thinking::MaybeOnNewLine),
    ("GLM-4.7-Flash", Dialect::Glm47, Thinking::Already),
    ("GLM-5-FP8", Dialect::Glm47, Thinking::Already),
    ("GLM-5.2", Dialect::Glm47, Thinking::Already),
    ("MiniMax-M2", Dialect::MiniMax, Thinking::Already),
    ("MiniMax-M2.7", Dialect::MiniMax, Thinking::Already),
    ("Kimi-K2-Instruct", Dialect::Kimi, Thinking::Never),
    ("Kimi-K2-Thinking", Dialect::Kimi, Thinking::Maybe),
    ("Kimi-K2.5", Dialect::Kimi, Thinking::Already),
];

pub(super) fn calls_and_results(calls: &[(&str, &str, &str)], results: &[(&str, &str)]) -> Vec<Message> {
    let call = |&(id, name, arguments): &(&str, &str, &str)| ToolCall {
        id: id.into(),
        name: name.into(),
        arguments: arguments.into(),
    };
    let result = |&(id, text): &(&str, &str)| Message { tool_call_id: Some(id.into()), ..Message::new("tool", text) };
    let caller = Message { tool_calls: calls.iter().map(call).collect(), ..Message::new("assistant", "") };
    [caller].into_iter().chain(results.iter().map(result)).collect()
}

fn question_with_tool(parameters: &Value) -> Chat {
    let tool = Tool { name: "f".into(), parameters: parameters.as_object().cloned(), ..Tool::default() };
    Chat { tools: vec![tool], ..chat(&[("user", "QUESTION")]) }
}

#[test]
#[ignore = "needs ../shared/published"]
fn calls_that_a_template_writes_are_in_its_dialect_and_read_back() {
    let arguments = json!({
        "text": "\n <a href=\"é\">\\n</a>\n", "digits": "007", "word": "true", "n": -1.5, "yes": true, "nothing": null,
        "list": [1, "a", {"b": false}],
    });
    let string = json!({"type": "string"});
    let parameters = json!({"type": "object", "properties": {
        "text": string, "digits": string, "word": string, "n": {"type": "number"}, "yes": {"type": "boolean"},
        "nothing": {"type": ["string", "null"]}, "list": {"type": "array"},
    }});
    for (name, dialect, thinking) in FAMILIES {
        let prompter = published_prompter(name);
        let mut chat = question_with_tool(&parameters);
        let layout = prompter.prompt(&chat).unwrap().layout;
        assert_eq!((layout.tools, layout.thinking), (Some(dialect), thinking), "{name}");

        chat.messages.extend(calls_and_results(&[("a", "f", &arguments.to_string()), ("b", "g", "")], &[("a", "1")]));
        let prompt = prompter.prompt(&chat).unwrap().text;
        let turn = prompt.split_once("QUESTION").unwrap().1;
        let deltas =
            parse_with(ReplyLayout { thinking: Thinking::Never, ..layout }, &schemas(parameters.clone()), turn);
        let calls = deltas.iter().filter_map(|delta| match delta {
            Delta::Call(name) => Some(json!(name)),
            Delta::Arguments(json) => Some(serde_json::from_str(json).unwrap()),
            _ => None,
        });
        assert_eq!(calls.collect::<Value>(), json!(["f", arguments, "g", {}]), "{name}:\n{turn}");

        // What a grammar would force is what the model was trained on.
        let simple = [("f", r#"{"text": "a", "n": 1}"#), ("g", "{}")];
        chat.messages.splice(1.., calls_and_results(&simple.map(|(name, arguments)| ("", name, arguments)), &[]));
        let prompt = prompter.prompt(&chat).unwrap().text;
        assert!(prompt.contains(&dialect.syntax().write(simple)), "{name}:\n{prompt}");

        chat.messages.splice(1.., calls_and_results(&[("a", "f", r#"{"text": "cut sho"#)], &[("a", "1")]));
        assert!(prompter.prompt(&chat).unwrap().text.contains("cut sho"), "{name}");
    }
}

#[test]
#[ignore = "needs ../shared/published"]
fn kimi_sees_its_own_ids_whatever_the_client_sent() {
    let mut chat = question_with_tool(&json!({}));
    chat.messages.extend(calls_and_results(&[("x", "f", "{}"), ("y", "g", "{}")], &[("y", "of g"), ("x", "of f")]));
    chat.messages.extend(calls_and_results(&[("x", "h", "{}"), ("x", "i", "{}")], &[("x", "of h"), ("x", "of i")]));
    let prompt = published_prompter("Kimi-K2.5").prompt(&chat).unwrap().text;
    for (index, name) in ["f", "g", "h", "i"].into_iter().enumerate() {
        assert!(prompt.contains(&format!("<|tool_call_begin|>functions.{name}:{index}<")), "{prompt}");
        assert!(prompt.contains(&format!("## Return of functions.{name}:{index}\nof {name}")), "{prompt}");
    }
}

#[test]
fn a_parser_is_named_as_in_vllm() {
    let find = |name: &str, template| Dialect::find(Some(name.parse().unwrap()), template, &|_| false).unwrap();
    assert_eq!(find("glm45", "</arg_key>\n<arg_value>"), Dialect::Glm45);
    assert_eq!(find("glm45", "</arg_key><arg_value>"), Dialect::Glm47);
    let others = ["glm47", "qwen3_coder", "qwen3_xml", "minimax_m2", "kimi_k2"].map(|name| find(name, ""));
    assert_eq!(others, [Dialect::Glm47, Dialect::Qwen3Coder, Dialect::Qwen3Coder, Dialect::MiniMax, Dialect::Kimi]);
    assert_eq!(["deepseek_v32", "deepseek_v4"].map(|name| find(name, "")), [Dialect::DeepSeekV32, Dialect::DeepSeekV4]);
    assert_eq!(["minimax_m2", "deepseek_v4"].map(str::parse), [const { Ok(ReasoningFormat::Tagged) }; 2]);
    let error = "glm".parse::<Dialect>().unwrap_err();
    assert!(error.starts_with("unknown tool call parser `glm`; use one of ") && error.contains(" glm45, "), "{error}");
}

#[test]
fn a_name_that_the_dialect_cannot_write_is_refused() {
    let model = mini("mixtral-mini", TextOptions { tool_format: Some(Dialect::Qwen3Coder), ..TextOptions::default() });
    let chat = Chat { tools: vec![Tool { name: "a>b".into(), ..Tool::default() }], ..chat(&[("user", "a")]) };
    let error = model.prompt(&chat).unwrap_err().to_string();
    assert_eq!(error, "this model cannot write '>' in a tool's name; rename \"a>b\"");
}

#[test]
fn glm_opens_its_reasoning_after_a_newline() {
    let template = Some("{# <arg_key> </think> #}Go".into());
    let model = || mini("deepseek-v3-mini", TextOptions { chat_template: template.clone(), ..TextOptions::default() });
    let rig = Rig::new(model(), Chat::default(), schema(json!({"const": 1}))).unwrap();
    assert!(rig.takes("\n<think>a</think>\n1") && rig.takes("1") && !rig.takes("\n<think>a</think>b"));
    assert_eq!(rig.read("\n<think>a</think>1"), [reasoning("a"), content("1")]);
    assert_eq!(rig.read("\nb"), [content("\nb")]);

    let model = model();
    let layout = model.prompt(&chat(&[("user", "a")])).unwrap().layout;
    let mut budget = ReasoningBudget::new(model.tokenizer.clone(), layout, 1).unwrap();
    model.tokenizer.encode("\n<think>1", false).unwrap().into_iter().for_each(|token| budget.accept(token));
    assert_eq!(budget.step(), BudgetStep::Forced(model.tokenizer.id_of("</think>").unwrap()));
}
