"""The deployment files name only what the server has."""

import re
from pathlib import Path

DOCKER = Path(__file__).resolve().parents[1] / "docker"


def test_the_dashboard_reads_metrics_that_exist(serve, mixtral_mini):
    server = serve(mixtral_mini)
    server.post("/v1/completions", {"prompt": [5], "max_tokens": 2})
    server.request("/v1/completions", {})
    wanted = set(re.findall(r"(?:vllm:|octavo_)\w+", (DOCKER / "monitoring/dashboard.json").read_text()))
    exported = set(re.findall(r"^[\w:]+", server.request("/metrics")[1], re.MULTILINE))
    assert wanted and wanted <= exported


def test_the_pod_s_flags_and_probes_are_the_server_s(octavo, serve, mixtral_mini):
    pod = (DOCKER / "kubernetes/server.yaml").read_text()
    [arguments] = re.findall(r"args: \[(.*)\]", pod)
    assert octavo(*arguments.split(", "), "--dry-run").returncode == 0
    assert [serve(mixtral_mini).request(path)[0] for path in re.findall(r"{ path: (\S+),", pod)] == [200, 200]


def test_each_of_the_two_nodes_takes_its_flags(octavo):
    pods = (DOCKER / "kubernetes/two-nodes.yaml").read_text()
    pods = pods.replace("$(LWS_GROUP_SIZE)", "2").replace("$(LWS_LEADER_ADDRESS)", "localhost")
    for index in "01":
        arguments = re.findall(r"^ +- ([^\s:]+)$", pods.replace("$(LWS_WORKER_INDEX)", index), re.MULTILINE)
        result = octavo(*arguments, "--dry-run")
        assert f"--node-rank={index}" in arguments and result.stdout == "no problem found\n", result.stderr
