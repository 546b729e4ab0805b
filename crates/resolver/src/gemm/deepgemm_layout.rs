//! A `deepgemm` block's warps and memory, as `kernels/gemm/deepgemm/block.cuh` lays them out.

use octavo_ops::{Format, SCALE_BLOCK};

use super::tiled::BLOCK_K_BYTES;
use crate::{Card, InputFormat, Tile};

const OUT_BUFFER_BYTES: usize = 16 * 128;
/// What the sm_100 family needs for the barriers of the partial sums and the address of tensor memory.
const PARTIALS_BYTES: usize = 80;
const CODE_SLOTS: usize = 3;
/// A factor tile holds four of a block-scaled MMA's scale factors for each of 128 rows.
const FACTOR_TILE_BYTES: usize = 512;
const FACTOR_TILE_COLUMNS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct DeepGemmLayout {
    pub tile: Tile,
    pub input: InputFormat,
    pub weight: Format,
}

impl DeepGemmLayout {
    /// Whether four-bit weights are widened to bf16.
    pub fn widens(&self) -> bool {
        self.weight.is_four_bit() && self.input == InputFormat::Bf16
    }

    /// Warpgroups share out the tokens, of which a block-scaled MMA always has 128, or the weight rows that they widen.
    pub fn math_warpgroups(&self) -> usize {
        if self.widens() || self.input.is_block_scaled() { 2 } else { self.tile.tokens.div_ceil(64) }
    }

    /// What one load brings of each weight row. Beside an FP8 input, a four-bit code takes a byte's room.
    pub fn weight_row_bytes(&self) -> usize {
        if self.input == InputFormat::Fp4Pairs { BLOCK_K_BYTES / 2 } else { BLOCK_K_BYTES }
    }

    /// A stage's tokens and weights, without their scales.
    pub(super) fn stage_bytes(&self) -> usize {
        self.tile.tokens * BLOCK_K_BYTES + self.tile.rows * self.weight_row_bytes()
    }

    pub fn shared_bytes(&self, card: &Card, out_buffers: usize) -> usize {
        let Tile { tokens, rows, stages, .. } = self.tile;
        let math_warps = self.math_warpgroups() * 4;
        if self.widens() {
            // The codes have a ring of their own, and neither scales nor results pass through shared memory.
            return stages * (tokens * BLOCK_K_BYTES + 16) + CODE_SLOTS * (rows * BLOCK_K_BYTES + 16) + 8 * math_warps;
        }
        let weight_scales = (rows * self.row_scale_bytes()).max(4 * size_of::<f32>());
        let scales = weight_scales + 16 * math_warps * self.token_scale_bytes();
        let stage = self.stage_bytes() + scales + self.factor_tiles() * FACTOR_TILE_BYTES + 16;
        let partials = if card.has_tensor_memory() { PARTIALS_BYTES } else { 0 };
        stages * stage + tokens / 16 * out_buffers * OUT_BUFFER_BYTES + 8 * math_warps + partials
    }

    /// A warp has a buffer for each 64 columns of its output, or as many as fit beside the ring.
    pub fn out_buffers(&self, card: &Card) -> usize {
        (2..=self.tile.rows / 64).rfind(|&buffers| self.shared_bytes(card, buffers) <= card.shared_bytes).unwrap_or(1)
    }

    /// The least that it needs of tensor memory: one tile of sums, and every stage's factors.
    pub(super) fn tensor_memory_columns(&self) -> usize {
        self.tile.rows + self.tile.stages * self.factor_tiles() * FACTOR_TILE_COLUMNS
    }

    fn token_scale_bytes(&self) -> usize {
        if self.input == InputFormat::Fp4Pairs { 16 } else { size_of::<f32>() }
    }

    /// What a stage holds of each weight row's group scales.
    fn row_scale_bytes(&self) -> usize {
        self.weight.group_scale_bytes(SCALE_BLOCK)
    }

    fn factor_tiles(&self) -> usize {
        let tiles = self.token_scale_bytes() / 4 + (self.row_scale_bytes() / 4).max(1) * self.tile.rows / 128;
        if self.input.is_block_scaled() { tiles } else { 0 }
    }
}
