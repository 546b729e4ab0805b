"""The generated checkpoints must show each mistake that servers are known to have made with their families.

A mistake is planted by changing the checkpoint so that a right server computes what a wrong one would.
"""

import json
import statistics
from dataclasses import replace

import numpy as np
import pytest
from generated import MODELS, Tensor, generate
from generated_cases import CASES
from test_accuracy import FLOAT32, FLOAT32_LIMIT
from yardstick.check import logprob_errors


def setting(**changes):
    return lambda checkpoint: checkpoint.config.update(changes)


def each(ending, change):
    """Replaces each tensor whose name ends so."""

    def plant(checkpoint):
        names = [name for name in checkpoint.tensors if name.endswith(ending)]
        assert names
        checkpoint.tensors |= {name: change(checkpoint.tensors[name]) for name in names}

    return plant


def values(tensor):
    if tensor.dtype == "F32":
        return np.frombuffer(tensor.data, "<f4").reshape(tensor.shape)
    return (np.frombuffer(tensor.data, "<u2").astype("<u4") << 16).view("<f4").reshape(tensor.shape)


def mapped(function):
    return lambda tensor: Tensor.of(tensor.dtype, function(values(tensor)))


def swapped_nibbles(tensor):
    codes = np.frombuffer(tensor.data, np.uint8)
    return replace(tensor, data=(codes << 4 | codes >> 4).tobytes())


