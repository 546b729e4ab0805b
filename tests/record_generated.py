#!/usr/bin/env python3
"""Records transformers' f32 log-probabilities for the named cases of generated_cases.py, or for all of them.

Needs torch and transformers 5; version 4 routes DeepSeek's negative scores differently.
"""

import dataclasses
import json
import random
import sys
import tempfile
from pathlib import Path

from generated import MODELS, generate
from generated_cases import CASES

sys.path.append(str(Path(__file__).parent / "yardstick"))
from reference import load_model, score  # noqa: E402

LENGTHS = (2, 33, 200)
# Past two of its longest runs, since the first one's entry is not rotated.
OWN_LENGTHS = {"deepseek-v4": (2, 33, 300)}


def record(name: str) -> None:
    config, layout = CASES[name]
    if layout.scale_name == "weight_scale" and layout.strategy == "block":
        # The reference knows a grid of scales by this name alone.
        layout = dataclasses.replace(layout, scale_name="weight_scale_inv")
    layout = dataclasses.replace(layout, in_kimi_k25=False)
    with tempfile.TemporaryDirectory() as folder:
        model = load_model(generate(config, layout).write(Path(folder)))
    rng = random.Random(0)
    with (MODELS / "generated" / f"{name}.jsonl").open("w") as out:
        for length in OWN_LENGTHS.get(name, LENGTHS):
            # The last token is the one that an uneven cut of the vocabulary would lose.
            prompt = [*rng.choices(range(config["vocab_size"]), k=length - 1), config["vocab_size"] - 1]
            print(json.dumps({"prompt": prompt, "logprobs": score(model, prompt)}), file=out)


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        record(case)
