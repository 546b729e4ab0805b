//! Splits a reply's text into reasoning, content and tool calls as it arrives.
//!
//! Text is held back only while it could still be part of a marker or of a call's head, and nothing is taken back,
//! so the result does not depend on how the text was split into tokens.

mod calls;
mod harmony;
mod parameters;
mod scan;
mod tags;

use crate::dialect::{ReplyLayout, Thinking};
pub(crate) use harmony::HarmonyParser;
pub use parameters::ToolSchemas;
pub(crate) use scan::partial_suffix;
use tags::TagParser;

#[derive(Clone, Debug, PartialEq)]
pub enum Delta {
    Reasoning(String),
    Content(String),
    /// A tool call begins, with this name.
    Call(String),
    /// More JSON text of the latest call.
    Arguments(String),
}

impl Delta {
    /// Appends this delta to a list, or merges it into the list's last delta if it continues that one.
    pub fn append_to(self, deltas: &mut Vec<Delta>) {
        use Delta::{Arguments, Content, Reasoning};
        match (deltas.last_mut(), self) {
            (_, Reasoning(text) | Content(text) | Arguments(text)) if text.is_empty() => {}
            (Some(Reasoning(text)), Reasoning(more))
            | (Some(Content(text)), Content(more))
            | (Some(Arguments(text)), Arguments(more)) => *text += &more,
            (_, delta) => deltas.push(delta),
        }
    }
}

pub(crate) enum Parser {
    Tags(TagParser),
    Harmony(HarmonyParser),
}

impl Parser {
    pub(crate) fn new(layout: ReplyLayout, schemas: ToolSchemas) -> Self {
        match layout.thinking {
            Thinking::Channels => Self::Harmony(HarmonyParser::new(layout, schemas)),
            _ => Self::Tags(TagParser::new(layout, schemas)),
        }
    }

    pub(crate) fn is_reasoning(&self) -> bool {
        match self {
            Self::Tags(parser) => parser.is_reasoning(),
            Self::Harmony(parser) => parser.is_reasoning(),
        }
    }

    pub(crate) fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        match self {
            Self::Tags(parser) => parser.push(text, deltas),
            Self::Harmony(parser) => parser.push(text, deltas),
        }
    }

    /// Reports all that was held back. If the model `ended_turn` itself, what it left open was meant.
    pub(crate) fn finish(&mut self, ended_turn: bool, deltas: &mut Vec<Delta>) {
        match self {
            Self::Tags(parser) if ended_turn => parser.finish_turn(deltas),
            Self::Tags(parser) => parser.finish(deltas),
            Self::Harmony(parser) => parser.finish(ended_turn, deltas),
        }
    }
}
