"""Makes sure that a checkpoint has recordings of its own, before any server is held to them."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import checkpoints
from .checkpoints import DEEP, SHAPES, Checkpoint
from .recording import ACTIVATIONS, ACTIVATIONS_AND_KV, Recording
from .report import Line, Status, last_line
from .rig import ROOT, YARDSTICK, Rig
from .schedule import Job

SETS = ("short", "long")
FP8_CACHE_CUTS = ("deepseek-v3-rank", "llama-3-8b")
# Its weights are bf16, so nothing is rounded to FP8.
FIXED_LIMITS = {"granite-1b": 0.05}


@dataclass(frozen=True)
class Reference:
    """A checkpoint with its recording, both of which are there once the job has run."""

    folder: Path
    recording: Recording
    job: Job
    fixed_limit: float | None = None

    def limit(self, prompts: str, rounding: str = ACTIVATIONS) -> float:
        return self.fixed_limit or self.recording.limit(rounding, prompts)

    def check(self, rig: Rig, name: str, url: str, prompts: str, rounding: str = ACTIVATIONS) -> Line:
        return rig.check(f"{name}, {prompts}", url, self.recording.logprobs(prompts), self.limit(prompts, rounding))


def recorded(rig: Rig, checkpoint: Checkpoint, recording: Recording, flags: Sequence[str], gpu_gb: float) -> Job:
    """`flags` are those of `record_reference.py`, which runs unless the recording is of these very weights."""
    rounding = ACTIVATIONS_AND_KV if "--fp8-kv" in flags else ACTIVATIONS

    def record(name: str) -> list[Line]:
        if rounding in recording.summary() and recording.is_of(checkpoint.folder):
            return []
        output = rig.run_script(name, ROOT / "scripts/record_reference.py", checkpoint.folder, recording.stem, *flags)
        return [Line(name, Status.NOTE, f"{recording.stem}.* were missing or stale; recorded {last_line(output)}")]

    # A recording that is there is nearly always good. If it is stale and the card is full, the job runs again alone.
    claim = 0 if rounding in recording.summary() else gpu_gb
    return Job(f"reference {checkpoint.folder.name}", record, claim, (checkpoint.job,))


def cut(rig: Rig, shape: str) -> Reference:
    checkpoint = checkpoints.cut(rig, shape)
    # Another release of torch may draw other weights, so each keeps its own recordings.
    release = importlib.metadata.version("torch").partition("+")[0]
    recording = Recording(rig.references / f"torch-{release}" / shape)
    flags = ["--fp8-kv"] if shape in FP8_CACHE_CUTS else ["--sets", "long"] if shape == DEEP else []
    job = recorded(rig, checkpoint, recording, flags, SHAPES[shape].reference_gb)
    return Reference(checkpoint.folder, recording, job, FIXED_LIMITS.get(shape))


def mini_fp8_cache_limit(model: Path) -> float:
    recording = Recording(YARDSTICK / "minis" / model.name)
    if not recording.is_of(model):
        raise RuntimeError(f"{recording.stem}.json is of other weights; {YARDSTICK}/README.md says how to record it")
    return recording.limit(ACTIVATIONS_AND_KV, "short")
