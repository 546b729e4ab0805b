//! The models, cards and settings that these tests plan for.

use std::path::Path;

use octavo_model::{Layout, Model};
use octavo_ops::{Mesh, Program};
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
}

impl Shape {
    pub(super) const YARDSTICK: [Self; 5] =
        [Self::DeepSeekRank, Self::DeepSeek, Self::Mixtral, Self::Llama, Self::Granite];

    pub(super) fn whole(self) -> Program {
        self.rank(Layout::default(), 0)
    }

    pub(super) fn rank(self, layout: Layout, index: usize) -> Program {
        self.open().program(layout, index).unwrap()
    }

    pub(super) fn open(self) -> Model {
        let is_deepseek = matches!(self, Self::DeepSeekMini | Self::DeepSeekRank | Self::DeepSeek);
        let mini = if is_deepseek { "deepseek-v3-mini" } else { "mixtral-mini" };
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
        }
    }
}

pub(super) fn data_parallel(dp: usize) -> Layout {
    Layout { mesh: Mesh { dp, expert_parallel: true, ..Mesh::tensor_parallel(1) }, draft: false }
}

/// Every known card, with cuBLASLt and without.
pub(super) fn cards() -> Vec<Card> {
    let both_ways = |card: Card| [Card { has_cublaslt: true, ..card.clone() }, card];
    Card::names().filter_map(Card::named).flat_map(both_ways).collect()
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
