//! A GEMM problem, and one way to run it.

use std::fmt;
use std::str::FromStr;

use octavo_ops::{Glu, Matrix};
use serde::{Deserialize, Serialize};

/// One GEMM, or an MLP's two, with everything that decides how fast a kernel runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum GemmProblem {
    Linear(Matrix),
    /// A router's or the LM head's GEMM, whose result stays f32.
    Logits(Matrix),
    Mlp {
        gate_up: Matrix,
        glu: Glu,
        down: Matrix,
    },
    /// Each token takes `top_k` of the model's `routed` experts, and the matrices' last `shared` experts.
    Experts {
        gate_up: Matrix,
        glu: Glu,
        down: Matrix,
        routed: usize,
        top_k: usize,
        shared: usize,
    },
}

/// A family of GEMM kernels. All but cuBLASLt run grouped GEMMs for experts as well as dense ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// Weights streamed once through the wide side of `mma.sync`, against 16-bit activations.
    Latency,
    /// Persistent TMA, with WGMMA or tcgen05.
    DeepGemm,
    /// Tiled `cp.async` and `mma.sync`.
    Cutlass,
    /// NVIDIA's library, where it is present.
    CublasLt,
}

impl Backend {
    pub const ALL: [Self; 4] = [Self::Latency, Self::DeepGemm, Self::Cutlass, Self::CublasLt];
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let named = Self::ALL.into_iter().find(|backend| backend.to_string() == name);
        named.ok_or_else(|| format!("{name:?} is not latency, deepgemm, cutlass or cublaslt"))
    }
}

/// The part of a GEMM that one block computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tile {
    pub tokens: usize,
    /// Weight rows; gate and up rows both count.
    pub rows: usize,
    /// The number of parts into which the sum along K is split.
    pub split_k: usize,
    /// Blocks that work together.
    pub cluster: usize,
    /// The depth of the ring of loads in shared memory.
    pub stages: usize,
}

/// The order in which tuned configs and `octavo plan --json` list a tile's numbers.
impl From<Tile> for [usize; 5] {
    fn from(Tile { tokens, rows, split_k, cluster, stages }: Tile) -> Self {
        [tokens, rows, split_k, cluster, stages]
    }
}

impl From<[usize; 5]> for Tile {
    fn from([tokens, rows, split_k, cluster, stages]: [usize; 5]) -> Self {
        Self { tokens, rows, split_k, cluster, stages }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GemmConfig {
    pub backend: Backend,
    /// The tile of the problem's only GEMM, or of its gate and up GEMM.
    pub tile: Tile,
    /// The tile of the down GEMM of [`GemmProblem::Mlp`] and [`GemmProblem::Experts`]; otherwise equal to `tile`.
    pub down_tile: Tile,
}
