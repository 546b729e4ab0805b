#!/usr/bin/env python3
"""Records what `check_gpu.py` holds a checkpoint to: transformers' log-probabilities, and what rounding alone costs.

It scores several sets of prompts on one load of the model. Needs torch and transformers.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

from gpu_checks.recording import ACTIVATIONS, ACTIVATIONS_AND_KV, Recording

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/yardstick"))
from reference import LENGTHS, load_model, random_prompts, read_prompts, record, rounding_error  # noqa: E402
from rounding import read_kv_scales  # noqa: E402

RANDOM_LENGTHS = {"short": LENGTHS, "long": [8192]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("stem", type=Path, help="writes STEM.json, and STEM.SET.jsonl for each set")
    parser.add_argument("--sets", nargs="+", choices=RANDOM_LENGTHS, default=list(RANDOM_LENGTHS))
    parser.add_argument("--keep-prompts", action="store_true", help="score those in STEM.SET.jsonl, not random ones")
    parser.add_argument("--fp8-kv", action="store_true", help="also record the error with an FP8 KV cache")
    args = parser.parse_args()
    recording = Recording(args.stem)
    args.stem.parent.mkdir(parents=True, exist_ok=True)
    # A run that is cut short must not leave new log-probabilities under the old summary.
    Path(f"{args.stem}.json").unlink(missing_ok=True)
    model = load_model(args.folder)
    errors: dict[str, dict[str, float]] = defaultdict(dict)
    for name in args.sets:
        file = recording.logprobs(name)
        prompts = (
            read_prompts(file) if args.keep_prompts else random_prompts(model.config.vocab_size, RANDOM_LENGTHS[name])
        )
        cases = record(model, prompts, file)
        errors[ACTIVATIONS][name] = round(rounding_error(model, cases), 4)
        if args.fp8_kv:
            errors[ACTIVATIONS_AND_KV][name] = round(rounding_error(model, cases, read_kv_scales(args.folder)), 4)
    recording.write_summary(args.folder, errors)
    print(dict(errors))


if __name__ == "__main__":
    main()
