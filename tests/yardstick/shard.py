"""Draws random tensors of a chosen gain, and stores them in the format that a config declares."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from fp8_format import Tensors, block_tensors, e8m0_tensors, int4_tensors, mxfp4_tensors, nvfp4_tensors, static_tensors
from shapes import Config

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RESIDUAL_GAIN = 0.5


@dataclass(frozen=True)
class Gains:
    query: float = 1.0
    attention: float = RESIDUAL_GAIN
    # On V4's entries that stand for 128 tokens, which are few beside the window's.
    summary: float = 1.0
    # On gate and up, to reach the activation's clamp; down makes up for it.
    inner: float = 1.0
    mlp: float = RESIDUAL_GAIN
    bias_std: float = 0.01
    routing_bias_std: float = 0.002


# Attention is selective and its share of the result large.
SHARP = Gains(query=2.0, attention=1.5, bias_std=0.3)
# YaRN already sharpens DeepSeek-V3's softmax.
SHARP_YARN = replace(SHARP, query=1.0)
# Set so that a window off by one, a missing clamp or a lost bias costs a tiny model over 0.03 in log-probability.
SHARP_FAMILIES = {
    "deepseek_v3": SHARP_YARN,
    "deepseek_v32": SHARP_YARN,
    "glm_moe_dsa": replace(SHARP, routing_bias_std=0.1),
    "gpt_oss": replace(SHARP, inner=4.0, mlp=3.0, bias_std=0.2),
    "deepseek_v4": replace(SHARP, attention=2.5, summary=1.4, inner=8.0, routing_bias_std=0.2),
}


class Shard:
    """The tensors of one file, drawn from one seed."""

    def __init__(self, config: Config, seed: int, sharp: bool, draft: bool) -> None:
        self.gains = SHARP_FAMILIES.get(config["model_type"], SHARP) if sharp else Gains()
        self.quantisation = config.get("quantization_config", {})
        self.method = self.quantisation.get("quant_method")
        self.v4 = config["model_type"] == "deepseek_v4"
        self.draft = draft
        self.fp4_experts = config.get("expert_dtype") == "fp4"
        self.rng = torch.Generator(DEVICE).manual_seed(seed)
        self.tensors: Tensors = {}

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.rng, device=DEVICE)

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self.rng, device=DEVICE)

    def norm(self, name: str, size: int, gain: float = 1.0) -> None:
        self.tensors[f"{name}.weight"] = (1 + 0.1 * self.normal(size)).bfloat16() * gain

    def plain(self, name: str, rows: int, cols: int, std: float) -> None:
        self.tensors[f"{name}.weight"] = (self.normal(rows, cols) * std).bfloat16()

    def bias(self, name: str, *shape: int) -> None:
        self.tensors[name] = (self.gains.bias_std * self.normal(*shape)).bfloat16()

    def biased(self, name: str, rows: int, cols: int, gain: float = 1.0) -> None:
        self.plain(name, rows, cols, gain / cols**0.5)
        self.bias(f"{name}.bias", rows)

    def mxfp4_experts(self, name: str, experts: int, rows: int, cols: int, gain: float = 1.0) -> None:
        """Uniform E2M1 codes, whose size is 2.93, under scales that differ by block."""
        draw = partial(torch.randint, generator=self.rng, device=DEVICE, dtype=torch.uint8)
        low = 127 + round(math.log2(gain / cols**0.5 / 2.93 / 2.5**0.5))
        self.tensors[f"{name}_blocks"] = draw(256, (experts, rows, cols // 32, 16))
        self.tensors[f"{name}_scales"] = draw(low, low + 2, (experts, rows, cols // 32))
        self.bias(f"{name}_bias", experts, rows)

    def stored(self, name: str, weight: torch.Tensor, input_max: float) -> Tensors:
        routed = ".experts." in name
        if routed and self.fp4_experts:
            return mxfp4_tensors(name, weight)
        if routed and self.method == "compressed-tensors":
            return int4_tensors(name, weight)
        if routed and self.method == "modelopt" and not self.draft:
            # Outliers set a real matrix's global scale, so gate's and up's differ by up to ten times.
            return nvfp4_tensors(name, weight, input_max, headroom=8 ** self.uniform())
        if self.method in ("compressed-tensors", "modelopt"):
            return {f"{name}.weight": weight.bfloat16()}
        if self.v4:
            return e8m0_tensors(name, weight)
        if "weight_block_size" in self.quantisation:
            return block_tensors(name, weight, powers_of_two=self.quantisation.get("scale_fmt") == "ue8m0")
        return static_tensors(name, weight, input_max)

    def linear(self, name: str, rows: int, cols: int, gain: float = 1.0, input_max: float = 8.0) -> None:
        self.tensors |= self.stored(name, self.normal(rows, cols) * (gain / cols**0.5), input_max)

    def mlp(
        self, name: str, hidden: int, inner: int, parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    ) -> None:
        self.linear(f"{name}.{parts[0]}", inner, hidden, self.gains.inner)
        self.linear(f"{name}.{parts[1]}", inner, hidden, self.gains.inner)
        self.linear(f"{name}.{parts[2]}", hidden, inner, self.gains.mlp / self.gains.inner**2, input_max=24.0)
