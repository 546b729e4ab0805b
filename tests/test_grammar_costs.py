"""A grammar's time and memory are bounded, as it compiles and as it runs, and its faults stay in its process."""

import json
import os
import signal
import subprocess
import time
from contextlib import ExitStack, closing, suppress

import pytest
from test_lifecycle import last_event, send, stream

TEXT = "/v1/completions"
SMALL = {"prompt": "a", "guided_regex": "12"}
OPTIONALS = "a?" * 10_000
# It takes minutes, and little memory.
PATTERNS = {"prompt": "a", "guided_json": {"patternProperties": {f"^k{i}_": {"type": "null"} for i in range(1000)}}}
DIGITS = {"prompt": "a", "guided_regex": "[0-9]{100000}", "max_tokens": 30_000, "stream": True}
PATIENT = ("--max-grammar-seconds", 600)


def children(pid):
    return [int(word) for word in subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()]


def workers(server):
    return [worker for parent in children(server.process.pid) for worker in children(parent)]


def eventually(is_so):
    deadline = time.monotonic() + 120
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_serves(server):
    assert server.post(TEXT, SMALL)["choices"][0]["text"] == "12"


@pytest.fixture
def server(serve, mixtral_mini):
    server = serve(mixtral_mini, *PATIENT, "--max-grammar-bytes", "32M")
    yield server
    assert_serves(server)
    eventually(lambda: not workers(server))
    assert server.metric("octavo_prepare_bytes") == server.metric("octavo_grammar_workers") == 0


def test_a_grammar_that_takes_too_much_memory_is_refused(server):
    status, text = server.request(TEXT, {"prompt": "a", "guided_regex": OPTIONALS})
    expected = (
        "guided_regex: its grammar takes more than 33554432 bytes of memory; simplify it, or raise --max-grammar-"
    )
    assert status == 400 and expected + "bytes" in text


def test_a_grammar_that_turns_costly_in_a_reply_fails_only_that_reply(server):
    with closing(stream(server, DIGITS)) as other:
        body = {"prompt": "a", "guided_regex": f"[0-9]{{20}}x({OPTIONALS})*", "max_tokens": 40, "stream": True}
        assert "--max-grammar-bytes" in last_event(stream(server, body))["error"]["message"]
        assert server.metric("vllm:num_requests_running") == 1 and b"error" not in other.read(2000)


def test_a_grammar_that_takes_too_long_is_refused(launch, mixtral_mini):
    server = launch(mixtral_mini, "--max-grammar-seconds", 0.1)
    status, text = server.request(TEXT, PATTERNS)
    assert status == 400 and "takes more than 0.1 s of CPU time; simplify it, or raise --max-grammar-seconds" in text
    assert server.metric('octavo_grammars_stopped_total{cause="time"}') == 1


def test_small_grammars_pass_large_ones_and_those_stop_when_their_clients_leave(serve, mixtral_mini):
    server = serve(mixtral_mini, *PATIENT)
    with ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(closing(send(server, PATTERNS)))
        # One has the large lane, and the others wait with no process.
        eventually(lambda: server.metric("octavo_grammar_workers") == 1 and server.metric("octavo_prepare_bytes") > 1e8)
        assert_serves(server)
    eventually(lambda: not workers(server) and server.metric("octavo_prepare_bytes") == 0)


def test_a_chain_of_references_may_be_deeper_than_a_usual_stack(serve, mixtral_mini):
    links = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(9900)} | {"d9900": {"const": 1}}
    body = {"prompt": "a", "guided_json": {"$ref": "#/$defs/d0", "$defs": links}}
    assert serve(mixtral_mini, *PATIENT).post(TEXT, body)["choices"][0]["text"].strip() == "1"


def test_a_worker_that_dies_fails_its_own_request(server):
    reply = stream(server, DIGITS)
    (worker,) = workers(server)
    os.kill(worker, signal.SIGKILL)
    assert "guided_regex: its grammar's process died" in last_event(reply)["error"]["message"]


def test_a_fork_server_that_dies_is_replaced(server):
    assert_serves(server)
    (parent,) = children(server.process.pid)
    os.kill(parent, signal.SIGKILL)
    assert_serves(server)
    assert children(server.process.pid) not in ([], [parent])


def test_a_long_queue_holds_no_processes(launch, mixtral_mini):
    server = launch(mixtral_mini, "--max-num-seqs", 1)
    with ExitStack() as clients:
        with closing(stream(server, DIGITS)):
            clients.enter_context(closing(send(server, {"prompt": "a", "max_tokens": 1, "n": 64})))
            eventually(lambda: server.metric("vllm:num_requests_waiting") == 64)
            last = clients.enter_context(closing(send(server, SMALL | {"n": 2})))
            eventually(lambda: server.metric("vllm:num_requests_waiting") == 66)
            assert server.metric("octavo_grammar_workers") == 1
        assert [choice["text"] for choice in json.load(last.getresponse())["choices"]] == ["12", "12"]


def test_sigterm_to_every_process_lets_a_grammar_finish_and_refuses_one_that_is_compiling(launch, mixtral_mini):
    server = launch(mixtral_mini, *PATIENT, "--shutdown-timeout", 600)
    compiling = send(server, PATTERNS)
    eventually(lambda: server.metric("octavo_prepare_bytes") > 1e7)
    reply = stream(server, DIGITS | {"max_tokens": 200})
    for process in [*workers(server), *children(server.process.pid), server.process.pid]:
        with suppress(ProcessLookupError):
            os.kill(process, signal.SIGTERM)
    assert compiling.getresponse().status == 503
    assert last_event(reply)["choices"][0]["finish_reason"] == "length" and server.process.wait(60) == 0
