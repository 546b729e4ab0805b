//! Qwen3 and Qwen3-MoE (arXiv:2505.09388): Llama with a norm on each head's queries and keys, and in the MoE models
//! with fine-grained experts, none of them shared.

use octavo_checkpoint::Config;
use octavo_ops::Columns;

use super::gqa::{GqaConfig, NormSpan};
use super::{MAX_LAYERS, gqa_decoder, softmax_routing};
use crate::Result;
use crate::builder::{Builder, BuiltRank, MlpWeights, MoeWeights, ResidualBranch};
use crate::rope::RopeConfig;

pub(super) fn build(config: &Config, net: Builder<'_>) -> Result<BuiltRank> {
    decoder(config, net, |net, x, module, _| dense_mlp(config, net, x, module))
}

pub(super) fn build_moe(config: &Config, net: Builder<'_>) -> Result<BuiltRank> {
    // Unlike the keys that `only` checks, this one is false when it is absent.
    config.required::<bool>("norm_topk_prob")?;
    config.only("norm_topk_prob", true)?;
    config.only("shared_expert_intermediate_size", 0)?;
    let experts_key =
        if config.optional_size("num_local_experts")?.is_some() { "num_local_experts" } else { "num_experts" };
    let routing = softmax_routing(config, experts_key)?;
    let sparse_step = config.count("decoder_sparse_step", 1..=MAX_LAYERS, Some(1))?;
    let dense_layers: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    let width = config.size("moe_intermediate_size")?;
    let hidden = net.hidden;

    decoder(config, net, |net, x, module, index| {
        if dense_layers.contains(&index) || !(index + 1).is_multiple_of(sparse_step) {
            return dense_mlp(config, net, x, module);
        }
        let expert = |index| MlpWeights::new(&format!("{module}.experts.{index}"), hidden, width);
        net.experts(x, MoeWeights::new(routing, format!("{module}.gate"), hidden, expert))
    })
}

fn dense_mlp(config: &Config, net: &mut Builder<'_>, x: Columns, module: &str) -> Result<ResidualBranch> {
    net.mlp(x, MlpWeights::new(module, net.hidden, config.size("intermediate_size")?))
}

/// `feed_forward` gets its input, its module and its layer's index.
fn decoder(
    config: &Config,
    mut net: Builder<'_>,
    feed_forward: impl Fn(&mut Builder<'_>, Columns, &str, usize) -> Result<ResidualBranch>,
) -> Result<BuiltRank> {
    config.only("use_sliding_window", false)?;
    config.only("use_qk_norm", true)?;
    let bias = config.optional("attention_bias")?.unwrap_or(false);
    let attention =
        GqaConfig { qk_norm: Some(NormSpan::EachHead), qkv_bias: bias, output_bias: bias, ..GqaConfig::read(config)? };
    let rope_config = RopeConfig::read(config, attention.head_dim, 1e4)?;

    let x = gqa_decoder(config, &mut net, &attention, |net, x, layer, index| {
        feed_forward(net, x, &format!("{layer}.mlp"), index)
    })?;
    net.finish(x, 1.0, rope_config.rope)
}
