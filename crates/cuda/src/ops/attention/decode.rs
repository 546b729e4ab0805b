//! The decode rows. Grids depend on their number alone; `kernels/attention/split_kv.cuh` deals the contexts out.

use octavo_ops::{Gqa, Mla};

use super::arguments::{Parts, base_two, new_latents, step, strided};
use super::{GqaOperands, LATENT, MAX_GROUP, Method, MlaOperands, ROTARY, VALUE, plane_bytes};
use crate::driver::Kernel;
use crate::ops::batch::{Batch, PAGE_TOKENS};
use crate::ops::queue::Queue;

const TILE_TOKENS: usize = 32;
/// The rows of a warpgroup's product.
const WIDE_HEADS: usize = 64;
const PIECE: usize = 8;
/// Two tiles keep memory busy, and leave room on the SM for the next kernel's weights.
const STAGES: usize = 2;
/// More than `decode_latent`'s static shared memory.
const EXCHANGE_BYTES: usize = 16 << 10;
/// A context that is cut by its own length has parts of this size, until there would be too many.
pub(super) const ROW_PART_TOKENS: usize = 256;
pub(super) const MOST_ROW_PARTS: usize = 16;
const BY_ROW_TYPICAL_ROWS: usize = 1024;

/// How the rows' contexts are cut into the parts that blocks take.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cut {
    /// Into equal shares of all of them together.
    Shares,
    /// Each by its own length, with this many blocks: all that it needs, or else [`MOST_ROW_PARTS`].
    ByRow { parts: usize },
}

impl Cut {
    /// The number of rows that kernels and their tiles are chosen for.
    fn typical_rows(self, batch: &Batch) -> usize {
        if self == Self::Shares { batch.decodes } else { BY_ROW_TYPICAL_ROWS }
    }

    fn kernel(self, file: &'static str, tile_tokens: usize) -> Kernel {
        Kernel::new(file).with("TILE_TOKENS", tile_tokens).flag("BY_ROW", self != Self::Shares)
    }

    /// The blocks along x, and room for their parts. `shares` of `least` tiles or more would fill the card.
    fn reserve(
        self,
        queue: &mut Queue,
        batch: &Batch,
        shape: PartShape,
        shares: usize,
        least: usize,
    ) -> (usize, Parts) {
        let (blocks, most_blocks, shares, least) = match self {
            Self::Shares => (shares, shares, shares, least),
            Self::ByRow { parts } => {
                (batch.decodes * parts, batch.decodes * MOST_ROW_PARTS, parts, ROW_PART_TOKENS / shape.tile_tokens)
            }
        };
        let count = (most_blocks + batch.decodes) * shape.heads;
        let (values, log_totals) = (queue.scratch::<u16>(count * shape.width), queue.scratch::<f32>(count));
        (blocks, Parts { values, log_totals, shares: shares as u32, least_tiles: least as u32 })
    }

    /// How many threads share the merging of one piece: more when few rows are cut into many parts.
    fn spread(self, batch: &Batch, shares: usize, most: usize) -> usize {
        if self == Self::Shares { (shares / (4 * batch.decodes)).next_power_of_two().min(most) } else { 1 }
    }
}

struct PartShape {
    heads: usize,
    width: usize,
    tile_tokens: usize,
}

pub(super) fn grouped(queue: &mut Queue, method: Method, cut: Cut, batch: &Batch, op: &Gqa, operands: GqaOperands) {
    // Widening is arithmetic, so there more blocks pay better than deeper rings.
    let is_deep = cut.typical_rows(batch) > 16 && queue.card.shared_bytes > 200 << 10 && !method.fp8_kv_cache;
    let (stages, width) = (if is_deep { 3 } else { STAGES }, 2 * op.head_dim);
    let shared_bytes = stages * method.cached_bytes(width, TILE_TOKENS) + method.widened_bytes(width, TILE_TOKENS);
    let wanted = if batch.decodes <= 4 { 96 << 10 } else { 192 << 10 };
    let blocks_an_sm = wanted.min(queue.card.shared_bytes - (8 << 10)) / shared_bytes;
    let shares = (blocks_an_sm * queue.card.sms / op.kv_heads).max(1);
    let shape = PartShape { heads: op.heads, width: op.head_dim, tile_tokens: TILE_TOKENS };
    let (shares, parts) = cut.reserve(queue, batch, shape, shares, 1);

    let kernel =
        cut.kernel("attention/gqa_decode.cu", TILE_TOKENS).with("KV_HEADS", op.kv_heads).with("STAGES", stages);
    let kernel =
        kernel.flag("HOPPER", method.hopper).with("GROUP", op.heads / op.kv_heads).with("HEAD_DIM", op.head_dim);
    let launch = method.on_cache(kernel).launch([shares, op.kv_heads, 1], 32).shared(shared_bytes);
    let launch = launch.value(step(batch)).value(parts);
    let launch = launch.value(strided(operands.queries)).value(strided(operands.keys)).value(strided(operands.values));
    queue.push(launch.ptr(operands.cache.start).float(base_two(op.softmax_scale)));

    const THREADS: usize = 128;
    let spread = cut.spread(batch, shares, 32);
    let blocks = (op.heads * op.head_dim / PIECE * spread).div_ceil(THREADS);
    let kernel =
        cut.kernel("attention/gqa_merge.cu", TILE_TOKENS).with("HEADS", op.heads).with("HEAD_DIM", op.head_dim);
    let launch = kernel.launch([blocks, batch.decodes, 1], THREADS).value(step(batch)).value(parts);
    queue.push(launch.value(strided(operands.output)).int(spread));
}

