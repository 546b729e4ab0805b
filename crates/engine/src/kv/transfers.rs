//! Moves named pages between the pool and the host. A transfer holds both of its ends until the device says that it
//! has ended, whatever becomes of the request that caused it.
//!
//! Only offered pages are stored, so the step that wrote them has come back. A load fills pages that have no name, and
//! gives them one when it ends, so no step can use them before.

use std::collections::{BTreeMap, VecDeque};

use octavo_protocol::{DeviceError, Direction, PageCopy, Transfer, TransferEnd, TransferId};

use super::{PageHash, PagePool, Tier};
use crate::stats::HostStats;

/// Stores hold at most one in this many of the pool's pages. The rest wait their turn, and may be evicted meanwhile.
const POOL_PER_STORED_PAGE: usize = 4;

pub(super) struct Transfers {
    next_id: TransferId,
    /// Host pages that are reserved, and whose stores have yet to start.
    queued_stores: VecDeque<u32>,
    /// What the device has not been told of.
    unsent: Vec<Transfer>,
    /// Those, and all that it has not ended.
    under_way: BTreeMap<TransferId, Transfer>,
    totals: HostStats,
}

impl Transfers {
    pub(super) fn new(dp_rank: usize) -> Self {
        Self {
            next_id: TransferId { number: 0, dp_rank },
            queued_stores: VecDeque::new(),
            unsent: Vec::new(),
            under_way: BTreeMap::new(),
            totals: HostStats::default(),
        }
    }

    pub(super) fn going(&self, direction: Direction) -> impl Iterator<Item = &Transfer> {
        self.under_way.values().filter(move |transfer| transfer.direction == direction)
    }

    fn pages_going(&self, direction: Direction) -> usize {
        self.going(direction).map(|transfer| transfer.copies.len()).sum()
    }

    #[cfg(test)]
    pub(super) fn queued_stores(&self) -> impl Iterator<Item = u32> {
        self.queued_stores.iter().copied()
    }
}

impl PagePool {
    pub(crate) fn is_loading(&self, hash: &PageHash) -> bool {
        self.host.is_being_read(hash)
    }

    /// Fills pages that a sequence has just been given with those that [`Self::lookup`] has just found on the host.
    pub(crate) fn start_load(&mut self, pages: &[u32], hashes: &[PageHash]) -> TransferId {
        let copy = |(&page, hash)| PageCopy { page, host_page: self.host.find_filled(hash).expect("it is loadable") };
        let copies = Vec::from_iter(pages.iter().zip(hashes).map(copy));
        copies.iter().for_each(|copy| self.host.hold(copy.host_page));
        self.start(Direction::Load, copies)
    }

    /// Queues a store of a cached page that the host lacks.
    pub(super) fn queue_store(&mut self, hash: &PageHash) {
        if self.host.has(hash) || self.find(hash).is_none() {
            return;
        }
        match self.reserve_on_host(hash) {
            Some(host_page) => {
                self.host.hold(host_page);
                self.transfers.queued_stores.push_back(host_page);
            }
            None => self.transfers.totals.skipped_pages += 1,
        }
    }

    pub(super) fn reserve_on_host(&mut self, hash: &PageHash) -> Option<u32> {
        if let Some(oldest) = self.host.next_to_evict() {
            self.forget_on_host(&oldest);
        }
        self.host.reserve(*hash)
    }

    /// Makes a leaving sequence's prefix the last that the host evicts, and stores whatever the host has lost of it.
    /// Says whether there was any such page.
    pub(crate) fn keep_on_host(&mut self, hashes: &[PageHash]) -> bool {
        let hashes = &hashes[..hashes.len().min(self.host.size())];
        self.host.touch(hashes);
        let queued = self.transfers.queued_stores.len();
        hashes.iter().for_each(|hash| self.queue_store(hash));
        let had_lost_pages = self.transfers.queued_stores.len() > queued;
        if had_lost_pages {
            self.host.touch(hashes);
        }
        had_lost_pages
    }

