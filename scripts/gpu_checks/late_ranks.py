"""A model of full depth on eight ranks, one of which starts a long prompt late.

The others then queue more launches than a stream holds, and wait in their first collective.
"""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from . import references
from .checkpoints import DEEP
from .ranks import nodes, on_one_card
from .references import Reference
from .report import Line, verdict
from .rig import MODEST, Rig
from .schedule import ALONE, Job

DELAY_S = 10
SERVER_GB = 20
LAYOUTS = ("-dp 8", "-tp 8 -dcp 8", "-dp 2 -tp 4")
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207


@contextlib.contextmanager
def paused_thread(pid: int, name: str) -> Iterator[None]:
    """A signal would stop all of a process's ranks, so this stops one as a debugger does."""
    tasks = Path(f"/proc/{pid}/task").iterdir()
    thread = min(int(task.name) for task in tasks if (task / "comm").read_text().strip() == name)

    def ptrace(request: int) -> None:
        if ctypes.CDLL(None, use_errno=True).ptrace(request, thread, None, None):
            raise OSError(ctypes.get_errno(), f"cannot pause the thread {name}")

    ptrace(PTRACE_SEIZE)
    ptrace(PTRACE_INTERRUPT)
    try:
        yield
    finally:
        ptrace(PTRACE_DETACH)


@contextlib.contextmanager
def paused_process(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def check_after_delay(
    rig: Rig, name: str, reference: Reference, url: str, pause: contextlib.AbstractContextManager[None]
) -> list[Line]:
    with ThreadPoolExecutor(1) as pool:
        with pause:
            checked = pool.submit(reference.check, rig, name, url, "long")
            # The client takes a moment to start.
            time.sleep(DELAY_S + 0.5)
            has_waited = not checked.done()
        line = checked.result()
    return [verdict(line.name, line.passed and has_waited, line.result if has_waited else "no rank was held up")]


def threads(rig: Rig, reference: Reference, flags: list[str], name: str) -> list[Line]:
    with rig.start(name, reference.folder, [*MODEST, "-ep", *flags, *on_one_card(8)]) as server:
        return check_after_delay(
            rig, name, reference, rig.url_as_asked(name, server), paused_thread(server.pid, "rank-1")
        )


def processes(rig: Rig, reference: Reference, flags: list[str], name: str) -> list[Line]:
    # The processes take turns on the card, so the one step takes very long.
    with nodes(rig, name, reference.folder, 8, ["-ep", "--step-timeout", "300", *flags]) as (url, pids):
        return check_after_delay(rig, name, reference, url, paused_process(pids[0]))


def jobs(rig: Rig, through_nccl: bool) -> list[Job]:
    reference = references.cut(rig, DEEP)
    run, link, gpu_gb = (processes, ", NCCL", ALONE) if through_nccl else (threads, "", SERVER_GB)
    return [
        Job(
            f"61 layers, a late rank{link}, {layout}",
            partial(run, rig, reference, layout.split()),
            gpu_gb,
            (reference.job,),
        )
        for layout in LAYOUTS
    ]
