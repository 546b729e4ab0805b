//! The pool of KV cache pages. It is also the prefix cache, which evicts the least recently used page.
//!
//! A page is *held* by sequences, *idle* (unheld, but worth keeping for the prefix that it stores) or *blank*. While it
//! is *loading* or *being copied* to the host, a transfer holds it too.

use std::ops::Range;

use octavo_protocol::{Capacity, TokenId};

use super::host::HostPool;
use super::journal::Journal;
use super::lru::Lru;
use super::transfers::Transfers;
use super::{KvEventQueue, PageHash, Tier};

#[derive(Clone, Default)]
struct Page {
    holders: usize,
    /// The transfers that fill or read it.
    copies: usize,
}

impl Page {
    fn is_free(&self) -> bool {
        self.holders == 0 && self.copies == 0
    }
}

pub(crate) struct PagePool {
    pages: Vec<Page>,
    lru: Lru,
    /// For each page, those of the last page that was cached after it.
    pub(super) next_tokens: Vec<Box<[TokenId]>>,
    /// How many pages only transfers hold.
    returning: usize,
    /// None unless KV events are on.
    pub(super) journal: Option<Journal>,
    pub(super) host: HostPool,
    pub(super) transfers: Transfers,
}

impl PagePool {
    pub(crate) fn new(&Capacity { pages, host_pages, .. }: &Capacity, dp_rank: usize) -> Self {
        Self {
            pages: vec![Page::default(); pages],
            lru: Lru::new(pages),
            next_tokens: vec![Box::default(); pages],
            returning: 0,
            journal: None,
            host: HostPool::new(host_pages),
            transfers: Transfers::new(dp_rank),
        }
    }

    pub(crate) fn send_events_to(&mut self, queue: KvEventQueue) {
        self.journal = Some(Journal::new(queue));
    }

    pub(crate) fn available(&self) -> usize {
        self.lru.available()
    }

    /// The pages that will be available once the transfers under way have ended.
    pub(crate) fn available_soon(&self) -> usize {
        self.available() + self.returning
    }

    pub(super) fn size(&self) -> usize {
        self.pages.len()
    }

    pub(super) fn find(&self, hash: &PageHash) -> Option<u32> {
        self.lru.find(hash)
    }

    /// How many of `pages` would stop being available if they were shared.
    pub(crate) fn idle_among(&self, pages: &[u32]) -> usize {
        pages.iter().filter(|&&id| self.pages[id as usize].is_free()).count()
    }

    /// Holds pages that [`Self::lookup`] found.
    pub(crate) fn share(&mut self, pages: &[u32]) {
        for &id in pages {
            let page = &mut self.pages[id as usize];
            match (page.holders, page.copies) {
                (0, 0) => self.lru.take(id),
                (0, _) => self.returning -= 1,
                _ => {}
            }
            page.holders += 1;
        }
    }

    /// Holds a page that is held or idle for a transfer. That does not count as a use of it.
    pub(super) fn begin_copy(&mut self, id: u32) {
        let page = &mut self.pages[id as usize];
        if page.is_free() {
            self.lru.take(id);
            self.returning += 1;
        }
        page.copies += 1;
    }

    pub(super) fn end_copy(&mut self, id: u32) {
        let page = &mut self.pages[id as usize];
        page.copies -= 1;
        if page.is_free() {
            self.returning -= 1;
            self.lru.put_back(id);
        }
    }

    /// Lengthens a block table to `pages`, or leaves it alone and returns false.
    pub(crate) fn grow(&mut self, block_table: &mut Vec<u32>, pages: usize) -> bool {
        let wanted = pages.saturating_sub(block_table.len());
        if wanted > self.available() {
            return false;
        }
        while self.lru.blank() < wanted
            && let Some(oldest) = self.lru.oldest_idle()
        {
            self.evict(oldest);
        }
        for id in std::iter::from_fn(|| self.lru.take_blank()).take(wanted) {
            self.pages[id as usize].holders = 1;
            block_table.push(id);
        }
        true
    }

    /// Whether the page at `index` of a sequence is worth storing. A later one could only take the place of an earlier
    /// one, and is of no use without it.
    pub(crate) fn host_reaches(&self, index: usize) -> bool {
        index < self.host.size()
    }

