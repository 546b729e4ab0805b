//! GEMM problems as the tiled GEMMs of `kernels/gemm/operands.cuh`, which `deepgemm` and `cutlass` both compute.

use bytemuck::{Pod, Zeroable};
use octavo_ops::Glu;
use octavo_resolver::{Backend, GemmConfig, InputFormat, Tile};

use super::{Activation, GatedWeights, MlpOutput, cutlass, deepgemm, quantise};
use crate::driver::{Kernel, Launch, Ptr};
use crate::ops::moe::{ExpertTiles, Router, Routes};
use crate::ops::queue::Queue;
use crate::ops::tensor::{Fp8Rows, Input, Logits, PartialSum, Rows, Weight};

/// A K block is this much of each weight row, which is what one stage holds. A four-bit row counts as if it were bf16,
/// or under block-scaled MMAs as if it were FP8.
pub(crate) const BLOCK_K_BYTES: usize = 128;

pub(crate) fn project(queue: &mut Queue, choice: GemmConfig, input: Input, weight: Weight, output: Rows) {
    dense(queue, choice, input, weight, Epilogue::Rows, output.into());
}

pub(crate) fn logits(queue: &mut Queue, choice: GemmConfig, input: Input, weight: Weight, output: Logits) {
    dense(queue, choice, input, weight, Epilogue::Logits, output.into());
}

pub(crate) fn mlp(queue: &mut Queue, choice: GemmConfig, input: Input, weights: GatedWeights) -> MlpOutput {
    let output = queue.scratch_rows(input.tokens, weights.down.matrix.rows);
    mlp_into(queue, choice, input, weights, output)
}

pub(super) fn mlp_into(
    queue: &mut Queue,
    choice: GemmConfig,
    input: Input,
    weights: GatedWeights,
    output: Rows,
) -> MlpOutput {
    gated(queue, choice, input, OutputRows::PerToken(input.tokens), weights, PartialSum::whole(output))
}

pub(crate) fn experts(
    queue: &mut Queue,
    choice: GemmConfig,
    input: Input,
    router: &Router,
    weights: GatedWeights,
) -> MlpOutput {
    assert_eq!(choice.tile.tokens, choice.down_tile.tokens, "both products use one sorting");
    let fill_step = deepgemm::fill_step(queue.card, choice, [weights.gate_up.matrix, weights.down.matrix]);
    let (routes, expert_tiles) = router.sort_evenly(queue, input.tokens, choice.tile.tokens, fill_step);
    let (sorted, width) = (OutputRows::Sorted(routes, expert_tiles), weights.down.matrix.rows);
    let is_int8 = deepgemm::writes_int8(queue.constants, choice, input.tokens, weights.down);
    let stride = if is_int8 { PartialSum::int8_stride(width) } else { width };
    let rows = Rows { width, ..queue.scratch_rows(sorted.rows(), stride) };
    let partial = PartialSum { rows, terms: routes.experts_per_token, places: Some(expert_tiles.places), is_int8 };
    gated(queue, choice, input, sorted, weights, partial)
}

/// The input's FP8 copy, if that is the format.
fn fp8_input(queue: &mut Queue, format: InputFormat, input: Input) -> Option<Fp8Rows> {
    let is_ue8m0 = format == InputFormat::Fp8Ue8m0;
    format.is_fp8().then(|| input.fp8_copy(is_ue8m0).unwrap_or_else(|| quantise::fp8(queue, input, is_ue8m0)))
}

/// The input, with a row for each token, in the format that the back end takes for this weight.
fn converted(queue: &mut Queue, backend: Backend, format: InputFormat, input: Input, weight: Weight) -> TiledOperand {
    match fp8_input(queue, format, input) {
        Some(fp8) => TiledOperand::fp8(format, fp8),
        None if format == InputFormat::Fp4Pairs => {
            quantise::fp4_pairs(queue, input.rows, OutputRows::PerToken(input.tokens))
        }
        None => bf16_input(queue, backend, input, weight).into(),
    }
}

/// The input's rows, or for `deepgemm` in four bits their copy in the order of `kernels/gemm/code_order.cuh`.
fn bf16_input(queue: &mut Queue, backend: Backend, Input { tokens, rows, .. }: Input, weight: Weight) -> Rows {
    const THREADS: usize = 128;
    if backend != Backend::DeepGemm || !weight.matrix.format.is_four_bit() {
        return rows;
    }
    let copy = queue.scratch_rows(tokens, rows.width);
    let launch = Kernel::new("gemm/to_code_order.cu").launch([tokens, rows.width.div_ceil(8 * THREADS), 1], THREADS);
    queue.push(launch.ptr(rows.start).int(rows.stride).int(rows.width).ptr(copy.start));
    copy
}

