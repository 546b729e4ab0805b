//! A budget for the tokens between `<think>` tags.

use std::sync::Arc;

use super::BudgetStep;
use crate::dialect::{END_THINK, THINK, Thinking};
use crate::tokenizer::{TokenId, Tokenizer};

#[derive(Clone)]
pub(super) struct TagBudget {
    tokenizer: Arc<Tokenizer>,
    /// The tokens of `</think>`.
    pub closer: Arc<[TokenId]>,
    openings: &'static [&'static str],
    limit: usize,
    spent: usize,
    section: Section,
    /// The last bytes, in which a tag may have begun.
    recent: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Section {
    /// The reply may yet open with `<think>`.
    Start,
    Reasoning,
    Answer,
}

impl TagBudget {
    pub(super) fn new(tokenizer: Arc<Tokenizer>, thinking: Thinking, limit: usize) -> Self {
        let section = if thinking == Thinking::Already { Section::Reasoning } else { Section::Start };
        let closer = tokenizer.tokens_of(END_THINK).into();
        Self { tokenizer, closer, openings: thinking.openings(), limit, spent: 0, section, recent: Vec::new() }
    }

    pub(super) fn step(&self) -> BudgetStep {
        match self.section {
            // The opening tag takes at least one token.
            Section::Start => BudgetStep::Free(self.limit.saturating_add(1)),
            Section::Reasoning if self.spent < self.limit => BudgetStep::Free(self.limit - self.spent),
            Section::Reasoning => match self.closer.get(self.spent - self.limit) {
                Some(&token) => BudgetStep::Forced(token),
                None => BudgetStep::Free(usize::MAX),
            },
            Section::Answer => BudgetStep::Free(usize::MAX),
        }
    }

    /// Tags are found in the text, as the parser finds them, since a model may spell one with several tokens.
    pub(super) fn accept(&mut self, token: TokenId) {
        let bytes = self.tokenizer.bytes(token);
        if !self.tokenizer.is_special(token) || [THINK, END_THINK].iter().any(|tag| tag.as_bytes() == bytes) {
            self.recent.extend_from_slice(bytes);
        }
        let openings = || self.openings.iter().map(|opening| opening.as_bytes());
        match self.section {
            Section::Start if openings().any(|opening| self.recent.starts_with(opening)) => {
                self.section = Section::Reasoning
            }
            Section::Start if openings().any(|opening| opening.starts_with(&self.recent)) => return,
            Section::Start | Section::Answer => self.section = Section::Answer,
            Section::Reasoning => self.spent += 1,
        }
        if self.recent.windows(END_THINK.len()).any(|window| window == END_THINK.as_bytes()) {
            self.section = Section::Answer;
        }
        self.recent.drain(..self.recent.len().saturating_sub(END_THINK.len()));
    }
}
