//! Launches the `latency` back end, whose kernels share `kernels/gemm/stream.cuh`.

use bytemuck::{Pod, Zeroable};
use octavo_ops::Matrix;
use octavo_resolver::{Choice, Tile};

use crate::launch::{Kernel, Launch};
use crate::moe::{self, Router};
use crate::queue::Queue;
use crate::tensor::{Input, Logits, Partial, Ptr, Rows, Weight};

/// More than this would push itself out of L2 before it is used.
const MAX_AHEAD_BYTES: usize = 18 << 20;

/// Weights to bring into L2 for a later kernel: `kernels/common/ahead.cuh`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Ahead {
    start: Ptr,
    bytes: u64,
}

impl Ahead {
    /// The weight's first group.
    pub(crate) fn of(weight: Weight) -> Self {
        Self { start: weight.values, bytes: (weight.matrix.bytes() / weight.matrix.groups).min(MAX_AHEAD_BYTES) as u64 }
    }
}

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
    pub(crate) ahead: Ahead,
}

/// The norm's weights are held in registers, which is room for two rounds of steps.
pub(crate) fn can_norm_input(tile: Tile, matrix: Matrix) -> bool {
    let warp_steps = (matrix.row_bytes() / 128).div_ceil(tile.split);
    tile.cluster == 1 && tile.tokens <= 8 && warp_steps * tile.tokens <= 16
}

#[derive(Clone, Copy, PartialEq)]
enum Output {
    Plain,
    Gated,
    F32,
}

pub(crate) fn project(queue: &mut Queue, tile: Tile, input: Input, weight: Weight, output: Rows, extras: Extras) {
    queue.push(dense(tile, input, weight, Output::Plain, (output.start, output.stride), extras));
}

pub(super) fn logits(queue: &mut Queue, tile: Tile, input: Input, weight: Weight, output: Logits) {
    queue.push(dense(tile, input, weight, Output::F32, (output.start, output.stride), Extras::default()));
}

pub(super) fn mlp(queue: &mut Queue, choice: Choice, input: Input, gate_up: Weight, down: Weight) -> Partial {
    let inner = queue.scratch_rows(input.tokens, down.matrix.cols);
    let output = queue.scratch_rows(input.tokens, down.matrix.rows);
    queue.push(dense(choice.tile, input, gate_up, Output::Gated, (inner.start, inner.stride), Extras::default()));
    project(queue, choice.down_tile, Input { rows: inner, fp8: None, ..input }, down, output, Extras::default());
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
    [gate_up, down]: [Weight; 2],
    inner: Rows,
) -> Partial {
    let (tokens, slots, output) = (input.tokens, router.slots(), queue.scratch_rows(input.tokens, down.matrix.rows));
    let kernel = router.specialise(stream_kernel("moe/latency/by_token_gate_up.cu", choice.tile, gate_up, true));
    let grid = [tokens * slots, row_blocks(choice.tile, gate_up), 1];
    let fits_l2 = tokens * slots * down.matrix.bytes() / down.matrix.groups <= MAX_AHEAD_BYTES;
    let ahead = if fits_l2 && !crate::knob("no-down-ahead") { Ahead::of(down) } else { Ahead::default() };
    let launch = stream_launch(kernel, grid, choice.tile, 1, gate_up).value(router.argument());
    queue.push(launch.ptr(input.rows.start).int(input.rows.stride).ptr(inner.start).value(ahead));

    let kernel = router.specialise(stream_kernel("moe/latency/by_token_down.cu", choice.down_tile, down, false));
    let launch = stream_launch(kernel, [tokens, row_blocks(choice.down_tile, down), 1], choice.down_tile, slots, down);
    queue.push(launch.value(router.argument()).ptr(inner.start).ptr(output.start));
    Partial::whole(output)
}

fn by_expert(
    queue: &mut Queue,
    choice: Choice,
    input: Input,
    router: &Router,
    [gate_up, down]: [Weight; 2],
    inner: Rows,
) -> Partial {
    let routes = router.route(queue, input.tokens);
    let groups = moe::group(queue, routes, gate_up.matrix.groups, choice.tile.tokens);
    let output = queue.scratch_rows(groups.max_tiles * groups.tile_tokens, down.matrix.rows);
    for (tile, weight, gated, from, to) in
        [(choice.tile, gate_up, true, input.rows, inner), (choice.down_tile, down, false, inner, output)]
    {
        let kernel = stream_kernel("moe/latency/by_expert.cu", tile, weight, gated).with("SLOTS", routes.slots);
        let launch = stream_launch(kernel, [groups.max_tiles * row_blocks(tile, weight), 1, 1], tile, 1, weight);
        let launch = launch.ptr(groups.tiles).ptr(groups.pairs).ptr(routes.weights);
        queue.push(launch.ptr(from.start).int(from.stride).ptr(to.start));
    }
    Partial { rows: output, terms: routes.slots, places: Some(groups.places), fp8_inner: None }
}

fn dense(
    tile: Tile,
    input: Input,
    weight: Weight,
    output: Output,
    (start, stride): (Ptr, usize),
    extras: Extras,
) -> Launch {
    let kernel = stream_kernel("gemm/skinny.cu", tile, weight, output == Output::Gated)
        .flag("F32_OUT", output == Output::F32)
        .flag("NORMED", extras.norm.is_some());
    let grid = [row_blocks(tile, weight) * tile.cluster, input.tokens.div_ceil(tile.tokens), 1];
    let norm = extras.norm.unwrap_or_default();
    let launch = stream_launch(kernel, grid, tile, 1, weight).ptr(input.rows.start).int(input.rows.stride);
    launch.ptr(start).int(stride).int(input.tokens).ptr(norm.weight).float(norm.epsilon).value(extras.ahead)
}

fn row_blocks(tile: Tile, weight: Weight) -> usize {
    weight.matrix.rows.div_ceil(tile.rows)
}

fn stream_kernel(file: &'static str, tile: Tile, weight: Weight, gated: bool) -> Kernel {
    let (row_tiles, row_warps) = tile.latency_warps();
    Kernel::new(file)
        .with("FORMAT", weight.format_code())
        .with("N", weight.matrix.rows)
        .with("K", weight.matrix.cols)
        .flag("GATED", gated)
        .with("TOKENS", tile.tokens)
        .with("ROW_TILES", row_tiles)
        .with("ROW_WARPS", row_warps)
        .with("SPLIT", tile.split)
        .with("CLUSTER", tile.cluster)
        .with("STAGES", tile.stages)
}

/// With the first argument, which is always the weight.
fn stream_launch(kernel: Kernel, grid: [usize; 3], tile: Tile, slots: usize, weight: Weight) -> Launch {
    let launch = kernel.launch(grid, 32 * slots * tile.split * tile.latency_warps().1);
    launch.shared(tile.latency_shared_bytes(slots)).cluster(tile.cluster).value([weight.values, weight.scales])
}
