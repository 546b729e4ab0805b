//! Which ranks share rows, heads, experts and contexts.

use serde::{Deserialize, Serialize};

/// A place in a group of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rank {
    pub index: usize,
    pub count: usize,
}

/// Each of `dp` data-parallel ranks runs rows of its own, on a group of `tp` consecutive ranks. That group divides the
/// heads, the dense MLPs and the vocabulary. The experts are divided among all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mesh {
    pub dp: usize,
    pub tp: usize,
    /// Context parallelism: each `dcp` consecutive ranks of a tensor-parallel group divide MLA's KV cache by position.
    pub dcp: usize,
    /// Each rank holds some experts whole, in place of a shard of every expert.
    pub expert_parallel: bool,
}

impl Mesh {
    pub const fn tensor_parallel(tp: usize) -> Self {
        Self { dp: 1, tp, dcp: 1, expert_parallel: false }
    }

    pub fn ranks(self) -> usize {
        self.dp * self.tp
    }

    /// Whose rows the rank with this index runs.
    pub fn dp_rank(self, rank: usize) -> Rank {
        Rank { index: rank / self.tp, count: self.dp }
    }

    pub fn tp_rank(self, rank: usize) -> Rank {
        Rank { index: rank % self.tp, count: self.tp }
    }

    pub fn dcp_rank(self, rank: usize) -> Rank {
        Rank { index: rank % self.dcp, count: self.dcp }
    }
}
