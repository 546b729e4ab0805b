"""`--kv-offloading-size`, on the CPU and on the simulator: an evicted history comes back from the host, bit for bit."""

import math
import re

import pytest
from generated import generate
from generated_cases import CASES
from test_accuracy import MODELS, describe, drafts
from test_kv_events import DEV_MODE, config, context, decode, ipc, subscribe, wait_for_subscribers, wait_until
from test_parallel_layouts import by_rank, complete
from test_simulated_gpu import simulator

__all__ = ["context", "ipc", "simulator"]

DEEPSEEK, MIXTRAL = MODELS / "deepseek-v3-mini", MODELS / "mixtral-mini"
HOST = ("--kv-offloading-size", 1 / 64)
SMALL_CACHE = ("--kv-cache-memory-bytes", "2M")
# One layer's keys and values, of two heads.
GPT_OSS_TOKEN_BYTES = 2 * 2 * 64 * 2
GPU = ("--device", "cuda", "--max-num-seqs", 1, "--max-num-batched-tokens", 32, *HOST)


def cache_shape(server):
    """The tokens in a page, and the pages of each data-parallel rank."""
    found = re.search(r'block_size="(\d+)",num_gpu_blocks="(\d+)"', server.request("/metrics")[1])
    assert found
    return int(found[1]), int(found[2])


def ask(server, prompt, rank=None, max_tokens=4):
    """The reply with its log-probabilities, the tokens that were cached, and those that steps have run for it."""
    before = server.metric("vllm:iteration_tokens_total_sum")
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "temperature": 0, "logprobs": 5}
    reply = complete(server, body, rank)
    wait_until(lambda: server.metric("octavo_kv_pages_moving") == 0)
    computed = server.metric("vllm:iteration_tokens_total_sum") - before
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"], computed


def evict_everything(server, rank=None):
    """Runs a prompt that ends in the last page of the KV cache."""
    page, pages = cache_shape(server)
    ask(server, [7 + index % 50 for index in range((pages - 1) * page + 2)], rank, max_tokens=1)


def assert_a_history_comes_back(server, rank=None, pages=2):
    """A hit on the device reads the very pages that were computed, so a hit on the host must give its bits."""
    page, _ = cache_shape(server)
    history = list(range(60, 60 + pages * page + 3))
    cold, cached, _ = ask(server, history, rank)
    assert cached == 0
    from_device, cached, _ = ask(server, history, rank)
    assert cached == server.metric("vllm:prefix_cache_hits_total") == pages * page

    evict_everything(server, rank)
    from_host, cached, computed = ask(server, history)
    assert from_host == from_device and computed < page
    assert cached == server.metric("vllm:external_prefix_cache_hits_total") == pages * page
    assert server.metric("vllm:prefix_cache_hits_total") == pages * page
    return cold, from_host


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (DEEPSEEK.name, drafts(3)),
        (DEEPSEEK.name, ("-tp", 2, "-ep", "--dtype", "float32", *drafts(1))),
        (DEEPSEEK.name, ("-tp", 2, "-dcp", 2, "-ep")),
        (DEEPSEEK.name, ("-dp", 2, "-tp", 2, "-ep", *drafts(2))),
        (MIXTRAL.name, ("-tp", 2, *drafts(3, "ngram"))),
    ],
    ids=describe,
)
def test_an_evicted_history_comes_back_with_the_bits_of_a_computed_one(launch, model, flags):
    server = launch(MODELS / model, *HOST, *SMALL_CACHE, *flags)
    computed, loaded = assert_a_history_comes_back(server, rank=1 if "-dp" in flags else None)
    assert loaded == computed


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_history_comes_back_with_its_sliding_window(launch, tmp_path, simulator, device):
    folder = generate(*CASES["gpt-oss"]).write(tmp_path)
    flags = ("--device", device, "--max-num-seqs", 1, "--max-num-batched-tokens", 32, *HOST)
    server = launch(folder, *flags, "--kv-cache-memory-bytes", 448 * GPT_OSS_TOKEN_BYTES, env=simulator)
    assert math.prod(cache_shape(server)) == 448, "the window's layer takes no room in a page"
    history = list(range(60, 60 + 131))
    cold, _, _ = ask(server, history)
    from_device, cached, _ = ask(server, history)
    assert cached == 128 and from_device[0]["text"] == cold[0]["text"]
    for first in range(2):
        ask(server, [first + index % 50 for index in range(131)], max_tokens=1)
    from_host, cached, _ = ask(server, history)
    assert from_host == from_device and cached == 128 and server.metric("vllm:external_prefix_cache_hits_total") > 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_history_comes_back_with_its_indexer_s_keys(launch, tmp_path, simulator, device):
    flags = ("--device", device, "--max-num-seqs", 1, "--max-num-batched-tokens", 16, *HOST)
    folder = generate(*CASES["deepseek-v32"]).write(tmp_path)
    server = launch(folder, *flags, "--kv-cache-memory-bytes", "576K", env=simulator)
    assert_a_history_comes_back(server, pages=1)


