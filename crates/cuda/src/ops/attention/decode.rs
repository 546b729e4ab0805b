//! Split-KV decode. Grids depend on the number of rows alone: `kernels/attention/split_kv.cuh` schedules the contexts
//! on the device.

use octavo_ops::{CompressedMqa, Gqa, Mla};
use octavo_resolver::{AttentionShape, DecodeConfig, DecodeKernel};

use super::indexer::ListShape;
use super::params::{BatchParams, MlaAppendParams, SplitKvParams, kv_scales, score_scale};
use super::{
    AttentionConfig, GqaOperands, KV_LORA_RANK, MlaOperands, QK_ROPE_HEAD_DIM, batched_gemms, sparse, with_head_dims,
};
use crate::driver::{Kernel, Launch, Ptr};
use crate::ops::batch::{Batch, KvCache, PAGE_TOKENS};
use crate::ops::queue::Queue;
use crate::ops::tensor::Rows;

const PIECE: usize = 8;
/// A context that is split by its own length has splits of this size, until there would be too many.
pub(super) const ROW_SPLIT_TOKENS: usize = 256;
pub(super) const MAX_ROW_SPLITS: usize = 16;

/// How the rows' contexts are divided into the splits that blocks take.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SplitSchedule {
    /// All rows' contexts are laid end to end, and divided evenly.
    Even,
    /// Each row is divided by its own length, among `splits` blocks: all that it needs, or else [`MAX_ROW_SPLITS`].
    ByRow { splits: usize },
}

impl SplitSchedule {
    fn kernel(self, file: &'static str, config: AttentionConfig, window: Option<usize>, lists: ListShape) -> Kernel {
        let kernel = Kernel::new(file).with("TILE_TOKENS", config.decode.kernel.tile_tokens());
        let kernel = lists.specialise(kernel.with("WINDOW", window.unwrap_or(0)));
        kernel.flag("SPLIT_BY_ROW", self != Self::Even).flag("FOLDS", config.fold_rows > 1)
    }

    pub(super) fn mla_kernel(self, file: &'static str, config: AttentionConfig, op: &Mla) -> Kernel {
        self.kernel(file, config, None, op.sparse.map(sparse::list_shape).unwrap_or_default())
    }

    /// Gives the blocks along x, and reserves room for their partial results. An even schedule has `even_splits` splits
    /// of at least `min_tiles` tiles.
    fn reserve(
        self,
        queue: &mut Queue,
        batch: &Batch,
        shape: PartialShape,
        even_splits: usize,
        min_tiles: usize,
    ) -> (usize, SplitKvParams) {
        let (splits, min_tiles) = match self {
            Self::Even => (even_splits, min_tiles),
            Self::ByRow { splits } => (splits, ROW_SPLIT_TOKENS / shape.tile_tokens),
        };
        let (blocks, max_blocks) = match self {
            Self::Even => (splits, splits),
            Self::ByRow { .. } => (batch.decodes * splits, batch.decodes * MAX_ROW_SPLITS),
        };
        let count = (max_blocks * shape.fold_rows + batch.decodes) * shape.heads;
        let outputs = queue.scratch::<u16>(count * shape.width);
        let lse = queue.scratch::<f32>(count);
        (blocks, SplitKvParams { outputs, lse, splits: splits as u32, min_tiles: min_tiles as u32 })
    }

    /// How many threads share the merging of one piece: more when few rows have many splits.
    fn spread(self, batch: &Batch, config: AttentionConfig, splits: usize, most: usize) -> usize {
        let folds = batch.decodes.div_ceil(config.fold_rows);
        if self == Self::Even { (splits / (4 * folds)).next_power_of_two().min(most) } else { 1 }
    }
}

struct PartialShape {
    heads: usize,
    width: usize,
    tile_tokens: usize,
    fold_rows: usize,
}

