//! Finds the longest prefix at which a sequence can resume, from the pages on the device and on the host.

use super::window::{window_before, window_hashes};
use super::{PageHash, PagePool, PartialHit};

pub(crate) struct Hit {
    /// The first pages of the prefix, which are on the device.
    pub(crate) cached: Vec<u32>,
    /// How many further pages it has, which are on the host.
    pub(crate) loadable: usize,
    /// A page with some of the tokens that follow.
    pub(crate) partial: Option<PartialHit>,
    /// The sliding window's pages before its end. None stands for one that is on the host.
    pub(crate) window: Vec<Option<u32>>,
    /// The index of the page for whose tokens the first of those is.
    pub(crate) window_start: usize,
    /// How long it would be, had no page of the window been evicted.
    pub(super) matched: usize,
}

impl Hit {
    pub(crate) fn pages(&self) -> usize {
        self.cached.len() + self.loadable
    }

    pub(crate) fn tokens(&self, page_tokens: usize) -> usize {
        self.pages() * page_tokens + self.partial.map_or(0, |partial| partial.tokens)
    }

    /// The pages that the sequence would share.
    pub(crate) fn on_device(&self) -> Vec<u32> {
        self.cached.iter().chain(self.window.iter().flatten()).copied().collect()
    }

    /// The names of the pages that are on the host, the window's last. `hashes` are the sequence's.
    pub(crate) fn on_host(&self, hashes: &[PageHash], parts: usize) -> impl Iterator<Item = PageHash> {
        let window = hashes[self.window_start..].iter().flat_map(move |hash| window_hashes(hash, parts));
        let window = window.zip(&self.window).filter(|(_, page)| page.is_none()).map(|(hash, _)| hash);
        hashes[self.cached.len()..self.pages()].iter().copied().chain(window)
    }
}

impl PagePool {
    /// `reach` is the sliding window's, or zero.
    pub(crate) fn lookup(&self, hashes: &[PageHash], reach: usize, parts: usize) -> Hit {
        let mut cached = Vec::from_iter(hashes.iter().map_while(|hash| self.find(hash)));
        let matched = cached.len() + hashes[cached.len()..].iter().map_while(|it| self.host.find_filled(it)).count();
        let window_page = |hash| self.find(&hash).map(Some).or_else(|| self.host.find_filled(&hash).map(|_| None));
        let resumable = |pages| {
            let names = hashes[window_before(pages, reach)].iter().flat_map(|hash| window_hashes(hash, parts));
            let window: Option<Vec<_>> = names.map(window_page).collect();
            Some((pages, window?))
        };
        let (pages, window) = (1..=matched).rev().find_map(resumable).unwrap_or_default();
        cached.truncate(pages);
        let window_start = window_before(pages, reach).start;
        Hit { loadable: pages - cached.len(), cached, partial: None, window, window_start, matched }
    }
}
