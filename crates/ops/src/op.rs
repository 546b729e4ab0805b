//! The operations. One that yields a rank's *partial sum* is always followed at once by the [`AddNorm`] or the
//! [`HyperConnection`] that completes it over the tensor-parallel group, and nothing else reads that sum.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::compressed::CompressedMqa;
use crate::program::{Columns, KvCacheId};
use crate::weights::{MatrixId, VectorId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Op {
    Embed(Embed),
    AddNorm(AddNorm),
    HyperConnection(HyperConnection),
    Norm(Norm),
    Linear(Linear),
    Gqa(Gqa),
    Mla(Mla),
    CompressedMqa(CompressedMqa),
    Mlp(Mlp),
    Experts(Experts),
}

impl Op {
    /// The activations that the operation reads.
    pub fn inputs(&self) -> Vec<Columns> {
        match self {
            Self::Embed(_) => Vec::new(),
            Self::AddNorm(op) => vec![op.partial, op.residual],
            Self::HyperConnection(op) => vec![op.partial, op.streams],
            Self::CompressedMqa(op) => op.inputs(),
            Self::Gqa(op) => vec![op.queries, op.keys, op.values],
            Self::Mla(op) => {
                let indexed = op.indexer().into_iter().flat_map(|it| [it.queries, it.key, it.head_weights]);
                [op.queries, op.latent].into_iter().chain(indexed).collect()
            }
            Self::Experts(op) => std::iter::once(op.input).chain(op.shared_output).collect(),
            Self::Norm(Norm { input, .. }) | Self::Linear(Linear { input, .. }) | Self::Mlp(Mlp { input, .. }) => {
                vec![*input]
            }
        }
    }

    /// The activation that the operation overwrites. A residual is updated too, but counts as an input.
    pub fn output(&self) -> Columns {
        match self {
            Self::Embed(op) => op.output,
            Self::AddNorm(op) => op.output,
            Self::HyperConnection(op) => op.output,
            Self::CompressedMqa(op) => op.output,
            Self::Norm(op) => op.output,
            Self::Linear(op) => op.output,
            Self::Gqa(op) => op.output,
            Self::Mla(op) => op.output,
            Self::Mlp(op) => op.output,
            Self::Experts(op) => op.output,
        }
    }

    /// Whether it completes a partial sum.
    pub fn is_all_reduce(&self) -> bool {
        matches!(self, Self::AddNorm(_) | Self::HyperConnection(_))
    }

    /// The cache that an attention reads its keys and values from.
    pub fn kv_cache(&self) -> Option<KvCacheId> {
        match self {
            Self::Gqa(Gqa { cache, .. }) | Self::Mla(Mla { cache, .. }) => Some(*cache),
            Self::CompressedMqa(op) => Some(op.cache),
            Self::Embed(_)
            | Self::AddNorm(_)
            | Self::HyperConnection(_)
            | Self::Norm(_)
            | Self::Linear(_)
            | Self::Mlp(_)
            | Self::Experts(_) => None,
        }
    }

    /// The weight matrices that the operation uses.
    pub fn matrices(&self) -> Vec<MatrixId> {
        match self {
            Self::Embed(op) => vec![op.table],
            Self::Linear(op) => vec![op.weight],
            Self::Mla(op) => vec![op.kv_b_proj],
            Self::Mlp(op) => vec![op.gate_up, op.down],
            Self::Experts(op) => vec![op.router, op.gate_up, op.down],
            Self::AddNorm(_) | Self::HyperConnection(_) | Self::Norm(_) | Self::Gqa(_) | Self::CompressedMqa(_) => {
                Vec::new()
            }
        }
    }
}

/// Each token's row of `table`, or zeros where another rank holds it: a partial sum.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Embed {
    pub table: MatrixId,
    /// The id of the table's first row.
    pub first_token: usize,
    pub output: Columns,
}

/// All-reduce, residual add and RMSNorm: `residual += scale * Σ_ranks partial`, then `output = rms_norm(residual) *
/// weight`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

