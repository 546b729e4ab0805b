//! Mixtral: Llama with each MLP replaced by a mixture of experts.

use octavo_checkpoint::Config;

use super::llama::GqaConfig;
use super::{layers, softmax_routing};
use crate::Result;
use crate::builder::{Builder, BuiltRank, MlpWeights, MoeWeights};
use crate::rope::RopeConfig;

const GATE_UP_DOWN: [&str; 3] = ["w1", "w3", "w2"];

pub(super) fn build(config: &Config, mut net: Builder<'_>) -> Result<BuiltRank> {
    let attention = GqaConfig::read(config)?;
    let rope_config = RopeConfig::read(config, attention.head_dim, 1e6)?;
    let routing = softmax_routing(config)?;
    let hidden = net.hidden;
    let width = config.size("intermediate_size")?;
    let moe = |module: String| {
        let expert = |index| MlpWeights::named(&format!("{module}.experts.{index}"), GATE_UP_DOWN, hidden, width);
        let routed = (0..routing.experts).map(expert).collect();
        MoeWeights { routing, router: format!("{module}.gate"), bias: None, routed, shared: None }
    };

    let mut branch = net.embed()?;
    for layer in layers(config)? {
        let x = net.add_norm(branch, &format!("{layer}.input_layernorm"))?;
        branch = attention.apply(&mut net, x, &format!("{layer}.self_attn"))?;
        let x = net.add_norm(branch, &format!("{layer}.post_attention_layernorm"))?;
        branch = net.experts(x, moe(format!("{layer}.block_sparse_moe")))?;
    }
    let x = net.add_norm(branch, "model.norm")?;
    net.finish(x, 1.0, rope_config.rope)
}
