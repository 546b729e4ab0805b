//! Matrix products, dense and by expert, on whichever back end the plan chose.

mod cublaslt;
mod cutlass;
mod deepgemm;
pub(crate) mod latency;
pub(crate) mod tiled;

use octavo_ops::Format;
use octavo_resolver::{Backend, Card, GemmConfig};

use crate::ops::moe::Router;
use crate::ops::queue::Queue;
use crate::ops::tensor::{Fp8Rows, Input, Logits, PartialSum, Rows, Weight};

/// What an MLP or a MoE layer leaves on the device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlpOutput {
    pub(crate) partial: PartialSum,
    pub(crate) activation: Activation,
}

/// The SwiGLU result, times its routing weight, from which the down GEMM has computed each row of the partial sum.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Activation {
    /// The down GEMM reads it as bf16.
    Unquantised,
    /// The gate and up GEMM rounds it to FP8, and stores it here.
    Fp8(Fp8Rows),
    /// It is stored here as bf16, and the down GEMM rounds that as it would any input.
    Bf16(Rows),
}

/// Whether the back end takes [`Input::fp8`] for such a weight.
pub(crate) fn wants_fp8(card: &Card, backend: Backend, format: Format) -> bool {
    backend.rounds_to_fp8(card, format)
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

pub(crate) fn mlp(queue: &mut Queue, choice: GemmConfig, input: Input, gate_up: Weight, down: Weight) -> MlpOutput {
    match choice.backend {
        Backend::Latency => latency::mlp(queue, choice, input, gate_up, down),
        Backend::DeepGemm | Backend::Cutlass => tiled::mlp(queue, choice, input, [gate_up, down]),
        Backend::CublasLt => cublaslt::mlp(queue, input, [gate_up, down]),
    }
}

/// From the router's logits on, which the launch just before has written.
pub(crate) fn experts(
    queue: &mut Queue,
    choice: GemmConfig,
    input: Input,
    router: &Router,
    [gate_up, down]: [Weight; 2],
) -> MlpOutput {
    match choice.backend {
        Backend::Latency => latency::experts(queue, choice, input, router, [gate_up, down]),
        Backend::DeepGemm | Backend::Cutlass => tiled::experts(queue, choice, input, router, [gate_up, down]),
        Backend::CublasLt => unreachable!("the resolver gives cuBLASLt only dense layers"),
    }
}
