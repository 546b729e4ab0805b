"""A prefill and a decode server on one card, as `scripts/disaggregated` starts them behind vllm-router."""

import contextlib
import json
import os
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from . import checkpoints
from .long_contexts import random_tokens
from .offloading import LOADED, SHAPE, probe, same_bits
from .report import CannotRun, Line, last_line, verdict
from .rig import LIMIT_FP8, MINIS, MODEST, PATIENCE_S, ROOT, Rig, free_port, metric, server_env
from .schedule import Job

PAGE_TOKENS = 64


@contextlib.contextmanager
def disaggregated(rig: Rig, name: str, model: Path, flags: list[str]) -> Iterator[tuple[str, str]]:
    """Gives the URLs of the router and of the decode server."""
    if not {"OCTAVO_NIXL_LIBS", "CLIENTS_BIN"} <= set(os.environ):
        raise CannotRun("set OCTAVO_NIXL_LIBS to NIXL's folder, and CLIENTS_BIN to the one that holds vllm-router")
    env = server_env() | {"OCTAVO_BIN": str(rig.octavo), "PORT": free_port()}
    command = [str(ROOT / "scripts/disaggregated"), str(model), *MODEST, "--kv-offloading-size", "0.25", *flags]
    deadline = time.monotonic() + PATIENCE_S
    with rig.log(name).open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, env=env) as script:
        try:
            while not (ready := re.search(r"ready at (\S+), .* decode at (\S+);", rig.log(name).read_text())):
                if script.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"no servers: {last_line(rig.log(name).read_text())}")
                time.sleep(0.05)
            yield ready[1], ready[2]
        finally:
            script.terminate()


def mini(rig: Rig, model: Path, name: str) -> list[Line]:
    """The decode server may compute only the last page of each chat's prompt."""
    chats = model / "chats.jsonl"
    lengths = [json.loads(line)["reply"]["prompt_tokens"] for line in chats.read_text().splitlines()]
    whole_pages = sum((length - 1) // PAGE_TOKENS * PAGE_TOKENS for length in lengths)
    with disaggregated(rig, f"{name} servers", model, []) as (router, decode):
        replies = rig.check(name, router, chats)
        pulled = metric(decode, LOADED)
        spared = pulled + metric(decode, "vllm:prefix_cache_hits_total")
        error = rig.check(name, router, model / "logprobs.jsonl", LIMIT_FP8)
    result = f"{spared:.0f} of {whole_pages} tokens in whole pages were not computed; {pulled:.0f} were pulled"
    return [replies, error, verdict(name, spared == whole_pages and pulled > 0, result)]


def transferred_bits(rig: Rig, folder: Path, name: str) -> Line:
    prompt = random_tokens(3000)
    with disaggregated(rig, f"{name} servers", folder, ["--batch-invariant"]) as (router, decode):
        computed = probe(decode, prompt, cache_salt="its own")
        return same_bits(name, computed, probe(router, prompt), metric(decode, LOADED))


def jobs(rig: Rig) -> list[Job]:
    """One job, since the script has one folder for its logs."""
    cut = checkpoints.cut(rig, SHAPE)

    def run(name: str) -> list[Line]:
        lines = [line for model in MINIS for line in mini(rig, model, f"{name}, {model.name}")]
        return [*lines, transferred_bits(rig, cut.folder, f"{name}, {SHAPE} cut")]

    return [Job("prefill and decode servers", run, 2 * checkpoints.SHAPES[SHAPE].server_gb, (cut.job,))]
