//! Cuts the rows of all data-parallel ranks into pieces that the experts take one at a time.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use octavo_ops::Rank;

/// See `kernels/comm/piece.cuh`.
pub(crate) const MAX_DP_RANKS: usize = 32;
/// The most rows that one rank has in a piece, which bounds the inboxes.
pub(super) const PIECE_ROWS: usize = 2048;

/// For each rank, some rows of its batch. Together they fit a step, so the experts need no other plan or memory.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    rows: Vec<Range<usize>>,
    /// The most rows that a rank can have. Room for NCCL is taken by this, so that a dry run need not try each skew.
    pub(super) most_rows: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PieceParams {
    starts: [i32; MAX_DP_RANKS],
    /// The end of `starts`, which is longer than the arrays that are plain data.
    last_start: i32,
    longest: i32,
    rank: i32,
    first_own: i32,
}

/// The rows, of its data-parallel rank's `tokens`, that one rank of a tensor-parallel group dispatches.
pub(crate) fn share_of(tokens: usize, Rank { index, count }: Rank) -> Range<usize> {
    tokens * index / count..tokens * (index + 1) / count
}

impl Piece {
    /// As [`Self::cut`], where `tp` ranks share the rows of each data-parallel one.
    pub(crate) fn cut_shares(dp_tokens: &[usize], tp: usize, step_tokens: usize) -> Vec<Self> {
        let shares = |&tokens| (0..tp).map(move |index| share_of(tokens, Rank { index, count: tp }).len());
        Self::cut(&Vec::from_iter(dp_tokens.iter().flat_map(shares)), step_tokens)
    }

    /// The fewest pieces, with an equal share of each rank's `tokens` in each so that all links work at once. A step
    /// must hold a row for each rank.
    pub(crate) fn cut(tokens: &[usize], step_tokens: usize) -> Vec<Self> {
        let fits = |&pieces: &usize| {
            let rows = tokens.iter().map(|tokens| tokens.div_ceil(pieces));
            rows.clone().sum::<usize>() <= step_tokens && rows.max() <= Some(PIECE_ROWS)
        };
        let pieces = (1..=tokens.iter().copied().max().unwrap_or(0)).find(fits).unwrap_or(0);
        let piece = |index| Self {
            rows: tokens.iter().map(|rows| rows * index / pieces..rows * (index + 1) / pieces).collect(),
            most_rows: step_tokens.min(PIECE_ROWS),
        };
        (0..pieces).map(piece).collect()
    }

    pub(crate) fn rows_of(&self, rank: usize) -> Range<usize> {
        self.rows[rank].clone()
    }

    /// The first gathered row of a rank, or the total for the one past the last.
    pub(crate) fn start_of(&self, rank: usize) -> usize {
        self.rows.iter().take(rank).map(Range::len).sum()
    }

    pub(crate) fn total(&self) -> usize {
        self.start_of(self.rows.len())
    }

    pub(super) fn longest(&self) -> usize {
        self.rows.iter().map(Range::len).max().unwrap_or(0)
    }

    pub(super) fn argument(&self, rank: usize) -> PieceParams {
        PieceParams {
            starts: std::array::from_fn(|rank| self.start_of(rank) as i32),
            last_start: self.total() as i32,
            longest: self.longest() as i32,
            rank: rank as i32,
            first_own: self.rows[rank].start as i32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_hold_every_row_once_and_each_fits_a_step_and_the_inboxes() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let ranks = rng.usize(1..=MAX_DP_RANKS);
            let step_tokens = ranks + rng.usize(..2 << rng.clone().u32(..14));
            let tokens = Vec::from_iter((0..ranks).map(|_| rng.usize(..=step_tokens) >> (4 * rng.u32(..5))));
            let mut done = vec![0; ranks];
            for piece in Piece::cut(&tokens, step_tokens) {
                assert!((1..=step_tokens).contains(&piece.total()) && piece.longest() <= PIECE_ROWS);
                for (done, rows) in done.iter_mut().zip(piece.rows) {
                    assert_eq!(std::mem::replace(done, rows.end), rows.start);
                }
            }
            assert_eq!(done, tokens);
        }
    }
}
