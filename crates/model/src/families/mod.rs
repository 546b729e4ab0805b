//! The models that are served, a file each. `gqa`, `deepseek_moe` and `compressed_attention` are parts of them.

mod compressed_attention;
mod deepseek_moe;
mod deepseek_v3;
mod deepseek_v32;
mod deepseek_v4;
mod glm4_moe;
mod gpt_oss;
mod gqa;
mod granite_moe;
mod kimi_k25;
mod llama;
mod minimax_m2;
mod mixtral;
mod qwen3;

use octavo_checkpoint::Config;
use octavo_ops::{Columns, Routing, Scoring};

use crate::Result;
use crate::builder::{Builder, BuiltRank, ResidualBranch};

const MAX_LAYERS: usize = 1024;
const MAX_EXPERTS: usize = 4096;

static FAMILIES: [ModelFamily; 13] = [
    ModelFamily { architecture: "DeepseekV3ForCausalLM", build: deepseek_v3::build },
    ModelFamily { architecture: "MixtralForCausalLM", build: mixtral::build },
    ModelFamily { architecture: "LlamaForCausalLM", build: llama::build },
    ModelFamily { architecture: "GraniteMoeForCausalLM", build: granite_moe::build },
    ModelFamily { architecture: "GptOssForCausalLM", build: gpt_oss::build },
    ModelFamily { architecture: "Qwen3ForCausalLM", build: qwen3::build },
    ModelFamily { architecture: "Qwen3MoeForCausalLM", build: qwen3::build_moe },
    ModelFamily { architecture: "Glm4MoeForCausalLM", build: glm4_moe::build },
    ModelFamily { architecture: "MiniMaxM2ForCausalLM", build: minimax_m2::build },
    ModelFamily { architecture: kimi_k25::ARCHITECTURE, build: kimi_k25::build },
    ModelFamily { architecture: "DeepseekV32ForCausalLM", build: deepseek_v32::build },
    ModelFamily { architecture: "GlmMoeDsaForCausalLM", build: deepseek_v32::build_glm },
    ModelFamily { architecture: "DeepseekV4ForCausalLM", build: deepseek_v4::build },
];

#[derive(Debug)]
pub(crate) struct ModelFamily {
    pub(crate) architecture: &'static str,
    pub(crate) build: fn(&Config, Builder<'_>) -> Result<BuiltRank>,
}

impl ModelFamily {
    pub(crate) fn of(config: &Config) -> Result<&'static Self> {
        let named: Vec<String> = config.required("architectures")?;
        let family = FAMILIES.iter().find(|family| named.first().is_some_and(|name| name == family.architecture));
        Ok(family.ok_or_else(|| {
            let served = FAMILIES.each_ref().map(|family| family.architecture).join(", ");
            config.error("architectures", format!("is {named:?}, but those that are served are {served}"))
        })?)
    }

    /// The language model's settings, which a multimodal model keeps in a section.
    pub(crate) fn text_config(&self, config: Config) -> Result<Config> {
        Ok(if self.architecture == kimi_k25::ARCHITECTURE { config.with_keys_of("text_config")? } else { config })
    }
}

fn layer_count(config: &Config) -> Result<usize> {
    Ok(config.count("num_hidden_layers", 1..=MAX_LAYERS, None)?)
}

/// From the embedding to the final norm, for a model whose layers all have the same attention. `feed_forward` gets its
/// input, and its layer's name and index.
fn gqa_decoder(
    config: &Config,
    net: &mut Builder<'_>,
    attention: &gqa::GqaConfig,
    feed_forward: impl Fn(&mut Builder<'_>, Columns, &str, usize) -> Result<ResidualBranch>,
) -> Result<Columns> {
    let mut branch = net.embed()?;
    for (index, layer) in layers(config)?.enumerate() {
        let x = net.add_norm(branch, &format!("{layer}.input_layernorm"))?;
        branch = attention.apply(net, x, &format!("{layer}.self_attn"))?;
        let x = net.add_norm(branch, &format!("{layer}.post_attention_layernorm"))?;
        branch = feed_forward(net, x, &layer, index)?;
    }
    net.add_norm(branch, "model.norm")
}

/// Each decoder layer's module.
fn layers(config: &Config) -> Result<impl Iterator<Item = String>> {
    Ok((0..layer_count(config)?).map(|index| format!("model.layers.{index}")))
}

fn refuse_bias_and_window(config: &Config) -> Result<()> {
    config.only("attention_bias", false)?;
    refuse_window(config)
}

fn refuse_window(config: &Config) -> Result<()> {
    let context = config.size("max_position_embeddings")?;
    let Some(window) = config.optional_size("sliding_window")?.filter(|&window| window < context) else {
        return Ok(());
    };
    let problem =
        format!("is {window}, but this model is served only with attention over its whole context of {context}");
    Err(config.error("sliding_window", problem).into())
}

fn softmax_routing(config: &Config, experts_key: &str) -> Result<Routing> {
    let experts = config.count(experts_key, 1..=MAX_EXPERTS, None)?;
    Ok(Routing { experts, top_k: config.count("num_experts_per_tok", 1..=experts, None)?, scoring: Scoring::Softmax })
}
