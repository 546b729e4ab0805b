use std::io::{Read, Write};
use std::time::Duration;

use octavo_server::{Limits, ServerSettings};
use serde_json::json;

use crate::rig::{CHAT, Reply, Rig, TEXT, chat, endless, eventually, merge, text};

#[track_caller]
fn assert_names(reply: Reply, status: u16, flag: &str) {
    let error = reply.error(status);
    assert!(error["message"].as_str().unwrap().contains(flag), "{error}");
}

#[test]
fn each_size_limit_takes_its_value_and_names_its_flag_past_it() {
    let limits = Limits {
        body_bytes: 1000,
        json_depth: 5,
        prompt_bytes: 200,
        messages: 3,
        choices: 4,
        stop_strings: 2,
        schema_bytes: 60,
        ..Limits::default()
    };
    let rig = Rig::with(|setup| setup.settings.limits = limits);
    let check = |path, flag, status, limit: usize, body: &dyn Fn(usize) -> String| {
        rig.post(path, body(limit)).json();
        assert_names(rig.post(path, body(limit + 1)), status, flag);
    };
    check(TEXT, "--max-body-bytes", 413, 1000, &|size| format!("{:size$}", r#"{"prompt": "a"}"#));
    check(TEXT, "--max-json-depth", 400, 4, &|n| {
        format!(r#"{{"prompt": "[[[[[[", "x": {}{}}}"#, "[".repeat(n), "]".repeat(n))
    });
    check(TEXT, "--max-prompt-bytes", 400, 200, &|size| json!({"prompt": "a".repeat(size)}).to_string());
    check(CHAT, "--max-messages", 400, 3, &|n| json!({"messages": vec![json!({"role": "user"}); n]}).to_string());
    check(TEXT, "--max-choices", 400, 2, &|n| json!({"prompt": ["a", "b"], "n": n}).to_string());
    check(TEXT, "--max-choices", 400, 4, &|n| text(json!({"n": n})).to_string());
    check(TEXT, "--max-stop-strings", 400, 2, &|n| text(json!({"stop": vec!["a"; n]})).to_string());
    check(TEXT, "--max-schema-bytes", 400, 60, &|size| text(json!({"guided_regex": "a".repeat(size)})).to_string());
    let tools = |size: usize| json!({"tools": [{"function": {"name": "a".repeat(size - 26)}}]});
    check(CHAT, "--max-schema-bytes", 400, 60, &|size| chat(tools(size)).to_string());
}

#[test]
fn a_full_queue_refuses_at_once_and_serves_the_rest_by_priority() {
    let rig = Rig::with(|setup| {
        setup.slots = 1;
        (setup.settings.limits.queued_requests, setup.settings.limits.queued_tokens) = (2, 10);
    });
    rig.script().paused = true;
    let running = rig.send(TEXT, json!({"prompt": vec![20; 11]}));
    rig.wait_for_load(1, 0);
    let queued = rig.send(TEXT, json!({"prompt": vec![21; 6]}));
    rig.wait_for_load(1, 1);
    assert_names(rig.post(TEXT, json!({"prompt": vec![22; 5]})), 429, "--max-num-queued-tokens");
    assert_names(rig.post(TEXT, json!({"prompt": [22], "n": 2})), 429, "--max-num-queued-reqs");
    let urgent = rig.send(TEXT, json!({"prompt": [23], "priority": -1}));
    rig.wait_for_load(1, 2);
    let refused = rig.post(TEXT, text(json!({"stream": true})));
    assert_eq!((refused.status, refused.header("retry-after")), (429, Some("1")));
    assert_eq!((rig.get("/health").status, rig.metric("vllm:num_requests_waiting")), (200, 2.0));

    rig.script().paused = false;
    assert_eq!([running, queued, urgent].map(|request| request.reply().status), [200; 3]);
    assert_eq!(Vec::from_iter(rig.script().admitted.iter().map(|admitted| admitted.tokens[0])), [20, 23, 21]);
}

#[test]
fn an_echo_of_too_many_bytes_is_refused() {
    let rig = Rig::with(|setup| setup.settings.limits.body_bytes = 1000);
    let messages = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "a".repeat(250)}]);
    for (path, body) in [(TEXT, json!({"prompt": "a".repeat(250)})), (CHAT, json!({"messages": messages}))] {
        rig.post(path, merge(body.clone(), json!({"echo": true, "n": 4}))).json();
        let error = rig.post(path, merge(body, json!({"echo": true, "n": 5}))).error(400);
        assert_eq!(error["message"], "echo: has 1250 bytes to repeat in all, but the limit is 1000 (--max-body-bytes)");
    }
}

