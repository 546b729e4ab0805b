#!/usr/bin/env python3
"""Records how transformers renders some conversations with the published templates beside the repository.

The templates are other people's text, so only a digest of each prompt is kept, or null where rendering fails.
"""

import json
from pathlib import Path
from typing import Any
from unittest.mock import patch

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
FAMILIES = ("GLM", "Kimi", "MiniMax", "Qwen3", "gpt-oss")

PROPERTIES = {
    "city": {"type": "string", "description": ' A name, such as "Zürich" <🙂>. '},
    "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
    "days": {"type": "integer", "minimum": 1, "maximum": 1e16, "default": 3},
    "exact": {"type": "boolean", "default": False, "nullable": True},
    "note": {"type": ["string", "null"], "default": None},
    "hours": {"type": "array", "items": {"type": "number"}, "default": [0.5, 2.0]},
    "stops": {"type": "array", "items": {"type": "object", "properties": {"items": {"type": "string"}}}},
    "place": {"type": "object", "properties": {"x": {"type": "number"}, "y": {}}, "required": ["x"]},
    "when": {"oneOf": [{"type": "string", "description": "A date."}, {"type": "integer", "default": 0}]},
    "more": {"anyOf": [{"type": "string"}, {"type": "null"}], "exclusiveMinimum": 1e-7},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "It's a\nforecast.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now", "description": ""}},
]
ARGUMENTS = {"city": "\nZürich <&> \"'\\", "days": 2, "exact": True, "note": None, "hours": [1e-7, 2.0], "x": 1e16}


def say(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content} | more


def call(name: str, arguments: Any) -> dict[str, Any]:
    return {"id": f"functions.{name}:0", "type": "function", "function": {"name": name, "arguments": arguments}}


QUESTION = [say("system", "Be brief."), say("user", " {{ Hi }} \n")]
THOUGHT = {"reasoning_content": "\nHm.\n", "thinking": "Hm."}
ANSWERED = [*QUESTION, say("assistant", "\nYes. ", **THOUGHT)]
RESULT = say("tool", '{"é": 21}\n', tool_call_id="functions.weather:0")
CALLED = [*QUESTION, say("assistant", "", tool_calls=[call("weather", ARGUMENTS)], **THOUGHT), RESULT]
TWO_CALLS = say("assistant", "Wait.", tool_calls=[call("weather", {"place": {"x": 1}}), call("now", {})])
CASES: dict[str, dict[str, Any]] = {
    "plain": {"messages": QUESTION[1:]},
    "turns": {"messages": [*ANSWERED, say("user", "a"), say("system", "b"), say("user", "c", name="Ada")]},
    "tags": {"messages": [*QUESTION, say("assistant", "<think>\nHm.\n</think>\n\nYes."), say("user", "a")]},
    "closed": {"messages": ANSWERED, "add_generation_prompt": False},
    "off": {"messages": QUESTION, "thinking": False, "enable_thinking": False},
    "effort": {"messages": [*ANSWERED, say("user", "a")], "reasoning_effort": "high", "clear_thinking": False},
    "tools": {"messages": QUESTION[1:], "tools": TOOLS},
    "call": {"messages": CALLED, "tools": TOOLS},
    "two calls": {"messages": [*QUESTION, TWO_CALLS, RESULT, RESULT], "tools": TOOLS},
    "after calls": {"messages": [*CALLED, say("assistant", "Warm."), say("user", "a")], "tools": TOOLS},
    "text arguments": {"messages": [*QUESTION, say("assistant", "", tool_calls=[call("now", "{}")])], "tools": TOOLS},
    "stray result": {"messages": [*QUESTION, RESULT]},
}


def digest(template: str, variables: dict[str, Any]) -> str | None:
    """32-bit FNV-1a."""
    others = {key: value for key, value in variables.items() if key != "messages"}
    try:
        prompts, _ = render_jinja_template([variables["messages"]], chat_template=template, **others)
    except (TemplateError, TypeError):
        return None
    state = 0x811C9DC5
    for byte in prompts[0].encode():
        state = (state ^ byte) * 0x01000193 % 2**32
    return f"{state:08x}"


if __name__ == "__main__":
    cases = {name: {"tools": None, "add_generation_prompt": True} | case for name, case in CASES.items()}
    templates = {path.parent.name: path.read_text() for path in SHARED.glob("published*/*/chat_template.jinja")}
    names = sorted(name for name in templates if name.startswith(FAMILIES))
    clock = patch("transformers.utils.chat_template_utils.datetime")
    with clock as datetime, (ROOT / "tests/stored/renders.jsonl").open("w") as out:
        # The date is the same on any day if its format stands for it.
        datetime.now().strftime = lambda format: format
        for case, variables in cases.items():
            digests = {name: digest(templates[name], variables) for name in names}
            print(json.dumps({"case": case, "digests": digests, "variables": variables}), file=out)