/// A copy of the input with a row for each sorted pair. It lies in `output`, which the down GEMM writes only after the
/// gate and up GEMM has read the copy.
fn permute_input(
    queue: &mut Queue,
    input: Fp8Rows,
    routes: Routes,
    expert_tiles: ExpertTiles,
    output: Rows,
) -> Fp8Rows {
    const TOKENS_PER_BLOCK: usize = 4;
    assert_eq!(input.width, output.width, "the copy then takes fewer bytes than the output, even in INT8");
    let sorted = Fp8Rows::at(output.start, OutputRows::Sorted(routes, expert_tiles).rows(), input.width);
    let blocks = routes.tokens.div_ceil(TOKENS_PER_BLOCK);
    let launch = Kernel::new("moe/permute.cu").launch([blocks, 1, 1], 32 * TOKENS_PER_BLOCK);
    let launch = launch.ptr(expert_tiles.tile_count).ptr(expert_tiles.pairs).ptr(expert_tiles.places);
    let launch = launch.int(expert_tiles.tile_tokens).int(routes.tokens).int(routes.experts_per_token);
    let launch = launch.int(input.width).ptr(input.values).ptr(input.scales).int(input.scale_stride);
    queue.push(launch.ptr(sorted.values).ptr(sorted.scales).int(sorted.scale_stride));
    sorted
}

fn dense(
    queue: &mut Queue,
    choice: GemmConfig,
    input: Input,
    weight: Weight,
    epilogue: Epilogue,
    output: TiledOperand,
) {
    let tokens = OutputRows::PerToken(input.tokens);
    let format = choice.backend.input_format(queue.card, [weight.matrix; 2]);
    let input = converted(queue, choice.backend, format, input, weight);
    TiledGemm { epilogue, glu: Glu::Swiglu, tile: choice.tile, tokens, input, gathers: false, weight, output }
        .push(queue, choice.backend);
}

fn gated(
    queue: &mut Queue,
    choice: GemmConfig,
    input: Input,
    tokens: OutputRows,
    GatedWeights { gate_up, glu, down }: GatedWeights,
    partial: PartialSum,
) -> MlpOutput {
    let GemmConfig { backend, tile, down_tile } = choice;
    let PartialSum { rows: output, is_int8, .. } = partial;
    let is_sorted = matches!(tokens, OutputRows::Sorted(..));
    let format = backend.input_format(queue.card, [gate_up.matrix, down.matrix]);
    let fp8 = fp8_input(queue, format, input);
    let (input, gathers) = match (tokens, fp8) {
        (OutputRows::Sorted(routes, expert_tiles), Some(fp8))
            if deepgemm::wants_permuted_input(queue.constants, choice, gate_up) =>
        {
            (TiledOperand::fp8(format, permute_input(queue, fp8, routes, expert_tiles, output)), false)
        }
        _ => (converted(queue, backend, format, Input { fp8, ..input }, gate_up), is_sorted),
    };
    let push_gate_up = |queue: &mut Queue, output| {
        TiledGemm { epilogue: Epilogue::Swiglu, glu, tile, tokens, input, gathers, weight: gate_up, output }
            .push(queue, backend);
    };
    let (inner, activation) = if format.is_fp8() {
        let fp8 = queue.scratch_fp8(tokens.rows(), down.matrix.cols);
        push_gate_up(queue, TiledOperand::fp8(format, fp8));
        (TiledOperand::fp8(format, fp8), Activation::Fp8(fp8))
    } else {
        let rows = queue.scratch_rows(tokens.rows(), down.matrix.cols);
        push_gate_up(queue, rows.into());
        match format {
            // A row's scale depends on all of it, which no tile of the gate and up GEMM has.
            InputFormat::Fp4Pairs => (quantise::fp4_pairs(queue, rows, tokens), Activation::Bf16(rows)),
            _ => (rows.into(), Activation::Unquantised),
        }
    };
    let (epilogue, stored) = match is_int8 {
        true => (Epilogue::Int8Rows, TiledOperand { row_bytes: output.width, ..output.into() }),
        false => (Epilogue::Rows, output.into()),
    };
    TiledGemm { epilogue, glu, tile: down_tile, tokens, input: inner, gathers: false, weight: down, output: stored }
        .push(queue, backend);
    MlpOutput { partial, activation }
}

/// What a GEMM makes of its sums. The variants are the values of the kernels' `RESULT`, in order.
#[derive(Clone, Copy)]
enum Epilogue {
    Rows,
    Logits,
    Swiglu,
    Int8Rows,
}

/// The rows of a GEMM's output.
#[derive(Clone, Copy)]
pub(crate) enum OutputRows {
    /// A row for each token.
    PerToken(usize),
    /// A row for each pair of a token and an expert, sorted by expert and padded to whole tiles.
    Sorted(Routes, ExpertTiles),
}

impl OutputRows {
    pub(crate) fn rows(&self) -> usize {
        match self {
            Self::PerToken(tokens) => *tokens,
            Self::Sorted(_, expert_tiles) => expert_tiles.max_tiles * expert_tiles.tile_tokens,
        }
    }
}

