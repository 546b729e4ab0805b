//! The keys of the prefix cache: a page is named by a hash of the tokens up to its end.

use octavo_protocol::{Capacity, TokenId};
use sha2::{Digest, Sha256};

/// Names all that a page's KV depends on. SHA-256, so that no prompt can be crafted to get another's pages.
pub type PageHash = [u8; 32];

const UNSALTED_ROOT: PageHash = [0; 32];

/// The draft layer's KV at a position depends on the next token, so with drafts a hash covers that one too.
pub(super) fn lookahead(capacity: &Capacity) -> usize {
    capacity.draft_tokens.min(1)
}

pub(super) fn page_hash(parent: &PageHash, tokens: &[TokenId]) -> PageHash {
    let bytes = Vec::from_iter(tokens.iter().map(|token| token.to_le_bytes()));
    Sha256::new_with_prefix("page").chain_update(parent).chain_update(bytes.as_flattened()).finalize().into()
}

/// The hashes of one sequence's full pages. Each covers the one before, and the first covers the salt.
pub(crate) struct HashChain {
    root: PageHash,
    hashes: Vec<PageHash>,
    page_tokens: usize,
    lookahead: usize,
}

impl HashChain {
    pub(crate) fn new(salt: Option<&str>, capacity: &Capacity) -> Self {
        Self {
            root: salt
                .map_or(UNSALTED_ROOT, |salt| Sha256::new_with_prefix("salt").chain_update(salt).finalize().into()),
            hashes: Vec::new(),
            page_tokens: capacity.page_tokens,
            lookahead: lookahead(capacity),
        }
    }

    /// Hashes the pages of `tokens` that have filled since the last call.
    pub(crate) fn catch_up(&mut self, tokens: &[TokenId]) {
        let covered = self.page_tokens + self.lookahead;
        while let Some(page) = tokens[self.hashes.len() * self.page_tokens..].get(..covered) {
            self.hashes.push(page_hash(self.hashes.last().unwrap_or(&self.root), page));
        }
    }

    pub(crate) fn hashes(&self) -> &[PageHash] {
        &self.hashes
    }

    pub(crate) fn is_salted(&self) -> bool {
        self.root != UNSALTED_ROOT
    }
}