    /// Lets others find a held page that will not be written again.
    pub(crate) fn offer(&mut self, id: u32, hash: PageHash, stores: bool) {
        // An idle twin would be evicted before the pages that follow this one, and cut them off.
        if let Some(twin) = self.find(&hash).filter(|&twin| self.pages[twin as usize].is_free()) {
            self.lru.forget(twin);
        }
        self.name(id, hash);
        if stores {
            self.queue_store(&hash);
        }
    }

    /// The first page with a given hash wins.
    pub(super) fn name(&mut self, id: u32, hash: PageHash) {
        self.lru.name(id, hash);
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
        let on_device = pages.clone().filter(|&index| self.lru.find(&hashes[index]).is_some());
        let on_host = pages.filter(|&index| self.host.has(&hashes[index]));
        for (tier, index) in on_device.map(|index| (Tier::Device, index)).chain(on_host.map(|it| (Tier::Host, it))) {
            journal.store(tier, &hashes[index], hashes[..index].last(), &tokens[index * page_tokens..][..page_tokens]);
        }
    }

    /// Sends the events since the last call, as one batch.
    pub(crate) fn send_events(&mut self) {
        self.journal.iter_mut().for_each(Journal::send);
    }

    /// Gives up a sequence's pages, last first, so that a prefix is evicted from its end.
    pub(crate) fn release(&mut self, block_table: &[u32]) {
        for &id in block_table.iter().rev() {
            self.lru.touch(id);
            self.drop_holder(id);
        }
    }

    /// Gives up a page that is unlikely to be wanted again.
    pub(super) fn release_as_expendable(&mut self, id: u32) {
        self.lru.make_expendable(id);
        self.drop_holder(id);
    }

    fn drop_holder(&mut self, id: u32) {
        let page = &mut self.pages[id as usize];
        page.holders -= 1;
        match (page.holders, page.copies) {
            (0, 0) => self.lru.put_back(id),
            (0, _) => self.returning += 1,
            _ => {}
        }
    }

    /// Takes pages out of the prefix cache, and their copies off the host.
    pub(crate) fn forget(&mut self, hashes: impl Iterator<Item = PageHash>) {
        for hash in hashes {
            self.find(&hash).into_iter().for_each(|id| self.evict(id));
            self.forget_on_host(&hash);
        }
    }

    /// Takes away a page's name. Its holders keep it.
    fn evict(&mut self, id: u32) {
        let Some(hash) = self.lru.forget(id) else { return };
        self.journal.iter_mut().for_each(|journal| journal.remove(Tier::Device, &hash));
    }

    pub(crate) fn forget_all(&mut self) {
        self.journal.iter_mut().for_each(Journal::clear);
        (0..self.pages.len() as u32).for_each(|id| self.evict(id));
        Vec::from_iter(self.host.hashes().copied()).iter().for_each(|hash| self.host.forget(hash));
    }

    #[cfg(test)]
    pub(crate) fn cached_hashes(&self, tier: Tier) -> Vec<PageHash> {
        match tier {
            Tier::Device => self.lru.hashes().copied().collect(),
            Tier::Host => self.host.hashes().copied().collect(),
        }
    }

    /// Panics unless the books agree with the block tables of all running sequences, and with the transfers.
    #[cfg(test)]
    pub(crate) fn audit<'a>(&self, block_tables: impl Iterator<Item = &'a [u32]>) {
        let mut holders = vec![0; self.pages.len()];
        block_tables.flatten().for_each(|&id| holders[id as usize] += 1);
        let [loads, stores] = [octavo_protocol::Direction::Load, octavo_protocol::Direction::Store]
            .map(|direction| Vec::from_iter(self.transfers.going(direction).flat_map(|it| &it.copies)));
        let filling = Vec::from_iter(stores.iter().map(|copy| copy.host_page).chain(self.transfers.queued_stores()));
        self.host.audit(&filling, &Vec::from_iter(loads.iter().map(|copy| copy.host_page)));
        for (id, page) in (0..).zip(&self.pages) {
            let [loading, being_copied] = [&loads, &stores].map(|all| all.iter().filter(|it| it.page == id).count());
            assert_eq!(page.copies, loading + being_copied, "copies of page {id}");
            assert!(
                loading == 0 || page.copies == 1 && page.holders <= 1 && self.lru.hash_of(id).is_none(),
                "page {id} loads"
            );
            assert_eq!(page.holders, holders[id as usize], "holders of page {id}");
        }
        assert_eq!(self.available_soon(), holders.iter().filter(|&&count| count == 0).count());
        self.lru.audit(|id| self.pages[id as usize].is_free());
    }
}
