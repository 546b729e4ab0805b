"""Two processes on loopback as two nodes, on the CPU."""

import re
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import PATIENCE_S
from test_accuracy import EXPERT_PARALLEL, MINI_16_BIT_LIMIT, MODELS, check, drafts


def ending(node):
    """A node's exit status, and the last line of its log."""
    return node.process.wait(PATIENCE_S), node.log().splitlines()[-1]


@pytest.mark.parametrize(
    ("model", "flags"), [("deepseek-v3-mini", (*EXPERT_PARALLEL, *drafts(2))), ("mixtral-mini", EXPERT_PARALLEL)]
)
def test_two_nodes_give_the_recorded_scores_and_replies(launch_nodes, model, flags):
    first, _ = launch_nodes(MODELS / model, *flags)
    check(first, MODELS / model / "logprobs.jsonl", "--max-error", MINI_16_BIT_LIMIT)
    check(first, MODELS / model / "chats.jsonl", "--min-share", 1)


def test_two_nodes_of_two_ranks_sample_what_one_node_of_four_does(launch, launch_nodes, mixtral_mini):
    body = {"prompt": "What is", "max_tokens": 12, "n": 3, "temperature": 2, "seed": 3, "logit_bias": {"300": 2}}
    body |= {"frequency_penalty": 1, "top_k": 40, "logprobs": 1}
    servers = [launch_nodes(mixtral_mini, "-tp", 4, "-ep")[0], launch(mixtral_mini, "-tp", 4, "-ep")]
    for grammar in ({}, {"structured_outputs": {"regex": "( [a-z]+){20}"}}):
        spread, together = (server.post("/v1/completions", body | grammar)["choices"] for server in servers)
        assert spread == together


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(("how", "said"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "has been silent")])
def test_killing_or_pausing_either_node_ends_the_other(launch_nodes, mixtral_mini, victim, how, said):
    nodes = launch_nodes(mixtral_mini, "-tp", 2, "--distributed-timeout-seconds", 2)
    nodes[victim].process.send_signal(how)
    status, line = ending(nodes[1 - victim])
    assert status == 1 and f"node {victim} {said}" in line


def test_a_paused_node_fails_the_request_that_waits_for_it(launch_nodes, mixtral_mini):
    first, other = launch_nodes(mixtral_mini, "-tp", 2, "--step-timeout", 1)
    other.process.send_signal(signal.SIGSTOP)
    assert first.request("/v1/completions", {"prompt": [5], "max_tokens": 2})[0] >= 500
    assert ending(first)[0] == 1
    other.process.send_signal(signal.SIGCONT)
    status, line = ending(other)
    assert status == 1 and "node 0 has failed: the engine has stopped" in line


@pytest.mark.parametrize("signalled", [0, 1])
def test_a_signal_to_either_node_lets_requests_finish_and_ends_both(launch_nodes, mixtral_mini, signalled):
    nodes = launch_nodes(mixtral_mini, "-tp", 2)
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(nodes[0].post, "/v1/completions", {"prompt": [5], "max_tokens": 200, "ignore_eos": True})
        while not nodes[0].metric("vllm:generation_tokens_total"):
            assert not reply.done() or reply.result()
        nodes[signalled].process.terminate()
        assert reply.result()["usage"]["completion_tokens"] == 200
    assert [ending(node)[0] for node in nodes] == [0, 0]


def test_a_node_that_differs_or_fails_ends_both_with_its_reason(launch_nodes, mixtral_mini, deepseek_mini, tmp_path):
    retrained = shutil.copytree(mixtral_mini, tmp_path / "retrained")
    weights = bytearray((retrained / "model.safetensors").read_bytes())
    values = 8 + int.from_bytes(weights[:8], "little")
    weights[values::4] = bytes(len(weights[values::4]))
    (retrained / "model.safetensors").write_bytes(weights)
    for model, flags, said in [
        (deepseek_mini, (), "all nodes need the same model"),
        (retrained, (), "all nodes need the same weights"),
        (mixtral_mini, ("--max-num-seqs", 3), "the same --max-num-seqs, but node 1 has 3 and node 0 has 16"),
        (mixtral_mini, ("--nnodes", 4, "-tp", 4), "node 1 has --nnodes 4, and node 0 has 2"),
        (tmp_path, (), f"{tmp_path}/config.json"),
    ]:
        for node in launch_nodes(mixtral_mini, *EXPERT_PARALLEL, second=(model, *flags), wait=False):
            status, line = ending(node)
            assert status == 1 and said in line


def test_the_rendezvous_turns_strangers_away_and_closes_once_all_have_joined(launch, mixtral_mini):
    flags = ("-tp", 2, "--nnodes", 2)
    first = launch(mixtral_mini, *flags, "--master-port", 0, wait=False)
    port = int(first.wait_for_log(r"waiting on 127\.0\.0\.1:(\d+)")[1])
    with socket.create_connection(("127.0.0.1", port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        first.wait_for_log("is not an octavo node")
    launch(mixtral_mini, *flags, "--master-port", port, "--node-rank", 1, "--headless", wait=False)
    first.wait_for_log("ready after")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_a_node_of_another_build_is_refused_with_both_builds_named(launch, mixtral_mini):
    first = launch(mixtral_mini, "-tp", 2, "--nnodes", 2, "--master-port", 0, wait=False)
    port = int(first.wait_for_log(r"waiting on 127\.0\.0\.1:(\d+)")[1])
    # The hello's form is the same in every build: a tag, the greeting, the build, --node-rank and --nnodes.
    build = b"0.1.0+wire.0"
    hello = b"\0octavo\0\0" + bytes([len(build)]) + build + bytes([1, 2])
    with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as other:
        other.sendall(len(hello).to_bytes(8, "little") + hello)
        answer = other.makefile("rb").read().decode(errors="replace")
    status, line = ending(first)
    said = r'node 1 runs octavo "0\.1\.0\+wire\.0", and node 0 runs "[\d.]+\+wire\.[0-9a-f]{16}"'
    assert status == 1 and re.search(said, line) and re.search(said, answer)


def test_a_node_that_never_comes_is_named(octavo, mixtral_mini):
    flags = ("-tp", 2, "--nnodes", 2, "--master-port", 0, "--distributed-timeout-seconds", 1)
    result = octavo("serve", mixtral_mini, "--port", 0, "--device", "cpu", *flags)
    assert result.returncode == 1 and "node 1 has not joined in 1s" in result.stderr


def test_flags_that_contradict_the_nodes_are_all_named(octavo, mixtral_mini):
    result = octavo("serve", mixtral_mini, "--dry-run", "-tp", 2, "-n", 3, "-r", 3)
    assert "must be below --nnodes" in result.stderr and "a multiple of --nnodes" in result.stderr
    assert "--headless needs" in octavo("serve", mixtral_mini, "--dry-run", "--headless").stderr
