//! The scheduler's side of the host pool: it hands transfers to the device, and starts the sequences that awaited them.

use octavo_protocol::{DeviceError, Transfer, TransferEnd, TransferId};

use super::rank::RankScheduler;
use super::running::Exit;
use super::{Scheduler, SequenceKey};
use crate::kv::{PageHash, PagePool};

impl Scheduler {
    pub(crate) fn pool(&mut self, dp_rank: usize) -> &mut PagePool {
        &mut self.ranks[dp_rank].pool
    }

    /// The data-parallel rank whose host pool has the longest prefix of `hashes`.
    pub(crate) fn holder_of(&self, hashes: &[PageHash]) -> usize {
        (0..self.ranks.len()).max_by_key(|&dp_rank| self.ranks[dp_rank].pool.on_host(hashes)).expect("there is a rank")
    }

    pub(crate) fn has_transfers_to_start(&self) -> bool {
        self.ranks.iter().any(|rank| rank.pool.has_transfers_to_start())
    }

    /// That of each rank, if the device has any of its transfers to end.
    pub(crate) fn oldest_transfers(&self) -> impl Iterator<Item = TransferId> {
        self.ranks.iter().filter_map(|rank| rank.pool.oldest_transfer())
    }

    /// The transfers for the device to start.
    pub(crate) fn take_transfers(&mut self) -> Vec<Transfer> {
        let of_rank = |rank: &mut RankScheduler| {
            // Each running sequence may need a page for its next row.
            rank.pool.start_stores(rank.running.len());
            rank.pool.take_transfers()
        };
        self.ranks.iter_mut().flat_map(of_rank).collect()
    }

    pub(crate) fn end_transfers(&mut self, ends: &[TransferEnd]) -> Result<(), DeviceError> {
        for &end in ends {
            let rank = self.ranks.get_mut(end.id.dp_rank);
            rank.ok_or_else(|| DeviceError(format!("the device ended {:?}, of no rank", end.id)))?.end_transfer(end)?;
        }
        self.ranks.iter_mut().for_each(|rank| rank.pool.send_events());
        Ok(())
    }
}

impl RankScheduler {
    fn end_transfer(&mut self, end: TransferEnd) -> Result<(), DeviceError> {
        let is_whole = self.pool.end_transfer(end)?;
        let mut all = self.running.iter_mut();
        let Some((&key, running)) = all.find(|(_, it)| it.load.is_some_and(|load| load.id == end.id)) else {
            return Ok(());
        };
        let loaded_pages = running.load.take().map_or(0, |load| load.pages);
        if is_whole {
            self.report_start(key, loaded_pages);
        } else {
            self.requeue(key);
        }
        Ok(())
    }

    /// The host has forgotten what it could not load, so the sequence prefills that when it is next admitted.
    fn requeue(&mut self, key: SequenceKey) {
        self.running.entry(key).and_modify(|running| running.exit = Some(Exit::Preempted));
        self.release_if_left(key);
    }
}
