//! Ends a reply's reasoning when it has had its share of tokens.

mod harmony;
mod tags;

use std::sync::Arc;

use crate::dialect::{ReplyLayout, Thinking};
use crate::tokenizer::{TokenId, Tokenizer};
use harmony::HarmonyBudget;
use tags::TagBudget;

/// One reply's place in its budget.
#[derive(Clone)]
pub struct ReasoningBudget(Kind);

#[derive(Clone)]
enum Kind {
    Tags(TagBudget),
    Harmony(HarmonyBudget),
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
        match layout.thinking {
            Thinking::Never => None,
            Thinking::Channels => Some(Self(Kind::Harmony(HarmonyBudget::new(tokenizer, layout, limit)))),
            thinking => Some(Self(Kind::Tags(TagBudget::new(tokenizer, thinking, limit)))),
        }
    }

    /// Every token that the budget may force.
    pub fn closer(&self) -> &[TokenId] {
        match &self.0 {
            Kind::Tags(budget) => &budget.closer,
            Kind::Harmony(budget) => &budget.closer,
        }
    }

    pub fn step(&self) -> BudgetStep {
        match &self.0 {
            Kind::Tags(budget) => budget.step(),
            Kind::Harmony(budget) => budget.step(),
        }
    }

    pub fn accept(&mut self, token: TokenId) {
        match &mut self.0 {
            Kind::Tags(budget) => budget.accept(token),
            Kind::Harmony(budget) => budget.accept(token),
        }
    }
}
