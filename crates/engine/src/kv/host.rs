//! The books of the host pool: copies of pages under the same names, of which the least recently used gives way.
//!
//! A host page is *blank*, *filling* (named, while its bytes are on their way), *being read* by loads, *pinned* for an
//! exchange with another server, or *idle*.

use std::collections::{BTreeMap, HashMap};

use super::PageHash;

#[derive(Clone, Default)]
struct HostPage {
    hash: Option<PageHash>,
    is_filled: bool,
    /// The store that fills it, or the loads that read it.
    copies: usize,
    pins: usize,
    /// The key of an idle page in [`HostPool::idle`].
    last_use: u64,
}

impl HostPage {
    fn is_free(&self) -> bool {
        self.copies == 0 && self.pins == 0
    }
}

pub(super) struct HostPool {
    pages: Vec<HostPage>,
    blank: Vec<u32>,
    /// Least recently used first.
    idle: BTreeMap<u64, u32>,
    by_hash: HashMap<PageHash, u32>,
    clock: u64,
    /// How many pages have pins.
    pinned: usize,
}

impl HostPool {
    pub(super) fn new(pages: usize) -> Self {
        Self {
            pages: vec![HostPage::default(); pages],
            blank: (0..pages as u32).rev().collect(),
            idle: BTreeMap::new(),
            by_hash: HashMap::new(),
            clock: 0,
            pinned: 0,
        }
    }

    pub(super) fn size(&self) -> usize {
        self.pages.len()
    }

    pub(super) fn used(&self) -> usize {
        self.pages.len() - self.blank.len()
    }

    pub(super) fn pinned(&self) -> usize {
        self.pinned
    }

    /// The pages that nothing holds.
    pub(super) fn available(&self) -> usize {
        self.blank.len() + self.idle.len()
    }

    pub(super) fn is_free(&self, id: u32) -> bool {
        self.pages[id as usize].is_free()
    }

    /// Whether a page has this name, even one that is still filling.
    pub(super) fn has(&self, hash: &PageHash) -> bool {
        self.by_hash.contains_key(hash)
    }

    pub(super) fn find_filled(&self, hash: &PageHash) -> Option<u32> {
        self.by_hash.get(hash).copied().filter(|&id| self.pages[id as usize].is_filled)
    }

    pub(super) fn is_being_read(&self, hash: &PageHash) -> bool {
        self.find_filled(hash).is_some_and(|id| self.pages[id as usize].copies > 0)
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

    /// Names a blank page, which the caller must hold or pin until it is filled or forgotten.
    pub(super) fn reserve(&mut self, hash: PageHash) -> Option<u32> {
        let id = self.blank.pop()?;
        self.clock += 1;
        self.pages[id as usize] = HostPage { hash: Some(hash), last_use: self.clock, ..HostPage::default() };
        self.by_hash.insert(hash, id);
        Some(id)
    }

    pub(super) fn hold(&mut self, id: u32) {
        let page = &mut self.pages[id as usize];
        self.idle.remove(&page.last_use);
        page.copies += 1;
    }

    /// Ends a copy's hold. A page that the copy has failed to fill or to read must have been forgotten.
    pub(super) fn release(&mut self, id: u32) {
        self.mark_filled(id);
        self.pages[id as usize].copies -= 1;
        self.shelve_if_free(id);
    }

    pub(super) fn mark_filled(&mut self, id: u32) {
        self.pages[id as usize].is_filled = true;
    }

    pub(super) fn pin(&mut self, id: u32) {
        let page = &mut self.pages[id as usize];
        self.idle.remove(&page.last_use);
        self.pinned += usize::from(page.pins == 0);
        page.pins += 1;
    }

    pub(super) fn unpin(&mut self, id: u32) {
        let page = &mut self.pages[id as usize];
        page.pins -= 1;
        self.pinned -= usize::from(page.pins == 0);
        self.shelve_if_free(id);
    }

    fn shelve_if_free(&mut self, id: u32) {
        let page = &self.pages[id as usize];
        match (page.is_free(), page.hash) {
            (true, None) => self.blank.push(id),
            (true, Some(_)) => drop(self.idle.insert(page.last_use, id)),
            (false, _) => {}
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
            assert_eq!(page.copies, holders[id as usize], "copies of host page {id}");
            assert_eq!(self.blank.contains(&id), page.is_free() && page.hash.is_none(), "host page {id} is blank");
            let idle = self.idle.get(&page.last_use) == Some(&id);
            assert_eq!(idle, page.is_free() && page.hash.is_some(), "host page {id} is idle");
            let is_pulled = !page.is_filled && page.pins > 0 && page.copies == 0;
            let is_filling = is_pulled || filling.contains(&id);
            assert!(page.hash.is_none() || page.is_filled != is_filling, "host page {id} is filled");
        }
        assert!(filling.iter().all(|&id| holders[id as usize] == 1), "a page that is filling is used");
        assert_eq!(self.available(), self.pages.iter().filter(|page| page.is_free()).count());
        assert_eq!(self.pinned, self.pages.iter().filter(|page| page.pins > 0).count());
        assert_eq!(self.by_hash.len(), self.pages.iter().filter(|page| page.hash.is_some()).count());
        assert!(self.by_hash.iter().all(|(hash, &id)| self.hash_of(id) == Some(*hash)));
    }
}
