//! Answers the engine's questions about which tokens may come next.

use std::time::{Duration, Instant};

use octavo_engine::Allowed;
use octavo_protocol::{TokenId, TokenMask};
use octavo_text::{Constraint, GrammarError};

/// The step is running meanwhile, so a hard grammar forgoes further drafts rather than make all its masks late.
const TIME_FOR_DRAFTS: Duration = Duration::from_millis(1);

/// One reply's place in what limits its tokens.
#[derive(Clone)]
pub(crate) struct MaskSource {
    constraint: Box<Constraint>,
}

impl MaskSource {
    pub(crate) fn new(constraint: Constraint) -> Self {
        Self { constraint: Box::new(constraint) }
    }

    /// Moves on by the tokens that have come since the last answer. It computes, so it belongs on a blocking thread.
    pub(crate) fn allowed_after(
        &mut self,
        new_tokens: &[TokenId],
        drafts: &[TokenId],
    ) -> Result<Allowed, GrammarError> {
        let started = Instant::now();
        new_tokens.iter().try_for_each(|&token| self.constraint.accept(token))?;
        let next = self.constraint.mask()?;
        let mut after_drafts: Vec<TokenMask> = Vec::new();
        let mut ahead = None;
        for &draft in drafts {
            let mask = after_drafts.last().unwrap_or(&next);
            if mask[draft as usize / 32] >> (draft % 32) & 1 == 0 || started.elapsed() > TIME_FOR_DRAFTS {
                break;
            }
            let ahead = ahead.get_or_insert_with(|| self.constraint.fork());
            // A draft that leads nowhere is a fault only if it is sampled.
            let Ok(mask) = ahead.accept(draft).and_then(|()| ahead.mask()) else { break };
            after_drafts.push(mask);
        }
        Ok(Allowed::AlongDrafts { next, after_drafts })
    }
}
