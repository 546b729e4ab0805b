//! GEMM problems as the tiled GEMMs of `kernels/gemm/operands.cuh`, which `deepgemm` and `cutlass` both compute.

use bytemuck::{Pod, Zeroable};
use octavo_ops::Glu;
use octavo_resolver::{Backend, GemmConfig, Tile};

use super::{Activation, GatedWeights, MlpOutput, cutlass, deepgemm};
use crate::driver::{Kernel, Launch, Ptr};
use crate::ops::moe::{ExpertTiles, Router, Routes};
use crate::ops::queue::Queue;
use crate::ops::tensor::{Fp8Rows, Input, Logits, PartialSum, Rows, Weight};

/// A K block is this much of each weight row, which is what one stage holds. A four-bit row counts as if it were bf16.
pub(crate) const BLOCK_K_BYTES: usize = 128;

pub(crate) fn project(queue: &mut Queue, choice: GemmConfig, input: Input, weight: Weight, output: Rows) {
    dense(queue, choice, input, weight, Epilogue::Rows, output.into());
}

pub(crate) fn logits(queue: &mut Queue, choice: GemmConfig, input: Input, weight: Weight, output: Logits) {
    dense(queue, choice, input, weight, Epilogue::Logits, output.into());
}

pub(crate) fn mlp(queue: &mut Queue, choice: GemmConfig, input: Input, weights: GatedWeights) -> MlpOutput {
    gated(queue, choice, input, OutputRows::PerToken(input.tokens), weights)
}

pub(crate) fn experts(
    queue: &mut Queue,
    choice: GemmConfig,
    input: Input,
    router: &Router,
    weights: GatedWeights,
) -> MlpOutput {
    assert_eq!(choice.tile.tokens, choice.down_tile.tokens, "both products use one sorting");
    let (routes, expert_tiles) = router.sort(queue, input.tokens, choice.tile.tokens);
    let gemm = gated(queue, choice, input, OutputRows::Sorted(routes, expert_tiles), weights);
    let partial = PartialSum { terms: routes.experts_per_token, places: Some(expert_tiles.places), ..gemm.partial };
    MlpOutput { partial, ..gemm }
}

pub(crate) fn quantise(queue: &mut Queue, input: Input) -> Fp8Rows {
    const THREADS: usize = 128;
    let Input { tokens, rows, .. } = input;
    let fp8 = queue.scratch_fp8(tokens, rows.width);
    let launch = Kernel::new("gemm/quantise.cu").launch([tokens, rows.width.div_ceil(8 * THREADS), 1], THREADS);
    let launch = launch.ptr(rows.start).int(rows.stride).int(rows.width);
    queue.push(launch.ptr(fp8.values).ptr(fp8.scales).int(fp8.scale_stride));
    fp8
}

/// The input's FP8 copy, if the back end wants one for this weight.
fn fp8_input(queue: &mut Queue, backend: Backend, input: Input, weight: Weight) -> Option<Fp8Rows> {
    let wanted = backend.rounds_to_fp8(queue.card, weight.matrix.format);
    wanted.then(|| input.fp8.unwrap_or_else(|| quantise(queue, input)))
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
    let input = match fp8_input(queue, choice.backend, input, weight) {
        Some(fp8) => fp8.into(),
        None => bf16_input(queue, choice.backend, input, weight).into(),
    };
    TiledGemm { epilogue, glu: Glu::Swiglu, tile: choice.tile, tokens, input, gathers: false, weight, output }
        .push(queue, choice.backend);
}

fn gated(
    queue: &mut Queue,
    choice: GemmConfig,
    input: Input,
    tokens: OutputRows,
    GatedWeights { gate_up, glu, down }: GatedWeights,
) -> MlpOutput {
    let GemmConfig { backend, tile, down_tile } = choice;
    let width = down.matrix.rows;
    let is_sorted = matches!(tokens, OutputRows::Sorted(..));
    let is_int8 = is_sorted && deepgemm::writes_int8(queue.constants, choice, input.tokens, down);
    let stride = if is_int8 { PartialSum::int8_stride(width) } else { width };
    let output = queue.scratch_rows(tokens.rows(), stride);
    let output = Rows { width, ..output };
    let (input, gathers): (TiledOperand, _) = match (tokens, fp8_input(queue, backend, input, gate_up)) {
        (OutputRows::Sorted(routes, expert_tiles), Some(fp8))
            if deepgemm::wants_permuted_input(queue.constants, choice, gate_up) =>
        {
            (permute_input(queue, fp8, routes, expert_tiles, output).into(), false)
        }
        (_, Some(fp8)) => (fp8.into(), is_sorted),
        (_, None) => (bf16_input(queue, backend, input, gate_up).into(), is_sorted),
    };
    let fp8_inner = input.scales.map(|_| queue.scratch_fp8(tokens.rows(), down.matrix.cols));
    let inner =
        fp8_inner.map_or_else(|| queue.scratch_rows(tokens.rows(), down.matrix.cols).into(), TiledOperand::from);
    let gate_up_gemm =
        TiledGemm { epilogue: Epilogue::Swiglu, glu, tile, tokens, input, gathers, weight: gate_up, output: inner };
    gate_up_gemm.push(queue, backend);
    let (epilogue, stored) = match is_int8 {
        true => (Epilogue::Int8Rows, TiledOperand { row_bytes: width, ..output.into() }),
        false => (Epilogue::Rows, output.into()),
    };
    TiledGemm { epilogue, glu, tile: down_tile, tokens, input: inner, gathers: false, weight: down, output: stored }
        .push(queue, backend);
    let activation = fp8_inner.map_or(Activation::Unquantised, Activation::Fp8);
    MlpOutput { partial: PartialSum { is_int8, ..PartialSum::whole(output) }, activation }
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
    pub(crate) start: Ptr,
    pub(crate) row_bytes: usize,
    pub(crate) stride_bytes: usize,
    /// An FP8 operand's scales, and their stride.
    scales: Option<(Ptr, usize)>,
}

impl From<Rows> for TiledOperand {
    fn from(rows: Rows) -> Self {
        Self { start: rows.start, row_bytes: 2 * rows.width, stride_bytes: 2 * rows.stride, scales: None }
    }
}

impl From<Fp8Rows> for TiledOperand {
    fn from(rows: Fp8Rows) -> Self {
        let scales = Some((rows.scales, rows.scale_stride));
        Self { start: rows.values, row_bytes: rows.width, stride_bytes: rows.width, scales }
    }
}

impl From<Logits> for TiledOperand {
    fn from(logits: Logits) -> Self {
        Self { start: logits.start, row_bytes: 4 * logits.stride, stride_bytes: 4 * logits.stride, scales: None }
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
        self.weight.matrix.format.is_fp8() && self.input.scales.is_none()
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
            .flag("FP8_INPUT", self.input.scales.is_some())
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
        let [(input_scales, input_scale_stride), (output_scales, output_scale_stride)] =
            [input, output].map(|operand| operand.scales.unwrap_or_default());
        let launch = launch.value(GemmParams {
            input: [input.start, input_scales],
            weight: [weight.values, weight.scales],
            output: [output.start, output_scales],
            strides: [input.stride_bytes, input_scale_stride, output.stride_bytes, output_scale_stride]
                .map(|s| s as i32),
            n: weight.matrix.rows as i32,
            k_blocks: (weight.matrix.cols * if weight.matrix.format.is_fp8() { 1 } else { 2 } / BLOCK_K_BYTES) as i32,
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
