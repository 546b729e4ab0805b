//! Llama 2 and 3: grouped-query attention and a gated MLP, each after an RMS norm.

use octavo_checkpoint::Config;
use octavo_ops::{Columns, Gqa, Op};

use super::layers;
use crate::Result;
use crate::builder::{Builder, Built, MlpWeights, Partial, Slice, spread};
use crate::rope::Rotary;

pub(super) fn build(config: &Config, mut net: Builder<'_>) -> Result<Built> {
    let attention = Attention::read(config)?;
    let rotary = Rotary::read(config, attention.head_dim, 1e4)?;
    let width = config.size("intermediate_size")?;

    let mut branch = net.embed()?;
    for layer in layers(config)? {
        let x = net.add_norm(branch, &format!("{layer}.input_layernorm"))?;
        branch = attention.apply(&mut net, x, &format!("{layer}.self_attn"))?;
        let x = net.add_norm(branch, &format!("{layer}.post_attention_layernorm"))?;
        branch = net.mlp(x, MlpWeights::new(&format!("{layer}.mlp"), net.hidden, width))?;
    }
    let x = net.add_norm(branch, "model.norm")?;
    net.finish(x, 1.0, rotary.rope)
}

/// Grouped-query attention, which Mixtral and Granite use too.
pub(super) struct Attention {
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    pub(super) softmax_scale: f32,
}

impl Attention {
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

    pub(super) fn apply(&self, net: &mut Builder<'_>, x: Columns, module: &str) -> Result<Partial> {
        let (hidden, head_dim, softmax_scale) = (net.hidden, self.head_dim, self.softmax_scale);
        let own = spread(&net.share(self.heads, "attention heads")?, head_dim);
        let own_kv = spread(&net.share_or_repeat(self.kv_heads, "key-value heads")?, head_dim);
        let weight = |name, heads| Slice::linear(format!("{module}.{name}"), heads * head_dim, hidden);

        let q_proj = weight("q_proj", self.heads).rows(own.clone());
        let [k_proj, v_proj] = ["k_proj", "v_proj"].map(|name| weight(name, self.kv_heads).rows(own_kv.clone()));
        let [queries, keys, values] = net.project("qkv", x, [q_proj, k_proj, v_proj])?;

        let (heads, kv_heads) = (own.len() / head_dim, own_kv.len() / head_dim);
        let (cache, output) = (net.cache(2 * own_kv.len()), net.buffer("attended", own.len()));
        net.push(Op::Gqa(Gqa { queries, keys, values, heads, kv_heads, head_dim, softmax_scale, cache, output }));
        net.project_back(output, Slice::linear(format!("{module}.o_proj"), hidden, self.heads * head_dim).cols(own))
    }
}
