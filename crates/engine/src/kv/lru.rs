//! The books that both tiers keep: each page's name, and which of the pages that nothing holds gives way first.
//!
//! Such a page is *blank*, or *idle* if it has a name. The tier counts a page's holders itself.

use std::collections::{BTreeMap, HashMap};

use super::PageHash;

/// Set in the last use of every page but an expendable one.
const WORTH_KEEPING: u64 = 1 << 63;

#[derive(Clone, Default)]
struct Entry {
    hash: Option<PageHash>,
    /// The key of an idle page in [`Lru::idle`].
    last_use: u64,
}

pub(super) struct Lru {
    entries: Vec<Entry>,
    blank: Vec<u32>,
    /// Least recently used first.
    idle: BTreeMap<u64, u32>,
    by_hash: HashMap<PageHash, u32>,
    clock: u64,
}

impl Lru {
    pub(super) fn new(pages: usize) -> Self {
        Self {
            entries: vec![Entry::default(); pages],
            blank: (0..pages as u32).rev().collect(),
            idle: BTreeMap::new(),
            by_hash: HashMap::new(),
            clock: 0,
        }
    }

    pub(super) fn blank(&self) -> usize {
        self.blank.len()
    }

    pub(super) fn available(&self) -> usize {
        self.blank.len() + self.idle.len()
    }

    pub(super) fn find(&self, hash: &PageHash) -> Option<u32> {
        self.by_hash.get(hash).copied()
    }

    pub(super) fn hash_of(&self, id: u32) -> Option<PageHash> {
        self.entries[id as usize].hash
    }

    pub(super) fn hashes(&self) -> impl Iterator<Item = &PageHash> {
        self.by_hash.keys()
    }

    pub(super) fn oldest_idle(&self) -> Option<u32> {
        self.idle.values().next().copied()
    }

    pub(super) fn take_blank(&mut self) -> Option<u32> {
        self.blank.pop()
    }

    /// For a page that is idle or held, as it gains a holder.
    pub(super) fn take(&mut self, id: u32) {
        self.idle.remove(&self.entries[id as usize].last_use);
    }

    /// For a page that has lost its last holder. One with a name must have been touched.
    pub(super) fn put_back(&mut self, id: u32) {
        match self.entries[id as usize] {
            Entry { hash: None, .. } => self.blank.push(id),
            Entry { last_use, .. } => drop(self.idle.insert(last_use, id)),
        }
    }

    /// Makes a page the most recently used.
    pub(super) fn touch(&mut self, id: u32) {
        self.note_use(id, WORTH_KEEPING);
    }

    /// Makes a page give way before any that has been touched.
    pub(super) fn make_expendable(&mut self, id: u32) {
        self.note_use(id, 0);
    }

    fn note_use(&mut self, id: u32, worth: u64) {
        self.clock += 1;
        let before = std::mem::replace(&mut self.entries[id as usize].last_use, worth | self.clock);
        if self.idle.remove(&before).is_some() {
            self.idle.insert(worth | self.clock, id);
        }
    }

    /// Names a held page, unless another has that name.
    pub(super) fn name(&mut self, id: u32, hash: PageHash) {
        if *self.by_hash.entry(hash).or_insert(id) == id {
            self.entries[id as usize].hash = Some(hash);
        }
    }

    /// Takes away a page's name, and gives it. The page's holders keep it.
    pub(super) fn forget(&mut self, id: u32) -> Option<PageHash> {
        let entry = &mut self.entries[id as usize];
        let hash = entry.hash.take()?;
        self.by_hash.remove(&hash);
        if self.idle.remove(&entry.last_use).is_some() {
            self.blank.push(id);
        }
        Some(hash)
    }

    /// Panics unless the books agree with each other, and with the tier on which pages have no holder.
    #[cfg(test)]
    pub(super) fn audit(&self, is_free: impl Fn(u32) -> bool) {
        for (id, entry) in (0..).zip(&self.entries) {
            assert_eq!(self.blank.contains(&id), is_free(id) && entry.hash.is_none(), "page {id} is blank");
            let is_idle = self.idle.get(&entry.last_use) == Some(&id);
            assert_eq!(is_idle, is_free(id) && entry.hash.is_some(), "page {id} is idle");
        }
        assert_eq!(self.available(), (0..self.entries.len() as u32).filter(|&id| is_free(id)).count());
        assert_eq!(self.by_hash.len(), self.entries.iter().filter(|entry| entry.hash.is_some()).count());
        assert!(self.by_hash.iter().all(|(hash, &id)| self.hash_of(id) == Some(*hash)));
    }
}
