#!/usr/bin/env python3
"""Sends one prompt many times among random traffic, and counts the distinct answers, down to the last bit.

It starts a server for each step size, with a KV cache small enough to preempt. It passes if there is one answer under
--batch-invariant, prefix hits and preemptions both happened, and there are several answers without the flag.
Flags after `--` go to `octavo serve`.
"""

import argparse
import contextlib
import json
import math
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PATIENCE_S = 300
PAGE_TOKENS = 64
TOKEN_IDS = range(20, 250)

Body = dict[str, object]


@dataclass
class Tally:
    answers: list[str]
    hit_tokens: int
    preemptions: int


@contextlib.contextmanager
def serve(args: argparse.Namespace, flags: list[str]) -> Iterator[str]:
    """Gives the URL of a server that is ready."""
    command = [str(args.octavo), "serve", str(args.model), "--port", "0", "--served-model-name", "model"]
    deadline = time.monotonic() + PATIENCE_S
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, *flags, *args.serve_flags], stdout=log, stderr=log) as server,
    ):
        try:
            while "ready after" not in (text := Path(log.name).read_text()):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"the server did not start:\n{text}")
                time.sleep(0.02)
            yield re.findall(r"listening on (http://[\d.]+:\d+)", text)[0]
        finally:
            server.kill()


def answer(url: str, body: Body) -> str:
    """The tokens and log-probabilities, whose digits tell any two f32 values apart."""
    data = json.dumps({"model": "model", "ignore_eos": True} | body).encode()
    request = urllib.request.Request(f"{url}/v1/completions", data, {"Content-Type": "application/json"})
    with HTTP.open(request, timeout=PATIENCE_S) as reply:
        choice = json.load(reply)["choices"][0]
    return json.dumps([choice["text"], choice["logprobs"]])


def metric(url: str, name: str) -> int:
    with HTTP.open(f"{url}/metrics", timeout=PATIENCE_S) as reply:
        values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", reply.read().decode(), re.MULTILINE)
    return round(sum(map(float, values)))


def kv_cache_bytes(args: argparse.Namespace) -> int:
    """Room for about a third of what the clients ask for at once."""
    plan = subprocess.check_output([args.octavo, "plan", args.model, "--gpu", "h100", "--json"])
    pages = math.ceil((args.prompt_tokens + args.output_tokens) / PAGE_TOKENS)
    pages = max(args.clients * pages // 3, pages + 1)
    return int(json.loads(plan)["memory"]["kv_bytes_per_token"]) * PAGE_TOKENS * int(pages)


def load(url: str, args: argparse.Namespace, probe: Body, rng: random.Random) -> Tally:
    def other() -> Body:
        prompt = rng.choices(TOKEN_IDS, k=rng.randint(1, args.prompt_tokens))
        return {"prompt": prompt, "max_tokens": rng.randint(1, args.output_tokens), "temperature": rng.random()}

    # A salt of its own keeps a request from the prefix cache. Many that start together outgrow the KV cache together.
    count, crowd = math.ceil(args.times / len(args.steps)), args.clients // 2
    salted = [probe | {"cache_salt": f"salt {index}"} for index in range(max(count // 2, crowd))]
    mixed = [*salted[crowd:], *[probe] * (count - len(salted) - 1), *(other() for _ in range(count))]
    rng.shuffle(mixed)
    answers = []
    with ThreadPoolExecutor(args.clients) as clients:
        for bodies in [probe], salted[:crowd], mixed:
            replies = clients.map(lambda body: answer(url, body), bodies)
            answers += [reply for body, reply in zip(bodies, replies, strict=True) if "seed" in body]
    return Tally(answers, metric(url, "vllm:prefix_cache_hits_total"), metric(url, "vllm:num_preemptions_total"))


def run(args: argparse.Namespace, flags: list[str], steps: list[int]) -> Tally:
    rng = random.Random(0)
    prompt = rng.choices(TOKEN_IDS, k=args.prompt_tokens)
    probe: Body = {"prompt": prompt, "max_tokens": args.output_tokens, "logprobs": 5, "seed": 1, "top_p": 0.9}
    limits = ["--max-num-seqs", str(args.clients), "--kv-cache-memory-bytes", str(kv_cache_bytes(args))]
    total = Tally([], 0, 0)
    for step_tokens in steps:
        with serve(args, [*flags, *limits, "--max-num-batched-tokens", str(step_tokens)]) as url:
            tally = load(url, args, probe, rng)
        total.answers += tally.answers
        total.hit_tokens += tally.hit_tokens
        total.preemptions += tally.preemptions
    print(
        f"{' '.join(flags) or 'no flag'}, steps of {steps}: {len(set(total.answers))} distinct of {len(total.answers)} "
        f"answers, with {total.hit_tokens} tokens from the prefix cache and {total.preemptions} preemptions",
        flush=True,
    )
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder")
    parser.add_argument("--octavo", type=Path, default=ROOT / "target/release/octavo")
    parser.add_argument("--times", type=int, default=200, help="over all step sizes")
    parser.add_argument("--steps", type=int, nargs="+", default=[8192, 100], help="tokens in a step")
    parser.add_argument("--clients", type=int, default=48)
    parser.add_argument("--prompt-tokens", type=int, default=700)
    parser.add_argument("--output-tokens", type=int, default=400)
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    args = parser.parse_args(words[:end], argparse.Namespace(serve_flags=words[end + 1 :]))

    pinned = run(args, ["--batch-invariant"], args.steps)
    if len(set(pinned.answers)) > 1:
        sys.exit("FAIL: the answers differ")
    if not (pinned.hit_tokens and pinned.preemptions):
        sys.exit("FAIL: this load shows too little; raise --clients or --output-tokens")
    if len(set(run(args, [], args.steps[-1:]).answers)) == 1:
        sys.exit("FAIL: the answers agree without the flag too, so this load shows nothing")
    print("ok")


if __name__ == "__main__":
    main()
