"""One rank's results: `doctor`, the mini models, compute-sanitizer, the cuts and a very long prompt."""

import json
import random
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from . import references
from .checkpoints import SHAPES
from .recording import ACTIVATIONS, ACTIVATIONS_AND_KV
from .references import FP8_CACHE_CUTS, SETS
from .report import CannotRun, Line, last_line, verdict
from .rig import (
    BACKENDS,
    DECODE_PATHS,
    DEEPSEEK_MINI,
    DRAFTS,
    FP8_CACHE,
    LIMIT_16_BIT,
    LIMIT_FP8,
    MINI_GB,
    MINIS,
    MIXTRAL_MINI,
    MODEST,
    Rig,
    complete,
    first_drafts_accepted,
)
from .schedule import Job

LEAST_ACCEPTED = 0.95
DOCTOR_GB = 10
SANITIZER_GB = 6
# After a long context MLA keeps the first size absorbed, and the second has its keys split.
TURN_TOKENS = (100, 300)
TURN_CUTS = ("deepseek-v3-rank", "deepseek-v3-wide", "llama-3-8b")
# No mini model has their kernels, so these cuts run under each back end.
EACH_BACKEND_CUTS = ("gpt-oss-120b", "qwen3-30b-a3b", "deepseek-v3-rank-nvfp4")


def doctor(rig: Rig, name: str, flags: Sequence[str] = (), gpu_gb: float = DOCTOR_GB) -> Job:
    def run(name: str) -> list[Line]:
        passed, output = rig.run(name, rig.octavo, "doctor", *flags)
        return [verdict(name, passed, last_line(output))]

    return Job(name, run, gpu_gb)


def mini(
    rig: Rig, name: str, model: Path, flags: list[str], limit: float, under: Sequence[str] = (), ranks: int = 1
) -> Job:
    def run(name: str) -> list[Line]:
        with rig.serve(name, model, MODEST + flags, under) as url:
            lines = [rig.check_mini(name, url, model, limit)]
            if flags == DRAFTS:
                share = first_drafts_accepted(url)
                lines.append(verdict(name, share >= LEAST_ACCEPTED, f"{share:.1%} of first drafts accepted"))
        return lines

    return Job(name, run, ranks * MINI_GB)


def minis(rig: Rig) -> list[Job]:
    paths = {backend: (["--moe-backend", backend], LIMIT_FP8) for backend in BACKENDS}
    paths |= {name: (flags, LIMIT_16_BIT) for name, flags in DECODE_PATHS.items()}
    paths["own dense kernels"] = (["--disable-cublaslt"], LIMIT_FP8)
    paths["measured at first start"] = (["--tune-seconds", "20"], LIMIT_FP8)
    jobs = [mini(rig, f"{model.name}, {name}", model, *path) for name, path in paths.items() for model in MINIS]
    return [*jobs, mini(rig, f"{DEEPSEEK_MINI.name}, two drafts", DEEPSEEK_MINI, DRAFTS, LIMIT_FP8)]


def sanitize(rig: Rig, model: Path, backend: str, name: str) -> list[Line]:
    if not shutil.which("compute-sanitizer"):
        raise CannotRun("compute-sanitizer, of the CUDA toolkit, is not on PATH")
    chats = rig.logs / f"{model.name}-{backend}.jsonl"
    chats.write_text("".join((model / "chats.jsonl").read_text().splitlines(keepends=True)[:6]))
    flags = [*MODEST, "--moe-backend", backend, "--disable-cublaslt"]
    # octavo judges each call's status itself, and counts a kernel's parameters by asking for one too many.
    with rig.serve(name, model, flags, under=["compute-sanitizer", "--report-api-errors", "no"]) as url:
        lines = [rig.check(name, url, model / "logprobs.jsonl", LIMIT_FP8), rig.check(name, url, chats)]
    log = rig.server_log(name)
    passed = all(line.passed for line in lines) and "SUMMARY: 0 errors" in log
    return [verdict(name, passed, "; ".join([last_line(log).strip("= "), *(line.result for line in lines)]))]