pub(super) fn gqa(
    queue: &mut Queue,
    config: AttentionConfig,
    schedule: SplitSchedule,
    batch: &Batch,
    op: &Gqa,
    operands: GqaOperands,
) {
    let heads = AttentionShape::gqa(op);
    let DecodeConfig { stages, merge_warps, .. } = config.decode;
    let tile_tokens = config.decode.kernel.tile_tokens();
    let shared_bytes = heads.decode_shared_bytes(config.decode, config.fp8_kv_cache);
    let splits = heads.kv_splits(queue.card, config.decode);
    let shape = PartialShape { heads: op.heads, width: op.head_dim, tile_tokens, fold_rows: config.fold_rows };
    let (splits, split_kv) = schedule.reserve(queue, batch, shape, splits, 1);
    let params = BatchParams::folded(batch, config.fold_rows);

    let kernel = schedule
        .kernel("attention/gqa_decode.cu", config, op.window, ListShape::default())
        .with("KV_HEADS", op.kv_heads)
        .with("STAGES", stages);
    let kernel = kernel
        .flag("TMA", config.decodes_by_tma)
        .with("GQA_GROUP", op.heads / op.kv_heads)
        .with("HEAD_DIM", op.head_dim);
    let kernel = kernel.with("ROTARY_DIM", op.rotary_dim);
    let launch = config.on_kv_cache(kernel).launch([splits, op.kv_heads, 1], 32).shared(shared_bytes);
    let launch = launch.value(params).value(split_kv);
    let launch =
        launch.value(operands.queries.strided()).value(operands.keys.strided()).value(operands.values.strided());
    let launch = launch.ptr(operands.cache.start).float(score_scale(op.softmax_scale, operands.cache));
    queue.push(launch.value(kv_scales(operands.cache.scales)));

    let threads = 32 * merge_warps;
    let spread = schedule.spread(batch, config, splits, 32);
    let blocks = (op.heads * op.head_dim / PIECE * spread).div_ceil(threads);
    let kernel = schedule
        .kernel("attention/gqa_merge.cu", config, op.window, ListShape::default())
        .with("HEADS", op.heads)
        .with("HEAD_DIM", op.head_dim);
    let launch =
        kernel.flag("SINKS", op.sinks.is_some()).with("ROPE_PAIRS", 0).launch([blocks, batch.decodes, 1], threads);
    queue.push(launch.value(params).value(split_kv).value(operands.output.strided()).int(spread).ptr(operands.sinks));
}

#[derive(Clone, Copy)]
pub(super) struct MqaOperands {
    /// `[rows, heads, KV_LORA_RANK]`, normed and rotated.
    pub(super) queries: Ptr,
    pub(super) pages: Ptr,
    pub(super) sinks: Ptr,
    pub(super) output: Rows,
}

/// DeepSeek-V4 attends as MLA does, and merges as GQA does.
pub(super) fn mqa(
    queue: &mut Queue,
    config: AttentionConfig,
    schedule: SplitSchedule,
    batch: &Batch,
    (op, lists): (&CompressedMqa, ListShape),
    operands: MqaOperands,
) {
    let heads = AttentionShape::CompressedMqa { heads: op.heads() };
    let kernel = |file| schedule.kernel(file, config, None, lists).with("HEADS", op.heads());
    let (split_kv, _) = attend_to_latents(queue, (config, schedule), batch, (heads, op.heads()), kernel, |launch| {
        launch.ptr(operands.queries).ptr(operands.pages).float(op.softmax_scale * std::f32::consts::LOG2_E).float(1.0)
    });

    let threads = 32 * config.decode.merge_warps;
    let merge = kernel("attention/gqa_merge.cu").with("HEAD_DIM", KV_LORA_RANK).flag("SINKS", true);
    let grid = [(op.queries.width / PIECE).div_ceil(threads), batch.decodes, 1];
    let launch = merge.with("ROPE_PAIRS", batch.rope_pairs).launch(grid, threads).value(BatchParams::of(batch));
    queue.push(launch.value(split_kv).value(operands.output.strided()).int(1).ptr(operands.sinks));
}

/// Appends the decode rows to the KV cache, and gives their absorbed queries.
pub(super) fn mla_absorb(
    queue: &mut Queue,
    config: AttentionConfig,
    batch: &Batch,
    op: &Mla,
    operands: MlaOperands,
) -> Ptr {
    let absorbed = queue.scratch::<u16>(batch.decodes * op.heads * (KV_LORA_RANK + QK_ROPE_HEAD_DIM));
    // Under context parallelism the choice was made for the whole group's heads, of which a rank absorbs few.
    if config.batches_gemms && op.dcp == 1 {
        batched_gemms::absorb(queue, config, batch, (op, operands), absorbed);
        return absorbed;
    }
    let grid = [KV_LORA_RANK / 64 + 1, op.heads + 1, batch.decodes.div_ceil(32)];
    let kernel = config.on_kv_cache(Kernel::new("attention/mla_absorb.cu")).with("HEADS", op.heads);
    let launch = with_head_dims(kernel, op).launch(grid, 128).value(BatchParams::of(batch));
    let launch =
        launch.value(MlaAppendParams::new(op, operands)).ptr(operands.cache.start).value(operands.queries.strided());
    queue.push(launch.ptr(operands.up_projection.w_uk_t).ptr(absorbed).int(operands.indexer.is_some().into()));
    absorbed
}

pub(super) fn mla(
    queue: &mut Queue,
    config: AttentionConfig,
    schedule: SplitSchedule,
    batch: &Batch,
    op: &Mla,
    operands: MlaOperands,
) {
    let absorbed = mla_absorb(queue, config, batch, op, operands);
    let partials = mla_splits(queue, config, schedule, batch, op, (absorbed, operands.cache));
    mla_merge(queue, config, schedule, batch, (op, operands), Partials::OfSplits(partials));
}

/// What is still to be merged.
#[derive(Clone, Copy)]
pub(super) enum Partials {
    OfSplits((SplitKvParams, usize)),
    /// `[rows, ranks, heads]` rows of `mla_merge_own.cu`.
    OfRanks(Ptr),
}

