//! Launches the `latency` back end, whose kernels share `kernels/gemm/latency/mainloop.cuh`.

use octavo_ops::{Glu, Matrix};
use octavo_resolver::{Card, Constant, GemmConfig, PersistentLayout, Tile};

use super::{Activation, GatedWeights, MlpOutput};
use crate::driver::{Kernel, Launch, Ptr, TensorMap};
use crate::ops::moe::{ExpertTiles, Router};
use crate::ops::queue::Queue;
use crate::ops::tensor::{Input, Logits, PartialSum, Rows, Weight};

const CLOCKS_PER_MICROSECOND: f32 = 1800.0;

/// An RMSNorm that the GEMM applies to its own input.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct InputNorm {
    pub(crate) weight: Ptr,
    pub(crate) epsilon: f32,
}

/// How a dense GEMM is fused and overlapped with the kernels before it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fusions {
    pub(crate) norm: Option<InputNorm>,
    /// About how long the GEMM, started early by PDL, will wait for its input. It paces its weight loads to that.
    pub(crate) pdl_wait_micros: f32,
}

/// Whether the GEMM can fuse an [`InputNorm`]. The norm's weights are held in registers, which have room for only a
/// few K blocks.
pub(crate) fn can_norm_input(tile: Tile, matrix: Matrix) -> bool {
    let warp_k_blocks = Tile::latency_k_blocks(&matrix).div_ceil(tile.split_k);
    let is_plain = !matrix.format.is_four_bit() && !matrix.has_bias;
    is_plain && tile.cluster == 1 && tile.tokens <= 8 && warp_k_blocks * tile.tokens <= 16
}

#[derive(Clone, Copy)]
enum Output {
    Bf16(Rows),
    F32(Logits),
}

pub(crate) fn project(queue: &mut Queue, tile: Tile, input: Input, weight: Weight, output: Rows, fusions: Fusions) {
    queue.push(SkinnyGemm::new(queue.card, tile, weight).dense(input, Output::Bf16(output), fusions));
}

pub(super) fn logits(queue: &mut Queue, tile: Tile, input: Input, weight: Weight, output: Logits) {
    queue.push(SkinnyGemm::new(queue.card, tile, weight).dense(input, Output::F32(output), Fusions::default()));
}

pub(super) fn mlp(queue: &mut Queue, choice: GemmConfig, input: Input, weights: GatedWeights) -> MlpOutput {
    let inner = queue.scratch_rows(input.tokens, weights.down.matrix.cols);
    let output = queue.scratch_rows(input.tokens, weights.down.matrix.rows);
    let [gate_up, down] = SkinnyGemm::pair(queue.card, choice, weights);
    queue.push(gate_up.dense(input, Output::Bf16(inner), Fusions::default()));
    queue.push(down.dense(Input { rows: inner, fp8: None, ..input }, Output::Bf16(output), Fusions::default()));
    MlpOutput { partial: PartialSum::whole(output), activation: Activation::Unquantised }
}

pub(super) fn experts(
    queue: &mut Queue,
    choice: GemmConfig,
    input: Input,
    router: &Router,
    weights: GatedWeights,
) -> MlpOutput {
    let inner = queue.scratch_rows(input.tokens * router.experts_per_token(), weights.down.matrix.cols);
    if choice.tile.tokens == 1 {
        by_token(queue, choice, input, router, weights, inner)
    } else {
        by_expert(queue, choice, input, router, weights, inner)
    }
}

fn by_token(
    queue: &mut Queue,
    choice: GemmConfig,
    input: Input,
    router: &Router,
    weights: GatedWeights,
    inner: Rows,
) -> MlpOutput {
    let [gate_up, down] = SkinnyGemm::pair(queue.card, choice, weights);
    let tokens = input.tokens;
    let experts_per_token = router.experts_per_token();
    let down = SkinnyGemm { experts_per_token, ..down };
    let output = queue.scratch_rows(tokens, down.weight.matrix.rows);
    let kernel = router.specialise(gate_up.experts_kernel(queue, "gemm/latency/per_token_gate_up.cu"));
    let (row_tiles, row_warps) = gate_up.tile.latency_warps();
    let warp_rows = experts_per_token * gate_up.weight.matrix.rows.div_ceil(16 * row_tiles);
    let blocks = warp_rows.div_ceil(row_warps).max(queue.card.sms / tokens).min(warp_rows);
    let launch = gate_up.launch(kernel, [tokens, blocks, 1]).value(router.argument());
    queue.push(launch.ptr(input.rows.start).int(input.rows.stride).ptr(inner.start));

    let kernel = router.specialise(down.kernel("gemm/latency/per_token_down.cu"));
    let launch = down.launch(kernel, [tokens * down.tile.cluster, down.row_blocks(), 1]);
    queue.push(launch.value(router.argument()).ptr(inner.start).ptr(output.start));
    MlpOutput { partial: PartialSum::whole(output), activation: Activation::Unquantised }
}

