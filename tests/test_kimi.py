"""The mini DeepSeek, rewritten as Kimi-K2 is published: with `tiktoken.model`, and Kimi's names for its markers."""

import base64
import json
import struct

import numpy as np
from generated import Tensor, write_shard

# In the order of the mini DeepSeek's first ids.
MARKERS = ["[BOS]", "<|im_end|>", "<|im_user|>", "<|im_assistant|>", "<think>", "</think>"]
MARKERS += ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>", "<|tool_call_end|>"]
MARKERS += ["<|tool_call_argument_begin|>", "<|im_system|>", "<|im_middle|>"]


def token_bytes(spelling):
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return bytes(ord(letter) if ord(letter) < 256 else hidden[ord(letter) - 256] for letter in spelling)


def write_as_kimi(source, folder):
    """tiktoken's markers follow its ranks, so the rows of the embeddings and of the head move too."""
    vocabulary = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    spellings = sorted(vocabulary, key=vocabulary.get)
    markers, words = spellings[: len(MARKERS)], spellings[len(MARKERS) :]
    lines = [b"%s %d\n" % (base64.b64encode(token_bytes(word)), rank) for rank, word in enumerate(words)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))

    template = json.loads((source / "tokenizer_config.json").read_text())["chat_template"]
    for old, new in zip(markers, MARKERS, strict=True):
        template = template.replace(old, new)
    (folder / "chat_template.jinja").write_text(template)
    named = {len(words) + place: {"content": text, "special": place < 2} for place, text in enumerate(MARKERS)}
    settings = {"tokenizer_class": "TikTokenTokenizer", "bos_token": MARKERS[0], "eos_token": MARKERS[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"added_tokens_decoder": named}))
    changes = {"model_type": "kimi_k2", "bos_token_id": len(words), "eos_token_id": len(words) + 1}
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | changes))

    file = (source / "model.safetensors").read_bytes()
    start = 8 + struct.unpack("<Q", file[:8])[0]
    tensors = {}
    for name, entry in json.loads(file[8:start]).items():
        if name == "__metadata__":
            continue
        data = file[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
        if name.endswith(("embed_tokens.weight", "head.weight")):
            rows = np.frombuffer(data, "u1").reshape(entry["shape"][0], -1).copy()
            rows[: len(spellings)] = np.roll(rows[: len(spellings)], -len(MARKERS), axis=0)
            data = rows.tobytes()
        tensors[name] = Tensor(entry["dtype"], tuple(entry["shape"]), data)
    write_shard(folder / "model.safetensors", tensors)
    return folder


def test_a_kimi_checkpoint_is_downloaded_and_served_with_no_flag(launch, hub, deepseek_mini, tmp_path_factory):
    folder = write_as_kimi(deepseek_mini, tmp_path_factory.mktemp("kimi"))
    hub.publish("owner/kimi", folder, {"tokenization_kimi.py": b""})
    server = launch("owner/kimi", env=hub.env)
    assert set(hub.downloads) == {path.name for path in folder.iterdir()}

    cases = [json.loads(line) for line in (deepseek_mini / "chats.jsonl").read_text().splitlines()]
    with_tools = [case for case in cases if "tools" in case]
    for case in cases[:2] + with_tools[:2]:
        body = {"messages": case["messages"], "tools": case.get("tools"), "temperature": 0, "max_tokens": 200}
        reply = server.post("/v1/chat/completions", body)
        message = reply["choices"][0]["message"]
        calls = [call["function"] for call in message.get("tool_calls", [])]
        assert case["reply"] == {
            "content": (message["content"] or "").strip(),
            "reasoning": message["reasoning"].strip(),
            "tool_calls": [call | {"arguments": json.loads(call["arguments"])} for call in calls],
            "prompt_tokens": reply["usage"]["prompt_tokens"],
        }

    question, call, result = with_tools[1]["messages"]
    body |= {"messages": [question, call, result, {"role": "assistant", "content": "Mild."}, question]}
    calls = server.post("/v1/chat/completions", body)["choices"][0]["message"]["tool_calls"]
    assert [call["id"] for call in calls] == ["functions.get_weather:1"]
