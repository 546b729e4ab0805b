use serde_json::{Value, json};

use crate::rig::{CHAT, CONTEXT, Rig, TEXT, VOCABULARY, chat, endless, merge, text};

#[test]
fn a_bad_field_gets_a_400_that_names_it_and_harms_nobody() {
    let rig = Rig::new();
    rig.script().step_time = std::time::Duration::from_millis(1);
    let mut bystander = rig.send(TEXT, endless(true));
    bystander.skip_to("data: ");

    let bad_schema = json!({"name": "t", "schema": {"type": "object", "properties": {"k": "oops"}}});
    let [seven, closer] = ["7", "</think>"].map(|text| rig.tokenizer.id_of(text).unwrap());
    let on_both = [
        ("logit_bias", json!({"logit_bias": {VOCABULARY.to_string(): 1}})),
        ("logit_bias", json!({"logit_bias": {"x": 1}})),
        ("stop_token_ids", json!({"stop_token_ids": [VOCABULARY], "min_tokens": 1})),
        ("allowed_token_ids", json!({"allowed_token_ids": []})),
        ("allowed_token_ids", json!({"allowed_token_ids": [1], "min_tokens": 1})),
        ("seed", json!({"seed": 18446744073709551616.0})),
        ("seed", json!({"seed": u64::MAX})),
        ("top_k", json!({"top_k": 0.5})),
        ("top_k", json!({"top_k": -2})),
        ("top_p", json!({"top_p": 1e-60})),
        ("n", json!({"n": 1000000})),
        ("n", json!({"n": 0})),
        ("temperature", json!({"temperature": "warm"})),
        ("temperature", json!({"temperature": 2.5})),
        ("repetition_penalty", json!({"repetition_penalty": 1e-40})),
        ("max_tokens", json!({"max_tokens": 0})),
        ("max_tokens", json!({"max_tokens": CONTEXT + 1})),
        ("min_tokens", json!({"min_tokens": 3, "max_tokens": 2})),
        ("min_tokens", json!({"min_tokens": 1, "guided_regex": "a"})),
        ("stop", json!({"stop": [""]})),
        ("priority", json!({"priority": 1u64 << 40})),
        ("prompt_logprobs", json!({"prompt_logprobs": -1})),
        ("stream_options.include_usage", json!({"stream_options": {"include_usage": "yes"}})),
        ("response_format", json!({"response_format": {"type": "json_schema", "json_schema": bad_schema}})),
        ("response_format", json!({"response_format": {"type": "json_schema"}})),
        ("response_format.type", json!({"response_format": {"type": "yaml"}})),
        ("response_format", json!({"response_format": {"type": "structural_tag"}})),
        ("structured_outputs.structural_tag", json!({"structured_outputs": {"structural_tag": "x"}})),
        ("structured_outputs", json!({"structured_outputs": {"json": {}, "disable_any_whitespace": true}})),
        ("structured_outputs.regex", json!({"structured_outputs": {"regex": "("}})),
        ("guided_choice", json!({"guided_choice": ["a"], "guided_regex": "a"})),
        ("use_beam_search", json!({"use_beam_search": true})),
        ("logprob_token_ids", json!({"logprob_token_ids": [5]})),
        ("best_of", json!({"best_of": 2})),
        ("bad_words", json!({"bad_words": [" "]})),
        ("bad_words", json!({"bad_words": vec!["a"; 1025]})),
        ("bad_words", json!({"bad_words": ["7"], "allowed_token_ids": [seven]})),
        ("thinking_token_budget", json!({"thinking_token_budget": -2})),
        ("thinking_token_budget", json!({"thinking_token_budget": 1, "min_tokens": 2, "stop_token_ids": [closer]})),
    ];
    let image = json!([{"type": "image_url", "image_url": {"url": "data:,"}}]);
    let on_chat = [
        ("messages", json!({"messages": null})),
        ("messages", json!({"messages": []})),
        ("messages[0].role", json!({"messages": [{"content": "a"}]})),
        ("messages[0].role", json!({"messages": [{"role": "human", "content": "a"}]})),
        ("messages[0].content", json!({"messages": [{"role": "user", "content": image}]})),
        ("top_logprobs", json!({"top_logprobs": 1})),
        ("top_logprobs", json!({"logprobs": true, "top_logprobs": 21})),
        ("tools", json!({"tools": [{"function": {"name": "a\"b"}}]})),
        ("tools[0].function", json!({"tools": [{"type": "web_search"}]})),
        ("tool_choice", json!({"tool_choice": "required"})),
        ("tool_choice", json!({"tools": [{"function": {"name": "a"}}], "tool_choice": {"function": {"name": "b"}}})),
        ("continue_final_message", json!({"continue_final_message": true, "add_generation_prompt": true})),
        ("chat_template", json!({"chat_template": "{{ 1 }}"})),
    ];
    let prompts = [json!([VOCABULARY]), json!([-1]), json!([]), json!([[]]), json!(""), json!(["a", ""]), json!(7)];
    let on_text = prompts.map(|prompt| ("prompt", json!({"prompt": prompt, "add_special_tokens": false})));

    let chats = on_both.iter().chain(&on_chat).map(|(field, fields)| (CHAT, field, chat(fields.clone())));
    let texts = on_both.iter().chain(&on_text).map(|(field, fields)| (TEXT, field, text(fields.clone())));
    for (path, field, body) in chats.chain(texts) {
        for stream in [false, true] {
            let error = rig.post(path, merge(body.clone(), json!({"stream": stream}))).error(400);
            assert_eq!((&error["param"], &error["code"]), (&json!(field), &json!(400)), "{body}: {error}");
            assert!(error["message"].as_str().unwrap().starts_with(field), "{error}");
        }
    }
    assert_eq!(rig.script().admitted.len(), 1);
    assert_eq!((rig.engine.stats().running, rig.get("/health").status), (1, 200));
    bystander.skip_to("data: ");
}