/// An input or an output, whatever its format.
#[derive(Clone, Copy)]
pub(crate) struct TiledOperand {
    /// An output that is not FP8 counts as bf16.
    pub(crate) format: InputFormat,
    pub(crate) start: Ptr,
    pub(crate) row_bytes: usize,
    pub(crate) stride_bytes: usize,
    /// A quantised operand's scales, and their stride.
    pub(super) scales: (Ptr, usize),
}

impl TiledOperand {
    fn unscaled(start: Ptr, row_bytes: usize, stride_bytes: usize) -> Self {
        Self { format: InputFormat::Bf16, start, row_bytes, stride_bytes, scales: (Ptr::NULL, 0) }
    }

    fn fp8(format: InputFormat, Fp8Rows { values, scales, width, scale_stride, .. }: Fp8Rows) -> Self {
        Self { format, start: values, row_bytes: width, stride_bytes: width, scales: (scales, scale_stride) }
    }
}

impl From<Rows> for TiledOperand {
    fn from(rows: Rows) -> Self {
        Self::unscaled(rows.start, 2 * rows.width, 2 * rows.stride)
    }
}

impl From<Logits> for TiledOperand {
    fn from(logits: Logits) -> Self {
        Self::unscaled(logits.start, 4 * logits.stride, 4 * logits.stride)
    }
}

pub(crate) struct TiledGemm {
    epilogue: Epilogue,
    glu: Glu,
    pub(crate) tile: Tile,
    pub(crate) tokens: OutputRows,
    pub(crate) input: TiledOperand,
    /// Whether the input has a row for each token, while the output has one for each sorted pair.
    pub(crate) gathers: bool,
    pub(crate) weight: Weight,
    pub(crate) output: TiledOperand,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GemmParams {
    input: [Ptr; 2],
    weight: [Ptr; 2],
    output: [Ptr; 2],
    strides: [i32; 4],
    n: i32,
    k_blocks: i32,
    bias: Ptr,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TokenParams {
    tiles_in_use: Ptr,
    tiles: Ptr,
    pairs: Ptr,
    weights: Ptr,
    max_tiles: i64,
}

impl TiledGemm {
    /// Whether FP8 weights are widened to meet a 16-bit input.
    pub(crate) fn widens(&self) -> bool {
        self.weight.matrix.format.is_fp8() && self.input.format == InputFormat::Bf16
    }

    /// The output's size in tiles: at most so many along the tokens, and so many along the columns.
    pub(crate) fn tiles(&self) -> (usize, usize) {
        (self.tokens.rows().div_ceil(self.tile.tokens), self.weight.matrix.rows.div_ceil(self.tile.rows))
    }

    /// A back end's kernel for this GEMM. No size is among its constants, so GEMMs of different shapes share kernels.
    pub(crate) fn kernel(&self, dense: &'static str, grouped: &'static str) -> Kernel {
        let kernel = match self.tokens {
            OutputRows::PerToken(_) => Kernel::new(dense),
            OutputRows::Sorted(routes, _) => Kernel::new(grouped).with("EXPERTS_PER_TOKEN", routes.experts_per_token),
        };
        kernel
            .with("FORMAT", self.weight.format_code())
            .flag("FP8_INPUT", self.input.format.is_fp8())
            .flag("BIASED", self.weight.matrix.has_bias)
            .with("GLU", self.glu as usize)
            .with("RESULT", self.epilogue as usize)
            .with("TILE_TOKENS", self.tile.tokens)
            .with("TILE_ROWS", self.tile.rows)
            .with("SPLIT_K", self.tile.split_k)
            .with("STAGES", self.tile.stages)
    }

    fn push(&self, queue: &mut Queue, backend: Backend) {
        let launch = match backend {
            Backend::DeepGemm => deepgemm::launch(queue.card, self),
            _ => cutlass::launch(self),
        };
        queue.push(self.add_arguments(launch));
    }

    /// Adds the arguments that every tiled kernel ends with: its `Gemm`, and then its rows.
    fn add_arguments(&self, launch: Launch) -> Launch {
        let Self { input, weight, output, .. } = self;
        let [(input_scales, input_scale_stride), (output_scales, output_scale_stride)] = [input.scales, output.scales];
        let column_bytes = if weight.matrix.format.is_fp8() || input.format.is_block_scaled() { 1 } else { 2 };
        let launch = launch.value(GemmParams {
            input: [input.start, input_scales],
            weight: [weight.values, weight.scales],
            output: [output.start, output_scales],
            strides: [input.stride_bytes, input_scale_stride, output.stride_bytes, output_scale_stride]
                .map(|s| s as i32),
            n: weight.matrix.rows as i32,
            k_blocks: (weight.matrix.cols * column_bytes / BLOCK_K_BYTES) as i32,
            bias: weight.bias,
        });
        match self.tokens {
            OutputRows::PerToken(tokens) => launch.int(tokens),
            OutputRows::Sorted(routes, expert_tiles) => launch.value(TokenParams {
                tiles_in_use: expert_tiles.tile_count,
                tiles: expert_tiles.tiles,
                pairs: expert_tiles.pairs,
                weights: routes.weights,
                max_tiles: expert_tiles.max_tiles as i64,
            }),
        }
    }
}
