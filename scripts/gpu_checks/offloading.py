"""KV in host memory: its bits, how soon it comes back, and what it gains."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from . import checkpoints
from .long_contexts import HISTORY_TOKENS, first_token_ms, random_tokens
from .report import Line, verdict
from .rig import Rig, complete, metric
from .schedule import Job

SHAPE = "deepseek-v3-rank"
FLAGS = ["--kv-offloading-size", "16"]
LOADED = "vllm:external_prefix_cache_hits_total"
TOKEN_BYTES = 31 * 576 * 2
TURN_TOKENS, REPLY_TOKENS = 500, 200
# The histories take three times the KV cache, which just holds the turns that run at once.
HISTORIES, AT_ONCE = 6, 2
LONGEST = HISTORY_TOKENS + 1000
PINNED_RATE = """
import time, torch
host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
device = host.cuda()
began = time.perf_counter()
for _ in range(4):
    device.copy_(host)
print(4 * host.numel() / (time.perf_counter() - began) / 1e9)
"""


def same_bits(name: str, computed: object, moved: object, moved_tokens: float) -> Line:
    is_same = computed == moved
    result = f"{moved_tokens:.0f} tokens were moved; the reply's bits {'are the same' if is_same else 'differ'}"
    return verdict(name, is_same and moved_tokens > 0, result)


def probe(url: str, prompt: list[int], **fields: object) -> object:
    """Log-probabilities have enough digits to tell any two f32 values apart."""
    return complete(url, prompt, max_tokens=20, logprobs=5, ignore_eos=True, **fields)["choices"][0]["logprobs"]


def restored_bits(rig: Rig, folder: Path, name: str) -> list[Line]:
    flags = ["--batch-invariant", "--kv-offloading-size", "0.25", "--kv-cache-memory-bytes", "32M"]
    prompt = random_tokens(3000)
    with rig.serve(name, folder, [*flags, "--max-model-len", "4096"]) as url:
        computed = probe(url, prompt)
        for _ in range(3):
            complete(url, random_tokens(3000))
        return [same_bits(name, computed, probe(url, prompt), metric(url, LOADED))]


def turns_tok_s(url: str, histories: list[list[int]]) -> float:
    """The throughput of one turn of each history, once the server has seen them all."""

    def turn(history: list[int]) -> None:
        complete(url, history + random_tokens(TURN_TOKENS), max_tokens=REPLY_TOKENS, ignore_eos=True)

    for history in histories:
        complete(url, history)
    began = time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as clients:
        list(clients.map(turn, histories))
    return round(len(histories) * REPLY_TOKENS / (time.monotonic() - began), 1)


def loading(url: str, histories: list[list[int]]) -> dict[str, float]:
    """Each history has a turn from the host, and then one from the KV cache. The difference is the loading."""
    from_host, rates = [], []
    for history in histories:
        before = metric(url, LOADED)
        host_ms, cached_ms = (first_token_ms(url, history + random_tokens(TURN_TOKENS)) for _ in range(2))
        from_host.append(host_ms)
        rates.append((metric(url, LOADED) - before) * TOKEN_BYTES / 1e6 / (host_ms - cached_ms))
    return {"host_turn_ms": round(statistics.median(from_host), 1), "load_gb_s": round(statistics.median(rates), 1)}


def agents_work(rig: Rig, folder: Path, name: str) -> list[Line]:
    flags = [
        "--max-model-len",
        str(LONGEST),
        "--kv-cache-memory-bytes",
        str(AT_ONCE * LONGEST * TOKEN_BYTES),
    ]
    histories = [random_tokens(HISTORY_TOKENS) for _ in range(HISTORIES)]
    with rig.serve(name, folder, flags + FLAGS) as url:
        figures = {"output_tok_s": turns_tok_s(url, histories)} | loading(url, histories)
    with rig.serve(f"{name} without", folder, flags) as url:
        figures["unoffloaded_tok_s"] = turns_tok_s(url, histories)
    figures["pinned_gb_s"] = round(float(rig.run(name, sys.executable, "-c", PINNED_RATE)[1].split()[-1]), 1)
    return [rig.speed.hold(name, figures, ["output_tok_s", "host_turn_ms"])]


def jobs(rig: Rig) -> list[Job]:
    cut = checkpoints.cut(rig, SHAPE)
    run = partial(restored_bits, rig, cut.folder)
    return [Job(f"{SHAPE} cut, restored from the host", run, checkpoints.SHAPES[SHAPE].server_gb, (cut.job,))]
