//! Dense GEMMs as calls to cuBLASLt, between the kernels of `kernels/gemm/cublaslt`.

use octavo_ops::{Format, Glu};

use super::{Activation, GatedWeights, MlpOutput, quantise};
use crate::driver::{CublasLtDtype, CublasLtGemm, CublasLtMatrix, Kernel, Launch, Ptr};
use crate::ops::queue::Queue;
use crate::ops::tensor::{Input, Logits, PartialSum, Rows, Weight};

const THREADS: usize = 256;

pub(super) fn project(queue: &mut Queue, input: Input, weight: Weight, output: Rows) {
    queue.scope(|queue| gemm(queue, input, weight, output, None));
}

pub(super) fn logits(queue: &mut Queue, input: Input, weight: Weight, output: Logits) {
    let output = CublasLtMatrix { start: output.start, dtype: CublasLtDtype::F32, stride: output.stride };
    queue.scope(|queue| {
        let call = call(queue, input.tokens, (input.rows.into(), None), weight, output);
        queue.push(alone(call));
    });
}

pub(super) fn mlp(queue: &mut Queue, input: Input, GatedWeights { gate_up, glu, down }: GatedWeights) -> MlpOutput {
    let [inner, output] = [down.matrix.cols, down.matrix.rows].map(|width| queue.scratch_rows(input.tokens, width));
    queue.scope(|queue| gemm(queue, input, gate_up, inner, Some(glu)));
    project(queue, Input { tokens: input.tokens, rows: inner, fp8: None }, down, output);
    MlpOutput { partial: PartialSum::whole(output), activation: Activation::Bf16(inner) }
}

fn gemm(queue: &mut Queue, input: Input, weight: Weight, output: Rows, glu: Option<Glu>) {
    let fp8 = |start| CublasLtMatrix { start, dtype: CublasLtDtype::E4m3, stride: input.rows.width };
    let (padded_tokens, operand, token_scales) = match weight.matrix.format {
        Format::Fp8Block => {
            let rounded = input.fp8.unwrap_or_else(|| quantise::fp8(queue, input, false));
            // The library takes the scales' stride to be the number of tokens.
            (rounded.scale_stride, (fp8(rounded.values), Some(rounded.scales)), None)
        }
        Format::Fp8Row => {
            let (values, scales) = quantise_whole_rows(queue, input);
            (input.tokens, (fp8(values), None), Some(scales))
        }
        Format::Mxfp4 | Format::Nvfp4 | Format::Int4 => unreachable!("the resolver gives cuBLASLt no four-bit weights"),
        Format::Bf16 | Format::F16 | Format::F32 => (input.tokens, (input.rows.into(), None), None),
    };
    let unfinished = queue.scratch_rows(padded_tokens, weight.matrix.rows);
    let needs_finishing = glu.is_some() || token_scales.is_some() || padded_tokens != input.tokens;
    let call = call(queue, padded_tokens, operand, weight, if needs_finishing { unfinished } else { output }.into());
    if !needs_finishing {
        return queue.push(alone(call));
    }
    let scales = token_scales.map(|of_tokens| [of_tokens, weight.scales]);
    queue.push(finish(input.tokens, unfinished.start, scales, output, glu).after(call));
}

/// `input_scales` are the input's block scales, which it has only if the weight has block scales too.
fn call(
    queue: &mut Queue,
    tokens: usize,
    (input, input_scales): (CublasLtMatrix, Option<Ptr>),
    weight: Weight,
    output: CublasLtMatrix,
) -> CublasLtGemm {
    let (rows, cols) = (weight.matrix.rows, weight.matrix.cols);
    CublasLtGemm {
        shape: [rows, tokens, cols],
        weight: CublasLtMatrix { start: weight.values, dtype: input.dtype, stride: cols },
        input,
        output,
        block_scales: input_scales.map(|of_input| [weight.scales, of_input]),
        workspace: queue.scratch::<u8>(CublasLtGemm::WORKSPACE_BYTES),
    }
}

fn quantise_whole_rows(queue: &mut Queue, Input { tokens, rows, .. }: Input) -> (Ptr, Ptr) {
    let (values, scales) = (queue.scratch::<u8>(tokens * rows.width), queue.scratch::<f32>(tokens));
    let kernel = Kernel::new("gemm/cublaslt/quantise_whole_rows.cu").with("THREADS", THREADS);
    let launch = kernel.launch([tokens, 1, 1], THREADS).ptr(rows.start).int(rows.stride).int(rows.width);
    queue.push(launch.ptr(values).ptr(scales));
    (values, scales)
}

/// The epilogue that cuBLASLt lacks: applies `scales` (per token, then per weight row), and any `glu`.
fn finish(tokens: usize, unfinished: Ptr, scales: Option<[Ptr; 2]>, output: Rows, glu: Option<Glu>) -> Launch {
    let kernel = Kernel::new("gemm/cublaslt/finish.cu")
        .flag("SCALED", scales.is_some())
        .flag("GATED", glu.is_some())
        .with("GLU", glu.unwrap_or(Glu::Swiglu) as usize);
    let [of_tokens, of_rows] = scales.unwrap_or_default();
    let launch = kernel.launch([tokens, output.width.div_ceil(8 * THREADS), 1], THREADS).ptr(unfinished);
    launch.ptr(of_tokens).ptr(of_rows).ptr(output.start).int(output.stride).int(output.width)
}

/// A launch with an empty grid, which only carries a call whose result needs no epilogue.
fn alone(call: CublasLtGemm) -> Launch {
    finish(0, Ptr::NULL, None, Rows::packed(Ptr::NULL, 0), None).after(call)
}

impl From<Rows> for CublasLtMatrix {
    fn from(rows: Rows) -> Self {
        Self { start: rows.start, dtype: CublasLtDtype::Bf16, stride: rows.stride }
    }
}