    pub(super) fn forget_on_host(&mut self, hash: &PageHash) {
        self.host.forget(hash);
        self.journal.iter_mut().for_each(|journal| journal.remove(Tier::Host, hash));
    }

    /// Starts the stores whose turn has come. It skips an idle page that would leave fewer than `spare` available.
    pub(crate) fn start_stores(&mut self, mut spare: usize) {
        let most = self.size().div_ceil(POOL_PER_STORED_PAGE) - self.transfers.pages_going(Direction::Store);
        let mut copies = Vec::new();
        while copies.len() < most
            && let Some(host_page) = self.transfers.queued_stores.pop_front()
        {
            let hash = self.host.hash_of(host_page);
            let page = hash.and_then(|hash| self.find(&hash));
            if let Some(page) = page.filter(|&page| self.idle_among(&[page]) == 0 || self.available() > spare) {
                spare += self.idle_among(&[page]);
                copies.push(PageCopy { page, host_page });
            } else {
                hash.iter().for_each(|hash| self.forget_on_host(hash));
                self.host.release(host_page);
                self.transfers.totals.skipped_pages += 1;
            }
        }
        if !copies.is_empty() {
            self.start(Direction::Store, copies);
        }
    }

    fn start(&mut self, direction: Direction, copies: Vec<PageCopy>) -> TransferId {
        copies.iter().for_each(|copy| self.begin_copy(copy.page));
        let id = self.transfers.next_id;
        self.transfers.next_id.number += 1;
        let transfer = Transfer { id, direction, copies };
        self.transfers.unsent.push(transfer.clone());
        self.transfers.under_way.insert(id, transfer);
        id
    }

    pub(crate) fn take_transfers(&mut self) -> Vec<Transfer> {
        std::mem::take(&mut self.transfers.unsent)
    }

    /// Whether [`Self::start_stores`] and [`Self::take_transfers`] have anything to do.
    pub(crate) fn has_transfers_to_start(&self) -> bool {
        let has_room = || self.transfers.pages_going(Direction::Store) < self.size().div_ceil(POOL_PER_STORED_PAGE);
        !self.transfers.unsent.is_empty() || !self.transfers.queued_stores.is_empty() && has_room()
    }

    pub(crate) fn oldest_transfer(&self) -> Option<TransferId> {
        self.transfers.under_way.keys().next().copied()
    }

    /// Lets go of a transfer's pages, and says whether they all hold what they were meant to. They do not if it failed,
    /// or if a name was forgotten meanwhile.
    pub(crate) fn end_transfer(&mut self, TransferEnd { id, succeeded }: TransferEnd) -> Result<bool, DeviceError> {
        let Some(Transfer { direction, copies, .. }) = self.transfers.under_way.remove(&id) else {
            return Err(DeviceError(format!("the device ended {id:?}, which was not under way")));
        };
        let totals = &mut self.transfers.totals;
        *match (succeeded, direction) {
            (true, Direction::Load) => &mut totals.loaded_pages,
            (true, Direction::Store) => &mut totals.stored_pages,
            (false, _) => &mut totals.failed_pages,
        } += copies.len() as u64;
        let is_whole = succeeded && copies.iter().all(|copy| self.host.hash_of(copy.host_page).is_some());
        for PageCopy { page, host_page } in copies {
            match self.host.hash_of(host_page) {
                Some(hash) if !succeeded => self.forget_on_host(&hash),
                Some(hash) if direction == Direction::Load => self.name(page, hash),
                _ => {}
            }
            self.host.release(host_page);
            self.end_copy(page);
        }
        Ok(is_whole)
    }

    pub(crate) fn host_stats(&self) -> HostStats {
        HostStats {
            used_pages: self.host.used(),
            pinned_pages: self.host.pinned(),
            loading_pages: self.transfers.pages_going(Direction::Load),
            storing_pages: self.transfers.pages_going(Direction::Store) + self.transfers.queued_stores.len(),
            ..self.transfers.totals
        }
    }
}
