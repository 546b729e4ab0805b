#!/usr/bin/env python3
"""Writes each target's first inputs and its dictionary to fuzz/corpus, from the tests and the parsers' own words."""

import ast
import contextlib
import hashlib
import json
import re
import shlex
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))

import generated  # noqa: E402
import generated_cases  # noqa: E402

STRING = r'"(?:[^"\\]|\\.)*"'
LONGEST_WORD = 60


def read(*patterns: str) -> str:
    return "\n".join(path.read_text() for pattern in patterns for path in sorted(ROOT.glob(pattern)))


def strings(rust: str) -> Iterator[str]:
    for raw, plain in re.findall(rf"""r#"(.*?)"#|//[^\n]*|'\\?.'|({STRING})""", rust, re.DOTALL):
        with contextlib.suppress(ValueError):
            yield raw or json.loads(re.sub(r"\\\n\s*", "", plain))


def json_literals(rust: str) -> Iterator[Any]:
    """The value of each `json!`, with an earlier one in place of a variable that was bound to it."""
    bound: dict[str, str] = {}

    def as_json(token: re.Match[str]) -> str:
        is_json = token[0] in ("true", "false", "null") or token[0][0] in '"0123456789'
        return token[0] if is_json else "" if token[0] == "," else bound.get(token[0], '"a"')

    for start in re.finditer(r"(?:let (\w+) =\s*)?json!\(", rust):
        text = re.sub(rf"{STRING}|\d[\w.-]*|\w+|,(?=\s*[]}}])", as_json, rust[start.end() : start.end() + 3000])
        with contextlib.suppress(ValueError):
            value = json.JSONDecoder().raw_decode(text.lstrip())[0]
            bound[start[1]] = json.dumps(value)
            yield value


def join(*parts: Any) -> bytes:
    return b"\0".join((part if isinstance(part, str) else json.dumps(part)).encode() for part in parts)


def requests() -> Iterator[bytes]:
    chat: dict[str, Any] = {"messages": [{"role": "user", "content": "a"}]}
    response: dict[str, Any] = {"input": "a"}
    routes = [chat, {"prompt": "a"}, response, chat | {"max_tokens": 48}, response, chat, chat, {"tokens": [5, 6]}]
    fields = [value for value in json_literals(read("crates/server/tests/http/*.rs")) if isinstance(value, dict)]
    for item in [value for value in fields if "type" in value or "role" in value]:
        fields += [{"input": [item]}, {"messages": [item]}, {"messages": [{"role": "user", "content": [item]}]}]
        fields += [{"tools": [item]}]
    declared = set(re.findall(r"^    (?:pub )?(\w+): ", read("crates/server/src/api/**/*.rs"), re.MULTILINE))
    fields += [{name: value} for name in declared for value in (True, 1, "a")]
    # The device repeats the prompt's end, so these come back as calls.
    tools = [{"type": "function", "name": "f", "input_schema": {}, "function": {"name": "f"}}]
    for reply in filter(re.compile("<.*{|TOOL_CALLS.*{").search, strings(read("crates/text/src/tests/parsing.rs"))):
        said = [{"role": "user", "content": f"</think>{reply}"}]
        fields.append({"messages": said, "input": said, "tools": tools})
    for route, body in enumerate(routes):
        for index, more in enumerate(fields):
            yield join(f"{route}{index % 4}", body | {"stream": index % 3 == 0} | more)


def replies() -> Iterator[bytes]:
    (count,) = re.findall(r"const ALL: \[Self; (\d+)\]", read("crates/text/src/dialect/mod.rs"))
    # The last choice is no dialect.
    choices = range(int(count) + 1)
    for text in strings(read("crates/text/src/tests/parsing.rs")):
        yield from (bytes([dialect, switches, 0]) + text.encode() for dialect in choices for switches in (0, 3, 6))


