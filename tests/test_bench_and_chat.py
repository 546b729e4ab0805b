"""octavo's own clients, against a real server."""

import json
import shutil
import socket
from pathlib import Path

import pytest

STORED_RESULTS = Path(__file__).parent / "stored/bench-v1.json"
SMALL = ["--random-input-len", 20, "--output-len", 5]


@pytest.fixture
def server(serve, deepseek_mini):
    return serve(deepseek_mini, "--api-key", "key")


@pytest.fixture
def client(octavo, server):
    return lambda *words, **options: octavo(*words, "--url", server.url, env={"OPENAI_API_KEY": "key"}, **options)


def test_a_sweep_counts_what_the_server_counts_and_its_report_keeps_text_as_text(octavo, client, server, tmp_path):
    results, page = tmp_path / "run.json", tmp_path / "report.html"
    before = server.metric("vllm:generation_tokens_total")
    sweep = ["--max-concurrency", "1,3", "--request-rate", "200,inf", "--num-prompts", 6]
    run = client("bench", "serve", *SMALL, *sweep, "--label", "<b>{tables}", "--output", results)
    assert run.returncode == 0, run.stderr
    points = json.loads(results.read_text())["points"]
    assert [(it["max_concurrency"], it["request_rate"]) for it in points] == [(1, 200), (1, None), (3, 200), (3, None)]
    assert {(it["completed"], it["failed"], it["input_tokens"], it["output_tokens"]) for it in points} == {
        (6, 0, 120, 30)
    }
    # With the warm-up request.
    assert server.metric("vllm:generation_tokens_total") - before == 4 * 30 + 5

    assert octavo("bench", "report", results, results, "--output", page).returncode == 0
    html = page.read_text()
    assert html.count("<circle") == 2 * 4 * 4 and "&lt;b&gt;{tables}" in html and "<b>" not in html


def test_sharegpt_prompts_set_the_lengths(client, tmp_path):
    turns = [{"from": "human", "value": "Repeat: rain green cloud"}, {"from": "gpt", "value": "x" * 28}]
    data, results = tmp_path / "sharegpt.json", tmp_path / "run.json"
    data.write_text("\ufeff" + json.dumps([{"conversations": turns}, {"conversations": []}]), encoding="utf-8")
    flags = ["--dataset-path", data, "--endpoint", "/v1/chat/completions", "--num-prompts", 3, "--output", results]
    assert client("bench", "serve", *flags).returncode == 0
    assert json.loads(results.read_text())["points"][0]["output_tokens"] == 3 * 7


# The shapes of the lines in vLLM's recipes, with small sizes.
@pytest.mark.parametrize(
    "line",
    [
        "--model m --dataset-name random --random-input-len 20 --random-output-len 5 --request-rate 10000"
        " --num-prompts 4 --seed 10000 --ignore-eos --metadata framework=vllm",
        "--model m --trust-remote-code --dataset-name random --random-input-len 20 --random-output-len 5 --ignore-eos"
        " --max-concurrency 2 --num-prompts 4",
        "--backend vllm --model owner/name --served-model-name m --endpoint /v1/completions --dataset-name random"
        " --random-input 20 --random-output 5 --max-concurrency 10 --num-prompt 4",
        "--backend openai-chat --tokenizer owner/name --random_input_len=20 --random-output-len 5 --num-prompts 4"
        " --random-range-ratio 0 --num-warmups 2 --disable-tqdm --ready-check-timeout-sec 60",
    ],
)
def test_the_lines_of_vllm_s_recipes_run(octavo, serve, mixtral_mini, tmp_path, line):
    port = serve(mixtral_mini, "--served-model-name", "m").url.rsplit(":", 1)[1]
    saving = ["--save-result", "--result-dir", tmp_path / "new", "--result-filename", "run.json"]
    run = octavo("bench", "serve", "--host", "127.0.0.1", "--port", port, *line.split(), *saving)
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "new/run.json").read_text())
    [point] = results["points"]
    assert (point["completed"], point["output_tokens"]) == (4, 20)
    assert (
        results["workload"].endswith("/v1/chat/completions") == ("openai-chat" in line) == (point["input_tokens"] > 80)
    )
    assert results.get("metadata") == ({"framework": "vllm"} if "--metadata" in line else None)


