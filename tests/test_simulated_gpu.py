"""The CUDA device, with its real kernels, on the simulator in tests/gpusim."""

import json
import re
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import CLEAN_ENV, OCTAVO, ROOT
from yardstick.check import logprob_errors, reply_matches

MODELS = ROOT / "tests/models"
# The yardstick's limits on the mean error of log-probabilities, by the precision of the activations.
LIMIT_16_BIT, LIMIT_FP8 = 0.25, 0.95
TINY = ("--device", "cuda", "--max-num-seqs", 1, "--max-num-batched-tokens", 32, "--kv-cache-memory-bytes", 1 << 20)
CARDS = {
    "h100": {},
    "l40": {"GPUSIM_CAPABILITY": "89", "GPUSIM_SHARED_BYTES": "101376"},
    "a100": {"GPUSIM_CAPABILITY": "80", "GPUSIM_SHARED_BYTES": "166912"},
    "b200": {"GPUSIM_CAPABILITY": "100"},
    "b300": {"GPUSIM_CAPABILITY": "103"},
    "h100 as rtx": {"OCTAVO_PLAN_FOR": "rtx-pro-6000"},
    "h100 as b200": {"OCTAVO_PLAN_FOR": "b200"},
    "l40 as b200": {"GPUSIM_CAPABILITY": "89", "OCTAVO_PLAN_FOR": "b200"},
}


def simulated(**settings):
    """The environment in which octavo finds the simulator."""
    library = OCTAVO.parent / "liboctavo_gpusim.so"
    assert library.exists(), "run `cargo build --workspace` first"
    command = [ROOT / "tests/gpusim/run", "env", "-0"]
    listing = subprocess.check_output(command, env=CLEAN_ENV | settings | {"GPUSIM_LIBRARY": str(library)}, text=True)
    return dict(entry.split("=", 1) for entry in listing.split("\0") if entry)


@pytest.fixture(scope="module")
def simulator():
    return simulated()


@pytest.fixture
def launch_on_gpu(launch, simulator):
    def start(model, *flags, card="h100", step_tokens=96):
        # Few slots and short steps keep down the number of kernels to compile.
        small = ("--max-num-seqs", 4, "--max-num-batched-tokens", step_tokens, "--kv-cache-memory-bytes", 32 << 20)
        flags = ("--device", "cuda", "--served-model-name", "mini", *small, *flags)
        return launch(MODELS / model, *flags, env=simulator | CARDS[card])

    return start


def recorded(model, name):
    return [json.loads(line) for line in (MODELS / model / name).read_text().splitlines()]


def mean_error(server, model):
    cases = [case for case in recorded(model, "logprobs.jsonl") if len(case["prompt"]) < 200]
    return statistics.fmean(error for case in cases for error in logprob_errors(server.url, "mini", case))


def assert_recorded_replies(server, model):
    """More chats than slots, so that steps mix prefills with decodes and slots are reused."""
    chats = sorted(recorded(model, "chats.jsonl"), key=lambda chat: len(json.dumps(chat)))[:20:4]
    with ThreadPoolExecutor(len(chats)) as clients:
        assert all(clients.map(lambda chat: reply_matches(server.url, "mini", chat), chats))


