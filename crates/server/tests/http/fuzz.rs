//! Good requests, each spoiled in a few seeded places.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::rig::{CHAT, Rig, TEXT, merge};

fn good_requests() -> Vec<(&'static str, Value)> {
    let schema = json!({"type": "object", "properties": {"k": {"type": "integer", "minimum": 1}}, "required": ["k"]});
    let sampling = json!({
        "stream": false, "temperature": 1, "top_p": 1, "top_k": 1, "seed": 1, "stop": ["x"], "stop_token_ids": [9],
        "logit_bias": {"7": 1}, "truncate_prompt_tokens": 900, "cache_salt": "s", "priority": 0, "max_tokens": 4,
    });
    let call = json!({"id": "c", "function": {"name": "f", "arguments": "{}"}});
    let chat = json!({
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "content": "b", "reasoning": "r", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "d"},
        ],
        "tools": [{"function": {"name": "f", "parameters": schema, "strict": true}}],
        "chat_template_kwargs": {"thinking": true}, "continue_final_message": false,
        "n": 2, "echo": true, "logprobs": true, "top_logprobs": 2, "prompt_logprobs": 1,
    });
    let text = json!({"prompt": [[5, 6], [7]], "echo": true, "logprobs": 1, "min_tokens": 1, "n": 1});
    let response = json!({
        "input": [
            {"role": "user", "content": "a"},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "d"},
            {"type": "custom_tool_call", "call_id": "e", "namespace": "n", "name": "g", "input": "i"},
            {"type": "tool_search_output", "call_id": "e", "tools": [{"type": "function", "name": "h"}]},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g"}]}], "top_logprobs": 1,
        "text": {"format": {"type": "json_schema", "schema": schema}}, "truncation": "auto", "metadata": {"a": "b"},
    });
    let message = json!({
        "system": "s",
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [
                {"type": "tool_reference", "tool_name": "f"}, {"type": "document", "source": {"type": "text", "data": "d"}},
            ]}]},
        ],
        "tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "auto"}, "stop_sequences": ["y"],
    });
    let bodies = [(CHAT, chat), (TEXT, text), ("/v1/responses", response), ("/v1/messages", message)];
    bodies.into_iter().map(|(path, body)| (path, merge(sampling.clone(), body))).collect()
}

/// Replaces one value, at any depth.
fn spoil(value: &mut Value, rng: &mut Rng) {
    let parts: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    if let Some(part) = rng.choice(parts).filter(|_| rng.u8(..8) > 0) {
        return spoil(part, rng);
    }
    let odd = json!([
        null, true, false, 0, 1, -1, 3, 0.5, 1e300, i64::MIN, i64::MAX, u64::MAX, "", " ", "\u{0}", "é🙂", "assistant",
        "</think>", "{", [], [[]], [null], {}, {"$ref": "#"},
    ]);
    *value = rng.choice(odd.as_array().unwrap()).unwrap().clone();
}

#[test]
fn a_spoiled_request_is_answered_or_refused_and_leaves_nothing_behind() {
    let rig = Rig::new();
    let requests = good_requests();
    rig.say("12");
    for (path, body) in &requests {
        rig.post(path, body).json();
    }
    let mut answered = 0;
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let (path, mut body) = rng.choice(&requests).unwrap().clone();
        body["stream"] = rng.bool().into();
        (0..rng.usize(1..=2)).for_each(|_| spoil(&mut body, &mut rng));
        let reply = rig.post(path, &body);
        assert!([200, 400].contains(&reply.status), "{path} {body}: {reply:?}");
        // A stream whose task panics just stops.
        let last = reply.body.trim_end().rsplit("\n\n").next().unwrap();
        let endings = ["{", "data: [DONE]", "event: message_stop", "event: response.completed", "event: response.inc"];
        assert!(endings.iter().any(|ending| last.starts_with(ending)), "{path} {body}: {reply:?}");
        answered += usize::from(reply.status == 200);
    }
    assert!((200..1800).contains(&answered), "{answered} were answered");
    rig.wait_for_load(0, 0);
}