#[test]
fn an_upload_that_is_too_large_is_refused_before_it_is_sent() {
    let head = "POST /v1/completions HTTP/1.1\r\nContent-Length: 10000000000\r\nExpect: 100-continue\r\n\r\n";
    let rig = Rig::new();
    assert_names(rig.send_bytes(head.as_bytes()).reply(), 413, "--max-body-bytes");
}

#[test]
fn unfinished_uploads_keep_out_only_requests_of_their_own_size() {
    let rig = Rig::with(|setup| setup.settings.limits.prepare_bytes = 16 << 20);
    let padded = |size: usize| r#"{"prompt": "a"}"#.to_owned() + &" ".repeat(size);
    let head = b"POST /v1/completions HTTP/1.0\r\nContent-Length: 1048576\r\n\r\n{";
    let unfinished = [(); 2].map(|()| rig.send_bytes(head));
    eventually("both to have room", || rig.metric("octavo_prepare_bytes") == f64::from(2 << 20));
    assert_names(rig.post(TEXT, padded(1 << 20)), 429, "--max-prepare-bytes");
    for size in [0, 100 << 10] {
        rig.post(TEXT, padded(size)).json();
    }
    drop(unfinished);
    rig.post(TEXT, padded(3 << 20)).json();
    eventually("all room to be free", || rig.metric("octavo_prepare_bytes") == 0.0);
}

#[test]
fn a_body_of_unknown_length_grows_to_its_limit() {
    let rig =
        Rig::with(|setup| (setup.settings.limits.body_bytes, setup.settings.limits.prepare_bytes) = (1 << 20, 1 << 20));
    let head = "POST /v1/completions HTTP/1.1\r\nContent-Type: application/json\r\nConnection: close\r\n\
                Transfer-Encoding: chunked\r\n\r\nf\r\n{\"prompt\": \"a\"}\r\n";
    let send = |chunks| {
        let mut connection = rig.send_bytes(head.as_bytes());
        let body = format!("8000\r\n{}\r\n", " ".repeat(0x8000)).repeat(chunks) + "0\r\n\r\n";
        connection.0.get_mut().write_all(body.as_bytes()).unwrap();
        connection.reply()
    };
    assert_eq!(send(31).status, 200);
    assert_names(send(32), 413, "--max-body-bytes");
}

#[test]
fn json_that_would_outgrow_the_budget_is_not_parsed() {
    let rig = Rig::with(|setup| setup.settings.limits.prepare_bytes = 16 << 20);
    rig.post(CHAT, chat(json!({"documents": vec![[0]; 10_000]}))).json();
    let error = rig.post(CHAT, chat(json!({"documents": vec![[0]; 100_000]}))).error(400);
    let expected = "documents: has too many values to parse in 8388608 bytes, half of --max-prepare-bytes";
    assert_eq!(error["message"], expected);
}

#[test]
fn token_ids_meet_the_same_checks_whichever_parser_reads_them() {
    let rig = Rig::with(|setup| setup.settings.limits.prepare_bytes = 1 << 20);
    let ids = |count: usize| json!({"prompt": vec![20; count], "max_tokens": 1}).to_string();
    let most_ids = (1 << 19) / size_of::<serde_json::Value>() - 3;
    let written = [
        r#"{"prompt": [ 20 ,21 ], "truncate_prompt_tokens": 1}"#,
        r#"{"pr\u006fmpt": [20, 2.1e1, -0]}"#,
        r#"{"prompt": [20], "prompt": [21]}"#,
        r#"{"prompt": [20], "prompt": "a"}"#,
        r#"{"prompt": [20], "prompt": null}"#,
        r#"{"prompt": []}"#,
        r#"{"prompt": [640, 20], "truncate_prompt_tokens": 1}"#,
        r#"{"prompt": [640], "logprobs": "a"}"#,
        r#"{"prompt": [20, -1]}"#,
        r#"{"prompt": [20, 4294967296]}"#,
        r#"{"prompt": [20, "a"]}"#,
        r#"{"prompt": [20, 021]}"#,
        r#"{"prompt": [20]} x"#,
        r#"[20]"#,
    ];
    // The route that only renders has just the general parser.
    for body in written.map(String::from).into_iter().chain([ids(most_ids), ids(most_ids + 1)]) {
        let (run, rendered) = (rig.post(TEXT, &body), rig.post("/v1/completions/render", &body));
        match run.status {
            200 => assert_eq!(json!(rig.last_admitted().tokens), rendered.json()[0]["token_ids"]),
            _ => assert_eq!(run.error(400), rendered.error(400)),
        }
    }
    assert_names(rig.post(TEXT, ids(most_ids + 1)), 400, "prompt: has too many values");
}