/// mHC (manifold-constrained hyper-connections), DeepSeek-V4's residual of four streams. It all-reduces a branch into the
/// streams. From the new streams it then works out the weights of their sum, which is the output, and those by which the
/// next one will [mix](StreamUpdate::Mix).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HyperConnection {
    pub partial: Columns,
    pub update: StreamUpdate,
    /// Side by side.
    pub streams: Columns,
    /// [`Self::mixer_rows`] rows, each as wide as the streams. It is a vector so that it stays f32.
    pub mixer: VectorId,
    pub base: VectorId,
    pub scale: VectorId,
    /// No branch follows the last, so it needs only the weights of the sum.
    pub is_last: bool,
    pub norm_epsilon: f32,
    pub epsilon: f32,
    pub sinkhorn_iterations: usize,
    pub output: Columns,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamUpdate {
    /// Each stream starts as the branch.
    Start,
    /// The branch is added to each stream.
    Add,
    /// Stream `k` becomes `post[k] * branch + Σ_j comb[j][k] * stream[j]`.
    Mix,
}

impl HyperConnection {
    pub const STREAMS: usize = 4;

    /// Those for `pre`, the weights of the sum; then for `post` and for `comb`.
    pub const fn mixer_rows(is_last: bool) -> usize {
        Self::STREAMS * if is_last { 1 } else { 2 + Self::STREAMS }
    }
}

/// `output = rms_norm(input) * weight`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Norm {
    pub input: Columns,
    pub weight: VectorId,
    pub epsilon: f32,
    pub output: Columns,
}

/// A GEMM, `output = weight · input`; a partial sum when the weight is sharded by columns (row-parallel). Of such
/// shards, only the first has a bias that is not zero.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Linear {
    pub input: Columns,
    pub weight: MatrixId,
    /// Whether every tensor-parallel rank holds the whole weight.
    pub is_replicated: bool,
    pub output: Columns,
}

/// Causal GQA (grouped-query attention): applies any norm and then RoPE to queries and keys, appends keys and values to
/// the KV cache, and attends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gqa {
    pub queries: Columns,
    pub keys: Columns,
    pub values: Columns,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// RoPE turns this many of a head's first values, pairing element `i` with `i + rotary_dim / 2`.
    pub rotary_dim: usize,
    pub qk_norm: Option<QkNorm>,
    pub softmax_scale: f32,
    /// A sliding window: each token sees this many, itself included.
    pub window: Option<usize>,
    /// Each head's attention sink: one more logit in its softmax, which is not scaled and has no value.
    pub sinks: Option<VectorId>,
    pub cache: KvCacheId,
    pub output: Columns,
}

/// An RMSNorm of each head of the queries and of the keys.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct QkNorm {
    pub query_weight: VectorId,
    pub key_weight: VectorId,
    pub epsilon: f32,
}

/// DeepSeek's MLA (multi-head latent attention). The KV cache holds each token's normed latent and its key after RoPE,
/// which pairs element `2i` with `2i + 1`.
///
/// Under context parallelism a rank keeps one part of each page. It attends over that for its whole group's heads, and
/// each head's owner merges the results.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mla {
    /// For each head, `qk_nope_head_dim` values and then `qk_rope_head_dim`.
    pub queries: Columns,
    /// `kv_lora_rank` values, not yet normed, and then the `qk_rope_head_dim` of the key that all heads share.
    pub latent: Columns,
    pub latent_norm: VectorId,
    pub epsilon: f32,
    /// For each head, `qk_nope_head_dim` key rows (W_UK) and then `v_head_dim` value rows (W_UV), over the latent.
    pub kv_b_proj: MatrixId,
    pub heads: usize,
    pub qk_nope_head_dim: usize,
    pub qk_rope_head_dim: usize,
    pub v_head_dim: usize,
    pub kv_lora_rank: usize,
    pub softmax_scale: f32,
    pub sparse: Option<Sparse>,
    /// The ranks that divide each context.
    pub dcp: usize,
    pub cache: KvCacheId,
    pub output: Columns,
}

