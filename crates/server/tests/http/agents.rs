//! What coding agents and SDKs send beyond plain functions and text.

use serde_json::{Value, json};

use crate::rig::{CHAT, MIXTRAL, Rig, chat, merge};

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

fn calls(calls: &[(&str, &str)]) -> String {
    let write =
        |(name, arguments): &(_, _)| format!("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>");
    format!("<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", String::from_iter(calls.iter().map(write)))
}

/// A response's items without their ids, after checking that a stream ends each item the same.
#[track_caller]
fn output(rig: &Rig, body: &Value) -> Value {
    let bare = |item: &Value| {
        let mut item = item.as_object().cloned().unwrap();
        item.retain(|key, _| !["id", "call_id", "status"].contains(&key.as_str()));
        Value::Object(item)
    };
    let whole: Value = rig.post(RESPONSES, body).json()["output"].as_array().unwrap().iter().map(bare).collect();
    let events = rig.post(RESPONSES, merge(body.clone(), json!({"stream": true}))).events();
    let ends = events.iter().filter(|event| event["type"] == "response.output_item.done");
    assert_eq!(ends.map(|event| bare(&event["item"])).collect::<Value>(), whole);
    whole
}

#[test]
fn calls_come_back_in_the_form_that_their_tools_were_sent() {
    let template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]<think>\n{# #}";
    let rig = Rig::with(|setup| setup.text.chat_template = Some(template.into()));
    let tools = json!([
        {"type": "namespace", "name": "mail", "description": "Mail.", "tools": [{"type": "function", "name": "send"}]},
        {"type": "custom", "name": "patch", "format": {"type": "text"}},
        {"type": "tool_search", "execution": "client"},
        {"type": "function", "name": "hidden", "defer_loading": true},
        {"type": "web_search"},
    ]);
    let written = calls(&[("mail__send", "{}"), ("patch", r#"{"input": "a\n\"b"}"#), ("tool_search", r#"{"q":1}"#)]);
    rig.say(&format!("</think>{written}"));
    let body = json!({"input": "a", "tools": tools});
    let expected = json!([
        {"type": "function_call", "namespace": "mail", "name": "send", "arguments": "{}"},
        {"type": "custom_tool_call", "name": "patch", "input": "a\n\"b"},
        {"type": "tool_search_call", "execution": "client", "arguments": {"q": 1}},
    ]);
    assert_eq!(output(&rig, &body), expected);
    let first_prompt = rig.last_prompt();
    let listed: Vec<_> = first_prompt.lines().filter_map(|line| line.strip_prefix("### ")).collect();
    assert_eq!(listed, ["mail__send", "patch", "tool_search"]);
    assert!(first_prompt.contains("Mail."), "{first_prompt}");

    let mut input = vec![json!({"role": "user", "content": "a"})];
    input.extend(rig.post(RESPONSES, &body).json()["output"].as_array().cloned().unwrap());
    let found = json!([{"type": "namespace", "name": "web", "tools": [{"type": "custom", "name": "get"}]}]);
    input.extend([
        json!({"type": "function_call_output", "call_id": "1", "output": "sent"}),
        json!({"type": "custom_tool_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "patched"}]}),
        json!({"type": "tool_search_output", "call_id": "3", "tools": found}),
        json!({"type": "web_search_call", "id": "4"}),
    ]);
    rig.say(&format!("</think>{}", calls(&[("web__get", r#"{"url": "u"}"#)])));
    let expected = json!([{"type": "custom_tool_call", "namespace": "web", "name": "get", "input": "u"}]);
    assert_eq!(output(&rig, &json!({"input": input, "tools": tools})), expected);
    let prompt = rig.last_prompt();
    assert!(prompt.starts_with(first_prompt.strip_suffix("<think>\n").unwrap()), "{prompt}");
    assert!([&*written, "sent", "patched", "### web__get"].iter().all(|text| prompt.contains(text)), "{prompt}");
}

#[test]
fn a_custom_tool_is_held_to_its_grammar_or_refused() {
    let template = "{% for m in messages %}{{ m.content }}{% endfor %}<think>\n{# #}";
    let rig = Rig::with(|setup| setup.text.chat_template = Some(template.into()));
    let body = |syntax: &str, definition: &str| {
        let format = json!({"type": "grammar", "syntax": syntax, "definition": definition});
        json!({"input": "a", "tools": [{"type": "custom", "name": "f", "format": format}]})
    };
    for body in [body("regex", r"\d+"), body("regex", r"^\d+$"), body("lark", "start: INT\n%import common.INT")] {
        rig.say(&format!("</think>{}", calls(&[("f", r#"{"input": "12"}"#)])));
        assert_eq!(output(&rig, &body), json!([{"type": "custom_tool_call", "name": "f", "input": "12"}]));
        let prompt = rig.last_prompt();
        assert!(prompt.contains("It must follow this") && !prompt.contains("pattern"), "{prompt}");
        // The script heeds no mask.
        rig.say(&format!("</think>{}", calls(&[("f", r#"{"input": "12a"}"#)])));
        let error = rig.post(RESPONSES, &body).error(400);
        assert!(error["message"].as_str().unwrap().contains("the grammar cannot go on"), "{error}");
    }
    for (syntax, definition, problem) in [
        ("lark", r#"start: "(" start? ")""#, "tools[0].format.definition: `start` refers to itself"),
        ("regex", r"a(?!b)", "the parameters of `f`: `pattern`"),
        ("gbnf", r#"root ::= "a""#, "expected `lark` or `regex`"),
    ] {
        let error = rig.post(RESPONSES, body(syntax, definition)).error(400);
        assert!(error["message"].as_str().unwrap().contains(problem), "{error}");
    }
}

#[test]
fn a_referenced_tool_is_described_in_place_and_documents_are_text() {
    let rig = Rig::new();
    let deferred = json!({"name": "f", "description": "Found.", "input_schema": {}, "defer_loading": true});
    let mut tools = vec![json!({"name": "search", "input_schema": {}}), deferred];
    tools.push(json!({"type": "web_search_20250305", "name": "web_search"}));
    let reference = json!({"type": "tool_reference", "tool_name": "f"});
    let messages = json!([
        {"role": "user", "content": [
            {"type": "document", "title": "Title", "source": {"type": "text", "media_type": "text/plain", "data": "Body"}},
            {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Block"}]}},
            {"type": "search_result", "source": "Url", "title": "Hit", "content": [{"type": "text", "text": "Text"}]},
        ]},
        {"role": "assistant", "content": [
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
            {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
            {"type": "tool_use", "id": "c", "name": "search", "input": {}},
        ]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [reference, reference]}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "d", "content": "none", "is_error": true}]},
    ]);
    rig.say(&format!("</think>{}", calls(&[("f", "{}")])));
    let reply = rig.post(MESSAGES, json!({"messages": messages, "tools": tools, "max_tokens": 99})).json();
    assert_eq!(reply["content"][0]["name"], "f");
    let prompt = rig.last_prompt();
    assert!(prompt.contains("Tools: search\n<｜User｜>Title\nBody\nBlock\nHit\nUrl\nText<"), "{prompt}");
    assert!(prompt.contains("<｜tool▁output▁begin｜>Error: none"), "{prompt}");
    assert_eq!(prompt.matches("### f\nDescription: Found.").count(), 1, "{prompt}");

    tools.push(json!({"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}));
    rig.post(MESSAGES, chat(json!({"tools": tools, "max_tokens": 1}))).json();
    assert!(rig.last_prompt().contains("Tools: search, f\n"));
}

#[test]
fn what_would_change_the_reply_is_refused_by_name() {
    let rig = Rig::new();
    let image = json!({"type": "image", "source": {}});
    let pdf = json!({"type": "document", "source": {"type": "base64"}});
    let user = |part: &Value| json!([{"role": "user", "content": [part]}]);
    let result = json!({"type": "tool_result", "tool_use_id": "c", "content": [image]});
    let clash = json!([
        {"type": "function", "name": "a__b"},
        {"type": "namespace", "name": "a", "tools": [{"type": "function", "name": "b"}]},
    ]);
    let allowed = json!({"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]});
    for (path, fields, words) in [
        (MESSAGES, json!({"messages": user(&image)}), "messages[0].content[0]: the content type `image`"),
        (MESSAGES, json!({"messages": user(&result)}), "messages[0].content[0].content[0]: the content type `image`"),
        (MESSAGES, json!({"messages": user(&pdf)}), "content[0].source: the document source `base64`"),
        (MESSAGES, json!({"messages": user(&json!({"type": "text"}))}), "messages[0].content[0].text: is required"),
        (MESSAGES, json!({"tools": [{"type": "bash_20250124", "name": "bash"}]}), "the tool type `bash_20250124`"),
        (MESSAGES, json!({"tools": [{"name": "f"}]}), "tools[0].input_schema: is required"),
        (CHAT, json!({"messages": user(&json!({"type": "input_audio"}))}), "the content type `input_audio`"),
        (
            RESPONSES,
            json!({"input": user(&json!({"type": "input_image"}))}),
            "input[0].content: the content type `input_image`",
        ),
        (RESPONSES, json!({"input": [{"type": "item_reference", "id": "msg_1"}]}), "set `store: false`"),
        (RESPONSES, json!({"input": [{"id": "msg_1"}]}), "set `store: false`"),
        (RESPONSES, json!({"input": [{"type": "compaction"}]}), "input[0]: the item type `compaction`"),
        (RESPONSES, json!({"input": [{"type": "function_call"}]}), "input[0].call_id: is required"),
        (RESPONSES, json!({"prompt": {"id": "p"}}), "prompt: prompts are not stored"),
        (RESPONSES, json!({"tools": [{"type": "local_shell"}]}), "tools[0].type: the tool type `local_shell`"),
        (RESPONSES, json!({"tools": clash}), "tools[1].tools[0]: the model would know this tool and another as `a__b`"),
        (RESPONSES, json!({"tool_choice": {"type": "web_search"}}), "tool_choice: the tool type `web_search`"),
        (
            RESPONSES,
            json!({"tools": [{"type": "web_search"}], "tool_choice": "required"}),
            "a hosted tool does not count",
        ),
        (RESPONSES, json!({"tool_choice": allowed}), "tool_choice: a forced or allowed call needs its tool"),
    ] {
        let error = rig.post(path, merge(chat(json!({"input": "a", "max_tokens": 1})), fields)).error(400);
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
}

#[test]
fn any_order_of_turns_and_any_spelling_of_text_is_taken() {
    let rig = Rig::with(|setup| setup.model = MIXTRAL);
    let turn = |role, content: Value| json!({"role": role, "content": content});
    for (path, body) in [
        (CHAT, json!({"messages": [turn("user", json!(["a"])), turn("system", json!("b"))]})),
        (MESSAGES, json!({"system": "a", "messages": [turn("user", json!("b"))], "max_tokens": 1})),
        (RESPONSES, json!({"instructions": "a", "input": [turn("developer", json!("b"))]})),
    ] {
        rig.post(path, body).json();
        assert_eq!(rig.last_prompt(), "<s>[INST] a\n\nb [/INST]", "{path}");
    }

    let template = "{% for m in messages %}{{ m.reasoning_content }}|{{ m.content }};{% endfor %}";
    let rig = Rig::with(|setup| setup.text.chat_template = Some(template.into()));
    for thinking in [json!("t"), json!([{"type": "text", "text": "t"}])] {
        let parts = json!([{"type": "thinking", "thinking": thinking}, "x", {"type": "text", "text": "y"}]);
        rig.post(CHAT, json!({"messages": [turn("assistant", parts)]})).json();
        assert_eq!(rig.last_prompt(), "t|x\ny;");
    }
}

#[test]
fn a_call_in_reasoning_that_is_never_closed_is_made() {
    let rig = Rig::new();
    let tokens = rig.say(&format!("Hm.{}", calls(&[("f", "{}")])));
    let body = chat(json!({"tools": [{"function": {"name": "f"}}]}));
    let choice = rig.choice(CHAT, body.clone());
    let message = &choice["message"];
    let got = json!([choice["finish_reason"], message["reasoning"], message["tool_calls"][0]["function"]]);
    assert_eq!(got, json!(["tool_calls", "Hm.", {"name": "f", "arguments": "{}"}]));
    assert!(rig.choice(CHAT, merge(body, json!({"max_tokens": tokens})))["message"].get("tool_calls").is_none());
}

#[test]
fn an_answer_is_not_left_in_reasoning_that_nothing_opened() {
    let leading = Some(octavo_text::ReasoningFormat::Leading);
    let rig = Rig::with(|setup| (setup.model, setup.text.reasoning) = (MIXTRAL, leading));
    rig.say("123");
    assert_eq!(rig.choice(CHAT, chat(json!({})))["message"]["content"], "123");
}

#[test]
fn a_response_scores_the_tokens_of_its_text_on_request() {
    let rig = Rig::new();
    rig.say(&format!("9</think>12{}", calls(&[("f", "{}")])));
    for (fields, tokens, alternatives) in [
        (json!({"include": ["reasoning.encrypted_content"]}), &[][..], 0),
        (json!({"include": ["message.output_text.logprobs"]}), &["1", "2"], 0),
        (json!({"top_logprobs": 2}), &["1", "2"], 2),
    ] {
        let items = output(&rig, &merge(json!({"input": "a", "tools": [{"type": "function", "name": "f"}]}), fields));
        let scores = items[1]["content"][0]["logprobs"].as_array().unwrap();
        assert_eq!(Vec::from_iter(scores.iter().map(|score| score["token"].as_str().unwrap())), tokens);
        assert!(scores.iter().all(|score| score["top_logprobs"].as_array().unwrap().len() == alternatives));
    }
}

#[test]
fn replies_have_the_ids_nulls_and_counts_that_clients_expect() {
    let rig = Rig::new();
    rig.say("</think>1");
    let response = rig.post(RESPONSES, json!({"input": "a"})).json();
    assert!(response["output"][0]["id"].as_str().unwrap().starts_with("msg_"));
    let counted = rig.post("/v1/responses/input_tokens", json!({"input": "a"})).json();
    assert_eq!(counted["input_tokens"], response["usage"]["input_tokens"]);
    assert_eq!(rig.post(CHAT, chat(json!({}))).json().get("prompt_logprobs"), Some(&Value::Null));

    let options = json!({"include_usage": true, "continuous_usage_stats": true});
    let events = rig.post(CHAT, chat(json!({"stream": true, "stream_options": options, "max_tokens": 2}))).events();
    let counts: Vec<_> = events.iter().filter_map(|chunk| chunk["usage"]["completion_tokens"].as_u64()).collect();
    assert_eq!(counts, [0, 1, 2, 2]);
}

#[test]
fn a_model_is_found_by_a_name_with_a_slash_and_ping_needs_no_key() {
    let rig = Rig::with(|setup| setup.settings.model_names = vec!["maker/mini".into()]);
    for path in ["/v1/models/maker/mini", "/v1/models/maker%2Fmini"] {
        assert_eq!(rig.get(path).json(), rig.get("/v1/models").json()["data"][0]);
    }
    assert!(rig.get("/v1/models/other").error(404)["message"].as_str().unwrap().contains("has `maker/mini`"));

    let (rig, model) = Rig::loading(|setup| setup.settings.api_keys = vec!["key".into()]);
    assert_eq!(rig.get("/ping").status, 503);
    rig.serve(model);
    assert_eq!(
        [rig.get("/ping").status, rig.post("/ping", "").status, rig.get("/v1/models/mini").status],
        [200, 200, 401]
    );
}
