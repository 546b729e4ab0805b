"""Starts servers, makes checkpoints and runs the yardstick's scripts."""

import contextlib
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[2]
YARDSTICK = ROOT / "tests/yardstick"
MINIS = [ROOT / "tests/models/deepseek-v3-mini", ROOT / "tests/models/mixtral-mini"]
PATIENCE_S = 300

LIMIT_16_BIT, LIMIT_FP8, LIMIT_GRANITE, CUT_MARGIN = 0.25, 0.95, 0.05, 1.25
CUTS = {
    "deepseek-v3-rank": ["--layers", "5", "--sharp"],
    "deepseek-v3-wide": ["--layers", "4", "--sharp", "--set", '{"n_routed_experts": 32}'],
    "mixtral-8x7b": ["--layers", "2", "--sharp"],
    "llama-3-8b": ["--layers", "2", "--sharp"],
    "granite-1b": [],
}
DRAFTS = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}']
# Small enough for several servers to share the card.
MODEST = ["--kv-cache-memory-bytes", str(1 << 30), "--max-model-len", "8448", "--max-num-seqs", "16"]


@dataclass(frozen=True)
class Line:
    name: str
    passed: bool
    result: str


@dataclass(frozen=True)
class Rig:
    octavo: Path
    development: Path
    work: Path
    logs: Path
    references: Path

    def run(self, name: str, *command: object) -> tuple[bool, str]:
        """Whether the command succeeds, and what it prints, which is also logged."""
        words = list(map(str, command))
        done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=PATIENCE_S)
        with self.log(name).open("a") as log:
            log.write(done.stdout)
        return done.returncode == 0, done.stdout.strip()

    def kept(self) -> Path:
        """The same torch draws the same checkpoint, so its references are kept."""
        return self.references / f"torch-{importlib.metadata.version('torch').partition('+')[0]}"

    def log(self, name: str) -> Path:
        return self.logs / (re.sub(r"\W+", "-", name) + ".log")

    def server_log(self, name: str) -> str:
        return self.log(f"{name} server").read_text()

    @contextlib.contextmanager
    def start(
        self, name: str, model: Path, flags: Sequence[str], under: Sequence[str] = ()
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """`under` is a command that runs the server, such as `env NAME=VALUE`."""
        command = [*under, str(self.octavo), "serve", str(model), "--device", "cuda", "--port", "0", *flags]
        with self.log(f"{name} server").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                yield server
            finally:
                # A wrapper reports when the server inside it ends, so that is the one to stop.
                with contextlib.suppress(psutil.NoSuchProcess):
                    own = psutil.Process(server.pid)
                    family = [own, *own.children(recursive=True)]
                    next((it for it in family if it.name() == self.octavo.name), own).terminate()

    def url_when_ready(self, name: str, server: "subprocess.Popen[bytes]") -> str:
        deadline = time.monotonic() + PATIENCE_S
        while "ready after" not in (log := self.server_log(name)):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"no server: {last_line(self.server_log(name))}")
            time.sleep(0.05)
        return str(re.findall(r"listening on (http://[\d.]+:\d+)", log)[0])

    @contextlib.contextmanager
    def serve(self, name: str, model: Path, flags: Sequence[str], under: Sequence[str] = ()) -> Iterator[str]:
        """Gives the URL of a server that is ready."""
        with self.start(name, model, flags, under) as server:
            yield self.url_when_ready(name, server)

    def check(self, name: str, url: str, file: Path, limit: float = 0.0) -> Line:
        passed, output = self.run(
            name, sys.executable, YARDSTICK / "check.py", file, "--url", url, "--max-error", limit
        )
        return Line(name, passed, last_line(output))

    def cut_limit(self, shape: str, prompts: str) -> float:
        rounding_errors = json.loads((self.kept() / f"{shape}.json").read_text())
        return LIMIT_GRANITE if shape == "granite-1b" else float(round(CUT_MARGIN * rounding_errors[prompts], 4))

    def check_cut(self, name: str, url: str, shape: str, prompts: str) -> Line:
        file = self.kept() / f"{shape}.{prompts}.jsonl"
        return self.check(f"{name}, {prompts}", url, file, self.cut_limit(shape, prompts))

    def check_mini(self, name: str, url: str, model: Path, limit: float) -> Line:
        error = self.check(name, url, model / "logprobs.jsonl", limit)
        chats = self.check(name, url, model / "chats.jsonl")
        return Line(name, error.passed and chats.passed, f"{error.result}; {chats.result}")

    def cut(self, shape: str) -> "contextlib.AbstractContextManager[Path]":
        return self.checkpoint(shape, CUTS[shape], "-cut")

    @contextlib.contextmanager
    def checkpoint(self, shape: str, flags: Sequence[str], suffix: str = "") -> Iterator[Path]:
        """Jobs that run side by side share one, if it is made before they start."""
        if (folder := self.work / (shape + suffix)).exists():
            yield folder
            return
        with tempfile.TemporaryDirectory(dir=self.work) as unfinished:
            made = Path(unfinished) / shape
            passed, output = self.run(shape, sys.executable, YARDSTICK / "make_checkpoint.py", shape, made, *flags)
            if not passed:
                raise RuntimeError(f"no checkpoint: {last_line(output)}")
            made.rename(folder)
        try:
            yield folder
        finally:
            shutil.rmtree(folder)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def first_drafts_accepted(url: str) -> float:
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        metrics = reply.read().decode()
    drafts = re.findall(r"^vllm:spec_decode_num_drafts_total\S* (\S+)", metrics, re.MULTILINE)
    accepted = re.findall(
        r'^vllm:spec_decode_num_accepted_tokens_per_pos\S*position="0"\S* (\S+)', metrics, re.MULTILINE
    )
    return float(accepted[0]) / max(float(drafts[0]), 1)


def complete(url: str, prompt: list[int], **fields: object) -> Any:
    body = json.dumps({"prompt": prompt, "max_tokens": 1, "temperature": 0} | fields).encode()
    request = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=PATIENCE_S) as reply:
        return json.load(reply)


def side_by_side(jobs: Mapping[str, Callable[[str], list[Line]]], at_once: int) -> list[Line]:
    """A job that cannot run is a failed line, and the others go on."""

    def attempt(name: str) -> list[Line]:
        try:
            return jobs[name](name)
        except (RuntimeError, OSError, subprocess.SubprocessError) as error:
            return [Line(name, False, str(error))]

    with ThreadPoolExecutor(at_once) as pool:
        return [line for lines in pool.map(attempt, jobs) for line in lines]
