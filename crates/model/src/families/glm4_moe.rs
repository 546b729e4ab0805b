//! GLM-4.5 to 4.7 (arXiv:2508.06471): DeepSeek-V3's experts and MTP, after GQA that has biases, a norm on each head's
//! queries and keys, and RoPE on half of each head.

use octavo_checkpoint::Config;

use super::deepseek_moe::DeepSeekMoe;
use super::gqa::{GqaConfig, NormSpan};
use super::refuse_window;
use crate::Result;
use crate::builder::{Builder, BuiltRank};
use crate::rope::RopeConfig;

pub(super) fn build(config: &Config, net: Builder<'_>) -> Result<BuiltRank> {
    refuse_window(config)?;
    let attention = GqaConfig {
        qkv_bias: config.optional("attention_bias")?.unwrap_or(false),
        qk_norm: config.optional("use_qk_norm")?.unwrap_or(false).then_some(NormSpan::EachHead),
        ..GqaConfig::read(config)?
    };
    let rope_config = RopeConfig::read_partial(config, attention.head_dim, 1e4)?;
    let attention = attention.with_partial(&rope_config);
    DeepSeekMoe::read(config, &|net, x, module, _| attention.apply(net, x, module))?.build(net, rope_config.rope)
}
