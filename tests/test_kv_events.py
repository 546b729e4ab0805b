"""KV events, read by the ZeroMQ and MessagePack libraries that vLLM uses, and the routes that routers call."""

import json
import socket
import time

import msgpack
import pytest
import zmq
from conftest import PATIENCE_S

PAGE = 32
DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}
ON = {"enable_kv_cache_events": True}
CHAT = [{"role": "user", "content": "What is the weather in Oslo?"}]
CLEARED = [{"type": "AllBlocksCleared"}]


def config(**keys):
    return "--kv-events-config", json.dumps(ON | keys)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def context():
    context = zmq.Context()
    context.rcvtimeo = PATIENCE_S * 1000
    yield context
    context.destroy(linger=0)


@pytest.fixture
def ipc(tmp_path_factory):
    """A test's own folder has too long a name for a socket."""
    return f"ipc://{tmp_path_factory.mktemp('kv')}/events"


def subscribe(context, endpoint, topic="", **options):
    subscriber = context.socket(zmq.SUB)
    for name, value in options.items():
        setattr(subscriber, name, value)
    subscriber.subscribe(topic)
    subscriber.connect(endpoint)
    return subscriber


def wait_for_subscribers(server, count):
    wait_until(lambda: server.metric("octavo_kv_event_subscribers") == count)


def decode(frames):
    """A batch's topic, number and events."""
    topic, number, payload = frames
    sent, events, rank = msgpack.unpackb(payload)
    assert isinstance(sent, float) and rank == 0 and len(number) == 8
    return topic.decode(), int.from_bytes(number, "big"), events


def replay(context, server, first):
    with context.socket(zmq.DEALER) as dealer:
        dealer.connect(server.post("/kv_event_sources", None)["0"]["replay_endpoint"])
        dealer.send_multipart([b"", first.to_bytes(8, "big")])
        messages = list(iter(dealer.recv_multipart, [b"", b"", b"\xff" * 8, b""]))
    assert all(delimiter == b"" for delimiter, *_ in messages)
    return [decode(frames) for _, *frames in messages]


def complete(server, prompt, **fields):
    server.post("/v1/completions", {"prompt": prompt, "max_tokens": 1} | fields)


def test_a_subscriber_hears_of_stores_evictions_and_resets_and_can_replay_them(launch, mixtral_mini, context, ipc):
    flags = config(endpoint=ipc, replay_endpoint="tcp://127.0.0.1:0", topic="kv@pod@model", buffer_steps=3)
    server = launch(mixtral_mini, *flags, "--kv-cache-memory-bytes", "1M", env=DEV_MODE)
    assert server.post("/get_server_info", None) == {"model_id": str(mixtral_mini), "kv_block_size": PAGE}
    source = server.post("/kv_event_sources", None)["0"]
    other_topic = subscribe(context, source["endpoint"], "other")
    subscriber = subscribe(context, source["endpoint"], "kv@", heartbeat_ivl=10, heartbeat_timeout=60_000)
    wait_for_subscribers(server, 1)
    heard = []

    def hear():
        heard.append(decode(subscriber.recv_multipart()))
        assert heard[-1][:2] == ("kv@pod@model", len(heard) - 1)
        return heard[-1][2]

    prompt = list(range(10, 10 + 3 * PAGE + 1))
    complete(server, prompt[: PAGE + 1], cache_salt="private")
    complete(server, prompt[: 2 * PAGE + 1])
    (first,) = hear()
    pages = first.pop("block_hashes")
    assert len(set(pages)) == 2 and first == {
        "type": "BlockStored",
        "parent_block_hash": None,
        "token_ids": prompt[: 2 * PAGE],
        "block_size": PAGE,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
    }
    complete(server, prompt)
    (second,) = hear()
    assert (second["parent_block_hash"], second["token_ids"]) == (pages[1], prompt[2 * PAGE : 3 * PAGE])
    pages += second["block_hashes"]

    whole_cache = server.post("/v1/models", None)["data"][0]["max_model_len"]
    complete(server, [7] * (whole_cache - 1), cache_salt="private")
    assert hear() == [{"type": "BlockRemoved", "block_hashes": pages[::-1], "medium": "GPU"}]
    server.post("/reset_prefix_cache", {})
    assert hear() == CLEARED

    assert [replay(context, server, first) for first in (0, 3, 4)] == [heard[1:], heard[3:], []]
    assert server.metric("octavo_kv_events_published_total") == 4
    assert server.metric("octavo_kv_events_dropped_total") == 0 and not other_topic.poll(0)
    assert "dropped a peer" not in server.log()


