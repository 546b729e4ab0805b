"""Loading from cold files, beside what the disk gives."""

import mmap
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from . import checkpoints
from .report import CannotRun, Line, Status
from .rig import Rig
from .schedule import ALONE, Job
from .speed import CONTEXT

LEAST_SHARE_OF_DISK = 0.8
READERS = 16
PIECE_BYTES = 4 << 20


def is_in_memory(folder: Path) -> bool:
    mounts = [it for it in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(it.mountpoint)]
    return bool(mounts) and max(mounts, key=lambda it: len(it.mountpoint)).fstype in ("tmpfs", "ramfs")


def forget(files: list[Path]) -> None:
    """Drops them from the page cache."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rate(files: list[Path]) -> float:
    """Bytes a second, in large parallel reads that go past the page cache."""
    descriptors = [os.open(path, os.O_RDONLY | os.O_DIRECT) for path in files]
    pieces = [(it, start) for it in descriptors for start in range(0, os.fstat(it).st_size, PIECE_BYTES)]

    def read(first: int) -> int:
        aligned = mmap.mmap(-1, PIECE_BYTES)
        return sum(os.preadv(descriptor, [aligned], start) for descriptor, start in pieces[first::READERS])

    began = time.monotonic()
    with ThreadPoolExecutor(READERS) as pool:
        rate = sum(pool.map(read, range(READERS))) / (time.monotonic() - began)
    for descriptor in descriptors:
        os.close(descriptor)
    return rate


def cold_files(rig: Rig, folder: Path, name: str) -> list[Line]:
    """A shared disk's rate wanders. A slow load fails only if the disk was faster both before and after it."""
    if is_in_memory(folder):
        raise CannotRun(f"{folder} is in memory; give --work a folder on a disk")
    files = sorted(folder.glob("*.safetensors"))
    forget(files)
    before = disk_rate(files)
    with rig.serve(name, folder, CONTEXT):
        time_taken, unit = re.findall(r"weights loaded in ([\d.]+)(m?s)", rig.server_log(name))[0]
    loading = sum(file.stat().st_size for file in files) / float(time_taken) * (1e3 if unit == "ms" else 1)
    result = f"{loading / 1e9:.2f} GB/s, where the disk gives {before / 1e9:.2f}"
    if loading >= LEAST_SHARE_OF_DISK * before:
        return [Line(name, Status.OK, result)]
    after = disk_rate(files)
    result += f" before and {after / 1e9:.2f} after"
    if loading >= LEAST_SHARE_OF_DISK * after:
        return [Line(name, Status.SKIP, f"{result}, which is too unsteady to judge by")]
    return [Line(name, Status.FAIL, result)]


def jobs(rig: Rig) -> list[Job]:
    checkpoint = checkpoints.whole(rig, checkpoints.ON_DISK, early=True)
    run = partial(cold_files, rig, checkpoint.folder)
    return [Job(f"{checkpoints.ON_DISK} from cold files", run, ALONE, (checkpoint.job,))]
