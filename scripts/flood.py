#!/usr/bin/env python3
"""Sends each costly request alone, and then 50 at once, beside a steady stream, to a server under a 3 GB cap.

Passes if each is answered or refused, a lone one within 2 s, and the stream keeps half of its pace. "Small" is the
longest wait of a small request with a schema, sent meanwhile. OCTAVO_BIN names the binary; the default is the release
build.
"""

import argparse
import json
import multiprocessing
import sys
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait

from costly import INPUTS, TEXT, Costly, connect, text
from mini_server import MiniServer, serve

AT_ONCE = 50
LONGEST_S = 2
LEAST_PACE = 0.5
# The pace is taken over at least this long. A wave that is over sooner comes again, each second.
WINDOW_S = 3


class Stream(multiprocessing.Process):
    """In a thread, it would wait for the interpreter behind the flood's senders."""

    def __init__(self, port: int) -> None:
        super().__init__(daemon=True)
        self.port, self.count = port, multiprocessing.RawValue("q", 0)

    def run(self) -> None:
        body = json.dumps(text(max_tokens=200, ignore_eos=True, stream=True))
        with connect(self.port) as connection:
            while True:
                connection.request("POST", TEXT, body, {"Content-Type": "application/json"})
                for line in connection.getresponse():
                    self.count.value += line.startswith(b'data: {"id"')

    def calm_pace(self) -> float:
        before, began = self.count.value, time.monotonic()
        time.sleep(WINDOW_S)
        return float(self.count.value - before) / (time.monotonic() - began)


def flood(server: MiniServer, costly: Costly) -> tuple[Counter[str], float]:
    """What became of the requests, and the longest wait of a small one."""
    sent: list[Future[str]] = []
    small_s, began = 0.0, time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as clients:
        while time.monotonic() < began + WINDOW_S:
            next_wave = time.monotonic() + 1
            sent += [clients.submit(costly.send, server.port) for _ in range(AT_ONCE)]
            while wait(sent, timeout=0.25).not_done:
                asked = time.monotonic()
                server.post(TEXT, text(guided_json={"type": "integer"}))
                small_s = max(small_s, time.monotonic() - asked)
            time.sleep(max(0, next_wave - time.monotonic()))
    return Counter(request.result() for request in sent), small_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="only the requests whose names hold this")
    args = parser.parse_args()

    print("| Request | Alone, s | Flood, s | Pace | Small, s | Peak, MB | Outcomes | |\n" + "| --- " * 8 + "|")
    failures = 0
    # As on a GPU. Requests that fail in their replies hold slots until then, as any reply does.
    with serve("--max-num-seqs", 256) as server:
        stream = Stream(server.port)
        stream.start()
        for name, costly in INPUTS.items():
            if args.only not in name:
                continue
            # The body is made before the clock starts.
            len(costly.body)
            calm = stream.calm_pace()
            server.reset_peak()
            began = time.monotonic()
            alone = costly.send(server.port)
            alone_s = time.monotonic() - began - costly.pause_s

            before, began = stream.count.value, time.monotonic()
            outcomes, small_s = flood(server, costly)
            flood_s = time.monotonic() - began
            pace = (stream.count.value - before) / flood_s / calm
            outcomes[alone] += 1
            is_right = not any(outcome.startswith("FAILED") for outcome in outcomes)
            passed = is_right and alone_s <= LONGEST_S and pace >= LEAST_PACE and server.process.poll() is None
            failures += not passed
            figures = f"{alone_s:.2f} | {flood_s:.1f} | {pace:.0%} | {small_s:.2f} | {server.peak_mb():.0f}"
            counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
            print(f"| {name} | {figures} | {counts} | {'ok' if passed else 'FAILED'} |", flush=True)
        stream.kill()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
