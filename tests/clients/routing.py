"""Checks that vllm-router, fed by KV events, sends a chat's second turn to the replica that has its first.

The first turn goes straight to a replica, so the router can know of it only from events. Run by scripts/clients.
"""

import argparse
import json
import re
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

MODEL = Path(__file__).resolve().parent.parent / "models/deepseek-v3-mini"
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PATIENCE_S = 120
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": {"type": "object"}}}]
# In no pattern that taking turns, or always choosing one, could match.
HOLDERS = [1, 1, 0, 1, 0, 0, 0, 1]


def fetch(url: str, body: object = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    with HTTP.open(
        urllib.request.Request(url, data, {"Content-Type": "application/json"}), timeout=PATIENCE_S
    ) as reply:
        return str(reply.read().decode())


def metric(url: str, name: str) -> float:
    return sum(map(float, re.findall(rf"^{name}{{.*}} (\S+)$", fetch(f"{url}/metrics"), re.MULTILINE)))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def wait_until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.1)
    raise SystemExit(f"error: gave up waiting for {what}")


@contextmanager
def serving(command: list[object], log: Path, probe: str) -> Iterator[str]:
    """Runs a server on loopback, and gives its URL."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with log.open("wb") as output:
        words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(words, stdout=output, stderr=output)
    try:
        wait_until(f"{url}; see {log}", lambda: process.poll() is not None or fetch(url + probe) is not None)
        if process.poll() is not None:
            raise SystemExit(f"error: {command[0]} has ended; see {log}")
        yield url
    finally:
        process.kill()
        process.wait()


def chat(url: str, messages: list[Any], fields: dict[str, Any]) -> Any:
    body = {"model": "replica", "messages": messages, "max_tokens": 4} | fields
    return json.loads(fetch(f"{url}/v1/chat/completions", body))


def first_turn(url: str, title: str, fields: dict[str, Any]) -> list[Any]:
    """Gives the second turn's messages."""
    messages = [{"role": "user", "content": f"{title}. " + "Bo has 220 coins and gets 607 more. " * 12}]
    chat(url, messages, fields)
    return [*messages, {"role": "assistant", "content": "Bo has 827."}, {"role": "user", "content": "And now?"}]


def check_second_turns(router: str, replicas: list[str], turns: list[list[Any]], fields: dict[str, Any]) -> None:
    # The router does not say when it has read an event.
    time.sleep(1)
    for holder, messages in zip(HOLDERS, turns, strict=True):
        before = [metric(url, "vllm:prefix_cache_hits_total") for url in replicas]
        usage = chat(router, messages, fields)["usage"]
        hits = metric(replicas[holder], "vllm:prefix_cache_hits_total") - before[holder]
        if hits < usage["prompt_tokens"] / 2:
            raise SystemExit(f"error: replica {holder} has the first turn, but did not get the second: {usage}")


def check_router(name: str, command: list[object], replicas: list[str], out: Path) -> None:
    def first_turns(title: str, fields: dict[str, Any]) -> list[list[Any]]:
        return [first_turn(replicas[holder], f"{turn} {name} {title}", fields) for turn, holder in enumerate(HOLDERS)]

    earlier = first_turns("replay", {})
    command = [*command, "--policy", "kv_aware", "--worker-urls", *replicas, "--worker-startup-check-interval", 1]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    with serving(command, out / f"router-{name}.log", "/readiness") as router:
        wait_until("subscriptions", lambda: all(metric(url, "octavo_kv_event_subscribers") for url in replicas))
        for title, fields in [("a chat", {}), ("a chat with tools", {"tools": TOOLS})]:
            check_second_turns(router, replicas, first_turns(title, fields), fields)
            print(f"{name}: {len(HOLDERS)} second turns of {title} found their first")
        check_second_turns(router, replicas, earlier, {})
        print(f"{name}: {len(HOLDERS)} found a first turn from before the router's start, by replay")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--octavo", "--router", "--out"):
        parser.add_argument(name, type=Path, required=True)
    args = parser.parse_args()
    with ExitStack() as stack:
        replicas: list[str] = []
        listed: list[object] = []
        for index in range(2):
            events, replays = f"tcp://127.0.0.1:{free_port()}", f"tcp://127.0.0.1:{free_port()}"
            # A publisher would call 127.0.0.1, but listens on that address in its IPv6 spelling.
            endpoint = events.replace("127.0.0.1", "[::ffff:127.0.0.1]")
            config = json.dumps({"enable_kv_cache_events": True, "endpoint": endpoint, "replay_endpoint": replays})
            command = [args.octavo, "serve", MODEL, "--device", "cpu", "--served-model-name", "replica"]
            command += ["--kv-cache-memory-bytes", "256M", "--kv-events-config", config]
            url = stack.enter_context(serving(command, args.out / f"replica-{index}.log", "/health"))
            replicas.append(url)
            listed += ["--kv-event-source", f"{url}={events}", "--kv-event-replay-source", f"{url}={replays}"]
        page_tokens = json.loads(fetch(f"{replicas[0]}/get_server_info"))["kv_block_size"]
        listed += ["--kv-event-model", "replica", "--kv-event-block-size", page_tokens]
        check_router("discovered", [args.router], replicas, args.out)
        check_router("listed", [args.router, *listed], replicas, args.out)


if __name__ == "__main__":
    main()
