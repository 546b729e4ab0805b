//! What GPT-OSS's template needs of a conversation.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use serde_json::{Map, Value};

use super::{ChatError, Message};
use crate::dialect::harmony::{CHANNEL, COMMENTARY, END, MESSAGE, ROLE, START};

/// How the template begins each call.
pub(super) const CALL_START: &str = "<|start|>assistant to=";

/// The template shows a message's first call only, and names each result after the call before it. So each call
/// becomes a message, which its result follows.
pub(super) fn pair_calls_with_results(messages: Vec<Message>) -> Vec<Message> {
    let mut paired = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.tool_calls.len() < 2 {
            paired.push(message);
            continue;
        }
        let mut calls: Vec<_> = take(&mut message.tool_calls).into_iter().map(Some).collect();
        let mut places = HashMap::<_, VecDeque<_>>::new();
        for (place, call) in calls.iter().flatten().enumerate() {
            places.entry(call.id.clone()).or_default().push_back(place);
        }
        // The first takes the text and the reasoning along.
        let mut caller = |call| {
            let (content, reasoning) = (take(&mut message.content), message.reasoning.take());
            Message { tool_calls: vec![call], reasoning, ..Message::new(ROLE, content) }
        };
        let mut first_unanswered = 0;
        while let Some(result) = messages.next_if(|next| next.role == "tool") {
            first_unanswered += calls[first_unanswered..].iter().take_while(|call| call.is_none()).count();
            let place = result.tool_call_id.as_ref().and_then(|id| places.get_mut(id)?.pop_front());
            paired.extend(calls.get_mut(place.unwrap_or(first_unanswered)).and_then(Option::take).map(&mut caller));
            paired.push(result);
        }
        paired.extend(calls.into_iter().flatten().map(caller));
    }
    paired
}

/// Takes the text from beside a call, which the template would show as reasoning and later drop, and gives it as the
/// message that the model wrote.
pub(super) fn take_preamble(message: &mut Message) -> String {
    let text = take(&mut message.content);
    if text.is_empty() { text } else { [START, ROLE, CHANNEL, COMMENTARY, MESSAGE, &text, END].concat() }
}

/// Fills in what the template would fail on: a missing description, and a default that it joins to a string.
pub(super) fn complete_tool(function: &mut Value) {
    if function["description"].is_null() {
        function["description"] = "".into();
    }
    let properties = function.pointer_mut("/parameters/properties").and_then(Value::as_object_mut);
    for property in properties.into_iter().flat_map(Map::values_mut) {
        let has_choices = property.get("enum").or(property.get("oneOf")).is_some();
        if let Some(default) = property.get_mut("default").filter(|default| has_choices && !default.is_string()) {
            *default = default.to_string().into();
        }
    }
}

/// The models know three efforts and always reason, so any other effort becomes the nearest.
pub(super) fn set_effort(variables: &mut Map<String, Value>) -> Result<(), ChatError> {
    const FIELD: &str = "reasoning_effort";
    let is_off = ["thinking", "enable_thinking"].iter().any(|switch| variables.get(*switch) == Some(&false.into()));
    let effort = match variables.get(FIELD).map(|effort| (effort, effort.as_str())) {
        None if is_off => "low",
        None | Some((_, Some("medium"))) => "medium",
        Some((_, Some("none" | "minimal" | "low"))) => "low",
        Some((_, Some("high" | "xhigh" | "max"))) => "high",
        Some((other, _)) => {
            let problem = format!("this model's effort is low, medium or high, and not {other}");
            return Err(ChatError::Inexpressible { field: FIELD, problem });
        }
    };
    variables.insert(FIELD.into(), effort.into());
    Ok(())
}
