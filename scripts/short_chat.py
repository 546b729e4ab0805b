#!/usr/bin/env python3
"""Runs the first clients of `load.py`'s case `chat`, and prints their median ms a token.

The whole case takes 13 s however fast the model is, and `load.py` rounds a fast model's figure by up to 1%.
"""

import argparse
import json
import statistics
import sys
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/yardstick"))
import load

WARM_UP_TOKENS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--clients", type=int, required=True)
    parser.add_argument("--text", type=Path, required=True, help="a logprobs.jsonl, from whose prompts these are cut")
    args = parser.parse_args()
    text = [token for line in args.text.read_text().splitlines() for token in json.loads(line)["prompt"]]
    case = replace(load.CASES["chat"], clients=args.clients)
    clients = load.make_clients(case, text)
    warm_up = [replace(client, delay_s=0, lengths=[(case.prompt_tokens, WARM_UP_TOKENS)]) for client in clients]
    load.run_all(args.url, case.fields, warm_up)
    runs = load.run_all(args.url, case.fields, clients)
    seconds = statistics.median((run.times[-1] - run.times[1]) / (run.output_tokens - 1) for run in runs)
    print(round(1e3 * seconds, 4))


if __name__ == "__main__":
    main()
