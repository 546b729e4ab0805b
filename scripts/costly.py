"""Requests that would cost a server far more than they cost to send. flood.py and soak.py send them."""

import http.client
import json
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
BODY_BYTES = 32_000_000
PAUSE_S = 1
QUESTION = {"role": "user", "content": "a"}


def connect(port: int) -> "closing[http.client.HTTPConnection]":
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300))


@dataclass
class Costly:
    path: str
    # A body, or its JSON.
    make: Callable[[], dict[str, Any] | str]
    # The status that it gets when alone, and words of that reply. In a crowd it may get a 429 instead.
    status: int
    words: str
    client: Literal["plain", "leaves", "pauses", "reads slowly", "asks first"] = "plain"

    @cached_property
    def body(self) -> bytes:
        body = self.make()
        return (body if isinstance(body, str) else json.dumps(body)).encode()

    @property
    def pause_s(self) -> float:
        """The time that the client itself takes."""
        return PAUSE_S if self.client in ("pauses", "reads slowly") else 0

    def send(self, port: int) -> str:
        """What became of it; it starts with FAILED if that was wrong."""
        try:
            with connect(port) as connection:
                self.write(connection)
                if self.client == "leaves":
                    time.sleep(0.1)
                    return "dropped"
                reply, text = connection.getresponse(), b""
                for _ in range(10 if self.client == "reads slowly" else 0):
                    text += reply.read(1000)
                    time.sleep(PAUSE_S / 10)
                text += reply.read()
        except (OSError, http.client.HTTPException) as error:
            return f"FAILED: {error!r}"
        if reply.status == 429 or (reply.status == self.status and self.words.encode() in text[-2000:]):
            return "answered" if reply.status == 200 else "refused"
        return f"FAILED: {reply.status}: {text[-200:]!r}"

    def write(self, connection: http.client.HTTPConnection) -> None:
        connection.putrequest("POST", self.path)
        connection.putheader("Content-Type", "application/json")
        if self.client == "asks first":
            connection.putheader("Content-Length", str(10**10))
            connection.putheader("Expect", "100-continue")
            connection.endheaders()
            return
        connection.putheader("Content-Length", str(len(self.body)))
        connection.endheaders()
        connection.send(memoryview(self.body)[:-1])
        time.sleep(PAUSE_S if self.client == "pauses" else 0)
        connection.send(self.body[-1:])


def text(**fields: Any) -> dict[str, Any]:
    return {"prompt": "a", "max_tokens": 1} | fields


def filled(body: dict[str, Any], item: str) -> str:
    """The body's JSON, with the largest list of `item` that fits in place of "FILL"."""
    return json.dumps(body).replace('"FILL"', "[" + ",".join([item] * (BODY_BYTES // (len(item) + 1))) + "]")


def patterns() -> dict[str, Any]:
    return text(guided_json={"patternProperties": {f"^k{index}_": {"type": "null"} for index in range(1000)}})


def echo(size: int, n: int) -> dict[str, Any]:
    messages = [QUESTION, {"role": "assistant", "content": "oak " * (size // 4)}]
    return {"messages": messages, "echo": True, "n": n, "max_tokens": 1, "truncate_prompt_tokens": 8}


# For a mini model with a context of at most 32,768 tokens, and the default limits.
INPUTS = {
    "regex of 45,000 a?": Costly(TEXT, lambda: text(guided_regex="a?" * 45_000), 400, "--max-grammar-"),
    "the same, met mid-reply": Costly(
        TEXT, lambda: text(guided_regex="[0-9]{20}x(" + "a?" * 45_000 + ")*", max_tokens=40), 400, "--max-grammar-"
    ),
    "1,000 patternProperties": Costly(TEXT, patterns, 400, "--max-grammar-"),
    "the same, abandoned": Costly(TEXT, patterns, 400, "", "leaves"),
    "250 kB prompt": Costly(TEXT, lambda: text(prompt="oak " * 62_500), 400, "maximum context length"),
    "the same, truncated": Costly(TEXT, lambda: text(prompt="oak " * 62_500, truncate_prompt_tokens=8), 200, "usage"),
    "8 MB prompt": Costly(TEXT, lambda: text(prompt="oak " * 2_000_000), 400, "maximum context length"),
    "unfinished 32 MB upload": Costly(TEXT, lambda: json.dumps(text()) + " " * BODY_BYTES, 200, "usage", "pauses"),
    "32 MB of documents": Costly(
        CHAT, lambda: filled({"messages": [QUESTION], "documents": "FILL"}, "[0]"), 400, "--max-prepare-bytes"
    ),
    "32 MB of prompts": Costly(TEXT, lambda: filled(text(prompt="FILL"), "[5]"), 400, "--max-prepare-bytes"),
    "32 MB of guided_json": Costly(TEXT, lambda: filled(text(guided_json={"enum": "FILL"}), "[0]"), 400, "--max-"),
    "echo of 2 MB, n: 1024": Costly(CHAT, lambda: echo(2_000_000, 1024), 400, "--max-body-bytes"),
    "10 MB reply, slow reader": Costly(CHAT, lambda: echo(500_000, 20), 200, "usage", "reads slowly"),
    "10 GB with Expect": Costly(TEXT, dict, 413, "--max-body-bytes", "asks first"),
    "n: 1025": Costly(TEXT, lambda: text(n=1025), 400, "--max-choices"),
}
