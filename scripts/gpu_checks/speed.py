"""Speed on full-size checkpoints: the load, start-up, drafts, long contexts and offloading."""

import json
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

from . import checkpoints, long_contexts, offloading
from .report import Line, Status, last_line
from .rig import YARDSTICK, Rig
from .schedule import ALONE, Job

CONTEXT = ["--max-model-len", "16384"]
THREE_DRAFTS = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}']
STANDARD_CASES = ["c1", "c8", "c32", "c128", "prefill"]
AGENTS_CASES = ["agent", "long", "grammar"]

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


def start_up(rig: Rig, folder: Path, name: str) -> list[Line]:
    """With empty kernel caches, and then with warm ones."""
    figures = {}
    with tempfile.TemporaryDirectory() as empty:
        under = ["env", f"OCTAVO_CACHE_DIR={empty}/octavo", f"CUDA_CACHE_PATH={empty}/driver"]
        for figure in ("cold_start_s", "warm_start_s"):
            with rig.serve(f"{name} {figure}", folder, CONTEXT, under):
                figures[figure] = seconds_to_ready(rig, f"{name} {figure}")
    return [rig.speed.hold(name, figures, list(figures))]


def agents_work(rig: Rig, folder: Path, shape: str, name: str) -> list[Line]:
    with rig.serve(name, folder, long_contexts.CONTEXT) as url:
        turns = long_contexts.turns(url)
        results = run_load(rig, name, url, AGENTS_CASES)
        beside = long_contexts.stream_beside_long_prompt(url)
    return [
        rig.speed.hold(f"{shape}, an agent's turn", turns, list(turns)),
        *hold_cases(rig, shape, results),
        rig.speed.hold(f"{shape}, a stream beside a long prompt", beside, ["longest_gap_ms"]),
    ]


def shape_jobs(rig: Rig, shape: str, early: bool) -> list[Job]:
    checkpoint = checkpoints.whole(rig, shape, early)
    folder = checkpoint.folder
    runs = {shape: partial(under_load, rig, folder, [], STANDARD_CASES)}
    if shape in checkpoints.DRAFT_LAYER:
        runs |= {
            f"{shape}, start-up": partial(start_up, rig, folder),
            f"{shape}, three drafts": partial(under_load, rig, folder, THREE_DRAFTS, ["c1", "c32"]),
            f"{shape}, batch-invariant": partial(under_load, rig, folder, ["--batch-invariant"], ["c32"]),
            f"{shape}, forced latency": partial(
                under_load, rig, folder, ["--moe-backend", "latency"], ["c128", "prefill"]
            ),
            f"{shape}, agents' work": partial(agents_work, rig, folder, shape),
            f"{shape}, offloading": partial(under_load, rig, folder, offloading.FLAGS, ["c128", "prefill"]),
            f"{shape}, histories on the host": partial(offloading.agents_work, rig, folder),
        }
    return [Job(name, run, ALONE, (checkpoint.job,)) for name, run in runs.items()]


def jobs(rig: Rig, shapes: list[str]) -> list[Job]:
    return [job for shape in shapes for job in shape_jobs(rig, shape, early=shape == shapes[0])]
