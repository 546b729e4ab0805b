//! A layer of matrix products, and one way to run it.

use std::fmt;
use std::str::FromStr;

use octavo_ops::Matrix;
use serde::{Deserialize, Serialize};

/// Everything about a layer's products that decides how fast a kernel runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum GemmProblem {
    Linear(Matrix),
    /// A router's or the head's product, whose result stays f32.
    Logits(Matrix),
    Mlp {
        gate_up: Matrix,
        down: Matrix,
    },
    /// Each token takes `top_k` of the model's `routed` experts, and the matrices' last `shared` groups.
    Experts {
        gate_up: Matrix,
        down: Matrix,
        routed: usize,
        top_k: usize,
        shared: usize,
    },
}

/// A family of product kernels. All but cuBLASLt run experts as well as dense layers.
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

/// The part of a product that one block computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tile {
    pub tokens: usize,
    /// Weight rows; gate and up rows both count.
    pub rows: usize,
    /// The parts into which the sum over columns is cut.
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
    /// For the layer's only product, or for gate and up.
    pub tile: Tile,
    /// For the down product of [`GemmProblem::Mlp`] and [`GemmProblem::Experts`]; otherwise equal to `tile`.
    pub down_tile: Tile,
}
