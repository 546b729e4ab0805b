//! Launches the `latency` back end, whose kernels share `kernels/gemm/stream.cuh`.

use octavo_ops::Matrix;
use octavo_resolver::{Card, Choice, Tile};

use crate::launch::{Kernel, Launch, TensorMap};
use crate::moe::Router;
use crate::queue::Queue;
use crate::tensor::{Input, Logits, Partial, Ptr, Rows, Weight};

const CLOCKS_A_MICROSECOND: f32 = 1800.0;

/// An RMSNorm that the product takes of its own input.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct InputNorm {
    pub(crate) weight: Ptr,
    pub(crate) epsilon: f32,
}

/// What a dense product can take on for its neighbours.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extras {
    pub(crate) norm: Option<InputNorm>,
    /// About how long it will wait for its input, which is time to load its weights gently.
    pub(crate) early_micros: f32,
}

/// The norm's weights are held in registers, which is room for two rounds of steps.
pub(crate) fn can_norm_input(tile: Tile, matrix: Matrix) -> bool {
    let warp_steps = (matrix.row_bytes() / 128).div_ceil(tile.split);
    tile.cluster == 1 && tile.tokens <= 8 && warp_steps * tile.tokens <= 16
}

#[derive(Clone, Copy)]
enum Output {
    Bf16(Rows),
    F32(Logits),
}

pub(crate) fn project(queue: &mut Queue, tile: Tile, input: Input, weight: Weight, output: Rows, extras: Extras) {
    queue.push(Stream::new(queue.card, tile, weight).dense(input, Output::Bf16(output), extras));
}

pub(super) fn logits(queue: &mut Queue, tile: Tile, input: Input, weight: Weight, output: Logits) {
    queue.push(Stream::new(queue.card, tile, weight).dense(input, Output::F32(output), Extras::default()));
}

pub(super) fn mlp(queue: &mut Queue, choice: Choice, input: Input, gate_up: Weight, down: Weight) -> Partial {
    let inner = queue.scratch_rows(input.tokens, down.matrix.cols);
    let output = queue.scratch_rows(input.tokens, down.matrix.rows);
    let [gate_up, down] = Stream::pair(queue.card, choice, [gate_up, down]);
    queue.push(gate_up.dense(input, Output::Bf16(inner), Extras::default()));
    queue.push(down.dense(Input { rows: inner, fp8: None, ..input }, Output::Bf16(output), Extras::default()));
    Partial::whole(output)
}

pub(super) fn experts(
    queue: &mut Queue,
    choice: Choice,
    input: Input,
    router: &Router,
    weights: [Weight; 2],
) -> Partial {
    let inner = queue.scratch_rows(input.tokens * router.slots(), weights[1].matrix.cols);
    if choice.tile.tokens == 1 {
        by_token(queue, choice, input, router, weights, inner)
    } else {
        by_expert(queue, choice, input, router, weights, inner)
    }
}

fn by_token(
    queue: &mut Queue,
    choice: Choice,
    input: Input,
    router: &Router,
    weights: [Weight; 2],
    inner: Rows,
) -> Partial {
    let [gate_up, down] = Stream::pair(queue.card, choice, weights);
    let (tokens, slots) = (input.tokens, router.slots());
    let (down, output) = (Stream { slots, ..down }, queue.scratch_rows(tokens, down.weight.matrix.rows));
    let kernel = router.specialise(gate_up.kernel("moe/latency/by_token_gate_up.cu"));
    let launch = gate_up.launch(kernel, [tokens * slots, gate_up.row_blocks(), 1]).value(router.argument());
    queue.push(launch.ptr(input.rows.start).int(input.rows.stride).ptr(inner.start));

    let kernel = router.specialise(down.kernel("moe/latency/by_token_down.cu"));
    let launch = down.launch(kernel, [tokens, down.row_blocks(), 1]);
    queue.push(launch.value(router.argument()).ptr(inner.start).ptr(output.start));
    Partial::whole(output)
}

