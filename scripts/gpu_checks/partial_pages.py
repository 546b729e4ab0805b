"""A cached prefix that ends inside a page starts from a copy of it, and no bit of the answer may depend on that."""

import random
from functools import partial
from pathlib import Path

from . import checkpoints
from .offloading import probe
from .ranks import sharing
from .report import Line, verdict
from .rig import DEEPSEEK_MINI, DRAFTS, FP8_CACHE, MINI_GB, MODEST, Rig, metric
from .schedule import Job

# A hit ends on a quarter of a page. Where two ranks each keep half of one, this is in the second half.
SHARED_TOKENS, CACHED_TOKENS = 360, 352
CUTS = {"deepseek-v3-rank": [*sharing(2), "-dcp", "2"], "llama-3-8b": FP8_CACHE}


def same_bits(rig: Rig, model: Path, flags: list[str], name: str) -> list[Line]:
    shared = random.Random(0).choices(range(20, 250), k=SHARED_TOKENS)
    turn = shared + [17] * 10
    with rig.serve(name, model, [*MODEST, "--batch-invariant", *flags]) as url:
        probe(url, shared + [16] * 30)
        is_same = probe(url, turn) == probe(url, turn, cache_salt="its own")
        cached = metric(url, "vllm:prefix_cache_hits_total")
    result = f"{cached:.0f} of {SHARED_TOKENS} tokens were cached; {'the same' if is_same else 'other'} bits"
    return [verdict(name, is_same and cached == CACHED_TOKENS, result)]


def jobs(rig: Rig) -> list[Job]:
    jobs = [Job("part of a page, two drafts", partial(same_bits, rig, DEEPSEEK_MINI, DRAFTS), MINI_GB)]
    for shape, flags in CUTS.items():
        cut = checkpoints.cut(rig, shape)
        run = partial(same_bits, rig, cut.folder, flags)
        jobs.append(Job(f"part of a page, {shape} cut", run, checkpoints.SHAPES[shape].server_gb + MINI_GB, (cut.job,)))
    return jobs
