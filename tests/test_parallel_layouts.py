"""Data and context parallelism on the CPU: accuracy, placement, metrics and refusals."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from generated import generate
from generated_cases import CASES
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from test_accuracy import FLOAT32, FLOAT32_LIMIT, MODELS, check, describe, drafts
from test_nodes import ending

DP = ("-dp", 2, "-ep")
RANK = "X-data-parallel-rank"


def check_both_files(server, model):
    check(server, MODELS / model / "logprobs.jsonl", "--max-error", FLOAT32_LIMIT)
    check(server, MODELS / model / "chats.jsonl", "--min-share", 1)


def by_rank(server, name):
    """Through Prometheus's strict parser, which refuses a metric that is declared twice."""
    families = text_string_to_metric_families(server.request("/metrics")[1])
    found = [sample for family in families for sample in family.samples if sample.name == name]
    ranks = sorted({int(sample.labels["engine"]) for sample in found})
    return [sum(sample.value for sample in found if sample.labels["engine"] == str(rank)) for rank in ranks]


def complete(server, body, rank=None):
    status, text = server.request("/v1/completions", body, {} if rank is None else {RANK: str(rank)})
    assert status == 200, text
    return json.loads(text)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("deepseek-v3-mini", DP),
        ("deepseek-v3-mini", (*DP, "-tp", 2, "-dcp", 2, *drafts(3), "--max-num-batched-tokens", 37)),
        ("deepseek-v3-mini", (*DP, "-tp", 2)),
        ("deepseek-v3-mini", ("-tp", 2, "-dcp", 2, "-ep")),
        ("mixtral-mini", ("-dp", 2)),
        ("mixtral-mini", (*DP, "-tp", 2)),
    ],
    ids=describe,
)
def test_a_mini_model_gives_the_recorded_scores_and_replies(launch, model, flags):
    server = launch(MODELS / model, *FLOAT32, *flags)
    check_both_files(server, model)
    assert all(by_rank(server, "vllm:generation_tokens_total"))


@pytest.mark.parametrize(("model", "flags"), [("deepseek-v3-mini", drafts(2)), ("mixtral-mini", ("-tp", 2))])
def test_two_nodes_give_the_recorded_scores_and_replies(launch_nodes, model, flags):
    first, _ = launch_nodes(MODELS / model, *FLOAT32, *DP, *flags)
    check_both_files(first, model)
    assert [tokens > 0 for tokens in by_rank(first, "vllm:generation_tokens_total")] == [True, True]


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("deepseek-wide-experts", ("-dp", 2, "-tp", 2, *drafts(1))),
        ("deepseek-wide-experts", ("-tp", 4, "-dcp", 2)),
        ("deepseek-null-q-rank", ("-tp", 4, "-dcp", 4, "-ep")),
        ("compressed-tensors-block", ("-dp", 2)),
    ],
    ids=describe,
)
def test_a_generated_checkpoint_gives_the_recorded_scores(launch, tmp_path, case, flags):
    server = launch(generate(*CASES[case]).write(tmp_path), *FLOAT32, *flags)
    check(server, MODELS / "generated" / f"{case}.jsonl", "--max-error", FLOAT32_LIMIT)


def test_a_request_gets_the_same_bits_on_any_rank_alone_or_among_uneven_others(launch, deepseek_mini):
    server = launch(deepseek_mini, "-dp", 4, "-ep", *drafts(3), "--max-num-batched-tokens", 48)
    common = {"max_tokens": 24, "ignore_eos": True, "temperature": 1.3, "seed": 5, "logprobs": 1}
    bodies = [
        common | {"prompt": "What is 123 + 456?"},
        common | {"prompt": list(range(20, 150)), "max_tokens": 3},
        common | {"prompt": "Count:", "structured_outputs": {"regex": r"(\d\+\d=\d\d, ){9}"}},
        common | {"prompt": "Say", "structured_outputs": {"regex": "( [a-z]+){20}"}, "n": 2},
    ]
    alone = [complete(server, body, 0)["choices"] for body in bodies]
    with ThreadPoolExecutor(8) as clients:
        together = clients.map(lambda body, rank: complete(server, body, rank), bodies * 2, [3, 3, 1, 3, 1, 2, 3, 2])
        assert [reply["choices"] for reply in together] == alone * 2


@pytest.mark.parametrize(("flags", "rank"), [((*DP, *drafts(2)), 1), (("-tp", 2, "-dcp", 2, "-ep"), 0)], ids=describe)
def test_a_prefix_that_ends_inside_a_page_gives_the_bits_of_a_computed_one(launch, deepseek_mini, flags, rank):
    server = launch(deepseek_mini, *flags)
    body = {"max_tokens": 6, "ignore_eos": True, "temperature": 0, "logprobs": 5}
    shared = [20 + index * index % 200 for index in range(230)]
    complete(server, body | {"prompt": shared + [16] * 9}, rank)
    hit, cold = (
        complete(server, body | {"prompt": shared + [17] * 4} | salt, rank) for salt in ({}, {"cache_salt": "a"})
    )
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (hit, cold)] == [224, 0]
    assert hit["choices"] == cold["choices"]


