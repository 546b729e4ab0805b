//! The models that are served, a file each.

mod deepseek_v3;
mod granite_moe;
mod llama;
mod mixtral;

use octavo_checkpoint::Config;
use octavo_ops::{Routing, Scoring};

use crate::Result;
use crate::builder::{Builder, BuiltRank};

const MAX_LAYERS: usize = 1024;
const MAX_EXPERTS: usize = 4096;

static FAMILIES: [ModelFamily; 4] = [
    ModelFamily { architecture: "DeepseekV3ForCausalLM", build: deepseek_v3::build },
    ModelFamily { architecture: "MixtralForCausalLM", build: mixtral::build },
    ModelFamily { architecture: "LlamaForCausalLM", build: llama::build },
    ModelFamily { architecture: "GraniteMoeForCausalLM", build: granite_moe::build },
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
}

fn layer_count(config: &Config) -> Result<usize> {
    Ok(config.count("num_hidden_layers", 1..=MAX_LAYERS, None)?)
}

/// Each decoder layer's module.
fn layers(config: &Config) -> Result<impl Iterator<Item = String>> {
    Ok((0..layer_count(config)?).map(|index| format!("model.layers.{index}")))
}

fn softmax_routing(config: &Config) -> Result<Routing> {
    let experts = config.count("num_local_experts", 1..=MAX_EXPERTS, None)?;
    Ok(Routing { experts, top_k: config.count("num_experts_per_tok", 1..=experts, None)?, scoring: Scoring::Softmax })
}
