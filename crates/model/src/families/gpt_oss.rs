//! GPT-OSS (arXiv:2508.10925): GQA with sinks, over a sliding window in every other layer; experts with a clamped
//! SwiGLU; and a bias on every projection.

use octavo_checkpoint::Config;
use octavo_ops::Glu;

use super::gqa::GqaConfig;
use super::{layer_count, layers, softmax_routing};
use crate::Result;
use crate::builder::{Builder, BuiltRank, MlpWeights, MoeWeights, Slice};
use crate::rope::RopeConfig;

pub(super) fn build(config: &Config, mut net: Builder<'_>) -> Result<BuiltRank> {
    config.only("swiglu_limit", Glu::OAI_LIMIT as u32)?;
    let not_mxfp4 =
        || config.error("quantization_config", "is missing, but GPT-OSS is served only in mxfp4, as published");
    config.section("quantization_config")?.ok_or_else(not_mxfp4)?.only("quant_method", "mxfp4")?;
    let bias = config.optional("attention_bias")?.unwrap_or(true);
    let attention = GqaConfig { qkv_bias: bias, output_bias: bias, has_sinks: true, ..GqaConfig::read(config)? };
    let rope_config = RopeConfig::read(config, attention.head_dim, 1.5e5)?;
    let routing = softmax_routing(config, "num_local_experts")?;
    let hidden = net.hidden;
    let width = config.size("intermediate_size")?;
    let moe = |module: String| {
        let expert = |index| {
            let weight = |name, rows, cols| {
                Slice::stacked(format!("{module}.experts.{name}"), [routing.experts, rows, cols], index).with_bias(true)
            };
            let [gate, up] = weight("gate_up_proj", 2 * width, hidden).deinterleaved();
            MlpWeights { gate, up, down: weight("down_proj", hidden, width) }
        };
        let moe = MoeWeights::new(routing, format!("{module}.router"), hidden, expert);
        MoeWeights { router: moe.router.with_bias(true), glu: Glu::SwigluOai, ..moe }
    };

    let mut branch = net.embed()?;
    for (layer, window) in layers(config)?.zip(windows(config)?) {
        let x = net.add_norm(branch, &format!("{layer}.input_layernorm"))?;
        branch = GqaConfig { window, ..attention }.apply(&mut net, x, &format!("{layer}.self_attn"))?;
        let x = net.add_norm(branch, &format!("{layer}.post_attention_layernorm"))?;
        branch = net.experts(x, moe(format!("{layer}.mlp")))?;
    }
    let x = net.add_norm(branch, "model.norm")?;
    net.finish(x, 1.0, rope_config.rope)
}

/// Each layer's sliding window, if it has one.
fn windows(config: &Config) -> Result<Vec<Option<usize>>> {
    const KINDS: [&str; 2] = ["sliding_attention", "full_attention"];
    let count = layer_count(config)?;
    let alternating = || (0..count).map(|index| KINDS[index % 2].into()).collect();
    let kinds: Vec<String> = config.optional("layer_types")?.unwrap_or_else(alternating);
    if kinds.len() < count || kinds.iter().any(|kind| !KINDS.contains(&kind.as_str())) {
        let problem = format!("must say {} for each of the {count} layers", KINDS.join(" or "));
        return Err(config.error("layer_types", problem).into());
    }
    let window = config.size("sliding_window")?;
    Ok(kinds.iter().map(|kind| (kind == KINDS[0]).then_some(window)).collect())
}
