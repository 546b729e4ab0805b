"""Checkpoints that are written once, for all the jobs that need them, and deleted after the last."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .report import Line, Status
from .rig import YARDSTICK, Rig
from .schedule import ALONE, Job


@dataclass(frozen=True)
class Shape:
    """Sizes are in GB."""

    whole_gb: float
    cut_flags: list[str]
    # The GPU memory of the cut's server under the MODEST flags, and of transformers in f32.
    server_gb: float
    reference_gb: float
    # What `make_checkpoint.py` takes in place of the shape's name.
    variant_of: tuple[str, ...] = ()


# Narrow enough for all 61 layers to fit eight ranks on one card. Only its long prompt is recorded.
DEEP = "deepseek-v3-deep"
NARROW = {
    "hidden_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 256,
    "intermediate_size": 1024,
    "moe_intermediate_size": 256,
    "n_routed_experts": 32,
    "vocab_size": 16384,
}
SHAPES = {
    "deepseek-v3-rank": Shape(43, ["--layers", "5", "--sharp"], 9, 22),
    "deepseek-v3-wide": Shape(40, ["--layers", "4", "--sharp", "--set", '{"n_routed_experts": 32}'], 18, 45),
    DEEP: Shape(1.2, ["--layers", "61", "--set", json.dumps(NARROW)], 5, 14, ("deepseek-v3-wide",)),
    "mixtral-8x7b": Shape(47, ["--layers", "2", "--sharp"], 8, 34),
    "llama-3-8b": Shape(9.1, ["--layers", "2", "--sharp"], 8.5, 26),
    "granite-1b": Shape(2.7, [], 6.5, 22),
    "gpt-oss-120b": Shape(66, ["--layers", "2", "--sharp", "--set", '{"num_local_experts": 32}'], 9, 36),
    "qwen3-30b-a3b": Shape(32, ["--layers", "3", "--sharp"], 9, 28),
    "deepseek-v3-rank-nvfp4": Shape(
        26, ["--layers", "5", "--sharp"], 9, 22, ("deepseek-v3-rank", "--experts", "nvfp4")
    ),
    "deepseek-v32-dp-rank": Shape(20, ["--layers", "2", "--sharp", "--set", '{"first_k_dense_replace": 1}'], 12, 70),
    "glm-5-rank": Shape(40, ["--layers", "5", "--sharp"], 9, 40),
    "deepseek-v4-flash": Shape(42, ["--layers", "4", "--sharp", "--set", '{"n_routed_experts": 32}'], 9, 42),
}
# A draft layer goes unread without its flag, so one checkpoint serves the runs with and without.
DRAFT_LAYER = {"deepseek-v3-rank": ["--set", '{"num_nextn_predict_layers": 1}']}
# The cold-disk check reads this one.
ON_DISK = "llama-3-8b"
# The GPU memory of one of make_checkpoint.py's workers: a CUDA context and a layer.
WORKER_GB = 2.5


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    job: Job


def written(folder: Path, write: Callable[[str, Path], object], gpu_gb: float) -> Checkpoint:
    """`write` takes the job's name and a path. A folder that is there already is used and left alone."""
    was_there = folder.exists()

    def run(name: str) -> list[Line]:
        if was_there:
            return [Line(name, Status.NOTE, f"found in {folder.parent}")]
        # Only a whole checkpoint takes the name, since the next run would trust it.
        with tempfile.TemporaryDirectory(dir=folder.parent) as unfinished:
            write(name, Path(unfinished) / folder.name)
            (Path(unfinished) / folder.name).rename(folder)
        return [Line(name, Status.NOTE, f"written to {folder.parent}")]

    def clean_up() -> None:
        if not was_there:
            shutil.rmtree(folder, ignore_errors=True)

    return Checkpoint(folder, Job(f"checkpoint {folder.name}", run, 0 if was_there else gpu_gb, clean_up=clean_up))


def make_checkpoint(rig: Rig, name: str, shape: str, path: Path, *flags: object) -> None:
    variant_of = SHAPES[shape].variant_of if shape in SHAPES else ()
    rig.run_script(name, YARDSTICK / "make_checkpoint.py", *(variant_of or [shape]), path, *flags)


def random_weights(rig: Rig, shape: str, folder: Path, flags: Sequence[str] = (), workers: int = 3) -> Checkpoint:
    def write(name: str, path: Path) -> None:
        make_checkpoint(rig, name, shape, path, *flags, "--workers", workers)

    # The first worker also holds the embeddings in f32.
    return written(folder, write, (workers + 1) * WORKER_GB)


def cut(rig: Rig, shape: str) -> Checkpoint:
    """A few layers of a shape with sharp attention, which transformers can hold in f32."""
    return random_weights(rig, shape, rig.work / f"{shape}-cut", SHAPES[shape].cut_flags)


def whole(rig: Rig, shape: str, early: bool) -> Checkpoint:
    """A shape at full size, in memory if there is room. That holds only one, so only one is written `early`."""
    folder = rig.work / shape
    in_memory = rig.memory / f"octavo-{shape}"
    has_room = rig.memory.is_dir() and shutil.disk_usage(rig.memory).free > SHAPES[shape].whole_gb * 1e9
    if shape != ON_DISK and not folder.exists() and (has_room or in_memory.exists()):
        folder = in_memory

    def write(name: str, path: Path) -> None:
        make_checkpoint(rig, name, shape, path, *DRAFT_LAYER.get(shape, []))
        # Otherwise the kernel writes it out while a server is being timed.
        os.sync()

    return written(folder, write, 8 * WORKER_GB if early or shape == ON_DISK else ALONE)
