//! Answers the engine's questions about which tokens may come next.

use std::time::{Duration, Instant};

use octavo_engine::Allowed;
use octavo_protocol::{TokenId, TokenMask};
use octavo_text::{BadWords, BudgetStep, Constraint, GrammarError, ReasoningBudget};

use crate::error::{ApiError, Result};

/// The step is running meanwhile, so a hard grammar forgoes further drafts rather than make all its masks late.
const TIME_FOR_DRAFTS: Duration = Duration::from_millis(1);

/// One reply's place in what limits its tokens. A spent budget outranks the rest.
#[derive(Clone)]
pub(crate) struct MaskSource {
    pub vocabulary: usize,
    /// A request has this or a grammar, and never both.
    pub allowed_tokens: Option<TokenMask>,
    pub grammar: Option<Box<Constraint>>,
    pub bad_words: Option<BadWords>,
    pub budget: Option<ReasoningBudget>,
}

impl MaskSource {
    /// Moves on by the tokens that have come since the last answer. It computes, so it belongs on a blocking thread.
    pub(crate) fn allowed_after(&mut self, new_tokens: &[TokenId], drafts: &[TokenId]) -> Result<Allowed> {
        let started = Instant::now();
        new_tokens.iter().try_for_each(|&token| self.accept(token))?;
        let next = match self.next()? {
            (Some(mask), 1) => mask,
            (mask, tokens) => return Ok(Allowed::Run { mask, tokens }),
        };
        let mut after_drafts: Vec<TokenMask> = Vec::new();
        let mut ahead = None;
        for &draft in drafts {
            let mask = after_drafts.last().unwrap_or(&next);
            if mask[draft as usize / 32] >> (draft % 32) & 1 == 0 || started.elapsed() > TIME_FOR_DRAFTS {
                break;
            }
            let ahead = ahead.get_or_insert_with(|| self.fork());
            // A draft that leads nowhere is a fault only if it is sampled.
            let Ok((Some(mask), _)) = ahead.accept(draft).and_then(|()| ahead.next()) else { break };
            after_drafts.push(mask);
        }
        Ok(Allowed::AlongDrafts { next, after_drafts })
    }

    /// The next token's mask, if it needs one, and for how many tokens that holds.
    pub(crate) fn next(&mut self) -> Result<(Option<TokenMask>, usize)> {
        let free = match self.budget.as_ref().map(ReasoningBudget::step) {
            Some(BudgetStep::Forced(token)) => return Ok((Some(mask_of(&[token], self.vocabulary)), 1)),
            Some(BudgetStep::Free(tokens)) => tokens,
            None => usize::MAX,
        };
        let (mask, tokens) = match &mut self.grammar {
            Some(grammar) => (Some(grammar.mask().map_err(stuck)?), 1),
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

    fn accept(&mut self, token: TokenId) -> Result<()> {
        self.budget.iter_mut().for_each(|budget| budget.accept(token));
        self.bad_words.iter_mut().for_each(|words| words.accept(token));
        self.grammar.iter_mut().try_for_each(|grammar| grammar.accept(token).map_err(stuck))
    }

    fn fork(&self) -> Self {
        Self {
            vocabulary: self.vocabulary,
            allowed_tokens: self.allowed_tokens.clone(),
            grammar: self.grammar.as_ref().map(|grammar| Box::new(grammar.fork())),
            bad_words: self.bad_words.clone(),
            budget: self.budget.clone(),
        }
    }
}

pub(crate) fn mask_of(tokens: &[TokenId], vocabulary: usize) -> TokenMask {
    let mut mask = vec![0; vocabulary.div_ceil(32)];
    tokens.iter().for_each(|token| mask[*token as usize / 32] |= 1 << (token % 32));
    mask.into()
}

fn stuck(error: GrammarError) -> ApiError {
    ApiError::bad_request(format!("the grammar cannot go on: {error}"))
}
