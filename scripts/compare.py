#!/usr/bin/env python3
"""Compares two live OpenAI-compatible servers on your own prompts: tokens, log-probabilities and tool calls.

Each line of the file is a prompt in plain text, or a JSON request body with `messages` or `prompt`. Requests are
greedy. Two correct servers can part ways where the likeliest tokens are nearly tied; that is reported as a tie, and
only the tokens before it are compared. Exits with 1 on any other difference. Needs only the standard library.
"""

import argparse
import json
import os
import statistics
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ALTERNATIVES = 5


@dataclass(frozen=True)
class Position:
    token: str
    logprob: float
    top: dict[str, float]

    def lead_over(self, token: str) -> float:
        return self.logprob - self.top.get(token, -float("inf"))


@dataclass(frozen=True)
class Reply:
    prompt_tokens: int
    positions: list[Position]
    calls: list[tuple[str, object]]


class Server:
    def __init__(self, url: str, key: str) -> None:
        self.url, self.key = url.rstrip("/").removesuffix("/v1"), key
        self.model = self.call("/v1/models")["data"][0]["id"]

    def call(self, path: str, body: object = None) -> Any:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        data = None if body is None else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers)) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise OSError(f"{self.url}{path} answered {error.code}: {error.read().decode()}") from None
        except urllib.error.URLError as error:
            raise OSError(f"cannot reach {self.url}: {error.reason}") from None

    def ask(self, request: dict[str, Any]) -> Reply:
        body = request | {"model": self.model, "temperature": 0, "n": 1, "stream": False, "stream_options": None}
        if "messages" not in body:
            reply = self.call("/v1/completions", body | {"logprobs": ALTERNATIVES, "echo": False})
            lists = reply["choices"][0]["logprobs"]
            rows = zip(lists["tokens"], lists["token_logprobs"], lists["top_logprobs"], strict=True)
            return Reply(reply["usage"]["prompt_tokens"], [Position(*row) for row in rows], [])
        reply = self.call("/v1/chat/completions", body | {"logprobs": True, "top_logprobs": ALTERNATIVES})
        choice = reply["choices"][0]
        positions = [
            Position(entry["token"], entry["logprob"], {top["token"]: top["logprob"] for top in entry["top_logprobs"]})
            for entry in choice["logprobs"]["content"]
        ]
        functions = [call["function"] for call in choice["message"].get("tool_calls") or []]
        calls = [(function["name"], parse_or_keep(function["arguments"])) for function in functions]
        return Reply(reply["usage"]["prompt_tokens"], positions, calls)


def parse_or_keep(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def read_requests(path: Path, max_tokens: int) -> dict[int, dict[str, Any]]:
    """By line number."""
    requests = {}
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        body = parse_or_keep(line) if line.startswith("{") else {"messages": [{"role": "user", "content": line}]}
        if not isinstance(body, dict) or not {"messages", "prompt"} & body.keys():
            raise ValueError(f"{path}, line {number}: expected plain text, or JSON with `messages` or `prompt`")
        requests[number] = {"max_tokens": max_tokens} | body
    if not requests:
        raise ValueError(f"{path} has no prompts")
    return requests


def compare(ours: Reply, theirs: Reply, tie: float) -> tuple[str, list[float]]:
    """A verdict, and the log-probability differences of the tokens that both chose."""
    if ours.prompt_tokens != theirs.prompt_tokens:
        return f"DIFFERENT prompts: {ours.prompt_tokens} and {theirs.prompt_tokens} tokens", []
    gaps: list[float] = []
    for a, b in zip(ours.positions, theirs.positions, strict=False):
        # Servers spell a part of a character in different ways.
        if a.token.strip("\ufffd") != b.token.strip("\ufffd"):
            lead = max(a.lead_over(b.token), b.lead_over(a.token))
            verdict = "tie" if lead <= tie else "DIFFERENT tokens"
            return f"{verdict} at {len(gaps)}: {a.token!r} and {b.token!r}, {lead:.3f} nats apart", gaps
        gaps.append(abs(a.logprob - b.logprob))
    if len(ours.positions) != len(theirs.positions):
        return f"DIFFERENT lengths: {len(ours.positions)} and {len(theirs.positions)} tokens", gaps
    if ours.calls != theirs.calls:
        return f"DIFFERENT tool calls: {ours.calls} and {theirs.calls}", gaps
    return f"same {len(gaps)} tokens and {len(ours.calls)} tool calls", gaps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="octavo; its key is read from OCTAVO_API_KEY")
    parser.add_argument("--other", required=True, help="the other server; its key is read from OTHER_API_KEY")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--tie", type=float, default=0.25, help="the largest gap, in nats, that counts as a tie")
    parser.add_argument("--max-error", type=float, default=0.05, help="the largest mean log-probability difference")
    args = parser.parse_args()
    requests = read_requests(args.prompts, args.max_tokens)
    ours = Server(args.url, os.environ.get("OCTAVO_API_KEY", "none"))
    theirs = Server(args.other, os.environ.get("OTHER_API_KEY", "none"))

    different, all_gaps = 0, []
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda body: compare(ours.ask(body), theirs.ask(body), args.tie), requests.values())
        for number, (verdict, gaps) in zip(requests, results, strict=True):
            print(f"line {number}: {verdict}", flush=True)
            different += verdict.startswith("DIFFERENT")
            all_gaps += gaps
    print(f"{different} of {len(requests)} prompts differ")
    if not all_gaps:
        print("no token could be compared")
        return 1
    mean = statistics.fmean(all_gaps)
    print(f"log-probabilities of {len(all_gaps)} tokens: mean difference {mean:.4f}, largest {max(all_gaps):.4f}")
    return int(different > 0 or mean > args.max_error)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
