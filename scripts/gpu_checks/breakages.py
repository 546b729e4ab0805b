"""Kernels that a development build breaks on purpose, which start-up must catch."""

import dataclasses
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from . import checkpoints
from .ranks import sharing
from .report import CannotRun, Line, last_line, verdict
from .rig import DEEPSEEK_MINI, LIMIT_FP8, MINI_GB, MODEST, Rig
from .schedule import ALONE, Job, attempt

CAUGHT_WITHIN_S = 30
ONE_RANK = ("scale", "bias", "wait")


def development(rig: Rig) -> Rig:
    if not rig.development.exists():
        raise CannotRun(f"there is no development build at {rig.development}; run `cargo build`")
    return dataclasses.replace(rig, octavo=rig.development)


def broken_kernel(rig: Rig, kind: str, name: str) -> list[Line]:
    """The server must refuse to start, or leave the kernel out and be right."""
    rig = development(rig)
    began = time.monotonic()
    with rig.start(name, DEEPSEEK_MINI, MODEST, ["env", f"OCTAVO_BREAK={kind}"]) as server:
        try:
            url = rig.url_when_ready(name, server)
        except RuntimeError:
            url = None
        seconds = time.monotonic() - began
        found = re.findall(r"\S+ failed the self-check|the self-check failed for \w+", rig.server_log(name))
        lines = [verdict(name, bool(found) and seconds <= CAUGHT_WITHIN_S, f"after {seconds:.1f} s: {found[:1]}")]
        return lines + ([rig.check_mini(name, url, DEEPSEEK_MINI, LIMIT_FP8)] if url else [])


def broken_kernels(rig: Rig, _: str) -> list[Line]:
    """They are timed, so they share the card only with each other."""
    jobs = [Job(f"broken {kind}", partial(broken_kernel, rig, kind), MINI_GB) for kind in ONE_RANK]
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [line for outcome in pool.map(attempt, jobs) for line in outcome.lines]


def broken_all_reduce(rig: Rig, folder: Path, name: str) -> list[Line]:
    """Only the variant that sums eight routed experts and the shared one is broken.

    Start-up must end, since NCCL cannot take over between ranks that share a card.
    """
    rig = development(rig)
    with rig.start(name, folder, MODEST + sharing(2), ["env", "OCTAVO_BREAK=terms"]) as server:
        try:
            rig.url_when_ready(name, server)
        except RuntimeError:
            log = rig.server_log(name)
            caught = re.search(r"our own all-reduce failed its check.*", log)
            return [verdict(name, bool(caught and server.poll()), caught[0] if caught else last_line(log))]
    return [verdict(name, False, "the server became ready")]


def jobs(rig: Rig) -> list[Job]:
    shape = "deepseek-v3-rank"
    cut = checkpoints.cut(rig, shape)
    two_ranks_gb = checkpoints.SHAPES[shape].server_gb + MINI_GB
    return [
        Job("broken terms", partial(broken_all_reduce, rig, cut.folder), two_ranks_gb, (cut.job,)),
        Job("broken kernels", partial(broken_kernels, rig), ALONE),
    ]
