"""Fixtures that run the built binary on loopback. OCTAVO_BIN names it; the default is the development build."""

import json
import os
import re
import subprocess
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest
from mock_hub import Hub

ROOT = Path(__file__).resolve().parent.parent
OCTAVO = Path(os.environ.get("OCTAVO_BIN", ROOT / "target/debug/octavo")).resolve()
PATIENCE_S = 300

# Variables of the caller's shell that would change what a test sees.
CLEAN_ENV = {name: value for name, value in os.environ.items() if not name.startswith(("VLLM_", "RUST_LOG"))}
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """One `octavo serve` on a free port. It runs on the CPU unless the flags name a device."""

    def __init__(self, log_path: Path, model: object, flags: tuple[object, ...], env: dict[str, str]) -> None:
        self.log_path = log_path
        command = [OCTAVO, "serve", model, "--port", 0, "--device", "cpu", *flags]
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=CLEAN_ENV | env)

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            alive = self.process.poll() is None
            if match := re.search(pattern, self.log()):
                return match
            assert alive and time.monotonic() < deadline, f"the log never matched {pattern!r}:\n{self.log()}"
            time.sleep(0.01)

    @cached_property
    def url(self) -> str:
        return self.wait_for_log(r"listening on (http://[\d.]+:\d+)")[1]

    def request(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> tuple[int, str]:
        """GET, or POST where there is a body."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"} | (headers or {}))
        try:
            with HTTP.open(request, timeout=PATIENCE_S) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def post(self, path: str, body: object) -> Any:
        """The JSON of a reply that must be a 200."""
        status, text = self.request(path, body)
        assert status == 200, text
        return json.loads(text)

    def metric(self, name: str) -> float:
        """The sum of a metric over its labels."""
        values = re.findall(rf"^{re.escape(name)}(?:{{.*}})? (\S+)$", self.request("/metrics")[1], re.MULTILINE)
        assert values, f"there is no metric {name}"
        return sum(map(float, values))


class Servers:
    """Starts servers, and ends them all."""

    def __init__(self, logs: Path) -> None:
        self.logs = logs
        self.started: list[Server] = []
        self.shared: dict[str, Server] = {}

    def launch(self, model: object, *flags: object, env: dict[str, str] | None = None, wait: bool = True) -> Server:
        server = Server(self.logs / f"{len(self.started)}.log", model, flags, env or {})
        self.started.append(server)
        if wait:
            server.wait_for_log("ready after")
        return server

    def share(self, model: object, *flags: object, env: dict[str, str] | None = None) -> Server:
        key = repr((model, flags, env))
        if key not in self.shared:
            self.shared[key] = self.launch(model, *flags, env=env)
        return self.shared[key]

    def close(self) -> None:
        for server in self.started:
            server.process.kill()
            server.process.wait()


@pytest.fixture
def launch(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., Server]]:
    """`launch(model, *flags, env={...}, wait=True)` gives a new server, which ends with the test."""
    with closing(Servers(tmp_path_factory.mktemp("servers"))) as servers:
        yield servers.launch


@pytest.fixture
def launch_nodes(launch: Callable[..., Server]) -> Callable[..., list[Server]]:
    """As `launch`, for several nodes. Those after the first may have their own model and further flags,
    `second=(model, *flags)`, and further variables, `second_env={...}`."""

    def start(
        model: object,
        *flags: object,
        second: tuple[object, ...] = (),
        env: dict[str, str] | None = None,
        second_env: dict[str, str] | None = None,
        wait: bool = True,
        count: int = 2,
    ) -> list[Server]:
        flags = (*flags, "--nnodes", count)
        first = launch(model, *flags, "--master-port", 0, env=env, wait=False)
        port = first.wait_for_log(r"waiting on [\d.]+:(\d+)")[1]
        model, *more = second or (model,)
        env = (env or {}) | (second_env or {})
        others = [
            launch(model, *flags, "--master-port", port, "--node-rank", node, *more, env=env, wait=False)
            for node in range(1, count)
        ]
        if wait:
            first.wait_for_log("ready after")
        return [first, *others]

    return start


@pytest.fixture(scope="module")
def serve(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., Server]]:
    """As `launch`, but a module's tests share the server for the same arguments."""
    with closing(Servers(tmp_path_factory.mktemp("servers"))) as servers:
        yield servers.share


@pytest.fixture(scope="session")
def octavo() -> Callable[..., subprocess.CompletedProcess[str]]:
    """`octavo(*arguments, env={...}, input="...")` runs a command to its end."""

    def run(*arguments: object, env: dict[str, str] | None = None, input: str = "") -> subprocess.CompletedProcess[str]:
        command = [str(OCTAVO), *map(str, arguments)]
        return subprocess.run(
            command, env=CLEAN_ENV | (env or {}), input=input, capture_output=True, text=True, timeout=PATIENCE_S
        )

    return run


@pytest.fixture
def hub(tmp_path: Path) -> Iterator[Hub]:
    with Hub(tmp_path / "hub-cache") as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture(scope="session")
def deepseek_mini() -> Path:
    return ROOT / "tests/models/deepseek-v3-mini"


@pytest.fixture(scope="session")
def mixtral_mini() -> Path:
    return ROOT / "tests/models/mixtral-mini"
