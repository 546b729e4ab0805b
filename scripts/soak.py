#!/usr/bin/env python3
"""Sends a server on this machine a long mix of requests: a tenth malformed, and a tenth dropped midway.

Passes if every request got the right kind of answer, the KV cache was short enough to preempt and ends up free, and,
given --pid, the server's memory stayed flat. Start the server on a mini model with a cache of 300 to 500 tokens.
--costly-every mixes in the requests of costly.py, in turn.
"""

import argparse
import json
import random
import re
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from costly import INPUTS, connect

TOOL = {"name": "get_weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
SCHEMA = {"type": "object", "properties": {"total": {"type": "integer"}}, "required": ["total"]}
EXTRAS: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"stop": ["has", "="]},
    {"ignore_eos": True, "top_k": 5, "repetition_penalty": 1.2},
    {"structured_outputs": {"json": SCHEMA}},
]
FAULTS: list[dict[str, Any]] = [
    {"temperature": -1},
    {"top_k": 0.5},
    {"logit_bias": {"99999999": 1}},
    {"structured_outputs": {"regex": "("}, "tool_choice": "none"},
    {"model": "another"},
]
IN_USE = ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]
IN_USE += ["octavo_prepare_bytes", "octavo_grammar_workers"]
MAX_GROWTH = 1.15


def draw(rng: random.Random) -> tuple[str, dict[str, Any]]:
    # Few different questions, so that prefixes are shared.
    question = f"Bo has {rng.randrange(100, 120)} coins and gets 607 more. How many coins does Bo have?"
    messages, length = [{"role": "user", "content": question}], rng.choice([1, 4, 12, 40])
    routes: list[tuple[str, dict[str, Any]]] = [
        ("/v1/chat/completions", {"messages": messages, "logprobs": True, "n": rng.choice([1, 1, 2])}),
        ("/v1/chat/completions", {"messages": messages, "tools": [{"function": TOOL}], "tool_choice": "required"}),
        ("/v1/completions", {"prompt": question * rng.randint(1, 4)}),
        ("/v1/completions", {"prompt": question, "echo": True, "logprobs": 2}),
        ("/v1/messages", {"messages": messages}),
        ("/v1/responses", {"input": question, "max_output_tokens": length}),
    ]
    path, body = rng.choice(routes)
    return path, body | rng.choice(EXTRAS) | {"max_tokens": length, "stream": rng.random() < 0.5}


def send(port: int, costly_every: int, number: int) -> str:
    """What became of one request; it holds FAILED if that was wrong."""
    if costly_every and number % costly_every == 1:
        return "costly, " + list(INPUTS.values())[number // costly_every % len(INPUTS)].send(port)
    rng = random.Random(number)
    path, body = draw(rng)
    if number % 100 == 0:
        # Sequences that are admitted together and then outgrow the cache.
        path, body = "/v1/completions", {"prompt": "Bo", "n": 3, "max_tokens": 200, "ignore_eos": True, "stream": True}
    malformed, dropped = number % 10 == 3, number % 10 == 7
    if dropped:
        body |= {"max_tokens": 200, "max_output_tokens": 200, "ignore_eos": True}
    text = json.dumps(body)
    if malformed:
        text = rng.choice([text[: rng.randrange(len(text))], json.dumps(body | rng.choice(FAULTS))])
    with connect(port) as connection:
        connection.request("POST", path, text, {"Content-Type": "application/json"})
        if dropped and not body["stream"]:
            time.sleep(rng.random() / 20)
            return "dropped"
        with connection.getresponse() as reply:
            answer = (reply.readline() if dropped else reply.read()).decode()
    if malformed:
        return "refused" if reply.status in (400, 404) else f"FAILED: {reply.status} for a malformed request"
    if dropped and reply.status == 200:
        return "dropped"
    ending = r"data: \[DONE\]|event: message_stop|event: response.(completed|incomplete)" if body["stream"] else "usage"
    is_whole = reply.status == 200 and re.search(ending, answer) and 'data: {"error"' not in answer
    return "answered" if is_whole else f"FAILED: {reply.status} on {path}: {answer[-200:]}"


def metric(port: int, name: str) -> float:
    with connect(port) as connection:
        connection.request("GET", "/metrics")
        return float(re.findall(rf"^{name}(?:{{.*}})? (\S+)$", connection.getresponse().read().decode(), re.M)[0])


def resident_mb(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def is_idle_soon(port: int) -> bool:
    for _ in range(600):
        if not any(metric(port, name) for name in IN_USE):
            return True
        time.sleep(0.05)
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--pid", type=int, help="the server's process, to watch its memory (Linux)")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--costly-every", type=int, default=0, metavar="REQUESTS", help="0 is never")
    args = parser.parse_args()

    outcomes: Counter[str] = Counter()
    memory = []
    with ThreadPoolExecutor(args.clients) as pool:
        for quarter in range(4):
            numbers = range(quarter * args.requests // 4, (quarter + 1) * args.requests // 4)
            # malloc keeps some of what a large request frees, for a while, so one reading says little.
            readings = []
            for index, outcome in enumerate(pool.map(partial(send, args.port, args.costly_every), numbers)):
                outcomes[outcome] += 1
                readings += [resident_mb(args.pid)] if args.pid and index % 50 == 0 else []
            memory += [round(statistics.median(readings), 1)] if readings else []
            print(f"{dict(outcomes)}" + (f"; {memory[-1]} MB resident (median)" if memory else ""), flush=True)

    preemptions = metric(args.port, "vllm:num_preemptions_total")
    checks = {
        "every request got the right kind of answer": not any("FAILED" in outcome for outcome in outcomes),
        f"requests were preempted ({preemptions:.0f} times)": preemptions > 0,
        "every slot and page is free": is_idle_soon(args.port),
    }
    if memory:
        checks[f"memory is flat after the first quarter ({memory} MB)"] = max(memory) <= MAX_GROWTH * memory[0]
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED'}: {claim}")
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
