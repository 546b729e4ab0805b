"""Speed on full-size checkpoints: the load, start-up and an agent's turn."""

import json
import random
import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from . import checkpoints
from .report import Line, Status, last_line
from .rig import YARDSTICK, Rig, complete, first_drafts_accepted
from .schedule import ALONE, Job

CONTEXT = ["--max-model-len", "16384"]
ONE_DRAFT = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}']
STANDARD_CASES = ["c1", "c8", "c32", "c128", "prefill"]

Figures = dict[str, float]


def run_load(rig: Rig, name: str, url: str, cases: list[str], *flags: object) -> dict[str, Figures]:
    passed, output = rig.run(name, sys.executable, YARDSTICK / "load.py", "--url", url, "--cases", *cases, *flags)
    if not passed:
        raise RuntimeError(f"{last_line(output)}; the server's last line: {last_line(rig.server_log(name))}")
    results = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {result.pop("case"): result for result in results}


def hold_cases(rig: Rig, name: str, results: dict[str, Figures]) -> list[Line]:
    return [
        rig.speed.hold(
            f"{name} {case}", figures, ["tpot_ms", "output_tok_s"] if "tpot_ms" in figures else ["input_tok_s"]
        )
        for case, figures in results.items()
    ]


def seconds_to_ready(rig: Rig, name: str) -> float:
    return float(re.findall(r"ready after ([\d.]+) s", rig.server_log(name))[0])


def under_load(rig: Rig, folder: Path, flags: list[str], cases: list[str], name: str) -> list[Line]:
    with rig.start(name, folder, CONTEXT + flags) as server:
        results = run_load(rig, name, rig.url_when_ready(name, server), cases)
        if server.poll() is not None:
            raise RuntimeError(f"the server ended with {server.returncode}: {last_line(rig.server_log(name))}")
        kibibytes = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]
    # This start-up depends on which kernels earlier jobs compiled, so it is only shown.
    note = f"ready after {seconds_to_ready(rig, name)} s; then {int(kibibytes) * 1024 / 1e6:.0f} MB of host memory"
    return [Line(name, Status.NOTE, note), *hold_cases(rig, name, results)]


def with_one_draft(rig: Rig, folder: Path, name: str) -> list[Line]:
    """The time of a step is gated, since the share of a random draft layer's tokens that are accepted is luck."""
    with rig.serve(name, folder, CONTEXT + ONE_DRAFT) as url:
        figures = run_load(rig, name, url, ["c1"])["c1"]
        share = first_drafts_accepted(url)
    figures |= {"accepted": round(share, 3), "step_ms": round(figures["tpot_ms"] * (1 + share), 2)}
    return [rig.speed.hold(f"{name} c1", figures, ["step_ms"])]


def start_up(rig: Rig, folder: Path, name: str) -> list[Line]:
    """With empty kernel caches, and then with warm ones."""
    figures = {}
    with tempfile.TemporaryDirectory() as empty:
        under = ["env", f"OCTAVO_CACHE_DIR={empty}/octavo", f"CUDA_CACHE_PATH={empty}/driver"]
        for figure in ("cold_start_s", "warm_start_s"):
            with rig.serve(f"{name} {figure}", folder, CONTEXT, under):
                figures[figure] = seconds_to_ready(rig, f"{name} {figure}")
    return [rig.speed.hold(name, figures, list(figures))]


def agents_turn(rig: Rig, folder: Path, name: str) -> list[Line]:
    """The time to the first token of 60,500 new ones, and of 500 after 60,000 that are cached."""
    history = random.choices(range(16, 16_000), k=60_000)
    figures = {}
    with rig.serve(name, folder, ["--max-model-len", "65536"]) as url:
        for figure in ("cold_turn_ms", "cached_turn_ms"):
            prompt = history + random.choices(range(16, 16_000), k=500)
            began = time.monotonic()
            complete(url, prompt)
            figures[figure] = round(1e3 * (time.monotonic() - began))
    return [rig.speed.hold(name, figures, list(figures))]


def shape_jobs(rig: Rig, shape: str, early: bool) -> list[Job]:
    checkpoint = checkpoints.whole(rig, shape, early)
    folder = checkpoint.folder
    runs = {shape: partial(under_load, rig, folder, [], STANDARD_CASES)}
    if shape in checkpoints.DRAFT_LAYER:
        runs |= {
            f"{shape}, start-up": partial(start_up, rig, folder),
            f"{shape}, one draft": partial(with_one_draft, rig, folder),
            f"{shape}, batch-invariant": partial(under_load, rig, folder, ["--batch-invariant"], ["c32"]),
            f"{shape}, forced latency": partial(
                under_load, rig, folder, ["--moe-backend", "latency"], ["c128", "prefill"]
            ),
            f"{shape}, an agent's turn": partial(agents_turn, rig, folder),
        }
    return [Job(name, run, ALONE, (checkpoint.job,)) for name, run in runs.items()]


def jobs(rig: Rig, shapes: list[str]) -> list[Job]:
    return [job for shape in shapes for job in shape_jobs(rig, shape, early=shape == shapes[0])]
