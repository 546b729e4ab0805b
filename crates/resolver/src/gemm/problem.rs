//! The GEMM problems that a program holds.

use std::collections::HashSet;
use std::fmt;

use octavo_ops::{Experts, Format, Glu, Linear, Matrix, MatrixId, Mlp, Op, Program};

use crate::gemm::config::GemmProblem;

/// The LM head runs on at most this many rows at once, which bounds the memory that logits take.
pub const LM_HEAD_TOKENS: usize = 256;

impl GemmProblem {
    pub fn project(program: &Program, op: &Linear) -> Self {
        Self::Linear(on_gpu(program, op.weight))
    }

    pub fn mlp(program: &Program, op: &Mlp) -> Self {
        Self::Mlp { gate_up: on_gpu(program, op.gate_up), glu: op.glu, down: on_gpu(program, op.down) }
    }

    pub fn router(program: &Program, op: &Experts) -> Self {
        Self::Logits(on_gpu(program, op.router))
    }

    pub fn experts(program: &Program, op: &Experts) -> Self {
        let (gate_up, down) = (on_gpu(program, op.gate_up), on_gpu(program, op.down));
        Self::Experts {
            gate_up,
            glu: op.glu,
            down,
            routed: op.routing.experts,
            top_k: op.routing.top_k,
            shared: op.shared,
        }
    }

    pub fn head(program: &Program) -> Self {
        Self::Logits(on_gpu(program, program.head.weight))
    }

    /// Each distinct problem, in the order of its first use.
    pub fn all(program: &Program) -> Vec<Self> {
        let problems_of = |op: &Op| match op {
            Op::Linear(op) => vec![Self::project(program, op)],
            Op::Mlp(op) => vec![Self::mlp(program, op)],
            Op::Experts(op) => vec![Self::router(program, op), Self::experts(program, op)],
            Op::Embed(_)
            | Op::AddNorm(_)
            | Op::Norm(_)
            | Op::HyperConnection(_)
            | Op::Gqa(_)
            | Op::Mla(_)
            | Op::CompressedMqa(_) => Vec::new(),
        };
        let mut seen = HashSet::new();
        program
            .all_ops()
            .flat_map(problems_of)
            .chain([Self::head(program)])
            .filter(|&problem| seen.insert(problem))
            .collect()
    }

    /// The powers of two at which this problem's ranges of batch sizes end, in a program's steps of `step_tokens`.
    pub fn sizes(&self, program: &Program, step_tokens: usize) -> impl Iterator<Item = usize> + use<> {
        let is_router = |op: &Op| matches!(op, Op::Experts(op) if Self::router(program, op) == *self);
        let is_only_head = *self == Self::head(program) && !program.all_ops().any(is_router);
        let largest = if is_only_head { step_tokens.min(LM_HEAD_TOKENS) } else { step_tokens };
        crate::plan::range_ends(largest)
    }

    /// The first and the last matrix, which are the same for a single GEMM.
    pub fn matrices(&self) -> [Matrix; 2] {
        match *self {
            Self::Linear(matrix) | Self::Logits(matrix) => [matrix; 2],
            Self::Mlp { gate_up, down, .. } | Self::Experts { gate_up, down, .. } => [gate_up, down],
        }
    }

    pub fn is_experts(&self) -> bool {
        matches!(self, Self::Experts { .. })
    }
}

/// This text is the problem's key in a tuned config, so it names all that tells problems apart, and must not change.
/// Only a card that runs microscaled matrices differently adds to it.
impl fmt::Display for GemmProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Linear(weight) => write!(f, "project {}", shape(weight)),
            Self::Logits(weight) => write!(f, "logits {}", shape(weight)),
            Self::Mlp { gate_up, glu, down } => {
                write!(f, "mlp {}{}, {}", shape(gate_up), unless_plain(glu), shape(down))
            }
            Self::Experts { gate_up, glu, down, routed, top_k, shared } => {
                let local_experts = gate_up.experts - shared;
                let gate_up = shape(gate_up);
                let down = shape(down);
                let glu = unless_plain(glu);
                write!(
                    f,
                    "experts {gate_up}{glu}, {down}, top {top_k} of {routed}, {local_experts} held, {shared} shared"
                )
            }
        }
    }
}

fn unless_plain(glu: Glu) -> &'static str {
    match glu {
        Glu::Swiglu => "",
        Glu::SwigluOai => ", swigluoai",
        Glu::SwigluClamped => ", clamped",
    }
}

fn shape(matrix: Matrix) -> String {
    let format = match matrix.format {
        Format::Fp8Block => "fp8-block",
        Format::Fp8Row => "fp8-row",
        Format::Mxfp4 => "mxfp4",
        Format::Nvfp4 => "nvfp4",
        Format::Int4 => "int4",
        Format::Bf16 | Format::F16 | Format::F32 => "bf16",
    };
    format!("{}x{} {format}{}", matrix.rows, matrix.cols, if matrix.has_bias { " biased" } else { "" })
}

/// The matrix as a GPU holds it: what is not quantised becomes bf16 as it loads.
fn on_gpu(program: &Program, id: MatrixId) -> Matrix {
    let matrix = program.matrix(id);
    if matrix.format.is_quantised() { matrix } else { Matrix { format: Format::Bf16, ..matrix } }
}
