"""Writes sums.jsonl, the data of the two lm_eval tasks beside this file: sums as the mini models learned them."""

import json
import random
import sys
from pathlib import Path

NAMES = ["Ada", "Bo", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana"]
THINGS = ["apples", "books", "coins", "marbles", "shells", "stamps"]


def problem(rng: random.Random) -> dict[str, object]:
    name, things, a, b = rng.choice(NAMES), rng.choice(THINGS), rng.randrange(100, 1000), rng.randrange(100, 1000)
    question = f"{name} has {a} {things} and gets {b} more. How many {things} does {name} have?"
    numbers = [a, *rng.sample([other for other in range(100, 1000) if other != a], 3)]
    rng.shuffle(numbers)
    return {
        "question": question,
        "answer": f"{name} has {a + b} {things}.\n#### {a + b}",
        "choices": [f"{number} {things}" for number in numbers],
        "label": numbers.index(a),
    }


if __name__ == "__main__":
    rng = random.Random(0)
    Path(sys.argv[1], "sums.jsonl").write_text("".join(json.dumps(problem(rng)) + "\n" for _ in range(24)))
