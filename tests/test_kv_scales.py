"""An FP8 KV cache reads a checkpoint's KV scales, on the simulated GPU."""

import json
import shutil
import statistics
import struct

import numpy as np
import pytest
from generated import MODELS, Tensor, write_shard
from test_simulated_gpu import TINY, recorded, simulated
from yardstick.check import logprob_errors, reply_matches

MINIS = MODELS.parent / "yardstick/minis"
FP8_CACHE = ("--kv-cache-dtype", "fp8")
# Steps of 16 tokens take the prefill kernels, and few others need to be compiled for them.
SMALL = ("--served-model-name", "mini", *TINY, "--max-num-batched-tokens", 16)
# A power of two, so that nothing is rounded. Values near one then saturate E4M3, or fall among its last subnormals.
FACTOR = 2.0**9
# Each layer spells its scales another way.
GQA_NAMES = [
    ("k_scale", "v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
]
MLA_NAMES = ["k_scale", "kv_scale", "k_proj.k_scale"]
ATTENTION = "model.layers.1.self_attn"


@pytest.fixture(scope="module")
def simulator():
    return simulated()


def read_tensors(model):
    file = (MODELS / model / "model.safetensors").read_bytes()
    start = 8 + struct.unpack("<Q", file[:8])[0]
    entries = json.loads(file[8:start])
    entries.pop("__metadata__", None)
    data = file[start:]
    return {
        name: Tensor(entry["dtype"], tuple(entry["shape"]), data[slice(*entry["data_offsets"])])
        for name, entry in entries.items()
    }


def write_model(folder, model, tensors):
    shutil.copytree(MODELS / model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    write_shard(folder / "model.safetensors", tensors)
    return folder


def times(tensor, factor):
    bits = np.frombuffer(tensor.data, "<u2").astype("<u4") << 16 if tensor.dtype == "BF16" else tensor.data
    return Tensor.of(tensor.dtype, np.frombuffer(bits, "<f4").reshape(tensor.shape) * factor)


def out_of_range(model):
    """Tensors with the model's function but with its KV outside E4M3's range, and the scales that bring it back."""
    tensors = read_tensors(model)
    scales = {}
    for layer in range(3):
        # Keys and values go opposite ways, and so do neighbouring layers, so that a scale in the wrong place shows.
        k_scale = FACTOR if layer % 2 == 0 else 1 / FACTOR
        v_scale = 1 / k_scale
        if model == "mixtral-mini":
            factors = {"k_proj.weight_scale": k_scale, "q_proj.weight_scale": 1 / k_scale}
            factors |= {"v_proj.weight_scale": v_scale, "o_proj.weight_scale": 1 / v_scale}
            own = dict(zip(GQA_NAMES[layer], (k_scale, v_scale), strict=True))
        else:
            factors = {"kv_a_layernorm.weight": k_scale, "kv_b_proj.weight_scale_inv": 1 / k_scale}
            own = {MLA_NAMES[layer]: k_scale}
        module = f"model.layers.{layer}.self_attn"
        for name, factor in factors.items():
            tensors[f"{module}.{name}"] = times(tensors[f"{module}.{name}"], factor)
        scales |= {f"{module}.{name}": Tensor.of("F32", scale) for name, scale in own.items()}
    return tensors, scales


def mean_error(server, model):
    cases = [case for case in recorded(model, "logprobs.jsonl") if len(case["prompt"]) < 200]
    return statistics.fmean(error for case in cases for error in logprob_errors(server.url, "mini", case))


@pytest.mark.parametrize("model", ["mixtral-mini", "deepseek-v3-mini"])
def test_kv_outside_the_range_of_e4m3_is_right_only_with_its_scales(launch, simulator, tmp_path, model):
    limit = 1.25 * json.loads((MINIS / f"{model}.json").read_text())["activations_and_kv"]["short"]
    tensors, scales = out_of_range(model)

    scaled = launch(write_model(tmp_path / "scaled", model, tensors | scales), *SMALL, *FP8_CACHE, env=simulator)
    assert scaled.log().count("the FP8 KV cache uses the checkpoint's KV scales\n") == 1
    scaled_error = mean_error(scaled, model)
    # A reply takes the decode kernels, which append to the cache themselves.
    chat = min(recorded(model, "chats.jsonl"), key=lambda chat: len(json.dumps(chat)))
    assert reply_matches(scaled.url, "mini", chat)

    unscaled = launch(write_model(tmp_path / "unscaled", model, tensors), *SMALL, *FP8_CACHE, env=simulator)
    assert "the FP8 KV cache uses scales of one" in unscaled.log()
    unscaled_error = mean_error(unscaled, model)
    print(f"mean error {scaled_error:.3f} with the scales, {unscaled_error:.3f} without; limit {limit:.3f}")
    assert scaled_error <= limit < unscaled_error


def with_scales(folder, scales):
    tensors = {f"{ATTENTION}.{name}": Tensor.of("F32", scale) for name, scale in scales.items()}
    return write_model(folder / "model", "mixtral-mini", read_tensors("mixtral-mini") | tensors)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"k_scale": 2}, "k_scale` has no `v_scale` beside it"),
        ({"v_proj.v_scale": 2}, "v_proj.v_scale` has no `k_scale` beside it"),
        ({"k_scale": 2, "v_scale": 0}, "v_scale` is 0.0, but a KV scale must be a normal number above zero"),
        ({"kv_scale": -1}, "kv_scale` is -1.0, but"),
        ({"kv_scale": float("inf")}, "kv_scale` holds inf"),
        ({"k_scale": [1, 2], "v_scale": [1, 2]}, "k_scale` has the shape [2], but per-head KV scales are not served"),
    ],
)
def test_a_scale_that_an_fp8_cache_cannot_use_is_named(octavo, simulator, tmp_path, scales, message):
    result = octavo("serve", with_scales(tmp_path, scales), "--port", 0, *SMALL, *FP8_CACHE, env=simulator)
    assert result.returncode == 1
    assert f"`{ATTENTION}.{message}" in result.stderr
    assert "weights loaded" not in result.stdout + result.stderr


@pytest.mark.parametrize("flags", [(), SMALL], ids=["cpu", "gpu"])
def test_a_16_bit_cache_skips_the_scales(launch, simulator, tmp_path, flags):
    server = launch(with_scales(tmp_path, {"k_scale": [0, -1]}), *flags, env=simulator)
    assert "KV scales" not in server.log()
