//! Which block runs each of a prefill's jobs, and when. Jobs that read the same keys run at the same time, so that those
//! come from memory once.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::params::QueryTile;
use super::plane_bytes;
use super::schedule::{Limits, PrefillShape, job_cost};
use crate::ops::batch::{self, PAGE_TOKENS};

/// Divides a launch's KV into sections that fit L2, whose jobs run one after another.
pub(super) struct Sections {
    pages: usize,
    kv_heads: usize,
    /// The pages of one head that fit.
    capacity: usize,
}

impl Sections {
    pub(super) fn new(pages: usize, shape: PrefillShape, limits: Limits) -> Self {
        let capacity = limits.section_bytes.div_ceil(plane_bytes(2 * shape.head_dim, PAGE_TOKENS));
        Self { pages, kv_heads: shape.kv_heads, capacity }
    }

    /// That in which a tile's keys start.
    pub(super) fn number(&self, tile: &QueryTile) -> usize {
        tile.first_expanded as usize * (self.pages * self.kv_heads).div_ceil(self.capacity) / self.pages
    }

    /// The job of each cluster's first block. A context that is too long for a section goes a few heads at a time.
    pub(super) fn job_order(&self, tiles: &[QueryTile], cluster: usize) -> Vec<usize> {
        let firsts = Vec::from_iter((0..tiles.len()).step_by(cluster));
        let mut jobs = Vec::with_capacity(firsts.len() * self.kv_heads);
        for section in firsts.chunk_by(|&a, &b| self.number(&tiles[a]) == self.number(&tiles[b])) {
            let pages = section.iter().map(|&tile| (tiles[tile].keys as usize).div_ceil(PAGE_TOKENS)).max();
            let groups = (pages.unwrap_or(1) * self.kv_heads).div_ceil(self.capacity);
            for heads in batch::groups(0..self.kv_heads, self.kv_heads.div_ceil(groups)) {
                jobs.extend(section.iter().flat_map(|tile| heads.clone().map(move |head| tile * self.kv_heads + head)));
            }
        }
        jobs
    }
}

/// Each block's jobs, as a linked list.
pub(super) struct JobLists {
    pub(super) first_jobs: Vec<i32>,
    /// Each job's successor on its block, or -1.
    pub(super) next_jobs: Vec<i32>,
}

impl JobLists {
    /// Gives each job in turn to the cluster that will be free first.
    pub(super) fn new(order: &[usize], tiles: &[QueryTile], kv_heads: usize, cluster: usize, sms: usize) -> Self {
        let cost = |job: usize| job_cost(&tiles[job / kv_heads]);
        let of_each_block = |job: usize| (0..cluster).map(move |block| job + block * kv_heads);
        let (first, later) = order.split_at(order.len().min(sms / cluster));
        let mut next_jobs = vec![-1; tiles.len() * kv_heads];
        let mut ends: BinaryHeap<_> = first.iter().map(|&job| Reverse((cost(job), job))).collect();
        for &job in later {
            let mut earliest = ends.peek_mut().expect("there is a cluster");
            let Reverse((end, last_job)) = *earliest;
            of_each_block(last_job).zip(of_each_block(job)).for_each(|(last, next)| next_jobs[last] = next as i32);
            *earliest = Reverse((end + cost(job), job));
        }
        Self { first_jobs: first.iter().flat_map(|&job| of_each_block(job)).map(|job| job as i32).collect(), next_jobs }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_job_keeps_its_block_while_another_takes_the_short_ones() {
        let query_tiles = [1000, 100, 100, 100].map(|keys| QueryTile { keys, ..bytemuck::Zeroable::zeroed() });
        assert_eq!(JobLists::new(&[0, 1, 2, 3], &query_tiles, 1, 1, 2).next_jobs, [-1, 2, 3, -1]);
    }
}
