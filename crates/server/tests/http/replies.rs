use octavo_protocol::Sampling;
use octavo_server::{Fallback, KernelChoice};
use octavo_text::{Dialect, ReasoningFormat};
use serde_json::{Value, json};

use crate::rig::{CHAT, CONTEXT, DEEPSEEK, MIXTRAL, Rig, TEXT, chat, merge, text};

fn tools() -> Value {
    json!({"tools": [{"type": "function", "function": {"name": "f"}}]})
}

#[test]
fn a_stream_has_a_role_chunk_one_chunk_a_token_and_nothing_unasked() {
    let rig = Rig::new();
    let tokens = rig.say("1</think>23") + 1;
    let reply = rig.post(CHAT, chat(json!({"stream": true})));
    assert!(reply.body.split_terminator("\n\n").all(|event| event.starts_with("data: ") && !event.contains('\n')));
    let events = reply.events();
    let (chunks, done) = events.split_at(1 + tokens);
    assert_eq!(done, ["[DONE]"]);
    assert!(chunks.iter().all(|chunk| chunk["object"] == "chat.completion.chunk" && chunk.get("usage").is_none()));
    assert_eq!(chunks[0]["choices"][0]["delta"], json!({"role": "assistant", "content": ""}));
    let finished: Vec<_> = chunks.iter().map(|chunk| chunk["choices"][0]["finish_reason"].as_str()).collect();
    assert_eq!(finished, [None, None, None, None, None, Some("stop")]);

    let options = json!({"include_usage": true, "continuous_usage_stats": true});
    let events = rig.post(TEXT, text(json!({"stream": true, "stream_options": options, "max_tokens": 2}))).events();
    let counts: Vec<_> = events.iter().filter_map(|chunk| chunk["usage"]["completion_tokens"].as_u64()).collect();
    assert_eq!(counts, [1, 2, 2]);
}

#[test]
fn characters_that_span_tokens_stay_whole() {
    for model in [crate::rig::DEEPSEEK, MIXTRAL] {
        let rig = Rig::with(|setup| setup.model = model);
        assert_eq!(rig.say("🙂한"), 7);
        assert_eq!(rig.choice(TEXT, text(json!({})))["text"], "🙂한");
        assert_eq!(rig.choice(TEXT, text(json!({"max_tokens": 2})))["text"], "\u{fffd}");
    }
}

#[test]
fn each_way_to_end_is_reported() {
    let rig = Rig::new();
    rig.say("12345");
    let three = rig.tokenizer.id_of("3").unwrap();
    for (fields, expected) in [
        (json!({}), json!(["12345", "stop", null, 6])),
        (json!({"max_tokens": 2}), json!(["12", "length", null, 2])),
        (json!({"max_tokens": 9, "ignore_eos": true}), json!(["12345", "length", null, 9])),
        (json!({"stop": ""}), json!(["12345", "stop", null, 6])),
        (json!({"stop": "34"}), json!(["12", "stop", "34", 4])),
        (json!({"stop": ["34"], "include_stop_str_in_output": true}), json!(["1234", "stop", "34", 4])),
        (json!({"stop": "34", "max_tokens": 3}), json!(["123", "length", null, 3])),
        (json!({"stop_token_ids": [three], "ignore_eos": true}), json!(["12", "stop", three, 3])),
    ] {
        let got = rig.choice(TEXT, text(fields));
        assert_eq!(
            json!([got["text"], got["finish_reason"], got["stop_reason"], got["usage"]["completion_tokens"]]),
            expected
        );
    }
}

#[test]
fn a_stop_string_does_not_upset_the_reasoning() {
    let opened_by_flag =
        Rig::with(|setup| (setup.model, setup.text.reasoning) = (MIXTRAL, Some(ReasoningFormat::Leading)));
    for rig in [Rig::new(), opened_by_flag] {
        let reasoning_tokens = rig.say("abc def</think>");
        rig.say("abc def</think>xyz");
        let choice = rig.choice(CHAT, chat(json!({"stop": ["NEVER-SEEN"]})));
        let expected =
            json!({"role": "assistant", "content": "xyz", "reasoning": "abc def", "reasoning_content": "abc def"});
        assert_eq!(choice["message"], expected);
        assert_eq!(choice["usage"]["completion_tokens_details"]["reasoning_tokens"], reasoning_tokens);
        let hidden = rig.choice(CHAT, chat(json!({"include_reasoning": false})));
        assert_eq!(hidden["message"], json!({"role": "assistant", "content": "xyz"}));
        assert_eq!(rig.choice(CHAT, chat(json!({"max_completion_tokens": 2})))["message"]["content"], Value::Null);
    }
}