@pytest.mark.parametrize(
    ("card", "only"),
    [
        ("h100", ()),
        ("l40", ("--only", "the top 40", "the top 33")),
        ("b300", ("--only", "deepgemm")),
        ("b300", ("--only", "gqa-mixed")),
        ("b200", ("--only", "mla-prefill", "2 uneven", "5 uneven")),
        ("h100 as rtx", ("--only", "cutlass experts mini block, 75")),
    ],
)
def test_every_kernel_agrees_with_the_reference_at_small_shapes(octavo, simulator, card, only):
    result = octavo("doctor", "--small", *only, env=simulator | CARDS[card])
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("model", "backend", "card", "step_tokens", "limit"),
    [
        # In steps this short the dense layers run on the latency kernels too.
        ("deepseek-v3-mini", "latency", "h100", 16, LIMIT_16_BIT),
        ("deepseek-v3-mini", "deepgemm", "h100", 96, LIMIT_FP8),
        ("deepseek-v3-mini", "deepgemm", "b200", 96, LIMIT_FP8),
        ("mixtral-mini", "cutlass", "a100", 96, LIMIT_16_BIT),
        ("mixtral-mini", "cutlass", "l40", 96, LIMIT_FP8),
    ],
)
def test_a_mini_model_gives_the_recorded_scores_and_replies(launch_on_gpu, model, backend, card, step_tokens, limit):
    server = launch_on_gpu(model, "--moe-backend", backend, card=card, step_tokens=step_tokens)
    error = mean_error(server, model)
    print(f"mean error {error:.3f}")
    assert error <= limit
    assert_recorded_replies(server, model)


def test_cublaslt_runs_dense_layers_where_it_is_present_and_wanted(octavo, launch):
    # On Hopper it comes second to deepgemm.
    env = simulated(GPUSIM_CUBLASLT="1") | {"VLLM_USE_DEEP_GEMM": "0"}
    model = MODELS / "mixtral-mini"
    result = octavo("doctor", "--small", "--only", "cublaslt", env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    without = launch(model, *TINY, "--max-num-batched-tokens", 1, "--disable-cublaslt", env=env)
    assert "cublaslt is off: because of --disable-cublaslt" in without.log()
    server = launch(model, "--served-model-name", "mini", *TINY, "--strict-kernels", env=env)
    assert "cublaslt up to 32" in server.log()
    assert mean_error(server, "mixtral-mini") <= LIMIT_FP8


def test_an_fp8_cache_holds_more_tokens_within_the_limit(launch_on_gpu):
    server = launch_on_gpu("deepseek-v3-mini", "--kv-cache-dtype", "fp8", step_tokens=16)
    layers = json.loads((MODELS / "deepseek-v3-mini/config.json").read_text())["num_hidden_layers"]
    pages = (32 << 20) // (64 * layers * (512 + 2 * 64))
    assert f"for {64 * pages} tokens" in server.log()
    assert mean_error(server, "deepseek-v3-mini") <= LIMIT_FP8


def test_drafts_are_accepted_and_leave_replies_unchanged(launch_on_gpu):
    drafts = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
    server = launch_on_gpu("deepseek-v3-mini", "--speculative-config", drafts, step_tokens=16)
    assert_recorded_replies(server, "deepseek-v3-mini")
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    assert accepted >= 0.9 * server.metric("vllm:spec_decode_num_drafts_total") > 0

    # A budget ends the reasoning where a draft would have been accepted. It shares this server, whose start is slow.
    question = {"role": "user", "content": "Bo has 220 coins and gets 607 more. How many coins does Bo have?"}
    for budget, reasoning in [(2, "0+"), (3, "0+7")]:
        body = {"messages": [question], "temperature": 0, "max_tokens": budget + 3, "thinking_token_budget": budget}
        message = server.post("/v1/chat/completions", body)["choices"][0]["message"]
        assert message["reasoning"] == reasoning and message["content"]


def test_looked_up_drafts_are_accepted_under_a_grammar(launch_on_gpu):
    server = launch_on_gpu("mixtral-mini", "--speculative-config", '{"method":"suffix"}', step_tokens=16)
    words = "rain green cloud tiger basil red salt amber silk lemon."
    body = {"model": "mini", "messages": [{"role": "user", "content": f"Repeat: {words}"}], "temperature": 0}
    reply = server.post("/v1/chat/completions", body | {"structured_outputs": {"regex": r" Here:( [a-z]+)+\."}})
    assert reply["choices"][0]["message"]["content"] == f" Here: {words}"
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


@pytest.mark.parametrize(
    ("model", "question", "seed", "flags"),
    [
        # Questions that the models are unsure of, and seeds whose draws are no near ties, which rounding would decide.
        ("mixtral-mini", "Repeat: rain green cloud", 5, ()),
        ("deepseek-v3-mini", "Name a word.", 4, ("--speculative-config", '{"num_speculative_tokens":3}')),
    ],
)
def test_sampling_gives_what_the_cpu_gives_without_drafts(launch, launch_on_gpu, model, question, seed, flags):
    schema = {"type": "object", "properties": {"k": {"type": "boolean"}}, "required": ["k"]}
    settings = [
        {"temperature": 2, "seed": seed, "n": 2},
        {"temperature": 2, "seed": 2, "top_k": 3, "top_p": 0.9},
        {"frequency_penalty": 2, "repetition_penalty": 2},
        {"logit_bias": {"300": 100}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "t", "schema": schema}}},
    ]

    def replies(server):
        messages = [{"role": "user", "content": question}]
        body = {"model": "mini", "messages": messages, "max_tokens": 6, "temperature": 0}
        with ThreadPoolExecutor(len(settings)) as clients:
            answers = clients.map(lambda setting: server.post("/v1/chat/completions", body | setting), settings)
            replies = [choice["message"] for answer in answers for choice in answer["choices"]]
            return [(reply.get("reasoning"), reply["content"]) for reply in replies]

    expected = replies(launch(MODELS / model, "--served-model-name", "mini", "--dtype", "float32"))
    assert len(set(expected)) == len(expected), "each setting should change the reply"
    assert replies(launch_on_gpu(model, *flags, step_tokens=16)) == expected


