//! GQA (grouped-query attention), with what the families add to it.

use octavo_checkpoint::Config;
use octavo_ops::{Columns, Gqa, Op, QkNorm};

use crate::Result;
use crate::builder::{Builder, ResidualBranch, Slice, head_range, part};
use crate::kv_scales::KvContents;
use crate::rope::RopeConfig;

/// What one RMSNorm of the queries or of the keys spans.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NormSpan {
    EachHead,
    AllHeads,
}

#[derive(Clone, Copy)]
pub(super) struct GqaConfig {
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    pub(super) rotary_dim: usize,
    pub(super) softmax_scale: f32,
    pub(super) qkv_bias: bool,
    pub(super) output_bias: bool,
    pub(super) qk_norm: Option<NormSpan>,
    pub(super) window: Option<usize>,
    pub(super) has_sinks: bool,
}

impl GqaConfig {
    /// Llama's attention, at the config's sizes.
    pub(super) fn read(config: &Config) -> Result<Self> {
        config.only("rope_interleaved", false)?;
        let hidden = config.size("hidden_size")?;
        let heads = config.count("num_attention_heads", 1..=hidden, None)?;
        let kv_heads = config.optional_size("num_key_value_heads")?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            let problem = format!("is {kv_heads}, which does not divide the {heads} attention heads");
            return Err(config.error("num_key_value_heads", problem).into());
        }
        let head_dim = config.optional_size("head_dim")?.unwrap_or(hidden / heads);
        Ok(Self {
            heads,
            kv_heads,
            head_dim,
            rotary_dim: head_dim,
            softmax_scale: (head_dim as f32).sqrt().recip(),
            qkv_bias: false,
            output_bias: false,
            qk_norm: None,
            window: None,
            has_sinks: false,
        })
    }

    /// Turns only as much of each head as this RoPE has pairs for.
    pub(super) fn with_partial(self, rope_config: &RopeConfig) -> Self {
        Self { rotary_dim: 2 * rope_config.rope.frequencies.len(), ..self }
    }

    pub(super) fn apply(&self, net: &mut Builder<'_>, x: Columns, module: &str) -> Result<ResidualBranch> {
        let Self { head_dim, rotary_dim, softmax_scale, window, .. } = *self;
        let hidden = net.hidden;
        let own_heads = net.share(self.heads, "attention heads")?;
        let own = head_range(&own_heads, head_dim);
        let own_kv = head_range(&net.share_or_repeat(self.kv_heads, "key-value heads")?, head_dim);
        let weight =
            |name, heads| Slice::linear(format!("{module}.{name}"), heads * head_dim, hidden).with_bias(self.qkv_bias);

        let (q_proj, k_proj) = (weight("q_proj", self.heads), weight("k_proj", self.kv_heads));
        let v_proj = weight("v_proj", self.kv_heads).rows(own_kv.clone());
        let [queries, keys, values] = if self.qk_norm == Some(NormSpan::AllHeads) {
            // Every rank projects all queries and keys, so that the norms need no all-reduce.
            let [queries, keys, values] = net.project("qkv", x, [q_proj, k_proj, v_proj])?;
            let queries = net.norm("normed queries", queries, &format!("{module}.q_norm"))?;
            let keys = net.norm("normed keys", keys, &format!("{module}.k_norm"))?;
            [part(queries, own.start, own.len()), part(keys, own_kv.start, own_kv.len()), values]
        } else {
            net.project("qkv", x, [q_proj.rows(own.clone()), k_proj.rows(own_kv.clone()), v_proj])?
        };

        let sinks = self.has_sinks.then(|| net.vector_part(&format!("{module}.sinks"), self.heads, own_heads.clone()));
        let output = net.buffer("attended", own.len());
        let op = Gqa {
            queries,
            keys,
            values,
            heads: own_heads.len(),
            kv_heads: own_kv.len() / head_dim,
            head_dim,
            rotary_dim,
            qk_norm: (self.qk_norm == Some(NormSpan::EachHead)).then(|| self.head_norms(net, module)).transpose()?,
            softmax_scale,
            window,
            sinks: sinks.transpose()?,
            cache: net.kv_cache(module, KvContents::KeysAndValues, 2 * own_kv.len()),
            output,
        };
        net.push(Op::Gqa(op));
        let o_proj = Slice::linear(format!("{module}.o_proj"), hidden, self.heads * head_dim);
        net.row_parallel(output, o_proj.with_bias(self.output_bias).cols(own))
    }

    fn head_norms(&self, net: &mut Builder<'_>, module: &str) -> Result<QkNorm> {
        Ok(QkNorm {
            query_weight: net.vector(&format!("{module}.q_norm.weight"), self.head_dim)?,
            key_weight: net.vector(&format!("{module}.k_norm.weight"), self.head_dim)?,
            epsilon: net.epsilon,
        })
    }
}