def test_a_history_comes_back_with_its_unfinished_runs(launch, tmp_path):
    flags = ("--max-num-seqs", 1, "--max-num-batched-tokens", 32, "--kv-offloading-size", 1 / 8)
    server = launch(generate(*CASES["deepseek-v4"]).write(tmp_path), *flags, "--kv-cache-memory-bytes", "4M")
    # Its pages end halfway through a run of 128, which the reply completes.
    history = list(range(60, 60 + 200))
    cold, _, _ = ask(server, history, max_tokens=70)
    from_device, cached, _ = ask(server, history, max_tokens=70)
    assert cached == 192 and from_device[0]["text"] == cold[0]["text"]
    for first in range(3):
        ask(server, [first + index % 50 for index in range(200)], max_tokens=1)
    from_host, cached, _ = ask(server, history, max_tokens=70)
    assert from_host == from_device and cached == 192 and server.metric("vllm:external_prefix_cache_hits_total") > 0


@pytest.mark.parametrize("flags", [("-tp", 2), ("-dp", 2)], ids=describe)
def test_two_nodes_each_keep_their_part(launch_nodes, flags):
    first, _ = launch_nodes(DEEPSEEK, *HOST, *SMALL_CACHE, "-ep", *flags, *drafts(1))
    computed, loaded = assert_a_history_comes_back(first, rank=1 if "-dp" in flags else None)
    assert loaded == computed


def test_latent_kv_is_stored_once_unless_the_ranks_differ(launch):
    def host_pages(model, *flags):
        return by_rank(launch(model, *HOST, *SMALL_CACHE, *flags), "octavo_kv_host_pages")

    [alone] = host_pages(DEEPSEEK)
    assert host_pages(DEEPSEEK, "-tp", 2, "-ep") == [alone]
    assert host_pages(DEEPSEEK, "-tp", 2, "-dcp", 2, "-ep") == [alone // 2]
    assert host_pages(DEEPSEEK, "-dp", 2, "-ep") == [alone, alone]


def test_events_name_the_host_and_a_reset_empties_it(launch, context, ipc):
    server = launch(MIXTRAL, *HOST, "--kv-cache-memory-bytes", "1M", *config(endpoint=ipc), env=DEV_MODE)
    subscriber = subscribe(context, ipc)
    wait_for_subscribers(server, 1)
    history = list(range(60, 125))
    ask(server, history)
    on_device, on_host = decode(subscriber.recv_multipart())[2]
    assert on_device["medium"] == "GPU" and on_host == on_device | {"medium": "CPU"}
    assert server.metric("octavo_kv_host_pages_used") == server.metric("octavo_kv_page_copies_total") == 2

    assert server.request("/reset_prefix_cache", {})[0] == 200
    assert server.metric("octavo_kv_host_pages_used") == 0 and ask(server, history)[1] == 0


def test_zero_is_off(launch):
    server = launch(MIXTRAL, "--kv-offloading-size", 0)
    assert not re.search("kv_host|external_prefix", server.request("/metrics")[1])


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--kv-offloading-size=-1",), "expected a number of GiB"),
        (("--kv-offloading-size", "4G"), "expected a number of GiB"),
        (("--kv-offloading-size", 1e-9), "--kv-offloading-size is 2 bytes, but one page takes"),
        (("--kv-offloading-size", 900_000), "--kv-offloading-size needs 900000.00 GiB on this node, and"),
        ((*HOST, "--no-enable-prefix-caching"), "extends the prefix cache; drop --no-enable-prefix-caching"),
    ],
)
def test_a_size_that_cannot_work_is_refused(octavo, flags, said):
    result = octavo("serve", MIXTRAL, "--port", 0, "--device", "cpu", *flags)
    assert result.returncode != 0 and said in result.stderr, result.stderr


def test_nodes_must_agree_on_the_size(launch_nodes):
    first, _ = launch_nodes(MIXTRAL, "-tp", 2, second=(MIXTRAL, *HOST), wait=False)
    first.wait_for_log("all nodes need the same --kv-offloading-size, but node 1 has 16777216 bytes")


def test_a_gpu_restores_an_fp8_cache_with_drafts_on_ranks_that_share_a_pool(launch, simulator):
    flags = ("--kv-cache-dtype", "fp8", "--kv-cache-memory-bytes", 2 * 64 * 4 * 640, "-tp", 2, "-ep", *drafts(1))
    # The draft length changes from step to step, and with it the tiles that round the sums.
    server = launch(DEEPSEEK, *GPU, *flags, "--batch-invariant", env=simulator | {"GPUSIM_CARDS": "2"})
    assert server.metric("octavo_kv_host_pages") == (16 << 20) // (64 * 4 * 640)
    assert_a_history_comes_back(server, pages=1)


def test_a_gpu_copies_layer_by_layer_where_they_lie_too_far_apart(launch, simulator):
    layer_page = 64 * 2 * 2 * 128 * 2
    env = simulator | {"GPUSIM_MAX_PITCH": str(layer_page)}
    server = launch(MIXTRAL, *GPU, "--kv-cache-memory-bytes", 3 * 3 * layer_page, env=env)
    assert cache_shape(server) == (64, 3)
    assert_a_history_comes_back(server)


def test_a_pool_that_cannot_be_pinned_is_refused_before_the_weights(octavo, simulator):
    result = octavo("serve", MIXTRAL, "--port", 0, *GPU, env=simulator | {"GPUSIM_PINNED_MB": "8"})
    assert result.returncode == 1 and "weights loaded" not in result.stderr
    assert re.search(r"a host pool of 0.02 GiB cannot be pinned \(.*\); lower --kv-offloading-size", result.stderr)