fn by_expert(
    queue: &mut Queue,
    choice: Choice,
    input: Input,
    router: &Router,
    weights: [Weight; 2],
    inner: Rows,
) -> Partial {
    let [gate_up, down] = Stream::pair(queue.card, choice, weights);
    let (routes, groups) = router.sort(queue, input.tokens, choice.tile.tokens);
    let output = queue.scratch_rows(groups.max_tiles * groups.tile_tokens, down.weight.matrix.rows);
    for (stream, from, to) in [(gate_up, input.rows, inner), (down, inner, output)] {
        let kernel = stream.kernel("moe/latency/by_expert.cu").with("SLOTS", routes.slots);
        let launch = stream.launch(kernel, [groups.max_tiles * stream.row_blocks(), 1, 1]);
        let launch = launch.ptr(groups.tiles).ptr(groups.pairs).ptr(routes.weights);
        queue.push(launch.ptr(from.start).int(from.stride).ptr(to.start));
    }
    Partial { terms: routes.slots, places: Some(groups.places), ..Partial::whole(output) }
}

/// One product, as `stream.cuh` sees it.
#[derive(Clone, Copy)]
struct Stream {
    tile: Tile,
    weight: Weight,
    gated: bool,
    /// The experts that one block sums.
    slots: usize,
    uses_tma: bool,
}

impl Stream {
    fn new(card: &Card, tile: Tile, weight: Weight) -> Self {
        Self { tile, weight, gated: false, slots: 1, uses_tma: card.has_clusters() }
    }

    fn pair(card: &Card, choice: Choice, [gate_up, down]: [Weight; 2]) -> [Self; 2] {
        [Self { gated: true, ..Self::new(card, choice.tile, gate_up) }, Self::new(card, choice.down_tile, down)]
    }

    fn dense(self, input: Input, output: Output, extras: Extras) -> Launch {
        let (start, stride, is_f32) = match output {
            Output::Bf16(rows) => (rows.start, rows.stride, false),
            Output::F32(logits) => (logits.start, logits.stride, true),
        };
        let kernel = self.kernel("gemm/skinny.cu").flag("F32_OUT", is_f32).flag("NORMED", extras.norm.is_some());
        let grid = [self.row_blocks() * self.tile.cluster, input.tokens.div_ceil(self.tile.tokens), 1];
        let (launch, norm) = (self.launch(kernel, grid), extras.norm.unwrap_or_default());
        let launch = launch.ptr(input.rows.start).int(input.rows.stride).ptr(start).int(stride).int(input.tokens);
        launch.ptr(norm.weight).float(norm.epsilon).int((extras.early_micros * CLOCKS_A_MICROSECOND) as usize)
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
            .flag("GATED", self.gated)
            .with("TOKENS", self.tile.tokens)
            .with("ROW_TILES", row_tiles)
            .with("ROW_WARPS", row_warps)
            .with("SPLIT", self.tile.split)
            .with("CLUSTER", self.tile.cluster)
            .with("SUMMED", self.slots * self.tile.split)
            .with("STAGES", self.tile.stages)
            .flag("TMA", self.uses_tma)
    }

    /// With the first arguments, which are always the weight's.
    fn launch(&self, kernel: Kernel, grid: [usize; 3]) -> Launch {
        let (Self { tile, weight: Weight { matrix, values, scales }, slots, .. }, (row_tiles, row_warps)) =
            (*self, self.tile.latency_warps());
        let launch = kernel.launch(grid, 32 * slots * tile.split * row_warps);
        let launch = launch.shared(tile.latency_shared_bytes(slots)).cluster(tile.cluster);
        let map = TensorMap {
            start: values,
            value_bytes: 1,
            shape: vec![matrix.row_bytes(), matrix.groups * matrix.rows],
            strides: vec![matrix.row_bytes()],
            tile: vec![128, row_tiles * if self.gated { 8 } else { 16 }],
            swizzle_bytes: 128,
            fetches_ahead: false,
        };
        if self.uses_tma { launch.tensor_map(map) } else { launch.value([0u64; 16]) }.value([values, scales])
    }
}
