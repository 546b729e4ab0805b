use std::time::Duration;

use serde_json::json;

use crate::rig::{CHAT, Rig, TEXT, chat, endless, eventually, text};

fn one_slow_slot() -> Rig {
    let rig = Rig::with(|setup| setup.slots = 1);
    rig.script().step_time = Duration::from_millis(1);
    rig
}

fn probes(rig: &Rig) -> [u16; 2] {
    ["/health/live", "/health"].map(|path| rig.get(path).status)
}

#[test]
fn a_loading_server_is_alive_but_not_ready() {
    let (rig, model) = Rig::loading(|_| {});
    assert_eq!((probes(&rig), rig.metric("octavo_ready")), ([200, 503], 0.0));
    assert_eq!(rig.post(TEXT, text(json!({}))).error(503)["message"], "the model is still loading");
    rig.serve(model);
    assert_eq!((probes(&rig), rig.metric("octavo_ready")), ([200, 200], 1.0));
}

#[test]
fn a_disconnect_frees_a_running_or_queued_request() {
    let rig = one_slow_slot();
    for stream in [true, false] {
        let running = rig.send(TEXT, endless(stream));
        rig.wait_for_load(1, 0);
        let queued = rig.send(TEXT, endless(stream));
        rig.wait_for_load(1, 1);
        drop(queued);
        rig.wait_for_load(1, 0);
        drop(running);
        rig.post(CHAT, chat(json!({}))).json();
        eventually("free pages", || {
            rig.metric("vllm:kv_cache_usage_perc") + rig.metric("vllm:num_requests_running") == 0.0
        });
    }
}

#[test]
fn a_stop_string_frees_its_sequence() {
    let rig = one_slow_slot();
    rig.say("12");
    rig.post(TEXT, crate::rig::merge(endless(false), json!({"stop": "2"}))).json();
    rig.wait_for_load(0, 0);
}

#[test]
fn a_drain_finishes_running_streams_and_refuses_the_rest() {
    let rig = one_slow_slot();
    rig.say("123");
    rig.script().paused = true;
    let running = rig.send(TEXT, text(json!({"stream": true})));
    rig.wait_for_load(1, 0);
    let queued = rig.send(TEXT, text(json!({"stream": true})));
    rig.wait_for_load(1, 1);
    std::thread::scope(|scope| {
        scope.spawn(|| rig.runtime.block_on(rig.server.shut_down(Duration::from_secs(60))));
        queued.reply().error(503);
        rig.post(TEXT, text(json!({}))).error(503);
        assert_eq!(probes(&rig), [200, 503]);
        rig.script().paused = false;
        assert_eq!(running.reply().events()[3]["choices"][0]["finish_reason"], "stop");
    });
}

#[test]
fn a_drain_finishes_every_choice_of_a_request_that_has_started() {
    let rig = Rig::with(|setup| setup.slots = 2);
    rig.say("123");
    rig.script().paused = true;
    let half_started = rig.send(TEXT, text(json!({"n": 4})));
    eventually("two choices to start", || rig.metric("vllm:prompt_tokens_total") > 0.0);
    let queued = rig.send(TEXT, text(json!({"n": 2})));
    eventually("both to be taken", || matches!(rig.engine.stats(), stats if stats.running + stats.waiting == 6));
    std::thread::scope(|scope| {
        scope.spawn(|| rig.runtime.block_on(rig.server.shut_down(Duration::from_secs(60))));
        assert_eq!(queued.reply().error(503)["message"], "the server is shutting down");
        rig.script().paused = false;
        let reply = half_started.reply().json();
        assert_eq!(Vec::from_iter(reply["choices"].as_array().unwrap().iter().map(|it| &it["text"])), ["123"; 4]);
    });
}

#[test]
fn a_drain_refuses_a_request_that_is_still_being_tokenised() {
    let rig = Rig::new();
    let tokenising = rig.send("/tokenize", json!({"prompt": "oak ".repeat(100_000)}));
    eventually("the work to start", || rig.metric("octavo_prepare_bytes") > 1e7);
    rig.runtime.block_on(rig.server.shut_down(Duration::ZERO));
    assert_eq!(tokenising.reply().error(503)["message"], "the server is shutting down");
}

#[test]
fn a_stream_that_outlasts_the_grace_period_ends_with_an_error() {
    let rig = one_slow_slot();
    let mut stream = rig.send(TEXT, endless(true));
    stream.skip_to("data: ");
    rig.runtime.block_on(rig.server.shut_down(Duration::from_millis(10)));
    let rest = stream.rest();
    assert!(rest.contains("the server is shutting down") && rest.ends_with("data: [DONE]\n\n"), "{rest}");
}

#[test]
fn a_dead_device_fails_every_request_in_its_own_api_and_both_probes() {
    let rig = Rig::with(|setup| setup.slots = 3);
    rig.script().step_time = Duration::from_millis(1);
    let body = chat(json!({"input": "a", "stream": true, "ignore_eos": true, "max_tokens": 100_000}));
    let streams =
        [(CHAT, "data: {\"error\""), ("/v1/messages", "event: error"), ("/v1/responses", "event: response.failed")];
    let streams = streams.map(|(path, event)| {
        let mut stream = rig.send(path, &body);
        stream.skip_to("data: ");
        (stream, event)
    });
    let queued = rig.send(CHAT, &body);
    rig.wait_for_load(3, 1);
    rig.script().device_fails = true;
    for (stream, event) in streams {
        let rest = stream.rest();
        assert!(rest.split_once(event).is_some_and(|(_, error)| error.contains("fell off the bus")), "{rest}");
    }
    queued.reply().error(500);
    eventually("both probes to fail", || probes(&rig) == [503, 503]);
}

#[test]
fn logits_that_are_not_finite_fail_one_request() {
    let rig = Rig::new();
    rig.script().not_finite = true;
    rig.post(TEXT, text(json!({"stream": true}))).error(500);
    rig.script().not_finite = false;
    rig.post(TEXT, text(json!({}))).json();
    assert_eq!(rig.metric("octavo_not_finite_requests_total"), 1.0);
}

#[test]
fn a_silent_stream_gets_keep_alives_when_they_are_on() {
    let rig = Rig::with(|setup| setup.settings.sse_keep_alive = Some(Duration::from_millis(5)));
    rig.script().paused = true;
    let mut stream = rig.send(CHAT, chat(json!({"stream": true})));
    stream.skip_to(": keep-alive");
    stream.skip_to(": keep-alive");
    rig.script().paused = false;
    assert!(stream.rest().contains(r#""role":"assistant""#));
}
