//! The books of the host pool: copies of pages under the same names, of which the least recently used gives way.
//!
//! A host page is *blank*, *filling* (named, while its bytes are on their way), *being read* by loads, *pinned* for an
//! exchange with another server, or *idle*.

use super::PageHash;
use super::lru::Lru;

#[derive(Clone, Default)]
struct HostPage {
    is_filled: bool,
    /// The store that fills it, or the loads that read it.
    copies: usize,
    pins: usize,
}

impl HostPage {
    fn is_free(&self) -> bool {
        self.copies == 0 && self.pins == 0
    }
}

pub(super) struct HostPool {
    pages: Vec<HostPage>,
    lru: Lru,
    /// How many pages have pins.
    pinned: usize,
}

impl HostPool {
    pub(super) fn new(pages: usize) -> Self {
        Self { pages: vec![HostPage::default(); pages], lru: Lru::new(pages), pinned: 0 }
    }

    pub(super) fn size(&self) -> usize {
        self.pages.len()
    }

    pub(super) fn used(&self) -> usize {
        self.pages.len() - self.lru.blank()
    }

    pub(super) fn pinned(&self) -> usize {
        self.pinned
    }

    /// The pages that nothing holds.
    pub(super) fn available(&self) -> usize {
        self.lru.available()
    }

    pub(super) fn is_free(&self, id: u32) -> bool {
        self.pages[id as usize].is_free()
    }

    /// Whether a page has this name, even one that is still filling.
    pub(super) fn has(&self, hash: &PageHash) -> bool {
        self.lru.find(hash).is_some()
    }

    pub(super) fn find_filled(&self, hash: &PageHash) -> Option<u32> {
        self.lru.find(hash).filter(|&id| self.pages[id as usize].is_filled)
    }

    pub(super) fn is_being_read(&self, hash: &PageHash) -> bool {
        self.find_filled(hash).is_some_and(|id| self.pages[id as usize].copies > 0)
    }

    /// None if the page has been forgotten while it was held.
    pub(super) fn hash_of(&self, id: u32) -> Option<PageHash> {
        self.lru.hash_of(id)
    }

    pub(super) fn hashes(&self) -> impl Iterator<Item = &PageHash> {
        self.lru.hashes()
    }

    /// The page that must be forgotten before another can be reserved, if any must and can be.
    pub(super) fn next_to_evict(&self) -> Option<PageHash> {
        self.hash_of(self.lru.oldest_idle().filter(|_| self.lru.blank() == 0)?)
    }

    /// Names a blank page, which the caller must hold or pin until it is filled or forgotten.
    pub(super) fn reserve(&mut self, hash: PageHash) -> Option<u32> {
        let id = self.lru.take_blank()?;
        self.pages[id as usize].is_filled = false;
        self.lru.name(id, hash);
        self.lru.touch(id);
        Some(id)
    }

    pub(super) fn hold(&mut self, id: u32) {
        self.lru.take(id);
        self.pages[id as usize].copies += 1;
    }

    /// Ends a copy's hold. A page that the copy has failed to fill or to read must have been forgotten.
    pub(super) fn release(&mut self, id: u32) {
        self.mark_filled(id);
        self.pages[id as usize].copies -= 1;
        self.put_back_if_free(id);
    }

    pub(super) fn mark_filled(&mut self, id: u32) {
        self.pages[id as usize].is_filled = true;
    }

    pub(super) fn pin(&mut self, id: u32) {
        let page = &mut self.pages[id as usize];
        self.lru.take(id);
        self.pinned += usize::from(page.pins == 0);
        page.pins += 1;
    }

    pub(super) fn unpin(&mut self, id: u32) {
        let page = &mut self.pages[id as usize];
        page.pins -= 1;
        self.pinned -= usize::from(page.pins == 0);
        self.put_back_if_free(id);
    }

    fn put_back_if_free(&mut self, id: u32) {
        if self.is_free(id) {
            self.lru.put_back(id);
        }
    }

    /// Makes a prefix the most recently used, so that it is evicted from its end.
    pub(super) fn touch(&mut self, hashes: &[PageHash]) {
        for hash in hashes.iter().rev() {
            if let Some(id) = self.lru.find(hash) {
                self.lru.touch(id);
            }
        }
    }

    /// Takes away a name. Copies that hold the page keep it.
    pub(super) fn forget(&mut self, hash: &PageHash) {
        if let Some(id) = self.lru.find(hash) {
            self.lru.forget(id);
        }
    }

    /// Panics unless the books agree with the pages that stores are to fill, and those that loads read.
    #[cfg(test)]
    pub(super) fn audit(&self, filling: &[u32], being_read: &[u32]) {
        let mut holders = vec![0; self.pages.len()];
        filling.iter().chain(being_read).for_each(|&id| holders[id as usize] += 1);
        for (id, page) in (0..).zip(&self.pages) {
            assert_eq!(page.copies, holders[id as usize], "copies of host page {id}");
            let is_pulled = !page.is_filled && page.pins > 0 && page.copies == 0;
            let is_filling = is_pulled || filling.contains(&id);
            assert!(self.hash_of(id).is_none() || page.is_filled != is_filling, "host page {id} is filled");
        }
        assert!(filling.iter().all(|&id| holders[id as usize] == 1), "a page that is filling is used");
        assert_eq!(self.pinned, self.pages.iter().filter(|page| page.pins > 0).count());
        self.lru.audit(|id| self.is_free(id));
    }
}
