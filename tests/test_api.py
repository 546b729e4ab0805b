"""Structured output, the OpenAPI document, the log and the scripts that drive a server, on the mini models."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

SCRIPTS = Path(__file__).resolve().parent.parent / "scripts"
SUM = [{"role": "user", "content": "Bo has 220 coins and gets 607 more. How many coins does Bo have?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Oslo?"}]
TOOLS = [{"type": "function", "function": {"name": "get_weather"}}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "total": {"type": "integer", "minimum": -5, "maximum": 2000},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["name", "total"],
    "additionalProperties": False,
    "$defs": {"tag": {"anyOf": [{"enum": ["é", None]}, {"type": "string", "pattern": "^[a-c]{2}$"}]}},
}


def run_script(name, *arguments):
    return subprocess.run([sys.executable, SCRIPTS / name, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize(("model", "count"), [("mixtral_mini", 200), ("deepseek_mini", 24)])
def test_sampled_replies_fit_their_schema(serve, request, model, count):
    server = serve(request.getfixturevalue(model))
    response_format = {"type": "json_schema", "json_schema": {"name": "total", "schema": SCHEMA}}
    body = {"messages": SUM, "response_format": response_format, "n": count, "seed": 1, "max_tokens": 400}
    choices = server.post("/v1/chat/completions", body | {"temperature": 1.2})["choices"]
    texts = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
    assert len(texts) == count and len(set(texts)) > count / 10
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_choice_binds_after_the_reasoning_also_with_drafts(serve, deepseek_mini):
    server = serve(deepseek_mini, "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}')
    body = {"messages": SUM, "temperature": 0, "structured_outputs": {"choice": ["Bo has 827.", "Bo has 728."]}}
    message = server.post("/v1/chat/completions", body)["choices"][0]["message"]
    assert (message["reasoning"].strip(), message["content"]) == ("0+7+0=07, 2+0+0=02, 2+6+0=08", "Bo has 827.")


def test_tokenize_and_detokenize_agree_with_a_chat(serve, deepseek_mini):
    server = serve(deepseek_mini)
    reply = server.post("/tokenize", {"messages": WEATHER, "tools": TOOLS, "return_token_strs": True})
    chat = server.post("/v1/chat/completions", {"messages": WEATHER, "tools": TOOLS, "max_tokens": 1})
    assert reply["count"] == len(reply["token_strs"]) == chat["usage"]["prompt_tokens"]
    prompt = server.post("/detokenize", {"tokens": reply["tokens"]})["prompt"]
    assert prompt.endswith("Tools: get_weather\n<｜User｜>What is the weather in Oslo?<｜Assistant｜><think>\n")
    assert server.post("/tokenize", {"prompt": prompt})["tokens"] == reply["tokens"]


def test_requests_and_replies_fit_the_openapi_document(serve, deepseek_mini):
    server = serve(deepseek_mini)
    document = server.post("/openapi.json", None)
    scored = {"temperature": 0, "prompt_logprobs": 1, "return_token_ids": True}
    bodies = {
        "/v1/chat/completions": {"messages": WEATHER, "tools": TOOLS, "logprobs": True, "top_logprobs": 1} | scored,
        "/v1/completions": {"prompt": "Bo", "echo": True, "logprobs": 1, "stop": "="} | scored,
        "/v1/responses": {"input": SUM, "temperature": 0},
        "/v1/responses/input_tokens": {"input": SUM, "tools": [{"type": "custom", "name": "patch"}]},
        "/v1/messages": {"messages": SUM, "max_tokens": 99, "temperature": 0},
        "/v1/messages/count_tokens": {"messages": SUM},
        "/tokenize": {"messages": SUM},
        "/detokenize": {"tokens": [20]},
        "/v1/models": None,
        "/v1/models/{name}": None,
        "/version": None,
    }
    generating = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
    bodies |= {f"{path}/render": bodies[path] for path in generating}
    assert document["paths"].keys() - bodies.keys() == {"/health", "/health/live", "/ping", "/metrics"}

    def fits(value, part):
        schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    for path, body in bodies.items():
        operation = document["paths"][path]["post" if body else "get"]
        assert fits(server.post(path.format(name=deepseek_mini), body), operation["responses"]["200"]), path
        assert not fits({}, operation["responses"]["200"]), path
        if body:
            assert fits(body, operation["requestBody"]) and not fits({}, operation["requestBody"]), path


def test_the_log_has_an_unknown_field_once_and_prompts_only_on_request(serve, launch, mixtral_mini):
    body = {"prompt": "private\nwords", "max_tokens": 1, "odd\nfield": 1}
    quiet, verbose = serve(mixtral_mini), launch(mixtral_mini, "--enable-log-requests")
    for server in (quiet, quiet, verbose):
        server.post("/v1/completions", body)
    assert verbose.wait_for_log(r"private\\nwords") and quiet.wait_for_log(r"odd\\nfield")
    assert quiet.log().count(r'"odd\nfield"') == 1 and "private" not in quiet.log()


def test_compare_tells_the_same_model_from_another(serve, deepseek_mini, mixtral_mini, tmp_path):
    prompts = tmp_path / "prompts.txt"
    lines = [SUM[0]["content"], "", json.dumps({"messages": WEATHER, "tools": TOOLS}), '{"prompt": "Bo has"}']
    prompts.write_text("\ufeff" + "\r\n".join(lines), encoding="utf-8")
    ours, other = serve(deepseek_mini).url, serve(mixtral_mini).url

    same = run_script("compare.py", prompts, "--url", ours, "--other", ours, "--max-tokens", 40)
    assert same.returncode == 0 and "1 tool calls" in same.stdout and "0 of 3 prompts differ" in same.stdout
    different = run_script("compare.py", prompts, "--url", ours, "--other", other, "--max-tokens", 4)
    assert different.returncode == 1 and "line 1: DIFFERENT" in different.stdout


def test_a_short_soak_leaves_the_server_clean(launch, deepseek_mini):
    server = launch(deepseek_mini, "--kv-cache-memory-bytes", "2M")
    soak = run_script("soak.py", "--port", server.url.rsplit(":", 1)[1], "--requests", 300)
    assert soak.returncode == 0, soak.stdout + soak.stderr
