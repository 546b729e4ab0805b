"""What transformers gave for one checkpoint, and the limits that follow from it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .fingerprint import fingerprint

# Rounding in another order gives another error of the same size, and 16-bit arithmetic adds a little.
MARGIN = 1.25
# The summary's keys for the errors that rounding alone causes, by set of prompts.
ACTIVATIONS = "activations"
ACTIVATIONS_AND_KV = "activations_and_kv"


@dataclass(frozen=True)
class Recording:
    """`STEM.SET.jsonl` holds the log-probabilities of a set of prompts, and `STEM.json` a summary."""

    stem: Path

    def logprobs(self, prompts: str) -> Path:
        return Path(f"{self.stem}.{prompts}.jsonl")

    def summary(self) -> dict[str, Any]:
        file = Path(f"{self.stem}.json")
        return dict(json.loads(file.read_text())) if file.exists() else {}

    def write_summary(self, checkpoint: Path, errors: dict[str, Any]) -> None:
        summary = errors | {"checkpoint": fingerprint(checkpoint)}
        Path(f"{self.stem}.json").write_text(json.dumps(summary, indent=2) + "\n")

    def is_of(self, checkpoint: Path) -> bool:
        return self.summary().get("checkpoint") == fingerprint(checkpoint)

    def limit(self, rounding: str, prompts: str) -> float:
        return float(round(MARGIN * self.summary()[rounding][prompts], 4))
