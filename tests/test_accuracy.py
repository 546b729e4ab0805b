"""The CPU against transformers, measured by the yardstick's check.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from generated import MODELS, generate
from generated_cases import CASES

YARDSTICK = Path(__file__).parent / "yardstick"
FLOAT32 = ("--dtype", "float32")
EXPERT_PARALLEL = ("-tp", 2, "--enable-expert-parallel")

# Limits on the mean error of log-probabilities. The yardstick allows 0.01 in f32, which a small fault can pass.
FLOAT32_LIMIT = 0.001
MINI_16_BIT_LIMIT = 0.25
REAL_16_BIT_LIMIT = 0.05


def drafts(count, method="mtp"):
    return "--speculative-config", json.dumps({"method": method, "num_speculative_tokens": count})


def check(server, file, *options):
    command = [sys.executable, YARDSTICK / "check.py", file, "--url", server.url, *map(str, options)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"no_proxy": "*"})
    print(result.stdout, end="")
    assert result.returncode == 0, result.stdout + result.stderr


def describe(value):
    return " ".join(map(str, value)) or "default" if isinstance(value, tuple) else None


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("deepseek-v3-mini", ()),
        ("deepseek-v3-mini", FLOAT32),
        ("deepseek-v3-mini", (*FLOAT32, *EXPERT_PARALLEL)),
        ("mixtral-mini", ()),
        ("mixtral-mini", FLOAT32),
        ("mixtral-mini", ("-tp", 2)),
        ("mixtral-mini", (*FLOAT32, "-tp", 2)),
        ("mixtral-mini", (*FLOAT32, *EXPERT_PARALLEL)),
    ],
    ids=describe,
)
def test_a_mini_model_gives_the_recorded_scores_and_every_recorded_reply(launch, model, flags):
    server = launch(MODELS / model, *flags)
    check(
        server,
        MODELS / model / "logprobs.jsonl",
        "--max-error",
        FLOAT32_LIMIT if "float32" in flags else MINI_16_BIT_LIMIT,
    )
    # The yardstick asks for 98%. Every reply matches today, so any loss is a regression.
    check(server, MODELS / model / "chats.jsonl", "--min-share", 1)


@pytest.mark.parametrize(
    "flags", [drafts(1), (*drafts(3), *EXPERT_PARALLEL, "--max-num-batched-tokens", 37)], ids=describe
)
def test_drafts_keep_the_replies_and_nearly_all_first_ones_are_accepted(launch, deepseek_mini, flags):
    server = launch(deepseek_mini, *flags)
    check(server, deepseek_mini / "logprobs.jsonl", "--max-error", MINI_16_BIT_LIMIT)
    check(server, deepseek_mini / "chats.jsonl", "--min-share", 1)
    lines = server.request("/metrics")[1].splitlines()
    [first] = [line for line in lines if "accepted_tokens_per_pos_total" in line and 'position="0"' in line]
    share = float(first.split()[-1]) / server.metric("vllm:spec_decode_num_drafts_total")
    print(f"{share:.1%} of first drafts were accepted")
    assert share >= 0.95


@pytest.mark.parametrize(("model", "method"), [("mixtral-mini", "suffix"), ("deepseek-v3-mini", "ngram")])
def test_drafts_from_a_request_s_own_tokens_keep_the_replies(launch, model, method):
    server = launch(MODELS / model, *drafts(7, method))
    check(server, MODELS / model / "chats.jsonl", "--min-share", 1)
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


def test_drafts_do_not_change_sampled_output(launch, deepseek_mini):
    def choices(server):
        body = {"prompt": "What is 123 + 456?", "max_tokens": 48, "ignore_eos": True, "n": 8, "seed": 1, "logprobs": 1}
        body |= {"model": json.loads(server.request("/v1/models")[1])["data"][0]["id"]}
        settings = [{"temperature": 1.5}, {"temperature": 1.2, "top_p": 0.9, "frequency_penalty": 0.3}]
        settings += [
            {"structured_outputs": {"regex": r"(\d\+\d\+\d=\d\d, ){9}"}},
            {"allowed_token_ids": [*range(20, 99)]},
        ]
        return [server.post("/v1/completions", body | setting)["choices"] for setting in settings]

    drafting = launch(deepseek_mini, *FLOAT32, *drafts(3))
    sampled = choices(drafting)
    assert sampled == choices(launch(deepseek_mini, *FLOAT32))
    assert len({choice["text"] for choice in sampled[0]}) > 1
    accepted = drafting.metric("vllm:spec_decode_num_accepted_tokens_total")
    assert 0 < accepted < drafting.metric("vllm:spec_decode_num_draft_tokens_total")


SPREAD_CASES = [
    ("deepseek-wide-experts", ("-tp", 2)),
    ("deepseek-wide-experts", ("-tp", 4, *drafts(1))),
    ("deepseek-null-q-rank", ("-tp", 4, "--enable-expert-parallel")),
    ("granite", ("-tp", 4)),
    ("granite", EXPERT_PARALLEL),
    ("compressed-tensors-channel", ("-tp", 2)),
    ("compressed-tensors-block", ("-tp", 2)),
    ("qwen3", ("-tp", 4)),
    ("qwen3-moe", ("-dp", 2, *EXPERT_PARALLEL)),
    ("qwen3-moe-nvfp4", ("-tp", 4)),
    ("glm4-moe", ("-tp", 2, *drafts(2))),
    ("glm4-moe", ("-dp", 2, "-ep", *drafts(1))),
    ("minimax-m2", ("-tp", 4, "-ep")),
    ("gpt-oss", ("-tp", 4)),
    ("gpt-oss", (*EXPERT_PARALLEL, "--max-num-batched-tokens", 19)),
    ("gpt-oss", ("-dp", 2, "-tp", 2)),
    ("deepseek-nvfp4", EXPERT_PARALLEL),
    ("kimi-k25-int4", ("-tp", 4, "-dcp", 2)),
    ("kimi-k25-int4", ("-dp", 2, "-ep")),
    ("deepseek-v32", (*EXPERT_PARALLEL, "--max-num-batched-tokens", 19, *drafts(2))),
    ("glm-5", ("-dp", 2, *EXPERT_PARALLEL, "--max-num-batched-tokens", 37, *drafts(1))),
    ("deepseek-v4", ("-tp", 2, "--max-num-batched-tokens", 19, *drafts(2))),
    ("deepseek-v4", ("-dp", 2, *EXPERT_PARALLEL, "--max-num-batched-tokens", 37, *drafts(1))),
]


@pytest.mark.parametrize(("case", "flags"), [(case, ()) for case in CASES] + SPREAD_CASES, ids=describe)
def test_a_generated_checkpoint_gives_the_recorded_scores(launch, tmp_path, case, flags):
    server = launch(generate(*CASES[case]).write(tmp_path), *FLOAT32, *flags)
    check(server, MODELS / "generated" / f"{case}.jsonl", "--max-error", FLOAT32_LIMIT)


@pytest.mark.parametrize("case", ["deepseek-v32", "glm-5", "deepseek-v4"])
def test_sparse_attention_decodes_and_resumes_a_prefix_as_it_prefills(launch, tmp_path, case):
    server = launch(generate(*CASES[case]).write(tmp_path), *FLOAT32, "--served-model-name", case, *drafts(2))
    body = {"model": case, "temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    prompt = [7 + index * index % 600 for index in range(280)]
    cold, cached = (server.post("/v1/completions", body | {"prompt": prompt, "max_tokens": 140}) for _ in range(2))
    assert cached["usage"]["prompt_tokens_details"]["cached_tokens"] == (256 if case == "deepseek-v4" else 272)
    whole = prompt + cold["choices"][0]["token_ids"]
    scored = server.post("/v1/completions", body | {"prompt": whole, "max_tokens": 1, "echo": True})
    expected = scored["choices"][0]["logprobs"]["token_logprobs"][len(prompt) : len(whole)]
    for reply in (cold, cached):
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=FLOAT32_LIMIT)


def test_preempted_requests_get_their_unfinished_runs_back(launch, tmp_path):
    folder = generate(*CASES["deepseek-v4"]).write(tmp_path)
    body = {"model": "v4", "temperature": 0, "logprobs": 0, "ignore_eos": True, "max_tokens": 200}
    body["prompt"] = [[9 + first, 7, first] for first in range(4)]

    def scores(*flags):
        server = launch(folder, *FLOAT32, "--served-model-name", "v4", "--max-num-batched-tokens", 16, *flags)
        choices = server.post("/v1/completions", body)["choices"]
        each = [score for choice in choices for score in choice["logprobs"]["token_logprobs"]]
        return each, server.metric("vllm:num_preemptions_total")

    (roomy, _), (tight, preemptions) = scores(), scores("--kv-cache-memory-bytes", "16M")
    assert preemptions > 0 and tight == pytest.approx(roomy, abs=FLOAT32_LIMIT)


@pytest.mark.skipif("OCTAVO_TEST_REAL_MODELS" not in os.environ, reason="set OCTAVO_TEST_REAL_MODELS to download 3 GB")
@pytest.mark.parametrize("flags", [(), FLOAT32], ids=describe)
@pytest.mark.parametrize(
    ("name", "model"),
    [("granite", "ibm-granite/granite-3.1-1b-a400m-instruct"), ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct")],
)
def test_a_real_model_gives_the_recorded_scores_and_replies(launch, name, model, flags):
    server, recorded = launch(model, *flags), YARDSTICK / "real-models"
    check(server, recorded / f"{name}.logprobs.jsonl", "--max-error", FLOAT32_LIMIT if flags else REAL_16_BIT_LIMIT)
    check(server, recorded / f"{name}.chats.jsonl")
