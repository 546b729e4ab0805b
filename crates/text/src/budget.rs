//! Ends a reply's reasoning when it has had its share of tokens.

use std::sync::Arc;

use crate::dialect::{END_THINK, ReplyLayout, THINK, Thinking};
use crate::tokenizer::{TokenId, Tokenizer};

/// One reply's place in its budget, which counts the tokens between the tags.
#[derive(Clone)]
pub struct ReasoningBudget {
    tokenizer: Arc<Tokenizer>,
    /// The tokens of `</think>`.
    closer: Arc<[TokenId]>,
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

/// What a budget says of the next tokens.
#[derive(Debug, PartialEq)]
pub enum BudgetStep {
    /// So many tokens cannot overrun it.
    Free(usize),
    Forced(TokenId),
}

impl ReasoningBudget {
    /// None if a reply of this layout has no reasoning.
    pub fn new(tokenizer: Arc<Tokenizer>, layout: ReplyLayout, limit: usize) -> Option<Self> {
        let section = match layout.thinking {
            Thinking::Never => return None,
            Thinking::Maybe | Thinking::MaybeOnNewLine => Section::Start,
            Thinking::Already => Section::Reasoning,
        };
        let closer = tokenizer.id_of(END_THINK).map_or_else(|| tokenizer.spell(END_THINK), |token| vec![token]).into();
        Some(Self {
            tokenizer,
            closer,
            openings: layout.thinking.openings(),
            limit,
            spent: 0,
            section,
            recent: Vec::new(),
        })
    }

    pub fn closer(&self) -> &[TokenId] {
        &self.closer
    }

    pub fn step(&self) -> BudgetStep {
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
    pub fn accept(&mut self, token: TokenId) {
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
