//! DeepSeek-V3 and R1 (arXiv:2412.19437): MLA (multi-head latent attention) in the layers of `deepseek_moe`.

use octavo_checkpoint::Config;
use octavo_ops::{Columns, Mla, Op, Sparse};

use super::deepseek_moe::DeepSeekMoe;
use super::refuse_bias_and_window;
use crate::Result;
use crate::builder::{Builder, BuiltRank, ResidualBranch, Slice, head_range};
use crate::kv_scales::KvContents;
use crate::rope::RopeConfig;

pub(super) fn build(config: &Config, net: Builder<'_>) -> Result<BuiltRank> {
    refuse_bias_and_window(config)?;
    let attention = MlaConfig::read(config)?;
    let rope = attention.rope_config.rope.clone();
    DeepSeekMoe::read(config, &|net, x, module, _| attention.apply(net, x, module))?.build(net, rope)
}

pub(super) struct MlaConfig {
    heads: usize,
    /// The width that queries are compressed to, if they are.
    q_lora_rank: Option<usize>,
    kv_lora_rank: usize,
    qk_nope_head_dim: usize,
    pub(super) qk_rope_head_dim: usize,
    v_head_dim: usize,
    pub(super) rope_config: RopeConfig,
}

impl MlaConfig {
    /// Every rank compresses the queries and keys alike, and expands them for its own heads.
    fn apply(&self, net: &mut Builder<'_>, x: Columns, module: &str) -> Result<ResidualBranch> {
        let projected = self.project(net, x, module)?;
        self.attend(net, module, projected, None)
    }

    /// The queries and the latent.
    pub(super) fn project(&self, net: &mut Builder<'_>, x: Columns, module: &str) -> Result<[Columns; 2]> {
        let kv_a_proj = self.kv_a_proj(net, module);
        let Some(rank) = self.q_lora_rank else {
            return net.project("compressed", x, [self.queries(net, format!("{module}.q_proj"), x.width)?, kv_a_proj]);
        };
        let q_a_proj = Slice::linear(format!("{module}.q_a_proj"), rank, x.width);
        let [compressed, latent] = net.project("compressed", x, [q_a_proj, kv_a_proj])?;
        let normed = net.norm("normed queries", compressed, &format!("{module}.q_a_layernorm"))?;
        let [queries] = net.project("queries", normed, [self.queries(net, format!("{module}.q_b_proj"), rank)?])?;
        Ok([queries, latent])
    }

    pub(super) fn kv_a_proj(&self, net: &Builder<'_>, module: &str) -> Slice {
        Slice::linear(format!("{module}.kv_a_proj_with_mqa"), self.kv_lora_rank + self.qk_rope_head_dim, net.hidden)
    }

    /// The rows of a projection that make this rank's queries.
    pub(super) fn queries(&self, net: &Builder<'_>, name: String, cols: usize) -> Result<Slice> {
        self.own_heads(net, name, self.qk_nope_head_dim + self.qk_rope_head_dim, cols)
    }

    fn own_heads(&self, net: &Builder<'_>, name: String, head_rows: usize, cols: usize) -> Result<Slice> {
        let own = net.share(self.heads, "attention heads")?;
        Ok(Slice::linear(name, self.heads * head_rows, cols).rows(head_range(&own, head_rows)))
    }

    pub(super) fn attend(
        &self,
        net: &mut Builder<'_>,
        module: &str,
        [queries, latent]: [Columns; 2],
        sparse: Option<Sparse>,
    ) -> Result<ResidualBranch> {
        let Self { heads, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim, .. } = *self;
        let own = net.share(heads, "attention heads")?;
        let kv_b_proj =
            self.own_heads(net, format!("{module}.kv_b_proj"), qk_nope_head_dim + v_head_dim, kv_lora_rank)?;
        let query_dim = qk_nope_head_dim + qk_rope_head_dim;
        let output = net.buffer("attended", own.len() * v_head_dim);
        let op = Mla {
            queries,
            latent,
            latent_norm: net.vector(&format!("{module}.kv_a_layernorm.weight"), kv_lora_rank)?,
            epsilon: net.epsilon,
            kv_b_proj: net.matrix(1, &[kv_b_proj])?,
            heads: own.len(),
            qk_nope_head_dim,
            qk_rope_head_dim,
            v_head_dim,
            kv_lora_rank,
            softmax_scale: (self.rope_config.head_gain.powi(2) / (query_dim as f64).sqrt()) as f32,
            sparse,
            dcp: net.layout.mesh.dcp,
            cache: net.kv_cache(module, KvContents::Latents, kv_lora_rank + qk_rope_head_dim),
            output,
        };
        net.push(Op::Mla(op));
        let o_proj = Slice::linear(format!("{module}.o_proj"), net.hidden, heads * v_head_dim);
        net.row_parallel(output, o_proj.cols(head_range(&own, v_head_dim)))
    }

    pub(super) fn read(config: &Config) -> Result<Self> {
        config.only("rope_interleave", true)?;
        let qk_rope_head_dim = config.size("qk_rope_head_dim")?;
        Ok(Self {
            heads: config.size("num_attention_heads")?,
            q_lora_rank: config.optional_size("q_lora_rank")?,
            kv_lora_rank: config.size("kv_lora_rank")?,
            qk_nope_head_dim: config.size("qk_nope_head_dim")?,
            qk_rope_head_dim,
            v_head_dim: config.size("v_head_dim")?,
            rope_config: RopeConfig::read(config, qk_rope_head_dim, 1e4)?,
        })
    }
}
