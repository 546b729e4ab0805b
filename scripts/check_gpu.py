#!/usr/bin/env python3
"""Checks one build on a GPU: its accuracy on one rank and several, its promises and its speed. Prints one table.

It needs torch, transformers, aiohttp and psutil, and room on a disk for a 47 GB checkpoint under --work. A checkpoint
that is there already, as SHAPE or SHAPE-cut, is used and left alone.
"""

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from gpu_checks import accuracy, promises, ranks, speed, strain
from gpu_checks.rig import CUTS, ROOT, YARDSTICK, Line, Rig, side_by_side

Part = Callable[[Rig, argparse.Namespace], list[Line]]


def alone(name: str, job: Callable[[Rig, str], list[Line]]) -> Part:
    return lambda rig, _: side_by_side({name: functools.partial(job, rig)}, 1)


PARTS: dict[str, Part] = {
    "doctor": alone("doctor", lambda rig, name: accuracy.doctor(rig, [], name)),
    "minis": lambda rig, _: accuracy.minis(rig),
    "sanitizer": lambda rig, _: accuracy.sanitized(rig),
    "cuts": lambda rig, args: side_by_side(dict.fromkeys(args.cuts, functools.partial(accuracy.cut, rig)), 2),
    "long": alone("80,000 tokens in chunks of two sizes", accuracy.long_prompt),
    "cards": lambda rig, _: accuracy.other_cards(rig),
    "ranks": lambda rig, _: ranks.own_all_reduce(rig),
    "nccl": lambda rig, _: ranks.nccl(rig),
    "breakages": lambda rig, _: promises.breakages(rig),
    "invariance": lambda rig, _: promises.invariances(rig),
    "strain": lambda rig, _: strain.strains(rig),
    "overload": alone("three times the peak load", promises.overload),
    "soak": alone("soak", promises.soak),
    "load": lambda rig, args: side_by_side(dict.fromkeys(args.shapes, functools.partial(speed.load, rig)), 1),
    "disk": alone("llama-3-8b from cold files", speed.cold_files),
}


def main() -> None:
    shapes = ["deepseek-v3-rank", "mixtral-8x7b", "llama-3-8b"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--cuts", nargs="+", choices=CUTS, default=list(CUTS))
    parser.add_argument("--shapes", nargs="+", choices=CUTS, default=shapes, help="to put under load")
    parser.add_argument("--octavo", type=Path, default=ROOT / "target/release/octavo")
    parser.add_argument("--development", type=Path, default=ROOT / "target/debug/octavo", help="for the breakages")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()), help="for checkpoints")
    parser.add_argument("--logs", type=Path, default=ROOT / "target/gpu-logs")
    parser.add_argument("--references", type=Path, default=YARDSTICK / "cuts", help="recorded here when missing")
    args = parser.parse_args()
    args.logs.mkdir(parents=True, exist_ok=True)
    rig = Rig(args.octavo, args.development, args.work, args.logs, args.references)

    passed = True
    for line in (line for name, part in PARTS.items() if name in args.only for line in part(rig, args)):
        print(f"{'ok' if line.passed else 'FAIL':5}{line.name:52}{line.result}", flush=True)
        passed &= line.passed
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
