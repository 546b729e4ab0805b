//! Turns the pool's changes into batches of events, and remembers what their reader has been told.

use std::collections::HashSet;

use octavo_protocol::TokenId;

use super::{KvEvent, KvEventQueue, PageHash, PageName, Tier};

/// vllm-router refuses a longer batch.
const MAX_BATCH_EVENTS: usize = 4096;

pub(crate) fn name_of(hash: &PageHash) -> PageName {
    PageName::from_be_bytes(*hash.last_chunk().expect("a hash is longer than a name"))
}

pub(super) struct Journal {
    queue: KvEventQueue,
    batch: Vec<KvEvent>,
    /// The pages that the reader will take to be cached, once it has had `batch`.
    announced: HashSet<(Tier, PageName)>,
}

impl Journal {
    pub(super) fn new(queue: KvEventQueue) -> Self {
        Self { queue, batch: Vec::new(), announced: HashSet::new() }
    }

    /// Notes that a page is cached, unless the reader knows.
    pub(super) fn store(&mut self, tier: Tier, hash: &PageHash, parent: Option<&PageHash>, page_tokens: &[TokenId]) {
        let (page, parent) = (name_of(hash), parent.map(name_of));
        if !self.announced.insert((tier, page)) {
            return;
        }
        match self.batch.last_mut() {
            Some(KvEvent::Stored { tier: last, pages, tokens, .. })
                if *last == tier && pages.last() == parent.as_ref() =>
            {
                pages.push(page);
                tokens.extend(page_tokens);
            }
            _ => self.add(KvEvent::Stored { tier, pages: vec![page], parent, tokens: page_tokens.into() }),
        }
    }

    /// Notes that a page has gone, if the reader knew of it.
    pub(super) fn remove(&mut self, tier: Tier, hash: &PageHash) {
        let page = name_of(hash);
        if !self.announced.remove(&(tier, page)) {
            return;
        }
        match self.batch.last_mut() {
            Some(KvEvent::Removed { tier: last, pages }) if *last == tier => pages.push(page),
            _ => self.add(KvEvent::Removed { tier, pages: vec![page] }),
        }
    }

    /// Sends its event at once, since no step may follow.
    pub(super) fn clear(&mut self) {
        self.announced.clear();
        self.batch = vec![KvEvent::Cleared];
        self.send();
    }

    pub(super) fn send(&mut self) {
        if !self.batch.is_empty() && !self.queue.push(std::mem::take(&mut self.batch)) {
            // The reader starts afresh, and hears of each page again when a request next uses it.
            self.announced.clear();
        }
    }

    fn add(&mut self, event: KvEvent) {
        self.batch.push(event);
        if self.batch.len() == MAX_BATCH_EVENTS {
            self.send();
        }
    }
}
