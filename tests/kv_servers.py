"""Prefill and decode servers for tests, with a router in front of them or a relay in their side channel."""

import hmac
import http.client
import json
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import CLEAN_ENV, HTTP, PATIENCE_S, ROOT
from test_accuracy import MODELS
from test_kv_events import DEV_MODE, wait_until
from test_parallel_layouts import complete

DEEPSEEK, MIXTRAL = MODELS / "deepseek-v3-mini", MODELS / "mixtral-mini"
CLIENTS_BIN = Path(os.environ.get("CLIENTS_BIN", ROOT / ".venv/clients/bin"))
SECRET = "sixteen or more letters"
ENV = DEV_MODE | {
    "OCTAVO_NIXL_LIBS": os.environ.get("OCTAVO_NIXL_LIBS", str(ROOT / ".venv/nixl")),
    "OCTAVO_KV_TRANSFER_SECRET": SECRET,
    "VLLM_NIXL_SIDE_CHANNEL_PORT": "0",
    "UCX_NET_DEVICES": "lo",
    # Shared memory would let a read succeed while the other process is paused.
    "UCX_TLS": "tcp",
}
SMALL = ("--kv-offloading-size", 1 / 32, "--kv-cache-memory-bytes", "32M", "--served-model-name", "mini")
PAGE = 32
THREE_PAGES = ("--kv-offloading-size", 3 * 96 / 2**20)
# What both routers send to a prefill server.
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None, "remote_port": None}
FIRST_TOKENS = iter(range(5, 250))


def config(role, lease_s=PATIENCE_S, **keys):
    keys = {"kv_connector": "NixlConnector", "kv_role": role} | keys
    return "--kv-transfer-config", json.dumps({"kv_connector_extra_config": {"kv_lease_duration": lease_s}} | keys)


def start(launch, role, *flags, model=MIXTRAL, lease_s=PATIENCE_S, env=None, **options):
    return launch(model, *SMALL, *config(f"kv_{role}", lease_s), *flags, env=ENV | (env or {}), **options)


@pytest.fixture
def prefill(serve):
    return wait_until_idle(start(serve, "producer"))


@pytest.fixture
def decode(serve):
    return wait_until_idle(start(serve, "consumer"))


def new_body(tokens=2 * PAGE + 3):
    """A request whose prompt no server has seen."""
    prompt = [next(FIRST_TOKENS), *(60 + index % 90 for index in range(tokens - 1))]
    return {"prompt": prompt, "max_tokens": 4, "ignore_eos": True, "temperature": 0, "logprobs": 5}


def lease(prefill, body, route="/v1/completions"):
    """The body for the decode server."""
    limit = {"max_output_tokens": 1} if "responses" in route else {"max_tokens": 1, "min_tokens": 1}
    reply = prefill.post(route, body | limit | {"stream": False, "kv_transfer_params": TO_PREFILL})
    return body | {"kv_transfer_params": reply["kv_transfer_params"]}


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def ended(server, kind):
    """How many leases or pulls have had each outcome."""
    lines = server.request("/metrics")[1].splitlines()
    return {it.split('"')[1]: int(it.split()[-1]) for it in lines if it.startswith(f"octavo_kv_{kind}_ended_total")}


def wait_until_idle(server):
    names = ["octavo_kv_host_pages_pinned", "octavo_kv_pages_moving", "vllm:kv_cache_usage_perc"]
    names += [name for name in ("octavo_kv_leases", "octavo_kv_pulls") if name in server.request("/metrics")[1]]
    wait_until(lambda: not any(map(server.metric, names)))
    return server


@contextmanager
def ending(server, kind, **expected):
    """The leases or pulls that end inside it have these outcomes, and the server is then left holding no page."""
    before = ended(server, kind)
    yield
    wait_until_idle(server)
    assert {
        name: count - before[name] for name, count in ended(server, kind).items() if count > before[name]
    } == expected


def assert_prefilled_locally(decode, body, reply):
    assert decode.request("/reset_prefix_cache", {})[0] == 200
    alone = complete(decode, {name: value for name, value in body.items() if name != "kv_transfer_params"})
    assert cached_tokens(reply) == 0 and reply["choices"] == alone["choices"]


class Relay:
    """Stands in the side channel, and passes on one message at a time. The KV itself does not go through it."""

    OPENING, FINGERPRINT, GRANT, CONFIRM, ANSWER = range(5)

    def __init__(self, stack, decode, body):
        params = body["kv_transfer_params"]
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(PATIENCE_S)
        port = listener.getsockname()[1]
        signed = f"ticket 127.0.0.1:{port} {params['remote_request_id']}"
        signature = hmac.new(SECRET.encode(), signed.encode(), "sha256").hexdigest()
        body = body | {"kv_transfer_params": params | {"remote_port": port, "signature": signature}}
        self.client = stack.enter_context(closing(http.client.HTTPConnection(decode.url[7:], timeout=PATIENCE_S)))
        self.client.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        self.decode = stack.enter_context(listener.accept()[0])
        self.prefill = stack.enter_context(socket.create_connection(("127.0.0.1", params["remote_port"])))
        self.next, self.held = self.OPENING, None

    def hold(self, message):
        """Passes on all messages before that one, and waits for it."""
        while True:
            if self.held:
                self.release()
            source = self.decode if self.next in (self.OPENING, self.CONFIRM) else self.prefill
            length = source.recv(4, socket.MSG_WAITALL)
            assert length, f"message {self.next} never came"
            self.held = source, length + source.recv(int.from_bytes(length, "big") + 32, socket.MSG_WAITALL)
            self.next += 1
            if self.next > message:
                return

    def release(self):
        (source, frame), self.held = self.held, None
        (self.prefill if source is self.decode else self.decode).sendall(frame)

    def hang_up(self):
        with suppress(OSError):
            self.decode.shutdown(socket.SHUT_WR)
        self.prefill.close()

    def reply(self):
        reply = self.client.getresponse()
        assert reply.status == 200
        return json.load(reply)


@pytest.fixture
def relay():
    with ExitStack() as stack:
        yield lambda decode, body: Relay(stack, decode, body)


def hangs_up(connection):
    with suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


def pause(server):
    server.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)


def kill(server):
    server.process.kill()
    server.process.wait()


@pytest.fixture
def reserve_port():
    """Gives ports that a server may listen on, and that the system hands to nobody else meanwhile."""

    def reserve():
        holder = stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    with ExitStack() as stack:
        yield reserve


@pytest.fixture
def route(reserve_port):
    """Starts vllm-router in front of two servers."""

    def is_ready(url, process):
        assert process.poll() is None, "the router has ended"
        with suppress(OSError), HTTP.open(f"{url}/readiness", timeout=PATIENCE_S):
            return True

    def start_router(prefill, decode):
        port = reserve_port()
        command = [CLIENTS_BIN / "vllm-router", "--vllm-pd-disaggregation", "--host", "127.0.0.1", "--port", port]
        command += ["--prefill", prefill.url, "--decode", decode.url, "--worker-startup-check-interval", 1]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", reserve_port(), "--log-level", "error"]
        process = stack.enter_context(subprocess.Popen(list(map(str, command)), env=CLEAN_ENV | {"no_proxy": "*"}))
        stack.callback(process.kill)
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: is_ready(url, process))
        return SimpleNamespace(url=url)

    with ExitStack() as stack:
        yield start_router
