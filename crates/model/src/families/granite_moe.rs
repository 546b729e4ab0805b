//! GraniteMoe: Mixtral with four multipliers, and all of a layer's experts in two tensors.

use octavo_checkpoint::Config;

use super::llama::Attention;
use super::{layers, softmax_routing};
use crate::Result;
use crate::builder::{Builder, Built, Mixture, MlpWeights, Slice};
use crate::rope::Rotary;

pub(super) fn build(config: &Config, mut net: Builder<'_>) -> Result<Built> {
    let multiplier = |key| config.positive(key, Some(1.0)).map(|value| value as f32);
    let attention = Attention { softmax_scale: multiplier("attention_multiplier")?, ..Attention::read(config)? };
    let residual_multiplier = multiplier("residual_multiplier")?;
    let rotary = Rotary::read(config, attention.head_dim, 1e4)?;
    let (routing, hidden, width) = (softmax_routing(config)?, net.hidden, config.size("intermediate_size")?);
    let mixture = |module: String| {
        let expert = |index| {
            let input = Slice::stacked(format!("{module}.input_linear"), [routing.experts, 2 * width, hidden], index);
            let down = Slice::stacked(format!("{module}.output_linear"), [routing.experts, hidden, width], index);
            MlpWeights { gate: input.clone().rows(0..width), up: input.rows(width..2 * width), down }
        };
        let routed = (0..routing.experts).map(expert).collect();
        Mixture { routing, router: format!("{module}.router.layer"), bias: None, routed, shared: Vec::new() }
    };

    let mut branch = net.embed()?.times(multiplier("embedding_multiplier")?);
    for layer in layers(config)? {
        let x = net.add_norm(branch, &format!("{layer}.input_layernorm"))?;
        branch = attention.apply(&mut net, x, &format!("{layer}.self_attn"))?.times(residual_multiplier);
        let x = net.add_norm(branch, &format!("{layer}.post_attention_layernorm"))?;
        branch = net.experts(x, mixture(format!("{layer}.block_sparse_moe")))?.times(residual_multiplier);
    }
    let x = net.add_norm(branch, "model.norm")?;
    net.finish(x, multiplier("logits_scaling")?.recip(), rotary.rope)
}