@pytest.mark.parametrize("flags", [DP, ("-tp", 2, "-dcp", 2, "-ep")], ids=describe)
def test_two_ranks_hold_twice_the_tokens_of_tensor_parallelism(launch, deepseek_mini, flags):
    def kv_tokens(*flags):
        server = launch(deepseek_mini, "--kv-cache-memory-bytes", "8M", *flags)
        families = text_string_to_metric_families(server.request("/metrics")[1])
        [caches] = [family.samples for family in families if family.name == "vllm:cache_config_info"]
        return sum(int(cache.labels["block_size"]) * int(cache.labels["num_gpu_blocks"]) for cache in caches)

    assert kv_tokens(*flags) == 2 * kv_tokens("-tp", 2, "-ep")


def test_requests_are_placed_by_header_then_by_cached_prefix_then_in_turn(launch, mixtral_mini):
    server = launch(mixtral_mini, *DP)

    def rank_and_cached_tokens(prompt, rank=None, n=1):
        before = by_rank(server, "vllm:prompt_tokens_total")
        usage = complete(server, {"prompt": list(prompt), "max_tokens": 1, "n": n}, rank)["usage"]
        after = by_rank(server, "vllm:prompt_tokens_total")
        [rank] = [rank for rank in (0, 1) if after[rank] > before[rank]]
        return rank, usage["prompt_tokens_details"]["cached_tokens"]

    assert [rank_and_cached_tokens(range(start, start + 70)) for start in (10, 11)] == [(0, 0), (1, 0)]
    assert [rank_and_cached_tokens(range(start, 100)) for start in (11, 10)] == [(1, 64), (0, 64)]
    assert rank_and_cached_tokens(range(10, 100), rank=1) == (1, 0)
    assert rank_and_cached_tokens(range(12, 20), n=4)[1] == 0

    for bad in ("2", "-1", "first"):
        status, text = server.request("/v1/completions", {"prompt": [5]}, {RANK: bad})
        assert status == 400 and RANK in text and "must be from 0 to 1, since --data-parallel-size is 2" in text


def test_a_node_that_dies_while_idle_is_named_and_hangs_nothing(launch_nodes, mixtral_mini):
    first, other = launch_nodes(mixtral_mini, *DP)
    other.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(first.request, "/v1/completions", {"prompt": [5], "max_tokens": 2}, {RANK: "0"})
        while not first.metric("vllm:num_requests_running"):
            assert not reply.done(), reply.result()
        other.process.kill()
        assert reply.result()[0] >= 500
    status, line = ending(first)
    assert status == 1 and "node 1 has died" in line


@pytest.mark.parametrize(
    ("model", "flags", "said"),
    [
        ("deepseek-v3-mini", "-dp 2", "the data-parallel sizes that work are 1, or 2 with --enable-expert-parallel"),
        (
            "mixtral-mini",
            "-dp 3 -ep",
            "8 experts do not divide among 3 ranks; the data-parallel sizes that work are 1, 2,",
        ),
        ("mixtral-mini", "-dp 2 -tp 3", "the tensor-parallel sizes that work with no data parallelism are 1, 2"),
        ("mixtral-mini", "-tp 2 -dcp 2", "MixtralForCausalLM, which has no latent attention (MLA)"),
        ("deepseek-v3-mini", "-tp 2 -ep -dcp 4", "must divide --tensor-parallel-size 2; the sizes that work are 1, 2"),
        ("mixtral-mini", "-dp 2 -tp 2 -ep -n 3", "the numbers of nodes that work are 1, 2, 4"),
        ("mixtral-mini", "-dp 2 -tp 2 -ep -n 4", "on the CPU, --nnodes must divide --data-parallel-size"),
        ("mixtral-mini", "-dp 200 -tp 2", "there can be at most 256 ranks"),
    ],
)
def test_a_layout_that_cannot_run_is_refused_with_those_that_can(octavo, model, flags, said):
    result = octavo("serve", MODELS / model, "--dry-run", "--device", "cpu", *flags.split())
    assert result.returncode == 2 and said in result.stderr, result.stderr


def test_no_gpu_plan_is_given_for_a_layout_that_only_the_cpu_runs(octavo, deepseek_mini):
    result = octavo("plan", deepseek_mini, "-tp", 4, "-dcp", 2, "-ep")
    assert result.returncode == 1 and "must be 1 or all of --tensor-parallel-size 4, not 2" in result.stderr