pub(super) fn latent(queue: &mut Queue, method: Method, cut: Cut, batch: &Batch, op: &Mla, operands: MlaOperands) {
    let absorbed = queue.scratch::<u16>(batch.decodes * op.heads * (LATENT + ROTARY));
    let grid = [LATENT / 64 + 1, op.heads + 1, batch.decodes.div_ceil(32)];
    let kernel = method.on_cache(Kernel::new("attention/mla_absorb.cu")).with("HEADS", op.heads);
    let launch = kernel.launch(grid, 128).value(step(batch));
    let launch = launch.value(new_latents(op, operands)).ptr(operands.cache.start).value(strided(operands.queries));
    queue.push(launch.ptr(operands.expansion.absorbers).ptr(absorbed));

    let is_wide =
        method.hopper && !method.fp8_kv_cache && op.heads.is_multiple_of(WIDE_HEADS) && cut.typical_rows(batch) > 4;
    let (tile_tokens, head_groups) =
        if is_wide { (PAGE_TOKENS, op.heads / WIDE_HEADS) } else { (TILE_TOKENS, op.heads.div_ceil(MAX_GROUP)) };
    let (tile_bytes, widened_bytes) = (method.latent_bytes(tile_tokens), method.widened_bytes(LATENT, tile_tokens));
    let fitting =
        |blocks: usize| (queue.card.shared_bytes / blocks).saturating_sub(EXCHANGE_BYTES + widened_bytes) / tile_bytes;
    // A second block hides the first's arithmetic, which pays once there is enough to read.
    let blocks_an_sm =
        if !is_wide && cut.typical_rows(batch) * head_groups > 64 && fitting(2) >= STAGES { 2 } else { 1 };
    let stages = fitting(blocks_an_sm).min(3);
    let shares = (blocks_an_sm * queue.card.sms / head_groups).max(1);
    let shape = PartShape { heads: op.heads, width: LATENT, tile_tokens };
    let (shares, parts) = cut.reserve(queue, batch, shape, shares, 2);
    let kernel = |file| cut.kernel(file, tile_tokens).with("HEADS", op.heads);
    let grid = [shares, head_groups, 1];
    let launch = if is_wide {
        let handed_over = plane_bytes(WIDE_HEADS, PAGE_TOKENS) + 1024;
        method.on_cache(kernel("attention/mla_decode_wgmma.cu")).launch(grid, 384).shared(3 * tile_bytes + handed_over)
    } else {
        let kernel = kernel("attention/mla_decode.cu").with("STAGES", stages).flag("HOPPER", method.hopper);
        method.on_cache(kernel).launch(grid, 128).shared(stages * tile_bytes + widened_bytes)
    };
    let launch = launch.value(step(batch)).value(parts).ptr(absorbed).ptr(operands.cache.start);
    queue.push(launch.float(base_two(op.softmax_scale)));

    // Narrow slices of the outputs reach every SM; wide ones repeat less of the merging.
    let warps = if cut.typical_rows(batch) * op.heads <= 256 { 16 } else { 32 };
    let (slices, spread) = (VALUE / (2 * warps), cut.spread(batch, shares, 4));
    let row_blocks = (queue.card.sms / (slices * op.heads)).clamp(1, batch.decodes.div_ceil(warps / 2 / spread));
    let kernel = kernel("attention/mla_merge.cu").with("WARPS", warps);
    let launch = kernel.launch([slices, op.heads, row_blocks], 32 * warps);
    let launch = launch.value(step(batch)).value(parts).ptr(operands.expansion.expanders);
    queue.push(launch.value(strided(operands.output)).int(spread));
}
