"""Prefill and decode servers on loopback, with the real NIXL and the real vllm-router, which scripts/test installs."""

import http.client
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from conftest import CLEAN_ENV, OCTAVO, PATIENCE_S, ROOT
from generated import generate
from generated_cases import CASES
from kv_servers import (
    CLIENTS_BIN,
    DEEPSEEK,
    ENV,
    MIXTRAL,
    PAGE,
    THREE_PAGES,
    TO_PREFILL,
    Relay,
    assert_prefilled_locally,
    cached_tokens,
    config,
    decode,
    ended,
    ending,
    hangs_up,
    kill,
    lease,
    new_body,
    pause,
    prefill,
    relay,
    reserve_port,
    route,
    start,
    wait_until_idle,
)
from test_accuracy import MINI_16_BIT_LIMIT, MODELS, check, describe, drafts
from test_kv_events import wait_until
from test_parallel_layouts import complete
from test_simulated_gpu import simulator

__all__ = ["decode", "prefill", "relay", "reserve_port", "route", "simulator"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NIXL is built only for Linux")


@pytest.mark.parametrize(("model", "flags"), [(DEEPSEEK, drafts(1)), (MIXTRAL, ())], ids=["deepseek", "mixtral"])
def test_a_mini_model_passes_its_accuracy_files_behind_the_router(launch, route, model, flags):
    prefill, decode = (start(launch, role, *flags, model=model) for role in ("producer", "consumer"))
    router = route(prefill, decode)
    lengths = [json.loads(line)["reply"]["prompt_tokens"] for line in (model / "chats.jsonl").read_text().splitlines()]
    with ending(decode, "pulls", done=sum(length > PAGE for length in lengths)):
        check(router, model / "chats.jsonl", "--min-share", 1)
    # The decode server has computed nothing of a prompt but its last page.
    pulled = decode.metric("vllm:external_prefix_cache_hits_total")
    found = pulled + decode.metric("vllm:prefix_cache_hits_total")
    print(f"{found} of {sum(lengths)} prompt tokens were not computed, and {pulled} of those were pulled")
    assert found == sum((length - 1) // PAGE * PAGE for length in lengths) and pulled > 0
    check(router, model / "logprobs.jsonl", "--max-error", MINI_16_BIT_LIMIT)
    wait_until_idle(prefill)
    assert ended(prefill, "leases")["expired"] == 0


def assert_pages_arrive_with_their_bits(prefill, decode, page=PAGE, pages=2):
    """The decode server's own prefix cache holds the very pages that it computes, so it must agree to the bit."""
    body = new_body(pages * page + 3)
    with ending(prefill, "leases", read=1), ending(decode, "pulls", done=1):
        pulled = complete(decode, lease(prefill, body))
    assert cached_tokens(pulled) == decode.metric("vllm:external_prefix_cache_hits_total") == pages * page
    assert decode.metric("vllm:iteration_tokens_total_sum") < page and decode.metric("octavo_kv_pulled_bytes_total") > 0
    assert decode.request("/reset_prefix_cache", {})[0] == 200
    computed, from_own_cache = complete(decode, body), complete(decode, body)
    assert [cached_tokens(computed), cached_tokens(from_own_cache)] == [0, pages * page]
    assert pulled["choices"] == from_own_cache["choices"]


@pytest.mark.parametrize(
    ("model", "flags", "page"),
    [
        (DEEPSEEK.name, ("-dp", 2, "-tp", 2, "-ep", *drafts(2)), PAGE),
        (DEEPSEEK.name, ("-tp", 2, "-dcp", 2, "-ep"), 2 * PAGE),
        (MIXTRAL.name, ("-tp", 2, "--dtype", "float32", *drafts(3, "ngram")), PAGE),
    ],
    ids=describe,
)
def test_transferred_pages_have_the_bits_of_computed_ones(launch, model, flags, page):
    servers = [start(launch, role, *flags, model=MODELS / model) for role in ("producer", "consumer")]
    assert_pages_arrive_with_their_bits(*servers, page)


@pytest.mark.parametrize(("case", "flags"), [("gpt-oss", ()), ("glm-5", ("-ep",)), ("deepseek-v4", ())])
def test_so_do_those_of_a_sliding_window_and_of_an_indexer(launch, tmp_path, case, flags):
    folder = generate(*CASES[case]).write(tmp_path)
    servers = [start(launch, role, "-tp", 2, *flags, model=folder) for role in ("producer", "consumer")]
    assert_pages_arrive_with_their_bits(*servers, PAGE)


def test_so_do_those_of_an_fp8_cache_on_simulated_gpus(launch, simulator):
    flags = ("--device", "cuda", "--max-num-seqs", 1, "--max-num-batched-tokens", 32, "--kv-cache-dtype", "fp8")
    servers = [start(launch, role, *flags, env=simulator) for role in ("producer", "consumer")]
    assert_pages_arrive_with_their_bits(*servers, page=64, pages=1)


def test_latent_kv_passes_both_ways_between_servers_with_different_ranks(launch):
    flags = ("--dtype", "float32", "-ep")
    one, two = (start(launch, "both", *flags, "-tp", tp, model=DEEPSEEK) for tp in (1, 2))
    for producer, consumer in [(one, two), (two, one)]:
        body = new_body()
        pulled, own = complete(consumer, lease(producer, body)), complete(producer, body)
        assert cached_tokens(pulled) == 2 * PAGE
        scores = [reply["choices"][0]["logprobs"]["token_logprobs"] for reply in (pulled, own)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_every_route_hands_over_a_stream_with_a_grammar(prefill, decode, route):
    messages = [{"role": "user", "content": f"{route}: " + "Bo has 220 coins and gets 607 more. " * 8}]
    body = {"input": messages} if "responses" in route else {"messages": messages, "max_tokens": 8}
    body |= {"stream": True, "structured_outputs": {"regex": "ab"}}
    before = decode.metric("vllm:external_prefix_cache_hits_total")
    with ending(prefill, "leases", read=1), ending(decode, "pulls", done=1):
        status, events = decode.request(route, lease(prefill, body, route))
    assert status == 200 and "kv_transfer_params" not in events
    assert decode.metric("vllm:external_prefix_cache_hits_total") - before >= PAGE


def test_all_choices_and_prompts_share_one_lease_and_each_page_is_read_once(prefill, decode):
    def pulled_bytes(body):
        before = decode.metric("octavo_kv_pulled_bytes_total")
        with ending(prefill, "leases", read=1), ending(decode, "pulls", done=1):
            reply = complete(decode, lease(prefill, body))
        return decode.metric("octavo_kv_pulled_bytes_total") - before, cached_tokens(reply)

    page_bytes, _ = pulled_bytes(new_body(PAGE + 1))
    first, other = new_body()["prompt"], new_body()["prompt"]
    body = new_body() | {"prompt": [first, first + other, [5], other], "n": 3}
    assert pulled_bytes(body) == (6 * page_bytes, 8 * PAGE)


@pytest.mark.parametrize("change", [{"cache_salt": "other"}, {"prompt": [4] * 70}], ids=["salt", "prompt"])
def test_a_ticket_gives_nothing_to_another_request(prefill, decode, change):
    with ending(prefill, "leases", released=1):
        assert cached_tokens(complete(decode, lease(prefill, new_body()) | change)) == 0


@pytest.mark.parametrize("fields", [{"prompt": [5] * PAGE}, {"prompt_logprobs": 0}], ids=["short", "scored"])
def test_a_prompt_that_could_use_no_page_gets_no_lease(prefill, decode, fields):
    with ending(prefill, "leases"), ending(decode, "pulls"):
        body = lease(prefill, new_body() | fields)
        assert body["kv_transfer_params"]["do_remote_prefill"] is False and cached_tokens(complete(decode, body)) == 0


@pytest.mark.parametrize("role", ["producer", "consumer"])
def test_a_host_pool_that_is_too_small_passes_on_what_it_holds_and_says_so(launch, prefill, decode, role):
    small = start(launch, role, *THREE_PAGES)
    prefill, decode = (small, decode) if role == "producer" else (prefill, small)
    with ending(prefill, "leases", read=1), ending(decode, "pulls", done=1):
        assert cached_tokens(complete(decode, lease(prefill, new_body(5 * PAGE + 1)))) == 3 * PAGE
    small.wait_for_log("the host pool holds 3 of a prompt's 5 pages, so the decode server prefills the rest")


def test_a_client_cannot_make_a_server_connect_where_it_chooses(prefill, decode):
    body = lease(prefill, new_body())
    with socket.create_server(("127.0.0.1", 0)) as chosen, ending(decode, "pulls", unsigned=2):
        params = body["kv_transfer_params"] | {"remote_port": chosen.getsockname()[1]}
        for forged in (params, params | {"signature": None}):
            assert_prefilled_locally(decode, body, complete(decode, body | {"kv_transfer_params": forged}))
            decode.request("/reset_prefix_cache", {})
        chosen.setblocking(False)
        pytest.raises(BlockingIOError, chosen.accept)
    decode.wait_for_log("kv_transfer_params is not signed with this server's OCTAVO_KV_TRANSFER_SECRET")

    # Nor does the ticket open the side channel to it.
    params = body["kv_transfer_params"]
    opening = b"\x20" + params["remote_request_id"].encode() + b"\x01\x00"
    with socket.create_connection(("127.0.0.1", params["remote_port"]), PATIENCE_S) as channel:
        channel.sendall(len(opening).to_bytes(4, "big") + opening + bytes.fromhex(params["signature"]))
        assert hangs_up(channel)
    with ending(prefill, "leases", read=1):
        assert cached_tokens(complete(decode, body)) == 2 * PAGE


def test_a_refused_request_releases_its_lease_and_the_ticket_is_then_spent(prefill, decode):
    body = lease(prefill, new_body())
    with ending(prefill, "leases", released=1), ending(decode, "pulls", cancelled=1):
        assert decode.request("/v1/completions", body | {"temperature": 9})[0] == 400
    with ending(decode, "pulls", expired=1):
        assert_prefilled_locally(decode, body, complete(decode, body))


def test_a_request_that_waits_for_kv_counts_as_queued_and_one_refused_for_that_releases(launch, prefill, relay):
    decode = start(launch, "consumer", "--max-num-queued-reqs", 1)
    with ending(prefill, "leases", released=2), ending(decode, "pulls", cancelled=2):
        waiting = relay(decode, lease(prefill, new_body()))
        waiting.hold(Relay.GRANT)
        status, text = decode.request("/v1/completions", lease(prefill, new_body()))
        assert status == 429 and "--max-num-queued-reqs" in text
        waiting.client.close()
        assert hangs_up(waiting.decode), "the decode server hangs up when its client does"
        waiting.hang_up()


def test_a_lease_ends_with_its_read_however_long_the_request_is_then_queued(launch, prefill):
    decode = start(launch, "consumer", "--max-num-seqs", 1, "--max-model-len", 4096)
    endless = json.dumps({"prompt": [5], "max_tokens": 4000, "n": 100, "ignore_eos": True, "priority": -1})
    with ThreadPoolExecutor() as pool, closing(http.client.HTTPConnection(decode.url[7:])) as blocker:
        blocker.request("POST", "/v1/completions", endless, {"Content-Type": "application/json"})
        wait_until(lambda: decode.metric("vllm:num_requests_running") == 1)
        with ending(prefill, "leases", read=1):
            queued = pool.submit(complete, decode, lease(prefill, new_body()))
            wait_until(lambda: ended(decode, "pulls")["done"] == 1)
        assert decode.metric("octavo_kv_host_pages_pinned") == 2 and not queued.done()
        blocker.close()
        assert cached_tokens(queued.result()) == 2 * PAGE
    wait_until_idle(decode)


def test_leases_expire_on_an_idle_server_and_a_read_of_reused_pages_is_thrown_away(launch, decode, relay):
    prefill = start(launch, "producer", *THREE_PAGES, lease_s=2)
    assert prefill.metric("octavo_kv_host_pages") == 3
    body = new_body()
    # A machine that is slow enough can lose the lease before it is claimed, and the grant is then one byte.
    while True:
        claimed = relay(decode, lease(prefill, body))
        claimed.hold(Relay.GRANT)
        if len(claimed.held[1]) > 100:
            break
        claimed.release()
        claimed.reply()
        body = new_body()
    lease(prefill, new_body(PAGE + 1))
    wait_until_idle(prefill)
    assert ended(prefill, "leases")["expired"] == sum(ended(prefill, "leases").values()) >= 2

    complete(prefill, new_body(3 * PAGE + 1))
    wait_until_idle(prefill)
    with ending(decode, "pulls", expired=1):
        claimed.hold(Relay.CONFIRM)
        assert hangs_up(claimed.prefill)
        claimed.hang_up()
        assert_prefilled_locally(decode, body, claimed.reply())


def test_a_reset_of_the_prefill_server_voids_a_read(prefill, decode, relay):
    body = new_body()
    with ending(prefill, "leases", read=1), ending(decode, "pulls", expired=1):
        pull = relay(decode, lease(prefill, body))
        pull.hold(Relay.CONFIRM)
        prefill.request("/reset_prefix_cache", {})
        pull.hold(Relay.ANSWER)
        pull.release()
        assert_prefilled_locally(decode, body, pull.reply())
        pull.hang_up()


@pytest.mark.parametrize(
    ("message", "outcome"),
    [(Relay.OPENING, "failed"), (Relay.GRANT, "failed"), (Relay.CONFIRM, "expired")],
    ids=["before the claim", "before the read", "after the read"],
)
def test_a_prefill_server_that_is_killed_costs_a_prefill(launch, decode, relay, message, outcome):
    prefill, body = start(launch, "producer"), new_body()
    with ending(decode, "pulls", **{outcome: 1}):
        pull = relay(decode, lease(prefill, body))
        pull.hold(message)
        kill(prefill)
        if message == Relay.GRANT:
            pull.release()
        pull.hang_up()
        assert_prefilled_locally(decode, body, pull.reply())


def test_so_does_one_that_is_killed_in_warm_up_and_its_successor_is_read(launch, decode, reserve_port):
    env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(reserve_port())}
    first = start(launch, "producer", env=env)
    assert cached_tokens(complete(decode, lease(first, new_body()))) == 2 * PAGE
    bodies = [lease(first, new_body()) for _ in range(3)]
    kill(first)
    # It cannot finish loading, since nothing answers for its model.
    with socket.create_server(("127.0.0.1", 0)) as hub, ending(decode, "pulls", failed=2):
        silent = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        loading = start(launch, "producer", model="some/model", env=env | silent, wait=False)
        assert loading.request("/health")[0] == 503
        assert_prefilled_locally(decode, bodies[0], complete(decode, bodies[0]))
        kill(loading)
        assert_prefilled_locally(decode, bodies[1], complete(decode, bodies[1]))

    successor = start(launch, "producer", env=env)
    with ending(decode, "pulls", expired=1, done=1):
        assert_prefilled_locally(decode, bodies[2], complete(decode, bodies[2]))
        assert cached_tokens(complete(decode, lease(successor, new_body()))) == 2 * PAGE


def test_nixl_calls_a_dead_server_only_once(launch, decode, relay):
    prefill = start(launch, "producer")
    before = decode.log().count("error loading connection info")
    with ending(decode, "pulls", failed=3):
        pulls = [relay(decode, lease(prefill, new_body())) for _ in range(3)]
        for pull in pulls:
            pull.hold(Relay.GRANT)
        kill(prefill)
        for pull in pulls:
            pull.release()
            assert cached_tokens(pull.reply()) == 0
    assert decode.log().count("error loading connection info") == before + 1


@pytest.mark.parametrize("end", [signal.SIGCONT, signal.SIGKILL], ids=["resumed", "killed"])
def test_a_cancelled_read_from_a_paused_server_holds_its_pages_until_it_ends(launch, prefill, decode, relay, end):
    paused, body = start(launch, "producer"), new_body()
    # With a connection that is up already, the read is posted and hangs.
    assert cached_tokens(complete(decode, lease(paused, new_body()))) == 2 * PAGE
    wait_until_idle(decode)
    with ending(decode, "pulls", cancelled=1, done=1):
        pull = relay(decode, lease(paused, body))
        pull.hold(Relay.GRANT)
        pause(paused)
        pull.release()
        wait_until(lambda: decode.metric("octavo_kv_host_pages_pinned") == 2)
        pull.client.close()
        wait_until(lambda: decode.metric("octavo_kv_pulls") == 0)
        assert cached_tokens(complete(decode, lease(prefill, body))) == 2 * PAGE, "other servers are read meanwhile"
        wait_until(lambda: decode.metric("octavo_kv_host_pages_pinned") <= 2)
        assert decode.metric("octavo_kv_host_pages_pinned") == 2
        paused.process.send_signal(end)


def test_a_silent_prefill_server_is_given_up_on(launch):
    prefill, decode = start(launch, "producer"), start(launch, "consumer", lease_s=0.5)
    body = lease(prefill, new_body())
    pause(prefill)
    with ending(decode, "pulls", late=1):
        assert_prefilled_locally(decode, body, complete(decode, body))
    decode.wait_for_log("the KV has not come within kv_lease_duration, 500ms")


def test_a_prefill_server_that_is_stopping_waits_for_its_leases(launch, decode):
    prefill = start(launch, "producer", "--shutdown-timeout", PATIENCE_S)
    body = lease(prefill, new_body())
    prefill.process.terminate()
    prefill.wait_for_log("stopping")
    assert cached_tokens(complete(decode, body)) == 2 * PAGE
    assert prefill.process.wait(PATIENCE_S) == 0


@pytest.mark.parametrize(
    ("model", "flags", "said"),
    [
        (DEEPSEEK.name, (), r"model, but it has DeepseekV3ForCausalLM \w+ and this one has MixtralForCausalLM \w+"),
        (MIXTRAL.name, ("--dtype", "float32"), "type of KV cache, but it has float32 and this one has bfloat16"),
        (MIXTRAL.name, ("-tp", 2), r"split of pages among ranks \(-tp, -dcp\), but it has 32 tokens in \[\d+, \d+\]"),
        (MIXTRAL.name, drafts(1, "ngram"), "kind of --speculative-config, but it has drafts by look-up"),
        (None, (), "weights, but it has"),
    ],
    ids=["model", "type", "ranks", "drafts", "weights"],
)
def test_servers_that_differ_say_how_in_one_line(launch, tmp_path, model, flags, said):
    if model is None:
        for file in MIXTRAL.iterdir():
            (tmp_path / file.name).write_bytes(file.read_bytes())
        weights = bytearray((MIXTRAL / "model.safetensors").read_bytes())
        header_end = 8 + int.from_bytes(weights[:8], "little")
        header = json.loads(weights[8:header_end])
        weights[header_end + header["model.layers.0.self_attn.q_proj.weight"]["data_offsets"][0]] ^= 1
        (tmp_path / "model.safetensors").write_bytes(weights)
    prefill = start(launch, "producer", *flags, model=MODELS / model if model else tmp_path)
    decode = start(launch, "consumer")
    with ending(prefill, "leases", released=2), ending(decode, "pulls", mismatched=2):
        for body in (new_body(), new_body()):
            assert_prefilled_locally(decode, body, complete(decode, lease(prefill, body)))
    decode.wait_for_log(rf"prefilling here, with no KV from the prefill server at \S+: both need the same {said}")
    assert decode.log().count("prefilling here") == 1


@pytest.mark.parametrize(
    ("role", "fields", "said"),
    [
        (None, {"kv_transfer_params": TO_PREFILL}, "do_remote_decode: needs a server whose --kv-transfer-config has"),
        ("consumer", {"kv_transfer_params": TO_PREFILL}, "the kv_role kv_producer or kv_both"),
        ("producer", {"kv_transfer_params": {"do_remote_prefill": True}}, "the kv_role kv_consumer or kv_both"),
        ("producer", {"kv_transfer_params": TO_PREFILL, "stream": True}, "stream: must be false with"),
        ("consumer", {"kv_transfer_params": {"remote_port": 70000}}, "kv_transfer_params.remote_port: invalid value"),
    ],
)
def test_parameters_that_a_server_cannot_honour_are_refused(serve, role, fields, said):
    server = start(serve, role) if role else serve(MIXTRAL)
    status, text = server.request("/v1/completions", {"prompt": [5]} | fields)
    assert status == 400 and said in text, text


@pytest.mark.parametrize(
    ("flags", "env", "said"),
    [
        (config("kv_both"), {"OCTAVO_NIXL_LIBS": "/nowhere"}, "needs NIXL, which was not found"),
        (config("kv_both"), {"OCTAVO_KV_TRANSFER_SECRET": "short"}, "needs OCTAVO_KV_TRANSFER_SECRET, of 16 or more"),
        (config("kv_both"), {"VLLM_NIXL_SIDE_CHANNEL_HOST": "0.0.0.0"}, "address at which decode servers reach"),
        (config("kv_both"), {"VLLM_NIXL_SIDE_CHANNEL_PORT": "many"}, "must be from 0 to 65535"),
        ((*config("kv_both"), "--nnodes", 2, "-tp", 2), {}, "is not supported with --nnodes"),
        ((*config("kv_both"), "--no-enable-prefix-caching"), {}, "drop --no-enable-prefix-caching"),
        (config("kv_both", kv_connector="LMCacheConnectorV1"), {}, '"LMCacheConnectorV1" is not supported; use Nixl'),
        (config("kv_both", kv_load_failure_policy="fail"), {}, "kv_load_failure_policy must be recompute"),
        (config("kv_both", kv_connector_extra_config={"backends": ["GDS"]}), {}, 'backends must be ["UCX"]'),
        (config("kv_both", enable_permute_local_kv=True), {}, "unknown field `enable_permute_local_kv`"),
        (config("kv_both", lease_s=0), {}, "kv_lease_duration must be above 0"),
        (config(None), {}, "kv_connector and kv_role need each other"),
    ],
)
def test_a_start_that_cannot_work_says_why_in_one_line(octavo, flags, env, said):
    result = octavo("serve", MIXTRAL, "--port", 0, "--device", "cpu", *flags, env=ENV | env)
    errors = [line for line in result.stderr.splitlines() if "error" in line.lower()]
    assert result.returncode != 0 and len(errors) == 1 and said in errors[0], result.stderr


def test_a_side_channel_s_port_that_is_in_use_is_found_before_the_model_loads(octavo):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = ENV | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(taken.getsockname()[1])}
        result = octavo("serve", MIXTRAL, "--port", 0, "--device", "cpu", *config("kv_producer"), env=env)
    assert result.returncode == 1 and "cannot listen for decode servers" in result.stderr
    assert "listening on" not in result.stderr


def test_the_script_ends_both_servers_when_the_prefill_server_dies_in_warm_up(tmp_path):
    env = {"OCTAVO_BIN": str(OCTAVO), "CLIENTS_BIN": str(CLIENTS_BIN), "CARGO_TARGET_DIR": str(tmp_path)}
    env = CLEAN_ENV | ENV | env | {"PREFILL_FLAGS": "--kv-cache-memory-bytes 1"}
    result = subprocess.run(
        [ROOT / "scripts/disaggregated"], env=env, capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert result.returncode == 1 and "the prefill server has ended" in result.stderr, result.stderr
    assert "--kv-cache-memory-bytes is 1, but one page takes" in result.stderr
