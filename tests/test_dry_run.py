"""`--dry-run` finds in a model's small files what `serve` would, and says so when it could not read them."""

import json
import socket

import pytest

UNSUPPORTED = json.dumps({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}).encode()
BAD_TEMPLATE = json.dumps({"chat_template": "{% if %}"}).encode()
NOT_CHECKED = "no problem found in the flags, but the model was not checked\n"


def errors(result):
    return [line for line in result.stderr.splitlines() if line.startswith("error: ")]


@pytest.mark.parametrize("source", ["folder", "hub"])
@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"config.json": UNSUPPORTED}, "GPT2LMHeadModel"),
        ({"config.json": None}, "config.json"),
        ({"tokenizer.json": None}, "tokenizer.json"),
        ({"tokenizer_config.json": BAD_TEMPLATE}, "template"),
        ({"model.safetensors": None}, "safetensors"),
    ],
)
def test_it_finds_what_stops_a_real_start(octavo, hub, mixtral_mini, tmp_path, source, changes, said):
    model = "owner/model"
    hub.publish(model, mixtral_mini, changes)
    if source == "folder":
        for name, content in hub.models[model].items():
            (tmp_path / name).write_bytes(content)
        model = tmp_path
    command = ("serve", model, "--port", 0, "--device", "cpu")
    dry = octavo(*command, "--dry-run", env=hub.env)
    assert (dry.returncode, dry.stdout) == (2, "") and said in errors(dry)[0], dry.stderr
    assert "model.safetensors" not in hub.downloads
    real = octavo(*command, env=hub.env)
    assert real.returncode == 1 and said in errors(real)[0], real.stderr


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ("s3://bucket/model", "copy the model to a folder"),
        ("./mistyped", "neither a folder nor"),
        ("owner/absent", "check the name"),
    ],
)
def test_a_name_that_leads_nowhere_is_a_problem(octavo, hub, model, said):
    result = octavo("serve", model, "--dry-run", env=hub.env)
    assert result.returncode == 2 and said in errors(result)[0], result.stderr


def test_without_the_hub_it_reads_the_cache_or_says_that_it_could_not(octavo, hub, mixtral_mini):
    hub.publish("owner/model", mixtral_mini)
    command = ("serve", "owner/model", "--dry-run")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        unreachable = hub.env | {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        for env in [hub.offline, unreachable]:
            result = octavo(*command, env=env)
            assert (result.returncode, result.stdout) == (0, NOT_CHECKED), result.stderr

    assert octavo(*command, env=hub.env).stdout == "no problem found\n"
    assert "tokenizer.json" in hub.downloads and "model.safetensors" not in hub.downloads
    cached = octavo(*command, "--max-model-len", "1G", env=hub.offline)
    assert cached.returncode == 2 and "the model takes at most" in errors(cached)[0]
    assert "until the hub is reached, this will stop start-up" in octavo(*command, env=hub.offline).stderr


def test_another_tokenizer_is_checked_too(octavo, hub, mixtral_mini, tmp_path):
    command = ("serve", mixtral_mini, "--dry-run", "--tokenizer")
    assert "tokenizer.json" in errors(octavo(*command, tmp_path))[0]
    assert "the tokenizer was not checked" in octavo(*command, "owner/other", env=hub.offline).stdout
