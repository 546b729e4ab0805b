//! The fake device's host pool. A transfer spoils its targets as it starts and fills them as it ends, and panics if
//! anything else has touched either end in between.

use std::ops::Range;

use octavo_protocol::{Capacity, Direction, PageCopy, Transfer, TransferEnd};

use super::fake::Cell;

pub(super) const SPOILED: Cell = Cell { kv: u64::MAX, draft_kv: u64::MAX };

/// Decides whether a transfer ends now, and whether it succeeds.
pub(super) type Fate = Box<dyn FnMut(&Transfer) -> Option<bool> + Send>;

pub(super) struct FakeHost {
    pub(super) fate: Fate,
    /// Each with what it read when it started.
    under_way: Vec<(Transfer, Vec<Cell>)>,
}

impl FakeHost {
    pub(super) fn new() -> Self {
        Self { fate: Box::new(|_| Some(true)), under_way: Vec::new() }
    }

    /// `cells` are those of the KV cache, and then those of the host pool.
    pub(super) fn transfer(&mut self, new: &[Transfer], capacity: &Capacity, cells: &mut [Cell]) -> Vec<TransferEnd> {
        for transfer in new {
            let read = sources_and_targets(transfer, capacity).map(|(from, _)| cells[from]).collect();
            sources_and_targets(transfer, capacity).for_each(|(_, to)| cells[to] = SPOILED);
            self.under_way.push((transfer.clone(), read));
        }
        let mut ends = Vec::new();
        self.under_way.retain(|(transfer, read)| {
            let Some(succeeded) = (self.fate)(transfer) else { return true };
            for ((from, to), &cell) in sources_and_targets(transfer, capacity).zip(read) {
                assert!(cell != SPOILED && cells[from] == cell && cells[to] == SPOILED, "{transfer:?} was disturbed");
                cells[to] = if succeeded { cell } else { Cell::default() };
            }
            ends.push(TransferEnd { id: transfer.id, succeeded });
            false
        });
        ends
    }
}

fn sources_and_targets(transfer: &Transfer, capacity: &Capacity) -> impl Iterator<Item = (usize, usize)> {
    let Capacity { pages, host_pages, page_tokens, .. } = *capacity;
    let cells_of = move |page: usize| -> Range<usize> { page * page_tokens..(page + 1) * page_tokens };
    transfer.copies.iter().flat_map(move |&PageCopy { page, host_page }| {
        assert!((page as usize) < pages && (host_page as usize) < host_pages);
        let on_device = cells_of(transfer.id.dp_rank * pages + page as usize);
        let on_host = cells_of(capacity.total_pages() + transfer.id.dp_rank * host_pages + host_page as usize);
        match transfer.direction {
            Direction::Load => on_host.zip(on_device),
            Direction::Store => on_device.zip(on_host),
        }
    })
}
