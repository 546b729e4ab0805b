//! DeepSeek-V4: four residual streams, attention over a window and over compressed runs of tokens, and experts of which
//! the first layers' are chosen by the token's id.

use octavo_checkpoint::Config;
use octavo_ops::{Columns, Glu, Routing, Scoring};

use super::compressed_attention::CompressedAttention;
use super::{MAX_EXPERTS, MAX_LAYERS, layer_count};
use crate::Result;
use crate::builder::{Builder, BuiltRank, MlpWeights, MoeWeights, ResidualBranch, Slice, Streams, part};

pub(super) fn build(config: &Config, mut net: Builder<'_>) -> Result<BuiltRank> {
    (net.embedding_module, net.head_module) = ("embed", "head");
    let model = DeepSeekV4::read(config)?;
    let mut streams = Streams::new(config, &mut net)?;
    let mut branch = net.embed()?;
    for index in 0..model.layers {
        branch = model.layer(&mut net, &mut streams, branch, &format!("layers.{index}"), index)?;
    }
    streams.end(&mut net, branch, "hc_head", "norm")?;

    for index in 0..model.mtp_layers {
        if net.layout.draft && index == 0 {
            model.mtp_layer(&mut net, &mut streams)?;
        } else {
            net.skip(format!("mtp.{index}"));
        }
    }
    net.finish(streams.head_input, 1.0, model.attention.rope)
}

struct DeepSeekV4 {
    attention: CompressedAttention,
    layers: usize,
    mtp_layers: usize,
    hash_layers: usize,
    expert_width: usize,
    shared_experts: usize,
    routing: Routing,
}

impl DeepSeekV4 {
    fn layer(
        &self,
        net: &mut Builder<'_>,
        streams: &mut Streams,
        branch: ResidualBranch,
        layer: &str,
        index: usize,
    ) -> Result<ResidualBranch> {
        let x = streams.connect(net, branch, &format!("{layer}.hc_attn"), &format!("{layer}.attn_norm"))?;
        let branch = self.attention.apply(net, x, &format!("{layer}.attn"), index)?;
        let x = streams.connect(net, branch, &format!("{layer}.hc_ffn"), &format!("{layer}.ffn_norm"))?;
        self.experts(net, x, &format!("{layer}.ffn"), index < self.hash_layers)
    }

    fn experts(&self, net: &mut Builder<'_>, x: Columns, module: &str, is_hashed: bool) -> Result<ResidualBranch> {
        let mlp = |name: String, width| MlpWeights::named(&name, ["w1", "w3", "w2"], x.width, width);
        let expert = |index| mlp(format!("{module}.experts.{index}"), self.expert_width);
        let shared = mlp(format!("{module}.shared_experts"), self.shared_experts * self.expert_width);
        let moe = MoeWeights {
            bias: (!is_hashed).then(|| format!("{module}.gate.bias")),
            hash_table: is_hashed.then(|| format!("{module}.gate.tid2eid")),
            glu: Glu::SwigluClamped,
            shared: (self.shared_experts > 0).then_some(shared),
            ..MoeWeights::new(self.routing, format!("{module}.gate"), x.width, expert)
        };
        net.experts(x, moe)
    }

    /// From a position's streams and the token after it, predicts the token after that.
    fn mtp_layer(&self, net: &mut Builder<'_>, streams: &mut Streams) -> Result<()> {
        let hidden = net.hidden;
        // Its embedding and LM head repeat the main model's.
        net.skip("mtp.0.emb".into());
        net.skip("mtp.0.head".into());
        net.start_draft();

        streams.restart(net, "mtp.0.hnorm", Slice::linear("mtp.0.h_proj".into(), hidden, hidden))?;
        let embedding = net.embed()?;
        let normed = net.add_norm(embedding, "mtp.0.enorm")?;
        let own = net.share(hidden, "inputs of the draft layer")?;
        let e_proj = Slice::linear("mtp.0.e_proj".into(), hidden, hidden).cols(own.clone());
        let branch = net.row_parallel(part(normed, own.start, own.len()), e_proj)?;

        let branch = self.layer(net, streams, branch, "mtp.0", self.layers)?;
        streams.end(net, branch, "mtp.0.hc_head", "mtp.0.norm")
    }

    fn read(config: &Config) -> Result<Self> {
        config.only("scoring_func", "sqrtsoftplus")?;
        config.only("topk_method", "noaux_tc")?;
        config.only("norm_topk_prob", true)?;
        config.only("n_group", 1)?;
        config.only("swiglu_limit", Glu::CLAMPED_LIMIT as u32)?;
        let layers = layer_count(config)?;
        let experts = config.count("n_routed_experts", 1..=MAX_EXPERTS, None)?;
        let scale = config.positive("routed_scaling_factor", None)? as f32;
        Ok(Self {
            attention: CompressedAttention::read(config, layers)?,
            layers,
            mtp_layers: config.count("num_nextn_predict_layers", 0..=MAX_LAYERS, Some(0))?,
            hash_layers: config.count("num_hash_layers", 0..=MAX_LAYERS, None)?.min(layers),
            expert_width: config.size("moe_intermediate_size")?,
            shared_experts: config.count("n_shared_experts", 0..=MAX_EXPERTS, Some(0))?,
            routing: Routing {
                experts,
                top_k: config.count("num_experts_per_tok", 1..=experts, None)?,
                scoring: Scoring::SqrtSoftplus { scale },
            },
        })
    }
}
