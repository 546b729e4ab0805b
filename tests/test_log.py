"""A stderr that fails costs log lines, and nothing else."""

import json
import re
import signal
import subprocess
import urllib.request

import pytest
from conftest import CLEAN_ENV, HTTP, OCTAVO, PATIENCE_S

# With a logged prompt each, these fill a pipe and then the log's queue.
REQUESTS = 1300


@pytest.mark.parametrize("reader", ["exits", "stalls"])
def test_serving_goes_on_when_the_logs_reader_fails(mixtral_mini, reader):
    command = [OCTAVO, "serve", mixtral_mini, "--port", "0", "--device", "cpu", "--enable-log-requests"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=CLEAN_ENV, text=True
    ) as server:
        try:
            ready = next(line for line in server.stdout if "ready after" in line)
            url = re.search(r"http://[\d.]+:\d+", ready)[0]
            if reader == "exits":
                server.stdout.close()
            body = json.dumps({"prompt": "oak " * 100, "max_tokens": 1}).encode()
            request = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
            for _ in range(REQUESTS if reader == "stalls" else 3):
                assert json.load(HTTP.open(request, timeout=PATIENCE_S))["usage"]["completion_tokens"] == 1
            metrics = HTTP.open(f"{url}/metrics").read().decode()
            assert int(re.search(r"^octavo_log_lines_dropped_total (\d+)$", metrics, re.MULTILINE)[1]) > 0
            server.send_signal(signal.SIGTERM)
            assert server.wait(PATIENCE_S) == 0
        finally:
            server.kill()


def test_a_full_stderr_leaves_the_exit_status_as_it_was(tmp_path):
    with open("/dev/full", "w") as full:
        result = subprocess.run([OCTAVO, "serve", tmp_path, "--no-such-flag"], stderr=full, env=CLEAN_ENV)
    assert result.returncode == 2
