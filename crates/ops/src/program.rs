//! One rank's step of a model, as data.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::mesh::{Mesh, Rank};
use crate::op::{Indexer, Op};
use crate::weights::{Matrix, MatrixId};

/// An activation with one row for each token of the step. Layers reuse the same few.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BufferId(pub usize);

/// One layer's paged KV cache, or that of its indexer's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KvCacheId(pub usize);

/// Some adjacent columns of a buffer, often all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Columns {
    pub buffer: BufferId,
    pub first: usize,
    pub width: usize,
}

/// RoPE: pair `i` turns by `position * frequencies[i]`, a product taken in f32.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    /// Multiplies both the cosine and the sine.
    pub gain: f32,
}

impl Rope {
    pub fn part(&self, pairs: Range<usize>) -> Self {
        Self { frequencies: self.frequencies[pairs].into(), gain: self.gain }
    }
}

/// `logits = scale * weight · input`, for this rank's part of the vocabulary and only the tokens that need them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LmHead {
    pub input: Columns,
    pub weight: MatrixId,
    /// The id of the weight's first row.
    pub first_token: usize,
    pub scale: f32,
}

/// DeepSeek's MTP (multi-token prediction) layer, which drafts for speculative decoding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Draft {
    /// Runs on each position's *next* token. It reads the position's hidden state from [`Program::hidden_state`] and leaves
    /// its own there, ready for the head and for another pass.
    pub ops: Vec<Op>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub mesh: Mesh,
    /// Among all ranks of the mesh.
    pub rank: Rank,
    /// The width of the logits of a tensor-parallel group together.
    pub vocabulary: usize,
    /// Each buffer's width.
    pub buffers: Vec<usize>,
    /// Each KV cache's values for one token, or for one entry.
    pub kv_caches: Vec<usize>,
    pub matrices: Vec<Matrix>,
    /// Each vector's length.
    pub vectors: Vec<usize>,
    pub rope: Rope,
    /// From token ids to [`LmHead::input`].
    pub ops: Vec<Op>,
    pub head: LmHead,
    /// Present only when speculation was asked for.
    pub draft: Option<Draft>,
}

impl Program {
    pub fn matrix(&self, id: MatrixId) -> Matrix {
        self.matrices[id.0]
    }

    /// What the MTP layer takes from a position: the buffer that starts with the head's input.
    pub fn hidden_state(&self) -> Columns {
        Columns { width: self.buffers[self.head.input.buffer.0], ..self.head.input }
    }

    /// Each indexer of sparse attention.
    pub fn indexers(&self) -> impl Iterator<Item = Indexer> {
        self.all_ops().filter_map(|op| if let Op::Mla(op) = op { op.indexer() } else { None })
    }

    /// The model's operations, then the MTP layer's.
    pub fn all_ops(&self) -> impl Iterator<Item = &Op> {
        self.ops.iter().chain(self.draft.iter().flat_map(|draft| &draft.ops))
    }
}