def command_line() -> Iterator[bytes]:
    tree = ast.parse(read("tests/test_command_line.py"))
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    lines = texts + re.findall(r"octavo serve ([^`\n]*)", read("docs/*.md"))
    lines += [f"{flag} 1" for flag in flags()]
    for line in filter(re.compile(r"(^| )-").search, lines):
        with contextlib.suppress(ValueError):
            words = shlex.split(line)
            yield "\n".join(words).encode()
            yaml = "".join(f"\n{word.lstrip('-')}: " if word.startswith("-") else word for word in words)
            yield join("--config\nfile", yaml)
    yield from (join("--config\nfile", text) for text in texts if ":" in text)
    yield join("--generation-config\nfolder", {"temperature": 0.6, "top_k": 20})
    tuned = json.loads(read("configs/h100.json"))
    for name, choices in tuned["layers"].items():
        yield join("--tuned-config\nfile", tuned | {"layers": {name: choices[::6]}})


def flags() -> list[str]:
    own = re.findall(r"^    (?:pub\(crate\) )?(\w+): ", read("crates/octavo/src/flags/*.rs"), re.MULTILINE)
    theirs = re.findall(r'^    \("([\w-]+)", ', read("crates/octavo/src/flags/sglang.rs"), re.MULTILINE)
    return [f"--{name}" for name in own + theirs] + read("tests/vllm-*-flags.txt").split()


def checkpoints() -> Iterator[bytes]:
    small = {"vocab_size": 8, "num_hidden_layers": 1, "hidden_size": 16, "kv_lora_rank": 16, "q_lora_rank": 16}
    small |= {"first_k_dense_replace": 0, "n_routed_experts": 2, "n_group": 1, "topk_group": 1}
    small |= {"num_local_experts": 2, "num_experts_per_tok": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    for config, layout in generated_cases.CASES.values():
        model = generated.generate(config | {key: small[key] for key in small if config.get(key)}, layout)
        header = {name: {"dtype": tensor.dtype, "shape": tensor.shape} for name, tensor in model.tensors.items()}
        index = {"weight_map": dict.fromkeys(header, "model.safetensors")}
        # The layouts: one rank, two, two with whole experts, and one that drafts.
        yield from (join(spread, model.config, "", header) for spread in "@AEH")
        yield join("@", model.config, index, header)
    yield from (join("@", path.read_text()) for path in ROOT.glob("tests/models/*/config.json"))
    entry = json.dumps({"__metadata__": {}, "a": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    yield join("@", "", "", "") + struct.pack("<Q", len(entry)) + entry + bytes(4)


def node_messages() -> Iterator[bytes]:
    yield b"\x00octavo\0\0\x01v\x01\x02"
    # Ones make every list hold one item and every option a value.
    yield from (bytes([variant] + [1] * length) for variant in range(8) for length in range(100))


def write(target: str, inputs: Iterable[bytes], words: Iterable[str]) -> None:
    folder = ROOT / "fuzz/corpus" / target
    folder.mkdir(parents=True, exist_ok=True)
    for data in inputs:
        (folder / hashlib.sha1(data).hexdigest()).write_bytes(data)
    short = sorted({word.encode() for word in words if 0 < len(word.encode()) <= LONGEST_WORD})
    lines = ('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in short)
    folder.with_suffix(".dict").write_text("".join(lines))


def main() -> None:
    dialects = list(strings(read("crates/text/src/dialect/*.rs", "crates/text/src/parse/*.rs")))
    routes = read("crates/server/src/api/**/*.rs", "crates/server/src/request/*.rs", "crates/text/src/chat/*.rs")
    write("requests", requests(), [*dialects, *strings(routes), *re.findall(r"^ +(\w+): ", routes, re.MULTILINE)])
    write("replies", replies(), dialects)
    values = strings(read("crates/octavo/src/flags/*.rs"))
    write(
        "command_line", command_line(), [*(f"\n{flag}\n" for flag in flags()), *values, "&a ", "*a", "!!str ", "\n- "]
    )
    write("checkpoints", checkpoints(), [*strings(read("crates/model/**/*.rs")), "F4", "F6_E2M3", "F8_E4M3", "I64"])
    write("node_messages", node_messages(), ["octavo\0\0"])


if __name__ == "__main__":
    main()
