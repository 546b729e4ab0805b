//! Mixtral: Llama with each MLP replaced by a mixture of experts.

use octavo_checkpoint::Config;

use super::llama::Attention;
use super::{layers, softmax_routing};
use crate::Result;
use crate::builder::{Builder, Built, Mixture, MlpWeights};
use crate::rope::Rotary;

const GATE_UP_DOWN: [&str; 3] = ["w1", "w3", "w2"];

pub(super) fn build(config: &Config, mut net: Builder<'_>) -> Result<Built> {
    let attention = Attention::read(config)?;
    let rotary = Rotary::read(config, attention.head_dim, 1e6)?;
    let (routing, hidden, width) = (softmax_routing(config)?, net.hidden, config.size("intermediate_size")?);
    let mixture = |module: String| {
        let expert = |index| MlpWeights::named(&format!("{module}.experts.{index}"), GATE_UP_DOWN, hidden, width);
        let routed = (0..routing.experts).map(expert).collect();
        Mixture { routing, router: format!("{module}.gate"), bias: None, routed, shared: Vec::new() }
    };

    let mut branch = net.embed()?;
    for layer in layers(config)? {
        let x = net.add_norm(branch, &format!("{layer}.input_layernorm"))?;
        branch = attention.apply(&mut net, x, &format!("{layer}.self_attn"))?;
        let x = net.add_norm(branch, &format!("{layer}.post_attention_layernorm"))?;
        branch = net.experts(x, mixture(format!("{layer}.block_sparse_moe")))?;
    }
    let x = net.add_norm(branch, "model.norm")?;
    net.finish(x, 1.0, rotary.rope)
}
