"""Whole models on tcgen05's block-scaled MMAs, on a simulated B200."""

import re
from dataclasses import replace

import numpy as np
import pytest
from generated import MODELS, Tensor, generate
from generated_cases import CASES, UE8M0
from test_accuracy import REAL_16_BIT_LIMIT, check
from test_simulated_families import SMALL
from test_simulated_gpu import CARDS, simulated

# The yardstick's limit: a quarter above the error that its reference.py prints for FP8 activations alone.
V4_FP8_LIMIT = 1.25 * 0.1374
# One back end for each layer leaves fewer kernels to compile.
ON_DEEPGEMM = (*SMALL, "--max-num-batched-tokens", 32, "--batch-invariant")


@pytest.mark.parametrize(
    ("case", "flags", "limit"),
    [("deepseek-v4-top-40", ("-dp", 2, "-ep"), V4_FP8_LIMIT), ("deepseek-nvfp4", (), REAL_16_BIT_LIMIT)],
)
def test_a_microscaled_checkpoint_gives_the_recorded_scores(launch, tmp_path, case, flags, limit):
    folder = generate(*CASES[case]).write(tmp_path)
    server = launch(folder, *ON_DEEPGEMM, *flags, env=simulated(**CARDS["b200"], GPUSIM_CARDS="2"))
    assert re.search(r"experts .*fp4.*\n.* deepgemm uses block-scaled MMAs", server.log()), server.log()
    check(server, MODELS / "generated" / f"{case}.jsonl", "--max-error", limit)


def test_one_scale_that_is_no_power_of_two_keeps_its_kind_of_projection_on_f32_scales(launch, tmp_path):
    config, layout = CASES["deepseek-v32"]
    checkpoint = generate(config, replace(layout, config=UE8M0, scale_dtype="F32"))
    for name, tensor in checkpoint.tensors.items():
        if name.endswith("_scale_inv"):
            scales = np.full(tensor.shape, 2.0**-11)
            scales[-1, -1] *= 1.5 if name.startswith("model.layers.1.self_attn.o_proj") else 2
            checkpoint.tensors[name] = Tensor.of("F32", scales)
    server = launch(checkpoint.write(tmp_path), *ON_DEEPGEMM, env=simulated(**CARDS["b200"]), wait=False)
    server.wait_for_log("constants: ")
    uses = dict(re.findall(r"INFO +(\w.*fp8-block).*\n.* deepgemm uses (block-scaled|f32)", server.log()))
    assert uses.pop("project 256x512 fp8-block") == "f32"
    assert set(uses.values()) == {"block-scaled"}
