"""Real servers fill a cache from a hub that fails, on a file system that lacks things."""

import itertools
import json
import random
import subprocess
from pathlib import Path

import pytest
from generated import generate, write_shard
from generated_cases import CASES, MIXTRAL, Layout

MODEL = "owner/model"
SHARDS = 163
FAULTS = [429, 503, 401, "hang up", "cut", "wrong byte"]
REQUEST = {"prompt": "Once", "max_tokens": 2, "temperature": 0, "logprobs": 1}

LOCKS_THAT_DO_NOT_EXCLUDE = "int flock(int file, int operation) { return 0; }"
NO_LOCKS = "int flock(int file, int operation) { errno = ENOLCK; return -1; }"
NO_SYMLINKS = "int symlink(const char *target, const char *path) { errno = EPERM; return -1; }"


def replacing(functions, folder):
    """Variables under which a process has these in place of the C library's functions."""
    library = folder / "file_system.so"
    source = "\n".join(["#include <errno.h>", *functions])
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "-xc", "-"], input=source, text=True, check=True)
    return {"LD_PRELOAD": str(library)}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    narrow = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 6, "num_local_experts": 8}
    checkpoint = generate(MIXTRAL | narrow, Layout())
    folder = checkpoint.write(tmp_path_factory.mktemp("sharded"))
    for path in folder.glob("*.safetensors"):
        path.unlink()
    files = {name: f"model-{index % SHARDS}.safetensors" for index, name in enumerate(checkpoint.tensors)}
    for file in set(files.values()):
        write_shard(folder / file, {name: checkpoint.tensors[name] for name in files if files[name] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert len(list(folder.glob("*.safetensors"))) == SHARDS
    return folder


def snapshot(hub):
    return Path(hub.env["HF_HUB_CACHE"], "models--owner--model/snapshots", hub.commit)


def is_whole(hub):
    return {path.name: path.read_bytes() for path in snapshot(hub).iterdir()} == hub.models[MODEL]


@pytest.mark.parametrize(
    ("functions", "checksum"),
    [([LOCKS_THAT_DO_NOT_EXCLUDE], "sha256"), ([NO_LOCKS, NO_SYMLINKS], "md5")],
    ids=["idle locks", "no locks or symlinks"],
)
def test_two_servers_share_a_cache_while_one_request_in_five_fails(
    launch, serve, hub, sharded, tmp_path, functions, checksum
):
    hub.publish(MODEL, sharded)
    hub.commit, hub.checksum = "a" * 40, checksum
    requests = itertools.count()
    choices = random.Random(0)
    made = []

    def fault(method, file):
        # A server rightly gives up on a file that is refused or wrong time after time.
        lasting = sum(name == file and kind in (401, "wrong byte") for name, kind in made) >= 3
        if next(requests) % 5:
            return None
        kinds = FAULTS if method == "GET" else FAULTS[:4]
        made.append((file, kind := choices.choice(kinds) if file and not lasting else 503))
        return kind

    hub.fault = fault
    env = hub.env | replacing(functions, tmp_path)
    servers = [launch(MODEL, env=env, wait=False) for _ in range(2)]
    expected = serve(sharded).post("/v1/completions", REQUEST)["choices"]
    for server in servers:
        server.wait_for_log("ready after")
        assert server.post("/v1/completions", REQUEST)["choices"] == expected
    assert is_whole(hub)
    assert not list(snapshot(hub).glob("../../blobs/*.incomplete"))
    assert (snapshot(hub) / "config.json").is_symlink() == (NO_SYMLINKS not in functions)
    assert {kind for _, kind in made} == set(FAULTS)

    config, shard = snapshot(hub) / "config.json", snapshot(hub) / "model-7.safetensors"
    config.write_text(config.read_text().replace('"num_hidden_layers": 6', '"num_hidden_layers": 5'))
    shard.write_bytes(shard.read_bytes()[:-1])
    log = launch(MODEL, env=env).log()
    assert is_whole(hub)
    assert f"{config} differs" in log and f"{shard} differs" in log


def test_a_cached_copy_is_served_whole_when_a_newer_commits_weights_are_refused(launch, hub, tmp_path):
    hub.publish(MODEL, generate(*CASES["llama-f16"]).write(tmp_path / "older"))
    expected = launch(MODEL, env=hub.env).post("/v1/completions", REQUEST)["choices"]
    hub.publish(MODEL, generate(*CASES["granite"]).write(tmp_path / "newer"))
    hub.fault = lambda method, file: 404 if method == "GET" and file.endswith(".safetensors") else None
    server = launch(MODEL, env=hub.env)
    assert f"using the cached copy of {MODEL}, not the newer commit" in server.log()
    assert server.post("/v1/completions", REQUEST)["choices"] == expected