def test_saved_results_get_a_free_name_and_the_percentiles_asked_for(client, tmp_path):
    flags = ["--num-prompts", 3, "--seed", 7, "--percentile-metrics", "ttft,e2el", "--metric-percentiles", "90,100"]
    runs = [client("bench", "serve", *SMALL, *flags, "--save-result", "--result-dir", tmp_path) for _ in range(2)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bench-7-2.json", "bench-7.json"]
    assert "  E2EL, ms: mean " in runs[0].stdout and ", p90 " in runs[0].stdout and "TPOT, ms" not in runs[0].stdout
    latency = json.loads((tmp_path / "bench-7.json").read_text())["points"][0]["e2el_ms"]
    (_, p90), (_, p100) = latency["percentiles"]
    assert latency["median"] < p90 < latency["p99"] < p100


def measure(client, tmp_path, *flags):
    run = client("bench", "serve", *flags, "--output", tmp_path / "run.json")
    return run, json.loads((tmp_path / "run.json").read_text())["points"][0]


def test_lengths_vary_and_a_shared_prefix_comes_from_the_cache(client, tmp_path):
    flags = ["--random-range-ratio", 0.8, "--random-prefix-len", 128, "--num-prompts", 7, "--seed", 1]
    _, point = measure(client, tmp_path, *SMALL, *flags)
    assert point["cached_tokens"] == 7 * 128
    assert point["input_tokens"] != 7 * (128 + 20) and point["output_tokens"] != 7 * 5


def test_each_turn_of_a_chat_holds_those_before_it(octavo, launch, mixtral_mini, tmp_path):
    server = launch(mixtral_mini, "--enable-log-requests", "--max-model-len", 600)
    turns = [{"value": text} for word in ("rain", "green", "cloud") for text in (f"Repeat: {word} {word}", "x" * 16)]
    (data := tmp_path / "sharegpt.json").write_text(json.dumps([{"conversations": turns}]))

    def client(*words):
        return octavo(*words, "--url", server.url, "--multi-turn", "--temperature", 0, "--num-prompts", 2)

    _, point = measure(client, tmp_path, "--dataset-path", data, "--multi-turn-delay-ms", 100)
    assert (point["completed"], point["output_tokens"]) == (6, 24) and point["duration_s"] > 0.2
    # Two of each word are the question's, and any more are the model's reply.
    server.wait_for_log("Repeat: rain rain.*rain.*Repeat: green green.*Repeat: cloud cloud")

    sizes = ["--random-input-len", 100, "--per-turn-input-len", 5, "--output-len", 4]
    run, point = measure(client, tmp_path, *sizes, "--multi-turn-num-turns", 4)
    assert point["completed"] == 8 and 0.5 < point["cached_tokens"] / point["input_tokens"] < 0.8
    assert "TTFT after the first turn" in run.stdout and "from the cache" in run.stdout

    run, point = measure(client, tmp_path, *sizes[:2], "--per-turn-input-len", 600, *sizes[4:])
    assert (run.returncode, point["completed"], point["failed"]) == (1, 2, 4) and "context length" in run.stderr


def test_nothing_writes_over_results_or_a_data_set(octavo, client, tmp_path):
    first, second = (shutil.copy(STORED_RESULTS, tmp_path / name) for name in ("x.json", "y.json"))
    for run in [
        octavo("bench", "report", "-o", first, second),
        octavo("bench", "report", "-o", first, first),
        client("bench", "serve", *SMALL, "--output", first, "--report", first),
        client("bench", "serve", "--dataset-path", first, "--output", tmp_path / "../" / tmp_path.name / "x.json"),
        client("bench", "serve", *SMALL, "--output", tmp_path / "new", "--report", tmp_path / "new"),
    ]:
        assert run.returncode == 1 and "would overwrite" in run.stderr, run.stderr
    assert first.read_bytes() == STORED_RESULTS.read_bytes()
    for _ in range(2):
        assert octavo("bench", "report", "-o", tmp_path / "report.html", first).returncode == 0


def test_refused_requests_are_counted_and_fail_the_run(octavo, launch, deepseek_mini, tmp_path):
    server = launch(deepseek_mini, "--max-num-seqs", 1, "--max-num-queued-reqs", 1)
    flags = ["--output-len", 5, "--num-prompts", 20, "--output", tmp_path / "run.json"]
    run = octavo("bench", "serve", "--url", server.url, *flags)
    [point] = json.loads((tmp_path / "run.json").read_text())["points"]
    assert run.returncode == 1 and f"{point['failed']} requests failed" in run.stderr and "429" in run.stderr
    assert point["completed"] == 20 - point["failed"]


def test_each_mistake_gets_one_line(octavo, client, server, tmp_path):
    (bad := tmp_path / "bad.json").write_text('[{"turns": []}]')
    (newer := tmp_path / "newer.json").write_text('{"version": 2}')
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        unreachable = octavo("chat", "-q", "a", "--url", f"http://127.0.0.1:{closed.getsockname()[1]}")
    for run, said in [
        (unreachable, "cannot reach"),
        (octavo("chat", "-q", "a", "--url", server.url, "--api-key", "wrong"), "--api-key"),
        (client("chat", "-q", "a", "--model", "other"), "404"),
        (client("bench", "serve", "--dataset-path", bad), "is not ShareGPT's format"),
        (client("bench", "serve", *SMALL, "--output", tmp_path / "no/run.json"), "cannot write"),
        (client("bench", "serve", "--random-vocab-size", 9999), "not in the vocabulary"),
        (client("bench", "serve", "--dataset-name", "random", "--dataset-path", bad), "reads no file"),
        (client("bench", "serve", "--backend", "vllm", "--endpoint", "/v1/chat/completions"), "different routes"),
        (client("bench", "serve", "--backend", "vllm", "--multi-turn"), "sends chats"),
        (octavo("bench", "report", bad), "does not hold results"),
        (octavo("bench", "report", newer), "needs a newer octavo"),
    ]:
        assert run.returncode == 1 and said in run.stderr and run.stderr.count("\n") == 1, run.stderr


def test_chat_prints_the_answer_and_keeps_the_conversation_until_cleared(client, server, deepseek_mini):
    case = json.loads((deepseek_mini / "chats.jsonl").read_text().splitlines()[0])
    question, reply = case["messages"][0]["content"], case["reply"]

    def prompt_tokens(*lines):
        before = server.metric("vllm:prompt_tokens_total")
        run = client("chat", "--temperature", 0, "--max-tokens", 60, input="\n".join(lines))
        assert run.stdout.startswith(reply["content"] + "\n") and run.stderr.startswith(reply["reasoning"] + "\n")
        return server.metric("vllm:prompt_tokens_total") - before

    assert prompt_tokens(question, "/clear", question) == 2 * reply["prompt_tokens"] < prompt_tokens(question, question)
