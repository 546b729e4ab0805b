"""The configs and formats of generated.py's checkpoints."""

from dataclasses import dataclass, field, replace
from typing import Any

BLOCK = 128
Config = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """How the projections are stored. With no `scale_name` they are not quantised."""

    config: Config = field(default_factory=dict)
    scale_name: str = ""
    scale_dtype: str = "F32"
    strategy: str = "block"
    single_shape: tuple[int, ...] = ()
    static_scales: tuple[str, ...] = ()
    unquantised: tuple[str, ...] = ()
    hf_quant_config: Config | None = None
    # "int4", or NVFP4 as "model-opt" or "compressed-tensors" names it. Only projections whose names match have it.
    four_bit: str = ""
    four_bit_modules: str = r"\.experts\."
    # As the text model beside a vision tower.
    in_kimi_k25: bool = False


def compressed_tensors(strategy: str, **options: Any) -> Layout:
    weights: Config = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy}
    weights["block_structure"] = [BLOCK, BLOCK] if strategy == "block" else None
    section = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}
    return Layout({"quantization_config": section}, "weight_scale", "BF16", strategy, (1,), **options)


BLOCK_FP8 = Layout(
    {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "weight_scale_inv"
)
DYNAMIC_FP8 = Layout(
    {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}, "weight_scale", strategy="tensor"
)
MODEL_OPT = Layout(
    scale_name="weight_scale",
    strategy="tensor",
    static_scales=("input_scale", "k_scale"),
    hf_quant_config={"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}},
)

FOUR_BIT_CT = {"quant_method": "compressed-tensors", "ignore": ["lm_head"]}
INT4_WEIGHTS = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
ALL_BUT_ROUTED = ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]
INT4 = Layout(
    {
        "quantization_config": FOUR_BIT_CT
        | {"config_groups": {"0": {"weights": INT4_WEIGHTS}}, "ignore": ALL_BUT_ROUTED}
    },
    four_bit="int4",
)
NVFP4_WEIGHTS = {"type": "float", "num_bits": 4, "symmetric": True, "strategy": "tensor_group", "group_size": 16}
NVFP4_CT = Layout(
    {"quantization_config": FOUR_BIT_CT | {"config_groups": {"0": {"weights": NVFP4_WEIGHTS}}}},
    four_bit="compressed-tensors",
    four_bit_modules="_proj",
)
NVFP4_MODEL_OPT = Layout(
    hf_quant_config={"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["*.q_*", "*.kv_*"]}},
    four_bit="model-opt",
    four_bit_modules="mlp|o_proj",
)
MXFP4 = Layout({"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["*.self_attn"]}})

LLAMA: Config = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 641,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
}
LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 = LLAMA | {
    "rope_scaling": LLAMA_3_ROPE | {"original_max_position_embeddings": 128},
    "tie_word_embeddings": True,
}
MIXTRAL = LLAMA | {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "intermediate_size": 256,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
GRANITE = MIXTRAL | {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "intermediate_size": 128,
    "tie_word_embeddings": True,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512, "mscale": 1.0, "mscale_all_dim": 0.707}
DEEPSEEK = LLAMA | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-6,
    "rope_scaling": YARN,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
# No side is a multiple of the block, so nothing can be fused or stacked as it is.
RAGGED = {"hidden_size": 200, "q_lora_rank": 160, "kv_lora_rank": 144, "intermediate_size": 300}
RAGGED |= {"moe_intermediate_size": 160, "n_shared_experts": 1, "num_attention_heads": 1, "num_key_value_heads": 1}

# Its heads are wider than the hidden size divided among them.
QWEN3 = LLAMA | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 128, "rms_norm_eps": 1e-6}
QWEN3_MOE = QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 256,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "mlp_only_layers": [0],
}
GLM = LLAMA | {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "head_dim": 128,
    "attention_bias": True,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 192,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
MINIMAX = MIXTRAL | {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "model_type": "minimax_m2",
    "head_dim": 128,
    "rotary_dim": 64,
}
# The experts' nine groups of 32 divide neither among ranks nor into a GPU's blocks of columns.
GPT_OSS = MIXTRAL | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 320,
    "intermediate_size": 288,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128, "truncate": False},
}
NARROW_DEEPSEEK = DEEPSEEK | {"num_attention_heads": 4, "num_key_value_heads": 4, "n_shared_experts": 1}
V32 = NARROW_DEEPSEEK | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 24,
    "num_nextn_predict_layers": 1,
}
# A head of `kv_b_proj` is three and a half blocks of scales.
GLM_5 = V32 | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 3,
    "indexer_types": ["full", "full", "shared"],
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "rope_scaling": None,
    "n_group": 1,
    "topk_group": 1,
}
V4 = LLAMA | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 1,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 24,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 6,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 10.0,
    "expert_dtype": "fp4",
}
UE8M0 = {"quantization_config": BLOCK_FP8.config["quantization_config"] | {"scale_fmt": "ue8m0"}}
V4_LAYOUT = Layout(UE8M0, "scale", "F8_E8M0")

CASES: dict[str, tuple[Config, Layout]] = {
    "deepseek-null-q-rank": (DEEPSEEK | {"q_lora_rank": None, "norm_topk_prob": False}, BLOCK_FP8),
    "deepseek-edge-blocks": (DEEPSEEK | RAGGED, BLOCK_FP8),
    "deepseek-wide-experts": (DEEPSEEK | {"moe_intermediate_size": 512, "num_nextn_predict_layers": 1}, BLOCK_FP8),
    "llama-3-rope": (LLAMA_3, Layout()),
    "llama-f16": (LLAMA | {"torch_dtype": "float16"}, Layout()),
    "granite": (GRANITE, Layout()),
    "dynamic-fp8": (LLAMA, DYNAMIC_FP8),
    "model-opt": (LLAMA, MODEL_OPT),
    "compressed-tensors-tensor": (MIXTRAL, compressed_tensors("tensor", static_scales=("input_scale",))),
    "compressed-tensors-channel": (MIXTRAL, compressed_tensors("channel", unquantised=("v_proj",))),
    "compressed-tensors-block": (MIXTRAL | {"head_dim": 128}, compressed_tensors("block")),
    "qwen3": (QWEN3 | {"attention_bias": True, "tie_word_embeddings": True}, Layout()),
    "qwen3-moe": (QWEN3_MOE, replace(BLOCK_FP8, scale_dtype="BF16")),
    "qwen3-moe-nvfp4": (QWEN3_MOE, NVFP4_CT),
    "glm4-moe": (GLM, compressed_tensors("channel")),
    "minimax-m2": (MINIMAX, BLOCK_FP8),
    "gpt-oss": (GPT_OSS, MXFP4),
    "deepseek-nvfp4": (NARROW_DEEPSEEK, NVFP4_MODEL_OPT),
    "kimi-k25-int4": (NARROW_DEEPSEEK | {"n_group": 1, "topk_group": 1}, replace(INT4, in_kimi_k25=True)),
    "deepseek-v32": (V32, replace(BLOCK_FP8, scale_dtype="F8_E8M0")),
    "glm-5": (GLM_5, BLOCK_FP8),
    # For 16 bits. Rounding swaps tokens at a selection's edge, which with 24 moves transformers' scores by 0.13.
    "glm-5-top-150": (GLM_5 | {"index_topk": 150}, BLOCK_FP8),
    "deepseek-v4": (V4, V4_LAYOUT),
    "deepseek-v4-top-40": (V4 | {"index_topk": 40}, V4_LAYOUT),
}
