//! The operations that models are written in, and their plain reference.

mod compressed;
mod host_layout;
mod kv_spec;
mod mesh;
mod op;
mod packed_pages;
mod program;
pub mod reference;
mod weights;

pub use compressed::{CompressedMqa, Compressor, EntryIndexer};
pub use host_layout::HostLayout;
pub use kv_spec::KvSpec;
pub use mesh::{Mesh, Rank};
pub use op::{
    AddNorm, Embed, Experts, Glu, Gqa, HyperConnection, Indexer, Linear, Mla, Mlp, Norm, Op, QkNorm, Routing, Scoring,
    Sparse, StreamUpdate,
};
pub use packed_pages::{PackedPages, PagePlace};
pub use program::{BufferId, Columns, Draft, KvCacheId, LmHead, Program, Rope};
pub use weights::{Format, KvScales, Matrix, MatrixId, SCALE_BLOCK, VectorId, WeightError, WeightSource};
