#!/usr/bin/env python3
"""Prints the time and the memory that a request takes at a usual size and at ten times that, for each limit.

Passes if neither grows more than twelvefold. Each figure is the least of five new servers; memory is the rise of the
peak, and counts as at least 1 MB. OCTAVO_BIN names the binary; the default is the release build.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

from costly import CHAT, QUESTION, TEXT, connect, text
from mini_server import serve

MOST_GROWTH = 12
RUNS = 5
ENDLESS = text(max_tokens=30_000, ignore_eos=True, stream=True)


@dataclass
class Case:
    flag: str
    unit: str
    usual: int
    bodies: Callable[[int], list[dict[str, Any]]]
    # A grammar's worker is measured while it lives. Requests are queued behind one that never ends.
    until: Literal["answered", "started", "queued"] = "answered"


def chat(**fields: Any) -> dict[str, Any]:
    return {"messages": [QUESTION], "max_tokens": 1, "truncate_prompt_tokens": 8} | fields


def nested(depth: int) -> Any:
    return [nested(depth - 1)] if depth else 0


def fields(count: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"field_{index}": {"type": "string"} for index in range(count)}}


def tools(count: int) -> list[dict[str, Any]]:
    return [{"function": {"name": f"tool_{index}", "parameters": fields(5)}} for index in range(count)]


def turns(count: int) -> list[dict[str, str]]:
    return [QUESTION, {"role": "assistant", "content": "oak"}] * (count // 2) + [QUESTION]


CASES = [
    Case("--max-body-bytes", "bytes", 3_000_000, lambda n: [text(user="a" * n)]),
    Case("--max-prepare-bytes", "JSON values", 50_000, lambda n: [chat(documents=[[0]] * n)]),
    Case("--max-json-depth", "levels", 6, lambda n: [chat(documents=[nested(n)] * 2000)]),
    Case("--max-messages", "messages", 1000, lambda n: [chat(messages=turns(n))]),
    Case("--max-template-work", "tools", 100, lambda n: [chat(tools=tools(n))]),
    Case("--max-prompt-bytes", "bytes", 400_000, lambda n: [text(prompt="oak " * (n // 4), truncate_prompt_tokens=8)]),
    Case("--max-model-len", "prompt tokens", 3000, lambda n: [text(prompt=[5] * n)], "queued"),
    Case("--max-choices", "choices", 100, lambda n: [text(n=n)]),
    Case("--max-stop-strings", "strings", 6, lambda n: [text(stop=[f"{i:01000}" for i in range(n)], max_tokens=16)]),
    Case(
        "--max-schema-bytes",
        "choices",
        1000,
        lambda n: [ENDLESS | {"guided_choice": [f"choice {index}" for index in range(n)]}],
        "started",
    ),
    Case("--max-grammar-seconds", "properties", 20, lambda n: [ENDLESS | {"guided_json": fields(n)}], "started"),
    Case(
        "--max-grammar-bytes",
        "forced tools",
        20,
        lambda n: [chat(tools=tools(n), tool_choice="required", max_tokens=30_000, ignore_eos=True, stream=True)],
        "started",
    ),
    Case("--max-logprobs", "alternatives", 2, lambda n: [text(prompt=[5] * 500, echo=True, logprobs=n)]),
    Case("--max-num-queued-reqs", "sequences", 800, lambda n: [text(n=100)] * (n // 100), "queued"),
    Case("--max-num-queued-tokens", "tokens", 10**6, lambda n: [text(prompt=[5] * 10**4, n=n // 10**4)], "queued"),
]


def measure(case: Case, size: int) -> tuple[float, float]:
    """Milliseconds and megabytes."""
    bodies = case.bodies(size)
    requests = [(CHAT if "messages" in body else TEXT, json.dumps(body).encode()) for body in bodies]
    with serve(*(["--max-num-seqs", 1] if case.until == "queued" else [])) as server, ExitStack() as stack:

        def send(path: str, body: bytes) -> Any:
            connection = stack.enter_context(connect(server.port))
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            return connection

        server.post(CHAT, chat(guided_regex="a"))
        if case.until == "queued":
            stack.enter_context(send(TEXT, json.dumps(ENDLESS).encode()).getresponse())
        server.reset_peak()
        before_mb, began = server.peak_mb(), time.monotonic()
        connections = [send(*request) for request in requests]
        if case.until == "queued":
            while server.metric("vllm:num_requests_waiting") < sum(body.get("n", 1) for body in bodies):
                if time.monotonic() > began + 60:
                    raise RuntimeError(f"{case.flag}: {size} {case.unit} were not queued")
        else:
            reply = connections[0].getresponse()
            if reply.status != 200:
                raise RuntimeError(f"{case.flag}: {size} {case.unit}: {reply.read()!r}")
            reply.read(None if case.until == "answered" else 1)
        return (time.monotonic() - began) * 1000, max(1, server.peak_mb() - before_mb)


def least_pairs(case: Case) -> list[tuple[float, float]]:
    """Time, then memory, at both sizes. The sizes take turns, since a shared host's speed drifts."""
    runs = [(*measure(case, case.usual), *measure(case, 10 * case.usual)) for _ in range(RUNS)]
    usual_ms, usual_mb, large_ms, large_mb = map(min, zip(*runs, strict=True))
    return [(usual_ms, large_ms), (usual_mb, large_mb)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="only the limits whose flags hold this, such as `choices`")
    args = parser.parse_args()

    print("| Limit | Usual size | ms | At 10× | Growth | MB | At 10× | Growth | |\n" + "| --- " * 9 + "|")
    failures = 0
    for case in CASES:
        if args.only not in case.flag:
            continue
        pairs = least_pairs(case)
        passed = all(large <= MOST_GROWTH * usual for usual, large in pairs)
        failures += not passed
        figures = " | ".join(f"{usual:.1f} | {large:.1f} | {large / usual:.1f}×" for usual, large in pairs)
        print(
            f"| `{case.flag}` | {case.usual:,} {case.unit} | {figures} | {'ok' if passed else 'FAILED'} |", flush=True
        )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
