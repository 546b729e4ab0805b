//! The pool of KV cache pages. It is also the prefix cache, which evicts the least recently used page.
//!
//! A page is *held* by sequences, *idle* (unheld, but worth keeping for the prefix that it stores) or *blank*.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use octavo_protocol::TokenId;

use super::journal::Journal;
use super::{KvEventQueue, PageHash};

#[derive(Clone, Default)]
struct Page {
    holders: usize,
    hash: Option<PageHash>,
    /// The key of an idle page in [`PagePool::idle`].
    idle_since: u64,
}

pub(crate) struct PagePool {
    pages: Vec<Page>,
    blank: Vec<u32>,
    /// Least recently used first.
    idle: BTreeMap<u64, u32>,
    by_hash: HashMap<PageHash, u32>,
    clock: u64,
    /// None unless KV events are on.
    journal: Option<Journal>,
}

impl PagePool {
    pub(crate) fn new(pages: usize) -> Self {
        Self {
            pages: vec![Page::default(); pages],
            blank: (0..pages as u32).rev().collect(),
            idle: BTreeMap::new(),
            by_hash: HashMap::new(),
            clock: 0,
            journal: None,
        }
    }

    pub(crate) fn send_events_to(&mut self, queue: KvEventQueue) {
        self.journal = Some(Journal::new(queue));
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

    /// Lengthens a block table to `pages`, or leaves it alone and returns false.
    pub(crate) fn grow(&mut self, block_table: &mut Vec<u32>, pages: usize) -> bool {
        let wanted = pages.saturating_sub(block_table.len());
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
            block_table.push(id);
        }
        true
    }

    /// Lets others find a held page that will not be written again. The first page with a given hash wins.
    pub(crate) fn offer(&mut self, id: u32, hash: PageHash) {
        if *self.by_hash.entry(hash).or_insert(id) == id {
            self.pages[id as usize].hash = Some(hash);
        }
    }

    /// Makes events of those of a sequence's `pages` that are cached. Routers hear of no page but by this.
    pub(crate) fn announce(
        &mut self,
        hashes: &[PageHash],
        tokens: &[TokenId],
        pages: Range<usize>,
        page_tokens: usize,
    ) {
        let Some(journal) = &mut self.journal else { return };
        for index in pages.filter(|&index| self.by_hash.contains_key(&hashes[index])) {
            journal.store(&hashes[index], hashes[..index].last(), &tokens[index * page_tokens..][..page_tokens]);
        }
    }

    /// Sends the events since the last call, as one batch.
    pub(crate) fn send_events(&mut self) {
        self.journal.iter_mut().for_each(Journal::send);
    }

    /// Gives up a sequence's pages, last first, so that a prefix is evicted from its end.
    pub(crate) fn release(&mut self, block_table: &[u32]) {
        for &id in block_table.iter().rev() {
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
        self.journal.iter_mut().for_each(|journal| journal.remove(&hash));
        if page.holders == 0 {
            self.idle.remove(&page.idle_since);
            self.blank.push(id);
        }
    }

    pub(crate) fn forget_all(&mut self) {
        self.journal.iter_mut().for_each(Journal::clear);
        (0..self.pages.len() as u32).for_each(|id| self.forget(id));
    }

    #[cfg(test)]
    pub(crate) fn cached_hashes(&self) -> impl Iterator<Item = &PageHash> {
        self.by_hash.keys()
    }

    /// Panics unless the books agree with the block tables of all running sequences.
    #[cfg(test)]
    pub(crate) fn audit<'a>(&self, block_tables: impl Iterator<Item = &'a [u32]>) {
        let mut holders = vec![0; self.pages.len()];
        block_tables.flatten().for_each(|&id| holders[id as usize] += 1);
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
