//! Hits that end inside a page. A cached page remembers the tokens of the last page that was cached after it, full or
//! not. A sequence that shares some of them starts from a copy of that page.
//!
//! The tokens are only a hint, since the page is found by its hash.

use std::ops::Range;

use octavo_protocol::{Capacity, TokenId};

use super::prefix::{lookahead, page_hash};
use super::{PageHash, PagePool};

/// A hit ends on a quarter of a page, which is usually vLLM's block of 16 tokens. Finer ones would let a client guess
/// another's prompt from its `cached_tokens`, a token at a time.
fn quarter(capacity: &Capacity) -> usize {
    capacity.page_tokens.div_ceil(4)
}

#[derive(Clone, Copy)]
pub(crate) struct PartialHit {
    pub(crate) page: u32,
    /// How many of its first tokens have the KV that the sequence would compute.
    pub(crate) tokens: usize,
}

/// The computed part of one of a sequence's pages, other than its first.
pub(crate) struct Successor<'a> {
    parent: &'a PageHash,
    tokens: &'a [TokenId],
}

impl<'a> Successor<'a> {
    /// None under a sliding window, whose pages would need copies too.
    pub(crate) fn of(
        hashes: &'a [PageHash],
        tokens: &'a [TokenId],
        Range { start, end }: Range<usize>,
        capacity: &Capacity,
    ) -> Option<Self> {
        let parent = hashes.get((start / capacity.page_tokens).checked_sub(1)?)?;
        let tokens = tokens.get(start..tokens.len().min(end + lookahead(capacity)))?;
        let can_hit = tokens.len() >= quarter(capacity) + lookahead(capacity) && capacity.window.is_none();
        can_hit.then_some(Self { parent, tokens })
    }
}

impl PagePool {
    pub(crate) fn note_successor(&mut self, successor: &Successor<'_>) {
        if let Some(parent) = self.find(successor.parent) {
            self.next_tokens[parent as usize] = successor.tokens.into();
        }
    }

    /// Lets others find a held page that will never be full.
    pub(crate) fn offer_last_page(&mut self, id: u32, successor: &Successor<'_>) {
        self.note_successor(successor);
        self.offer(id, page_hash(successor.parent, successor.tokens), false);
    }

    /// For a sequence that has the page `parent`, and then the tokens `rest`. The last one's logits are needed.
    pub(crate) fn partial_hit(&self, parent: &PageHash, rest: &[TokenId], capacity: &Capacity) -> Option<PartialHit> {
        let next_tokens = &self.next_tokens[self.find(parent)? as usize];
        let shared = next_tokens.iter().zip(rest).take_while(|(cached, own)| cached == own).count();
        let usable = shared.saturating_sub(lookahead(capacity)).min(rest.len().min(capacity.page_tokens) - 1);
        let tokens = usable - usable % quarter(capacity);
        if tokens == 0 {
            return None;
        }
        Some(PartialHit { page: self.find(&page_hash(parent, next_tokens))?, tokens })
    }
}
