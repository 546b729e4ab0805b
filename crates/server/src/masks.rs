//! Answers the engine's questions about which tokens may come next.

use octavo_engine::Allowed;
use octavo_protocol::{TokenId, TokenMask};
use octavo_text::{BadWords, BudgetStep, ReasoningBudget};

use crate::error::{ApiError, Result};

/// One reply's place in what limits its tokens, but for a grammar, whose masks are handed in. A spent budget outranks
/// the rest.
#[derive(Clone)]
pub(crate) struct MaskSource {
    pub vocabulary: usize,
    /// A request has this or a grammar, and never both.
    pub allowed_tokens: Option<TokenMask>,
    pub bad_words: Option<BadWords>,
    pub budget: Option<ReasoningBudget>,
}

impl MaskSource {
    /// Moves on by the tokens that have come since the last answer. `of_grammar` is empty, or has the grammar's mask for
    /// the next token and after each of the first few drafts.
    pub(crate) fn allowed_after(
        &mut self,
        new_tokens: &[TokenId],
        drafts: &[TokenId],
        of_grammar: &[TokenMask],
    ) -> Result<Allowed> {
        new_tokens.iter().for_each(|&token| self.accept(token));
        let next = match self.next(of_grammar.first())? {
            (Some(mask), 1) => mask,
            (mask, tokens) => return Ok(Allowed::Run { mask, tokens }),
        };
        let mut after_drafts: Vec<TokenMask> = Vec::new();
        let mut ahead = self.clone();
        let covered = of_grammar.len().checked_sub(1).unwrap_or(drafts.len());
        for (index, &draft) in drafts.iter().enumerate().take(covered) {
            if !allows(after_drafts.last().unwrap_or(&next), draft) {
                break;
            }
            ahead.accept(draft);
            // A draft that leads nowhere is a fault only if it is sampled.
            let Ok((Some(mask), _)) = ahead.next(of_grammar.get(index + 1)) else { break };
            after_drafts.push(mask);
        }
        Ok(Allowed::AlongDrafts { next, after_drafts })
    }

    /// The next token's mask, if it needs one, and for how many tokens that holds.
    pub(crate) fn next(&self, of_grammar: Option<&TokenMask>) -> Result<(Option<TokenMask>, usize)> {
        let free = match self.budget.as_ref().map(ReasoningBudget::step) {
            Some(BudgetStep::Forced(token)) => return Ok((Some(mask_of(&[token], self.vocabulary)), 1)),
            Some(BudgetStep::Free(tokens)) => tokens,
            None => usize::MAX,
        };
        let (mask, tokens) = match of_grammar {
            Some(mask) => (Some(mask.clone()), 1),
            None => (self.allowed_tokens.clone(), free),
        };
        let Some(words) = &self.bad_words else { return Ok((mask, tokens)) };
        let mut mask = mask.map_or_else(|| vec![u32::MAX; self.vocabulary.div_ceil(32)], |mask| mask.to_vec());
        for token in words.banned().filter(|&token| (token as usize) < self.vocabulary) {
            mask[token as usize / 32] &= !(1 << (token % 32));
        }
        if mask.iter().all(|&bits| bits == 0) {
            return Err(ApiError::invalid("bad_words", "leaves no token that the grammar or allowed_token_ids allows"));
        }
        Ok((Some(mask.into()), if words.are_single_tokens() { tokens } else { 1 }))
    }

    fn accept(&mut self, token: TokenId) {
        self.budget.iter_mut().for_each(|budget| budget.accept(token));
        self.bad_words.iter_mut().for_each(|words| words.accept(token));
    }
}

pub(crate) fn allows(mask: &[u32], token: TokenId) -> bool {
    mask[token as usize / 32] >> (token % 32) & 1 == 1
}

pub(crate) fn mask_of(tokens: &[TokenId], vocabulary: usize) -> TokenMask {
    let mut mask = vec![0; vocabulary.div_ceil(32)];
    tokens.iter().for_each(|token| mask[*token as usize / 32] |= 1 << (token % 32));
    mask.into()
}
