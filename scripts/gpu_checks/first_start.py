"""A first start must pass over kernels that a development build makes slow or wrong on purpose."""

import json
import re
import tempfile
from functools import partial
from pathlib import Path

from . import checkpoints
from .breakages import development
from .report import Line, verdict
from .rig import MODEST, Rig
from .schedule import ALONE, Job

# The built-in configs have every GEMM of this but its experts, whose large batches are fastest on `deepgemm`.
SHAPE = "deepseek-v3-rank"
UNTUNED = ["--layers", "2", "--set", json.dumps({"n_routed_experts": 32, "first_k_dense_replace": 1})]
FLAGS = [*MODEST, "--max-num-batched-tokens", "1024", "--tune-seconds", "20"]
NO_FAULT = "none"


def experts_winners(rig: Rig, model: Path, cache: Path, fault: str, name: str) -> dict[int, str]:
    """The back end that a first start stores for each batch size. Only its compiled kernels stay in `cache`."""
    under = ["env", f"OCTAVO_CACHE_DIR={cache}", f"OCTAVO_BREAK={fault}"]
    with rig.start(name, model, FLAGS, under) as server:
        rig.wait_until(name, server, lambda: any(cache.glob("tuned/*.json")))
    [stored] = cache.glob("tuned/*.json")
    layers = json.loads(stored.read_text())["layers"]
    stored.unlink()
    return {it["tokens"]: it["backend"] for key, entries in layers.items() if "experts" in key for it in entries}


def passed_over(rig: Rig, model: Path, name: str) -> list[Line]:
    """Where a sound `deepgemm` wins, another back end must win in the place of a broken one."""
    rig = development(rig)
    with tempfile.TemporaryDirectory() as cache:
        sound, slow, wrong = (
            experts_winners(rig, model, Path(cache), fault, f"{name} {fault}") for fault in (NO_FAULT, "slow", "scale")
        )

    def judge(fault: str, winners: dict[int, str], has_right_cause: bool) -> Line:
        in_its_place = {tokens: winners[tokens] for tokens in winners if sound.get(tokens) == "deepgemm"}
        passed = bool(in_its_place) and "deepgemm" not in winners.values() and has_right_cause
        return verdict(f"{name}, {fault}", passed, f"by batch size, deepgemm gave way to {in_its_place}")

    def is_found_wrong(fault: str) -> bool:
        return bool(re.search(r"passing over deepgemm .*% from the reference", rig.server_log(f"{name} {fault}")))

    return [judge("slow", slow, not is_found_wrong("slow")), judge("scale", wrong, is_found_wrong("scale"))]


def jobs(rig: Rig) -> list[Job]:
    model = checkpoints.random_weights(rig, SHAPE, rig.work / f"{SHAPE}-untuned", UNTUNED, workers=1)
    return [Job("a first start", partial(passed_over, rig, model.folder), ALONE, (model.job,))]
