//! Pins host pages for an exchange with another server. A pinned page keeps its place, even if it loses its name, so
//! bytes that arrive late never reach a page that has found another use.

use super::{PageHash, PagePool};

/// Why pages cannot be pinned yet.
#[derive(Debug, PartialEq)]
pub(crate) enum Busy {
    /// A store, or another request's pull, has yet to fill one of them.
    Filling,
    /// Too many of the host's pages are held.
    Full,
}

/// The pinned host pages of a prefix.
#[derive(Debug)]
pub(crate) struct Reserved {
    pub(crate) pages: Vec<u32>,
    /// The indices of those that have a name and no bytes. Each must be given to [`PagePool::end_pull`].
    pub(crate) lacking: Vec<usize>,
}

impl PagePool {
    /// How many of the first of `hashes` the host has, or is about to.
    pub(crate) fn on_host(&self, hashes: &[PageHash]) -> usize {
        hashes.iter().take_while(|hash| self.host.has(hash)).count()
    }

    /// Pins the longest prefix that the host has.
    pub(crate) fn pin_prefix(&mut self, hashes: &[PageHash]) -> Result<Vec<u32>, Busy> {
        let filled = hashes[..self.on_host(hashes)].iter().map(|hash| self.host.find_filled(hash));
        let pages: Vec<_> = filled.collect::<Option<_>>().ok_or(Busy::Filling)?;
        self.pin(&pages);
        Ok(pages)
    }

    /// Pins a host page for each of `hashes`, up to the pool's size. With `takes_part`, it settles for those that fit now.
    pub(crate) fn reserve_prefix(&mut self, hashes: &[PageHash], takes_part: bool) -> Result<Reserved, Busy> {
        let hashes = &hashes[..hashes.len().min(self.host.size())];
        let mut found = Vec::new();
        let mut room = self.host.available();
        for hash in hashes {
            let page = self.host.find_filled(hash);
            if page.is_none() && self.host.has(hash) {
                return Err(Busy::Filling);
            }
            match room.checked_sub(usize::from(page.is_none_or(|page| self.host.is_free(page)))) {
                Some(left) => room = left,
                None if takes_part => break,
                None => return Err(Busy::Full),
            }
            found.push(page);
        }
        // Those that are there come first, or making room could evict them.
        found.iter().flatten().for_each(|&page| self.host.pin(page));
        let lacking = Vec::from_iter((0..found.len()).filter(|&index| found[index].is_none()));
        for &index in &lacking {
            found[index] = self.reserve_on_host(&hashes[index]).inspect(|&page| self.host.pin(page));
        }
        self.host.touch(&hashes[..found.len()]);
        let pages = found.into_iter().collect::<Option<_>>().expect("the room has been counted");
        Ok(Reserved { pages, lacking })
    }

    /// Lets requests load reserved pages, or else takes away their names. They stay pinned.
    pub(crate) fn end_pull(&mut self, pages: &[u32], succeeded: bool) {
        for &page in pages {
            match self.host.hash_of(page) {
                Some(_) if succeeded => self.host.mark_filled(page),
                Some(hash) => self.forget_on_host(&hash),
                None => {}
            }
        }
    }

    /// Whether no reset, and no failure of a request, has taken the name of any of these pinned pages.
    pub(crate) fn are_named(&self, pages: &[u32]) -> bool {
        pages.iter().all(|&page| self.host.hash_of(page).is_some())
    }

    pub(crate) fn pin(&mut self, pages: &[u32]) {
        pages.iter().for_each(|&page| self.host.pin(page));
    }

    pub(crate) fn unpin(&mut self, pages: &[u32]) {
        pages.iter().for_each(|&page| self.host.unpin(page));
    }
}
