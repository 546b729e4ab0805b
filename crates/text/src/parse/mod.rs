//! Splits a reply's text into reasoning, content and tool calls as it arrives.
//!
//! Text is held back only while it could still be part of a marker or of a call's head, and nothing is taken back,
//! so the result does not depend on how the text was split into tokens.

mod calls;
mod scan;

use crate::format::{END_THINK, ReplyLayout, THINK, Thinking};
use calls::CallParser;
pub(crate) use scan::partial_suffix;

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

#[derive(Clone, Copy, PartialEq)]
enum Section {
    /// Too little has come to say whether the reply opens with `<think>`.
    Start {
        thinking: bool,
    },
    Reasoning,
    Answer,
}

pub(crate) struct Parser {
    section: Section,
    held: String,
    calls: Option<CallParser>,
}

impl Parser {
    pub(crate) fn new(layout: ReplyLayout) -> Self {
        let section = match layout.thinking {
            Thinking::Never => Section::Answer,
            thinking => Section::Start { thinking: thinking == Thinking::Already },
        };
        let calls = layout.tools.map(|format| CallParser::new(format.syntax(), layout.one_call));
        Self { section, held: String::new(), calls }
    }

    pub(crate) fn is_reasoning(&self) -> bool {
        matches!(self.section, Section::Reasoning | Section::Start { thinking: true })
    }

    pub(crate) fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        self.held += text;
        if let Section::Start { thinking } = self.section {
            if self.held.starts_with(THINK) {
                self.held.drain(..THINK.len());
                self.section = Section::Reasoning;
            } else if !THINK.starts_with(&self.held) {
                self.section = if thinking { Section::Reasoning } else { Section::Answer };
            }
        }
        if self.section == Section::Reasoning {
            let end = self.held.find(END_THINK);
            let certain = end.unwrap_or_else(|| self.held.len() - partial_suffix(&self.held, END_THINK));
            Delta::Reasoning(self.held.drain(..certain).collect()).append_to(deltas);
            if end.is_some() {
                self.held.drain(..END_THINK.len());
                self.section = Section::Answer;
            }
        }
        if self.section == Section::Answer {
            self.answer(deltas);
        }
    }

    pub(crate) fn finish(&mut self, deltas: &mut Vec<Delta>) {
        if self.is_reasoning() {
            return Delta::Reasoning(std::mem::take(&mut self.held)).append_to(deltas);
        }
        self.answer(deltas);
        if let Some(calls) = &mut self.calls {
            calls.finish(deltas);
        }
    }

    fn answer(&mut self, deltas: &mut Vec<Delta>) {
        let text = std::mem::take(&mut self.held);
        match &mut self.calls {
            Some(calls) => calls.push(&text, deltas),
            None => Delta::Content(text).append_to(deltas),
        }
    }
}
