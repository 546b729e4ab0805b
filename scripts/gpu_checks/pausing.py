"""A long prompt beside a stream is paused between layers, and no bit of its answer may depend on that."""

import random
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from . import checkpoints
from .long_contexts import request
from .ranks import sharing
from .report import Line, verdict
from .rig import MODEST, PATIENCE_S, Rig, complete, metric
from .schedule import Job

SHAPE = "deepseek-v3-rank"
# Long enough for half a step of it to be too slow for one step, in a cut of five layers.
PROMPT_TOKENS = 48_000
CONTEXT_TOKENS = 65_536
FLAGS = [*MODEST, "--max-model-len", str(CONTEXT_TOKENS), "--batch-invariant", "--no-enable-prefix-caching"]


def answer(url: str) -> Any:
    prompt = random.Random(0).choices(range(16, 16_000), k=PROMPT_TOKENS)
    return complete(url, prompt, max_tokens=8, logprobs=5, ignore_eos=True)["choices"]


def answer_beside_stream(url: str) -> Any:
    endless = request(url, [16, 17, 18], max_tokens=CONTEXT_TOKENS - 3, stream=True)
    with urllib.request.urlopen(endless, timeout=PATIENCE_S) as stream, ThreadPoolExecutor(1) as pool:
        stream.readline()
        reply = pool.submit(answer, url)
        while not reply.done() and stream.readline():
            pass
        return reply.result()


def jobs(rig: Rig) -> list[Job]:
    cut = checkpoints.cut(rig, SHAPE)

    def run(flags: list[str], name: str) -> list[Line]:
        with rig.serve(name, cut.folder, FLAGS + flags) as url:
            is_same = answer(url) == answer_beside_stream(url)
            pauses = metric(url, "octavo_steps_paused_total")
        result = f"{pauses:.0f} pauses; {'the same' if is_same else 'other'} tokens and log-probabilities"
        return [verdict(name, is_same and pauses > 0, result)]

    gpu_gb = checkpoints.SHAPES[SHAPE].server_gb
    with_drafts = [*sharing(2), "--speculative-config", '{"method": "suffix"}']
    return [
        Job("invariance, a paused prompt", partial(run, []), gpu_gb, (cut.job,)),
        Job("invariance, a paused prompt on two ranks, with drafts", partial(run, with_drafts), 2 * gpu_gb, (cut.job,)),
    ]