impl Mla {
    pub fn indexer(&self) -> Option<Indexer> {
        self.sparse?.indexer
    }
}

/// DSA (DeepSeek sparse attention): all of a token's heads attend to the same `top_k` tokens of its context.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sparse {
    pub top_k: usize,
    /// With none, the layer takes the selection of the last layer that had one.
    pub indexer: Option<Indexer>,
}

/// DSA's lightning indexer. It caches each token's key, after LayerNorm and RoPE, and selects the tokens with the highest
/// `Σ_heads weight * relu(query · key)`. Ties go to the earlier token. The paper's positive factors change no choice.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Indexer {
    /// Each head is as wide as the key.
    pub queries: Columns,
    pub key: Columns,
    /// One for each head.
    pub head_weights: Columns,
    pub key_norm: VectorId,
    pub key_bias: VectorId,
    /// RoPE turns a head's *first* values. It pairs `2i` with `2i + 1` if this is set, and else their two halves.
    pub interleaved: bool,
    pub cache: KvCacheId,
}

impl Indexer {
    /// The LayerNorm's, which no config states.
    pub const EPSILON: f32 = 1e-6;
}

/// `output = down · glu(gate · input, up · input)`: a partial sum, which may be [`Experts::shared_output`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mlp {
    pub input: Columns,
    /// All gate rows, then all up rows.
    pub gate_up: MatrixId,
    pub glu: Glu,
    pub down: MatrixId,
    pub output: Columns,
}

/// An MoE layer: the weighted sum of each token's top-k experts, each an [`Mlp`], and of the shared ones. It is a
/// partial sum.
///
/// Under data parallelism it is a collective, which even a rank with no rows must run. Each rank of a tensor-parallel
/// group dispatches a share of the group's rows, gets their whole sums back, and leaves zeros in the other rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experts {
    pub input: Columns,
    /// One row for each routed expert of the whole model.
    pub router: MatrixId,
    /// Added to the scores when experts are selected, but not to their routing weights.
    pub bias: Option<VectorId>,
    pub routing: Routing,
    /// Hash routing: each token id's `top_k` experts, which scores then only weigh.
    pub hash_table: Option<VectorId>,
    /// The routed experts that this rank holds, which come first in the matrices. The others add nothing here.
    pub local_experts: Range<usize>,
    /// How many shared experts follow the routed ones in the matrices. Every token takes them with weight one.
    pub shared: usize,
    /// The output of shared experts that are not in the matrices, but an [`Mlp`] just before: because they have another
    /// format, or under data parallelism, where their rows need not travel. There they are unsharded, and added to the
    /// rows that this rank dispatches.
    pub shared_output: Option<Columns>,
    /// For each expert, all gate rows and then all up rows.
    pub gate_up: MatrixId,
    pub glu: Glu,
    pub down: MatrixId,
    pub output: Columns,
}

/// The gated linear unit that joins an expert's gate and up projections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Glu {
    /// `silu(gate) * up`.
    Swiglu,
    /// GPT-OSS's: `gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` at most the limit and `up` within it.
    SwigluOai,
    /// DeepSeek-V4's: `silu(gate) * up`, limited likewise.
    SwigluClamped,
}

impl Glu {
    const OAI_ALPHA: f32 = 1.702;
    pub const OAI_LIMIT: f32 = 7.0;
    pub const CLAMPED_LIMIT: f32 = 10.0;

    /// The gate's limit, the factor in its sigmoid, and what is added to `up`.
    pub fn constants(self) -> [f32; 3] {
        match self {
            Self::Swiglu => [f32::INFINITY, 1.0, 0.0],
            Self::SwigluOai => [Self::OAI_LIMIT, Self::OAI_ALPHA, 1.0],
            Self::SwigluClamped => [Self::CLAMPED_LIMIT, 1.0, 0.0],
        }
    }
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
    /// Scores are `sqrt(softplus(logit))`, and the best biased ones win. A winner's weight is its share of the winners'
    /// unbiased scores, times `scale`.
    SqrtSoftplus { scale: f32 },
}
