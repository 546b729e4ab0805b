//! DeepSeek-V3 and R1 (arXiv:2412.19437): MLA (multi-head latent attention), fine-grained experts beside shared ones,
//! and MTP (multi-token prediction).

use octavo_checkpoint::Config;
use octavo_ops::{Columns, Mla, Op, Routing, Scoring};

use super::{MAX_EXPERTS, MAX_LAYERS, layer_count};
use crate::Result;
use crate::builder::{Builder, BuiltRank, MlpWeights, MoeWeights, ResidualBranch, Slice, head_range, part};
use crate::kv_scales::KvContents;
use crate::rope::RopeConfig;

pub(super) fn build(config: &Config, mut net: Builder<'_>) -> Result<BuiltRank> {
    let model = DeepSeek::read(config)?;
    let layers = layer_count(config)?;

    let mut branch = net.embed()?;
    for index in 0..layers {
        branch = model.layer(&mut net, branch, index)?;
    }
    let x = net.add_norm(branch, "model.norm")?;

    for index in layers..layers + config.count("num_nextn_predict_layers", 0..=MAX_LAYERS, Some(0))? {
        if net.layout.draft && index == layers {
            model.mtp_layer(&mut net, x, index)?;
        } else {
            net.skip(format!("model.layers.{index}"));
        }
    }
    net.finish(x, 1.0, model.rope_config.rope)
}

struct DeepSeek {
    heads: usize,
    /// The width that queries are compressed to, if they are.
    q_lora_rank: Option<usize>,
    kv_lora_rank: usize,
    qk_nope_head_dim: usize,
    qk_rope_head_dim: usize,
    v_head_dim: usize,
    rope_config: RopeConfig,
    dense_layers: usize,
    dense_width: usize,
    expert_width: usize,
    shared_experts: usize,
    routing: Routing,
}

impl DeepSeek {
    fn layer(&self, net: &mut Builder<'_>, branch: ResidualBranch, index: usize) -> Result<ResidualBranch> {
        let layer = format!("model.layers.{index}");
        let x = net.add_norm(branch, &format!("{layer}.input_layernorm"))?;
        let branch = self.mla(net, x, &format!("{layer}.self_attn"))?;
        let x = net.add_norm(branch, &format!("{layer}.post_attention_layernorm"))?;
        if index < self.dense_layers {
            net.mlp(x, MlpWeights::new(&format!("{layer}.mlp"), net.hidden, self.dense_width))
        } else {
            net.experts(x, self.moe(&format!("{layer}.mlp"), net.hidden))
        }
    }

    /// Every rank compresses the queries and keys alike, and expands them for its own heads.
    fn mla(&self, net: &mut Builder<'_>, x: Columns, module: &str) -> Result<ResidualBranch> {
        let Self { heads, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim, .. } = *self;
        let hidden = net.hidden;
        let own = net.share(heads, "attention heads")?;
        let weight = |name, rows, cols| Slice::linear(format!("{module}.{name}"), rows, cols);
        let by_heads = |name, width, cols| weight(name, heads * width, cols).rows(head_range(&own, width));

        let query_dim = qk_nope_head_dim + qk_rope_head_dim;
        let kv_a_proj = weight("kv_a_proj_with_mqa", kv_lora_rank + qk_rope_head_dim, hidden);
        let [queries, latent] = match self.q_lora_rank {
            None => net.project("compressed", x, [by_heads("q_proj", query_dim, hidden), kv_a_proj])?,
            Some(rank) => {
                let [compressed, latent] =
                    net.project("compressed", x, [weight("q_a_proj", rank, hidden), kv_a_proj])?;
                let normed = net.buffer("normed queries", rank);
                net.norm_into(compressed, &format!("{module}.q_a_layernorm"), normed)?;
                let [queries] = net.project("queries", normed, [by_heads("q_b_proj", query_dim, rank)])?;
                [queries, latent]
            }
        };

        let output = net.buffer("attended", own.len() * v_head_dim);
        let op = Mla {
            queries,
            latent,
            latent_norm: net.vector(&format!("{module}.kv_a_layernorm.weight"), kv_lora_rank)?,
            epsilon: net.epsilon,
            kv_b_proj: net.matrix(1, &[by_heads("kv_b_proj", qk_nope_head_dim + v_head_dim, kv_lora_rank)])?,
            heads: own.len(),
            qk_nope_head_dim,
            qk_rope_head_dim,
            v_head_dim,
            kv_lora_rank,
            softmax_scale: (self.rope_config.head_gain.powi(2) / (query_dim as f64).sqrt()) as f32,
            cache: net.kv_cache(module, KvContents::Latents, kv_lora_rank + qk_rope_head_dim),
            output,
        };
        net.push(Op::Mla(op));
        net.row_parallel(output, weight("o_proj", hidden, heads * v_head_dim).cols(head_range(&own, v_head_dim)))
    }

    fn moe(&self, module: &str, hidden: usize) -> MoeWeights {
        let width = self.expert_width;
        let expert = |index| MlpWeights::new(&format!("{module}.experts.{index}"), hidden, width);
        let shared = MlpWeights::new(&format!("{module}.shared_experts"), hidden, self.shared_experts * width);
        MoeWeights {
            routing: self.routing,
            router: format!("{module}.gate"),
            bias: Some(format!("{module}.gate.e_score_correction_bias")),
            routed: (0..self.routing.experts).map(expert).collect(),
            shared: (self.shared_experts > 0).then_some(shared),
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

    fn read(config: &Config) -> Result<Self> {
        config.only("rope_interleave", true)?;
        config.only("moe_layer_freq", 1)?;
        let qk_rope_head_dim = config.size("qk_rope_head_dim")?;
        Ok(Self {
            heads: config.size("num_attention_heads")?,
            q_lora_rank: config.optional_size("q_lora_rank")?,
            kv_lora_rank: config.size("kv_lora_rank")?,
            qk_nope_head_dim: config.size("qk_nope_head_dim")?,
            qk_rope_head_dim,
            v_head_dim: config.size("v_head_dim")?,
            rope_config: RopeConfig::read(config, qk_rope_head_dim, 1e4)?,
            dense_layers: config.count("first_k_dense_replace", 0..=MAX_LAYERS, None)?,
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