#[test]
fn what_asks_for_nothing_is_accepted() {
    let rig = Rig::new();
    for fields in [
        json!({"prompt": [VOCABULARY - 1]}),
        json!({"prompt": ""}),
        json!({"model": "", "stop": null, "logprobs": null, "max_tokens": null, "stream_options": null}),
        json!({"best_of": 1, "use_beam_search": false, "suffix": "", "bad_words": [], "user": "u", "new_field": {}}),
        json!({"top_k": -1, "seed": -1, "max_tokens": 1e1, "response_format": {"type": "text"}}),
    ] {
        rig.post(TEXT, text(fields)).json();
    }
}

#[test]
fn a_body_is_read_as_people_save_it_or_refused_with_the_cause() {
    let rig = Rig::new();
    rig.post(TEXT, "\u{feff}{\r\n\t\"prompt\": \"a\",\r\n\t\"max_tokens\": 2.0E0\r\n}\r\n").json();
    for (content_type, body, cause) in [
        ("Application/JSON; charset=utf-8", &b"\xff\xfe{\0}\0"[..], "UTF-16"),
        ("application/json", b"{\"prompt\": \"\xe9\"}", "utf-8"),
        ("application/json", b"{\"prompt\": \"a\",}", "trailing comma at line 1"),
        ("application/json", br#"{"prompt": "a", "temperature": 1e999}"#, "temperature"),
        ("application/json", br#"{"prompt": "\ud800"}"#, "prompt"),
        ("application/json", b"[]", "not a JSON object"),
        ("text/plain", br#"{"prompt": "a"}"#, "Content-Type"),
    ] {
        let error =
            rig.send_raw("POST /v1/completions", &[&format!("Content-Type: {content_type}")], body).reply().error(400);
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
}

#[test]
fn other_refusals_have_their_own_status_and_words() {
    let rig = Rig::with(|setup| setup.text.chat_template = Some("{{ raise_exception('not today') }}".into()));
    let says = |error: Value, words| assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    says(rig.post(CHAT, chat(json!({"model": "other"}))).error(404), "`mini`");
    says(rig.get("/v2/models").error(404), "/v2/models");
    says(rig.post("/reset_prefix_cache", "").error(404), "no route");
    says(rig.get(CHAT).error(405), "GET");
    says(rig.post(CHAT, chat(json!({}))).error(400), "refused the conversation: not today");
    says(rig.post(TEXT, text(json!({"stream_options": {}}))).error(400), "`stream`");
    for words in ["maximum context length is 1048576 tokens", "prompt is too long"] {
        says(rig.post(TEXT, json!({"prompt": vec![9; CONTEXT]})).error(400), words);
    }
    says(rig.post("/v1/responses", json!({"input": "a", "previous_response_id": "b"})).error(404), "not stored");
    assert!(rig.post(TEXT, text(json!({"stream": "é".repeat(100_000)}))).body.len() < 2000);

    let anthropic = rig.post("/v1/messages", chat(json!({})));
    let error = json!({"type": "invalid_request_error", "message": "max_tokens: is required"});
    assert_eq!((anthropic.status, anthropic.body), (400, json!({"type": "error", "error": error}).to_string()));
}

#[test]
fn a_key_is_needed_everywhere_but_for_probes_and_metrics() {
    let rig = Rig::with(|setup| setup.settings.api_keys = vec!["first".into(), "second".into()]);
    for path in ["/health", "/health/live", "/metrics"] {
        assert_eq!(rig.get(path).status, 200);
    }
    for line in ["GET /v1/models", "GET /version", "GET /openapi.json", "POST /tokenize", "POST /v1/messages", "GET /x"]
    {
        rig.send_raw(line, &[], b"").reply().error(401);
    }
    let locked = rig.get("/");
    let open = rig.send_raw("GET /", &["X-Api-Key: first"], b"").reply();
    assert_eq!((locked.status, open.status, locked.body), (401, 200, open.body));
    for (header, status) in [
        ("Authorization: Bearer second", 200),
        ("authorization: bearer first", 200),
        ("X-Api-Key: first", 200),
        ("Authorization: Bearer firs", 401),
        ("Authorization: Bearer ", 401),
        ("Authorization: first", 401),
    ] {
        assert_eq!(rig.send_raw("GET /v1/models", &[header], b"").reply().status, status, "{header}");
    }
}

#[test]
fn cors_is_off_unless_origins_are_listed() {
    let allowed = |rig: &Rig, origin| {
        let headers = [&format!("Origin: {origin}"), "Access-Control-Request-Method: POST"];
        let reply = rig.send_raw("OPTIONS /v1/completions", &headers, b"").reply();
        reply.status == 200 && reply.header("access-control-allow-origin") == Some(origin)
    };
    assert!(!allowed(&Rig::new(), "https://a.example"));
    let rig = Rig::with(|setup| {
        setup.settings.allowed_origins = vec!["https://a.example".into()];
        setup.settings.api_keys = vec!["key".into()];
    });
    assert!(allowed(&rig, "https://a.example") && !allowed(&rig, "https://b.example"));
}
