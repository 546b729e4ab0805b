"""One rank's results: `doctor`, the mini models, compute-sanitizer, the cuts and a very long prompt."""

import contextlib
import functools
import importlib
import io
import json
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .rig import (
    DRAFTS,
    LIMIT_16_BIT,
    LIMIT_FP8,
    MINIS,
    MODEST,
    YARDSTICK,
    Line,
    Rig,
    complete,
    first_drafts_accepted,
    last_line,
    side_by_side,
)

PROMPTS = {"short": ["2", "17", "65", "129", "300", "1100"], "long": ["8192"]}
DECODE_PATHS = {f"decode by {size}": ["--max-num-batched-tokens", str(size)] for size in (1, 8)}
FP8_CACHE = ["--kv-cache-dtype", "fp8"]
LEAST_ACCEPTED = 0.95


def doctor(rig: Rig, flags: list[str], name: str) -> list[Line]:
    passed, output = rig.run(name, rig.octavo, "doctor", *flags)
    return [Line(name, passed, last_line(output))]


def mini(rig: Rig, model: Path, flags: list[str], limit: float, name: str, under: tuple[str, ...] = ()) -> list[Line]:
    with rig.serve(name, model, MODEST + flags, under) as url:
        lines = [rig.check_mini(name, url, model, limit)]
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
    return side_by_side({name: functools.partial(mini, rig, *run) for name, run in runs.items()}, 4)


def sanitizer(rig: Rig, model: Path, backend: str, name: str) -> list[Line]:
    chats = rig.logs / f"{model.name}-{backend}.jsonl"
    chats.write_text("".join((model / "chats.jsonl").read_text().splitlines(keepends=True)[:6]))
    flags = [*MODEST, "--moe-backend", backend, "--disable-cublaslt"]
    with rig.serve(name, model, flags, under=["compute-sanitizer"]) as url:
        lines = [rig.check(name, url, model / "logprobs.jsonl", LIMIT_FP8), rig.check(name, url, chats)]
    log = rig.server_log(name)
    return [Line(name, all(line.passed for line in lines) and "SUMMARY: 0 errors" in log, last_line(log).strip("= "))]


def sanitized(rig: Rig) -> list[Line]:
    runs = [(MINIS[0], "auto"), (MINIS[0], "deepgemm"), (MINIS[0], "cutlass"), (MINIS[1], "auto")]
    return side_by_side({f"sanitizer, {it[0].name}, {it[1]}": functools.partial(sanitizer, rig, *it) for it in runs}, 4)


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


def cut_path(
    rig: Rig, shape: str, flags: list[str], sets: list[str], name: str, under: tuple[str, ...] = ()
) -> list[Line]:
    with rig.cut(shape) as folder, rig.serve(name, folder, MODEST + flags, under) as url:
        return [rig.check_cut(name, url, shape, prompts) for prompts in sets]


def cut(rig: Rig, shape: str) -> list[Line]:
    kept = rig.kept()
    with rig.cut(shape) as folder:
        if not (rounding := kept / f"{shape}.json").exists():
            kept.mkdir(parents=True, exist_ok=True)
            files = {prompts: kept / f"{shape}.{prompts}.jsonl" for prompts in PROMPTS}
            with ProcessPoolExecutor(1) as pool:
                rounding.write_text(json.dumps(pool.submit(record, folder, files).result()) + "\n")
        paths = {name: (flags, ["short"]) for name, flags in DECODE_PATHS.items()}
        paths["prefill"] = ([], list(PROMPTS))
        if shape in ("deepseek-v3-rank", "llama-3-8b"):
            paths["FP8 cache"] = (FP8_CACHE, list(PROMPTS))
        jobs = {f"{shape} cut, {name}": functools.partial(cut_path, rig, shape, *it) for name, it in paths.items()}
        return side_by_side(jobs, 2)


def other_cards(rig: Rig) -> list[Line]:
    """This GPU plays each of them. Its own cuBLASLt would say nothing about theirs."""
    shape, flags, jobs = "deepseek-v3-rank", ["--disable-cublaslt"], {}
    for card in ("a100", "l40s", "b200", "rtx-pro-6000"):
        under, limit = ("env", f"OCTAVO_PLAN_FOR={card}"), LIMIT_16_BIT if card == "a100" else LIMIT_FP8
        for model in MINIS:
            jobs[f"{model.name} as {card}"] = functools.partial(mini, rig, model, flags, limit, under=under)
        jobs[f"{shape} cut as {card}"] = functools.partial(cut_path, rig, shape, flags, ["short"], under=under)
    with rig.cut(shape):
        return side_by_side(jobs, 4)


def long_prompt(rig: Rig, name: str) -> list[Line]:
    """No reference reaches 80,000 tokens, so one size of chunk is held to another."""
    shape, prompt = "deepseek-v3-rank", random.Random(0).choices(range(16, 16_000), k=80_000)
    flags, file = ["--kv-cache-memory-bytes", str(1 << 30), "--max-model-len", "81920"], rig.logs / "80000.jsonl"
    with rig.cut(shape) as folder:
        with rig.serve(name, folder, flags) as url:
            scores = complete(url, prompt, echo=True, logprobs=1)["choices"][0]["logprobs"]["token_logprobs"]
        file.write_text(json.dumps({"prompt": prompt, "logprobs": scores[1 : len(prompt)]}) + "\n")
        with rig.serve(f"{name} again", folder, [*flags, "--max-num-batched-tokens", "3000"]) as url:
            return [rig.check(name, url, file, rig.cut_limit(shape, "long"))]
