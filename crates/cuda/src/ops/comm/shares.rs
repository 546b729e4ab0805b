//! Collectives by which tensor-parallel ranks each do only a *share* of work that would be the same on all: a large
//! step's norms and unsharded GEMMs (sequence parallelism), and the sampling of many rows. They need peer memory.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use octavo_ops::{Rank, SCALE_BLOCK};

use super::{MAX_RANKS, MOST_NORM_THREADS, PLACE_BYTES, RankGroup, share_of};
use crate::driver::Ptr;
use crate::ops::batch::groups;
use crate::ops::norm::FusedAddNorm;
use crate::ops::queue::Queue;
use crate::ops::tensor::{Fp8Rows, Logits, Rows};

pub(crate) const REDUCE_SCATTER_KERNEL: &str = "comm/reduce_scatter_add_norm.cu";
pub(crate) const GATHER_ROWS_KERNEL: &str = "comm/all_gather_rows.cu";

/// Some rows, divided among ranks in order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shares {
    rank: Rank,
    rows: usize,
    /// Each share starts at a multiple of this.
    unit: usize,
}

/// The struct of `kernels/comm/shares.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SharesParams {
    starts: [i32; MAX_RANKS + 1],
    first: i32,
    count: i32,
}

impl Shares {
    /// GEMMs load FP8 scales four tokens at a time.
    pub(crate) fn of_tokens(rank: Rank, tokens: usize) -> Self {
        Self { rank, rows: tokens, unit: 4 }
    }

    pub(crate) fn undivided(rows: usize) -> Self {
        Self { rank: Rank { index: 0, count: 1 }, rows, unit: 1 }
    }

    pub(crate) fn own(self) -> Range<usize> {
        self.start_of(self.rank.index)..self.start_of(self.rank.index + 1)
    }

    /// Kernels are chosen by this, so that all ranks need the same.
    pub(crate) fn longest(self) -> usize {
        self.rows.div_ceil(self.unit * self.rank.count) * self.unit
    }

    fn start_of(self, index: usize) -> usize {
        self.rows.min(self.unit * share_of(self.rows.div_ceil(self.unit), Rank { index, ..self.rank }).start)
    }

    /// The pieces that take at most this many rows of each share.
    pub(super) fn pieces(self, most_rows: usize) -> impl Iterator<Item = (Range<usize>, SharesParams)> {
        let starts = std::array::from_fn(|index| self.start_of(index) as i32);
        groups(0..self.longest(), most_rows).map(move |rows| {
            (rows.clone(), SharesParams { starts, first: rows.start as i32, count: rows.len() as i32 })
        })
    }
}

/// The struct of `kernels/comm/all_gather_rows.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GatheredRows {
    values: Ptr,
    scales: Ptr,
    stride: i32,
    value_places: i32,
    scale_count: i32,
    scale_stride: i32,
    has_any_bits: u64,
}

impl GatheredRows {
    pub(crate) fn bf16(rows: Rows) -> Self {
        Self::floats(rows.start, rows.width * size_of::<u16>(), rows.stride * size_of::<u16>())
    }

    pub(crate) fn fp8(Fp8Rows { values, scales, width, scale_stride, .. }: Fp8Rows) -> Self {
        let (scale_count, scale_stride) = ((width / SCALE_BLOCK) as i32, scale_stride as i32);
        Self { scales, scale_count, scale_stride, ..Self::floats(values, width, width) }
    }

    pub(crate) fn logits(Logits { start, stride }: Logits) -> Self {
        Self::floats(start, stride * size_of::<f32>(), stride * size_of::<f32>())
    }

    /// One `T` for each row. Unlike floats, whose NaNs may change, these keep every bit.
    pub(crate) fn exact<T>(values: Ptr) -> Self {
        const { assert!(size_of::<T>().is_multiple_of(PLACE_BYTES / 2)) };
        Self { has_any_bits: 1, ..Self::floats(values, 2 * size_of::<T>(), size_of::<T>()) }
    }

    fn floats(values: Ptr, bytes: usize, stride: usize) -> Self {
        assert!(bytes.is_multiple_of(PLACE_BYTES), "rows travel as whole places");
        Self { values, stride: stride as i32, value_places: (bytes / PLACE_BYTES) as i32, ..Self::zeroed() }
    }
}

impl RankGroup {
    /// Shares of rows to sample, if each rank would have some. Fewer take less time than one more exchange.
    pub(crate) fn shares_of_logits(&self, rows: usize) -> Option<Shares> {
        (self.peers.is_some() && rows > MAX_RANKS).then_some(Shares { rank: self.shape.rank, rows, unit: 1 })
    }

    /// As [`Self::all_reduce_add_norm`], but only this rank's share of the residual and outputs is written.
    pub(crate) fn reduce_scatter_add_norm(&self, queue: &mut Queue, norm: FusedAddNorm, shares: Shares) {
        let ranks = self.shape.rank.count;
        for (rows, piece) in shares.pieces(self.inbox_runs()) {
            let grid = [(rows.len() * ranks).min(self.problem().waiting_blocks(queue.card)), 1, 1];
            let launch = norm.launch(self.kernel(REDUCE_SCATTER_KERNEL), grid, MOST_NORM_THREADS).value(piece);
            let peers = self.next_inboxes(queue, self.peers.expect("only peers have shares"));
            queue.push(launch.value(peers));
        }
    }

    /// Fills in the other ranks' shares of the rows.
    pub(crate) fn all_gather_rows(&self, queue: &mut Queue, gathered: GatheredRows, shares: Shares) {
        const THREADS: usize = 512;
        let width = self.shape.hidden_size;
        let places = gathered.value_places as usize + (gathered.scale_count as usize).div_ceil(4);
        for (rows, piece) in shares.pieces(self.inbox_runs() * (width / 8) / places) {
            let blocks = (rows.len() * places).div_ceil(THREADS).min(self.problem().waiting_blocks(queue.card));
            let launch = self.kernel(GATHER_ROWS_KERNEL).with("WIDTH", width).launch([blocks, 1, 1], THREADS);
            let peers = self.next_inboxes(queue, self.peers.expect("only peers have shares"));
            queue.push(launch.value(gathered).value(piece).value(peers));
        }
    }

    /// How many bf16 rows of the model's width an inbox holds from each rank.
    fn inbox_runs(&self) -> usize {
        self.shape.inbox_bytes() / (self.shape.rank.count * self.shape.hidden_size * size_of::<u16>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_hold_every_token_once_and_the_pieces_reach_the_end_of_each() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let count = rng.usize(1..=MAX_RANKS);
            let tokens = rng.usize(4 * count..9000);
            let mut done = 0;
            for shares in (0..count).map(|index| Shares::of_tokens(Rank { index, count }, tokens)) {
                let own = shares.own();
                assert!(own.start == done && own.start % 4 == 0 && (1..=shares.longest()).contains(&own.len()));
                assert!(shares.pieces(rng.usize(1..300)).flat_map(|(rows, _)| rows).eq(0..shares.longest()));
                done = own.end;
            }
            assert_eq!(done, tokens);
        }
    }
}
