"""Holds measured speed to the figures that were recorded on the same kind of card."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .report import Line, Status, verdict

VERSION = 1
# One figure is up to 4% off the card's usual, so two, each taken once, are up to 8% apart.
GPU_BOUND = 0.08
# These also wait for the host's cores and memory, which differ more between machines with the same card.
HOST_BOUND = 0.3
# The share by which each figure may be worse than its record. First tokens under load and the p99 gap vary too much.
TOLERANCES = {
    "tpot_ms": GPU_BOUND,
    "output_tok_s": GPU_BOUND,
    "input_tok_s": GPU_BOUND,
    "cold_turn_ms": GPU_BOUND,
    "cached_turn_ms": HOST_BOUND,
    "short_turn_ms": HOST_BOUND,
    "copied_tok_s": HOST_BOUND,
    "host_turn_ms": HOST_BOUND,
    "longest_gap_ms": HOST_BOUND,
    "cold_start_s": HOST_BOUND,
    "warm_start_s": HOST_BOUND,
}


def slowdown(figure: str, measured: float, recorded: float) -> float:
    """How much longer the same work takes, as a share."""
    return (recorded / measured if figure.endswith("_tok_s") else measured / recorded) - 1


class SpeedGate:
    def __init__(self, file: Path, card: str, record: bool = False) -> None:
        """With `record`, each measurement is held to the old figures, and then takes their place in the file."""
        self.file = file
        self.card = card
        self.record = record
        self.stored: dict[str, Any] = (
            json.loads(file.read_text()) if file.exists() else {"version": VERSION, "cards": {}}
        )
        if self.stored["version"] != VERSION:
            raise ValueError(f"{file} has version {self.stored['version']}, and only {VERSION} can be read")

    def hold(self, name: str, measured: Mapping[str, float], gated: Sequence[str]) -> Line:
        """Shows all that was measured, and judges the `gated` figures that have a record."""
        records = self.stored["cards"].get(self.card, {}).get(name, {})
        slowdowns = {it: slowdown(it, measured[it], records[it]) for it in gated if it in records}
        if self.record:
            self.stored["cards"].setdefault(self.card, {})[name] = {figure: measured[figure] for figure in gated}
            self.file.write_text(json.dumps(self.stored, indent=2) + "\n")

        def describe(figure: str) -> str:
            text = f"{figure} {measured[figure]}"
            if figure not in slowdowns:
                return text
            return f"{text} (record {records[figure]}, time {slowdowns[figure]:+.1%}, limit {TOLERANCES[figure]:+.0%})"

        result = ", ".join(map(describe, measured))
        if not slowdowns:
            return Line(name, Status.SKIP, f"{result}; no record for {self.card}")
        return verdict(name, all(share <= TOLERANCES[figure] for figure, share in slowdowns.items()), result)
