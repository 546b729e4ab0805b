//! A sequence's second block table, for the layers with a sliding window. It gives pages back as the window moves on.
//!
//! A later request can resume at a prefix only if the window's pages before its end are still cached. So those before a
//! likely *fork* are kept like any other page, and the rest are the first to be evicted.

use std::ops::Range;

use octavo_protocol::{Capacity, STEPS_IN_FLIGHT};

use super::{Hit, PageHash, PagePool};

/// There is a fork after every so many windows, which bounds what a request that leaves a prefix anywhere recomputes.
const WINDOWS_BETWEEN_FORKS: usize = 16;

/// The names of the window's pages for the same tokens.
pub(crate) fn window_hashes(hash: &PageHash, parts: usize) -> impl Iterator<Item = PageHash> + use<> {
    let inverse = hash.map(|byte| !byte);
    (0..parts).map(move |part| {
        let mut name = inverse;
        name.iter_mut().zip(part.to_le_bytes()).for_each(|(byte, of_part)| *byte ^= of_part);
        name
    })
}

/// The window's pages that a sequence needs to resume after `pages`.
pub(crate) fn window_before(pages: usize, reach: usize) -> Range<usize> {
    pages.saturating_sub(reach)..pages
}

/// The names of all that a sequence needs to resume at the end of `hashes`.
pub(crate) fn with_window(hashes: &[PageHash], capacity: &Capacity) -> Vec<PageHash> {
    let window = window_before(hashes.len(), capacity.window_reach().unwrap_or(0));
    hashes
        .iter()
        .copied()
        .chain(hashes[window].iter().flat_map(|hash| window_hashes(hash, capacity.window_parts)))
        .collect()
}

/// The most window pages that a sequence will hold at once, when its table starts at `first` and it has `tokens`.
pub(crate) fn window_pages(capacity: &Capacity, first: usize, tokens: usize, max_len: usize) -> usize {
    let tokens = max_len.min(tokens + STEPS_IN_FLIGHT * (1 + capacity.draft_tokens));
    (capacity.pages_for(tokens).saturating_sub(first) * capacity.window_parts).min(capacity.max_window_pages())
}

pub(crate) struct WindowTable {
    /// See [`Capacity::window_reach`].
    reach: usize,
    /// See [`Capacity::window_parts`]. Indices count the pages of the other table, and so all parts as one.
    pub(crate) parts: usize,
    /// The index of the first of `pages`. Those before have been given back, or were never needed.
    pub(crate) first: usize,
    pub(crate) pages: Vec<u32>,
    /// How much of the table the device knows.
    sent: usize,
    /// Where the sequence resumed, where it left a cached prefix, and where its prompt ends.
    forks: [usize; 3],
}

impl WindowTable {
    /// Holds the pages of a hit that are on the device, and takes blank ones for those that are on the host.
    pub(crate) fn new(reach: usize, parts: usize, hit: &Hit, prompt_pages: usize, pool: &mut PagePool) -> Self {
        let mut pages = Vec::new();
        for &page in &hit.window {
            pages.extend(page);
            let length = pages.len() + usize::from(page.is_none());
            assert!(pool.grow(&mut pages, length), "there is room for an admitted sequence");
        }
        Self { reach, parts, first: hit.window_start, pages, sent: 0, forks: [hit.pages(), hit.matched, prompt_pages] }
    }

    pub(crate) fn end(&self) -> usize {
        self.first + self.pages.len() / self.parts
    }

    pub(crate) fn grow(&mut self, pool: &mut PagePool, end: usize) -> bool {
        pool.grow(&mut self.pages, end.saturating_sub(self.first) * self.parts)
    }

    /// The entries that the device lacks. It reads none before the window, so any page stands in for those.
    pub(crate) fn take_unsent(&mut self) -> Vec<u32> {
        let end = self.end() * self.parts;
        let unsent = std::mem::replace(&mut self.sent, end)..end;
        unsent.map(|index| self.pages[index.saturating_sub(self.first * self.parts)]).collect()
    }

    /// Lets others find the page at `index`, which will not be written again.
    pub(crate) fn offer(&self, pool: &mut PagePool, hash: &PageHash, index: usize) {
        let goes_to_host = pool.host_reaches(index) && self.is_before_fork(index);
        for (hash, &page) in window_hashes(hash, self.parts).zip(&self.pages[(index - self.first) * self.parts..]) {
            pool.offer(page, hash, goes_to_host);
        }
    }

    /// Gives back the pages that no position from page `next` on can see.
    pub(crate) fn slide(&mut self, pool: &mut PagePool, next: usize) {
        let behind = self.first..window_before(next, self.reach).start.max(self.first);
        for (index, pages) in behind.clone().zip(self.pages.chunks(self.parts)) {
            match self.is_before_fork(index) {
                true => pool.release(pages),
                false => pages.iter().for_each(|&page| pool.release_as_expendable(page)),
            }
        }
        self.pages.drain(..behind.len() * self.parts);
        self.first = behind.end;
    }

    /// A page to either side of a sequence's own forks counts too, since a template may write the last tokens anew.
    fn is_before_fork(&self, index: usize) -> bool {
        let next_regular = (index + 1).next_multiple_of(WINDOWS_BETWEEN_FORKS * self.reach.max(1));
        window_before(next_regular, self.reach).contains(&index)
            || self.forks.iter().any(|fork| window_before(fork + 1, self.reach + 2).contains(&index))
    }
}
