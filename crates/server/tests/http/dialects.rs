//! Dialects that need more of a route than the reply's text.

use octavo_text::{Dialect, built_in_templates};
use serde_json::{Value, json};

use crate::rig::{CHAT, Rig, chat, merge};

/// The reasoning and the one call's name and arguments, which must be the same on all three APIs.
#[track_caller]
fn reasoning_and_call(rig: &Rig) -> Value {
    let schema = json!({"type": "object", "properties": {"code": {"type": "string"}, "n": {"type": "integer"}}});
    let function = json!({"name": "f", "parameters": schema});
    let parsed = |arguments: &Value| serde_json::from_str::<Value>(arguments.as_str().unwrap()).unwrap();

    let choice = rig.choice(CHAT, chat(json!({"tools": [{"type": "function", "function": function}]})));
    assert_eq!(choice["finish_reason"], "tool_calls");
    let call = &choice["message"]["tool_calls"][0]["function"];
    let found = json!([choice["message"]["reasoning"], call["name"], parsed(&call["arguments"])]);

    let body = json!({"input": "a", "tools": [merge(function, json!({"type": "function"}))]});
    let output = &rig.post("/v1/responses", body).json()["output"];
    assert_eq!(json!([output[0]["content"][0]["text"], output[1]["name"], parsed(&output[1]["arguments"])]), found);

    let body = chat(json!({"tools": [{"name": "f", "input_schema": schema}], "max_tokens": 300}));
    let blocks = &rig.post("/v1/messages", body).json()["content"];
    assert_eq!(json!([blocks[0]["thinking"], blocks[1]["name"], blocks[1]["input"]]), found);
    found
}

#[test]
fn elements_take_their_types_from_the_request_s_tools() {
    let rig = Rig::with(|setup| setup.text.tool_format = Some(Dialect::Glm47));
    let element = |key| format!("<arg_key>{key}</arg_key><arg_value>12</arg_value>");
    rig.say(&format!("Hm.</think><tool_call>f{}{}</tool_call>", element("code"), element("n")));
    assert_eq!(reasoning_and_call(&rig), json!(["Hm.", "f", {"code": "12", "n": 12}]));
}

#[test]
fn dsml_is_read_on_every_api() {
    let rig = Rig::with(|setup| {
        setup.text.chat_template = built_in_templates().find(|(name, _)| *name == "deepseek_v4").map(|it| it.1.into());
        setup.context_tokens = 4096;
    });
    let element =
        |key, is_string| format!("<｜DSML｜parameter name=\"{key}\" string=\"{is_string}\">12</｜DSML｜parameter>\n");
    let call =
        format!("<｜DSML｜invoke name=\"f\">\n{}{}</｜DSML｜invoke>\n", element("code", true), element("n", false));
    rig.say(&format!("Hm.</think>\n\n<｜DSML｜tool_calls>\n{call}</｜DSML｜tool_calls>"));
    assert_eq!(reasoning_and_call(&rig), json!(["Hm.", "f", {"code": "12", "n": 12}]));
}

#[test]
fn harmony_is_read_and_takes_an_effort_on_every_api() {
    let template = "{# <|channel|> <|message|> #}{{ messages[-1].content }} {{ reasoning_effort }}";
    let rig = Rig::with(|setup| setup.text.chat_template = Some(template.into()));
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    rig.say(&format!(r#"{thought}<|channel|>commentary to=f <|constrain|>json<|message|>{{"n": 1}}"#));
    assert_eq!(reasoning_and_call(&rig), json!(["Hm.", "f", {"n": 1}]));

    let tokens = rig.say(&format!("{thought}<|channel|>final<|message|>12"));
    let choice = rig.choice(CHAT, chat(json!({})));
    assert_eq!(choice["message"]["content"], "12");
    assert_eq!(choice["usage"]["completion_tokens_details"]["reasoning_tokens"], tokens - 2);

    for (path, body, effort) in [
        (CHAT, chat(json!({"reasoning_effort": "high"})), "high"),
        ("/v1/responses", json!({"input": "a", "reasoning": {"effort": "minimal"}}), "low"),
        ("/v1/messages", chat(json!({"max_tokens": 1, "output_config": {"effort": "max"}})), "high"),
        ("/v1/messages", chat(json!({"max_tokens": 1, "thinking": {"type": "disabled"}})), "low"),
    ] {
        rig.post(path, body).json();
        assert_eq!(rig.last_prompt(), format!("a {effort}"));
    }
    let error = rig.post(CHAT, chat(json!({"reasoning_effort": "huge"}))).error(400);
    assert_eq!(error["message"], "reasoning_effort: this model's effort is low, medium or high, and not \"huge\"");
}
