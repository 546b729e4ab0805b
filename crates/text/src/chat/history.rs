//! Restates earlier calls as a dialect's templates need them.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::Message;
use crate::dialect::{CallIds, Dialect, numbered_id};

pub(super) fn restate_calls(dialect: Dialect, messages: &mut [Message]) {
    match dialect.description().ids {
        CallIds::Any => {}
        CallIds::NineCharacters => {
            for message in messages.iter_mut() {
                let ids = message.tool_calls.iter_mut().map(|call| &mut call.id).chain(&mut message.tool_call_id);
                ids.for_each(|id| *id = nine_characters(id));
            }
        }
        CallIds::Numbered => number_calls(messages),
        CallIds::Positional => sort_results(messages),
    }
    if dialect.syntax().parameters.is_some() {
        // Only an object can be written as elements, and the arguments of a call that was cut short are none.
        for call in messages.iter_mut().flat_map(|message| &mut message.tool_calls) {
            if !serde_json::from_str(&call.arguments).is_ok_and(|arguments: Value| arguments.is_object()) {
                call.arguments = json!({"INVALID_JSON": call.arguments}).to_string();
            }
        }
    }
}

fn nine_characters(id: &str) -> String {
    let id = format!("{:0>9}", id.replace(|character: char| !character.is_ascii_alphanumeric(), ""));
    id[id.len() - 9..].to_owned()
}

/// Between two turns of the assistant, the results of the latest calls trade places until they are in the calls' order.
fn sort_results(messages: &mut [Message]) {
    // The places of the calls that have no result yet. A client may give several the same id.
    let mut places = HashMap::<String, VecDeque<usize>>::new();
    for round in messages.chunk_by_mut(|_, next| next.role != "assistant") {
        if !round[0].tool_calls.is_empty() {
            places = HashMap::new();
        }
        for (place, call) in round[0].tool_calls.iter().enumerate() {
            places.entry(call.id.clone()).or_default().push_back(place);
        }
        let (mut slots, mut results) = (Vec::new(), Vec::new());
        for message in round.iter_mut().filter(|message| message.role == "tool") {
            let id = message.tool_call_id.as_deref().unwrap_or_default();
            if let Some(place) = places.get_mut(id).and_then(VecDeque::pop_front) {
                results.push((place, std::mem::take(message)));
                slots.push(message);
            }
        }
        results.sort_by_key(|(place, _)| *place);
        slots.into_iter().zip(results).for_each(|(slot, (_, result))| *slot = result);
    }
}

/// The model names a tool by writing an id, and copies the form of those that it has seen.
fn number_calls(messages: &mut [Message]) {
    let mut calls = 0;
    // The latest calls that have no result yet. A client may give several the same id.
    let mut new_ids = HashMap::<String, VecDeque<String>>::new();
    for message in messages {
        if !message.tool_calls.is_empty() {
            new_ids = HashMap::new();
        }
        for call in &mut message.tool_calls {
            let old = std::mem::replace(&mut call.id, numbered_id(&call.name, calls));
            new_ids.entry(old).or_default().push_back(call.id.clone());
            calls += 1;
        }
        if message.role == "tool" {
            let old = message.tool_call_id.as_deref().unwrap_or_default();
            message.tool_call_id = new_ids.get_mut(old).and_then(VecDeque::pop_front).or(message.tool_call_id.take());
        }
    }
}
