//! DeepSeek-V4's attention. Ranks divide the groups of heads, and each makes all keys, entries and selections itself.

use octavo_checkpoint::Config;
use octavo_ops::{Columns, CompressedMqa, Compressor, EntryIndexer, Op, Rope, SCALE_BLOCK};

use crate::Result;
use crate::builder::{Builder, ResidualBranch, Slice, head_range, part};
use crate::kv_scales::KvContents;
use crate::rope::RopeConfig;

/// Runs of this length overlap, and an indexer selects among their entries.
const SPARSE_RATIO: usize = 4;
const HEAVY_RATIO: usize = 128;
const MAX_GROUPS: usize = 1024;

pub(super) struct CompressedAttention {
    heads: usize,
    head_dim: usize,
    q_lora_rank: usize,
    groups: usize,
    o_lora_rank: usize,
    window: usize,
    index_heads: usize,
    index_head_dim: usize,
    top_k: usize,
    /// For each layer; zero where there is only the window.
    ratios: Vec<usize>,
    pub(super) rope: Rope,
}

impl CompressedAttention {
    pub(super) fn apply(
        &self,
        net: &mut Builder<'_>,
        x: Columns,
        module: &str,
        layer: usize,
    ) -> Result<ResidualBranch> {
        let Self { heads, head_dim, q_lora_rank, groups, o_lora_rank, index_heads, index_head_dim, top_k, .. } = *self;
        let ratio = self.ratios.get(layer).copied().unwrap_or(0);
        let name = |name: &str| format!("{module}.{name}");
        let linear = |leaf, rows, cols| Slice::linear(name(leaf), rows, cols);
        let plain = |leaf, rows| Slice::plain(name(leaf), rows, x.width);
        let own_groups = net.share(groups, "groups of attention heads")?;
        let own_heads = head_range(&own_groups, heads / groups);
        let wq_b = linear("wq_b", heads * head_dim, q_lora_rank).rows(head_range(&own_heads, head_dim));

        let [compressed, kv] =
            net.project("compressed", x, [linear("wq_a", q_lora_rank, x.width), linear("wkv", head_dim, x.width)])?;
        let (mut compressor, mut indexer) = (None, None);
        let queries = if ratio == SPARSE_RATIO {
            let weights = [
                plain("compressor.wkv", 2 * head_dim),
                plain("compressor.wgate", 2 * head_dim),
                plain("indexer.compressor.wkv", 2 * index_head_dim),
                plain("indexer.compressor.wgate", 2 * index_head_dim),
                plain("indexer.weights_proj", index_heads),
            ];
            let [values, gates, key_values, key_gates, head_weights] = net.project("to compress", x, weights)?;
            compressor = Some(build_compressor(net, &name("compressor"), ratio, head_dim, [values, gates])?);
            let keys =
                build_compressor(net, &name("indexer.compressor"), ratio, index_head_dim, [key_values, key_gates])?;
            let normed = net.norm("normed queries", compressed, &name("q_norm"))?;
            let index_wq_b = linear("indexer.wq_b", index_heads * index_head_dim, q_lora_rank);
            let [index_queries, queries] = net.project("queries", normed, [index_wq_b, wq_b])?;
            indexer = Some(EntryIndexer { top_k, queries: index_queries, head_weights, keys });
            queries
        } else {
            if ratio == HEAVY_RATIO {
                let weights = [plain("compressor.wkv", head_dim), plain("compressor.wgate", head_dim)];
                let inputs = net.project("to compress", x, weights)?;
                compressor = Some(build_compressor(net, &name("compressor"), ratio, head_dim, inputs)?);
            }
            let normed = net.norm("normed queries", compressed, &name("q_norm"))?;
            net.project("queries", normed, [wq_b])?[0]
        };

        let pairs = self.rope.frequencies.len() / 2;
        let attended = net.buffer("attended", queries.width);
        let op = CompressedMqa {
            queries,
            kv,
            kv_norm: net.vector(&name("kv_norm.weight"), head_dim)?,
            epsilon: net.epsilon,
            rope_pairs: if ratio == 0 { 0..pairs } else { pairs..2 * pairs },
            window: self.window,
            sinks: net.vector_part(&name("attn_sink"), heads, own_heads)?,
            softmax_scale: (head_dim as f32).sqrt().recip(),
            cache: net.kv_cache(module, KvContents::Latents, head_dim),
            compressor,
            indexer,
            output: attended,
        };
        net.push(Op::CompressedMqa(op));

        let group_width = heads / groups * head_dim;
        let grouped = net.buffer("grouped", own_groups.len() * o_lora_rank);
        for (index, group) in own_groups.clone().enumerate() {
            let wo_a =
                linear("wo_a", groups * o_lora_rank, group_width).rows(head_range(&(group..group + 1), o_lora_rank));
            let input = part(attended, index * group_width, group_width);
            net.project_into(input, wo_a, part(grouped, index * o_lora_rank, o_lora_rank))?;
        }
        net.row_parallel(
            grouped,
            linear("wo_b", x.width, groups * o_lora_rank).cols(head_range(&own_groups, o_lora_rank)),
        )
    }

    pub(super) fn read(config: &Config, layers: usize) -> Result<Self> {
        config.only("attention_bias", false)?;
        config.only("num_key_value_heads", 1)?;
        let heads = config.size("num_attention_heads")?;
        let groups = config.count("o_groups", 1..=MAX_GROUPS, None)?;
        if !heads.is_multiple_of(groups) {
            return Err(config
                .error("o_groups", format!("is {groups}, which does not divide the {heads} heads"))
                .into());
        }
        let o_lora_rank = config.size("o_lora_rank")?;
        if !o_lora_rank.is_multiple_of(SCALE_BLOCK) {
            let problem = format!("is {o_lora_rank}, but each group's rows must be whole blocks of {SCALE_BLOCK}");
            return Err(config.error("o_lora_rank", problem).into());
        }
        let ratios: Vec<usize> = config.required("compress_ratios")?;
        if ratios.len() < layers || ratios.iter().any(|ratio| ![0, SPARSE_RATIO, HEAVY_RATIO].contains(ratio)) {
            let problem = format!("must be 0, {SPARSE_RATIO} or {HEAVY_RATIO} for each of the {layers} layers");
            return Err(config.error("compress_ratios", problem).into());
        }
        let (head_dim, index_head_dim) = (config.size("head_dim")?, config.size("index_head_dim")?);
        let rotary_dim = config.count("qk_rope_head_dim", 1..=head_dim.min(index_head_dim), None)?;
        Ok(Self {
            heads,
            head_dim,
            q_lora_rank: config.size("q_lora_rank")?,
            groups,
            o_lora_rank,
            window: config.size("sliding_window")?,
            index_heads: config.size("index_n_heads")?,
            index_head_dim,
            top_k: config.size("index_topk")?,
            ratios,
            rope: RopeConfig::read_plain_and_compressed(config, rotary_dim)?,
        })
    }
}

fn build_compressor(
    net: &mut Builder<'_>,
    module: &str,
    ratio: usize,
    width: usize,
    [values, gates]: [Columns; 2],
) -> Result<Compressor> {
    Ok(Compressor {
        ratio,
        width,
        values,
        gates,
        position_bias: net.vector_of_rows(&format!("{module}.ape"), ratio, gates.width)?,
        norm: net.vector(&format!("{module}.norm.weight"), width)?,
        pending: net.kv_cache(module, KvContents::Latents, values.width + gates.width),
        entries: net.kv_cache(module, KvContents::Latents, width),
    })
}