fn by_expert(
    queue: &mut Queue,
    choice: GemmConfig,
    input: Input,
    router: &Router,
    weights: GatedWeights,
    inner: Rows,
) -> MlpOutput {
    let [gate_up, down] = SkinnyGemm::pair(queue.card, choice, weights);
    let (routes, expert_tiles) = router.sort(queue, input.tokens, choice.tile.tokens);
    let output = queue.scratch_rows(expert_tiles.max_tiles * expert_tiles.tile_tokens, down.weight.matrix.rows);
    for (gemm, from, to) in [(gate_up, input.rows, inner), (down, inner, output)] {
        let launch = gemm.grouped(queue, &expert_tiles, routes.experts_per_token);
        let launch = launch.ptr(expert_tiles.tiles).ptr(expert_tiles.pairs).ptr(routes.weights);
        queue.push(launch.ptr(from.start).int(from.stride).ptr(to.start));
    }
    let partial =
        PartialSum { terms: routes.experts_per_token, places: Some(expert_tiles.places), ..PartialSum::whole(output) };
    MlpOutput { partial, activation: Activation::Unquantised }
}

/// How `grouped.cu` goes through its list. That ends with the empty tiles, whose blocks leave memory idle while they are launched.
#[derive(Clone, Copy, PartialEq)]
enum TileOrder {
    /// For few experts, which have few such blocks, and for prompts, whose experts' tiles share their weights in L2.
    AsSorted,
    /// Takes the empty tiles between the others, while memory is busy.
    FromBothEnds,
    /// A block goes on to its place in the list's second half. Four-bit blocks need all of an SM's room to keep memory busy,
    /// and so can lend none to those of empty tiles.
    TwoTiles,
}

/// One GEMM, as `mainloop.cuh` sees it.
#[derive(Clone, Copy)]
struct SkinnyGemm {
    tile: Tile,
    weight: Weight,
    /// Of a gate and up GEMM.
    glu: Option<Glu>,
    /// The experts that one block sums.
    experts_per_token: usize,
    uses_tma: bool,
    sms: usize,
}

impl SkinnyGemm {
    fn new(card: &Card, tile: Tile, weight: Weight) -> Self {
        Self { tile, weight, glu: None, experts_per_token: 1, uses_tma: card.has_clusters(), sms: card.sms }
    }

    fn pair(card: &Card, choice: GemmConfig, GatedWeights { gate_up, glu, down }: GatedWeights) -> [Self; 2] {
        [Self { glu: Some(glu), ..Self::new(card, choice.tile, gate_up) }, Self::new(card, choice.down_tile, down)]
    }

    fn dense(self, input: Input, output: Output, fusions: Fusions) -> Launch {
        let (start, stride, is_f32) = match output {
            Output::Bf16(rows) => (rows.start, rows.stride, false),
            Output::F32(logits) => (logits.start, logits.stride, true),
        };
        let kernel =
            self.kernel("gemm/latency/dense.cu").flag("F32_OUT", is_f32).flag("NORMED", fusions.norm.is_some());
        let grid = [self.row_blocks() * self.tile.cluster, input.tokens.div_ceil(self.tile.tokens), 1];
        let launch = self.launch(kernel, grid);
        let norm = fusions.norm.unwrap_or_default();
        let launch = launch.ptr(input.rows.start).int(input.rows.stride).ptr(start).int(stride).int(input.tokens);
        let clocks = (fusions.pdl_wait_micros * CLOCKS_PER_MICROSECOND) as usize;
        // Of many blocks, the last third may find no room until earlier kernels end, and so have less time to wait.
        let late_blocks = if grid[0] >= 2 * self.sms { grid[0].div_ceil(3) } else { 1 };
        launch.ptr(norm.weight).float(norm.epsilon).int(clocks).int(clocks / late_blocks)
    }

