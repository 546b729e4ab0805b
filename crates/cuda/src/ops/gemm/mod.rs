//! GEMMs, dense and grouped by expert, on whichever back end the plan chose.

mod cublaslt;
mod cutlass;
mod deepgemm;
pub(crate) mod latency;
pub(crate) mod quantise;
mod tiled;

use octavo_ops::Glu;
use octavo_resolver::{Backend, GemmConfig, GemmPart};

use crate::ops::moe::Router;
use crate::ops::queue::Queue;
use crate::ops::tensor::{Fp8Rows, Input, Logits, PartialSum, Rows, Weight};

/// An MLP's or some experts' weights.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GatedWeights {
    pub(crate) gate_up: Weight,
    pub(crate) glu: Glu,
    pub(crate) down: Weight,
}

/// What an MLP or a MoE layer leaves on the device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlpOutput {
    pub(crate) partial: PartialSum,
    pub(crate) activation: Activation,
}

/// The SwiGLU result, times its routing weight, from which the down GEMM has computed each row of the partial sum.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Activation {
    /// The activation is never rounded to FP8: the down GEMM reads it as bf16.
    Unquantised,
    /// The gate and up GEMM rounds the activation to FP8, and stores it here.
    Fp8(Fp8Rows),
    /// The activation is stored here as bf16, and the down GEMM rounds that as it would any input.
    Bf16(Rows),
}

pub(crate) fn project(queue: &mut Queue, choice: GemmConfig, input: Input, weight: Weight, output: Rows) {
    match choice.backend {
        Backend::Latency => latency::project(queue, choice.tile, input, weight, output, latency::Fusions::default()),
        Backend::DeepGemm | Backend::Cutlass => tiled::project(queue, choice, input, weight, output),
        Backend::CublasLt => cublaslt::project(queue, input, weight, output),
    }
}

pub(crate) fn logits(queue: &mut Queue, choice: GemmConfig, input: Input, weight: Weight, output: Logits) {
    match choice.backend {
        Backend::Latency => latency::logits(queue, choice.tile, input, weight, output),
        Backend::DeepGemm | Backend::Cutlass => tiled::logits(queue, choice, input, weight, output),
        Backend::CublasLt => cublaslt::logits(queue, input, weight, output),
    }
}

pub(crate) fn mlp(queue: &mut Queue, choice: GemmConfig, input: Input, weights: GatedWeights) -> MlpOutput {
    match choice.backend {
        Backend::Latency => latency::mlp(queue, choice, input, weights),
        Backend::DeepGemm | Backend::Cutlass => tiled::mlp(queue, choice, input, weights),
        Backend::CublasLt => cublaslt::mlp(queue, input, weights),
    }
}

pub(crate) fn project_in_parts(queue: &mut Queue, parts: [GemmPart; 2], input: Input, weight: Weight, output: Rows) {
    for (tokens, choice) in parts {
        queue.scope(|queue| {
            tiled::project(queue, choice, input.part(tokens.clone()), weight, output.skip(tokens.start))
        });
    }
}

pub(crate) fn mlp_in_parts(queue: &mut Queue, parts: [GemmPart; 2], input: Input, weights: GatedWeights) -> PartialSum {
    let output = queue.scratch_rows(input.tokens, weights.down.matrix.rows);
    for (tokens, choice) in parts {
        queue.scope(|queue| {
            tiled::mlp_into(queue, choice, input.part(tokens.clone()), weights, output.skip(tokens.start))
        });
    }
    PartialSum::whole(output)
}

/// Routes the tokens and runs their experts. The launch just before must be the one that writes the router's logits.
pub(crate) fn experts(
    queue: &mut Queue,
    choice: GemmConfig,
    input: Input,
    router: &Router,
    weights: GatedWeights,
) -> MlpOutput {
    match choice.backend {
        Backend::Latency => latency::experts(queue, choice, input, router, weights),
        Backend::DeepGemm | Backend::Cutlass => tiled::experts(queue, choice, input, router, weights),
        Backend::CublasLt => unreachable!("the resolver gives cuBLASLt only dense layers"),
    }
}
