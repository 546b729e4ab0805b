//! The models, cards and settings that these tests plan for.

use std::path::Path;

use octavo_model::{Layout, Model};
use octavo_ops::{Mesh, Op, Program};
use octavo_resolver::{Card, PlanInputs, PlanOptions, resolve};
use serde_json::{Value, json};

use crate::runtime::{GpuSettings, RankPlan};

/// The mini models, and the shapes of `tests/yardstick` at a mini model's depth.
#[derive(Clone, Copy, Debug)]
pub(super) enum Shape {
    DeepSeekMini,
    MixtralMini,
    DeepSeekRank,
    DeepSeek,
    Mixtral,
    Llama,
    Granite,
    Qwen3Moe,
    Glm,
    MiniMax,
    GptOss,
    DeepSeekRankNvfp4,
    KimiRankInt4,
    DeepSeekV32Rank,
    DeepSeekV32,
    Glm5Rank,
    DeepSeekV4Flash,
}

impl Shape {
    pub(super) const YARDSTICK: [Self; 5] =
        [Self::DeepSeekRank, Self::DeepSeek, Self::Mixtral, Self::Llama, Self::Granite];

    /// Those with biases, norms of heads, windows, four-bit weights or sparse attention.
    pub(super) const VARIED: [Self; 9] = [
        Self::Qwen3Moe,
        Self::Glm,
        Self::MiniMax,
        Self::GptOss,
        Self::DeepSeekRankNvfp4,
        Self::KimiRankInt4,
        Self::DeepSeekV32Rank,
        Self::Glm5Rank,
        Self::DeepSeekV4Flash,
    ];

    pub(super) fn whole(self) -> Program {
        self.rank(Layout::default(), 0)
    }

    pub(super) fn rank(self, layout: Layout, index: usize) -> Program {
        self.open().program(layout, index).unwrap()
    }

    pub(super) fn open(self) -> Model {
        let mini = match self {
            Self::DeepSeekMini | Self::DeepSeekRank | Self::DeepSeek => "deepseek-v3-mini",
            Self::Glm | Self::DeepSeekRankNvfp4 | Self::KimiRankInt4 => "deepseek-v3-mini",
            Self::DeepSeekV32Rank | Self::DeepSeekV32 | Self::Glm5Rank | Self::DeepSeekV4Flash => "deepseek-v3-mini",
            _ => "mixtral-mini",
        };
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../tests/models/{mini}/config.json"));
        let mut config: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        self.changes().as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        Model::open(folder.path()).unwrap()
    }