    fn tile_order(&self) -> TileOrder {
        const MANY_EXPERTS: usize = 64;
        const PROMPT_TILE_TOKENS: usize = 32;
        // With more than eight tokens to a tile, few are empty.
        if self.uses_tma && self.weight.matrix.format.is_four_bit() && self.tile.tokens <= 8 {
            TileOrder::TwoTiles
        } else if self.weight.matrix.experts >= MANY_EXPERTS && self.tile.tokens < PROMPT_TILE_TOKENS {
            TileOrder::FromBothEnds
        } else {
            TileOrder::AsSorted
        }
    }

    /// Starts the launch of a GEMM over sorted pairs. Both kernels take the same arguments from the tiles on.
    fn grouped(&self, queue: &Queue, expert_tiles: &ExpertTiles, experts_per_token: usize) -> Launch {
        let Weight { matrix, values, scales, bias } = self.weight;
        let blocks = expert_tiles.max_tiles * self.row_blocks();
        let Some(layout) = PersistentLayout::of(queue.card, &matrix, self.tile) else {
            let order = self.tile_order();
            let kernel = self.experts_kernel(queue, "gemm/latency/grouped.cu").with("TILE_ORDER", order as usize);
            let blocks = if order == TileOrder::TwoTiles { blocks / 2 } else { blocks };
            return self.launch(kernel.with("EXPERTS_PER_TOKEN", experts_per_token), [blocks, 1, 1]);
        };
        let kernel = self
            .kernel("gemm/latency/persistent_grouped.cu")
            .with("EXPERTS_PER_TOKEN", experts_per_token)
            .with("SLOTS", layout.slots)
            .with("SHARED_BYTES", layout.shared_bytes);
        let threads = 32 * self.tile.split_k * self.tile.latency_warps().1;
        let launch = kernel.launch([blocks.min(queue.card.sms), 1, 1], threads).shared(layout.shared_bytes);
        launch.value([values, scales, bias]).ptr(expert_tiles.tile_count)
    }

    fn row_blocks(&self) -> usize {
        self.weight.matrix.rows.div_ceil(self.tile.rows)
    }

    fn kernel(&self, file: &'static str) -> Kernel {
        let (row_tiles, row_warps) = self.tile.latency_warps();
        Kernel::new(file)
            .with("FORMAT", self.weight.format_code())
            .with("N", self.weight.matrix.rows)
            .with("K", self.weight.matrix.cols)
            .flag("BIASED", self.weight.matrix.has_bias)
            .flag("GATED", self.glu.is_some())
            .with("GLU", self.glu.unwrap_or(Glu::Swiglu) as usize)
            .with("TOKENS", self.tile.tokens)
            .with("ROW_TILES", row_tiles)
            .with("ROW_WARPS", row_warps)
            .with("SPLIT_K", self.tile.split_k)
            .with("CLUSTER", self.tile.cluster)
            .with("SUMMED", self.experts_per_token * self.tile.split_k)
            .with("STAGES", self.tile.stages)
            .flag("TMA", self.uses_tma)
    }

    fn experts_kernel(&self, queue: &Queue, file: &'static str) -> Kernel {
        // In four bits the spills would be in the main loop.
        let could_gain = self.glu.is_some() && !self.weight.matrix.format.is_four_bit();
        Kernel { may_spill: could_gain && queue.constants[Constant::ExpertsMaySpill] != 0, ..self.kernel(file) }
    }

    /// Starts a launch with the weight's arguments, which every `latency` kernel takes first.
    fn launch(&self, kernel: Kernel, grid: [usize; 3]) -> Launch {
        let Self { tile, weight: Weight { matrix, values, scales, bias }, experts_per_token, .. } = *self;
        let (row_tiles, row_warps) = self.tile.latency_warps();
        let launch = kernel.launch(grid, 32 * experts_per_token * tile.split_k * row_warps);
        let launch = launch.shared(tile.latency_shared_bytes(&matrix, experts_per_token)).cluster(tile.cluster);
        let map = TensorMap {
            start: values,
            value_bytes: 1,
            shape: vec![matrix.row_bytes(), matrix.experts * matrix.rows],
            strides: vec![matrix.row_bytes()],
            tile: vec![128, row_tiles * if self.glu.is_some() { 8 } else { 16 }],
            swizzle_bytes: 128,
            l2_promotion: false,
        };
        if self.uses_tma { launch.tensor_map(map) } else { launch.value([0u64; 16]) }.value([values, scales, bias])
    }
}