@pytest.mark.parametrize(
    ("flags", "card", "message"),
    [
        (("--max-num-batched-tokens", 65536), "h100", "--max-num-batched-tokens is 65536"),
        (("--gpu-memory-utilization", 0.001), "h100", "does not fit"),
        (("--kv-cache-memory-bytes", "900G"), "h100", "does not fit"),
        (("--kv-cache-dtype", "fp8"), "a100", "--kv-cache-dtype fp8 needs sm_89 or later"),
        (("--moe-backend", "deepgemm"), "l40", "--moe-backend deepgemm asks for"),
        (("--moe-backend", "deepgemm"), "h100 as b200", "it needs a GPU with WGMMA (sm_90) or tcgen05"),
        ((), "l40 as b200", "lacks instructions that the plan of NVIDIA B200 needs"),
        (("--tensor-parallel-size", 2), "h100", "which has 1; lower it, or run this command on each of several"),
    ],
)
def test_what_cannot_run_is_refused_before_a_weight_is_read(octavo, simulator, flags, card, message):
    result = octavo("serve", MODELS / "mixtral-mini", "--port", 0, *flags, env=simulator | CARDS[card])
    assert result.returncode != 0
    assert message in result.stderr
    assert "weights loaded" not in result.stdout + result.stderr


def broken(simulator, breakage):
    return simulator | {"OCTAVO_BREAK": breakage}


@pytest.mark.parametrize(
    ("breakage", "kernel", "symptom"),
    [("scale", "deepgemm", "% from the reference"), ("wait", "hopper-attention", "running kernels")],
)
def test_a_broken_kernel_is_left_out_of_the_plan(launch, simulator, breakage, kernel, symptom):
    server = launch(MODELS / "deepseek-v3-mini", "--served-model-name", "mini", *TINY, env=broken(simulator, breakage))
    assert symptom in server.wait_for_log(f"{kernel} failed the self-check.*")[0]
    assert "does not cover" not in server.log()
    assert f'fallback_info{{kernel="{kernel}"' in server.request("/metrics")[1]
    case = min(recorded("deepseek-v3-mini", "logprobs.jsonl"), key=lambda case: abs(len(case["prompt"]) - 50))
    assert statistics.fmean(logprob_errors(server.url, "mini", case)) <= LIMIT_FP8


