"""Schemas that the real pydantic and zod generate are accepted, and those libraries accept every finished reply."""

import datetime
import enum
import ipaddress
import json
import subprocess
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field, StringConstraints, TypeAdapter

ZOD = Path(__file__).resolve().parent / "zod"
REPLIES = 4


class Colour(enum.Enum):
    RED = "red"
    ROSE = "rose"
    GREEN = "green"


class Leaf(BaseModel, extra="forbid"):
    kind: Literal[1] = 1


class Branch(BaseModel, extra="forbid"):
    kind: Literal[2] = 2
    below: Annotated["Leaf | Branch", Field(discriminator="kind")]


class Point(BaseModel, frozen=True, extra="forbid"):
    x: bool
    y: Colour


class Order(BaseModel):
    id: Annotated[int, Field(gt=0, le=1000)]
    note: Annotated[str, Field(max_length=5)] | None = None
    colours: set[Colour]
    sizes: list[Literal["S", "L"]] = []


PYDANTIC_TYPES: dict[str, Any] = {
    "model": Order,
    "set[str]": Annotated[set[Annotated[str, Field(max_length=1)]], Field(min_length=3)],
    "set[int]": Annotated[frozenset[Annotated[int, Field(ge=-1, le=2)]], Field(min_length=3)],
    "set[model]": Annotated[set[Point], Field(min_length=4)],
    "list[set]": Annotated[list[set[bool]], Field(min_length=2)],
    "Path": Path,
    "bytes": tuple[bytes, pydantic.SecretStr],
    "Base64Bytes": tuple[pydantic.Base64Bytes, pydantic.Base64UrlBytes],
    "UUID": tuple[uuid.UUID, pydantic.UUID4, pydantic.UUID7],
    "times": tuple[datetime.datetime, datetime.date, datetime.time, datetime.timedelta],
    "AnyUrl": Annotated[pydantic.AnyUrl, pydantic.UrlConstraints(max_length=2083)],
    "addresses": tuple[ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Interface, pydantic.IPvAnyAddress],
    "int64": tuple[Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], Annotated[int, Field(ge=0, lt=2**64)]],
    "above 2**53": Annotated[int, Field(gt=2**60 + 1, lt=2**60 + 2000)],
    "floats": tuple[float, pydantic.PositiveFloat, Annotated[float, Field(gt=-0.5, lt=0)]],
    "pattern": Annotated[str, StringConstraints(pattern=r"^[a-c]{2}\d$")],
    "dict[str]": dict[str, bool],
    "dict[enum]": dict[Colour, bool],
    "dict[UUID]": dict[uuid.UUID, bool],
    "union": int | Colour | None,
    "union by integers": Annotated[Leaf | Branch, Field(discriminator="kind")],
}


@pytest.fixture(scope="module")
def sample(serve, mixtral_mini):
    """`sample(schema)` gives finished replies, each checked by jsonschema."""
    server = serve(mixtral_mini)
    vocabulary = json.loads((mixtral_mini / "tokenizer.json").read_text())["model"]["vocab"]
    # The model knows no JSON, so it is pushed to end what it begins.
    pushes = {'"': 6, "]": 4, "}": 5, ",": 4, "@": 6, ":": 4, ".": 3, "</s>": 5}
    bias = {vocabulary.get(text) or vocabulary[f"<0x{ord(text):02X}>"]: push for text, push in pushes.items()}

    def sample(schema):
        body = {"prompt": "a", "n": REPLIES, "seed": 1, "temperature": 2, "max_tokens": 400, "logit_bias": bias}
        choices = server.post("/v1/completions", body | {"structured_outputs": {"json": schema}})["choices"]
        replies = [choice["text"] for choice in choices if choice["finish_reason"] == "stop"]
        assert len(replies) >= REPLIES / 2, (schema, choices)
        # Python's `re` lacks JavaScript's Unicode classes and its leniency with `[\w-.]`.
        if not any(syntax in json.dumps(schema) for syntax in (r"\\p{", r"\\w-.")):
            for reply in replies:
                jsonschema.validate(json.loads(reply), schema)
        return replies

    return sample


@pytest.mark.parametrize("name", PYDANTIC_TYPES)
def test_pydantic_takes_every_reply(sample, name):
    adapter = TypeAdapter(PYDANTIC_TYPES[name])
    for reply in sample(adapter.json_schema()):
        adapter.validate_json(reply)


@pytest.mark.skipif(not (ZOD / "node_modules").is_dir(), reason="needs Node, with which scripts/test installs zod")
def test_zod_takes_every_reply(sample):
    def zod(*arguments, input=None):
        return json.loads(subprocess.check_output(["node", ZOD / "types.mjs", *arguments], input=input, text=True))

    replies = {name: sample(schema) for name, schema in zod().items()}
    refused = zod("check", input=json.dumps(replies | {"array": [*replies["array"], "[]"]}))
    assert {name: texts for name, texts in refused.items() if texts} == {"array": ["[]"]}


def test_the_flag_makes_json_compact(serve, mixtral_mini):
    body = {"prompt": "a", "n": 8, "seed": 1, "max_tokens": 200, "guided_json": {"const": {"a": [1, 2]}}}

    def replies(*flags):
        return {choice["text"] for choice in serve(mixtral_mini, *flags).post("/v1/completions", body)["choices"]}

    assert replies("--structured-outputs-config", '{"disable_any_whitespace":true}') == {'{"a":[1,2]}'}
    assert len(replies()) > 1


def test_a_key_of_the_flag_that_cannot_act_is_refused(octavo, mixtral_mini):
    result = octavo("serve", mixtral_mini, "--dry-run", "--structured-outputs-config.enable_in_reasoning", "true")
    assert result.returncode != 0 and "enable_in_reasoning=true is not supported" in result.stderr
