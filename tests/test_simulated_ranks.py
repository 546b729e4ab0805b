"""Several ranks on the simulator: on one card, on two, and on two nodes. Its NCCL is a stand-in."""

import pytest
from test_accuracy import drafts
from test_simulated_gpu import LIMIT_16_BIT, MODELS, assert_recorded_replies, mean_error, simulator

__all__ = ["simulator"]

# Few slots and short steps keep down the number of kernels to compile.
SMALL = ("--max-num-seqs", 4, "--max-num-batched-tokens", 16, "--kv-cache-memory-bytes", "8M")
TWO_RANKS = ("--device", "cuda", "--served-model-name", "mini", "-tp", 2, *SMALL)
TWO_CARDS = {"GPUSIM_CARDS": "2"}
NO_PEER_ACCESS = TWO_CARDS | {"GPUSIM_PEER_ACCESS": "0"}


def assert_accurate(server, model):
    assert mean_error(server, model) <= LIMIT_16_BIT
    assert_recorded_replies(server, model)


def test_two_ranks_on_one_card_give_the_recorded_scores_and_replies_with_drafts(launch, simulator):
    server = launch(MODELS / "deepseek-v3-mini", *TWO_RANKS, "-ep", "--devices", "0,0", *drafts(2), env=simulator)
    assert "2 ranks are joined by octavo's own all-reduce" in server.log()
    assert_accurate(server, "deepseek-v3-mini")
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    assert accepted >= 0.9 * server.metric("vllm:spec_decode_num_drafts_total") > 0


def test_nccl_takes_over_where_there_is_no_peer_access(launch, simulator):
    server = launch(MODELS / "mixtral-mini", *TWO_RANKS, env=simulator | NO_PEER_ACCESS)
    assert "NCCL takes over, since GPU 0 has no peer access to GPU 1" in server.log()
    assert_accurate(server, "mixtral-mini")


def test_two_nodes_are_joined_by_nccl(launch_nodes, simulator):
    first, _ = launch_nodes(MODELS / "mixtral-mini", *TWO_RANKS, env=simulator)
    assert "2 ranks are joined by NCCL" in first.log()
    assert_recorded_replies(first, "mixtral-mini")


def test_doctor_stresses_both_connections(octavo, simulator):
    result = octavo("doctor", "-tp", 3, "--small", env=simulator | {"GPUSIM_CARDS": "3"})
    assert result.returncode == 0 and result.stdout.count("ok  ") == 2, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--devices", "0,2"), "GPU 2 was asked for, but 2 were found"),
        (("--devices", "0,0", "--disable-custom-all-reduce"), "NCCL takes one rank on a card"),
        (("--devices", "0,0,0,1", "-tp", 4, "-ep"), "each equally often"),
        (("--devices", "0,0", "--kv-cache-memory-bytes", "1200M"), "does not fit"),
    ],
)
def test_ranks_that_cannot_run_are_refused_before_a_weight_is_read(octavo, simulator, flags, message):
    result = octavo("serve", MODELS / "mixtral-mini", "--port", 0, *TWO_RANKS, *flags, env=simulator | TWO_CARDS)
    assert result.returncode != 0 and message in result.stderr, result.stderr
    assert "weights loaded" not in result.stderr
