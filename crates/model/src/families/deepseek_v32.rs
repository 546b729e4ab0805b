//! DeepSeek-V3.2 (arXiv:2512.02556) and GLM-5: DeepSeek-V3 in which a small indexer picks the tokens that MLA reads.

use octavo_checkpoint::Config;
use octavo_ops::{Columns, Indexer, Sparse};

use super::deepseek_moe::DeepSeekMoe;
use super::deepseek_v3::MlaConfig;
use super::{MAX_LAYERS, layer_count, refuse_bias_and_window};
use crate::Result;
use crate::builder::{Builder, BuiltRank, ResidualBranch, Slice};
use crate::kv_scales::KvContents;

/// V3.2's indexer pairs a head's halves, though its attention pairs neighbours.
pub(super) fn build(config: &Config, net: Builder<'_>) -> Result<BuiltRank> {
    SparseMla::read(config, false)?.build(config, net)
}

pub(super) fn build_glm(config: &Config, net: Builder<'_>) -> Result<BuiltRank> {
    SparseMla::read(config, true)?.build(config, net)
}

struct SparseMla {
    mla: MlaConfig,
    q_lora_rank: usize,
    index_heads: usize,
    index_head_dim: usize,
    top_k: usize,
    interleaved: bool,
    /// For each layer but the MTP layer, which always has one.
    has_indexer: Vec<bool>,
}

impl SparseMla {
    fn build(&self, config: &Config, net: Builder<'_>) -> Result<BuiltRank> {
        let rope = self.mla.rope_config.rope.clone();
        DeepSeekMoe::read(config, &|net, x, module, layer| self.apply(net, x, module, layer))?.build(net, rope)
    }

    /// Every rank runs the whole indexer, so all select alike.
    fn apply(&self, net: &mut Builder<'_>, x: Columns, module: &str, layer: usize) -> Result<ResidualBranch> {
        let Self { ref mla, q_lora_rank, index_heads, index_head_dim, top_k, interleaved, .. } = *self;
        if self.has_indexer.get(layer) == Some(&false) {
            let projected = mla.project(net, x, module)?;
            return mla.attend(net, module, projected, Some(Sparse { top_k, indexer: None }));
        }
        let name = |name| format!("{module}.{name}");
        let q_a_proj = Slice::linear(name("q_a_proj"), q_lora_rank, x.width);
        let wk = Slice::linear(name("indexer.wk"), index_head_dim, x.width);
        let [compressed, key, latent] = net.project("compressed", x, [q_a_proj, wk, mla.kv_a_proj(net, module)])?;
        let weights_proj = Slice::plain(name("indexer.weights_proj"), index_heads, x.width);
        let [head_weights] = net.project("index weights", x, [weights_proj])?;

        let normed = net.norm("normed queries", compressed, &name("q_a_layernorm"))?;
        let wq_b = Slice::linear(name("indexer.wq_b"), index_heads * index_head_dim, q_lora_rank);
        let q_b_proj = mla.queries(net, name("q_b_proj"), q_lora_rank)?;
        let [index_queries, queries] = net.project("queries", normed, [wq_b, q_b_proj])?;

        let indexer = Indexer {
            queries: index_queries,
            key,
            head_weights,
            key_norm: net.vector(&name("indexer.k_norm.weight"), index_head_dim)?,
            key_bias: net.vector(&name("indexer.k_norm.bias"), index_head_dim)?,
            interleaved,
            cache: net.kv_cache(&name("indexer"), KvContents::Latents, index_head_dim),
        };
        mla.attend(net, module, [queries, latent], Some(Sparse { top_k, indexer: Some(indexer) }))
    }

    fn read(config: &Config, interleaved_by_default: bool) -> Result<Self> {
        refuse_bias_and_window(config)?;
        let mla = MlaConfig::read(config)?;
        let index_head_dim = config.size("index_head_dim")?;
        if index_head_dim < mla.qk_rope_head_dim {
            let problem = format!("is {index_head_dim}, but RoPE turns {} of its values", mla.qk_rope_head_dim);
            return Err(config.error("index_head_dim", problem).into());
        }
        Ok(Self {
            mla,
            q_lora_rank: config.size("q_lora_rank")?,
            index_heads: config.size("index_n_heads")?,
            index_head_dim,
            top_k: config.size("index_topk")?,
            interleaved: config.optional("indexer_rope_interleave")?.unwrap_or(interleaved_by_default),
            has_indexer: layers_with_indexers(config)?,
        })
    }
}

/// From GLM-5.2 on, most layers share an earlier one's selection. A list outranks a pattern, and that a frequency.
fn layers_with_indexers(config: &Config) -> Result<Vec<bool>> {
    let layers = layer_count(config)?;
    let (key, kinds): (_, Vec<String>) = if let Some(listed) = config.optional("indexer_types")? {
        ("indexer_types", listed)
    } else if let Some(pattern) = config.optional::<String>("index_topk_pattern")? {
        ("index_topk_pattern", pattern.chars().map(String::from).collect())
    } else {
        let frequency = config.count("index_topk_freq", 1..=MAX_LAYERS, Some(1))?;
        let offset = config.count("index_skip_topk_offset", 1..=MAX_LAYERS, Some(2))?;
        return Ok((1..=layers).map(|number| number.saturating_sub(offset).is_multiple_of(frequency)).collect());
    };
    let is_full = |kind: &String| match kind.as_str() {
        "full" | "F" => Some(true),
        "shared" | "S" => Some(false),
        _ => None,
    };
    let read: Option<Vec<bool>> = kinds.iter().take(layers).map(is_full).collect();
    let problem = format!("must mark each of the {layers} layers as full or shared, and the first as full");
    Ok(read.filter(|read| read.len() == layers && read[0]).ok_or_else(|| config.error(key, problem))?)
}
