"""`octavo serve` takes vLLM's launch commands, and says in one line what it cannot do."""

import json
import shlex
import socket
from pathlib import Path

import pytest

PUBLISHED = Path(__file__).resolve().parents[2] / "shared/published"

# The flags and variables of vLLM's tensor-parallel recipes for DeepSeek.
RECIPES = [
    ("DeepSeek-R1", "--trust-remote-code --tensor-parallel-size 8 --enable-expert-parallel", {}),
    ("DeepSeek-R1", "--trust-remote-code -tp 8 -ep", {"VLLM_USE_FLASHINFER_MOE_FP8": "1"}),
    (
        "DeepSeek-R1",
        "-tp=8 --reasoning-parser deepseek_r1 --no-enable-prefix-caching --async-scheduling --disable-log-requests",
        {"VLLM_USE_FLASHINFER_MOE_FP8": "1", "VLLM_FLASHINFER_MOE_BACKEND": "latency", "VLLM_USE_V1": "1"},
    ),
    (
        "DeepSeek-V3",
        "-tp 8 --enable-auto-tool-choice --tool-call-parser deepseek_v3 --block-size 1 --quantization fp8 -O3"
        """ --speculative-config '{"method": "deepseek_mtp", "num_speculative_tokens": 1}' --max-model-len 64K""",
        {},
    ),
    ("DeepSeek-V3.1", "--enable-expert-parallel --tensor-parallel-size 8 --served-model-name ds31", {}),
]


def errors(result):
    return [line for line in result.stderr.splitlines() if line.startswith("error: ")]


@pytest.mark.parametrize(("model", "flags", "env"), RECIPES)
def test_published_launch_commands_pass_a_dry_run(octavo, model, flags, env):
    folders = [PUBLISHED / model] if PUBLISHED.is_dir() else []
    for name in [f"deepseek-ai/{model}", *folders]:
        result = octavo("serve", name, *shlex.split(flags), "--dry-run", env=env)
        assert (result.returncode, result.stdout) == (0, "no problem found\n"), result.stderr


def test_a_dry_run_lists_every_problem_at_once(octavo, deepseek_mini):
    faults = {
        "-dp 8": "--data-parallel-size is not supported",
        "--enable-lora": "--enable-lora is not supported",
        "--port 99999": "--port",
        "--max-num-seq 4": "similar argument exists: '--max-num-seqs'",
        "--max-num-batched-tokens": "--max-num-batched-tokens needs a value",
        "--enforce-eager=1": "--enforce-eager takes no value",
        "--moe-backend aiter": "--moe-backend",
        "--max-logprobs 21": "--max-logprobs can be at most 20",
        "--chat-template examples/tool_chat_template_deepseekr1.jinja": "vLLM's repository",
        "--override-generation-config.temprature 1": '"temprature" is not one of',
        "-sc.num_speculative_tokens 9": "num_speculative_tokens is 9",
        "--max-model-len 1G": "the model takes at most",
        "--dtype half": "--dtype float16 does not match",
        "-tp 3": "sizes that work",
    }
    result = octavo("serve", deepseek_mini, *" ".join(faults).split(), "--dry-run")
    assert result.returncode == 2 and len(errors(result)) == len(faults), result.stderr
    assert [said for said in faults.values() if said not in result.stderr] == []


def test_a_dry_run_warns_of_what_only_a_gpu_would_refuse(octavo, deepseek_mini):
    result = octavo("serve", deepseek_mini, "--dtype", "float32", "--dry-run")
    assert result.returncode == 0 and "this will stop start-up: --dtype float32" in result.stderr


def test_what_is_not_needed_gets_one_line_each(octavo, deepseek_mini):
    flags = ["--trust_remote_code", deepseek_mini, "-pp", "1", "--no-enable-lora", "-cc.mode=3", "-cc.x", "y"]
    result = octavo("serve", *flags, "--spec-method", "ngram", "--dry-run", env={"VLLM_PORT": "1"})
    names = ["--trust-remote-code", "--pipeline-parallel-size", "lora", "--compilation-config", "ngram", "VLLM_PORT"]
    lines = result.stderr.splitlines()
    assert result.returncode == 0 and all(name in line for name, line in zip(names, lines, strict=True))


def test_a_config_file_acts_and_the_command_line_outranks_it(launch, mixtral_mini, tmp_path):
    lines = [
        "\ufeff# As an editor on Windows saves it.",
        "model: elsewhere",
        "served_model_name: [first, second]",
        "max-model-len: 100",
        "no-enable-prefix-caching: true",
        "async-scheduling: true",
        "override-generation-config: {max_new_tokens: 3}",
    ]
    (config := tmp_path / "config.yaml").write_bytes("\r\n".join(lines).encode())
    server = launch(mixtral_mini, "--config", config, "--max-model-len", "0.25K")
    models = json.loads(server.request("/v1/models")[1])["data"]
    assert [(model["id"], model["max_model_len"]) for model in models] == [("first", 256), ("second", 256)]
    body = {"prompt": [5] * 100, "max_tokens": 50, "ignore_eos": True}
    assert [server.post("/v1/completions", body)["usage"]["completion_tokens"] for _ in range(2)] == [3, 3]
    assert server.metric("vllm:prefix_cache_hits_total") == 0


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--config /no/such.yaml", "cannot read /no/such.yaml"),
        ("--tokenizer /no/such", "/no/such"),
        ("--moe-backend latency", "the device is the CPU"),
        ("--devices 0,0", "--tensor-parallel-size must be 2"),
        ("--kv-cache-memory-bytes 1M --max-model-len 20000", "the KV cache holds"),
        ("--spec-tokens 2 --max-num-batched-tokens 2", "at least 3"),
        ("--spec-method mtp", "no draft layer"),
        ("another-model", "the model is named already"),
    ],
)
def test_a_wrong_setting_stops_start_up_with_its_name(octavo, mixtral_mini, flags, said):
    result = octavo("serve", mixtral_mini, *flags.split(), "--port", 0, "--device", "cpu")
    assert result.returncode != 0 and said in errors(result)[0], result.stderr
    assert "ready after" not in result.stderr and "backtrace" not in result.stderr.lower()


def test_a_busy_port_is_named(octavo, mixtral_mini):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        result = octavo("serve", mixtral_mini, "--port", port)
    assert result.returncode == 1 and result.stderr.startswith(f"error: 127.0.0.1:{port} is in use;")


def test_the_context_shrinks_to_the_kv_cache_and_the_log_says_so(launch, mixtral_mini):
    server = launch(mixtral_mini, "--kv-cache-memory-bytes", "1M")
    tokens = int(server.wait_for_log(r"the context is (\d+) tokens, not the model's")[1])
    usage = server.post("/v1/completions", {"prompt": [5] * (tokens - 2), "ignore_eos": True})["usage"]
    assert usage["total_tokens"] == tokens


def test_json_logs_are_json_to_the_last_line(octavo, tmp_path):
    result = octavo("serve", tmp_path, "--port", 0, "--device", "cpu", "--log-format", "json", "--enforce-eager")
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    assert [line["level"] for line in lines] == ["WARN", "INFO", "ERROR"] and "config.json" in lines[-1]["message"]


def test_help_and_completions_know_the_flags(octavo):
    for command in [("serve", "--help"), ("completions", "bash"), ("completions", "zsh")]:
        result = octavo(*command)
        assert result.returncode == 0 and "--max-model-len" in result.stdout
