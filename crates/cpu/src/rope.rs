//! RoPE in one pass over each row, with the reference's cosines and sines. The reference's own rotation takes seven
//! passes, and about five times as long for a decode row.

use candle_core::{Result, Tensor};
use octavo_ops::Rope;
use octavo_ops::reference::Rotation;

use crate::rows::{RowSlices, tensor_from_rows};

/// Each row's cosines and sines, which all layers share.
pub(crate) struct RopeTable {
    cos: Vec<Vec<f32>>,
    sin: Vec<Vec<f32>>,
}

impl RopeTable {
    pub(crate) fn new(rope: &Rope, positions: &[usize]) -> Result<Self> {
        let Rotation { cos, sin } = Rotation::new(rope, positions)?;
        Ok(Self { cos: cos.squeeze(1)?.to_vec2()?, sin: sin.squeeze(1)?.to_vec2()? })
    }

    /// Rotates the start of each head of each row, pairing element `i` with `i + rotary_dim / 2`.
    pub(crate) fn halves(&self, heads: &Tensor, head_dim: usize, rotary_dim: usize) -> Result<Tensor> {
        self.rotate(heads, head_dim, |pair| (pair, pair + rotary_dim / 2))
    }

    /// Rotates the start of each head of each row, pairing element `2i` with `2i + 1`.
    pub(crate) fn first_pairs(&self, heads: &Tensor, head_dim: usize) -> Result<Tensor> {
        self.rotate(heads, head_dim, |pair| (2 * pair, 2 * pair + 1))
    }

    /// Rotates the end of each head of each row, pairing element `2i` with `2i + 1`.
    pub(crate) fn last_pairs(&self, heads: &Tensor, head_dim: usize, qk_rope_head_dim: usize) -> Result<Tensor> {
        let first = head_dim - qk_rope_head_dim;
        self.rotate(heads, head_dim, |pair| (first + 2 * pair, first + 2 * pair + 1))
    }

    fn rotate(
        &self,
        heads: &Tensor,
        head_dim: usize,
        places: impl Fn(usize) -> (usize, usize) + Sync,
    ) -> Result<Tensor> {
        let heads = RowSlices::of(heads)?;
        tensor_from_rows(heads.count, heads.width, |row, output| {
            output.copy_from_slice(heads.row(row));
            for head in output.chunks_mut(head_dim) {
                for (pair, (cos, sin)) in self.cos[row].iter().zip(&self.sin[row]).enumerate() {
                    let (x, y) = places(pair);
                    (head[x], head[y]) = (head[x] * cos - head[y] * sin, head[y] * cos + head[x] * sin);
                }
            }
        })
    }
}
