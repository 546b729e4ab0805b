"""What the server promises when things go wrong: broken kernels, other traffic, overload and bad clients."""

import dataclasses
import functools
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from .rig import DRAFTS, LIMIT_FP8, MINIS, MODEST, ROOT, Line, Rig, last_line, side_by_side

CAUGHT_WITHIN_S = 30
LEAST_SHARE_OF_PEAK = 0.9
OVERLOAD_S = 6
# Small enough to preempt.
CRAMPED = ["--kv-cache-memory-bytes", "2M", *DRAFTS]


def breakage(rig: Rig, kind: str, name: str) -> list[Line]:
    """Only a development build can be broken. It must refuse to start, or leave the kernel out and be right."""
    rig, began = dataclasses.replace(rig, octavo=rig.development), time.monotonic()
    with rig.start(name, MINIS[0], MODEST, ["env", f"OCTAVO_BREAK={kind}"]) as server:
        try:
            url = rig.url_when_ready(name, server)
        except RuntimeError:
            url = None
        seconds = time.monotonic() - began
        found = re.findall(r"\S+ failed the self-check|the self-check failed for \w+", rig.server_log(name))
        lines = [Line(name, bool(found) and seconds <= CAUGHT_WITHIN_S, f"after {seconds:.1f} s: {found[:1]}")]
        return lines + ([rig.check_mini(name, url, MINIS[0], LIMIT_FP8)] if url else [])


def breakages(rig: Rig) -> list[Line]:
    return side_by_side({f"broken {it}": functools.partial(breakage, rig, it) for it in ("scale", "bias", "wait")}, 3)


def invariance(rig: Rig, model: Path, flags: list[str], name: str) -> list[Line]:
    script = ROOT / "scripts/check_invariance.py"
    passed, output = rig.run(name, sys.executable, script, model, "--octavo", rig.octavo, "--", *flags)
    counts = re.findall(r"\d+ distinct of \d+", output)
    return [Line(name, passed, ", and without the flag ".join(counts) if passed else last_line(output))]


def invariances(rig: Rig) -> list[Line]:
    with rig.cut("deepseek-v3-rank") as deepseek, rig.cut("llama-3-8b") as llama:
        runs = {"deepseek-v3-rank cut": (deepseek, []), "llama-3-8b cut": (llama, []), "two drafts": (MINIS[0], DRAFTS)}
        jobs = {f"invariance, {name}": functools.partial(invariance, rig, *run) for name, run in runs.items()}
        return side_by_side(jobs, 3)


def overload(rig: Rig, name: str) -> list[Line]:
    def bench(url: str, *flags: object) -> Any:
        file, sizes = rig.logs / "overload.json", ["--random-input-len", 32, "--output-len", 48]
        # It fails when requests are refused, as some must be.
        rig.run(name, rig.octavo, "bench", "serve", "--base-url", url, *sizes, "--output", file, *flags)
        return json.loads(file.read_text())["points"]

    with rig.serve(name, MINIS[0], [*CRAMPED, "--max-num-queued-reqs", "100"]) as url:
        points = bench(url, "--max-concurrency", "4,8,32,96", "--num-prompts", 400)
        peak = max(points, key=lambda point: point["output_throughput"])
        rate = 3 * peak["request_throughput"]
        (over,) = bench(url, "--request-rate", rate, "--num-prompts", round(OVERLOAD_S * rate))
    passed = over["failed"] > 0 and over["output_throughput"] >= LEAST_SHARE_OF_PEAK * peak["output_throughput"]
    rates = f"{over['output_throughput']:.0f} tok/s against a peak of {peak['output_throughput']:.0f}"
    return [Line(name, passed, f"{rates}; {over['failed']} of {over['failed'] + over['completed']} refused")]


def soak(rig: Rig, name: str) -> list[Line]:
    with rig.start(name, MINIS[0], CRAMPED) as server:
        port = rig.url_when_ready(name, server).rpartition(":")[2]
        passed, output = rig.run(name, sys.executable, ROOT / "scripts/soak.py", "--port", port, "--pid", server.pid)
    return [Line(name, passed, "; ".join(output.splitlines()[-4:]))]
