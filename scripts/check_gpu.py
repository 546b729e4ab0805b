#!/usr/bin/env python3
"""Checks one build on a GPU: `doctor`, accuracy, compute-sanitizer, long contexts and the load. Prints one table.

It needs torch, transformers, aiohttp and psutil, and room for a 47 GB checkpoint under --work. A checkpoint that
is there already, as SHAPE or SHAPE-cut, is used and left alone.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import io
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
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
PROMPTS = {"short": ["2", "17", "65", "129", "300", "1100"], "long": ["8192"]}
DECODE_PATHS = {f"decode by {size}": ["--max-num-batched-tokens", str(size)] for size in (1, 8)}
DRAFT = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}']
DRAFTS = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}']
DRAFT_LAYER = {"deepseek-v3-rank": ["--set", '{"num_nextn_predict_layers": 1}']}
FP8_CACHE = ["--kv-cache-dtype", "fp8"]
LEAST_ACCEPTED = 0.95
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

    @contextlib.contextmanager
    def serve(self, name: str, model: Path, flags: Sequence[str], under: Sequence[str] = ()) -> Iterator[str]:
        """Gives the URL of a server that is ready."""
        command = [*under, str(self.octavo), "serve", str(model), "--device", "cuda", "--port", "0", *flags]
        path, deadline = self.log(f"{name} server"), time.monotonic() + PATIENCE_S
        with path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                while "ready after" not in path.read_text():
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"no server: {last_line(path.read_text())}")
                    time.sleep(0.05)
                yield re.findall(r"listening on (http://[\d.]+:\d+)", path.read_text())[0]
            finally:
                # A wrapper reports when the server inside it ends, so that is the one to stop.
                for process in children(server.pid) if under and server.poll() is None else [server.pid]:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process, signal.SIGTERM)

    def check(self, name: str, url: str, file: Path, limit: float = 0.0) -> Line:
        passed, output = self.run(
            name, sys.executable, YARDSTICK / "check.py", file, "--url", url, "--max-error", limit
        )
        return Line(name, passed, last_line(output))

    @contextlib.contextmanager
    def checkpoint(self, shape: str, flags: Sequence[str], suffix: str = "") -> Iterator[Path]:
        if (kept := self.work / (shape + suffix)).exists():
            yield kept
            return
        folder = Path(tempfile.mkdtemp(dir=self.work))
        try:
            passed, output = self.run(shape, sys.executable, YARDSTICK / "make_checkpoint.py", shape, folder, *flags)
            if not passed:
                raise RuntimeError(f"no checkpoint: {last_line(output)}")
            yield folder
        finally:
            shutil.rmtree(folder)


def ranks(count: int) -> list[str]:
    """They share the first card."""
    return ["-tp", str(count), "--devices", ",".join("0" * count)]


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


def children(ancestor: int) -> list[int]:
    """The octavo processes under one that this script started."""
    return [child.pid for child in psutil.Process(ancestor).children(recursive=True) if child.name() == "octavo"]


def side_by_side(jobs: dict[str, Callable[[str], list[Line]]], at_once: int) -> list[Line]:
    """A job that cannot run is a failed line, and the others go on."""

    def attempt(name: str) -> list[Line]:
        try:
            return jobs[name](name)
        except (RuntimeError, OSError, subprocess.SubprocessError) as error:
            return [Line(name, False, str(error))]

    with ThreadPoolExecutor(at_once) as pool:
        return [line for lines in pool.map(attempt, jobs) for line in lines]


def doctor(rig: Rig, name: str) -> list[Line]:
    passed, output = rig.run(name, rig.octavo, "doctor")
    return [Line(name, passed, last_line(output))]


def mini(rig: Rig, model: Path, flags: list[str], limit: float, name: str) -> list[Line]:
    with rig.serve(name, model, MODEST + flags) as url:
        error = rig.check(name, url, model / "logprobs.jsonl", limit)
        chats = rig.check(name, url, model / "chats.jsonl")
        lines = [Line(name, error.passed and chats.passed, f"{error.result}; {chats.result}")]
        if flags == DRAFTS:
            share = first_drafts_accepted(url)
            lines.append(Line(name, share >= LEAST_ACCEPTED, f"{share:.1%} of first drafts accepted"))
    return lines


def minis(rig: Rig) -> list[Line]:
    backends = {name: (["--moe-backend", name], LIMIT_FP8) for name in ("auto", "latency", "deepgemm", "cutlass")}
    paths = backends | {name: (flags, LIMIT_16_BIT) for name, flags in DECODE_PATHS.items()}
    paths |= {"own dense kernels": (["--disable-cublaslt"], LIMIT_FP8), "FP8 cache": (FP8_CACHE, LIMIT_FP8)}
    runs = {f"{model.name}, {name}": (model, *path) for model in MINIS for name, path in paths.items()}
    runs[f"{MINIS[0].name}, two drafts"] = (MINIS[0], DRAFTS, LIMIT_FP8)
    runs[f"{MINIS[0].name}, two ranks, two drafts"] = (MINIS[0], [*ranks(2), "-ep", *DRAFTS], LIMIT_FP8)
    runs[f"{MINIS[1].name}, two ranks"] = (MINIS[1], ranks(2), LIMIT_FP8)
    return side_by_side({name: functools.partial(mini, rig, *run) for name, run in runs.items()}, 4)


def sanitizer(rig: Rig, model: Path, backend: str, name: str) -> list[Line]:
    chats = rig.logs / f"{model.name}-{backend}.jsonl"
    chats.write_text("".join((model / "chats.jsonl").read_text().splitlines(keepends=True)[:6]))
    flags = [*MODEST, "--moe-backend", backend, "--disable-cublaslt"]
    with rig.serve(name, model, flags, under=["compute-sanitizer"]) as url:
        lines = [rig.check(name, url, model / "logprobs.jsonl", LIMIT_FP8), rig.check(name, url, chats)]
    log = rig.log(f"{name} server").read_text()
    return [Line(name, all(line.passed for line in lines) and "SUMMARY: 0 errors" in log, last_line(log).strip("= "))]


def record(folder: Path, files: dict[str, Path]) -> dict[str, float]:
    """Runs `reference.py` for each set of prompts on one load of the model, and gives the rounding errors."""
    sys.path.insert(0, str(YARDSTICK))
    reference = importlib.import_module("reference")
    vars(reference)["load_model"] = functools.cache(reference.load_model)
    errors = {}
    for prompts, file in files.items():
        sys.argv = ["reference.py", str(folder), "--out", str(file), "--lengths", *PROMPTS[prompts]]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            reference.main()
        errors[prompts] = float(printed.getvalue().split()[-1])
    return errors


def cut(rig: Rig, shape: str) -> list[Line]:
    kept = rig.kept()
    files, rounding = {prompts: kept / f"{shape}.{prompts}.jsonl" for prompts in PROMPTS}, kept / f"{shape}.json"
    with rig.checkpoint(shape, CUTS[shape], "-cut") as folder:
        if not rounding.exists():
            kept.mkdir(parents=True, exist_ok=True)
            with ProcessPoolExecutor(1) as pool:
                rounding.write_text(json.dumps(pool.submit(record, folder, files).result()) + "\n")
        errors = json.loads(rounding.read_text())
        limits = {key: LIMIT_GRANITE if shape == "granite-1b" else round(CUT_MARGIN * errors[key], 4) for key in errors}

        def path(flags: list[str], sets: list[str], name: str) -> list[Line]:
            with rig.serve(name, folder, MODEST + flags) as url:
                return [rig.check(f"{name}, {prompts}", url, files[prompts], limits[prompts]) for prompts in sets]

        paths = {name: (flags, ["short"]) for name, flags in DECODE_PATHS.items()}
        paths["prefill"] = ([], list(PROMPTS))
        if shape in ("deepseek-v3-rank", "llama-3-8b"):
            paths["FP8 cache"] = (FP8_CACHE, list(PROMPTS))
        if shape == "deepseek-v3-wide":
            paths["eight ranks"] = ([*ranks(8), "--max-num-batched-tokens", "256"], ["short"])
        return side_by_side({f"{shape} cut, {name}": functools.partial(path, *it) for name, it in paths.items()}, 2)


def complete(url: str, prompt: list[int], **fields: object) -> Any:
    body = json.dumps({"prompt": prompt, "max_tokens": 1, "temperature": 0} | fields).encode()
    request = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=PATIENCE_S) as reply:
        return json.load(reply)


def long_prompt(rig: Rig, name: str) -> list[Line]:
    """No reference reaches 80,000 tokens, so one size of chunk is held to another."""
    shape, prompt = "deepseek-v3-rank", random.Random(0).choices(range(16, 16_000), k=80_000)
    limit = round(CUT_MARGIN * json.loads((rig.kept() / f"{shape}.json").read_text())["long"], 4)
    flags, file = ["--kv-cache-memory-bytes", str(1 << 30), "--max-model-len", "81920"], rig.logs / "80000.jsonl"
    with rig.checkpoint(shape, CUTS[shape], "-cut") as folder:
        with rig.serve(name, folder, flags) as url:
            scores = complete(url, prompt, echo=True, logprobs=1)["choices"][0]["logprobs"]["token_logprobs"]
        file.write_text(json.dumps({"prompt": prompt, "logprobs": scores[1 : len(prompt)]}) + "\n")
        with rig.serve(f"{name} again", folder, [*flags, "--max-num-batched-tokens", "3000"]) as url:
            return [rig.check(name, url, file, limit)]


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
    with rig.serve(name, folder, ["--max-model-len", "16384", *flags]) as url:
        ready = re.findall(r"ready after [\d.]+ ?\w+", rig.log(f"{name} server").read_text())[0]
        passed, output = rig.run(name, sys.executable, YARDSTICK / "load.py", "--url", url, *cases)
        results = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        if flags == DRAFT and passed:
            share = first_drafts_accepted(url)
            results[0] |= {"accepted": round(share, 3), "step_ms": round(results[0]["tpot_ms"] * (1 + share), 2)}
    lines = [Line(name, passed, ready if passed else last_line(output))]
    for result in results:
        case = result.pop("case")
        lines.append(Line(f"{name} {case}", True, ", ".join(f"{figure} {value}" for figure, value in result.items())))
    return lines


def load(rig: Rig, shape: str) -> list[Line]:
    """A draft layer goes unread without its flag, so one checkpoint serves every run."""
    with rig.checkpoint(shape, DRAFT_LAYER.get(shape, [])) as folder:
        lines = measure(rig, shape, folder, [], [])
        if shape in DRAFT_LAYER:
            lines += measure(rig, f"{shape}, one draft", folder, DRAFT, ["--cases", "c1"])
            lines += measure(rig, f"{shape}, batch-invariant", folder, ["--batch-invariant"], ["--cases", "c32"])
            forced = ["--moe-backend", "latency"]
            lines += measure(rig, f"{shape}, forced latency", folder, forced, ["--cases", "c128", "prefill"])
            lines.append(agents_turn(rig, f"{shape}, an agent's turn", folder))
    return lines


def main() -> None:
    parts = ["doctor", "minis", "sanitizer", "cuts", "long", "load"]
    shapes = ["deepseek-v3-rank", "mixtral-8x7b", "llama-3-8b"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--cuts", nargs="+", choices=CUTS, default=list(CUTS))
    parser.add_argument("--shapes", nargs="+", choices=CUTS, default=shapes, help="to put under load")
    parser.add_argument("--octavo", type=Path, default=ROOT / "target/release/octavo")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()), help="for checkpoints")
    parser.add_argument("--logs", type=Path, default=ROOT / "target/gpu-logs")
    parser.add_argument("--references", type=Path, default=YARDSTICK / "cuts", help="recorded here when missing")
    args = parser.parse_args()
    args.logs.mkdir(parents=True, exist_ok=True)
    rig = Rig(args.octavo, args.work, args.logs, args.references)

    watched = [(MINIS[0], "auto"), (MINIS[0], "deepgemm"), (MINIS[0], "cutlass"), (MINIS[1], "auto")]
    sanitized = {
        f"sanitizer, {m.name}, {backend}": functools.partial(sanitizer, rig, m, backend) for m, backend in watched
    }
    work: dict[str, Callable[[], list[Line]]] = {
        "doctor": lambda: side_by_side({"doctor": functools.partial(doctor, rig)}, 1),
        "minis": lambda: minis(rig),
        "sanitizer": lambda: side_by_side(dict(sanitized), 4),
        "cuts": lambda: side_by_side(dict.fromkeys(args.cuts, functools.partial(cut, rig)), 2),
        "long": lambda: side_by_side({"80,000 tokens in chunks of two sizes": functools.partial(long_prompt, rig)}, 1),
        "load": lambda: side_by_side(dict.fromkeys(args.shapes, functools.partial(load, rig)), 1),
    }
    passed = True
    for line in (line for part in parts if part in args.only for line in work[part]()):
        print(f"{'ok' if line.passed else 'FAIL':5}{line.name:46}{line.result}", flush=True)
        passed &= line.passed
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
