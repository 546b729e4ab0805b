//! The books of the host pool: copies of pages under the same names, of which the least recently used gives way.
//!
//! A host page is *blank*, *filling* (named, while its copy is queued or runs), *being read* by loads, or *idle*.

use std::collections::{BTreeMap, HashMap};

use super::PageHash;

#[derive(Clone, Default)]
struct HostPage {
    hash: Option<PageHash>,
    is_filled: bool,
    /// The store that fills it, or the loads that read it.
    holders: usize,
    /// The key of an idle page in [`HostPool::idle`].
    last_use: u64,
}

pub(super) struct HostPool {
    pages: Vec<HostPage>,
    blank: Vec<u32>,
    /// Least recently used first.
    idle: BTreeMap<u64, u32>,
    by_hash: HashMap<PageHash, u32>,
    clock: u64,
}

impl HostPool {
    pub(super) fn new(pages: usize) -> Self {
        Self {
            pages: vec![HostPage::default(); pages],
            blank: (0..pages as u32).rev().collect(),
            idle: BTreeMap::new(),
            by_hash: HashMap::new(),
            clock: 0,
        }
    }

    pub(super) fn size(&self) -> usize {
        self.pages.len()
    }

    pub(super) fn used(&self) -> usize {
        self.pages.len() - self.blank.len()
    }

    /// Whether a page has this name, even one that is still filling.
    pub(super) fn has(&self, hash: &PageHash) -> bool {
        self.by_hash.contains_key(hash)
    }

    pub(super) fn find_filled(&self, hash: &PageHash) -> Option<u32> {
        self.by_hash.get(hash).copied().filter(|&id| self.pages[id as usize].is_filled)
    }

    pub(super) fn is_being_read(&self, hash: &PageHash) -> bool {
        self.find_filled(hash).is_some_and(|id| self.pages[id as usize].holders > 0)
    }

    /// None if the page has been forgotten while it was held.
    pub(super) fn hash_of(&self, id: u32) -> Option<PageHash> {
        self.pages[id as usize].hash
    }

    pub(super) fn hashes(&self) -> impl Iterator<Item = &PageHash> {
        self.by_hash.keys()
    }

    /// The page that must be forgotten before another can be reserved, if any must and can be.
    pub(super) fn next_to_evict(&self) -> Option<PageHash> {
        self.idle.first_key_value().filter(|_| self.blank.is_empty()).and_then(|(_, &id)| self.hash_of(id))
    }

    /// Names and holds a blank page, for a store to fill.
    pub(super) fn reserve(&mut self, hash: PageHash) -> Option<u32> {
        let id = self.blank.pop()?;
        self.clock += 1;
        self.pages[id as usize] = HostPage { hash: Some(hash), is_filled: false, holders: 1, last_use: self.clock };
        self.by_hash.insert(hash, id);
        Some(id)
    }

    pub(super) fn hold(&mut self, id: u32) {
        let page = &mut self.pages[id as usize];
        self.idle.remove(&page.last_use);
        page.holders += 1;
    }

    /// Ends a copy's hold. A page that the copy has failed to fill or to read must have been forgotten.
    pub(super) fn release(&mut self, id: u32) {
        let page = &mut self.pages[id as usize];
        page.is_filled = true;
        page.holders -= 1;
        match (page.holders, page.hash) {
            (0, None) => self.blank.push(id),
            (0, Some(_)) => drop(self.idle.insert(page.last_use, id)),
            _ => {}
        }
    }

    /// Makes a prefix the most recently used, so that it is evicted from its end.
    pub(super) fn touch(&mut self, hashes: &[PageHash]) {
        for &id in hashes.iter().rev().filter_map(|hash| self.by_hash.get(hash)) {
            let page = &mut self.pages[id as usize];
            self.clock += 1;
            if self.idle.remove(&std::mem::replace(&mut page.last_use, self.clock)).is_some() {
                self.idle.insert(self.clock, id);
            }
        }
    }

    /// Takes away a name. Copies that hold the page keep it.
    pub(super) fn forget(&mut self, hash: &PageHash) {
        let Some(id) = self.by_hash.remove(hash) else { return };
        let page = &mut self.pages[id as usize];
        page.hash = None;
        if self.idle.remove(&page.last_use).is_some() {
            self.blank.push(id);
        }
    }

    /// Panics unless the books agree with the pages that stores are to fill, and those that loads read.
    #[cfg(test)]
    pub(super) fn audit(&self, filling: &[u32], being_read: &[u32]) {
        let mut holders = vec![0; self.pages.len()];
        filling.iter().chain(being_read).for_each(|&id| holders[id as usize] += 1);
        for (id, page) in (0..).zip(&self.pages) {
            assert_eq!(page.holders, holders[id as usize], "holders of host page {id}");
            assert_eq!(self.blank.contains(&id), page.holders == 0 && page.hash.is_none(), "host page {id} is blank");
            let idle = self.idle.get(&page.last_use) == Some(&id);
            assert_eq!(idle, page.holders == 0 && page.hash.is_some(), "host page {id} is idle");
            assert!(page.hash.is_none() || page.is_filled != filling.contains(&id), "host page {id} is filled");
        }
        assert!(filling.iter().all(|&id| holders[id as usize] == 1), "a page that is filling is used");
        assert_eq!(self.blank.len() + self.idle.len(), holders.iter().filter(|&&count| count == 0).count());
        assert_eq!(self.by_hash.len(), self.pages.iter().filter(|page| page.hash.is_some()).count());
        assert!(self.by_hash.iter().all(|(hash, &id)| self.hash_of(id) == Some(*hash)));
    }
}
