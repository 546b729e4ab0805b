"""`octavo serve` takes vLLM's launch commands and says what it cannot do; `plan` and `tune` share its flags."""

import hashlib
import json
import shlex
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openai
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

# Short steps are quicker to plan.
SHORT_STEPS = ("--max-num-batched-tokens", 64, "--max-num-seqs", 1)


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


@pytest.mark.parametrize("keys", ["12e34", "[other, 12e34]"])
def test_a_config_files_keys_and_names_stay_as_typed(launch, mixtral_mini, tmp_path, keys):
    (config := tmp_path / "config.yaml").write_text(f"api_key: {keys}\nserved-model-name: [3.10, 0x1F]\nseed: 0x1F")
    server = launch(mixtral_mini, "--config", config)
    assert server.request("/v1/models")[0] == 401
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="12e34") as client:
        assert [model.id for model in client.models.list()] == ["3.10", "0x1F"]


def test_an_api_key_left_blank_in_a_config_file_is_refused_unless_another_is_given(octavo, mixtral_mini, tmp_path):
    (config := tmp_path / "config.yaml").write_text("api-key:\nmax-model-len:\n")
    command = ("serve", mixtral_mini, "--config", config, "--dry-run")
    result = octavo(*command)
    assert result.returncode == 2 and "--api-key needs a value" in errors(result)[0], result.stderr
    assert octavo(*command, "--api-key", "SECRET").returncode == 0
    assert octavo(*command, env={"VLLM_API_KEY": "SECRET"}).returncode == 0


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


def test_a_folder_that_the_api_key_has_swallowed_is_refused(octavo, mixtral_mini):
    result = octavo("serve", "--api-key", "SECRET", mixtral_mini, "--dry-run")
    assert result.returncode == 2 and "SECRET" not in result.stderr
    assert "no model is named, and a value of --api-key is a folder" in errors(result)[0]
    for flags in [(mixtral_mini, "--api-key", "SECRET", mixtral_mini), ("--api-key", "one-key", "another-key")]:
        assert octavo("serve", *flags, "--dry-run").returncode == 0


def test_batch_sharded_sampling_is_not_claimed(octavo, mixtral_mini):
    result = octavo("serve", mixtral_mini, "--enable-batch-sharded-sampling", "--dry-run")
    assert result.returncode == 0 and "every rank gathers all logits and samples every row" in result.stderr


@pytest.fixture
def moving_hub(mixtral_mini):
    """A hub on loopback whose `main` is a new commit at every look. It gives its URL and the token of each look."""
    looks = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.startswith("/api/"):
                looks.append(self.headers["Authorization"])
                files = [{"rfilename": path.name} for path in mixtral_mini.iterdir()]
                body = json.dumps({"sha": f"{len(looks):040}", "siblings": files}).encode()
            else:
                body = (mixtral_mini / Path(self.path).name).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{hub.server_port}", looks
        hub.shutdown()


def test_a_revision_is_resolved_once_with_the_flags_token_and_folder(launch, moving_hub, tmp_path):
    url, looks = moving_hub
    env = {"HF_ENDPOINT": url, "HF_TOKEN": "variable", "HF_HUB_CACHE": str(tmp_path / "variable")}
    env |= {"HF_HUB_OFFLINE": "0", "TRANSFORMERS_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    launch("owner/model", "--hf-token", "flag", "--download-dir", tmp_path / "flag", env=env)
    assert looks == ["Bearer flag"]
    assert [path.name for path in tmp_path.glob("*/models--owner--model/snapshots/*")] == [f"{1:040}"]
    assert not (tmp_path / "variable").exists()


def test_plan_is_batch_invariant_by_the_flag_or_the_variable(octavo, deepseek_mini):
    def plan(*flags, env=None):
        result = octavo("plan", deepseek_mini, "--gpu", "h100", *SHORT_STEPS, *flags, env=env)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert plan() != plan("--batch-invariant") == plan(env={"VLLM_BATCH_INVARIANT": "1"})


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-tp 2 --disable-custom-all-reduce --strict-kernels", "--disable-custom-all-reduce was given"),
        ("-tp 2 -n 2", "the ranks span 2 nodes"),
        ("-tp 2 --nnodes 2 --batch-invariant", "--batch-invariant cannot be kept with NCCL"),
        ("-tp 2 --nnodes 3", "must be a multiple of --nnodes 3"),
    ],
)
def test_plan_takes_serve_s_flags_for_the_collectives(octavo, deepseek_mini, flags, said):
    result = octavo("plan", deepseek_mini, "--gpu", "h100", "-ep", *SHORT_STEPS, *flags.split())
    assert said in result.stdout + result.stderr


@pytest.mark.parametrize("flag", ["--batch-invariant", "--moe-backend=cutlass", "--max-num-seqs=4", "--nnodes=2"])
def test_tune_refuses_a_flag_that_it_would_ignore(octavo, deepseek_mini, flag):
    result = octavo("tune", deepseek_mini, flag)
    assert result.returncode == 2 and f"unexpected argument '{flag.split('=')[0]}'" in result.stderr


@pytest.mark.parametrize("cards", ["0", "0,1"])
def test_tune_takes_one_card_or_a_list(octavo, tmp_path, cards):
    # A folder with no model ends the command after its flags are read, and before it looks for a GPU.
    result = octavo("tune", tmp_path, "-tp", 2, "--devices", cards)
    assert result.returncode == 1 and f"{tmp_path}/config.json" in result.stderr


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
