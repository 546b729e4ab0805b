"""`octavo plan`, and the tuned configs that it shares with `serve`."""

import json

import pytest


@pytest.fixture
def plan(octavo):
    def run(model, *flags, env=None):
        result = octavo("plan", model, "--json", "--gpu", "h100", "--max-model-len", 4096, *flags, env=env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture
def mixtral_8x7b(mixtral_mini, tmp_path):
    """A folder with nothing but the full-size model's config."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 32000}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    config = json.loads((mixtral_mini / "config.json").read_text()) | sizes | heads
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_memory_follows_from_the_config_alone(plan, mixtral_8x7b):
    whole, half = plan(mixtral_8x7b), plan(mixtral_8x7b, "-tp", 2)
    assert whole["fits"]
    assert whole["memory"]["weight_bytes"] == pytest.approx(47e9, rel=0.01)
    assert whole["memory"]["kv_bytes_per_token"] == 2 * half["memory"]["kv_bytes_per_token"] == 32 * 2 * 8 * 128 * 2
    assert not plan(mixtral_8x7b, "--gpu-memory-utilization", 0.5)["fits"]
    assert not plan(mixtral_8x7b, "--kv-cache-memory-bytes", "100M")["fits"]


def test_the_layouts_of_a_node_are_compared(octavo, plan, deepseek_mini, tmp_path):
    """DeepSeek-V3's sizes."""
    sizes = {"hidden_size": 7168, "q_lora_rank": 1536, "num_attention_heads": 128, "num_hidden_layers": 61}
    sizes |= {"intermediate_size": 18432, "moe_intermediate_size": 2048, "vocab_size": 129280}
    sizes |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "first_k_dense_replace": 3}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((deepseek_mini / "config.json").read_text()) | sizes))
    flags = ("--gpu", "h200", "-dp", 8, "-ep", "--user-context", "64k")
    report = plan(tmp_path, *flags)
    layouts = {layout["flags"]: layout for layout in report["layouts"]}
    chosen = {aim: flags for flags, layout in layouts.items() for aim in layout["chosen_for"]}
    assert chosen == {"latency": "-tp 8", "throughput": "-dp 8 -ep", "long contexts": "-tp 8 -dcp 8"}
    assert layouts["-tp 8 -dcp 8"]["kv_tokens"] >= 5_000_000
    assert report["memory"]["kv_tokens"] == layouts["-dp 8 -ep"]["kv_tokens"] >= 3_400_000
    assert (layouts["-tp 8"]["users"], layouts["-dp 8 -ep"]["users"]) == (11, 48)
    assert report["collectives"]["backend"] == "custom" and plan(deepseek_mini)["layouts"] == []
    assert "48 users  for throughput" in octavo("plan", tmp_path, "--max-model-len", 4096, *flags).stdout


def test_small_batches_get_latency_and_large_ones_deepgemm(plan, deepseek_mini):
    moe = plan(deepseek_mini)["moe"]
    assert (moe[0]["backend"], moe[-1]) == ("latency", {"max_tokens": 8192, "backend": "deepgemm"})


def test_flashinfer_s_variables_select_latency_and_say_why_deepgemm_is_off(octavo, plan, deepseek_mini):
    env = {"VLLM_USE_FLASHINFER_MOE_FP8": "1", "VLLM_FLASHINFER_MOE_BACKEND": "latency"}
    assert plan(deepseek_mini, env=env)["moe"] == [{"max_tokens": 8192, "backend": "latency"}]
    lines = octavo("plan", deepseek_mini, "--gpu", "h100", env=env).stdout.splitlines()
    assert any("deepgemm is off" in line and "VLLM_FLASHINFER_MOE_BACKEND=latency" in line for line in lines)


def test_a_back_end_that_the_card_lacks_is_refused(octavo, deepseek_mini):
    result = octavo("plan", deepseek_mini, "--gpu", "l40s", "--moe-backend", "deepgemm")
    assert result.returncode != 0
    assert "--moe-backend deepgemm" in result.stderr


def test_a_tuned_config_is_used_and_a_damaged_one_is_named(octavo, plan, deepseek_mini, tmp_path):
    forced = plan(deepseek_mini, "--moe-backend", "cutlass")
    experts = next(layer for layer in forced["layers"] if layer["layer"].startswith("experts"))
    entry = {key: experts["ranges"][0][key] for key in ("backend", "tile", "down_tile")} | {"tokens": 1, "micros": 1}
    path = tmp_path / "mine.json"
    path.write_text(json.dumps({"version": 1, "card": forced["card"], "layers": {experts["layer"]: [entry]}}))
    assert plan(deepseek_mini, "--tuned-config", path)["moe"][0] == {"max_tokens": 1, "backend": "cutlass"}

    path.write_text(path.read_text().replace("micros", "millis"))
    for command in (["plan"], ["serve", "--dry-run"]):
        result = octavo(*command, deepseek_mini, "--tuned-config", path)
        assert result.returncode != 0
        assert "mine.json" in result.stderr
        assert experts["layer"] in result.stderr


def test_deepseek_r1_fits_three_layouts_and_a_fourth_is_told_what_would(octavo, plan, deepseek_mini, tmp_path):
    sizes = {"hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048, "vocab_size": 129280}
    sizes |= {"num_hidden_layers": 61, "first_k_dense_replace": 3, "num_attention_heads": 128, "q_lora_rank": 1536}
    sizes |= {"num_key_value_heads": 128, "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8}
    config = json.loads((deepseek_mini / "config.json").read_text()) | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    # Short steps are quicker to plan.
    short = ("--max-num-batched-tokens", 8, "--max-num-seqs", 1)
    lines = octavo("plan", tmp_path, "--gpu", "h100", "-tp", 8, *short).stdout.splitlines()
    assert "does not fit" in lines[-2]
    assert lines[-1].startswith("it fits with -tp 16, or --gpu h20, or --gpu h200, or --gpu b200")
    assert plan(tmp_path, "-tp", 16, *short)["memory"]["weight_bytes"] == pytest.approx(43.1e9, rel=0.01)


def test_the_plan_holds_attention_the_collectives_and_the_constants(octavo, plan, mixtral_8x7b):
    alone, pair = plan(mixtral_8x7b), plan(mixtral_8x7b, "-tp", 2)
    (attention,) = pair["attention"]
    assert (attention["attention"], attention["backend"]) == ("gqa 16/4 heads of 128", "hopper")
    assert attention["decode"][0]["kv_splits"] == 2 * alone["attention"][0]["decode"][0]["kv_splits"] + 1
    assert alone["collectives"] is None
    assert pair["collectives"] == {"backend": "custom", "one_shot_max_tokens": 66, "source": "rule of thumb"}
    assert alone["constants"]["short_prefill_tokens"] == {"value": 8, "source": "fitted on an H100"}
    text = octavo("plan", mixtral_8x7b, "--gpu", "h100", "-tp", 2, "--disable-custom-all-reduce").stdout
    assert "decode up to 4 rows: mma, 99 KV splits" in text and "constants: pdl_wait_nanos 2000" in text
    assert "2 ranks, 4096 wide: nccl\n    custom is off: --disable-custom-all-reduce" in text