#[test]
fn tool_calls_stream_whole() {
    let rig = Rig::with(|setup| setup.text.tool_format = Some(Dialect::DeepSeekV3));
    let arguments = [r#"{"qty":507}"#, r#"{"p":{"q":"r"}}"#];
    let calls = arguments
        .map(|json| format!("<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{json}\n```<｜tool▁call▁end｜>"));
    let tokens = rig.say(&format!("</think>\n\n<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", calls.join("\n")));

    let choice = rig.choice(CHAT, chat(tools()));
    assert_eq!((&choice["finish_reason"], &choice["message"]["content"]), (&json!("tool_calls"), &Value::Null));
    let calls = choice["message"]["tool_calls"].as_array().unwrap();
    assert_eq!(Vec::from_iter(calls.iter().map(|call| &call["function"]["arguments"])), arguments);
    assert_ne!(calls[0]["id"], calls[1]["id"]);

    let with = |fields| rig.choice(CHAT, chat(merge(tools(), fields)));
    assert_eq!(with(json!({"parallel_tool_calls": false}))["message"]["tool_calls"].as_array().unwrap().len(), 1);
    assert_eq!(with(json!({"max_tokens": tokens - 8}))["finish_reason"], "length");
    assert!(with(json!({"tool_choice": "none"}))["message"].get("tool_calls").is_none());
    assert!(rig.last_prompt().contains("Tools: f"));
}

#[test]
fn a_prompt_has_exactly_one_bos() {
    let rig = Rig::new();
    for (path, body) in [(CHAT, chat(json!({}))), (TEXT, text(json!({}))), (TEXT, json!({"prompt": [0, 20]}))] {
        let usage = rig.post(path, body).json()["usage"].take();
        let tokens = rig.last_admitted().tokens;
        assert!(tokens[0] == 0 && !tokens[1..].contains(&0) && usage["prompt_tokens"] == tokens.len());
    }
    rig.post(TEXT, json!({"prompt": [20]})).json();
    assert_eq!(*rig.last_admitted().tokens, [20]);
}

#[test]
fn a_conversation_reaches_the_template_in_any_of_its_spellings() {
    let template = "{{ tools | length if tools }}{{ mood }}{{ thinking }}\
                    {% for m in messages %}|{{ m.role }}:{{ m.content }}{% for call in m.tool_calls %}\
                    {{ call.function.name + call.function.arguments }}{% endfor %}{% endfor %}";
    let rig = Rig::with(|setup| {
        setup.text.chat_template = Some(template.into());
        setup.settings.template_variables.insert("mood".into(), "calm".into());
    });
    let call = |arguments| json!([{"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}]);
    let messages = json!([
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": null, "tool_calls": call(json!(r#"{"x": 1}"#))},
        {"role": "tool", "tool_call_id": "c1", "content": "c"},
        {"role": "assistant", "content": "d", "tool_calls": [], "refusal": null},
        {"role": "assistant", "tool_calls": call(json!(""))},
    ]);
    rig.post(CHAT, json!({"messages": messages})).json();
    assert_eq!(rig.last_prompt(), "calm|system:a\nb|assistant:f{\"x\": 1}|tool:c|assistant:d|assistant:f{}");
    rig.post(CHAT, chat(json!({"chat_template_kwargs": {"mood": "wild"}, "reasoning_effort": "none"}))).json();
    assert_eq!(rig.last_prompt(), "wildFalse|user:a");
}

#[test]
fn the_last_message_can_be_continued_and_echoed() {
    let rig = Rig::new();
    rig.say("3");
    let messages = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "12"}]);
    let choice = rig.choice(CHAT, json!({"messages": messages, "continue_final_message": true, "echo": true}));
    assert_eq!(choice["message"]["content"], "123");
    assert!(rig.last_prompt().ends_with("<｜Assistant｜>12"));
}

#[test]
fn echo_scores_every_prompt_token_across_chunks_and_the_cache() {
    let rig = Rig::new();
    let prompt: Vec<u32> = (100..250).collect();
    for max_tokens in [1, 0] {
        let body = json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": max_tokens});
        let choice = rig.choice(TEXT, merge(body, json!({"return_tokens_as_token_ids": true})));
        assert_eq!(choice["text"], rig.tokenizer.decode(&prompt, false).unwrap());
        let list = |name: &str| choice["logprobs"][name].as_array().unwrap();
        assert_eq!(list("tokens").len(), prompt.len() + max_tokens);
        assert!(list("token_logprobs")[0].is_null() && list("top_logprobs")[0].is_null());
        for position in 1..list("tokens").len() {
            let token = list("tokens")[position].as_str().unwrap();
            let logprob = &list("token_logprobs")[position];
            assert_eq!(list("top_logprobs")[position], json!({"token_id:50": -0.5, token: logprob}));
        }
    }
    assert_eq!(rig.choice(TEXT, json!({"prompt": "é b", "echo": true, "max_tokens": 0}))["text"], "é b");
}

#[test]
fn logprobs_have_the_shapes_that_clients_read() {
    let rig = Rig::new();
    rig.say("12");
    let one = rig.tokenizer.id_of("1").unwrap();
    let likeliest = rig.tokenizer.text(50);
    assert_eq!(rig.choice(TEXT, text(json!({"logprobs": 0})))["logprobs"]["text_offset"], json!([0, 1, 2]));

    let first = rig.choice(CHAT, chat(json!({"logprobs": true, "top_logprobs": 3})))["logprobs"]["content"][0].take();
    assert_eq!((&first["token"], &first["bytes"]), (&json!("1"), &json!([49])));
    let top = first["top_logprobs"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(top.iter().map(|entry| &entry["logprob"])),
        [&json!(-0.5), &first["logprob"], &json!(-9999.0)]
    );

    let choice = rig.choice(TEXT, json!({"prompt": [0, one], "prompt_logprobs": 1, "return_token_ids": true}));
    let actual = json!({"logprob": first["logprob"], "rank": 2, "decoded_token": "1"});
    let scores = json!({"50": {"logprob": -0.5, "rank": 1, "decoded_token": likeliest}, one.to_string(): actual});
    assert_eq!(choice["prompt_logprobs"], json!([null, scores]));
    assert_eq!((&choice["prompt_token_ids"], &choice["token_ids"][0]), (&json!([0, one]), &json!(one)));
}

#[test]
fn text_offsets_index_the_returned_text_in_characters() {
    for model in [DEEPSEEK, MIXTRAL] {
        let rig = Rig::with(|setup| setup.model = model);
        let spell = |text| rig.tokenizer.encode(text, false).unwrap();
        let bos = rig.tokenizer.encode("", true).unwrap();
        rig.script().tokens = [spell("é川 7"), bos.clone(), spell("8"), spell("川")[..2].into(), spell("9")].concat();
        let prompts = [json!("山川 3 é4"), json!([bos, spell("山")[..2].into(), spell("3山4")].concat())];
        for (prompt, echo) in prompts.iter().flat_map(|prompt| [(prompt, true), (prompt, false)]) {
            let body = json!({"prompt": prompt, "echo": echo, "logprobs": 1, "max_tokens": 30});
            let choice = rig.choice(TEXT, body.clone());
            let (text, scores) = (Vec::from_iter(choice["text"].as_str().unwrap().chars()), &choice["logprobs"]);
            let offsets: Vec<usize> = serde_json::from_value(scores["text_offset"].clone()).unwrap();
            let mut digits = String::new();
            for (token, &offset) in scores["tokens"].as_array().unwrap().iter().zip(&offsets) {
                let token = token.as_str().unwrap();
                if token.ends_with(|last: char| last.is_ascii_digit()) {
                    assert!(String::from_iter(&text[offset..]).starts_with(token), "{token:?} in {choice}");
                    digits += token.trim();
                }
            }
            assert_eq!(digits, if echo { "34789" } else { "789" });
            assert!(offsets.is_sorted() && offsets[0] == 0, "{choice}");
            let as_ids = rig.choice(TEXT, merge(body, json!({"return_tokens_as_token_ids": true})));
            assert_eq!(as_ids["logprobs"]["text_offset"], scores["text_offset"]);
        }
    }
}

#[test]
fn each_prompt_gets_n_choices_with_seeds_of_their_own() {
    let rig = Rig::new();
    let reply = rig.post(TEXT, json!({"prompt": ["1", "22"], "n": 2, "seed": 7, "echo": true})).json();
    let choices = reply["choices"].as_array().unwrap().iter().map(|choice| json!([choice["index"], choice["text"]]));
    assert_eq!(choices.collect::<Value>(), json!([[0, "1"], [1, "1"], [2, "22"], [3, "22"]]));
    assert_eq!((&reply["usage"]["prompt_tokens"], &reply["usage"]["completion_tokens"]), (&json!(5), &json!(4)));
    assert_eq!(Vec::from_iter(rig.script().admitted.iter().map(|admitted| admitted.sampling.seed)), [7, 8, 7, 8]);

    let seed = |fields| (rig.post(TEXT, text(fields)).json(), rig.last_admitted().sampling.seed).1;
    assert_ne!(seed(json!({})), seed(json!({})));
    assert_ne!(seed(json!({"seed": -1})), seed(json!({"seed": -1})));
}

#[test]
fn sampling_comes_from_the_request_then_the_model() {
    let (rig, mut model) = Rig::loading(|_| {});
    (model.text.sampling_defaults.temperature, model.text.sampling_defaults.top_p) = (Some(0.6), Some(0.95));
    model.text.sampling_defaults.max_new_tokens = Some(3.0);
    rig.serve(model);
    let reply = rig.post(CHAT, chat(json!({"seed": 0, "top_p": null, "top_k": 4294967296u64, "ignore_eos": true})));
    assert_eq!(reply.json()["usage"]["completion_tokens"], 3);
    assert_eq!(*rig.last_admitted().sampling, Sampling { temperature: 0.6, top_p: 0.95, ..Sampling::default() });

    let fields = json!({
        "temperature": 1e-9, "top_p": 0.5, "top_k": 5.0, "min_p": 0.25, "seed": -2, "presence_penalty": 1,
        "frequency_penalty": -1, "repetition_penalty": 1.5, "logit_bias": {"7": 1000, "8": -1}, "min_tokens": 2,
        "stop_token_ids": [9],
    });
    rig.post(CHAT, chat(fields)).json();
    let expected = Sampling {
        logit_bias: vec![(7, 100.0), (8, -1.0)],
        min_tokens: 2,
        held_back: vec![1, 9],
        repetition_penalty: 1.5,
        frequency_penalty: -1.0,
        presence_penalty: 1.0,
        temperature: 0.01,
        min_p: 0.25,
        top_k: 5,
        top_p: 0.5,
        seed: u64::MAX - 1,
        logprobs: None,
    };
    assert_eq!(*rig.last_admitted().sampling, expected);
}

#[test]
fn a_prompt_is_truncated_on_request() {
    let rig = Rig::new();
    for (fields, kept) in [
        (json!({"truncate_prompt_tokens": 2}), [22, 23]),
        (json!({"truncate_prompt_tokens": 2, "truncation_side": "right"}), [20, 21]),
        (json!({"truncate_prompt_tokens": -1, "max_tokens": CONTEXT - 2}), [22, 23]),
    ] {
        rig.post(TEXT, merge(json!({"prompt": [20, 21, 22, 23]}), fields)).json();
        assert_eq!(*rig.last_admitted().tokens, kept);
    }
}

#[test]
fn only_equal_salts_share_a_cached_prefix() {
    let rig = Rig::with(|setup| setup.settings.development_routes = true);
    let cached = |salt| {
        let reply = rig.post(TEXT, json!({"prompt": vec![20; 40], "cache_salt": salt})).json();
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    assert_eq!(["a", "b", "a"].map(cached), [0, 0, 36]);
    assert_eq!(rig.post("/reset_prefix_cache", "").json()["success"], true);
    assert_eq!(cached("a"), 0);
}

#[test]
fn a_request_s_id_is_in_its_reply() {
    let rig = Rig::new();
    let send = |header| {
        rig.send_raw(
            "POST /v1/completions",
            &["Content-Type: application/json", header],
            br#"{"prompt": "a", "request_id": "b"}"#,
        )
        .reply()
    };
    let reply = send("X-Request-Id: mine");
    assert_eq!((reply.header("x-request-id"), &reply.json()["id"]), (Some("mine"), &json!("cmpl-mine")));
    assert_eq!(send("X-Request-Id: not one word").json()["id"], "cmpl-b");
    let reply = rig.post(CHAT, chat(json!({})));
    assert_eq!(reply.json()["id"], format!("chatcmpl-{}", reply.header("x-request-id").unwrap()));
}

#[test]
fn metrics_count_requests_and_keep_names_as_text() {
    let (rig, mut model) = Rig::loading(|setup| setup.settings.model_names = vec!["a\"b\nc".into()]);
    model.plan.kernels.push(KernelChoice { operation: "experts".into(), kernel: "latency".into(), max_tokens: 32 });
    model.plan.fallbacks.push(Fallback { kernel: "deepgemm".into(), reason: "failed\nits check".into() });
    rig.serve(model);
    rig.say("123");
    rig.post(TEXT, text(json!({}))).json();
    rig.post(TEXT, "{}").error(400);
    for (start, value) in [
        (r#"vllm:generation_tokens_total{model_name="a\"b\nc",engine="0"}"#, 4.0),
        ("vllm:prompt_tokens_total", 2.0),
        ("vllm:request_success_total", 1.0),
        ("vllm:time_to_first_token_seconds_count", 1.0),
        ("vllm:inter_token_latency_seconds_count", 3.0),
        ("vllm:request_generation_tokens_sum", 4.0),
        (r#"vllm:cache_config_info{block_size="16","#, 1.0),
        (r#"octavo_http_errors_total{status="400"}"#, 1.0),
        (r#"octavo_kernel_info{operation="experts",kernel="latency",max_tokens="32"}"#, 1.0),
        (r#"octavo_kernel_fallback_info{kernel="deepgemm",reason="failed\nits check"}"#, 1.0),
    ] {
        assert_eq!(rig.metric(start), value, "{start}");
    }
}
