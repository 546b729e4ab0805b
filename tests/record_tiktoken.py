#!/usr/bin/env python3
"""Makes a small vocabulary in Kimi's format, and records tiktoken's tokens for seeded texts. Needs tiktoken.

record_tiktoken.py [TEXTS [FOLDER]]
"""

import base64
import json
import random
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import tiktoken

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = [f"{LEAD}{UPPER}*{LOWER}+{SUFFIX}", f"{LEAD}{UPPER}+{LOWER}*{SUFFIX}"]
PATTERN = "|".join(
    [r"\p{Han}+", *WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
)

# Each class of character that the pattern tells apart, and runs in which merges tie.
PIECES = [
    *"aaabeABÉéǅʰかاש\u0301山川々〇12٣½   \n\r\t\u00a0\u3000\x85\x1c.,<[🙂ſ",
    "'s",
    "'LL",
    "'Re",
    "aaa",
    "111",
    "\n\n",
]
NAMED = {0: ("[BOS]", True), 2: ("<|im_end|>", True), 11: ("<|tool_call_begin|>", False)}
MERGES = 400


def train(rng: random.Random) -> list[bytes]:
    """On text that the pattern has not cut, so that a wrong cut changes the tokens."""
    tokens = [bytes([byte]) for byte in rng.sample(range(256), 256)]
    parts = [bytes([byte]) for byte in "".join(rng.choices(PIECES, k=8000)).encode()]
    for _ in range(MERGES):
        left, right = next(pair for pair, _ in Counter(pairwise(parts)).most_common() if b"".join(pair) not in tokens)
        tokens.append(left + right)
        merged: list[bytes] = []
        for part in parts:
            merged.append(merged.pop() + part if part == right and merged[-1:] == [left] else part)
        parts = merged
    # No merge leads to the last, which is found only as a whole piece.
    return [*tokens, b"xyz"]


def main(texts: str = "150", folder: str = str(Path(__file__).parent / "models/tiktoken")) -> None:
    rng, out = random.Random(0), Path(folder)
    tokens = train(rng)
    named = {len(tokens) + place: {"content": text, "special": special} for place, (text, special) in NAMED.items()}
    special = {f"<|reserved_token_{len(tokens) + 1}|>": len(tokens) + 1}
    special |= {text: len(tokens) + place for place, (text, _) in NAMED.items()}
    ranks = {token: rank for rank, token in enumerate(tokens)}
    encoding = tiktoken.Encoding("generated", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)

    out.mkdir(exist_ok=True)
    (out / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), r) for t, r in ranks.items()))
    config = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "added_tokens_decoder": named}
    (out / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
    with (out / "texts.jsonl").open("w") as lines:
        for _ in range(int(texts)):
            text = "".join(rng.choices([*PIECES * 4, *special, "xyz"], k=rng.randrange(50)))
            print(json.dumps({"text": text, "tokens": encoding.encode(text, allowed_special="all")}), file=lines)


if __name__ == "__main__":
    main(*sys.argv[1:])
