"""Steps of ever different sizes at real models' widths, to bring out faults that depend on timing."""

import http.client
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from . import checkpoints
from .report import Line, last_line, verdict
from .rig import FP8_CACHE, Rig, complete
from .schedule import ALONE, Job
from .speed import CONTEXT

SECONDS = 12
CLIENTS = [2, 8, 32, 128, 256]
LONGEST_PROMPTS = [8, 100, 1000, 3000, 9000]
LONGEST_REPLIES = [1, 8, 40]
WAVE_TOKENS = 200_000
RUNS: dict[str, list[list[str]]] = {
    "deepseek-v3-rank": [[], ["--moe-backend", "latency"], ["--moe-backend", "cutlass", *FP8_CACHE]],
    "deepseek-v3-wide": [[]],
    "mixtral-8x7b": [[]],
    "llama-3-8b": [[]],
}


def send_wave(url: str, rng: random.Random, text: list[int]) -> int:
    """Gives the number of requests, all of which were answered in full."""
    clients, longest_prompt, longest_reply = map(rng.choice, (CLIENTS, LONGEST_PROMPTS, LONGEST_REPLIES))
    count = min(2 * clients, WAVE_TOKENS // longest_prompt)
    # Each begins with a token of its own, or the prefix cache would do the work.
    prompts = [[rng.choice(text), *text[: rng.randrange(longest_prompt)]] for _ in range(count)]

    def send(prompt: list[int], length: int) -> None:
        usage = complete(url, prompt, max_tokens=length, temperature=1, ignore_eos=True)["usage"]
        if usage["completion_tokens"] != length:
            raise RuntimeError(f"{length} tokens were asked for, and the usage is {usage}")

    with ThreadPoolExecutor(clients) as pool:
        return len(list(pool.map(send, prompts, [rng.randint(1, longest_reply) for _ in prompts])))


def strain(rig: Rig, folder: Path, flags: list[str], name: str) -> list[Line]:
    """With core dumps on, a block that ends too early faults within seconds, where it would take minutes of load."""
    dumps = ["CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1", f"CUDA_COREDUMP_FILE={rig.log(name).with_suffix('.core')}"]
    under = ["env", *dumps, "CUDA_COREDUMP_GENERATION_FLAGS=skip_global_memory,skip_local_memory"]
    rng = random.Random(0)
    requests = 0
    with rig.serve(name, folder, CONTEXT + flags, under) as url:
        began = time.monotonic()
        try:
            while time.monotonic() - began < SECONDS:
                requests += send_wave(url, rng, rng.choices(range(16, 16_000), k=max(LONGEST_PROMPTS)))
        except (OSError, http.client.HTTPException) as error:
            return [verdict(name, False, f"after {requests} requests, {error}: {last_line(rig.server_log(name))}")]
    return [verdict(name, requests > 0, f"{requests} requests answered")]


def jobs(rig: Rig) -> list[Job]:
    """Each runs alone, since servers that take turns on the card strain it less."""
    jobs = []
    for shape, runs in RUNS.items():
        cut = checkpoints.cut(rig, shape)
        for flags in runs:
            name = " ".join([f"strain, {shape} cut", *flags])
            jobs.append(Job(name, partial(strain, rig, cut.folder, flags), ALONE, (cut.job,)))
    return jobs
