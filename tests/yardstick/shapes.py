"""The configs of the models that checkpoints can be written for."""

from typing import Any

from fp8_format import BLOCK_CONFIG, INT4_CONFIG, MXFP4_CONFIG, NVFP4_CONFIG, STATIC_CONFIG

Config = dict[str, Any]

COMMON: Config = {
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "attention_bias": False,
}
GQA: Config = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 32768,
    "quantization_config": STATIC_CONFIG,
}
DEEPSEEK: Config = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "first_k_dense_replace": 3,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_layer_freq": 1,
    "n_group": 8,
    "topk_group": 4,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rms_norm_eps": 1e-6,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    },
    "quantization_config": BLOCK_CONFIG,
}
RANK = DEEPSEEK | {
    "num_hidden_layers": 31,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "intermediate_size": 2304,
    "moe_intermediate_size": 256,
    "vocab_size": 16160,
}
WIDE = DEEPSEEK | {
    "num_hidden_layers": 6,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "vocab_size": 129280,
}
DP_RANK = WIDE | {"num_hidden_layers": 12, "first_k_dense_replace": 1, "n_routed_experts": 32, "vocab_size": 25856}
SPARSE = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 2048,
}
GLM_RANK = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "vocab_size": 19360,
    "hidden_size": 6144,
    "num_hidden_layers": 34,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "intermediate_size": 1536,
    "moe_intermediate_size": 256,
    "first_k_dense_replace": 3,
    "kv_lora_rank": 512,
    "q_lora_rank": 2048,
    "head_dim": 192,
    "qk_head_dim": 256,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_head_dim": 128,
    "index_n_heads": 32,
    "index_topk": 2048,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "index_topk_pattern": None,
    "index_share_for_mtp_iteration": True,
    "indexer_rope_interleave": True,
    "moe_layer_freq": 1,
    "moe_router_dtype": "float32",
    "n_group": 1,
    "topk_group": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rms_norm_eps": 1e-5,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 1048576,
    "rope_interleave": True,
    "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
    "quantization_config": BLOCK_CONFIG,
}
V4_FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 11,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 512,
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "num_hash_layers": 3,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "swiglu_limit": 10.0,
    "expert_dtype": "fp4",
    "rms_norm_eps": 1e-6,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 1048576,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 65536,
    },
    "quantization_config": BLOCK_CONFIG | {"scale_fmt": "ue8m0"},
}
GRANITE_1B: Config = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 131072,
    "rope_theta": 1.5e6,
}
SHAPES: dict[str, Config] = {
    # What one GPU of a tensor-parallel-8 node computes; 31 of the 61 layers fit an H100.
    "deepseek-v3-rank": RANK,
    # The unsharded model, cut to three dense and three MoE layers.
    "deepseek-v3-wide": WIDE,
    # What one GPU of a data-parallel-8 node computes: all heads for its own requests, and 32 whole experts.
    # A fifth of the depth and of the vocabulary.
    "deepseek-v3-dp-rank": DP_RANK,
    "deepseek-v32-dp-rank": DP_RANK | SPARSE,
    # GLM-5.2 on one GPU of a tensor-parallel-8 node, which holds the whole indexer; 34 of the 78 layers.
    "glm-5-rank": GLM_RANK,
    # The unsharded model; 11 of the 43 layers.
    "deepseek-v4-flash": V4_FLASH,
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "head_dim": 128,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_hidden_layers": 48,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262144,
        "rope_theta": 1e7,
        "quantization_config": BLOCK_CONFIG,
    },
    "gpt-oss-120b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "head_dim": 64,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_hidden_layers": 36,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "attention_bias": True,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "quantization_config": MXFP4_CONFIG,
    },
    "mixtral-8x7b": GQA
    | {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "vocab_size": 32000,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "rope_theta": 1e6,
    },
    "llama-3-8b": GQA
    | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128256, "rope_theta": 5e5},
    # The default model's layout: bf16, stacked experts, tied embeddings and an odd vocabulary.
    "granite-1b": {
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        **GRANITE_1B,
        "tie_word_embeddings": True,
        "attention_multiplier": 1 / 64,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    },
    # The shape and format that scripts/granite_to_fp8.py writes. The head has weights of its own, since random tied
    # ones would predict the token just read; the work is the same.
    "granite-1b-mixtral": {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        **GRANITE_1B,
        "quantization_config": BLOCK_CONFIG,
    },
}
# The families whose routed experts can be written in another format than the shape's own.
REQUANTISED = "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "qwen3_moe"


