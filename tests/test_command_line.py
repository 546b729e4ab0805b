"""`octavo serve` takes vLLM's launch commands and says what it cannot do; `plan` and `tune` share its flags."""

import json
import shlex
import shutil
import socket
from pathlib import Path

import openai
import pytest
from generated import generate
from generated_cases import CASES

PUBLISHED = Path(__file__).resolve().parents[2] / "shared/published"

# The flags and variables of vLLM's recipes for DeepSeek.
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
    ("DeepSeek-R1", "--trust-remote-code --data-parallel-size 8 --enable-expert-parallel", {}),
    ("DeepSeek-V3", "--trust-remote-code -dp 8 -ep", {"VLLM_USE_FLASHINFER_MOE_FP8": "1"}),
    ("DeepSeek-V3.1", "--enable-expert-parallel --tensor-parallel-size 8 --served-model-name ds31", {}),
    ("DeepSeek-V3.1", "-tp 8 --chat-template examples/tool_chat_template_deepseekv31.jinja", {}),
    # SGLang's.
    ("DeepSeek-R1", "--tp 8 --trust-remote-code --reasoning-parser deepseek-r1 --tool-call-parser deepseekv3", {}),
    ("DeepSeek-V3", "--tp 16 --dist-init-addr localhost:5000 --nnodes 2 --node-rank 1 --enable-torch-compile", {}),
    (
        "DeepSeek-V3",
        "--tp-size 8 --speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1"
        " --speculative-num-draft-tokens 4 --mem-fraction-static 0.9 --cuda-graph-max-bs 32",
        {},
    ),
]

# Short steps are quicker to plan.
SHORT_STEPS = ("--max-num-batched-tokens", 64, "--max-num-seqs", 1)


def errors(result):
    return [line for line in result.stderr.splitlines() if line.startswith("error: ")]


@pytest.mark.parametrize(("model", "flags", "env"), RECIPES)
def test_published_launch_commands_pass_a_dry_run(octavo, hub, deepseek_mini, model, flags, env):
    name = f"deepseek-ai/{model}"
    if PUBLISHED.is_dir():
        hub.publish(name, deepseek_mini, {"config.json": (PUBLISHED / model / "config.json").read_bytes()})
    result = octavo("serve", name, *shlex.split(flags), "--dry-run", env=env | (hub.env if hub.models else hub.offline))
    assert result.returncode == 0 and ("not checked" in result.stdout) != PUBLISHED.is_dir(), result.stderr


def test_a_dry_run_lists_every_problem_at_once(octavo, deepseek_mini):
    faults = {
        "-dcp 3": "on GPUs --decode-context-parallel-size must be 1 or all of --tensor-parallel-size",
        "-pp 2": "--pipeline-parallel-size is not supported",
        "--enable-lora": "--enable-lora is not supported",
        "--tokenizer-mode mistral": "use one of auto, hf, deepseek_v32, deepseek_v4",
        "--port 99999": "--port",
        "--max-num-seq 4": "similar argument exists: '--max-num-seqs'",
        "--max-num-batched-tokens": "--max-num-batched-tokens needs a value",
        "--enforce-eager=1": "--enforce-eager takes no value",
        "--moe-backend aiter": "--moe-backend",
        "--max-logprobs 21": "--max-logprobs can be at most 20",
        "--chat-template examples/tool_chat_template_mistral.jinja": "vLLM's repository",
        "--override-generation-config.temprature 1": '"temprature" is not one of',
        "-sc.num_speculative_tokens 9": "num_speculative_tokens is 9",
        "--max-model-len 1G": "the model takes at most",
        "--dtype half": "--dtype float16 does not match",
        "-tp 6": "sizes that work",
    }
    result = octavo("serve", deepseek_mini, *" ".join(faults).split(), "--dry-run")
    assert result.returncode == 2 and len(errors(result)) == len(faults), result.stderr
    assert [said for said in faults.values() if said not in result.stderr] == []