#[test]
fn a_prompt_far_past_the_context_is_not_tokenised_to_its_end() {
    let rig = Rig::with(|setup| setup.context_tokens = 1000);
    let prompt = "山 oak ".repeat(20_000);
    let all = rig.post("/tokenize", json!({"prompt": prompt})).json()["count"].as_u64().unwrap();
    let error = rig.post(TEXT, json!({"prompt": prompt})).error(400);
    let start = "prompt: this model's maximum context length is 1000 tokens, and a prompt of more than ";
    let counted = error["message"].as_str().unwrap().strip_prefix(start).unwrap().split(' ').next().unwrap();
    assert!((1000..all / 2).contains(&counted.parse().unwrap()), "{error}");
    rig.post(TEXT, json!({"prompt": prompt, "truncate_prompt_tokens": 10})).json();
}

#[test]
fn a_slow_reader_gets_the_whole_of_a_large_reply() {
    let rig = Rig::with(|setup| setup.settings.limits.idle_timeout = Duration::from_secs(2));
    let messages = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "a".repeat(100_000)}]);
    let body = json!({"messages": messages, "echo": true, "n": 100, "truncate_prompt_tokens": 10});
    let mut connection = rig.send(CHAT, body);
    // At this pace the kernel's default buffers take longer than the timeout to have room again.
    for _ in 0..60 {
        connection.0.read_exact(&mut [0; 20 << 10]).unwrap();
        std::thread::sleep(Duration::from_millis(50));
    }
    assert!(connection.rest().contains(r#""usage":"#));
}

fn impatient() -> Rig {
    let patience = Duration::from_millis(500);
    Rig::with(|setup| (setup.settings.limits.header_timeout, setup.settings.limits.idle_timeout) = (patience, patience))
}

#[test]
fn a_silent_client_is_dropped_but_a_waiting_one_is_not() {
    let rig = impatient();
    rig.script().paused = true;
    let waiting = [false, true].map(|stream| rig.send(TEXT, text(json!({"stream": stream}))));
    eventually("both to be queued", || matches!(rig.engine.stats(), stats if stats.running + stats.waiting == 2));

    let half_a_body = rig.send_bytes(b"POST /v1/completions HTTP/1.0\r\nContent-Length: 9\r\n\r\n{");
    for silent in [rig.send_bytes(b""), rig.send_bytes(b"GET /health HTTP/1.1\r\n")] {
        assert_eq!(silent.rest(), "");
    }
    assert_names(half_a_body.reply(), 408, "--idle-timeout");

    rig.script().paused = false;
    assert_eq!(waiting.map(|request| request.reply().status), [200; 2]);
}

#[test]
fn a_client_that_stops_reading_loses_its_request() {
    let rig = impatient();
    // Long ids make long chunks, which soon fill the socket's buffers.
    let fields = json!({"n": 8, "logprobs": 3, "request_id": "a".repeat(128)});
    rig.script().step_time = Duration::from_micros(200);
    let mut stalled = rig.send(TEXT, merge(endless(true), fields));
    stalled.skip_to("data: ");
    rig.wait_for_load(0, 0);
    eventually("eight aborts", || rig.get("/metrics").body.contains("finished_reason=\"abort\"} 8"));
}

#[test]
fn settings_that_cannot_work_are_refused_by_flag() {
    let named = ServerSettings { model_names: vec!["a".into()], ..ServerSettings::default() };
    named.check().unwrap();
    for (flag, settings) in [
        ("--api-key", ServerSettings { api_keys: vec![String::new()], ..named.clone() }),
        ("--allowed-origins", ServerSettings { allowed_origins: vec!["https://a.example/".into()], ..named.clone() }),
        ("--sse-keep-alive-interval", ServerSettings { sse_keep_alive: Some(Duration::ZERO), ..named.clone() }),
        ("--max-logprobs", ServerSettings { limits: Limits { logprobs: 21, ..Limits::default() }, ..named.clone() }),
    ] {
        assert!(settings.check().unwrap_err().to_string().contains(flag));
    }
}
