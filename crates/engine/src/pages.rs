//! The pool of KV pages, which is also the prefix cache.
//!
//! A page is *held* by sequences, *idle* (unheld, but worth keeping for the prefix that it stores) or *blank*.

use std::collections::{BTreeMap, HashMap};

use sha2::{Digest, Sha256};

use octavo_protocol::Capacity;
use octavo_protocol::TokenId;

/// Names all that a page's KV depends on. SHA-256, so that no prompt can be crafted to get another's pages.
pub(crate) type PageHash = [u8; 32];

/// The hashes of one sequence's full pages. Each covers the one before, and the first covers the salt.
pub(crate) struct HashChain {
    root: PageHash,
    hashes: Vec<PageHash>,
    page_tokens: usize,
    /// The draft layer's KV at a position depends on the next token, so with drafts a hash covers that one too.
    lookahead: usize,
}

impl HashChain {
    pub(crate) fn new(salt: Option<&str>, capacity: &Capacity) -> Self {
        Self {
            root: salt.map_or([0; 32], |salt| Sha256::new_with_prefix("salt").chain_update(salt).finalize().into()),
            hashes: Vec::new(),
            page_tokens: capacity.page_tokens,
            lookahead: capacity.draft_tokens.min(1),
        }
    }

    /// Hashes the pages of `tokens` that have filled since the last call.
    pub(crate) fn catch_up(&mut self, tokens: &[TokenId]) {
        let covered = self.page_tokens + self.lookahead;
        while let Some(page) = tokens[self.hashes.len() * self.page_tokens..].get(..covered) {
            let mut hasher = Sha256::new_with_prefix("page").chain_update(self.hashes.last().unwrap_or(&self.root));
            page.iter().for_each(|token| hasher.update(token.to_le_bytes()));
            self.hashes.push(hasher.finalize().into());
        }
    }

    pub(crate) fn hashes(&self) -> &[PageHash] {
        &self.hashes
    }
}

#[derive(Clone, Default)]
struct Page {
    holders: usize,
    hash: Option<PageHash>,
    /// Its key in [`PagePool::idle`], while it is there.
    idle_since: u64,
}

pub(crate) struct PagePool {
    pages: Vec<Page>,
    blank: Vec<u32>,
    /// Least recently used first.
    idle: BTreeMap<u64, u32>,
    by_hash: HashMap<PageHash, u32>,
    clock: u64,
}

impl PagePool {
    pub(crate) fn new(pages: usize) -> Self {
        Self {
            pages: vec![Page::default(); pages],
            blank: (0..pages as u32).rev().collect(),
            idle: BTreeMap::new(),
            by_hash: HashMap::new(),
            clock: 0,
        }
    }

    pub(crate) fn available(&self) -> usize {
        self.blank.len() + self.idle.len()
    }

    /// The cached pages of the longest prefix of `hashes`.
    pub(crate) fn lookup(&self, hashes: &[PageHash]) -> Vec<u32> {
        hashes.iter().map_while(|hash| self.by_hash.get(hash).copied()).collect()
    }

    /// How many of `pages` would stop being available if they were shared.
    pub(crate) fn idle_among(&self, pages: &[u32]) -> usize {
        pages.iter().filter(|&&id| self.pages[id as usize].holders == 0).count()
    }

    /// Holds pages that [`Self::lookup`] found.
    pub(crate) fn share(&mut self, pages: &[u32]) {
        for &id in pages {
            let page = &mut self.pages[id as usize];
            if page.holders == 0 {
                self.idle.remove(&page.idle_since);
            }
            page.holders += 1;
        }
    }

    /// Lengthens a page table to `pages`, or leaves it alone and returns false.
    pub(crate) fn grow(&mut self, table: &mut Vec<u32>, pages: usize) -> bool {
        let wanted = pages.saturating_sub(table.len());
        if wanted > self.available() {
            return false;
        }
        while self.blank.len() < wanted
            && let Some((_, &oldest)) = self.idle.first_key_value()
        {
            self.forget(oldest);
        }
        for id in self.blank.drain(self.blank.len() - wanted..).rev() {
            self.pages[id as usize].holders = 1;
            table.push(id);
        }
        true
    }

    /// Lets others find a held page that will not be written again. The first page with a given hash wins.
    pub(crate) fn offer(&mut self, id: u32, hash: PageHash) {
        if *self.by_hash.entry(hash).or_insert(id) == id {
            self.pages[id as usize].hash = Some(hash);
        }
    }

    /// Last page first, so that a prefix is evicted from its end.
    pub(crate) fn release(&mut self, table: &[u32]) {
        for &id in table.iter().rev() {
            let page = &mut self.pages[id as usize];
            page.holders -= 1;
            match (page.holders, page.hash) {
                (0, None) => self.blank.push(id),
                (0, Some(_)) => {
                    self.clock += 1;
                    page.idle_since = self.clock;
                    self.idle.insert(self.clock, id);
                }
                _ => {}
            }
        }
    }

    /// Takes a page out of the prefix cache. Its holders keep it.
    pub(crate) fn forget(&mut self, id: u32) {
        let page = &mut self.pages[id as usize];
        let Some(hash) = page.hash.take() else { return };
        self.by_hash.remove(&hash);
        if page.holders == 0 {
            self.idle.remove(&page.idle_since);
            self.blank.push(id);
        }
    }

    pub(crate) fn forget_all(&mut self) {
        (0..self.pages.len() as u32).for_each(|id| self.forget(id));
    }

    /// Panics unless the books agree with the page tables of all running sequences.
    #[cfg(test)]
    pub(crate) fn audit<'a>(&self, tables: impl Iterator<Item = &'a [u32]>) {
        let mut holders = vec![0; self.pages.len()];
        tables.flatten().for_each(|&id| holders[id as usize] += 1);
        for (id, page) in (0..).zip(&self.pages) {
            assert_eq!(page.holders, holders[id as usize], "holders of page {id}");
            assert_eq!(self.blank.contains(&id), page.holders == 0 && page.hash.is_none(), "page {id} is blank");
            let idle = self.idle.get(&page.idle_since) == Some(&id);
            assert_eq!(idle, page.holders == 0 && page.hash.is_some(), "page {id} is idle");
        }
        assert_eq!(self.available(), holders.iter().filter(|&&count| count == 0).count());
        assert_eq!(self.by_hash.len(), self.pages.iter().filter(|page| page.hash.is_some()).count());
        assert!(self.by_hash.iter().all(|(hash, &id)| self.pages[id as usize].hash == Some(*hash)));
    }
}
