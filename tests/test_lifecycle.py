"""The whole process under signals, a dead engine, clients that leave and too little KV."""

import http.client
import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from conftest import CLEAN_ENV, OCTAVO

ENDLESS = {"prompt": [5, 6], "max_tokens": 100_000, "ignore_eos": True, "stream": True}


def send(server, body):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    return connection


def stream(server, body):
    """A streamed reply whose first token has come."""
    reply = send(server, body).getresponse()
    assert reply.readline().startswith(b"data: {")
    return reply


def last_event(reply):
    *_, last, done = reply.read().decode().split("data: ")
    assert done.strip() == "[DONE]"
    return json.loads(last)


def wait_for_load(server, running, waiting):
    deadline = time.monotonic() + 120
    while [server.metric(f"vllm:num_requests_{kind}") for kind in ("running", "waiting")] != [running, waiting]:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def never_loads(model, folder):
    """A copy of a model in which one file is a pipe that nobody writes."""
    shutil.copytree(model, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tokenizer.json"))
    os.mkfifo(folder / "tokenizer.json")
    return folder


def test_sigterm_ends_a_server_that_is_loading(launch, mixtral_mini, tmp_path):
    server = launch(never_loads(mixtral_mini, tmp_path), wait=False)
    assert [server.request(path)[0] for path in ("/health", "/health/live")] == [503, 200]
    server.process.terminate()
    assert server.process.wait(60) == 0 and "stopped while loading" in server.log()


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_an_idle_server(launch, mixtral_mini, sent):
    server = launch(mixtral_mini)
    server.process.send_signal(sent)
    assert server.process.wait(60) == 0


@pytest.mark.parametrize("state", ["listening on", "ready after"])
def test_sigterm_ends_a_container_s_first_process(mixtral_mini, tmp_path, state):
    # The kernel drops the signals that a container's first process has no handler for.
    contain = ["unshare", "--map-root-user", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*contain, "true"]).returncode:
        pytest.skip("needs Linux's unshare, and leave to make namespaces")
    model = mixtral_mini if state == "ready after" else never_loads(mixtral_mini, tmp_path)
    command = [*contain, OCTAVO, "serve", model, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, env=CLEAN_ENV, stderr=subprocess.PIPE, text=True) as container:
        try:
            assert any(state in line for line in container.stderr)
            first = subprocess.check_output(["pgrep", "-P", str(container.pid)])
            os.kill(int(first), signal.SIGTERM)
            assert container.wait(60) == 0
        finally:
            container.kill()


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="reads Linux's /proc")
def test_no_thread_would_run_a_library_s_signal_handler(launch, mixtral_mini):
    # NVRTC installs a handler that ends the process.
    threads = Path(f"/proc/{launch(mixtral_mini).process.pid}/task").glob("*/status")
    masks = dict(re.findall(r"Name:\t(.*)[\s\S]*SigBlk:\t(.*)", status.read_text())[0] for status in threads)
    assert "engine" in masks
    assert {name for name, mask in masks.items() if not int(mask, 16) >> (signal.SIGTERM - 1) & 1} <= {"signals"}


def test_sigterm_lets_a_stream_finish(launch, mixtral_mini):
    server = launch(mixtral_mini, "--shutdown-timeout", 600)
    reply = stream(server, ENDLESS | {"max_tokens": 500})
    server.process.terminate()
    assert last_event(reply)["choices"][0]["finish_reason"] == "length"
    assert server.process.wait(60) == 0


def test_a_drain_refuses_queued_and_new_requests_and_a_second_signal_ends_it(launch, deepseek_mini):
    server = launch(deepseek_mini, "--shutdown-timeout", 600, "--max-num-seqs", 1)
    reply = stream(server, ENDLESS)
    queued = send(server, {"prompt": [7]})
    wait_for_load(server, 1, 1)
    server.process.terminate()
    assert queued.getresponse().status == 503
    assert server.request("/v1/completions", {"prompt": [7]})[0] == 503
    assert [server.request(path)[0] for path in ("/health", "/health/live")] == [503, 200]
    server.process.terminate()
    assert "error" in last_event(reply) and server.process.wait(60) == 0


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_probes_are_answered_with_no_descriptors_left(launch, mixtral_mini):
    server = launch(mixtral_mini)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (100, 100))
    host, port = server.url.removeprefix("http://").split(":")
    body = {"prompt": [7], "max_tokens": 1}
    with closing(send(server, body)) as earlier, ExitStack() as silent:
        earlier.getresponse().read()
        for _ in range(200):
            silent.enter_context(socket.create_connection((host, port)))
        assert [server.request(path)[0] for path in ("/health/live", "/health", "/metrics")] == [200] * 3
        status, text = server.request("/v1/completions", body)
        assert status == 429 and "`ulimit -n`" in text
        earlier.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        assert earlier.getresponse().status == 200
    deadline = time.monotonic() + 120
    while server.request("/v1/completions", body)[0] != 200:
        assert time.monotonic() < deadline


def test_a_step_past_its_deadline_fails_the_request_and_ends_the_process(launch, deepseek_mini):
    server = launch(
        deepseek_mini, "--step-timeout", 1, "--max-num-batched-tokens", "64K", env={"RAYON_NUM_THREADS": "1"}
    )
    status, text = server.request("/v1/completions", {"prompt": [5] * 60_000})
    assert status >= 500 and "the engine has stopped" in text
    assert server.process.wait(60) == 1 and "error: the engine has stopped" in server.log()


@pytest.mark.parametrize("streamed", [True, False])
def test_a_client_that_leaves_frees_its_place(serve, deepseek_mini, streamed):
    server = serve(deepseek_mini, "--max-num-seqs", 1)
    body = ENDLESS | {"stream": streamed}
    with closing(send(server, body)):
        with closing(send(server, body)):
            wait_for_load(server, 1, 1)
        wait_for_load(server, 1, 0)
    assert server.post("/v1/completions", {"prompt": [7], "max_tokens": 1})["usage"]["completion_tokens"] == 1
    assert server.metric("vllm:num_requests_running") == server.metric("vllm:kv_cache_usage_perc") == 0


@pytest.mark.parametrize("flags", [(), ("--spec-tokens", 2)])
def test_preempted_requests_match_their_solo_runs(launch, deepseek_mini, flags):
    server = launch(
        deepseek_mini, "--dtype", "float32", "--kv-cache-memory-bytes", "6M", "--max-model-len", 256, *flags
    )
    penalised = {"temperature": 1, "seed": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.1}

    def complete(index):
        body = {"prompt": [10 + index] * 5, "temperature": 0, "max_tokens": 150, "ignore_eos": True}
        reply = server.post("/v1/completions", body | (penalised if index % 2 else {}))
        assert reply["usage"]["completion_tokens"] == 150
        return reply["choices"][0]["text"]

    with ThreadPoolExecutor(6) as clients:
        together = list(clients.map(complete, range(6)))
    assert server.metric("vllm:num_preemptions_total") > 0
    assert together == list(map(complete, range(6)))
