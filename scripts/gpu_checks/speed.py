"""Figures: the load, start-up, an agent's turn, and loading from a cold disk."""

import json
import mmap
import os
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .rig import YARDSTICK, Line, Rig, complete, first_drafts_accepted, last_line

CONTEXT = ["--max-model-len", "16384"]
DRAFT = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}']
DRAFT_LAYER = {"deepseek-v3-rank": ["--set", '{"num_nextn_predict_layers": 1}']}
LEAST_SHARE_OF_DISK = 0.8


def agents_turn(rig: Rig, name: str, folder: Path) -> Line:
    """The time to the first token of 60,500 new ones, and of 500 after 60,000 that are cached."""
    history, *turns = (random.choices(range(16, 16_000), k=length) for length in (60_000, 500, 500))
    times = []
    with rig.serve(name, folder, ["--max-model-len", "65536"]) as url:
        for turn in turns:
            began = time.monotonic()
            complete(url, history + turn)
            times.append(1e3 * (time.monotonic() - began))
    return Line(name, True, f"{times[0]:.0f} ms cold, {times[1]:.0f} ms cached")


def measure(rig: Rig, name: str, folder: Path, flags: list[str], cases: list[str]) -> list[Line]:
    with rig.start(name, folder, CONTEXT + flags) as server:
        url = rig.url_when_ready(name, server)
        passed, output = rig.run(name, sys.executable, YARDSTICK / "load.py", "--url", url, *cases)
        if server.poll() is not None:
            raise RuntimeError(f"the server ended with {server.returncode}: {last_line(rig.server_log(name))}")
        results = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        if flags == DRAFT and passed:
            share = first_drafts_accepted(url)
            results[0] |= {"accepted": round(share, 3), "step_ms": round(results[0]["tpot_ms"] * (1 + share), 2)}
        kibibytes = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]
    held = f"{readiness(rig, name)}; then {int(kibibytes) * 1024 / 1e6:.0f} MB of host memory"
    lines = [Line(name, passed, held if passed else last_line(output))]
    for result in results:
        case = result.pop("case")
        lines.append(Line(f"{name} {case}", True, ", ".join(f"{figure} {value}" for figure, value in result.items())))
    return lines


def readiness(rig: Rig, name: str) -> str:
    return str(re.findall(r"ready after [\d.]+ ?\w+", rig.server_log(name))[0])


def start_with_empty_caches(rig: Rig, name: str, folder: Path) -> Line:
    with tempfile.TemporaryDirectory() as empty:
        under = ["env", f"OCTAVO_CACHE_DIR={empty}/octavo", f"CUDA_CACHE_PATH={empty}/driver"]
        times = []
        for _ in range(2):
            with rig.serve(name, folder, CONTEXT, under):
                times.append(readiness(rig, name))
    return Line(name, True, f"{times[0]} with empty caches, and then {times[1]}")


def load(rig: Rig, shape: str) -> list[Line]:
    """A draft layer goes unread without its flag, so one checkpoint serves every run."""
    with rig.checkpoint(shape, DRAFT_LAYER.get(shape, [])) as folder:
        lines = measure(rig, shape, folder, [], [])
        if shape in DRAFT_LAYER:
            lines.append(start_with_empty_caches(rig, f"{shape}, start-up", folder))
            lines += measure(rig, f"{shape}, one draft", folder, DRAFT, ["--cases", "c1"])
            lines += measure(rig, f"{shape}, batch-invariant", folder, ["--batch-invariant"], ["--cases", "c32"])
            forced = ["--moe-backend", "latency"]
            lines += measure(rig, f"{shape}, forced latency", folder, forced, ["--cases", "c128", "prefill"])
            lines.append(agents_turn(rig, f"{shape}, an agent's turn", folder))
    return lines


def forget(files: list[Path]) -> None:
    """Drops them from the page cache."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rate(files: list[Path]) -> float:
    """Bytes a second, in large parallel reads that go past the page cache."""
    readers, piece_bytes = 16, 4 << 20
    descriptors = [os.open(path, os.O_RDONLY | os.O_DIRECT) for path in files]
    pieces = [(it, start) for it in descriptors for start in range(0, os.fstat(it).st_size, piece_bytes)]

    def read(first: int) -> int:
        aligned = mmap.mmap(-1, piece_bytes)
        return sum(os.preadv(descriptor, [aligned], start) for descriptor, start in pieces[first::readers])

    began = time.monotonic()
    with ThreadPoolExecutor(readers) as pool:
        rate = sum(pool.map(read, range(readers))) / (time.monotonic() - began)
    for descriptor in descriptors:
        os.close(descriptor)
    return rate


def cold_files(rig: Rig, name: str) -> list[Line]:
    """The checkpoint must lie on a disk for this, not in memory."""
    with rig.checkpoint("llama-3-8b", []) as folder:
        files = sorted(folder.glob("*.safetensors"))
        forget(files)
        disk = disk_rate(files)
        with rig.serve(name, folder, CONTEXT):
            time_taken, unit = re.findall(r"weights loaded in ([\d.]+)(m?s)", rig.server_log(name))[0]
        loading = sum(file.stat().st_size for file in files) / float(time_taken) * (1e3 if unit == "ms" else 1)
    result = f"{loading / 1e9:.2f} GB/s, where the disk gives {disk / 1e9:.2f}"
    return [Line(name, loading >= LEAST_SHARE_OF_DISK * disk, result)]
