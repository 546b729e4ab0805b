//! A reply with its reasoning between `<think>` tags, if it has any, and its calls in the text after that.

use std::mem::take;

use super::calls::CallParser;
use super::{Delta, ToolSchemas, partial_suffix};
use crate::dialect::{END_THINK, ReplyLayout, Thinking};

#[derive(Clone, Copy, PartialEq)]
enum Section {
    /// Too little has come to say whether the reply opens with `<think>`.
    Start {
        thinking: bool,
    },
    Reasoning,
    Answer,
}

pub(crate) struct TagParser {
    section: Section,
    /// What may open the reasoning.
    openings: &'static [&'static str],
    held: String,
    calls: Option<CallParser>,
    openers: &'static [&'static str],
    /// The reasoning from an opener on. It is a call if the turn ends with the reasoning still open.
    possible_calls: String,
    /// The reasoning reported so far, while no tag has shown that it is any.
    possible_answer: Option<String>,
}

impl TagParser {
    pub(super) fn new(layout: ReplyLayout, schemas: ToolSchemas) -> Self {
        let section = match layout.thinking {
            Thinking::Never => Section::Answer,
            thinking => Section::Start { thinking: thinking == Thinking::Already },
        };
        let calls = layout.tools.map(|dialect| CallParser::new(dialect.syntax(), schemas, layout.one_call));
        Self {
            section,
            openings: layout.thinking.openings(),
            held: String::new(),
            calls,
            openers: layout.tools.map_or(&[], |dialect| dialect.syntax().openers),
            possible_calls: String::new(),
            possible_answer: layout.unopened.then(String::new),
        }
    }

    pub(super) fn is_reasoning(&self) -> bool {
        matches!(self.section, Section::Reasoning | Section::Start { thinking: true })
    }

    pub(super) fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        self.held += text;
        if let Section::Start { thinking } = self.section {
            if let Some(opening) = self.openings.iter().find(|opening| self.held.starts_with(*opening)) {
                self.held.drain(..opening.len());
                self.possible_answer = None;
                self.section = Section::Reasoning;
            } else if !self.openings.iter().any(|opening| opening.starts_with(&self.held)) {
                self.section = if thinking { Section::Reasoning } else { Section::Answer };
            }
        }
        if self.section == Section::Reasoning {
            self.reason(deltas);
        }
        if self.section == Section::Answer {
            self.answer(deltas);
        }
    }

    pub(super) fn finish(&mut self, deltas: &mut Vec<Delta>) {
        if self.is_reasoning() {
            return Delta::Reasoning(take(&mut self.possible_calls) + &take(&mut self.held)).append_to(deltas);
        }
        self.finish_answer(false, deltas);
    }

    /// As [`Self::finish`], where the model itself ended the reply: what it left in open reasoning was meant.
    pub(super) fn finish_turn(&mut self, deltas: &mut Vec<Delta>) {
        if !self.is_reasoning() {
            return self.finish_answer(true, deltas);
        }
        self.section = Section::Answer;
        let unreported = take(&mut self.possible_calls) + &self.held;
        if let Some(reported) = self.possible_answer.take() {
            self.held = reported + &unreported;
            return self.finish_answer(true, deltas);
        }
        self.held = unreported;
        let mut rest = Vec::new();
        self.finish_answer(true, &mut rest);
        if let Some(Delta::Content(text)) = rest.first_mut() {
            rest[0] = Delta::Reasoning(take(text));
        }
        rest.into_iter().for_each(|delta| delta.append_to(deltas));
    }

    fn finish_answer(&mut self, ended_turn: bool, deltas: &mut Vec<Delta>) {
        self.answer(deltas);
        if let Some(calls) = &mut self.calls {
            calls.finish(ended_turn, deltas);
        }
    }

    fn reason(&mut self, deltas: &mut Vec<Delta>) {
        if let Some(end) = self.held.find(END_THINK) {
            Delta::Reasoning(take(&mut self.possible_calls) + &self.held[..end]).append_to(deltas);
            self.held.drain(..end + END_THINK.len());
            self.section = Section::Answer;
            return;
        }
        if self.possible_calls.is_empty() {
            let opener = self.openers.iter().filter_map(|opener| self.held.find(opener)).min();
            let markers = self.openers.iter().chain([&END_THINK]);
            let undecided = markers.map(|marker| partial_suffix(&self.held, marker)).max().unwrap_or(0);
            let text: String = self.held.drain(..opener.unwrap_or(self.held.len() - undecided)).collect();
            self.possible_answer.iter_mut().for_each(|answer| *answer += &text);
            Delta::Reasoning(text).append_to(deltas);
            if opener.is_none() {
                return;
            }
        }
        self.possible_calls.extend(self.held.drain(..self.held.len() - partial_suffix(&self.held, END_THINK)));
    }

    fn answer(&mut self, deltas: &mut Vec<Delta>) {
        let text = take(&mut self.held);
        match &mut self.calls {
            Some(calls) => calls.push(&text, deltas),
            None => Delta::Content(text).append_to(deltas),
        }
    }
}
