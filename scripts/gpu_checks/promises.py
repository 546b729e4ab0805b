"""What the server promises under other traffic, overload and bad clients."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from . import checkpoints
from .report import Line, last_line, verdict
from .rig import DEEPSEEK_MINI, DRAFTS, MINI_GB, MODEST, ROOT, Rig, first_drafts_accepted, post
from .schedule import Job

LEAST_SHARE_OF_PEAK = 0.9
OVERLOAD_S = 6
# In tokens; the mini model reasons for longer than any of them.
BUDGETS = range(12)
# Small enough to preempt.
CRAMPED = ["--kv-cache-memory-bytes", "2M", *DRAFTS]


def invariance(rig: Rig, model: Path, flags: list[str], name: str) -> list[Line]:
    script = ROOT / "scripts/check_invariance.py"
    passed, output = rig.run(name, sys.executable, script, model, "--octavo", rig.octavo, *flags)
    counts = re.findall(r"\d+ distinct of \d+", output)
    return [verdict(name, passed, ", and without the flag ".join(counts) if passed else last_line(output))]


def invariances(rig: Rig) -> list[Job]:
    jobs = [Job("invariance, two drafts", partial(invariance, rig, DEEPSEEK_MINI, ["--", *DRAFTS]), MINI_GB)]
    # Sparse attention selects only in a context past its top-k.
    past_top_k = ["--prompt-tokens", "2500", "--times", "60", "--steps", "300", "4096"]
    for shape, flags in {"deepseek-v3-rank": [], "llama-3-8b": [], "glm-5-rank": past_top_k}.items():
        cut = checkpoints.cut(rig, shape)
        run = partial(invariance, rig, cut.folder, flags)
        jobs.append(Job(f"invariance, {shape} cut", run, checkpoints.SHAPES[shape].server_gb, (cut.job,)))
    return jobs


def overload(rig: Rig, name: str) -> list[Line]:
    def bench(url: str, *flags: object) -> Any:
        file = rig.logs / "overload.json"
        sizes = ["--random-input-len", 32, "--output-len", 48]
        # It fails when requests are refused, as some must be.
        rig.run(name, rig.octavo, "bench", "serve", "--base-url", url, *sizes, "--output", file, *flags)
        return json.loads(file.read_text())["points"]

    with rig.serve(name, DEEPSEEK_MINI, [*CRAMPED, "--max-num-queued-reqs", "100"]) as url:
        points = bench(url, "--max-concurrency", "4,8,32,96", "--num-prompts", 400)
        peak = max(points, key=lambda point: point["output_throughput"])
        rate = 3 * peak["request_throughput"]
        (over,) = bench(url, "--request-rate", rate, "--num-prompts", round(OVERLOAD_S * rate))
    passed = over["failed"] > 0 and over["output_throughput"] >= LEAST_SHARE_OF_PEAK * peak["output_throughput"]
    rates = f"{over['output_throughput']:.0f} tok/s against a peak of {peak['output_throughput']:.0f}"
    return [verdict(name, passed, f"{rates}; {over['failed']} of {over['failed'] + over['completed']} refused")]


def reasoning_budget(rig: Rig, name: str) -> list[Line]:
    """Requests with different budgets share steps with drafts, so that limits fall on every place of a row."""

    def chat(url: str, budget: int) -> Any:
        question = {"role": "user", "content": "Bo has 220 coins and gets 607 more. How many coins does Bo have?"}
        body = {"messages": [question], "temperature": 0, "max_tokens": 80, "thinking_token_budget": budget}
        return post(f"{url}/v1/chat/completions", body)

    def is_kept(budget: int, reply: Any, free: Any) -> bool:
        message = reply["choices"][0]["message"]
        # The closing tag counts as reasoning.
        return (
            reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == budget + 1
            and free["choices"][0]["message"]["reasoning"].startswith(message.get("reasoning", ""))
            and bool(message["content"])
        )

    with rig.serve(name, DEEPSEEK_MINI, [*MODEST, *DRAFTS]) as url, ThreadPoolExecutor(len(BUDGETS)) as clients:
        replies = list(clients.map(partial(chat, url), BUDGETS))
        accepted = first_drafts_accepted(url)
        free = chat(url, -1)
    kept = sum(is_kept(budget, reply, free) for budget, reply in zip(BUDGETS, replies, strict=True))
    result = f"{kept} of {len(BUDGETS)} closed at their budget and answered; {accepted:.0%} of first drafts accepted"
    return [verdict(name, kept == len(BUDGETS) and accepted > 0, result)]


def soak(rig: Rig, name: str) -> list[Line]:
    with rig.start(name, DEEPSEEK_MINI, CRAMPED) as server:
        port = rig.url_when_ready(name, server).rpartition(":")[2]
        passed, output = rig.run(name, sys.executable, ROOT / "scripts/soak.py", "--port", port, "--pid", server.pid)
    return [verdict(name, passed, "; ".join(output.splitlines()[-4:]))]