def test_a_subscriber_that_never_reads_holds_up_nobody_and_can_fill_its_gap(launch, mixtral_mini, context, ipc):
    # A long topic fills the socket's buffers in few batches.
    flags = config(endpoint=ipc, replay_endpoint="tcp://127.0.0.1:0", topic="t" * 1000, hwm=8)
    server = launch(mixtral_mini, *flags, env=DEV_MODE)
    stuck, reading = subscribe(context, ipc, rcvhwm=1), subscribe(context, ipc)
    wait_for_subscribers(server, 2)
    sent = 0
    while not (dropped := int(server.metric("octavo_kv_events_dropped_total"))):
        assert sent < 10_000, "the subscriber's queue has no bound"
        for _ in range(50):
            server.post("/reset_prefix_cache", {})
            assert decode(reading.recv_multipart())[1:] == (sent, CLEARED)
            sent += 1
    complete(server, [7] * (PAGE + 1))
    assert decode(reading.recv_multipart())[2][0]["token_ids"] == [7] * PAGE

    gap = range(sent - dropped, sent + 1)
    assert [decode(stuck.recv_multipart())[1] for _ in range(gap.start)] == list(range(gap.start))
    server.post("/reset_prefix_cache", {})
    assert decode(stuck.recv_multipart())[1] == gap.stop
    assert [number for _, number, _ in replay(context, server, gap.start)] == [*gap, gap.stop]


def test_a_plain_host_is_called_until_it_answers_and_again_after_it_has_left(launch, mixtral_mini, context):
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    server = launch(mixtral_mini, *config(endpoint=endpoint), env=DEV_MODE)
    server.wait_for_log("no subscriber takes them")
    assert server.post("/kv_event_sources", None) == {}
    for number in range(2):
        with context.socket(zmq.SUB) as subscriber:
            subscriber.subscribe("")
            subscriber.bind(endpoint)
            # A socket that listens sends its subscription only while it is polled.
            wait_until(lambda: not subscriber.poll(0) and server.metric("octavo_kv_event_subscribers") == 1)
            server.post("/reset_prefix_cache", {})
            assert decode(subscriber.recv_multipart()) == ("", number, CLEARED)
        wait_for_subscribers(server, 0)


