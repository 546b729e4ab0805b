//! The decode rows. Grids depend on their number alone; `kernels/attention/split_kv.cuh` deals the contexts out.

use octavo_ops::{Gqa, Mla};
use octavo_resolver::{AttentionShape, DecodeConfig, DecodeKernel};

use super::arguments::{Parts, base_two, new_latents, step, strided};
use super::{GqaOperands, LATENT, Method, MlaOperands, ROTARY, VALUE};
use crate::driver::Kernel;
use crate::ops::batch::Batch;
use crate::ops::queue::Queue;

const PIECE: usize = 8;
/// A context that is cut by its own length has parts of this size, until there would be too many.
pub(super) const ROW_PART_TOKENS: usize = 256;
pub(super) const MOST_ROW_PARTS: usize = 16;

/// How the rows' contexts are cut into the parts that blocks take.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cut {
    /// Into equal shares of all of them together.
    Shares,
    /// Each by its own length, with this many blocks: all that it needs, or else [`MOST_ROW_PARTS`].
    ByRow { parts: usize },
}

impl Cut {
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
    let heads = AttentionShape::gqa(op);
    let DecodeConfig { stages, merge_warps, .. } = method.decode;
    let tile_tokens = method.decode.kernel.tile_tokens();
    let shared_bytes = heads.decode_shared_bytes(method.decode, method.fp8_kv_cache);
    let shares = heads.kv_splits(queue.card, method.decode);
    let shape = PartShape { heads: op.heads, width: op.head_dim, tile_tokens };
    let (shares, parts) = cut.reserve(queue, batch, shape, shares, 1);

    let kernel =
        cut.kernel("attention/gqa_decode.cu", tile_tokens).with("KV_HEADS", op.kv_heads).with("STAGES", stages);
    let kernel =
        kernel.flag("HOPPER", method.hopper).with("GROUP", op.heads / op.kv_heads).with("HEAD_DIM", op.head_dim);
    let launch = method.on_cache(kernel).launch([shares, op.kv_heads, 1], 32).shared(shared_bytes);
    let launch = launch.value(step(batch)).value(parts);
    let launch = launch.value(strided(operands.queries)).value(strided(operands.keys)).value(strided(operands.values));
    queue.push(launch.ptr(operands.cache.start).float(base_two(op.softmax_scale)));

    let threads = 32 * merge_warps;
    let spread = cut.spread(batch, shares, 32);
    let blocks = (op.heads * op.head_dim / PIECE * spread).div_ceil(threads);
    let kernel =
        cut.kernel("attention/gqa_merge.cu", tile_tokens).with("HEADS", op.heads).with("HEAD_DIM", op.head_dim);
    let launch = kernel.launch([blocks, batch.decodes, 1], threads).value(step(batch)).value(parts);
    queue.push(launch.value(strided(operands.output)).int(spread));
}

pub(super) fn latent(queue: &mut Queue, method: Method, cut: Cut, batch: &Batch, op: &Mla, operands: MlaOperands) {
    let absorbed = queue.scratch::<u16>(batch.decodes * op.heads * (LATENT + ROTARY));
    let grid = [LATENT / 64 + 1, op.heads + 1, batch.decodes.div_ceil(32)];
    let kernel = method.on_cache(Kernel::new("attention/mla_absorb.cu")).with("HEADS", op.heads);
    let launch = kernel.launch(grid, 128).value(step(batch));
    let launch = launch.value(new_latents(op, operands)).ptr(operands.cache.start).value(strided(operands.queries));
    queue.push(launch.ptr(operands.expansion.absorbers).ptr(absorbed));

    let heads = AttentionShape::mla(op);
    let DecodeConfig { stages, merge_warps: warps, .. } = method.decode;
    let tile_tokens = method.decode.kernel.tile_tokens();
    let shares = heads.kv_splits(queue.card, method.decode);
    let shape = PartShape { heads: op.heads, width: LATENT, tile_tokens };
    let (shares, parts) = cut.reserve(queue, batch, shape, shares, 2);
    let kernel = |file| cut.kernel(file, tile_tokens).with("HEADS", op.heads);
    let grid = [shares, heads.head_groups(method.decode.kernel), 1];
    let launch = match method.decode.kernel {
        DecodeKernel::Wgmma => method.on_cache(kernel("attention/mla_decode_wgmma.cu")).launch(grid, 384),
        DecodeKernel::Mma => {
            let kernel = kernel("attention/mla_decode.cu").with("STAGES", stages).flag("HOPPER", method.hopper);
            method.on_cache(kernel).launch(grid, 128)
        }
    };
    let launch = launch.shared(heads.decode_shared_bytes(method.decode, method.fp8_kv_cache));
    let launch = launch.value(step(batch)).value(parts).ptr(absorbed).ptr(operands.cache.start);
    queue.push(launch.float(base_two(op.softmax_scale)));

    let (slices, spread) = (VALUE / (2 * warps), cut.spread(batch, shares, 4));
    let row_blocks = (queue.card.sms / (slices * op.heads)).clamp(1, batch.decodes.div_ceil(warps / 2 / spread));
    let kernel = kernel("attention/mla_merge.cu").with("WARPS", warps);
    let launch = kernel.launch([slices, op.heads, row_blocks], 32 * warps);
    let launch = launch.value(step(batch)).value(parts).ptr(operands.expansion.expanders);
    queue.push(launch.value(strided(operands.output)).int(spread));
}
