"""A mini model served on the CPU under a cap on memory, for flood.py and growth.py. It needs Linux."""

import json
import os
import re
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from costly import connect

ROOT = Path(__file__).resolve().parent.parent
OCTAVO = os.environ.get("OCTAVO_BIN", ROOT / "target/release/octavo")
CAP_BYTES = 3 * 10**9


def status_mb(pid: int, key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def children(pid: int) -> list[int]:
    return [int(word) for word in subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()]


@dataclass
class MiniServer:
    process: "subprocess.Popen[bytes]"
    port: int

    def post(self, path: str, body: dict[str, Any]) -> None:
        with connect(self.port) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            reply = connection.getresponse()
            text = reply.read()
        if reply.status != 200:
            raise RuntimeError(f"{reply.status}: {text!r}")

    def metric(self, name: str) -> float:
        with connect(self.port) as connection:
            connection.request("GET", "/metrics")
            return float(re.findall(rf"^{name}(?:{{.*}})? (\S+)$", connection.getresponse().read().decode(), re.M)[0])

    def reset_peak(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def peak_mb(self) -> float:
        """The server's peak, and what the grammars' living workers have added to their fork server."""
        total = status_mb(self.process.pid, "VmHWM")
        for parent in children(self.process.pid):
            for worker in children(parent):
                # It may have ended since.
                with suppress(OSError, IndexError):
                    total += status_mb(worker, "VmHWM") - status_mb(parent, "RssAnon")
        return total


@contextmanager
def serve(*flags: object) -> Iterator[MiniServer]:
    command: list[object] = [OCTAVO, "serve", ROOT / "tests/models/deepseek-v3-mini", "--device", "cpu", "--port", 0]
    command += ["--max-model-len", 32768, "--kv-cache-memory-bytes", "256M", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(list(map(str, command)), stderr=log) as process:
        try:
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
            while not (ready := re.search(r"ready after.*127.0.0.1:(\d+)", text := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"the server did not start:\n{text}")
                time.sleep(0.01)
            yield MiniServer(process, int(ready[1]))
        finally:
            if process.poll() is not None:
                print(f"the server ended with {process.poll()}:\n{Path(log.name).read_text()[-1000:]}")
            process.kill()
