//! What a prefill or a decode server holds while KV passes between their host pools. Dropping it frees the pages.
//!
//! The scheduler knows of no other server. It stores a prompt's pages on the host as it computes them, and loads those
//! that it finds there, whoever has put them there.

use octavo_protocol::HostRegion;
use tokio::sync::mpsc::unbounded_channel;

use crate::kv::{Busy, PageHash, PagePool, Reserved, with_window};
use crate::scheduler::Sequence;
use crate::{Engine, Request};

/// A request's prompt, with the names of the pages that it could take from a cache. A sliding window's come last.
pub struct HashedPrompt {
    sequence: Sequence,
    hashes: Vec<PageHash>,
    dp_rank: Option<usize>,
}

impl HashedPrompt {
    pub fn hashes(&self) -> &[PageHash] {
        &self.hashes
    }
}

impl Engine {
    /// The request must be one that [`Self::submit`] would take.
    pub fn hash_prompt(&self, request: Request) -> HashedPrompt {
        let (capacity, dp_rank) = (self.capacity(), request.dp_rank);
        let sequence = Sequence::new(request, unbounded_channel().0, &capacity, self.settings().prefix_caching);
        let hashes = with_window(sequence.reusable_hashes(capacity.page_tokens), &capacity);
        HashedPrompt { sequence, hashes, dp_rank }
    }

    /// Pins the longest prefix of a prompt that is on the host, once the stores that are under way have ended.
    pub async fn pin_prefix(&self, prompt: &HashedPrompt) -> PinnedPages {
        let dp_rank = self.0.shared.lock().scheduler.holder_of(prompt.hashes());
        let pages = self.when_not_busy(dp_rank, |pool| pool.pin_prefix(prompt.hashes())).await;
        PinnedPages { engine: self.clone(), dp_rank, pages }
    }

    /// Chooses a prompt's rank, and pins host pages there for up to `pages` of its first. It waits for room, unless it
    /// `takes_part`, as a caller that holds other pages must.
    pub async fn reserve_prefix(&self, prompt: &HashedPrompt, pages: usize, takes_part: bool) -> Reservation {
        let dp_rank = prompt.dp_rank.unwrap_or_else(|| self.0.shared.lock().scheduler.place(&prompt.sequence));
        let reserve = |pool: &mut PagePool| pool.reserve_prefix(&prompt.hashes()[..pages], takes_part);
        let Reserved { pages, lacking } = self.when_not_busy(dp_rank, reserve).await;
        Reservation { pinned: PinnedPages { engine: self.clone(), dp_rank, pages }, lacking }
    }

    async fn when_not_busy<T>(&self, dp_rank: usize, attempt: impl Fn(&mut PagePool) -> Result<T, Busy>) -> T {
        // Only the first in the line for room tries again, so a long line does not keep the scheduler's lock busy.
        let mut turn = None;
        loop {
            let changed = self.0.shared.host_changed.notified();
            let outcome = attempt(self.0.shared.lock().scheduler.pool(dp_rank));
            match outcome {
                Ok(pages) => return pages,
                Err(Busy::Full) if turn.is_none() => turn = Some(self.0.host_lines[dp_rank].lock().await),
                Err(_) => changed.await,
            }
        }
    }
}

/// The host pages of a prompt's first tokens, which nothing evicts.
pub struct PinnedPages {
    engine: Engine,
    dp_rank: usize,
    pages: Vec<u32>,
}

impl PinnedPages {
    pub fn dp_rank(&self) -> usize {
        self.dp_rank
    }

    pub fn count(&self) -> usize {
        self.pages.len()
    }

    /// Where the page at `index` lies in each of its rank's [`HostRegion`]s.
    pub fn addresses(&self, index: usize) -> impl Iterator<Item = usize> {
        let regions = self.engine.host_regions().iter().filter(|region| region.dp_rank == self.dp_rank);
        regions.map(move |HostRegion { address, page_bytes, .. }| address + self.pages[index] as usize * page_bytes)
    }

    /// False once the prefix cache has been reset, or a request has found their KV to be faulty.
    pub fn are_valid(&self) -> bool {
        self.engine.0.shared.lock().scheduler.pool(self.dp_rank).are_named(&self.pages)
    }

    fn change(&self, change: impl FnOnce(&mut PagePool)) {
        change(self.engine.0.shared.lock().scheduler.pool(self.dp_rank));
        self.engine.0.shared.host_changed.notify_waiters();
    }
}

impl Clone for PinnedPages {
    fn clone(&self) -> Self {
        self.engine.0.shared.lock().scheduler.pool(self.dp_rank).pin(&self.pages);
        Self { engine: self.engine.clone(), dp_rank: self.dp_rank, pages: self.pages.clone() }
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        self.change(|pool| pool.unpin(&self.pages));
    }
}

/// Pinned pages, of which some wait for their bytes. Dropping it takes away the names of those.
pub struct Reservation {
    pinned: PinnedPages,
    lacking: Vec<usize>,
}

impl Reservation {
    /// Whatever writes to the pages must hold a clone of this until it has stopped.
    pub fn pinned(&self) -> &PinnedPages {
        &self.pinned
    }

    /// The indices of the pages to fill.
    pub fn lacking(&self) -> &[usize] {
        &self.lacking
    }

    /// Says that all the bytes have come, and are right.
    pub fn fill(mut self) -> PinnedPages {
        self.end(true);
        self.pinned.clone()
    }

    fn end(&mut self, succeeded: bool) {
        let pages = Vec::from_iter(self.lacking.drain(..).map(|index| self.pinned.pages[index]));
        self.pinned.change(|pool| pool.end_pull(&pages, succeeded));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.end(false);
    }
}