@pytest.mark.parametrize(
    ("breakage", "flags", "message"),
    [
        ("bias", (), "the self-check failed for routing"),
        ("scale", ("--strict-kernels",), "--strict-kernels lets no other kernel stand in"),
        ("scale", ("--moe-backend", "deepgemm"), "--moe-backend deepgemm asks for deepgemm"),
    ],
)
def test_a_broken_kernel_that_nothing_may_replace_ends_start_up(octavo, simulator, breakage, flags, message):
    result = octavo("serve", MODELS / "deepseek-v3-mini", "--port", 0, *TINY, *flags, env=broken(simulator, breakage))
    assert result.returncode != 0
    assert message in result.stderr and "self-check" in result.stderr


def test_a_pass_is_remembered_for_its_card_alone(launch, simulator, tmp_path):
    (tmp_path / "kernels").symlink_to(f"{simulator['OCTAVO_CACHE_DIR']}/kernels")
    env = simulator | {"OCTAVO_CACHE_DIR": str(tmp_path), "GPUSIM_CARDS": "2"}

    def checks_run(card):
        flags = ("--max-num-batched-tokens", 1, "--devices", card)
        return int(launch(MODELS / "mixtral-mini", *TINY, *flags, env=env).wait_for_log(r"(\d+) checks passed")[1])

    first, again, elsewhere = map(checks_run, [0, 0, 1])
    assert first == elsewhere > again == 0


@pytest.mark.parametrize(("model", "step_tokens"), [("deepseek-v3-mini", 32), ("mixtral-mini", 16)])
def test_batch_invariance_holds_in_company_from_the_cache_and_recomputed(launch_on_gpu, model, step_tokens):
    prompt = [20 + index * index % 200 for index in range(82)]

    def distinct_scores(*flags):
        server = launch_on_gpu(model, *flags, step_tokens=step_tokens)

        def complete(tokens, **more):
            body = {"model": "mini", "prompt": tokens, "max_tokens": 4, "logprobs": 0, "temperature": 0}
            body |= {"ignore_eos": True, "return_tokens_as_token_ids": True}
            return server.post("/v1/completions", body | more)["choices"][0]["logprobs"]

        alone = complete(prompt)
        with ThreadPoolExecutor(3) as clients:
            _, cold, cached = clients.map(
                lambda it: complete(it[0], **it[1]), [(prompt[:51:-1], {}), (prompt, {"cache_salt": "a"}), (prompt, {})]
            )
        assert server.metric("vllm:prefix_cache_hits_total") == 80
        # As after a preemption, the tokens that were decoded become a prompt's.
        output = [int(token.removeprefix("token_id:")) for token in alone["tokens"]]
        recomputed = complete(prompt + output[:-1], max_tokens=1, cache_salt="b")
        return {tuple(it["token_logprobs"]) for it in (alone, cold, cached)}, recomputed["token_logprobs"]

    scores, recomputed = distinct_scores("--batch-invariant")
    assert [it[-1:] for it in scores] == [tuple(recomputed)]
    assert len(distinct_scores()[0]) > 1


def test_a_report_holds_the_machine_the_checks_and_the_timings(octavo, simulator, tmp_path):
    names = ["add-norm 7168 wide, 1 terms, 1 tokens", "mla-prefill 1 heads, in rounds"]
    env = broken(simulator, "wait") | {"GPUSIM_MEMORY_MB": "12"}
    result = octavo("doctor", "--report", tmp_path / "report", "--only", *names, env=env)
    assert result.returncode == 1
    # Each trap costs a process, and yet there is one verdict.
    assert re.findall(r"[\d of]*checks \w+", result.stdout + result.stderr) == [" 2 of 5 checks failed"]
    report = json.loads((tmp_path / "report").read_text())
    assert (report["version"], report["machine"]["card"]["capability"]) == (1, 90)
    # Attention is checked on Hopper's kernels and the portable ones, with each format of cache.
    assert ["failure" in check for check in report["checks"]] == [False, True, False, True, False]
    assert [timing["name"] for timing in report["timings"] if timing["micros"] >= 0] == names[:1]
