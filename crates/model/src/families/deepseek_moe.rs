//! DeepSeek-V3's layers around any attention, which GLM has too: fine-grained experts beside shared ones, after a few
//! dense layers, and MTP (multi-token prediction).

use octavo_checkpoint::Config;
use octavo_ops::{Columns, Rope, Routing, Scoring};

use super::{MAX_EXPERTS, MAX_LAYERS, layer_count};
use crate::Result;
use crate::builder::{Builder, BuiltRank, MlpWeights, MoeWeights, ResidualBranch, Slice, part};

/// Gets its input, its module and its layer's index.
type Attention<'a> = &'a dyn Fn(&mut Builder<'_>, Columns, &str, usize) -> Result<ResidualBranch>;

pub(super) struct DeepSeekMoe<'a> {
    attention: Attention<'a>,
    layers: usize,
    mtp_layers: usize,
    dense_layers: usize,
    dense_width: usize,
    expert_width: usize,
    shared_experts: usize,
    routing: Routing,
}

impl<'a> DeepSeekMoe<'a> {
    pub(super) fn build(&self, mut net: Builder<'_>, rope: Rope) -> Result<BuiltRank> {
        let mut branch = net.embed()?;
        for index in 0..self.layers {
            branch = self.layer(&mut net, branch, index)?;
        }
        let x = net.add_norm(branch, "model.norm")?;

        for index in self.layers..self.layers + self.mtp_layers {
            if net.layout.draft && index == self.layers {
                self.mtp_layer(&mut net, x, index)?;
            } else {
                net.skip(format!("model.layers.{index}"));
            }
        }
        net.finish(x, 1.0, rope)
    }

    fn layer(&self, net: &mut Builder<'_>, branch: ResidualBranch, index: usize) -> Result<ResidualBranch> {
        let layer = format!("model.layers.{index}");
        let x = net.add_norm(branch, &format!("{layer}.input_layernorm"))?;
        let branch = (self.attention)(net, x, &format!("{layer}.self_attn"), index)?;
        let x = net.add_norm(branch, &format!("{layer}.post_attention_layernorm"))?;
        if index < self.dense_layers {
            net.mlp(x, MlpWeights::new(&format!("{layer}.mlp"), net.hidden, self.dense_width))
        } else {
            net.experts(x, self.moe(&format!("{layer}.mlp"), net.hidden))
        }
    }

    fn moe(&self, module: &str, hidden: usize) -> MoeWeights {
        let width = self.expert_width;
        let expert = |index| MlpWeights::new(&format!("{module}.experts.{index}"), hidden, width);
        let shared = MlpWeights::new(&format!("{module}.shared_experts"), hidden, self.shared_experts * width);
        MoeWeights {
            bias: Some(format!("{module}.gate.e_score_correction_bias")),
            shared: (self.shared_experts > 0).then_some(shared),
            ..MoeWeights::new(self.routing, format!("{module}.gate"), hidden, expert)
        }
    }

    /// From a position's final hidden state and the token after it, predicts the token after that.
    fn mtp_layer(&self, net: &mut Builder<'_>, hidden_state: Columns, index: usize) -> Result<()> {
        let layer = format!("model.layers.{index}");
        let hidden = net.hidden;
        // The MTP layer's embedding and LM head repeat the main model's.
        net.skip(format!("{layer}.embed_tokens"));
        net.skip(format!("{layer}.shared_head.head"));
        net.start_draft();

        let joined = net.buffer("joined", 2 * hidden);
        let embedding = net.embed()?;
        net.add_norm_into(embedding, &format!("{layer}.enorm"), part(joined, 0, hidden))?;
        net.norm_into(hidden_state, &format!("{layer}.hnorm"), part(joined, hidden, hidden))?;
        let own = net.share(2 * hidden, "inputs of the draft layer")?;
        let eh_proj = Slice::plain(format!("{layer}.eh_proj"), hidden, 2 * hidden).cols(own.clone());
        let branch = net.row_parallel(part(joined, own.start, own.len()), eh_proj)?;

        let branch = self.layer(net, branch.starting_residual(), index)?;
        net.add_norm_into(branch, &format!("{layer}.shared_head.norm"), hidden_state)
    }

    pub(super) fn read(config: &Config, attention: Attention<'a>) -> Result<Self> {
        config.only("moe_layer_freq", 1)?;
        let layers = layer_count(config)?;
        let dense_layers = config.count("first_k_dense_replace", 0..=MAX_LAYERS, None)?;
        let kinds = (0..layers).map(|index| if index < dense_layers { "dense" } else { "sparse" });
        let listed: Option<Vec<String>> = config.optional("mlp_layer_types")?;
        if listed.is_some_and(|listed| !listed.iter().take(layers).eq(kinds)) {
            let problem =
                format!("must be \"dense\" for the first_k_dense_replace ({dense_layers}) layers, then \"sparse\"");
            return Err(config.error("mlp_layer_types", problem).into());
        }
        Ok(Self {
            attention,
            layers,
            mtp_layers: config.count("num_nextn_predict_layers", 0..=MAX_LAYERS, Some(0))?,
            dense_layers,
            dense_width: config.size("intermediate_size")?,
            expert_width: config.size("moe_intermediate_size")?,
            shared_experts: config.count("n_shared_experts", 0..=MAX_EXPERTS, Some(0))?,
            routing: read_routing(config)?,
        })
    }
}

fn read_routing(config: &Config) -> Result<Routing> {
    config.only("scoring_func", "sigmoid")?;
    config.only("topk_method", "noaux_tc")?;
    let experts = config.count("n_routed_experts", 1..=MAX_EXPERTS, None)?;
    let groups = config.count("n_group", 1..=experts, None)?;
    if !experts.is_multiple_of(groups) {
        return Err(config
            .error("n_group", format!("is {groups}, which does not divide the {experts} experts"))
            .into());
    }
    let kept_groups = config.count("topk_group", 1..=groups, None)?;
    let top_k = config.count("num_experts_per_tok", 1..=kept_groups * experts / groups, None)?;
    let normalise = config.required("norm_topk_prob")?;
    let scale = config.positive("routed_scaling_factor", None)? as f32;
    Ok(Routing { experts, top_k, scoring: Scoring::GroupedSigmoid { groups, kept_groups, normalise, scale } })
}