def sanitizer(rig: Rig) -> list[Job]:
    runs = [(DEEPSEEK_MINI, "auto"), (DEEPSEEK_MINI, "deepgemm"), (DEEPSEEK_MINI, "cutlass"), (MIXTRAL_MINI, "auto")]
    return [
        Job(f"sanitizer, {model.name}, {backend}", partial(sanitize, rig, model, backend), SANITIZER_GB)
        for model, backend in runs
    ]


def cut(
    rig: Rig,
    name: str,
    shape: str,
    flags: list[str],
    sets: Sequence[str],
    under: Sequence[str] = (),
    more_gb: float = 0,
) -> Job:
    reference = references.cut(rig, shape)
    rounding = ACTIVATIONS_AND_KV if flags == FP8_CACHE else ACTIVATIONS

    def run(name: str) -> list[Line]:
        with rig.serve(name, reference.folder, MODEST + flags, under) as url:
            return [reference.check(rig, name, url, prompts, rounding) for prompts in sets]

    return Job(name, run, SHAPES[shape].server_gb + more_gb, (reference.job,))


def cuts(rig: Rig, shapes: list[str]) -> list[Job]:
    """Path by path, since servers of one shape that start together would each compile the same kernels."""
    jobs = [cut(rig, f"{shape} cut, prefill", shape, [], SETS) for shape in shapes]
    jobs += [cut(rig, f"{shape} cut, FP8 cache", shape, FP8_CACHE, SETS) for shape in shapes if shape in FP8_CACHE_CUTS]
    for path, flags in DECODE_PATHS.items():
        jobs += [cut(rig, f"{shape} cut, {path}", shape, flags, ["short"]) for shape in shapes]
    for backend in BACKENDS:
        for path, flags in ({"prefill": []} | DECODE_PATHS).items():
            jobs += [
                cut(rig, f"{shape} cut, {backend}, {path}", shape, ["--moe-backend", backend, *flags], ["short"])
                for shape in shapes
                if shape in EACH_BACKEND_CUTS
            ]
    for tokens in TURN_TOKENS:
        flags = ["--max-num-batched-tokens", str(tokens)]
        jobs += [
            cut(rig, f"{shape} cut, chunks of {tokens}", shape, flags, ["long"])
            for shape in shapes
            if shape in TURN_CUTS
        ]
    return jobs


def other_cards(rig: Rig) -> list[Job]:
    """This GPU runs each one's plan. Its own cuBLASLt would say nothing about theirs."""
    flags = ["--disable-cublaslt"]
    jobs = []
    for card in ("a100", "l40s", "b200", "rtx-pro-6000"):
        under = ["env", f"OCTAVO_PLAN_FOR={card}"]
        limit = LIMIT_16_BIT if card == "a100" else LIMIT_FP8
        jobs += [mini(rig, f"{model.name} as {card}", model, flags, limit, under) for model in MINIS]
        jobs.append(cut(rig, f"deepseek-v3-rank cut as {card}", "deepseek-v3-rank", flags, ["short"], under))
    return jobs


def long_prompt(rig: Rig) -> list[Job]:
    """No reference reaches 80,000 tokens, so one size of chunk is held to another."""
    reference = references.cut(rig, "deepseek-v3-rank")
    flags = ["--kv-cache-memory-bytes", str(1 << 30), "--max-model-len", "81920"]

    def run(name: str) -> list[Line]:
        prompt = random.Random(0).choices(range(16, 16_000), k=80_000)
        with rig.serve(name, reference.folder, flags) as url:
            scores = complete(url, prompt, echo=True, logprobs=1)["choices"][0]["logprobs"]["token_logprobs"]
        file = rig.logs / "80000.jsonl"
        file.write_text(json.dumps({"prompt": prompt, "logprobs": scores[1 : len(prompt)]}) + "\n")
        with rig.serve(f"{name} again", reference.folder, [*flags, "--max-num-batched-tokens", "3000"]) as url:
            return [rig.check(name, url, file, reference.limit("long"))]

    return [Job("80,000 tokens in chunks of two sizes", run, SHAPES["deepseek-v3-rank"].server_gb, (reference.job,))]
