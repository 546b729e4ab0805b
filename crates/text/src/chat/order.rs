//! Puts any conversation in an order that a template takes.
//!
//! What the template takes as it stands is left alone. Text only ever joins its neighbours, and never moves past
//! another message, so the prompt of a conversation's start stays a prefix of the prompt of the whole.

use super::{Message, ToolCall};

/// The orders of roles that a template shows in full, and in place.
#[derive(Clone, Copy)]
pub(super) struct Order {
    /// How many system messages may open a conversation.
    opening_systems: usize,
    /// A conversation may consist of a system message.
    lone_system: bool,
    /// A system message may follow another turn. DeepSeek's templates would move it to the head.
    late_system: bool,
    /// Turns need not alternate from a user's first.
    any_turns: bool,
    tool_results: bool,
    /// A tool's result need not follow a call.
    stray_results: bool,
}

impl Order {
    pub(super) const ANY: Self = Self {
        opening_systems: usize::MAX,
        lone_system: true,
        late_system: true,
        any_turns: true,
        tool_results: true,
        stray_results: true,
    };

    /// Tries orders on a template. `render` gives none where the template refuses.
    pub(super) fn probe(render: impl Fn(Vec<Message>) -> Option<String>) -> Self {
        let shows = |roles: &[&str]| {
            let messages: Vec<_> = roles.iter().enumerate().map(|(index, role)| sample(role, index)).collect();
            let Some(prompt) = render(messages.clone()) else { return false };
            let texts = messages.iter().filter(|message| message.tool_calls.is_empty());
            let places: Option<Vec<_>> = texts.map(|message| prompt.find(&message.content)).collect();
            places.is_some_and(|places| places.is_sorted())
        };
        // A template that fails the plainest chat has a purpose of its own.
        if !shows(&["user", "assistant", "user"]) {
            return Self::ANY;
        }
        let opening_systems = match () {
            () if !shows(&["system", "user", "assistant", "user"]) => 0,
            () if !shows(&["system", "system", "user"]) => 1,
            () => usize::MAX,
        };
        let any_turns = shows(&["assistant", "user", "user", "assistant", "assistant", "user"]);
        Self {
            opening_systems,
            lone_system: shows(&["system"]),
            late_system: shows(&["user", "system", "assistant", "system", "user"]),
            any_turns,
            tool_results: shows(&["user", "call", "tool"]) || shows(&["user", "assistant", "tool"]),
            stray_results: any_turns && shows(&["user", "tool", "assistant", "tool"]),
        }
    }

    pub(super) fn arrange(self, messages: Vec<Message>) -> Vec<Message> {
        let opening = messages.iter().take_while(|message| message.is_system()).count();
        let opens_with_system = self.opening_systems > 0 && (self.lone_system || opening < messages.len());
        let mut turns: Vec<Message> = Vec::with_capacity(messages.len());
        let mut follows_recast = false;
        for (index, mut message) in messages.into_iter().enumerate() {
            let awaits_result = turns.last().is_some_and(|last| last.role == "tool" || !last.tool_calls.is_empty());
            let is_recast = match &*message.role {
                _ if index < opening => !opens_with_system,
                _ if message.is_system() => !self.late_system,
                "tool" => !(self.tool_results && (self.stray_results || awaits_result)),
                _ => false,
            };
            if is_recast {
                let label = if message.role == "tool" { "Tool result: " } else { "" };
                message = Message::new("user", label.to_owned() + &message.content);
            }
            let joins = |last: &Message| match &*message.role {
                "user" => last.role == "user" && (is_recast || follows_recast || !self.any_turns),
                "assistant" => last.role == "assistant" && !self.any_turns,
                _ => index < opening && index >= self.opening_systems,
            };
            match turns.last_mut().filter(|last| joins(last)) {
                Some(last) => last.join(message),
                None => {
                    let has_turns = turns.last().is_some_and(|last| !last.is_system());
                    let missing = match &*message.role {
                        "user" if awaits_result && self.tool_results => Some("assistant"),
                        "assistant" if !has_turns => Some("user"),
                        _ => None,
                    };
                    turns.extend(missing.filter(|_| !self.any_turns).map(|role| Message::new(role, "")));
                    turns.push(message);
                }
            }
            follows_recast = is_recast;
        }
        turns
    }
}

impl Message {
    fn is_system(&self) -> bool {
        self.role == "system" || self.role == "developer"
    }

    fn join(&mut self, next: Self) {
        let append = |text: &mut String, more: &str| {
            text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n\n" }, more]);
        };
        append(&mut self.content, &next.content);
        if let Some(reasoning) = &next.reasoning {
            append(self.reasoning.get_or_insert_default(), reasoning);
        }
        self.tool_calls.extend(next.tool_calls);
    }
}

/// `call` stands for an assistant's message with a call.
fn sample(role: &str, index: usize) -> Message {
    let id = "sample_id".to_owned();
    let message = Message::new(role, format!("sample text {index}"));
    match role {
        "call" => {
            let call = ToolCall { id, name: "sample_call".into(), arguments: "{}".into() };
            Message { tool_calls: vec![call], ..Message::new("assistant", "") }
        }
        "tool" => Message { tool_call_id: Some(id), ..message },
        _ => message,
    }
}
