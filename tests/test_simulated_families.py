"""The generated checkpoints of the families with biases, norms of heads, windows, four bits or indexers, simulated."""

import pytest
from generated import MODELS, generate
from generated_cases import CASES
from test_accuracy import REAL_16_BIT_LIMIT, check, describe, drafts
from test_simulated_gpu import CARDS, simulated

SMALL = ("--device", "cuda", "--strict-kernels", "--max-num-seqs", 2, "--kv-cache-memory-bytes", 4 << 20)


# Activations stay in 16 bits: the A100 has no FP8, and on the H100 steps of 16 tokens run on the `latency` kernels.
@pytest.mark.parametrize(
    ("case", "card", "step_tokens", "flags"),
    [
        ("gpt-oss", "h100", 96, ("-tp", 2)),
        ("gpt-oss", "l40", 96, ("--moe-backend", "cutlass", "--batch-invariant")),
        ("gpt-oss", "a100", 8, ("--moe-backend", "latency")),
        ("qwen3-moe-nvfp4", "a100", 96, ()),
        ("glm4-moe", "a100", 96, drafts(1)),
        ("minimax-m2", "h100", 16, ("-tp", 2)),
        ("kimi-k25-int4", "h100", 96, ()),
        ("glm-5-top-150", "a100", 96, drafts(1)),
        ("deepseek-v4-top-40", "a100", 96, ("-tp", 2, *drafts(1))),
    ],
    ids=describe,
)
def test_a_family_gives_the_recorded_scores(launch, tmp_path, case, card, step_tokens, flags):
    folder = generate(*CASES[case]).write(tmp_path)
    env = simulated(**CARDS[card], GPUSIM_CARDS="2")
    server = launch(folder, *SMALL, "--max-num-batched-tokens", step_tokens, *flags, env=env)
    check(server, MODELS / "generated" / f"{case}.jsonl", "--max-error", REAL_16_BIT_LIMIT)


def test_an_indexer_with_the_wrong_pairing_ends_start_up(octavo, tmp_path):
    folder = generate(*CASES["glm-5-top-150"]).write(tmp_path)
    env = simulated(**CARDS["a100"]) | {"OCTAVO_BREAK": "pairing"}
    result = octavo("serve", folder, "--port", 0, *SMALL, "--max-num-batched-tokens", 1, env=env)
    assert result.returncode == 1 and "the indexer's selection for row" in result.stderr, result.stderr