    /// The keys that replace those of a mini model's config.
    fn changes(self) -> Value {
        let deepseek = |heads, dense, expert, vocabulary| {
            json!({
                "hidden_size": 7168, "q_lora_rank": 1536, "num_attention_heads": heads, "num_key_value_heads": heads,
                "intermediate_size": dense, "moe_intermediate_size": expert, "vocab_size": vocabulary,
                "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
            })
        };
        let wide = |architecture, model_type, vocabulary| {
            json!({
                "architectures": [architecture], "model_type": model_type, "vocab_size": vocabulary,
                "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
            })
        };
        let quantised_rank = |quantization: Value| {
            let mut changes = deepseek(16, 2304, 256, 16160);
            changes["quantization_config"] = quantization;
            changes
        };
        let sparse_rank = |architecture: &str,
                           heads,
                           index_heads: usize,
                           [plain, value]: [usize; 2],
                           frequency: usize| {
            let mut changes = deepseek(heads, 2304, 256, 16160);
            let sparse = json!({
                "architectures": [architecture], "index_n_heads": index_heads, "index_head_dim": 128, "index_topk": 2048,
                "qk_nope_head_dim": plain, "v_head_dim": value, "index_topk_freq": frequency,
            });
            sparse.as_object().unwrap().iter().for_each(|(key, value)| changes[key] = value.clone());
            changes
        };
        let block_fp8 = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
        let ue8m0 = json!({"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"});
        match self {
            Self::DeepSeekMini | Self::MixtralMini => json!({}),
            Self::DeepSeekRank => deepseek(16, 2304, 256, 16160),
            Self::DeepSeek => deepseek(128, 18432, 2048, 129_280),
            Self::Mixtral => wide("MixtralForCausalLM", "mixtral", 32000),
            Self::Llama => wide("LlamaForCausalLM", "llama", 128_256),
            Self::Granite => json!({
                "architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe", "vocab_size": 49155,
                "hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 8,
                "head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 8, "quantization_config": null,
                "attention_multiplier": 0.015625, "embedding_multiplier": 12, "residual_multiplier": 0.22,
                "logits_scaling": 6,
            }),
            Self::Qwen3Moe => json!({
                "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 151_936, "hidden_size": 2048,
                "moe_intermediate_size": 768, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
                "num_local_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": true,
                "quantization_config": block_fp8,
            }),
            Self::Glm => json!({
                "architectures": ["Glm4MoeForCausalLM"], "vocab_size": 151_552, "hidden_size": 5120,
                "intermediate_size": 12288, "moe_intermediate_size": 1536, "num_attention_heads": 96,
                "num_key_value_heads": 8, "head_dim": 128, "attention_bias": true, "use_qk_norm": true,
                "n_routed_experts": 160, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1,
                "quantization_config": {"quant_algo": "FP8"},
            }),
            Self::MiniMax => json!({
                "architectures": ["MiniMaxM2ForCausalLM"], "vocab_size": 200_064, "hidden_size": 3072,
                "intermediate_size": 1536, "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128,
                "num_local_experts": 256, "num_experts_per_tok": 8, "quantization_config": block_fp8,
            }),
            Self::GptOss => json!({
                "architectures": ["GptOssForCausalLM"], "vocab_size": 201_088, "hidden_size": 2880,
                "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
                "num_local_experts": 128, "num_experts_per_tok": 4, "attention_bias": true, "sliding_window": 128,
                "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["*.self_attn"]},
            }),
            Self::DeepSeekRankNvfp4 => quantised_rank(json!({"quant_algo": "NVFP4", "ignore": ["*.q_*", "*.kv_*"]})),
            Self::DeepSeekV32Rank => {
                let mut changes = sparse_rank("DeepseekV32ForCausalLM", 16, 64, [128, 128], 1);
                changes["quantization_config"] = ue8m0;
                changes
            }
            Self::DeepSeekV32 => sparse_rank("DeepseekV32ForCausalLM", 128, 64, [128, 128], 1),
            Self::Glm5Rank => sparse_rank("GlmMoeDsaForCausalLM", 8, 32, [192, 256], 4),
            Self::DeepSeekV4Flash => json!({
                "architectures": ["DeepseekV4ForCausalLM"], "vocab_size": 129_280, "hidden_size": 4096,
                "num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1, "sliding_window": 128,
                "num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8,
                "o_lora_rank": 1024, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "hc_eps": 1e-6,
                "hc_sinkhorn_iters": 20, "compress_rope_theta": 160_000, "moe_intermediate_size": 2048, "n_group": 1,
                "n_routed_experts": 256, "num_experts_per_tok": 6, "scoring_func": "sqrtsoftplus", "expert_dtype": "fp4",
                "quantization_config": ue8m0,
            }),
            Self::KimiRankInt4 => quantised_rank(json!({
                "quant_method": "compressed-tensors", "ignore": ["*.self_attn", "*.shared_experts", "model.layers.0"],
                "config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 4}}},
            })),
        }
    }
}

pub(super) fn takes_fp8_cache(program: &Program) -> bool {
    !program.all_ops().any(|op| matches!(op, Op::CompressedMqa(_)))
}

pub(super) fn data_parallel(dp: usize) -> Layout {
    Layout { mesh: Mesh { dp, expert_parallel: true, ..Mesh::tensor_parallel(1) }, draft: false }
}

/// Every known card but those that differ from another only in size, with cuBLASLt and without.
pub(super) fn cards() -> Vec<Card> {
    let both_ways = |card: Card| [Card { has_cublaslt: true, ..card.clone() }, card];
    Card::names()
        .filter(|name| !["h20", "gb200", "gb300"].contains(name))
        .filter_map(Card::named)
        .flat_map(both_ways)
        .collect()
}

pub(super) fn settings(step_tokens: usize, draft_tokens: usize) -> GpuSettings {
    GpuSettings {
        offload_bytes: 0,
        max_num_seqs: 256,
        step_tokens,
        context_tokens: 16384,
        draft_tokens,
        memory_utilization: 1.0,
        kv_cache_bytes: None,
        enforce_eager: false,
    }
}

pub(super) fn rank_plan(program: &Program, card: &Card, options: &PlanOptions, settings: &GpuSettings) -> RankPlan {
    let plan = resolve(PlanInputs { card, program, step_tokens: settings.step_tokens, options }).unwrap();
    RankPlan::new(program, plan, settings).unwrap()
}
