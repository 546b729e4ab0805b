"""Makes an f32 transformers model round as an FP8 server does, to measure what the format alone costs."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from fp8_format import BLOCK, FP8_MAX
from safetensors import safe_open
from torch.overrides import TorchFunctionMode

# Routers and the head; the indexer's weights for its heads; V4's stream mixers and compressors.
UNROUNDED = (
    ".gate.",
    "router",
    "lm_head",
    "embed_tokens",
    "weights_proj",
    "_hc.",
    "hc_head",
    "compressor.kv_proj",
    "compressor.gate_proj",
    "indexer.kv_proj",
    "indexer.gate_proj",
)
# The names that checkpoints give a layer's KV scales, under `self_attn`.
K_SCALES = ("k_scale", "k_proj.k_scale", "k_proj.output_scale", "kv_scale")
V_SCALES = ("v_scale", "v_proj.v_scale", "v_proj.output_scale", "kv_scale")


def rounded(values: torch.Tensor, scale: torch.Tensor | float) -> torch.Tensor:
    """What comes back from storing `values / scale` as E4M3, saturating."""
    return (values / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float() * scale


class Fp8Activations(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Rounds the input of every GEMM but those that servers keep exact, in groups of 128."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.exact = {
            weight.data_ptr() for name, weight in model.named_parameters() if any(part in name for part in UNROUNDED)
        }

    def __torch_function__(
        self, func: Callable[..., object], _: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        if func is F.linear and args[1].data_ptr() not in self.exact:
            width = args[0].shape[-1]  # GPT-OSS's is no multiple of 128.
            groups = F.pad(args[0], (0, -width % BLOCK)).unflatten(-1, (-1, BLOCK))
            scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / FP8_MAX
            args = (rounded(groups, scale).flatten(-2)[..., :width], *args[1:])
        return func(*args, **(kwargs or {}))


@dataclass
class Fp8KvLayer:
    """Stands in for one layer's KV cache during a forward pass over a whole prompt."""

    k_scale: float
    v_scale: float
    used: bool = False

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object) -> tuple[torch.Tensor, ...]:
        """The cache's interface in transformers. The keys come rotated."""
        self.used = True
        return rounded(keys, self.k_scale), rounded(values, self.v_scale)

    def replace_cache(self, _: object, args: object, kwargs: dict[str, Any]) -> tuple[object, dict[str, Any]]:
        return args, kwargs | {"past_key_values": self}

    def round_latent(self, _: object, __: object, latent: torch.Tensor) -> torch.Tensor:
        """MLA caches the normed latent in FP8, and its rotary key in 16 bits."""
        self.used = True
        return rounded(latent, self.k_scale)


def read_kv_scales(folder: Path) -> dict[str, float]:
    scales: dict[str, float] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = [name for name in list(file.keys()) if name.endswith(K_SCALES + V_SCALES)]
            scales |= {name: float(file.get_tensor(name)) for name in names}
    return scales


@contextlib.contextmanager
def fp8_kv_cache(model: transformers.PreTrainedModel, scales: dict[str, float]) -> Iterator[None]:
    """Rounds what a server would cache, under the checkpoint's `scales`. A missing scale is one."""

    def scale(layer: int, names: tuple[str, ...]) -> float:
        keys = (f"model.layers.{layer}.self_attn.{name}" for name in names)
        return next((scales[key] for key in keys if key in scales), 1.0)

    caches = []
    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(model.model.layers):
            cache = Fp8KvLayer(scale(index, K_SCALES), scale(index, V_SCALES))
            caches.append(cache)
            if hasattr(layer.self_attn, "kv_a_layernorm"):
                hooks.enter_context(layer.self_attn.kv_a_layernorm.register_forward_hook(cache.round_latent))
            else:
                hooks.enter_context(layer.self_attn.register_forward_pre_hook(cache.replace_cache, with_kwargs=True))
        yield
    if not all(cache.used for cache in caches):
        raise ValueError(f"the KV cache of {type(model).__name__} could not be rounded")
