//! What a running sequence gives to the prefix cache, to the host pool and to routers.

use octavo_protocol::Capacity;

use super::RunningSequence;
use crate::kv::{PageHash, PagePool, Successor, window_hashes, with_window};

impl RunningSequence {
    pub(super) fn offer_full_pages(&mut self, pool: &mut PagePool, capacity: &Capacity) {
        let page_tokens = capacity.page_tokens;
        for &hash in self.sequence.hashes().iter().take(self.computed / page_tokens).skip(self.pages_offered) {
            self.next_to_offer(capacity).iter().for_each(|successor| pool.note_successor(successor));
            pool.offer(self.block_table[self.pages_offered], hash, pool.host_reaches(self.pages_offered));
            self.window.iter().for_each(|window| window.offer(pool, &hash, self.pages_offered));
            self.pages_offered += 1;
        }
        self.window.iter_mut().for_each(|window| window.slide(pool, self.computed / page_tokens));
        self.announce(pool, page_tokens);
    }

    /// What has been computed of the first page that has not been offered.
    fn next_to_offer(&self, capacity: &Capacity) -> Option<Successor<'_>> {
        let start = self.pages_offered * capacity.page_tokens;
        let positions = start..self.computed.min(start + capacity.page_tokens);
        Successor::of(self.sequence.hashes(), &self.sequence.tokens, positions, capacity)
    }

    /// For a sequence whose logits were not finite. None of its KV can be trusted.
    pub(crate) fn forget_pages(&mut self, pool: &mut PagePool, capacity: &Capacity) {
        let all_names = |hash: &PageHash| window_hashes(hash, capacity.window_parts).chain([*hash]);
        pool.forget(self.sequence.hashes().iter().flat_map(all_names));
        self.computed = 0;
    }

    /// For a sequence that is leaving.
    pub(crate) fn offer_last_page(&self, pool: &mut PagePool, capacity: &Capacity) {
        if let Some(successor) = self.next_to_offer(capacity) {
            pool.offer_last_page(self.block_table[self.pages_offered], &successor);
        }
    }

    /// For a sequence that is leaving.
    pub(crate) fn keep_on_host(&mut self, pool: &mut PagePool, capacity: &Capacity) {
        if pool.keep_on_host(&with_window(&self.sequence.hashes()[..self.pages_offered], capacity)) {
            self.pages_announced = 0;
            self.announce(pool, capacity.page_tokens);
        }
    }

    fn announce(&mut self, pool: &mut PagePool, page_tokens: usize) {
        // Events carry tokens, which a salt is meant to keep private.
        if !self.sequence.is_salted() {
            let pages = std::mem::replace(&mut self.pages_announced, self.pages_offered)..self.pages_offered;
            pool.announce(self.sequence.hashes(), &self.sequence.tokens, pages, page_tokens);
        }
    }
}
