//! DeepSeek-V3 and R1 (arXiv:2412.19437): MLA (multi-head latent attention) in the layers of `deepseek_moe`.

use octavo_checkpoint::Config;
use octavo_ops::{Columns, Mla, Op};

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
    DeepSeekMoe::read(config, &|net, x, module| attention.apply(net, x, module))?.build(net, rope)
}

struct MlaConfig {
    heads: usize,
    /// The width that queries are compressed to, if they are.
    q_lora_rank: Option<usize>,
    kv_lora_rank: usize,
    qk_nope_head_dim: usize,
    qk_rope_head_dim: usize,
    v_head_dim: usize,
    rope_config: RopeConfig,
}

impl MlaConfig {
    /// Every rank compresses the queries and keys alike, and expands them for its own heads.
    fn apply(&self, net: &mut Builder<'_>, x: Columns, module: &str) -> Result<ResidualBranch> {
        let Self { heads, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim, .. } = *self;
        let hidden = net.hidden;
        let own = net.share(heads, "attention heads")?;
        let weight = |name, rows, cols| Slice::linear(format!("{module}.{name}"), rows, cols);
        let by_heads = |name, width, cols| weight(name, heads * width, cols).rows(head_range(&own, width));

        let query_dim = qk_nope_head_dim + qk_rope_head_dim;
        let kv_a_proj = weight("kv_a_proj_with_mqa", kv_lora_rank + qk_rope_head_dim, hidden);
        let [queries, latent] = match self.q_lora_rank {
            None => net.project("compressed", x, [by_heads("q_proj", query_dim, hidden), kv_a_proj])?,
            Some(rank) => {
                let [compressed, latent] =
                    net.project("compressed", x, [weight("q_a_proj", rank, hidden), kv_a_proj])?;
                let normed = net.norm("normed queries", compressed, &format!("{module}.q_a_layernorm"))?;
                let [queries] = net.project("queries", normed, [by_heads("q_b_proj", query_dim, rank)])?;
                [queries, latent]
            }
        };

        let output = net.buffer("attended", own.len() * v_head_dim);
        let op = Mla {
            queries,
            latent,
            latent_norm: net.vector(&format!("{module}.kv_a_layernorm.weight"), kv_lora_rank)?,
            epsilon: net.epsilon,
            kv_b_proj: net.matrix(1, &[by_heads("kv_b_proj", qk_nope_head_dim + v_head_dim, kv_lora_rank)])?,
            heads: own.len(),
            qk_nope_head_dim,
            qk_rope_head_dim,
            v_head_dim,
            kv_lora_rank,
            softmax_scale: (self.rope_config.head_gain.powi(2) / (query_dim as f64).sqrt()) as f32,
            cache: net.kv_cache(module, KvContents::Latents, kv_lora_rank + qk_rope_head_dim),
            output,
        };
        net.push(Op::Mla(op));
        net.row_parallel(output, weight("o_proj", hidden, heads * v_head_dim).cols(head_range(&own, v_head_dim)))
    }

    fn read(config: &Config) -> Result<Self> {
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