def halves_for_interleaved(tensor):
    experts, rows = tensor.shape[:2]
    halves = np.frombuffer(tensor.data, np.uint8).reshape(experts, 2, rows // 2, -1)
    return replace(tensor, data=halves.transpose(0, 2, 1, 3).tobytes())


def gate_s_global_scale_for_both(checkpoint):
    for name in [name for name in checkpoint.tensors if name.endswith("up_proj.weight_scale_2")]:
        checkpoint.tensors[name] = checkpoint.tensors[name.replace("up_proj", "gate_proj")]


def an_earlier_layer_s_selection_shared(checkpoint):
    checkpoint.config["indexer_types"] = ["full", "shared", "shared"]
    kept = (item for item in checkpoint.tensors.items() if "layers.1.self_attn.indexer" not in item[0])
    checkpoint.tensors = dict(kept)


def exponents_plus(shift):
    return lambda scales: replace(scales, data=bytes(code + shift for code in scales.data))


def no_clamp(checkpoint):
    """Shrinks `up` to within the limit, and makes up for that in the shared expert's down projection."""
    each("shared_experts.w3.scale", exponents_plus(-6))(checkpoint)
    each("shared_experts.w2.scale", exponents_plus(6))(checkpoint)


def transposed_comb(weights):
    return np.concatenate([weights[:8], weights[8:].reshape(4, 4, -1).swapaxes(0, 1).reshape(weights[8:].shape)])


def overlapping_halves_swapped(checkpoint):
    for leaf, axis in (("wkv.weight", 0), ("wgate.weight", 0), ("ape", 1)):
        each(f"layers.1.attn.compressor.{leaf}", mapped(lambda it, axis=axis: np.roll(it, 512, axis)))(checkpoint)


def hashed_layer_routed_by_score(checkpoint):
    checkpoint.config["num_hash_layers"] = 0
    del checkpoint.tensors["layers.0.ffn.gate.tid2eid"]
    checkpoint.tensors["layers.0.ffn.gate.bias"] = Tensor.of("F32", np.zeros(8))


GATE_UP = ("gate_up_proj_blocks", "gate_up_proj_scales", "gate_up_proj_bias")
FAULTS = {
    "a window one too long": ("gpt-oss", setting(sliding_window=25)),
    "no window": ("gpt-oss", setting(layer_types=["full_attention"] * 2)),
    "YaRN's bounds rounded": (
        "gpt-oss",
        setting(rope_scaling=CASES["gpt-oss"][0]["rope_scaling"] | {"truncate": True}),
    ),
    "no sinks": ("gpt-oss", each("sinks", mapped(lambda sinks: sinks - 100))),
    "sinks counted twice": ("gpt-oss", each("sinks", mapped(lambda sinks: sinks + np.log(2)))),
    "no router bias": ("gpt-oss", each("router.bias", mapped(np.zeros_like))),
    "two ranks add the down bias": ("gpt-oss", each("down_proj_bias", mapped(lambda bias: 2 * bias))),
    "two ranks add the output bias": ("gpt-oss", each("o_proj.bias", mapped(lambda bias: 2 * bias))),
    "gate and up not interleaved": ("gpt-oss", each(GATE_UP, halves_for_interleaved)),
    "MXFP4's high half first": ("gpt-oss", each("_blocks", swapped_nibbles)),
    "INT4's high half first": ("kimi-k25-int4", each("weight_packed", swapped_nibbles)),
    "one global scale for gate and up": ("deepseek-nvfp4", gate_s_global_scale_for_both),
    "the global scale multiplies": ("qwen3-moe-nvfp4", each("o_proj.weight_global_scale", mapped(np.reciprocal))),
    "MiniMax's whole head turned": ("minimax-m2", setting(rotary_dim=128)),
    "repeated KV heads count twice": ("minimax-m2", each("k_norm.weight", mapped(lambda weight: weight / 2**0.5))),
    "GLM's whole head turned": ("glm4-moe", setting(partial_rotary_factor=1)),
    "no bias on the keys": ("glm4-moe", each("k_proj.bias", mapped(np.zeros_like))),
    "V3.2's indexer paired as its attention is": ("deepseek-v32", setting(indexer_rope_interleave=True)),
    "GLM's indexer paired as V3.2's is": ("glm-5", setting(indexer_rope_interleave=False)),
    "dense attention": ("deepseek-v32", setting(index_topk=2048)),
    "one token too many selected": ("deepseek-v32", setting(index_topk=25)),
    "no bias on the indexer's keys": ("deepseek-v32", each("k_norm.bias", mapped(np.zeros_like))),
    "the indexer's weights negated": ("deepseek-v32", each("weights_proj.weight", mapped(np.negative))),
    "the wrong layer's selection shared": ("glm-5", an_earlier_layer_s_selection_shared),
    "V4 with one table of RoPE": ("deepseek-v4", setting(compress_rope_theta=1e4, rope_scaling=None)),
    "V4's entries without YaRN": ("deepseek-v4", setting(rope_scaling=None)),
    "V4's window one too long": ("deepseek-v4", setting(sliding_window=25)),
    "V4 attends to every entry": ("deepseek-v4", setting(index_topk=512)),
    "V4 without sinks": ("deepseek-v4", each("attn_sink", mapped(lambda sinks: sinks - 100))),
    "V4's heavy runs have no position bias": ("deepseek-v4", each("2.attn.compressor.ape", mapped(np.zeros_like))),
    "V4's runs overlap by the wrong halves": ("deepseek-v4", overlapping_halves_swapped),
    "V4's comb transposed": ("deepseek-v4", each(("ffn_fn", "ffn_base"), mapped(transposed_comb))),
    "V4 with one round of Sinkhorn": ("deepseek-v4", setting(hc_sinkhorn_iters=1)),
    "V4 without hash routing": ("deepseek-v4", hashed_layer_routed_by_score),
    "V4's shared expert not clamped": ("deepseek-v4", no_clamp),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_far_past_the_limit(launch, tmp_path, fault):
    case, plant = FAULTS[fault]
    checkpoint = generate(*CASES[case])
    plant(checkpoint)
    server = launch(checkpoint.write(tmp_path), *FLOAT32, "--served-model-name", "planted")
    prompts = map(json.loads, (MODELS / "generated" / f"{case}.jsonl").read_text().splitlines())
    error = statistics.fmean(error for prompt in prompts for error in logprob_errors(server.url, "planted", prompt))
    print(f"{fault}: {error:.4f}")
    assert error > 10 * FLOAT32_LIMIT
