"""A first start measures an untuned model's kernels. The simulator's times mean nothing, so no winner is expected."""

import json
import re
from pathlib import Path

import pytest
from test_simulated_gpu import MODELS, TINY, simulator
from test_simulated_ranks import TWO_RANKS, assert_shortest_replies

__all__ = ["simulator"]

MIXTRAL = MODELS / "mixtral-mini"
ROUTER = "logits 8x256 bf16"
MEASURING = "its kernels are measured"


def with_own_cache(simulator, folder):
    folder.mkdir(exist_ok=True)
    for shared in ("kernels", "passed-v1"):
        target = Path(simulator["OCTAVO_CACHE_DIR"], shared)
        target.mkdir(parents=True, exist_ok=True)
        (folder / shared).symlink_to(target)
    return simulator | {"OCTAVO_CACHE_DIR": str(folder)}


@pytest.fixture
def env(simulator, tmp_path):
    return with_own_cache(simulator, tmp_path)


@pytest.fixture
def all_tuned_but(octavo, env, tmp_path):
    """Gives flags that leave only one layer to measure, since a simulated step is slow."""

    def flags(model, open_layer):
        plan = json.loads(octavo("plan", model, "--json", env=env).stdout)

        def entry(max_tokens, source, **choice):
            return {"tokens": max_tokens, "micros": 1} | choice

        layers = {it["layer"]: [entry(**it["ranges"][0])] for it in plan["layers"] if open_layer not in it["layer"]}
        path = tmp_path / "others.json"
        path.write_text(json.dumps({"version": 2, "card": plan["card"], "layers": layers}))
        return ("--tuned-config", path, "--tune-seconds", 600)

    return flags


def test_the_second_start_takes_the_first_one_s_plan_and_measures_nothing(launch, octavo, env, tmp_path, all_tuned_but):
    flags = (*TINY, "--max-num-batched-tokens", 1, *all_tuned_but(MIXTRAL, ROUTER))
    assert MEASURING not in launch(MIXTRAL, *flags, "--batch-invariant", env=env).log()
    first = launch(MIXTRAL, *flags, env=env).log()
    assert MEASURING in first and "timed 1 of 1 GEMMs in a step" in first and "measured 1 of 1 choices" in first

    [stored] = tmp_path.glob("tuned/*")
    second = launch(MIXTRAL, *flags, env=env).log()
    assert MEASURING not in second and f"hopper kernels (tuned in {stored})" in second
    assert f"{ROUTER}: latency up to 1 tokens (tuned in {stored})" in second
    assert re.findall("decode up to .*", first) == re.findall("decode up to .*", second)
    plan = json.loads(octavo("plan", MIXTRAL, "--tuned-config", stored, "--json", env=env).stdout)
    assert plan["attention"][0]["decode"][0]["source"] == f"tuned in {stored}"

    stored.write_text("{")
    launch(MIXTRAL, *flags, env=env, wait=False).wait_for_log(f"(?s){stored} is damaged.*{MEASURING}")


def test_a_wrong_candidate_is_passed_over(launch, env, all_tuned_but):
    model = MODELS / "deepseek-v3-mini"
    flags = (*TINY, "--moe-backend", "deepgemm", *all_tuned_but(model, "experts"))
    server = launch(model, *flags, env=env | {"OCTAVO_BREAK": "scale"}, wait=False)
    server.wait_for_log(r"passing over deepgemm experts .*% from the reference")


def test_a_tile_that_traps_in_a_step_is_passed_over(launch, env, all_tuned_but):
    flags = (*TINY, "--max-num-batched-tokens", 1, *all_tuned_but(MIXTRAL, ROUTER))
    server = launch(MIXTRAL, *flags, env=env | {"OCTAVO_BREAK": "tile"}, wait=False)
    server.wait_for_log(rf"(?s)passing over latency {ROUTER} with tiles \[\[1, 32.*timed 1 of 1 GEMMs in a step")


def test_every_node_takes_what_the_first_has_stored(launch_nodes, simulator, env, tmp_path):
    flags = (*TWO_RANKS, "--max-num-batched-tokens", 16, "--tune-seconds", 1)
    elsewhere = with_own_cache(simulator, tmp_path / "second node")
    nodes = launch_nodes(MIXTRAL, *flags, env=env, second_env=elsewhere)
    assert [MEASURING in node.log() for node in nodes] == [True, False]

    [stored] = tmp_path.glob("tuned/*")
    experts = re.search(r"(experts .* shared): latency", nodes[0].log())[1]
    entry = {
        "tokens": 16,
        "backend": "cutlass",
        "tile": [16, 256, 1, 1, 3],
        "down_tile": [16, 32, 1, 1, 8],
        "micros": 1,
    }
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"layers": {experts: [entry]}}))
    nodes = launch_nodes(MIXTRAL, *flags, env=env, second_env=elsewhere)
    assert all(f"{experts}: latency up to 8, cutlass up to 16 tokens" in node.log() for node in nodes)
    assert_shortest_replies(nodes[0], "mixtral-mini")


def test_nothing_is_measured_that_could_not_be_kept(launch, env, tmp_path):
    (tmp_path / "tuned").touch()
    log = launch(MIXTRAL, *TINY, "--max-num-batched-tokens", 1, "--tune-seconds", 600, env=env).log()
    assert MEASURING not in log and "the result cannot be kept; set OCTAVO_CACHE_DIR" in log