def all_layers(config: Config) -> range:
    """Draft layers included."""
    return range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0))


def has_indexer(config: Config, layer: int) -> bool:
    """In V3.2 and GLM-5. A draft layer always has its own."""
    return "index_topk" in config and config.get("indexer_types", [])[layer : layer + 1] != ["shared"]


def layer_lists(config: Config) -> dict[str, list[Any]]:
    """The keys that hold one entry a layer, and so follow the depth."""
    layers = range(config["num_hidden_layers"])
    if config["model_type"] == "gpt_oss":
        return {"layer_types": [("sliding_attention", "full_attention")[n % 2] for n in layers]}
    if config["model_type"] == "glm_moe_dsa":
        shares = [max(n - config["index_skip_topk_offset"] + 1, 0) % config["index_topk_freq"] for n in layers]
        return {
            "indexer_types": ["shared" if shared else "full" for shared in shares],
            "mlp_layer_types": ["dense" if n < config["first_k_dense_replace"] else "sparse" for n in layers],
        }
    if config["model_type"] == "deepseek_v4":
        return {"compress_ratios": [(4, 128)[n % 2] if n in layers[2:] else 0 for n in all_layers(config)]}
    return {}


def glm_exclusions(config: Config) -> list[str]:
    """As published, where `indexers_proj` names no tensor: it stands for `indexer.weights_proj`."""
    names = ["lm_head", "model.embed_tokens", "model.norm"]
    for layer in all_layers(config):
        parts = ["input_layernorm", "post_attention_layernorm", "self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"]
        if has_indexer(config, layer):
            parts += ["self_attn.indexers_proj", "self_attn.indexer.k_norm", "self_attn.indexer.k_norm.bias"]
        if layer >= config["first_k_dense_replace"]:
            parts += ["mlp.gate", "mlp.gate.e_score_correction_bias"]
        if layer >= config["num_hidden_layers"]:
            parts += ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
        names += [f"model.layers.{layer}.{part}" for part in parts]
    return names


def nvfp4_exclusions(config: Config) -> list[str]:
    """All but the routed experts, and all of a draft layer, as in NVIDIA's GLM-5.2."""
    sparse = range(config.get("first_k_dense_replace", 0), config["num_hidden_layers"])
    beside = "self_attn*", "mlp.shared_experts*" if "n_shared_experts" in config else "mlp.gate"
    return [
        "lm_head",
        "model.embed_tokens",
        *(f"model.layers.{n}.{part}" for n in all_layers(config) for part in (beside if n in sparse else ["*"])),
    ]


def full_config(shape: str, changes: Config, experts: str | None) -> Config:
    config = COMMON | SHAPES[shape] | changes
    if "dtype" in config:  # The newer name of the same key.
        del config["torch_dtype"]
    for key, entries in layer_lists(config).items():
        config.setdefault(key, entries)
    if experts == "nvfp4":
        config["quantization_config"] = NVFP4_CONFIG | {"ignore": nvfp4_exclusions(config)}
    elif experts == "int4":
        config["quantization_config"] = INT4_CONFIG
    elif config["model_type"] == "glm_moe_dsa":
        config["quantization_config"] = config["quantization_config"] | {
            "modules_to_not_convert": glm_exclusions(config)
        }
    return config
