//! Llama 2 and 3: GQA (grouped-query attention) and a SwiGLU MLP, each after an RMSNorm.

use octavo_checkpoint::Config;
use octavo_ops::{Columns, Gqa, Op};

use super::layers;
use crate::Result;
use crate::builder::{Builder, BuiltRank, MlpWeights, ResidualBranch, Slice, head_range};
use crate::kv_scales::KvContents;
use crate::rope::RopeConfig;

pub(super) fn build(config: &Config, mut net: Builder<'_>) -> Result<BuiltRank> {
    let attention = GqaConfig::read(config)?;
    let rope_config = RopeConfig::read(config, attention.head_dim, 1e4)?;
    let width = config.size("intermediate_size")?;

    let mut branch = net.embed()?;
    for layer in layers(config)? {
        let x = net.add_norm(branch, &format!("{layer}.input_layernorm"))?;
        branch = attention.apply(&mut net, x, &format!("{layer}.self_attn"))?;
        let x = net.add_norm(branch, &format!("{layer}.post_attention_layernorm"))?;
        branch = net.mlp(x, MlpWeights::new(&format!("{layer}.mlp"), net.hidden, width))?;
    }
    let x = net.add_norm(branch, "model.norm")?;
    net.finish(x, 1.0, rope_config.rope)
}

/// The sizes of GQA, which Mixtral and Granite use too.
pub(super) struct GqaConfig {
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    pub(super) softmax_scale: f32,
}

impl GqaConfig {
    pub(super) fn read(config: &Config) -> Result<Self> {
        config.only("rope_interleaved", false)?;
        let hidden = config.size("hidden_size")?;
        let heads = config.count("num_attention_heads", 1..=hidden, None)?;
        let kv_heads = config.optional_size("num_key_value_heads")?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            let problem = format!("is {kv_heads}, which does not divide the {heads} attention heads");
            return Err(config.error("num_key_value_heads", problem).into());
        }
        let head_dim = config.optional_size("head_dim")?.unwrap_or(hidden / heads);
        Ok(Self { heads, kv_heads, head_dim, softmax_scale: (head_dim as f32).sqrt().recip() })
    }

    pub(super) fn apply(&self, net: &mut Builder<'_>, x: Columns, module: &str) -> Result<ResidualBranch> {
        let hidden = net.hidden;
        let head_dim = self.head_dim;
        let softmax_scale = self.softmax_scale;
        let own = head_range(&net.share(self.heads, "attention heads")?, head_dim);
        let own_kv = head_range(&net.share_or_repeat(self.kv_heads, "key-value heads")?, head_dim);
        let weight = |name, heads| Slice::linear(format!("{module}.{name}"), heads * head_dim, hidden);

        let q_proj = weight("q_proj", self.heads).rows(own.clone());
        let [k_proj, v_proj] = ["k_proj", "v_proj"].map(|name| weight(name, self.kv_heads).rows(own_kv.clone()));
        let [queries, keys, values] = net.project("qkv", x, [q_proj, k_proj, v_proj])?;

        let (heads, kv_heads) = (own.len() / head_dim, own_kv.len() / head_dim);
        let cache = net.kv_cache(module, KvContents::KeysAndValues, 2 * own_kv.len());
        let output = net.buffer("attended", own.len());
        net.push(Op::Gqa(Gqa { queries, keys, values, heads, kv_heads, head_dim, softmax_scale, cache, output }));
        net.row_parallel(output, Slice::linear(format!("{module}.o_proj"), hidden, self.heads * head_dim).cols(own))
    }
}
