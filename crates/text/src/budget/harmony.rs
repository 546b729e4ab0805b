//! A budget for the text of all of Harmony's `analysis` messages.
//!
//! At the limit the message is closed, and the model chooses between a call and an answer. If it goes back to its
//! analysis instead, the next channel is chosen for it.

use std::ops::Range;
use std::sync::Arc;

use super::BudgetStep;
use crate::dialect::ReplyLayout;
use crate::dialect::harmony::{CHANNEL, COMMENTARY, END, FINAL, MESSAGE, ROLE, START};
use crate::parse::{HarmonyParser, ToolSchemas};
use crate::tokenizer::{TokenId, Tokenizer};

#[derive(Clone)]
pub(super) struct HarmonyBudget {
    tokenizer: Arc<Tokenizer>,
    parser: HarmonyParser,
    /// Closes a message and opens the last. The first time, only `next_length` of its tokens are forced.
    pub closer: Arc<[TokenId]>,
    next_length: usize,
    /// The part of `closer` that has yet to come.
    forced: Range<usize>,
    left: usize,
}

impl HarmonyBudget {
    pub(super) fn new(tokenizer: Arc<Tokenizer>, layout: ReplyLayout, limit: usize) -> Self {
        let tokens = |words: &[&str]| Vec::from_iter(words.iter().flat_map(|word| tokenizer.tokens_of(word)));
        let mut closer = tokens(&[END, START, ROLE]);
        let next_length = closer.len();
        closer.extend(tokens(if layout.must_call { &[CHANNEL, COMMENTARY] } else { &[CHANNEL, FINAL, MESSAGE] }));
        let parser = HarmonyParser::new(layout, ToolSchemas::default());
        Self { tokenizer, parser, closer: closer.into(), next_length, forced: 0..0, left: limit }
    }

    pub(super) fn step(&self) -> BudgetStep {
        match self.closer[self.forced.clone()].first() {
            Some(&token) => BudgetStep::Forced(token),
            None if self.parser.is_in_last_message() => BudgetStep::Free(usize::MAX),
            // A header takes at least one token.
            None => BudgetStep::Free(self.left.saturating_add(usize::from(!self.parser.is_in_analysis()))),
        }
    }

    pub(super) fn accept(&mut self, token: TokenId) {
        let was_in_analysis = self.parser.is_in_analysis();
        self.parser.push(&self.tokenizer.text(token), &mut Vec::new());
        if self.forced.next().is_none() && self.parser.is_in_analysis() {
            self.left = self.left.saturating_sub(usize::from(was_in_analysis));
            if self.left == 0 {
                self.forced = 0..std::mem::replace(&mut self.next_length, self.closer.len());
            }
        }
    }
}
