//! GraniteMoe: Mixtral with four multipliers, and all of a layer's experts in two tensors.

use octavo_checkpoint::Config;

use super::gqa::GqaConfig;
use super::{layers, refuse_bias_and_window, softmax_routing};
use crate::Result;
use crate::builder::{Builder, BuiltRank, MlpWeights, MoeWeights, Slice};
use crate::rope::RopeConfig;

pub(super) fn build(config: &Config, mut net: Builder<'_>) -> Result<BuiltRank> {
    refuse_bias_and_window(config)?;
    let multiplier = |key| config.positive(key, Some(1.0)).map(|value| value as f32);
    let attention = GqaConfig { softmax_scale: multiplier("attention_multiplier")?, ..GqaConfig::read(config)? };
    let residual_multiplier = multiplier("residual_multiplier")?;
    let rope_config = RopeConfig::read(config, attention.head_dim, 1e4)?;
    let routing = softmax_routing(config, "num_local_experts")?;
    let hidden = net.hidden;
    let width = config.size("intermediate_size")?;
    let moe = |module: String| {
        let expert = |index| {
            let input = Slice::stacked(format!("{module}.input_linear"), [routing.experts, 2 * width, hidden], index);
            let down = Slice::stacked(format!("{module}.output_linear"), [routing.experts, hidden, width], index);
            MlpWeights { gate: input.clone().rows(0..width), up: input.rows(width..2 * width), down }
        };
        MoeWeights::new(routing, format!("{module}.router.layer"), hidden, expert)
    };

    let mut branch = net.embed()?.times(multiplier("embedding_multiplier")?);
    for layer in layers(config)? {
        let x = net.add_norm(branch, &format!("{layer}.input_layernorm"))?;
        branch = attention.apply(&mut net, x, &format!("{layer}.self_attn"))?.times(residual_multiplier);
        let x = net.add_norm(branch, &format!("{layer}.post_attention_layernorm"))?;
        branch = net.experts(x, moe(format!("{layer}.block_sparse_moe")))?.times(residual_multiplier);
    }
    let x = net.add_norm(branch, "model.norm")?;
    net.finish(x, multiplier("logits_scaling")?.recip(), rope_config.rope)
}
