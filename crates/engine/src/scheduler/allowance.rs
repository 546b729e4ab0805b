//! How far a request's client has said which tokens may come.

use std::iter::repeat_n;

use octavo_protocol::{RowMasks, TokenMask};

use crate::request::Allowed;

#[derive(Default)]
pub(super) struct Allowance {
    mask: Option<TokenMask>,
    /// `mask` holds for the tokens before this position.
    end: usize,
    /// The masks that follow the drafts of the row that is waiting. None once that row has gone on without them, since
    /// the next has other drafts.
    after_drafts: Option<Vec<TokenMask>>,
}

impl Allowance {
    pub(super) fn new(allowed: Option<Allowed>, prompt_len: usize) -> Self {
        let mut allowance = Self::default();
        allowance.extend(allowed.unwrap_or(Allowed::Run { mask: None, tokens: usize::MAX }), prompt_len);
        allowance
    }

    pub(super) fn covers(&self, position: usize) -> bool {
        position < self.end
    }

    pub(super) fn mask(&self) -> Option<&TokenMask> {
        self.mask.as_ref()
    }

    /// Notes that the client has been told the drafts of a row that is waiting.
    pub(super) fn expect_masks_after_drafts(&mut self) {
        self.after_drafts = Some(Vec::new());
    }

    /// Takes the client's answer about the token at `position`. One that was not asked for changes nothing.
    pub(super) fn extend(&mut self, allowed: Allowed, position: usize) {
        if self.covers(position) {
            return;
        }
        (self.mask, self.end) = match allowed {
            Allowed::Run { mask, tokens } => (mask, position.saturating_add(tokens.max(1))),
            Allowed::AlongDrafts { next, after_drafts } => {
                self.after_drafts = self.after_drafts.is_some().then_some(after_drafts);
                (Some(next), position + 1)
            }
        };
    }

    /// The masks that are known, for a row that samples up to `most` tokens from `position` on.
    pub(super) fn take_masks(&mut self, position: usize, most: usize) -> RowMasks {
        let after_drafts = self.after_drafts.take().into_iter().flatten().map(Some);
        repeat_n(self.mask.clone(), self.end.saturating_sub(position)).chain(after_drafts).take(most).collect()
    }
}
