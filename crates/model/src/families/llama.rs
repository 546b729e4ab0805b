//! Llama 2 and 3: GQA (grouped-query attention) and a SwiGLU MLP, each after an RMSNorm.

use octavo_checkpoint::Config;

use super::gqa::GqaConfig;
use super::{layers, refuse_bias_and_window};
use crate::Result;
use crate::builder::{Builder, BuiltRank, MlpWeights};
use crate::rope::RopeConfig;

pub(super) fn build(config: &Config, mut net: Builder<'_>) -> Result<BuiltRank> {
    refuse_bias_and_window(config)?;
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