/// Attends with the absorbed queries of all the heads that this rank decodes for. Gives the partial results, and the
/// number of splits.
pub(super) fn mla_splits(
    queue: &mut Queue,
    config: AttentionConfig,
    schedule: SplitSchedule,
    batch: &Batch,
    op: &Mla,
    (absorbed, cache): (Ptr, KvCache),
) -> (SplitKvParams, usize) {
    let heads = op.heads * op.dcp;
    let kernel = |file| schedule.mla_kernel(file, config, op).with("HEADS", heads);
    attend_to_latents(queue, (config, schedule), batch, (AttentionShape::mla(op), heads), kernel, |launch| {
        launch.ptr(absorbed).ptr(cache.start).float(score_scale(op.softmax_scale, cache)).float(cache.scales.key)
    })
}

/// Queues either of MLA's decode kernels. `with_operands` adds the queries, the cache and their scales.
fn attend_to_latents(
    queue: &mut Queue,
    (config, schedule): (AttentionConfig, SplitSchedule),
    batch: &Batch,
    (heads, head_count): (AttentionShape, usize),
    kernel: impl Fn(&'static str) -> Kernel,
    with_operands: impl FnOnce(Launch) -> Launch,
) -> (SplitKvParams, usize) {
    let stages = config.decode.stages;
    let tile_tokens = config.decode.kernel.tile_tokens();
    let splits = heads.kv_splits(queue.card, config.decode);
    let shape = PartialShape { heads: head_count, width: KV_LORA_RANK, tile_tokens, fold_rows: config.fold_rows };
    let (splits, split_kv) = schedule.reserve(queue, batch, shape, splits, PAGE_TOKENS / tile_tokens);
    let params = BatchParams::folded(batch, config.fold_rows);
    let head_groups = heads.head_groups(config.decode.kernel);
    let launch = match config.decode.kernel {
        DecodeKernel::Wgmma | DecodeKernel::Tcgen05 => {
            let cluster = if head_groups.is_multiple_of(2) && !heads.gathers() { 2 } else { 1 };
            let is_wgmma = config.decode.kernel == DecodeKernel::Wgmma;
            let file = if is_wgmma { "attention/mla_decode_wgmma.cu" } else { "attention/mla_decode_tcgen05.cu" };
            let kernel = kernel(file).with("CLUSTER", cluster);
            config.on_kv_cache(kernel).launch([head_groups, splits, 1], 384).cluster(cluster)
        }
        DecodeKernel::Mma => {
            let by_tma = config.decodes_by_tma && !heads.gathers();
            let kernel = kernel("attention/mla_decode.cu").with("STAGES", stages).flag("TMA", by_tma);
            config.on_kv_cache(kernel).launch([splits, head_groups, 1], 128)
        }
    };
    let launch = launch.shared(heads.decode_shared_bytes(config.decode, config.fp8_kv_cache));
    queue.push(with_operands(launch.value(params).value(split_kv)));
    (split_kv, splits)
}

/// Merges, and multiplies by W_UV.
pub(super) fn mla_merge(
    queue: &mut Queue,
    config: AttentionConfig,
    schedule: SplitSchedule,
    batch: &Batch,
    (op, operands): (&Mla, MlaOperands),
    partials: Partials,
) {
    let (split_kv, splits, ranks) = match partials {
        Partials::OfSplits((split_kv, _)) if config.batches_gemms => {
            return batched_gemms::merge(queue, config, batch, (op, operands), split_kv);
        }
        Partials::OfSplits((split_kv, splits)) => (split_kv, splits, 0),
        Partials::OfRanks(outputs) => (SplitKvParams { outputs, ..bytemuck::Zeroable::zeroed() }, op.dcp, op.dcp),
    };
    let warps = config.decode.merge_warps;
    // Every slice of a head's outputs repeats the merging, which only pays while heads alone leave SMs idle. Blackwell's
    // registers do not hold the wider slice.
    let terms = if config.hopper && 2 * op.heads > queue.card.sms { 2 } else { 4 };
    let slices = op.v_head_dim * terms / (8 * warps);
    let most_rows = warps / 2;
    let row_blocks = (queue.card.sms / (slices * op.heads)).max(1);
    // A second pass over rows costs more than wider spreading gains.
    let spread_in_one_pass = 1 << (most_rows / batch.decodes.div_ceil(row_blocks)).max(1).ilog2();
    let spread = schedule.spread(batch, config, splits, spread_in_one_pass);
    let row_blocks = row_blocks.min(batch.decodes.div_ceil(most_rows / spread));
    let kernel = with_head_dims(schedule.mla_kernel("attention/mla_merge.cu", config, op), op).with("HEADS", op.heads);
    let kernel = kernel.with("WARPS", warps).with("TERMS", terms).with("RANKS", ranks);
    let launch = kernel.launch([slices, op.heads, row_blocks], 32 * warps);
    let launch = launch
        .value(BatchParams::folded(batch, config.fold_rows))
        .value(split_kv)
        .ptr(operands.up_projection.kv_b_proj);
    queue.push(launch.value(operands.output.strided()).int(spread));
}
