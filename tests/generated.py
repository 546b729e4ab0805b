"""Small checkpoints of seeded random weights, one for each variant of a model or layout that no mini model has.

generated_cases.py lists them. Only their log-probabilities are stored, in models/generated; record_generated.py
writes those.
"""

import json
import re
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from generated_cases import BLOCK, Config, Layout

MODELS = Path(__file__).parent / "models"
STREAMS = 4
Array = Any


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @staticmethod
    def of(dtype: str, values: Array) -> "Tensor":
        """Rounds to f16, but cuts to bf16, which serves as well for random weights."""
        floats = np.asarray(values, "<f4")
        if dtype == "F8_E8M0":
            return Tensor(dtype, floats.shape, (127 + np.log2(floats).round()).astype(np.uint8).tobytes())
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
        self.model()

    def model(self) -> None:
        config, layout = self.config, self.layout
        self.plain("model.embed_tokens", config["vocab_size"], self.hidden)
        self.norm("model.norm", self.hidden)
        if not config["tie_word_embeddings"]:
            self.plain("lm_head", config["vocab_size"], self.hidden)
        for index in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
            self.layer(f"model.layers.{index}", index)
        if layout.in_kimi_k25:
            self.config = {"architectures": ["KimiK25ForConditionalGeneration"], "text_config": self.config}
            self.tensors = {f"language_model.{name}": tensor for name, tensor in self.tensors.items()}
            self.norm("vision_tower.encoder.final_layernorm", 16)
            self.norm("mm_projector.pre_norm", 16)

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
        (self.latent_attention if "kv_lora_rank" in self.config else self.attention)(f"{name}.self_attn")
        if "index_topk" in self.config and self.config.get("indexer_types", [])[index : index + 1] != ["shared"]:
            self.indexer(f"{name}.self_attn.indexer")
        moe, experts = f"{name}.block_sparse_moe", self.config.get("num_local_experts", 0)
        if family == "minimax_m2":
            self.tensors[f"{moe}.e_score_correction_bias"] = Tensor.of("F32", self.random.uniform(-0.2, 0.2, experts))
        if family in ("mixtral", "minimax_m2"):
            self.plain(f"{moe}.gate", experts, self.hidden)
            for expert in range(experts):
                self.mlp(f"{moe}.experts.{expert}", width, ("w1", "w3", "w2"))
        elif family == "granitemoe":
            self.plain(f"{moe}.router.layer", experts, self.hidden)
            self.plain(f"{moe}.input_linear", experts, 2 * width, self.hidden)
            self.plain(f"{moe}.output_linear", experts, self.hidden, width)
        elif family == "gpt_oss":
            self.gpt_oss_experts(f"{name}.mlp")
        elif family == "qwen3_moe" and index not in self.config["mlp_only_layers"]:
            self.plain(f"{name}.mlp.gate", self.config["num_experts"], self.hidden)
            for expert in range(self.config["num_experts"]):
                self.mlp(f"{name}.mlp.experts.{expert}", self.config["moe_intermediate_size"])
        elif "n_routed_experts" not in self.config or index < self.config["first_k_dense_replace"]:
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
            if self.config.get("attention_bias"):
                self.bias(f"{name}.{projection}.bias", count * head_dim)
        self.linear(f"{name}.o_proj", self.hidden, heads * head_dim)
        family = self.config["model_type"]
        if self.config.get("attention_bias") and family != "glm4_moe":
            self.bias(f"{name}.o_proj.bias", self.hidden)
        for norm, count in (("q_norm", heads), ("k_norm", kv_heads)):
            if family in ("qwen3", "qwen3_moe", "glm4_moe", "minimax_m2"):
                self.norm(f"{name}.{norm}", count * head_dim if family == "minimax_m2" else head_dim)
        if family == "gpt_oss":
            self.tensors[f"{name}.sinks"] = Tensor.of(self.dtype, self.random.uniform(3, 7, heads))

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

    def indexer(self, name: str) -> None:
        heads, head_dim = self.config["index_n_heads"], self.config["index_head_dim"]
        self.linear(f"{name}.wq_b", heads * head_dim, self.config["q_lora_rank"])
        self.linear(f"{name}.wk", head_dim, self.hidden)
        self.norm(f"{name}.k_norm", head_dim)
        self.bias(f"{name}.k_norm.bias", head_dim)
        self.plain(f"{name}.weights_proj", heads, self.hidden)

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

    def gpt_oss_experts(self, name: str) -> None:
        experts, width = self.config["num_local_experts"], self.config["intermediate_size"]
        self.plain(f"{name}.router", experts, self.hidden)
        self.bias(f"{name}.router.bias", experts)
        # The gate and up projections are large enough to meet the clamp, and the down projection makes up for that.
        for part, rows, cols, exponent in (("gate_up", 2 * width, self.hidden, -4), ("down", self.hidden, width, -10)):
            stem, groups = f"{name}.experts.{part}_proj", (experts, rows, cols // 32)
            self.tensors[f"{stem}_blocks"] = self.random_bytes("U8", (*groups, 16))
            self.tensors[f"{stem}_scales"] = self.random_bytes("U8", groups, 127 + exponent, 129 + exponent)
            self.bias(f"{stem}_bias", experts, rows)

    def mlp(self, name: str, width: int, parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> None:
        self.linear(f"{name}.{parts[0]}", width, self.hidden)
        self.linear(f"{name}.{parts[1]}", width, self.hidden)
        self.linear(f"{name}.{parts[2]}", self.hidden, width)

    def norm(self, name: str, width: int) -> None:
        self.tensors[f"{name}.weight"] = Tensor.of(self.dtype, self.random.uniform(0.7, 1.3, width))

    def bias(self, name: str, *shape: int) -> None:
        self.tensors[name] = Tensor.of(self.dtype, self.random.uniform(-0.7, 0.7, shape))

    def random_bytes(self, dtype: str, shape: tuple[int, ...], low: int = 0, end: int = 256) -> Tensor:
        return Tensor(dtype, shape, self.random.randint(low, end, shape, np.uint8).tobytes())

    def four_bit(self, name: str, rows: int, cols: int) -> None:
        codes = self.random_bytes("U8", (rows, cols // 2))
        if self.layout.four_bit == "int4":
            scales = self.random.uniform(0.1, 0.3, (rows, cols // 32)) / cols**0.5
            shape = Tensor("I64", (2,), np.array([rows, cols], "<i8").tobytes())
            parts = {"weight_packed": Tensor("I32", (rows, cols // 8), codes.data), "weight_shape": shape}
            parts["weight_scale"] = Tensor.of("BF16", scales)
        else:
            # Outliers set a real tensor's global scale, so a gate's and its up's differ several times over.
            octaves = self.random.randint(4)
            scale = self.random.uniform(0.1, 0.25) / (2**octaves * cols**0.5)
            lowest = 0x38 + 8 * octaves
            parts = {"weight_scale": self.random_bytes("F8_E4M3", (rows, cols // 16), lowest, lowest + 16)}
            if self.layout.four_bit == "model-opt":
                parts |= {
                    "weight": codes,
                    "weight_scale_2": Tensor.of("F32", scale),
                    "input_scale": Tensor.of("F32", 1),
                }
            else:
                parts |= {"weight_packed": codes, "weight_global_scale": Tensor.of("F32", [1 / scale])}
                parts["input_global_scale"] = Tensor.of("F32", [1])
        self.tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in parts.items()}

    def plain(self, name: str, *shape: int) -> None:
        self.tensors[f"{name}.weight"] = Tensor.of(self.dtype, self.random.uniform(-2, 2, shape) / shape[-1] ** 0.5)

    def linear(self, name: str, rows: int, cols: int, gain: float = 1) -> None:
        layout = self.layout
        if layout.four_bit and re.search(layout.four_bit_modules, name):
            return self.four_bit(name, rows, cols)
        if not layout.scale_name or name.endswith(layout.unquantised):
            return self.plain(name, rows, cols)
        # Every byte but the two NaNs, whose values have a spread of about 100. Scales differ enough to be told apart.
        codes = self.random.randint(0, 254, (rows, cols), np.uint8)
        self.tensors[f"{name}.weight"] = Tensor("F8_E4M3", (rows, cols), (codes + (codes >= 0x7F)).tobytes())
        blocks = (-(-rows // BLOCK), -(-cols // BLOCK))
        shape = {"tensor": layout.single_shape, "channel": (rows, 1), "block": blocks}[layout.strategy]
        scales = gain * self.random.uniform(0.5, 1.5, shape) / (100 * cols**0.5)
        self.tensors[f"{name}.{layout.scale_name}"] = Tensor.of(layout.scale_dtype, scales)
        for scale in layout.static_scales:
            self.tensors[f"{name}.{scale}"] = Tensor.of(layout.scale_dtype, np.full(layout.single_shape, 0.02))


class V4Checkpoint(Checkpoint):
    """DeepSeek-V4's tensors have names of their own."""

    def model(self) -> None:
        self.plain("embed", self.config["vocab_size"], self.hidden)
        self.plain("head", self.config["vocab_size"], self.hidden)
        self.end("")
        layers = self.config["num_hidden_layers"]
        for index in range(layers):
            self.layer(f"layers.{index}", index)
        self.layer("mtp.0", layers)
        self.end("mtp.0.")
        for kind in "eh":
            self.norm(f"mtp.0.{kind}norm", self.hidden)
            self.linear(f"mtp.0.{kind}_proj", self.hidden, self.hidden)

    def end(self, prefix: str) -> None:
        self.mixer(f"{prefix}hc_head", STREAMS, 1)
        self.norm(f"{prefix}norm", self.hidden)

    def layer(self, name: str, index: int) -> None:
        for block in ("attn", "ffn"):
            self.mixer(f"{name}.hc_{block}", STREAMS * (2 + STREAMS), 3)
            self.norm(f"{name}.{block}_norm", self.hidden)
        self.compressed_attention(f"{name}.attn", self.config["compress_ratios"][index])
        self.experts(f"{name}.ffn", is_hashed=index < self.config["num_hash_layers"])

    def floats(self, name: str, spread: float, *shape: int, centre: float = 0) -> None:
        self.tensors[name] = Tensor.of("F32", centre + self.random.uniform(-spread, spread, shape))

    def mixer(self, name: str, rows: int, scales: int) -> None:
        self.floats(f"{name}_fn", 2 / (STREAMS * self.hidden) ** 0.5, rows, STREAMS * self.hidden)
        self.floats(f"{name}_base", 2, rows)
        self.floats(f"{name}_scale", 0.5, scales, centre=1)

    def compressed_attention(self, name: str, ratio: int) -> None:
        keys = "num_attention_heads", "head_dim", "q_lora_rank", "o_groups", "index_n_heads", "index_head_dim"
        heads, head_dim, rank, groups, index_heads, index_dim = (self.config[key] for key in keys)
        grouped = groups * self.config["o_lora_rank"]
        self.linear(f"{name}.wq_a", rank, self.hidden)
        self.norm(f"{name}.q_norm", rank)
        self.linear(f"{name}.wq_b", heads * head_dim, rank)
        self.linear(f"{name}.wkv", head_dim, self.hidden)
        self.norm(f"{name}.kv_norm", head_dim)
        self.linear(f"{name}.wo_a", grouped, heads * head_dim // groups)
        self.linear(f"{name}.wo_b", self.hidden, grouped)
        self.floats(f"{name}.attn_sink", 2, heads, centre=2)
        if ratio:
            self.compressor(f"{name}.compressor", ratio, head_dim)
        if ratio == 4:
            self.linear(f"{name}.indexer.wq_b", index_heads * index_dim, rank)
            self.plain(f"{name}.indexer.weights_proj", index_heads, self.hidden)
            self.compressor(f"{name}.indexer.compressor", ratio, index_dim)

    def compressor(self, name: str, ratio: int, width: int) -> None:
        channels = 2 * width if ratio == 4 else width
        self.plain(f"{name}.wkv", channels, self.hidden)
        self.plain(f"{name}.wgate", channels, self.hidden)
        self.floats(f"{name}.ape", 2, ratio, channels)
        self.norm(f"{name}.norm", width)

    def experts(self, name: str, is_hashed: bool) -> None:
        experts, width = self.config["n_routed_experts"], self.config["moe_intermediate_size"]
        self.plain(f"{name}.gate", experts, self.hidden)
        if is_hashed:
            # Some tokens list an expert twice.
            table = self.random.randint(0, experts, (self.config["vocab_size"], self.config["num_experts_per_tok"]))
            self.tensors[f"{name}.gate.tid2eid"] = Tensor("I64", table.shape, table.astype("<i8").tobytes())
        else:
            self.floats(f"{name}.gate.bias", 0.3, experts)
        # The gate and up projections are large enough to meet the clamp, and the down projection makes up for that.
        sizes = zip(("w1", "w3", "w2"), [(width, self.hidden, 8)] * 2 + [(self.hidden, width, 1 / 128)], strict=True)
        for part, (rows, cols, gain) in sizes:
            self.linear(f"{name}.shared_experts.{part}", rows, cols, gain)
            lowest = 126 + round(np.log2(gain / (3 * cols**0.5)))
            for stem in (f"{name}.experts.{expert}.{part}" for expert in range(experts)):
                self.tensors[f"{stem}.weight"] = self.random_bytes("I8", (rows, cols // 2))
                self.tensors[f"{stem}.scale"] = self.random_bytes("F8_E8M0", (rows, cols // 32), lowest, lowest + 3)


def generate(config: Config, layout: Layout) -> Checkpoint:
    return (V4Checkpoint if config["model_type"] == "deepseek_v4" else Checkpoint)(config, layout)


def write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    entries, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + len(tensor.data)
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(b"".join([struct.pack("<Q", len(header)), header, *(tensor.data for tensor in tensors.values())]))
