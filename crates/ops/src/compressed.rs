//! DeepSeek-V4's attention, over a sliding window and over entries that each stand for a run of tokens.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::program::{Columns, KvCacheId};
use crate::weights::VectorId;

/// MQA (multi-query attention) in which one vector is both key and value. It is the paper's CSA (compressed sparse
/// attention) with an indexer, its HCA (heavily compressed attention) with a compressor alone, and else only a window.
///
/// RoPE turns the last values of each vector, pairing `2i` with `2i + 1`, and turns each head's output back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CompressedMqa {
    /// Each head gets an RMSNorm with no weight.
    pub queries: Columns,
    /// Not yet normed.
    pub kv: Columns,
    pub kv_norm: VectorId,
    /// Of every norm, the compressors' too.
    pub epsilon: f32,
    /// Those of the program's RoPE frequencies that this layer uses.
    pub rope_pairs: Range<usize>,
    /// Each token sees this many, itself included.
    pub window: usize,
    pub sinks: VectorId,
    pub softmax_scale: f32,
    pub cache: KvCacheId,
    /// Each token sees the entries of all runs that end with it or before it, or else those that the indexer selects.
    pub compressor: Option<Compressor>,
    pub indexer: Option<EntryIndexer>,
    pub output: Columns,
}

/// Makes an entry of each run of `ratio` tokens: in each channel, a softmax of the gates weighs the values. The entry is
/// normed, and rotated at its run's first position.
///
/// If the values are twice as wide as an entry, runs overlap: the softmax covers a run's second halves, and the first
/// halves of the run before it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Compressor {
    pub ratio: usize,
    /// An entry's.
    pub width: usize,
    pub values: Columns,
    pub gates: Columns,
    /// Added to the gates, with a row for each place in a run.
    pub position_bias: VectorId,
    pub norm: VectorId,
    /// Keeps each token's values and gates, in the window's pages. So whatever restores those restores an unfinished run.
    pub pending: KvCacheId,
    pub entries: KvCacheId,
}

/// An [`crate::Indexer`] whose keys are entries.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EntryIndexer {
    pub top_k: usize,
    pub queries: Columns,
    pub head_weights: Columns,
    pub keys: Compressor,
}

impl CompressedMqa {
    pub fn heads(&self) -> usize {
        self.queries.width / self.kv.width
    }

    pub fn compressors(&self) -> impl Iterator<Item = Compressor> + use<> {
        self.compressor.into_iter().chain(self.indexer.map(|indexer| indexer.keys))
    }

    /// How many tokens it needs from the window's pages, a token's own included.
    pub fn reach(&self) -> usize {
        self.compressors().map(|compressor| compressor.span()).fold(self.window, usize::max)
    }

    pub(crate) fn inputs(&self) -> Vec<Columns> {
        let compressed = self.compressors().flat_map(|compressor| [compressor.values, compressor.gates]);
        let indexed = self.indexer.iter().flat_map(|indexer| [indexer.queries, indexer.head_weights]);
        [self.queries, self.kv].into_iter().chain(compressed).chain(indexed).collect()
    }
}

impl Compressor {
    /// The tokens that an entry is made of.
    pub fn span(&self) -> usize {
        self.ratio * (self.values.width / self.width)
    }
}
