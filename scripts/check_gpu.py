#!/usr/bin/env python3
"""Checks one build on a GPU: its accuracy on one rank and several, its promises and its speed.

Each line is `ok`, `FAIL`, `skip` (it could not run, or this card has no recorded speed) or `note` (not a check), and is
printed as its job ends. The exit status is 1 if any line failed.

It needs torch, transformers, aiohttp, psutil and openai, 55 GB on a disk under --work, and 47 GB more there or under
--memory. A checkpoint that is under --work already, as SHAPE, SHAPE-cut or granite-1b-fp8, is used and left alone.
The part `transfer` needs NIXL and vllm-router, which OCTAVO_NIXL_LIBS and CLIENTS_BIN must name.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gpu_checks import (
    accuracy,
    breakages,
    disk,
    drafts,
    first_start,
    fp8_cache,
    late_ranks,
    offloading,
    partial_pages,
    pausing,
    promises,
    published,
    ranks,
    speed,
    strain,
    transfers,
)
from gpu_checks.checkpoints import DEEP, SHAPES
from gpu_checks.report import Status
from gpu_checks.rig import MINI_GB, ROOT, YARDSTICK, Rig
from gpu_checks.schedule import ALONE, Job, Schedule
from gpu_checks.speed_gate import SpeedGate

# Jobs start in this order, but those that run alone wait for the rest. The minis fill the card while the cuts are
# written, and leave their kernels compiled for the sanitizer. Long jobs come early, and short ones last.
PARTS: dict[str, Callable[[Rig, argparse.Namespace], list[Job]]] = {
    "doctor": lambda rig, _: [accuracy.doctor(rig, "doctor")],
    "soak": lambda rig, _: [Job("soak", partial(promises.soak, rig), MINI_GB)],
    "minis": lambda rig, _: accuracy.minis(rig) + fp8_cache.jobs(rig),
    "sanitizer": lambda rig, _: accuracy.sanitizer(rig),
    "invariance": lambda rig, _: [*promises.invariances(rig), *pausing.jobs(rig), *partial_pages.jobs(rig)],
    "transfer": lambda rig, _: transfers.jobs(rig),
    "offload": lambda rig, _: offloading.jobs(rig),
    "published": lambda rig, _: published.jobs(rig),
    "drafts": lambda rig, _: drafts.jobs(rig),
    "ranks": lambda rig, _: ranks.own_all_reduce(rig),
    "late": lambda rig, _: late_ranks.jobs(rig, through_nccl=False),
    "cuts": lambda rig, args: accuracy.cuts(rig, args.cuts),
    "long": lambda rig, _: accuracy.long_prompt(rig),
    "load": lambda rig, args: speed.jobs(rig, args.shapes),
    "disk": lambda rig, _: disk.jobs(rig),
    "breakages": lambda rig, _: breakages.jobs(rig),
    "cards": lambda rig, _: accuracy.other_cards(rig),
    "budget": lambda rig, _: [Job("reasoning budgets", partial(promises.reasoning_budget, rig), MINI_GB)],
    "overload": lambda rig, _: [Job("three times the peak load", partial(promises.overload, rig), ALONE)],
    "strain": lambda rig, _: strain.jobs(rig),
    "nccl": lambda rig, _: ranks.nccl(rig),
    "data-parallel": lambda rig, _: ranks.data_parallel(rig),
    "first-start": lambda rig, _: first_start.jobs(rig),
    "node": lambda rig, _: ranks.acceptance_test(rig),
    "late-nccl": lambda rig, _: late_ranks.jobs(rig, through_nccl=True),
}
# They would hold the card alone for several more minutes, mostly as eight processes wait for their turns on it.
ONLY_ON_REQUEST = {"first-start", "node", "late-nccl"}
# The jobs' claims on memory are estimates.
USABLE_SHARE = 0.92


def parse_arguments() -> argparse.Namespace:
    shapes = ["deepseek-v3-rank", "mixtral-8x7b", "llama-3-8b"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=set(PARTS) - ONLY_ON_REQUEST)
    cuts = [shape for shape in SHAPES if shape != DEEP]
    parser.add_argument("--cuts", nargs="+", choices=cuts, default=cuts)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=shapes, help="to put under load")
    parser.add_argument("--octavo", type=Path, default=ROOT / "target/release/octavo")
    parser.add_argument("--development", type=Path, default=ROOT / "target/debug/octavo", help="for planted faults")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()), help="on a disk, for checkpoints")
    parser.add_argument("--memory", type=Path, default=Path("/dev/shm"), help="for the largest, if it has room")
    parser.add_argument("--logs", type=Path, default=ROOT / "target/gpu-logs")
    parser.add_argument("--references", type=Path, default=YARDSTICK / "cuts", help="recorded here if missing or stale")
    parser.add_argument("--speed", type=Path, default=YARDSTICK / "speed.json", help="each card's recorded speed")
    parser.add_argument("--record-speed", action="store_true", help="write this run's figures there, after judging")
    parser.add_argument("--jobs", type=int, default=12, help="the most that share the card")
    return parser.parse_args()


def find_card() -> tuple[str, float]:
    """The name and the GB of memory of the GPU that the servers will use."""
    device = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0] or "0"
    command = ["nvidia-smi", f"--id={device}", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        name, mebibytes = subprocess.check_output(command, text=True).rsplit(",", 1)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"no GPU was found: {error}")
    return name.strip(), float(mebibytes) * 2**20 / 1e9


def run_and_print(schedule: Schedule, parts: dict[str, list[Job]]) -> Counter[Status]:
    began = time.monotonic()
    counts: Counter[Status] = Counter()
    for outcome in schedule.outcomes():
        clock = f"{time.monotonic() - began:4.0f} s"
        for line in outcome.lines:
            print(f"{clock}  {line.status.value:5}{line.name:52} {line.result} [{outcome.seconds:.0f} s]", flush=True)
            counts[line.status] += 1
        for part, jobs in parts.items():
            if outcome.job in jobs and all(job in schedule.done for job in jobs):
                seconds = sum(schedule.done[job].seconds for job in jobs)
                print(f"{clock}  part {part} is done; its jobs took {seconds:.0f} s in all", flush=True)
    return counts


def main() -> None:
    args = parse_arguments()
    card, card_gb = find_card()
    for folder in (args.logs, args.work):
        folder.mkdir(parents=True, exist_ok=True)
    gate = SpeedGate(args.speed, card, args.record_speed)
    rig = Rig(args.octavo, args.development, args.work, args.memory, args.logs, args.references, gate)
    parts = {name: part(rig, args) for name, part in PARTS.items() if name in args.only}
    jobs = [job for part in parts.values() for job in part]
    schedule = Schedule(jobs, USABLE_SHARE * card_gb, args.jobs, lambda job: rig.lacked_memory(job.name))

    print(f"{card}: {len(jobs)} jobs, with their logs in {args.logs}", flush=True)
    counts = run_and_print(schedule, parts)
    print(f"{counts[Status.OK]} ok, {counts[Status.FAIL]} failed, {counts[Status.SKIP]} skipped")
    sys.exit(1 if counts[Status.FAIL] else 0)


if __name__ == "__main__":
    main()
