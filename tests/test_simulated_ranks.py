"""Several ranks on the simulator: on one card, on two, and on two nodes. Its NCCL is a stand-in."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from generated import generate
from generated_cases import CASES, LLAMA, Layout
from test_accuracy import REAL_16_BIT_LIMIT, check, describe, drafts
from test_simulated_gpu import CARDS, MODELS, recorded, simulated, simulator
from yardstick.check import reply_matches

__all__ = ["simulator"]

# Few slots and short steps keep down the number of kernels to compile.
SMALL = ("--max-num-seqs", 2, "--max-num-batched-tokens", 8, "--kv-cache-memory-bytes", "8M")
TWO_RANKS = ("--device", "cuda", "--served-model-name", "mini", "-tp", 2, *SMALL)
TWO_CARDS = {"GPUSIM_CARDS": "2"}


def assert_shortest_replies(server, model):
    chats = sorted(recorded(model, "chats.jsonl"), key=lambda chat: len(json.dumps(chat)))[:2]
    with ThreadPoolExecutor(len(chats)) as clients:
        assert all(clients.map(lambda chat: reply_matches(server.url, "mini", chat), chats))


def test_two_ranks_on_one_card_give_the_recorded_replies_with_drafts(launch, simulator):
    server = launch(MODELS / "deepseek-v3-mini", *TWO_RANKS, "-ep", "--devices", "0,0", *drafts(1), env=simulator)
    assert "2 ranks are joined by octavo's own all-reduce" in server.log()
    assert "does not cover" not in server.log()
    metrics = server.request("/metrics")[1]
    assert all(text in metrics for text in ('kernel="custom one-shot"', 'setting="kv_splits"', "pdl_wait_nanos"))
    assert_shortest_replies(server, "deepseek-v3-mini")
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    assert accepted >= 0.8 * server.metric("vllm:spec_decode_num_drafts_total") > 0
    body = {"model": "mini", "prompt": "Say", "structured_outputs": {"regex": "[a-c]{3}[0-9]"}}
    assert re.fullmatch("[a-c]{3}[0-9]", server.post("/v1/completions", body)["choices"][0]["text"])


@pytest.mark.parametrize("flags", [drafts(1), ("--disable-custom-all-reduce",)], ids=describe)
def test_context_parallel_ranks_give_the_recorded_scores_and_decode_as_they_prefill(launch, tmp_path, flags):
    folder = generate(*CASES["deepseek-wide-experts"]).write(tmp_path)
    flags = (*TWO_RANKS, "-dcp", 2, "--strict-kernels", "--max-num-batched-tokens", 48, *flags)
    server = launch(folder, *flags, env=simulated(**CARDS["a100"], **TWO_CARDS))
    check(server, MODELS / "generated/deepseek-wide-experts.jsonl", "--max-error", REAL_16_BIT_LIMIT)

    # The replies cross from one rank's part of a page to the other's, and from there to the next page.
    body = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True, "max_tokens": 6}
    prompts = [list(range(9, 9 + length)) for length in (61, 125)]
    for prompt, reply in zip(
        prompts, server.post("/v1/completions", body | {"prompt": prompts})["choices"], strict=True
    ):
        again = server.post(
            "/v1/completions", body | {"prompt": prompt + reply["token_ids"], "max_tokens": 0, "echo": True}
        )
        expected = again["choices"][0]["logprobs"]["token_logprobs"][len(prompt) :]
        assert reply["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=2 * REAL_16_BIT_LIMIT)


def test_a_step_of_more_launches_than_a_stream_holds_never_fills_it(launch, simulator, tmp_path):
    deep = LLAMA | {"num_hidden_layers": 140, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    env = simulator | TWO_CARDS | {"GPUSIM_STREAM_LAUNCHES": "1024", "GPUSIM_SMS": "1"}
    server = launch(generate(deep, Layout()).write(tmp_path), *TWO_RANKS, "--max-num-batched-tokens", 2, env=env)
    assert server.post("/v1/completions", {"prompt": [5, 6, 7], "max_tokens": 1})["usage"]["completion_tokens"] == 1


def sharing_above_32_tokens(octavo, model, env, file):
    card = json.loads(octavo("plan", model, "--json", env=env).stdout)["card"]
    file.write_text(json.dumps({"version": 2, "card": card, "layers": {}, "constants": {"shares_above_tokens": 32}}))
    return "--tuned-config", file


@pytest.mark.parametrize(
    ("case", "flags"),
    [("deepseek-wide-experts", drafts(1)), ("deepseek-wide-experts", ("-ep",)), ("gpt-oss", ())],
    ids=str,
)
def test_ranks_that_take_shares_of_a_step_give_the_same_scores(octavo, launch, simulator, tmp_path, case, flags):
    folder, env = generate(*CASES[case]).write(tmp_path), simulator | TWO_CARDS
    flags = (*TWO_RANKS, "--max-num-batched-tokens", 64, "--moe-backend", "deepgemm", "--strict-kernels", *flags)
    # The shares are uneven, and the second does not end on a multiple of four.
    body = {"prompt": list(range(9, 50)), "echo": True, "logprobs": 0, "max_tokens": 3, "temperature": 0}
    scores = []
    for config in (), sharing_above_32_tokens(octavo, folder, env, tmp_path / "tuned.json"):
        server = launch(folder, *flags, *config, env=env)
        scores.append(server.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][1:])
    assert "shares_above_tokens 32" in server.log()
    assert scores[1] == pytest.approx(scores[0], abs=0.01)


def test_a_fault_in_the_gathering_of_shares_is_caught_at_start_up(octavo, simulator, tmp_path):
    model, env = MODELS / "mixtral-mini", simulator | TWO_CARDS | {"OCTAVO_BREAK": "gather"}
    config = sharing_above_32_tokens(octavo, model, env, tmp_path / "tuned.json")
    flags = (*TWO_RANKS, "--max-num-batched-tokens", 64, "--strict-kernels", *config)
    result = octavo("serve", model, "--port", 0, *flags, env=env)
    assert result.returncode == 1 and "our own all-reduce failed its check" in result.stderr, result.stderr


def test_ranks_that_each_sample_some_of_the_rows_give_each_its_own_reply(launch, simulator):
    flags = (*TWO_RANKS, "--max-num-seqs", 11, "--max-num-batched-tokens", 32, "--moe-backend", "latency")
    server = launch(MODELS / "mixtral-mini", *flags, env=simulated(**CARDS["a100"], **TWO_CARDS))
    body = {"max_tokens": 3, "ignore_eos": True, "temperature": 0, "logprobs": 1}
    prompts = [[token] for token in range(40, 51)]
    together = server.post("/v1/completions", body | {"prompt": prompts})["choices"]
    assert server.metric("vllm:iteration_tokens_total_count") <= 8
    for prompt, choice in zip(prompts, together, strict=True):
        alone = server.post("/v1/completions", body | {"prompt": prompt})["choices"][0]["logprobs"]
        assert choice["logprobs"]["tokens"] == alone["tokens"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(alone["token_logprobs"], abs=0.1)
    # Token 0's key holds the word that an inbox takes for an empty place.
    forced = {"prompt": prompts, "logit_bias": {"0": 100}, "return_token_ids": True}
    assert all(choice["token_ids"] == [0] * 3 for choice in server.post("/v1/completions", body | forced)["choices"])


def test_bench_times_one_rank_of_several(octavo, simulator, tmp_path):
    model = MODELS / "deepseek-v3-mini"
    config = sharing_above_32_tokens(octavo, model, simulator, tmp_path / "tuned.json")
    bench = ("bench", "kernels", model, "-tp", 2, "-ep", "--decode", 1, "--context", 3, "--prefill", 40, *config)
    result = octavo(*bench, "--rank", 1, env=simulator)
    assert result.returncode == 0, result.stderr
    assert all(name in result.stdout for name in ("all_reduce_add_norm", "reduce_scatter_add_norm", "all_gather_rows"))
    assert "--rank must be below --tensor-parallel-size, which is 2" in octavo(*bench, "--rank", 2).stderr


def test_nccl_takes_over_from_an_all_reduce_that_fails_its_check(launch, simulator):
    server = launch(MODELS / "mixtral-mini", *TWO_RANKS, env=simulator | TWO_CARDS | {"OCTAVO_BREAK": "sum"})
    assert "NCCL takes over, since our own all-reduce failed its check: a row is" in server.log()
    assert 'fallback_info{kernel="custom-all-reduce"' in server.request("/metrics")[1]
    assert_shortest_replies(server, "mixtral-mini")


def test_a_fault_in_the_nine_term_all_reduce_alone_is_caught_at_start_up(octavo, launch, simulator, tmp_path):
    """DeepSeek-V3 sums eight routed experts and a shared one, where the mini model sums five terms."""
    mini, env = MODELS / "deepseek-v3-mini", simulator | TWO_CARDS | {"OCTAVO_BREAK": "terms"}
    for file in mini.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    config = json.loads((mini / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_experts_per_tok": 8}))
    flags = (*TWO_RANKS, "-ep", "--strict-kernels")
    result = octavo("serve", tmp_path, "--port", 0, *flags, env=env)
    assert result.returncode == 1 and "our own all-reduce failed its check: a row is" in result.stderr, result.stderr
    assert "--strict-kernels" in result.stderr and "weights loaded" not in result.stderr
    assert "joined by octavo's own all-reduce" in launch(mini, *flags, env=env).log()


def test_a_kernel_that_fails_on_one_node_leaves_every_node_s_plan(launch_nodes, simulator):
    # The fault is in a prefill kernel, which only longer steps launch.
    flags = (*TWO_RANKS, "--max-num-batched-tokens", 16)
    nodes = launch_nodes(MODELS / "mixtral-mini", *flags, env=simulator, second_env={"OCTAVO_BREAK": "wait"})
    assert all("hopper-attention is off: it failed the self-check" in node.log() for node in nodes)
    metrics = nodes[0].request("/metrics")[1]
    assert 'fallback_info{kernel="hopper-attention"' in metrics and 'kernel="portable mma"' in metrics
    assert_shortest_replies(nodes[0], "mixtral-mini")


def test_tune_times_the_all_reduce_and_the_plan_takes_its_choice(octavo, simulator, tmp_path):
    model, file, env = MODELS / "mixtral-mini", tmp_path / "tuned.json", simulator | TWO_CARDS | {"GPUSIM_SMS": "2"}
    tune = ("tune", model, "-tp", 2, "--only", "all-reduce", "--output", file)
    assert "a card for each in --devices" in octavo(*tune, env=env).stderr
    result = octavo(*tune, "--devices", "0,1", env=env)
    assert result.returncode == 0, result.stderr
    recorded = json.loads(file.read_text())["all_reduce"]["2 ranks, 256 wide"]
    plan = json.loads(octavo("plan", model, "-tp", 2, "--tuned-config", file, "--json", env=env).stdout)
    assert plan["collectives"] == {"backend": "custom", "source": f"tuned in {file}"} | recorded


def test_two_nodes_are_joined_by_nccl(launch_nodes, simulator):
    first, _ = launch_nodes(MODELS / "mixtral-mini", *TWO_RANKS, env=simulator)
    assert "2 ranks are joined by NCCL" in first.log()
    assert_shortest_replies(first, "mixtral-mini")


def test_doctor_stresses_each_connection_that_there_is(octavo, simulator):
    result = octavo("doctor", "-tp", 3, "--small", env=simulator | {"GPUSIM_CARDS": "3"})
    assert result.returncode == 0 and result.stdout.count("ok  ") == 2, result.stdout + result.stderr
    result = octavo("doctor", "-tp", 2, "--small", env=simulator | TWO_CARDS | {"GPUSIM_PEER_ACCESS": "0"})
    assert result.stdout.count("ok  ") == 1 and "GPU 0 has no peer access to GPU 1" in result.stdout


def test_doctor_s_report_holds_each_layout_to_one_rank(octavo, simulator, tmp_path):
    doctor = ("doctor", "-tp", 2, "--small", "--report", tmp_path / "node.json")
    result = octavo(*doctor, env=simulator | TWO_CARDS | {"GPUSIM_MEMORY_MB": "8192"})
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / "node.json").read_text())
    assert [layout["flags"] for layout in report["layouts"]] == ["-tp 2", "-tp 2 -ep", "-tp 2 -dcp 2", "-dp 2 -ep"]
    assert all(0 < layout["error"] < layout["limit"] < 0.1 for layout in report["layouts"])
    assert all(connection["row_error"] < 0.01 for connection in report["connections"])

    result = octavo(*doctor, env=simulator | TWO_CARDS | {"OCTAVO_BREAK": "holders"})
    own = json.loads((tmp_path / "node.json").read_text())["connections"][0]
    assert result.returncode == 1 and "went to other ranks than those of its experts" in own["failure"]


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
