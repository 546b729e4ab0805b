"""A broken checkpoint stops start-up with a message that names the tensor or the file."""

import copy
import json

import pytest
from generated import Tensor, generate, write_shard
from generated_cases import CASES

MLP = "model.layers.0.mlp"
EXPERT = "model.layers.1.mlp.experts.7.up_proj"
SHARD = "model-2-of-2.safetensors"


@pytest.fixture(scope="module")
def whole():
    return generate(*CASES["deepseek-edge-blocks"])


@pytest.fixture
def refusal(launch):
    def start(folder):
        server = launch(folder, wait=False)
        assert server.process.wait(timeout=120) == 1
        assert "ready after" not in server.log() and "panicked" not in server.log()
        return server.log()

    return start


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        (f"{EXPERT}.weight", None, "is missing"),
        (f"{EXPERT}.weight_scale_inv", None, "is FP8, but has no"),
        ("model.layers.1.mlp.gate.e_score_correction_bias", None, "is missing"),
        ("lm_head.weight", None, "is missing"),
        (f"{MLP}.down_proj.weight", Tensor("F8_E4M3", (300, 200), bytes(60000)), "implies [200, 300]"),
        (f"{MLP}.down_proj.weight", Tensor("F8_E5M2", (200, 300), bytes(60000)), "is F8_E5M2"),
        (f"{MLP}.down_proj.weight_scale_inv", Tensor.of("F32", [[1, 1]] * 3), "must be [2, 3]"),
        (f"{MLP}.down_proj.weight_scale_inv", Tensor("U8", (2, 3), bytes(6)), "is U8"),
        (f"{MLP}.down_proj.weight_scale_inv", Tensor.of("F32", [[1, 1, float("nan")]] * 2), "holds NaN"),
        (f"{EXPERT}.weight", Tensor("BF16", (160, 200), bytes(64000)), "runs as one with"),
        (f"{MLP}.down_proj.bias", Tensor.of("BF16", [0] * 200), "is no part of"),
        ("model.layers.2.input_layernorm.weight", Tensor.of("BF16", [1] * 200), "is no part of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_tensor_is_named(refusal, whole, tmp_path, name, tensor, problem):
    checkpoint = copy.copy(whole)
    checkpoint.tensors = {name: tensor for name, tensor in (whole.tensors | {name: tensor}).items() if tensor}
    log = refusal(checkpoint.write(tmp_path))
    assert f"`{name}`" in log and problem in log, log


def test_a_scale_that_is_only_in_the_index_is_named(refusal, whole, tmp_path):
    files = json.loads((whole.write(tmp_path) / "model.safetensors.index.json").read_text())["weight_map"]
    lost = f"{EXPERT}.weight_scale_inv"
    kept = {name: whole.tensors[name] for name, file in files.items() if file == files[lost] and name != lost}
    write_shard(tmp_path / files[lost], kept)
    assert f"{files[lost]}: tensor `{lost}` is missing" in refusal(tmp_path)


def test_a_cut_or_missing_shard_is_named(refusal, whole, tmp_path):
    shard = whole.write(tmp_path) / SHARD
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{SHARD}: is cut short" in refusal(tmp_path)
    shard.unlink()
    assert f"{SHARD}: No such file" in refusal(tmp_path)


def test_a_hash_table_that_names_no_expert_is_refused(refusal, tmp_path):
    checkpoint, name = generate(*CASES["deepseek-v4"]), "layers.0.ffn.gate.tid2eid"
    table = checkpoint.tensors[name]
    checkpoint.tensors[name] = Tensor("I64", table.shape, table.data[:-8] + (8).to_bytes(8, "little"))
    assert f"`{name}` names expert 8, but there are 8" in refusal(checkpoint.write(tmp_path))
