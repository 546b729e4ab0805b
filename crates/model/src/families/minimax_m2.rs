//! MiniMax-M2: Mixtral with sigmoid routing, one norm over all heads' queries and one over their keys, and RoPE on half
//! of each head.

use octavo_checkpoint::Config;
use octavo_ops::{Routing, Scoring};

use super::gqa::{GqaConfig, NormSpan};
use super::mixtral::GATE_UP_DOWN;
use super::{MAX_LAYERS, gqa_decoder, layer_count, refuse_bias_and_window, softmax_routing};
use crate::Result;
use crate::builder::{Builder, BuiltRank, MlpWeights, MoeWeights};
use crate::rope::RopeConfig;

pub(super) fn build(config: &Config, mut net: Builder<'_>) -> Result<BuiltRank> {
    refuse_other_designs(config)?;
    let attention = GqaConfig { qk_norm: Some(NormSpan::AllHeads), ..GqaConfig::read(config)? };
    let rope_config = RopeConfig::read_partial(config, attention.head_dim, 5e6)?;
    let attention = attention.with_partial(&rope_config);
    let scoring = Scoring::GroupedSigmoid { groups: 1, kept_groups: 1, normalise: true, scale: 1.0 };
    let routing = Routing { scoring, ..softmax_routing(config, "num_local_experts")? };
    let hidden = net.hidden;
    let width = config.size("intermediate_size")?;
    let moe = |module: String| {
        let expert = |index| MlpWeights::named(&format!("{module}.experts.{index}"), GATE_UP_DOWN, hidden, width);
        let bias = Some(format!("{module}.e_score_correction_bias"));
        MoeWeights { bias, ..MoeWeights::new(routing, format!("{module}.gate"), hidden, expert) }
    };

    let x = gqa_decoder(config, &mut net, &attention, |net, x, layer, _| {
        net.experts(x, moe(format!("{layer}.block_sparse_moe")))
    })?;
    for index in 0..config.count("num_mtp_modules", 0..=MAX_LAYERS, Some(0))? {
        net.skip(format!("model.layers.{}", layer_count(config)? + index));
    }
    net.finish(x, 1.0, rope_config.rope)
}

/// The config has keys for the designs of MiniMax's other models.
fn refuse_other_designs(config: &Config) -> Result<()> {
    refuse_bias_and_window(config)?;
    config.only("use_qk_norm", true)?;
    config.only("qk_norm_type", "per_layer")?;
    config.only("scoring_func", "sigmoid")?;
    config.only("use_routing_bias", true)?;
    config.only("shared_intermediate_size", 0)?;
    if config.optional::<Vec<usize>>("attn_type_list")?.iter().flatten().any(|&kind| kind != 1) {
        return Err(config.error("attn_type_list", "has linear attention, but only 1, for softmax, is served").into());
    }
    Ok(())
}