def test_an_endpoint_in_use_is_refused_and_an_abandoned_one_is_taken(launch, octavo, mixtral_mini, ipc):
    def refusal(**keys):
        result = octavo("serve", mixtral_mini, "--port", 0, "--device", "cpu", *config(**keys))
        assert result.returncode == 1
        return result.stderr.splitlines()[-1]

    with socket.socket(socket.AF_UNIX) as holder, socket.create_server(("127.0.0.1", 0)) as port_holder:
        holder.bind(ipc.removeprefix("ipc://"))
        holder.listen()
        assert f"cannot listen on {ipc} (Address already in use" in refusal(endpoint=ipc)
        taken = f"tcp://127.0.0.1:{port_holder.getsockname()[1]}"
        said = refusal(endpoint=f"{ipc}2", replay_endpoint=taken)
        assert f"{taken} (Address already in use" in said and said.endswith("choose another replay_endpoint")
    launch(mixtral_mini, *config(endpoint=ipc), wait=False).wait_for_log("publishing KV events on")


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("yes", "write it as '{\"enable_kv_cache_events\":true}'"),
        (ON | {"end_point": "a"}, "unknown field `end_point`, expected one of"),
        (ON | {"publisher": "kafka"}, "publisher: unknown variant `kafka`, expected `zmq` or `null`"),
        (ON | {"endpoint": "127.0.0.1:5557"}, 'endpoint: "127.0.0.1:5557" is none of tcp://*:PORT'),
        (ON | {"endpoint": "tcp://127.0.0.1:0"}, "names a subscriber to call, so it needs its port"),
        (ON | {"endpoint": "ipc://a", "replay_endpoint": "ipc://a"}, "would both take ipc://a"),
        (ON | {"endpoint": "ipc://" + "a" * 200}, "choose a shorter path"),
        (ON | {"hwm": 0}, "hwm: invalid value: integer `0`"),
        (ON | {"buffer_steps": "many"}, 'buffer_steps: invalid type: string "many"'),
        (ON | {"topic": "t" * 2000}, "topic can have at most 1024 bytes"),
    ],
)
def test_a_dry_run_names_what_is_wrong_with_the_config(octavo, mixtral_mini, value, said):
    text = value if isinstance(value, str) else json.dumps(value)
    result = octavo("serve", mixtral_mini, "--dry-run", "--kv-events-config", text)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "--kv-events-config" in line and said in line


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--kv-events-config.topic", "kv"), "enable_kv_cache_events is not true"),
        (config(publisher="null"), 'its publisher is "null"'),
        ((*config(), "--no-enable-prefix-caching"), "--no-enable-prefix-caching leaves nothing to tell"),
    ],
)
def test_a_config_that_publishes_nothing_says_why(octavo, mixtral_mini, flags, reason):
    result = octavo("serve", mixtral_mini, "--dry-run", *flags)
    assert result.returncode == 0 and f"--kv-events-config publishes nothing, since {reason}" in result.stderr


def test_events_are_off_by_default(serve, deepseek_mini):
    server = serve(deepseek_mini)
    for path in ("/kv_event_sources", "/get_server_info"):
        status, text = server.request(path)
        assert status == 404 and "KV events are off" in text
    assert "kv_event" not in server.request("/metrics")[1]


def test_render_gives_the_tokens_that_each_api_would_run_and_runs_nothing(serve, deepseek_mini):
    server = serve(deepseek_mini)
    tool = {"name": "get_weather", "parameters": {"type": "object"}}
    chat = {"messages": CHAT, "tools": [{"type": "function", "function": tool}], "max_tokens": 1}
    texts = {"prompt": ["Bo has 220 coins", "Oslo"], "truncate_prompt_tokens": 3, "max_tokens": 1}
    rendered = [
        server.post("/v1/chat/completions/render", chat | {"stream": True}),
        server.post("/v1/responses/render", {"input": CHAT, "tools": [{"type": "function"} | tool]}),
        server.post("/v1/messages/render", chat | {"tools": [{"name": "get_weather", "input_schema": {}}]}),
    ]
    rendered_texts = server.post("/v1/completions/render", texts)
    assert server.metric("vllm:prompt_tokens_total") == 0

    ran = server.post("/v1/chat/completions", chat | {"return_token_ids": True})["prompt_token_ids"]
    assert [reply["token_ids"] for reply in rendered] == [ran] * 3
    choices = server.post("/v1/completions", texts | {"return_token_ids": True})["choices"]
    assert [reply["token_ids"] for reply in rendered_texts] == [choice["prompt_token_ids"] for choice in choices]
    status, text = server.request("/v1/chat/completions/render", chat | {"temperature": -1})
    assert status == 400 and "temperature" in text


def test_each_data_parallel_rank_tells_of_its_own_pages(launch, mixtral_mini, context, ipc):
    server = launch(mixtral_mini, "-dp", 2, *config(endpoint=ipc))
    sources = server.post("/kv_event_sources", None)
    subscribers = [subscribe(context, sources[rank]["endpoint"]) for rank in "01"]
    wait_for_subscribers(server, 2)
    for rank in (1, 0):
        prompt = [rank + 5] * (PAGE + 1)
        server.request("/v1/completions", {"prompt": prompt, "max_tokens": 1}, {"X-data-parallel-rank": str(rank)})
        _, [stored], told_rank = msgpack.unpackb(subscribers[rank].recv_multipart()[-1])
        assert (told_rank, stored["token_ids"]) == (rank, prompt[:PAGE])
