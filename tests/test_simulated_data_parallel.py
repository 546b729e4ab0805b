"""Data-parallel ranks on the simulator: over peer memory, and through a stand-in for NCCL."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from test_accuracy import drafts
from test_parallel_layouts import by_rank, complete
from test_simulated_gpu import LIMIT_16_BIT, LIMIT_FP8, MODELS, mean_error, simulator
from test_simulated_ranks import SMALL, TWO_CARDS, assert_shortest_replies

__all__ = ["simulator"]

DP = ("--device", "cuda", "--served-model-name", "mini", "-dp", 2, *SMALL)


def test_ranks_on_one_card_give_the_recorded_replies_idle_uneven_and_with_drafts(launch, simulator):
    flags = (*DP, "-ep", "--devices", "0,0", "--strict-kernels", *drafts(2))
    server = launch(MODELS / "deepseek-v3-mini", *flags, env=simulator)
    assert "2 ranks are joined by octavo's own dispatch" in server.log()
    assert 'operation="dispatch and combine, 2 ranks' in server.request("/metrics")[1]
    assert_shortest_replies(server, "deepseek-v3-mini")
    assert all(by_rank(server, "vllm:spec_decode_num_accepted_tokens_total"))

    # One rank awaits masks while the other is idle, and then while it prefills and samples nothing.
    grammar = {"prompt": "Say", "temperature": 0, "structured_outputs": {"regex": "[a-c]{3}[0-9]"}}
    alone = complete(server, grammar, 1)["choices"]
    assert re.fullmatch("[a-c]{3}[0-9]", alone[0]["text"])
    with ThreadPoolExecutor(1) as client:
        prompt = client.submit(complete, server, {"prompt": list(range(20, 60)), "max_tokens": 1}, 1)
        assert complete(server, grammar, 0)["choices"] == alone and prompt.result()


@pytest.mark.parametrize(
    ("model", "flags", "limit"),
    [
        ("deepseek-v3-mini", (), LIMIT_16_BIT),
        ("mixtral-mini", ("--max-num-batched-tokens", 64, "--moe-backend", "deepgemm"), LIMIT_FP8),
    ],
)
def test_tokens_sent_as_bf16_or_fp8_give_the_recorded_scores(launch, simulator, model, flags, limit):
    server = launch(MODELS / model, *DP, "-ep", "--strict-kernels", *flags, env=simulator | TWO_CARDS)
    error = mean_error(server, model)
    print(f"the mean error is {error:.3f}")
    assert error <= limit


@pytest.mark.parametrize(
    ("fault", "said"), [("holders", "went to other ranks than those of its experts"), ("combine", "a row is")]
)
def test_a_fault_in_the_dispatch_is_caught_at_start_up(octavo, simulator, fault, said):
    env = simulator | TWO_CARDS | {"OCTAVO_BREAK": fault}
    result = octavo("serve", MODELS / "mixtral-mini", "--port", 0, *DP, "-ep", "--strict-kernels", env=env)
    assert result.returncode == 1 and "our own dispatch failed its check: " in result.stderr, result.stderr
    assert said in result.stderr and "weights loaded" not in result.stderr


def test_nccl_takes_over_from_a_dispatch_that_fails_its_check(launch, simulator):
    server = launch(MODELS / "mixtral-mini", *DP, env=simulator | TWO_CARDS | {"OCTAVO_BREAK": "combine"})
    assert "NCCL takes over, since our own dispatch failed its check" in server.log()
    assert_shortest_replies(server, "mixtral-mini")


def test_two_nodes_dispatch_through_nccl(launch_nodes, simulator):
    first, _ = launch_nodes(MODELS / "deepseek-v3-mini", *DP, "-ep", *drafts(2), env=simulator)
    assert "2 ranks are joined by NCCL" in first.log()
    assert_shortest_replies(first, "deepseek-v3-mini")
    assert all(by_rank(first, "vllm:generation_tokens_total"))


def test_each_rank_may_be_a_tensor_parallel_group(launch, simulator):
    flags = (*DP, "-tp", 2, "-ep", "--strict-kernels", *drafts(2))
    server = launch(MODELS / "deepseek-v3-mini", *flags, env=simulator | {"GPUSIM_CARDS": "4"})
    assert "4 ranks are joined by octavo's own dispatch and all-reduce" in server.log()
    assert_shortest_replies(server, "deepseek-v3-mini")
    assert all(by_rank(server, "vllm:spec_decode_num_accepted_tokens_total"))


def test_so_may_each_node_through_nccl(launch_nodes, simulator):
    flags = (*DP, "-tp", 2, "-ep", "--max-num-batched-tokens", 64, "--moe-backend", "deepgemm")
    first, _ = launch_nodes(MODELS / "mixtral-mini", *flags, env=simulator | TWO_CARDS)
    assert "4 ranks are joined by NCCL" in first.log()
    assert mean_error(first, "mixtral-mini") <= LIMIT_FP8


def test_a_tensor_parallel_group_may_span_nodes(launch_nodes, simulator):
    flags = (*DP, "-tp", 2, "-ep", *drafts(2))
    first, *_ = launch_nodes(MODELS / "deepseek-v3-mini", *flags, env=simulator, count=4)
    assert "4 ranks are joined by NCCL" in first.log()
    assert_shortest_replies(first, "deepseek-v3-mini")
    assert all(by_rank(first, "vllm:generation_tokens_total"))
