//! The operations. One that yields a rank's *partial sum* is always followed at once by the [`AddNorm`] that
//! completes it, and nothing else reads that sum.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::program::{Columns, KvCacheId};
use crate::weights::{MatrixId, VectorId};

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Embed(Embed),
    AddNorm(AddNorm),
    Norm(Norm),
    Linear(Linear),
    Gqa(Gqa),
    Mla(Mla),
    Mlp(Mlp),
    Experts(Experts),
}

/// Each token's row of `table`, or zeros where another rank holds it: a partial sum.
#[derive(Clone, Debug, PartialEq)]
pub struct Embed {
    pub table: MatrixId,
    /// The id of the table's first row.
    pub first_token: usize,
    pub output: Columns,
}

/// Reduce, add and norm: `residual += scale * Σ_ranks partial`, then `output = rms_norm(residual) * weight`.
#[derive(Clone, Debug, PartialEq)]
pub struct AddNorm {
    pub partial: Columns,
    pub scale: f32,
    pub residual: Columns,
    /// The residual starts here, from zero.
    pub starts_residual: bool,
    pub weight: VectorId,
    pub epsilon: f32,
    pub output: Columns,
}

/// `output = rms_norm(input) * weight`.
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    pub input: Columns,
    pub weight: VectorId,
    pub epsilon: f32,
    pub output: Columns,
}

/// `output = weight · input`; a partial sum when the weight is cut by columns.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    pub input: Columns,
    pub weight: MatrixId,
    pub output: Columns,
}

/// Causal grouped-query attention: rotates queries and keys (element `i` pairs with `i + head_dim / 2`), stores keys
/// and values in the cache, and attends.
#[derive(Clone, Debug, PartialEq)]
pub struct Gqa {
    pub queries: Columns,
    pub keys: Columns,
    pub values: Columns,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub softmax_scale: f32,
    pub cache: KvCacheId,
    pub output: Columns,
}

/// DeepSeek's multi-head latent attention. The cache holds each token's normed latent and rotated key; rotation pairs
/// element `2i` with `2i + 1`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mla {
    /// For each head, `qk_nope_head_dim` values and then `qk_rope_head_dim`.
    pub queries: Columns,
    /// `kv_lora_rank` values, not yet normed, and then the `qk_rope_head_dim` of the key that all heads share.
    pub latent: Columns,
    pub latent_norm: VectorId,
    pub epsilon: f32,
    /// `kv_b_proj`: for each head, `qk_nope_head_dim` key rows and then `v_head_dim` value rows, over the latent.
    pub kv_b_proj: MatrixId,
    pub heads: usize,
    pub qk_nope_head_dim: usize,
    pub qk_rope_head_dim: usize,
    pub v_head_dim: usize,
    pub kv_lora_rank: usize,
    pub softmax_scale: f32,
    pub cache: KvCacheId,
    pub output: Columns,
}

/// `output = down · (silu(gate · input) * (up · input))`: a partial sum.
#[derive(Clone, Debug, PartialEq)]
pub struct Mlp {
    pub input: Columns,
    /// All gate rows, then all up rows.
    pub gate_up: MatrixId,
    pub down: MatrixId,
    pub output: Columns,
}

/// The weighted sum of each token's chosen experts, each an [`Mlp`], and of the shared ones: a partial sum.
#[derive(Clone, Debug, PartialEq)]
pub struct Experts {
    pub input: Columns,
    /// One row for each routed expert of the whole model.
    pub router: MatrixId,
    /// Added to the scores for the choice alone.
    pub bias: Option<VectorId>,
    pub routing: Routing,
    /// The routed experts that this rank holds, which are the matrices' first groups. The others add nothing here.
    pub local_experts: Range<usize>,
    /// Further groups, which every token takes with weight one.
    pub shared: usize,
    /// In each group, all gate rows and then all up rows.
    pub gate_up: MatrixId,
    pub down: MatrixId,
    pub output: Columns,
}

/// How router logits become experts and weights, all in f32. Ties go to the lower id.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routing {
    pub experts: usize,
    pub top_k: usize,
    pub scoring: Scoring,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scoring {
    /// The largest logits win, and a softmax over the winners weighs them.
    Softmax,
    /// Scores are sigmoids. Groups of consecutive experts are ranked by their two best biased scores, and the best
    /// biased scores in the kept groups win. A winner's weight is its unbiased score, divided by the winners' sum if
    /// `normalise`, times `scale`.
    GroupedSigmoid { groups: usize, kept_groups: usize, normalise: bool, scale: f32 },
}
