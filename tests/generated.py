"""Small checkpoints of seeded random weights, one for each variant of a model or layout that no mini model has.

Only their log-probabilities are stored, in models/generated; record_generated.py writes those.
"""

import json
import shutil
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

MODELS = Path(__file__).parent / "models"
BLOCK = 128
Config = dict[str, Any]
Array = Any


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
}


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @staticmethod
    def of(dtype: str, values: Array) -> "Tensor":
        """Rounds to f16, but cuts to bf16, which serves as well for random weights."""
        floats = np.asarray(values, "<f4")
        stored = (floats.view("<u4") >> 16).astype("<u2") if dtype == "BF16" else floats
        return Tensor(dtype, floats.shape, (floats.astype("<f2") if dtype == "F16" else stored).tobytes())


class Checkpoint:
    """A case's config and tensors, which a test may damage before it writes them."""

    def __init__(self, config: Config, layout: Layout) -> None:
        self.config, self.layout, self.hidden = config | layout.config, layout, config["hidden_size"]
        self.dtype = "F16" if config["torch_dtype"] == "float16" else "BF16"
        # This generator's stream is frozen across numpy's versions.
        self.random = np.random.RandomState(0)
        self.tensors: dict[str, Tensor] = {}
        self.plain("model.embed_tokens", config["vocab_size"], self.hidden)
        self.norm("model.norm", self.hidden)
        if not config["tie_word_embeddings"]:
            self.plain("lm_head", config["vocab_size"], self.hidden)
        for index in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
            self.layer(f"model.layers.{index}", index)

    def write(self, folder: Path) -> Path:
        """In two shards, which part most weights from their scales."""
        folder.mkdir(parents=True, exist_ok=True)
        weight_map = {name: f"model-{index % 2 + 1}-of-2.safetensors" for index, name in enumerate(self.tensors)}
        for file in set(weight_map.values()):
            write_shard(folder / file, {name: self.tensors[name] for name in weight_map if weight_map[name] == file})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        (folder / "config.json").write_text(json.dumps(self.config))
        if self.layout.hf_quant_config:
            (folder / "hf_quant_config.json").write_text(json.dumps(self.layout.hf_quant_config))
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(MODELS / "mixtral-mini" / file, folder)
        return folder

    def layer(self, name: str, index: int) -> None:
        self.norm(f"{name}.input_layernorm", self.hidden)
        self.norm(f"{name}.post_attention_layernorm", self.hidden)
        family, width = self.config["model_type"], self.config["intermediate_size"]
        (self.latent_attention if family == "deepseek_v3" else self.attention)(f"{name}.self_attn")
        moe, experts = f"{name}.block_sparse_moe", self.config.get("num_local_experts", 0)
        if family == "mixtral":
            self.plain(f"{moe}.gate", experts, self.hidden)
            for expert in range(experts):
                self.mlp(f"{moe}.experts.{expert}", width, ("w1", "w3", "w2"))
        elif family == "granitemoe":
            self.plain(f"{moe}.router.layer", experts, self.hidden)
            self.plain(f"{moe}.input_linear", experts, 2 * width, self.hidden)
            self.plain(f"{moe}.output_linear", experts, self.hidden, width)
        elif family == "llama" or index < self.config["first_k_dense_replace"]:
            self.mlp(f"{name}.mlp", width)
        else:
            self.deepseek_experts(f"{name}.mlp")
        if index == self.config["num_hidden_layers"]:
            self.plain(f"{name}.eh_proj", self.hidden, 2 * self.hidden)
            for norm in ("enorm", "hnorm", "shared_head.norm"):
                self.norm(f"{name}.{norm}", self.hidden)

    def attention(self, name: str) -> None:
        heads, kv_heads = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        head_dim = self.config.get("head_dim", self.hidden // heads)
        for projection, count in (("q_proj", heads), ("k_proj", kv_heads), ("v_proj", kv_heads)):
            self.linear(f"{name}.{projection}", count * head_dim, self.hidden)
        self.linear(f"{name}.o_proj", self.hidden, heads * head_dim)

    def latent_attention(self, name: str) -> None:
        heads, query_rank, latent = (self.config[key] for key in ("num_attention_heads", "q_lora_rank", "kv_lora_rank"))
        plain, rotary, value = (self.config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
        if query_rank:
            self.linear(f"{name}.q_a_proj", query_rank, self.hidden)
            self.norm(f"{name}.q_a_layernorm", query_rank)
            self.linear(f"{name}.q_b_proj", heads * (plain + rotary), query_rank)
        else:
            self.linear(f"{name}.q_proj", heads * (plain + rotary), self.hidden)
        self.linear(f"{name}.kv_a_proj_with_mqa", latent + rotary, self.hidden)
        self.norm(f"{name}.kv_a_layernorm", latent)
        self.linear(f"{name}.kv_b_proj", heads * (plain + value), latent)
        self.linear(f"{name}.o_proj", self.hidden, heads * value)

    def deepseek_experts(self, name: str) -> None:
        experts, width = self.config["n_routed_experts"], self.config["moe_intermediate_size"]
        self.plain(f"{name}.gate", experts, self.hidden)
        # Every biased score is negative, so masking a group with zero would choose its experts.
        self.tensors[f"{name}.gate.e_score_correction_bias"] = Tensor.of(
            "F32", self.random.uniform(-40.3, -40, experts)
        )
        self.mlp(f"{name}.shared_experts", self.config["n_shared_experts"] * width)
        for expert in range(experts):
            self.mlp(f"{name}.experts.{expert}", width)

    def mlp(self, name: str, width: int, parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> None:
        self.linear(f"{name}.{parts[0]}", width, self.hidden)
        self.linear(f"{name}.{parts[1]}", width, self.hidden)
        self.linear(f"{name}.{parts[2]}", self.hidden, width)

    def norm(self, name: str, width: int) -> None:
        self.tensors[f"{name}.weight"] = Tensor.of(self.dtype, self.random.uniform(0.7, 1.3, width))

    def plain(self, name: str, *shape: int) -> None:
        self.tensors[f"{name}.weight"] = Tensor.of(self.dtype, self.random.uniform(-2, 2, shape) / shape[-1] ** 0.5)

    def linear(self, name: str, rows: int, cols: int) -> None:
        layout = self.layout
        if not layout.scale_name or name.endswith(layout.unquantised):
            return self.plain(name, rows, cols)
        # Every byte but the two NaNs, whose values have a spread of about 100. Scales differ enough to be told apart.
        codes = self.random.randint(0, 254, (rows, cols), np.uint8)
        self.tensors[f"{name}.weight"] = Tensor("F8_E4M3", (rows, cols), (codes + (codes >= 0x7F)).tobytes())
        blocks = (-(-rows // BLOCK), -(-cols // BLOCK))
        shape = {"tensor": layout.single_shape, "channel": (rows, 1), "block": blocks}[layout.strategy]
        scales = self.random.uniform(0.5, 1.5, shape) / (100 * cols**0.5)
        self.tensors[f"{name}.{layout.scale_name}"] = Tensor.of(layout.scale_dtype, scales)
        for scale in layout.static_scales:
            self.tensors[f"{name}.{scale}"] = Tensor.of(layout.scale_dtype, np.full(layout.single_shape, 0.02))


def write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    entries, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + len(tensor.data)
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(b"".join([struct.pack("<Q", len(header)), header, *(tensor.data for tensor in tensors.values())]))
