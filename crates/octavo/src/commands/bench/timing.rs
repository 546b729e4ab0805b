//! Sends one conversation, and times the chunks of each reply.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::prompts::Conversation;
use super::results::RequestTiming;
use crate::client::Client;

/// The turns that succeeded, and the error that ended the conversation early if one did.
pub(super) async fn converse(
    client: &Client,
    path: &str,
    conversation: Conversation,
    pause: Duration,
) -> (Vec<RequestTiming>, Option<anyhow::Error>) {
    let mut timings = Vec::new();
    let mut history = Vec::new();
    for (turn, mut body) in conversation.into_iter().enumerate() {
        if turn > 0 && !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        if let Some(messages) = body.get_mut("messages").and_then(Value::as_array_mut) {
            history.append(messages);
            messages.clone_from(&history);
        }
        match time_request(client, path, body, turn).await {
            Ok((timing, reply)) => {
                timings.push(timing);
                history.push(json!({"role": "assistant", "content": reply}));
            }
            Err(error) => return (timings, Some(error)),
        }
    }
    (timings, None)
}

/// Also gives a chat's reply. That includes its reasoning, in which a reply of fixed length often ends.
async fn time_request(client: &Client, path: &str, body: Value, turn: usize) -> Result<(RequestTiming, String)> {
    let sent = Instant::now();
    let mut chunks = client.stream(path, body).await?;
    let mut arrivals = Vec::new();
    let mut reply = String::new();
    let mut usage = Value::Null;
    while let Some(mut chunk) = chunks.next().await? {
        if let Some(choice) = chunk["choices"].get(0).filter(|choice| !only_names_the_role(choice)) {
            arrivals.push(sent.elapsed());
            let delta = |field: &str| choice["delta"][field].as_str();
            reply.extend(delta("reasoning").or(delta("reasoning_content")).into_iter().chain(delta("content")));
        }
        if let Some(counts) = chunk.get_mut("usage").filter(|counts| counts.is_object()) {
            usage = counts.take();
        }
    }
    ensure!(!arrivals.is_empty(), "the reply held no token");
    let count = |name: &str| usage[name].as_u64().context("the server's stream reports no usage");
    let timing = RequestTiming {
        turn,
        arrivals,
        input_tokens: count("prompt_tokens")?,
        output_tokens: count("completion_tokens")?,
        cached_tokens: usage["prompt_tokens_details"]["cached_tokens"].as_u64(),
    };
    Ok((timing, reply))
}

fn only_names_the_role(choice: &Value) -> bool {
    let Some(delta) = choice["delta"].as_object().filter(|_| choice["finish_reason"].is_null()) else { return false };
    let is_empty = |value: &Value| value.is_null() || value == "";
    delta.get("role").is_some_and(Value::is_string) && delta.iter().all(|(key, value)| key == "role" || is_empty(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_that_only_names_the_role_is_not_a_token() {
        assert!(only_names_the_role(&json!({"delta": {"role": "assistant", "content": ""}})));
        assert!(!only_names_the_role(&json!({"delta": {"role": "assistant", "content": "a"}})));
        assert!(!only_names_the_role(&json!({"text": ""})));
    }
}
