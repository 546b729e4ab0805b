"""The FP8 KV cache on the mini models, with and without a checkpoint's KV scales."""

import re
from functools import partial
from pathlib import Path

from .checkpoints import written
from .references import mini_fp8_cache_limit
from .report import Line, verdict
from .rig import FP8_CACHE, MINI_GB, MINIS, MIXTRAL_MINI, MODEST, YARDSTICK, Rig
from .schedule import Job


def within_limit(rig: Rig, model: Path, folder: Path, name: str) -> list[Line]:
    """`folder` holds a checkpoint with the function of `model`."""
    limit = mini_fp8_cache_limit(model)
    with rig.serve(name, folder, MODEST + FP8_CACHE) as url:
        return [rig.check_mini(name, url, model, limit)]


def over_limit(rig: Rig, model: Path, folder: Path, name: str) -> list[Line]:
    limit = mini_fp8_cache_limit(model)
    with rig.serve(name, folder, MODEST + FP8_CACHE) as url:
        result = rig.check(name, url, model / "logprobs.jsonl", limit).result
    error = re.search(r"error ([\d.]+)", result)
    return [verdict(name, error is not None and float(error[1]) > limit, f"{result}, which it must exceed")]


def jobs(rig: Rig) -> list[Job]:
    """The rescaled model is right only if its KV scales are read, as the run without them shows."""

    def rescale(flags: list[str], name: str, path: Path) -> None:
        rig.run_script(name, YARDSTICK / "rescale_kv.py", MIXTRAL_MINI, path, *flags)

    scaled = written(rig.work / "mixtral-mini-kv-scales", partial(rescale, []), 0)
    unscaled = written(rig.work / "mixtral-mini-no-kv-scales", partial(rescale, ["--omit-scales"]), 0)
    name = f"{MIXTRAL_MINI.name}, FP8 cache"
    return [
        *(Job(f"{model.name}, FP8 cache", partial(within_limit, rig, model, model), MINI_GB) for model in MINIS),
        Job(f"{name}, KV scales", partial(within_limit, rig, MIXTRAL_MINI, scaled.folder), MINI_GB, (scaled.job,)),
        Job(
            f"{name}, scales left out",
            partial(over_limit, rig, MIXTRAL_MINI, unscaled.folder),
            MINI_GB,
            (unscaled.job,),
        ),
    ]
