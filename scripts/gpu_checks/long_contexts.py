"""Speed at an agent's lengths of context, which `load.py` has no case for."""

import json
import random
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from .rig import PATIENCE_S

CONTEXT = ["--max-model-len", "131072"]
HISTORY_TOKENS = 60_000
LONG_PROMPT_TOKENS = 128_000
TURNS = 5


def random_tokens(count: int) -> list[int]:
    return random.choices(range(16, 16_000), k=count)


def request(url: str, prompt: list[int], **fields: object) -> urllib.request.Request:
    body = json.dumps({"prompt": prompt, "ignore_eos": True} | fields).encode()
    return urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})


def first_token_ms(url: str, prompt: list[int]) -> float:
    """From before the client spells the prompt as JSON, as in `load.py`."""
    began = time.monotonic()
    with urllib.request.urlopen(request(url, prompt, max_tokens=1), timeout=PATIENCE_S) as reply:
        reply.read()
    return round(1e3 * (time.monotonic() - began), 1)


def turns(url: str) -> dict[str, float]:
    """The first token of 500 new ones after a new history, then of 500 and of 20 after the same one, now cached."""
    history = random_tokens(HISTORY_TOKENS)

    def turn(new_tokens: int) -> float:
        return first_token_ms(url, history + random_tokens(new_tokens))

    return {
        "cold_turn_ms": turn(500),
        "cached_turn_ms": statistics.median(turn(500) for _ in range(TURNS)),
        "short_turn_ms": statistics.median(turn(20) for _ in range(TURNS)),
    }


def stream_beside_long_prompt(url: str) -> dict[str, float]:
    """What a long prompt and a stream cost each other."""
    alone_ms = first_token_ms(url, random_tokens(LONG_PROMPT_TOKENS))
    with urllib.request.urlopen(request(url, random_tokens(100), max_tokens=100_000, stream=True)) as stream:
        chunks = (time.monotonic() for line in stream if line.startswith(b"data: {"))
        times = [next(chunks) for _ in range(20)]
        with ThreadPoolExecutor(1) as pool:
            beside_ms = pool.submit(first_token_ms, url, random_tokens(LONG_PROMPT_TOKENS))
            while not beside_ms.done():
                times.append(next(chunks))
    longest_gap_ms = round(1e3 * max(later - earlier for earlier, later in pairwise(times)), 1)
    return {"alone_ms": alone_ms, "beside_stream_ms": beside_ms.result(), "longest_gap_ms": longest_gap_ms}
