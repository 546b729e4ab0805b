//! The layers of products that a program holds.

use octavo_ops::{Experts, Format, Matrix, MatrixId, Mlp, Op, Program, Project};

use crate::choice::Layer;

/// The head runs on at most this many rows at once, which bounds the memory that logits take.
pub const HEAD_TOKENS: usize = 256;

impl Layer {
    pub fn project(program: &Program, op: &Project) -> Self {
        Self::Project(on_gpu(program, op.weight))
    }

    pub fn mlp(program: &Program, op: &Mlp) -> Self {
        Self::Mlp { gate_up: on_gpu(program, op.gate_up), down: on_gpu(program, op.down) }
    }

    pub fn router(program: &Program, op: &Experts) -> Self {
        Self::Logits(on_gpu(program, op.router))
    }

    pub fn experts(program: &Program, op: &Experts) -> Self {
        let (gate_up, down) = (on_gpu(program, op.gate_up), on_gpu(program, op.down));
        Self::Experts { gate_up, down, routed: op.routing.experts, top_k: op.routing.top_k, shared: op.shared }
    }

    pub fn head(program: &Program) -> Self {
        Self::Logits(on_gpu(program, program.head.weight))
    }

    /// Each distinct layer, in the order of its first use.
    pub fn all(program: &Program) -> Vec<Self> {
        let layers_of = |op: &Op| match op {
            Op::Project(op) => vec![Self::project(program, op)],
            Op::Mlp(op) => vec![Self::mlp(program, op)],
            Op::Experts(op) => vec![Self::router(program, op), Self::experts(program, op)],
            Op::Embed(_) | Op::AddNorm(_) | Op::Norm(_) | Op::Attend(_) | Op::AttendLatent(_) => Vec::new(),
        };
        let mut seen = std::collections::HashSet::new();
        program.all_ops().flat_map(layers_of).chain([Self::head(program)]).filter(|&layer| seen.insert(layer)).collect()
    }
}

/// What is not FP8 becomes bf16 as it loads.
fn on_gpu(program: &Program, id: MatrixId) -> Matrix {
    let matrix = program.matrix(id);
    if matrix.format.is_fp8() { matrix } else { Matrix { format: Format::Bf16, ..matrix } }
}