@pytest.mark.parametrize(
    ("config", "status", "said"),
    [
        ({"method": "suffix", "num_speculative_tokens": 32}, 0, "is 32; octavo drafts up to 7"),
        ({"method": "suffix", "suffix_decoding_max_cached_requests": 9}, 0, 'cached_requests" has no effect'),
        ({"model": "[ngram]", "prompt_lookup_max": 99}, 0, "prompt_lookup_max is 99; octavo compares up to 64"),
        ({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, 2, "must not be above prompt_lookup_max"),
        ({"method": "ngram", "prompt_lookup_max": "4"}, 2, "must be a whole number"),
    ],
)
def test_the_keys_of_looked_up_drafts_are_checked(octavo, mixtral_mini, config, status, said):
    result = octavo("serve", mixtral_mini, "--speculative-config", json.dumps(config), "--dry-run")
    assert (result.returncode, said in result.stderr) == (status, True), result.stderr


def test_a_dry_run_warns_of_what_only_a_gpu_would_refuse(octavo, deepseek_mini):
    result = octavo("serve", deepseek_mini, "--dtype", "float32", "--dry-run")
    assert result.returncode == 0 and "this will stop start-up: --dtype float32" in result.stderr


def test_what_is_not_needed_gets_one_line_each(octavo, deepseek_mini):
    flags = ["--trust_remote_code", deepseek_mini, "-pp", "1", "--no-enable-lora", "-cc.mode=3", "-cc.x", "y"]
    result = octavo("serve", *flags, "--spec-method", "eagle", "--dry-run", env={"VLLM_PORT": "1"})
    names = ["--trust-remote-code", "--pipeline-parallel-size", "lora", "--compilation-config", "eagle", "VLLM_PORT"]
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


@pytest.mark.parametrize(("key", "value"), [("temperature", 3), ("top_p", 0)])
def test_a_sampling_default_out_of_range_stops_start_up(octavo, mixtral_mini, tmp_path, key, value):
    shutil.copytree(mixtral_mini, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({key: value}))
    result = octavo("serve", tmp_path, "--device", "cpu", "--port", 0)
    assert result.returncode == 1 and f"generation_config.json: `{key}` is {value}, but must be" in result.stderr
    assert "--override-generation-config" in result.stderr
    mended = octavo("serve", tmp_path, "--dry-run", "--override-generation-config", json.dumps({key: 1}))
    assert mended.returncode == 0, mended.stderr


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


@pytest.mark.parametrize("flag", ["--api-key", "--served-model-name"])
def test_a_model_that_a_list_has_swallowed_is_refused(octavo, hub, mixtral_mini, flag):
    for model in [mixtral_mini, "./mistyped", "owner/name"]:
        result = octavo("serve", flag, "SECRET", model, "--dry-run", env=hub.offline)
        assert result.returncode == 2 and "SECRET" not in result.stderr
        assert f"names no model, and a value of {flag} looks like one" in errors(result)[0]
    for flags in [(mixtral_mini, flag, "SECRET", mixtral_mini), (flag, "one", "another"), (flag, "with/slash")]:
        assert octavo("serve", *flags, "--dry-run", env=hub.offline).returncode == 0


def test_sglang_s_flags_act_as_ours(launch, deepseek_mini):
    flags = ["--model-path", deepseek_mini, "--tp", 2, "--ep", 2, "--context-length", 300, "--disable-radix-cache"]
    server = launch("replaced", *flags, "--max-running-requests", 3, "--reasoning-parser", "deepseek-r1")
    server.wait_for_log("context 300, 3 requests at once")
    for _ in range(2):
        server.post("/v1/completions", {"prompt": [5] * 200, "max_tokens": 1})
    assert server.metric("vllm:prefix_cache_hits_total") == 0


def test_hf_overrides_act_as_an_edit_of_the_config_would(octavo, launch, mixtral_mini, tmp_path):
    overrides = {"rope_theta": 50.0, "max_position_embeddings": 123}
    edited = shutil.copytree(mixtral_mini, tmp_path / "edited")
    (edited / "config.json").write_text(json.dumps(json.loads((edited / "config.json").read_text()) | overrides))
    servers = [launch(mixtral_mini), launch(edited), launch(mixtral_mini, "--hf-overrides", json.dumps(overrides))]
    body = {"prompt": list(range(5, 50)), "max_tokens": 1, "temperature": 0, "logprobs": 5}
    plain, by_file, by_flag = (it.post("/v1/completions", body)["choices"][0]["logprobs"] for it in servers)
    assert plain != by_file == by_flag
    assert json.loads(servers[2].request("/v1/models")[1])["data"][0]["max_model_len"] == 123

    result = octavo("serve", mixtral_mini, "--hf-overrides.num_hidden_layers", 0, "--dry-run")
    assert "config.json with --hf-overrides: `num_hidden_layers` is 0" in errors(result)[0]


def test_vllm_s_example_template_for_deepseek_gives_way_to_the_model_s_own(launch, deepseek_mini):
    server = launch(deepseek_mini, "--chat-template", "examples/tool_chat_template_deepseekr1.jinja")
    server.wait_for_log("WARN.* is not here, and is not needed")
    case = json.loads((deepseek_mini / "chats.jsonl").read_text().splitlines()[0])
    reply = server.post("/v1/chat/completions", {"messages": case["messages"], "max_tokens": 1})
    assert reply["usage"]["prompt_tokens"] == case["reply"]["prompt_tokens"]


def test_a_tokenizer_mode_takes_the_built_in_template_over_the_model_s_own(launch, deepseek_mini):
    parsers = ("--tool-call-parser", "deepseek_v4", "--reasoning-parser", "deepseek_v4")
    server = launch(deepseek_mini, "--tokenizer-mode", "deepseek_v4", *parsers)
    tokens = server.post("/tokenize", {"messages": [{"role": "user", "content": "a"}]})["tokens"]
    assert "Reasoning Effort: Absolute maximum" in server.post("/detokenize", {"tokens": tokens})["prompt"]


@pytest.mark.parametrize("flags", ["-tp 16", "--distributed-executor-backend ray"])
def test_a_line_written_for_ray_is_told_of_nnodes(octavo, hub, flags):
    result = octavo("serve", "owner/model", *flags.split(), "--dry-run", env=hub.offline)
    assert result.returncode == 0 and "with --nnodes, --node-rank and --master-addr" in result.stderr


def test_batch_sharded_sampling_is_not_claimed(octavo, mixtral_mini):
    result = octavo("serve", mixtral_mini, "--enable-batch-sharded-sampling", "--dry-run")
    assert result.returncode == 0 and "every rank gathers all logits and samples every row" in result.stderr


def test_a_revision_is_resolved_once_with_the_flags_token_and_folder(launch, hub, mixtral_mini, tmp_path):
    hub.publish("owner/model", mixtral_mini)
    env = hub.env | {"HF_TOKEN": "variable"}
    launch("owner/model", "--hf-token", "flag", "--download-dir", tmp_path / "flag", env=env)
    assert hub.looks == ["Bearer flag"]
    assert [path.name for path in tmp_path.glob("*/models--owner--model/snapshots/*")] == [f"{1:040}"]
    assert not Path(env["HF_HUB_CACHE"]).exists()


def test_plan_takes_a_whole_launch_command(octavo, deepseek_mini):
    def plan(line):
        result = octavo("plan", *line.format(deepseek_mini).split(), "--gpu", "h100", "--json", *SHORT_STEPS)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    plain = plan("{} -tp 2 -ep")
    assert plain["collectives"]
    for line in [
        "vllm serve {} -tp 2 -ep --trust-remote-code --port 8001 --api-key key --tool-call-parser deepseek_v3",
        "serve --model {} --tensor_parallel_size=2 --enable_expert_parallel --no-enable-prefix-caching",
        "python3 -m sglang.launch_server --model-path {} --tp 2 --ep-size 2",
    ]:
        assert plan(line) == plain
    refused = octavo("plan", deepseek_mini, "--enable-lora")
    assert refused.returncode == 2 and "--enable-lora is not supported" in refused.stderr


def test_plan_says_when_the_context_is_cut(octavo, deepseek_mini):
    command = ("plan", deepseek_mini, "--gpu", "h100", *SHORT_STEPS)
    assert octavo(*command).stdout.endswith("the model fits\n")
    cramped = (*command, "--kv-cache-memory-bytes", "4M")
    context = json.loads(octavo(*cramped, "--json").stdout)["context"]
    assert 0 < context["tokens"] < context["wanted_tokens"]
    assert f"cut from {context['wanted_tokens']} tokens to the {context['tokens']} " in octavo(*cramped).stdout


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


@pytest.mark.parametrize(
    ("case", "right", "wrong", "said"),
    [("gpt-oss", "mxfp4", "fp8", "FP8"), ("deepseek-nvfp4", "modelopt_fp4", "mxfp4", "MXFP4")],
)
def test_quantization_is_checked_against_the_checkpoint(octavo, tmp_path, case, right, wrong, said):
    serve = ("serve", generate(*CASES[case]).write(tmp_path), "--device", "cpu", "--dry-run", "--quantization")
    assert octavo(*serve, right).returncode == 0
    assert f"--quantization {wrong}: this checkpoint is not {said}; drop the flag" in octavo(*serve, wrong).stderr
