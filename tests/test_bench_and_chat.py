"""octavo's own clients, against a real server."""

import json
import socket

import pytest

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
