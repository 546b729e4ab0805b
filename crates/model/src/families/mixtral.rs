//! Mixtral: Llama with each MLP replaced by a mixture of experts.

use octavo_checkpoint::Config;

use super::gqa::GqaConfig;
use super::{gqa_decoder, refuse_bias_and_window, softmax_routing};
use crate::Result;
use crate::builder::{Builder, BuiltRank, MlpWeights, MoeWeights};
use crate::rope::RopeConfig;

pub(super) const GATE_UP_DOWN: [&str; 3] = ["w1", "w3", "w2"];

pub(super) fn build(config: &Config, mut net: Builder<'_>) -> Result<BuiltRank> {
    refuse_bias_and_window(config)?;
    let attention = GqaConfig::read(config)?;
    let rope_config = RopeConfig::read(config, attention.head_dim, 1e6)?;
    let routing = softmax_routing(config, "num_local_experts")?;
    let hidden = net.hidden;
    let width = config.size("intermediate_size")?;
    let moe = |module: String| {
        let expert = |index| MlpWeights::named(&format!("{module}.experts.{index}"), GATE_UP_DOWN, hidden, width);
        MoeWeights::new(routing, format!("{module}.gate"), hidden, expert)
    };

    let x = gqa_decoder(config, &mut net, &attention, |net, x, layer, _| {
        net.experts(x, moe(format!("{layer}.block_sparse_moe")))
    })?;
    net.finish(x, 1.0, rope_config.rope)
}
