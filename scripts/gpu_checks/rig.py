"""Starts servers, and runs the yardstick's scripts against them."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from .report import Line, last_line, verdict
from .speed_gate import SpeedGate

ROOT = Path(__file__).resolve().parents[2]
YARDSTICK = ROOT / "tests/yardstick"
DEEPSEEK_MINI = ROOT / "tests/models/deepseek-v3-mini"
MIXTRAL_MINI = ROOT / "tests/models/mixtral-mini"
MINIS = [DEEPSEEK_MINI, MIXTRAL_MINI]
# Jobs take turns on the card, so each may take several times as long as it would alone.
PATIENCE_S = 600
SHUTDOWN_S = 30

LIMIT_16_BIT = 0.25
LIMIT_FP8 = 0.95
DRAFTS = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}']
FP8_CACHE = ["--kv-cache-dtype", "fp8"]
BACKENDS = ("auto", "latency", "deepgemm", "cutlass")
DECODE_PATHS = {f"decode by {size}": ["--max-num-batched-tokens", str(size)] for size in (1, 8)}
# Small enough for several servers to share the card.
MODEST = ["--kv-cache-memory-bytes", str(1 << 30), "--max-model-len", "8448", "--max-num-seqs", "16"]
# The GPU memory of a mini model's server under those flags, with its self-check's process.
MINI_GB = 3.5
OUT_OF_MEMORY = re.compile(r"out.of.memory|does not fit on|free some of the GPU's memory|ALLOC_FAILED", re.IGNORECASE)


@dataclass(frozen=True)
class Rig:
    octavo: Path
    development: Path
    work: Path
    memory: Path
    logs: Path
    references: Path
    speed: SpeedGate

    def run(self, name: str, *command: object) -> tuple[bool, str]:
        """Whether the command succeeds, and what it prints, which is also logged."""
        words = list(map(str, command))
        done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=PATIENCE_S)
        with self.log(name).open("a") as log:
            log.write(done.stdout)
        return done.returncode == 0, done.stdout.strip()

    def run_script(self, name: str, script: Path, *arguments: object) -> str:
        """What a Python script prints. It must succeed."""
        passed, output = self.run(name, sys.executable, script, *arguments)
        if not passed:
            raise RuntimeError(f"{script.name} failed: {last_line(output)}")
        return output

    def log(self, name: str) -> Path:
        return self.logs / (re.sub(r"\W+", "-", name) + ".log")

    def server_log(self, name: str) -> str:
        return self.log(f"{name} server").read_text(errors="replace")

    def lacked_memory(self, name: str) -> bool:
        logs = self.logs.glob(f"{self.log(name).stem}*.log")
        return any(OUT_OF_MEMORY.search(log.read_text(errors="replace")) for log in logs)

    @contextlib.contextmanager
    def start(
        self, name: str, model: Path, flags: Sequence[str], under: Sequence[str] = ()
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """`under` is a command that runs the server, such as `env NAME=VALUE`."""
        command = [*under, str(self.octavo), "serve", str(model), "--device", "cuda", "--port", "0", *flags]
        with (
            self.log(f"{name} server").open("w") as log,
            subprocess.Popen(command, stdout=log, stderr=log, env=server_env()) as server,
        ):
            try:
                yield server
            finally:
                self.stop(server)

    def stop(self, server: "subprocess.Popen[bytes]") -> None:
        if server.poll() is not None:
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            # A wrapper reports when the server inside it ends, so that is the one to stop.
            outermost = psutil.Process(server.pid)
            family = [outermost, *outermost.children(recursive=True)]
            inner = next((it for it in family if it.name() == self.octavo.name), outermost)
            inner.terminate()
            try:
                server.wait(SHUTDOWN_S)
            except subprocess.TimeoutExpired:
                inner.kill()

    def wait_until(self, name: str, server: "subprocess.Popen[bytes]", is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not is_done():
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"no server: {last_line(self.server_log(name))}")
            time.sleep(0.05)

    def url_when_ready(self, name: str, server: "subprocess.Popen[bytes]") -> str:
        self.wait_until(name, server, lambda: "ready after" in self.server_log(name))
        return str(re.findall(r"listening on (http://[\d.]+:\d+)", self.server_log(name))[0])

    def url_as_asked(self, name: str, server: "subprocess.Popen[bytes]") -> str:
        """The URL of a server that is ready, on the kernels that were asked for and no fallback."""
        url = self.url_when_ready(name, server)
        if fallback := re.search(r"\S+ failed the self-check.*", self.server_log(name)):
            raise RuntimeError(fallback[0])
        return url

    @contextlib.contextmanager
    def serve(self, name: str, model: Path, flags: Sequence[str], under: Sequence[str] = ()) -> Iterator[str]:
        with self.start(name, model, flags, under) as server:
            yield self.url_as_asked(name, server)

    def check(self, name: str, url: str, file: Path, limit: float = 0.0) -> Line:
        command = [sys.executable, YARDSTICK / "check.py", file, "--url", url, "--max-error", limit]
        passed, output = self.run(name, *command)
        return verdict(name, passed, last_line(output))

    def check_mini(self, name: str, url: str, model: Path, limit: float) -> Line:
        error = self.check(name, url, model / "logprobs.jsonl", limit)
        chats = self.check(name, url, model / "chats.jsonl")
        return verdict(name, error.passed and chats.passed, f"{error.result}; {chats.result}")


def server_env() -> dict[str, str]:
    """Servers share the card, so what they would measure means nothing, and their plans must repeat."""
    return {"OCTAVO_TUNE_SECONDS": "0"} | dict(os.environ)


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def metric(url: str, name: str, label: str = "") -> float:
    """The sum of a metric's series that have the label."""
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        values = re.findall(rf"^{name}\S*{label}\S* (\S+)$", reply.read().decode(), re.MULTILINE)
    return sum(map(float, values))


def first_drafts_accepted(url: str) -> float:
    accepted = metric(url, "vllm:spec_decode_num_accepted_tokens_per_pos", 'position="0"')
    return accepted / max(metric(url, "vllm:spec_decode_num_drafts_total"), 1)


def post(url: str, body: object) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=PATIENCE_S) as reply:
        return json.load(reply)


def complete(url: str, prompt: list[int], **fields: object) -> Any:
    return post(f"{url}/v1/completions", {"prompt": prompt, "max_tokens": 1, "temperature": 0} | fields)
