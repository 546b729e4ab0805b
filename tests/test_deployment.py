"""The deployment files are valid and name only what the server has; the image's entry point and health check work."""

import os
import re
import socket
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from conftest import CLEAN_ENV, OCTAVO, PATIENCE_S

DOCKER = Path(__file__).resolve().parents[1] / "docker"
KUBERNETES = "1.33"


def resources(name):
    return list(yaml.safe_load_all((DOCKER / "kubernetes" / name).read_text()))


def pod_templates(resource):
    if resource["kind"] == "LeaderWorkerSet":
        return [resource["spec"]["leaderWorkerTemplate"][role] for role in ("leaderTemplate", "workerTemplate")]
    return [resource["spec"]["template"]]


def test_the_dashboard_reads_metrics_that_exist(serve, mixtral_mini):
    server = serve(mixtral_mini)
    server.post("/v1/completions", {"prompt": [5], "max_tokens": 2})
    server.request("/v1/completions", {})
    wanted = set(re.findall(r"(?:vllm:|octavo_)\w+", (DOCKER / "monitoring/dashboard.json").read_text()))
    exported = set(re.findall(r"^[\w:]+", server.request("/metrics")[1], re.MULTILINE))
    assert wanted and wanted <= exported


@pytest.mark.parametrize("name", sorted(path.name for path in DOCKER.glob("kubernetes/*")))
def test_the_kubernetes_files_are_valid(name):
    for resource in resources(name):
        parts = [resource]
        # An add-on's kind, which has no schema among Kubernetes' own. Its pods do.
        if resource["kind"] == "LeaderWorkerSet":
            parts = [{"apiVersion": "v1", "kind": "PodTemplate", "template": it} for it in pod_templates(resource)]
        for part in parts:
            kubernetes_validate.validate(part, KUBERNETES, strict=True)


def test_the_schemas_catch_a_misspelt_key():
    server = resources("server.yaml")[0]
    pod = server["spec"]["template"]["spec"]
    pod["toleration"] = pod.pop("tolerations")
    with pytest.raises(kubernetes_validate.ValidationError, match="'toleration' was unexpected"):
        kubernetes_validate.validate(server, KUBERNETES, strict=True)


@pytest.mark.parametrize(("name", "gpus"), [("server.yaml", 1), ("deepseek.yaml", 8), ("two-nodes.yaml", 16)])
def test_the_pods_ask_for_what_their_flags_need(octavo, serve, hub, mixtral_mini, name, gpus):
    pods = [template["spec"] for template in pod_templates(resources(name)[0])]
    for index, pod in enumerate(pods):
        (container,) = pod["containers"]
        line = " ".join(container["args"])
        for variable, value in {"GROUP_SIZE": 2, "WORKER_INDEX": index, "LEADER_ADDRESS": "localhost"}.items():
            line = line.replace(f"$(LWS_{variable})", str(value))
        result = octavo(*line.split(), "--dry-run", env=hub.offline)
        assert result.returncode == 0 and "--nnodes" not in result.stderr, result.stderr
        assert gpus == 1 or f"--tensor-parallel-size={gpus} " in line
        assert container["resources"]["limits"]["nvidia.com/gpu"] * len(pods) == gpus
        assert container["resources"]["requests"].keys() == {"cpu", "memory"}
        assert "nvidia.com/gpu" in [toleration["key"] for toleration in pod["tolerations"]]
        in_memory = {it["name"] for it in pod["volumes"] if it.get("emptyDir", {}).get("medium") == "Memory"}
        assert [it["mountPath"] for it in container["volumeMounts"] if it["name"] in in_memory] == ["/dev/shm"]
    probes = [pods[0]["containers"][0][probe]["httpGet"]["path"] for probe in ("livenessProbe", "readinessProbe")]
    assert [serve(mixtral_mini).request(path)[0] for path in probes] == [200, 200]


def test_the_prefill_and_decode_servers_have_the_flags_and_variables_that_they_need(octavo, hub):
    services = yaml.safe_load((DOCKER / "disaggregated.compose.yaml").read_text())["services"]
    pods = [pod_templates(it)[0]["spec"]["containers"][0] for it in resources("disaggregated.yaml")[:2]]
    values = {"OCTAVO_KV_TRANSFER_SECRET": "x" * 16, "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "HF_TOKEN": ""}
    for service, pod, role in zip(
        (services["prefill"], services["decode"]), pods, ("producer", "consumer"), strict=True
    ):
        names = [variable["name"] for variable in pod["env"]]
        assert [variable.split("=")[0] for variable in service["environment"]] == names
        assert service["command"][2:] == pod["args"][2:4] and f"kv_{role}" in pod["args"][3]
        assert ("VLLM_NIXL_SIDE_CHANNEL_HOST" in names) == (role == "producer")
        result = octavo(*pod["args"], "--dry-run", env=hub.offline | {name: values[name] for name in names})
        assert result.returncode == 0 and "not needed" not in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("entrypoint serve {} --dry-run", "no problem found"),
        ("entrypoint --model {} --dry-run", "no problem found"),
        ("entrypoint {} --dry-run", "no problem found"),
        ("entrypoint vllm serve {} --dry-run", "no problem found"),
        ("entrypoint python3 -m vllm.entrypoints.openai.api_server --model {} --dry-run", "no problem found"),
        ("vllm serve {} --dry-run", "no problem found"),
        ("vllm bench serve --help", "Measure any"),
        ("entrypoint doctor --help", "Check the driver"),
        ("entrypoint --version", "octavo "),
    ],
)
def test_the_entry_point_takes_octavo_s_arguments_and_vllm_s(mixtral_mini, tmp_path, line, said):
    model = tmp_path / "a model"
    model.symlink_to(mixtral_mini)
    program, *words = (word.format(model) for word in line.split())
    (tmp_path / program).symlink_to(DOCKER / "entrypoint")
    env = CLEAN_ENV | {"PATH": f"{OCTAVO.parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    result = subprocess.run([tmp_path / program, *words], env=env, capture_output=True, text=True, timeout=PATIENCE_S)
    assert result.returncode == 0 and result.stdout.startswith(said) and not result.stderr, result.stderr


def test_the_health_check_follows_the_server_s_own_port(octavo, launch, mixtral_mini):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = launch(mixtral_mini, "--port", port, "--api-key", "secret")
    healthy = octavo("health", "--pid", server.process.pid)
    assert (healthy.returncode, healthy.stdout) == (0, f"ready at {server.url}/health\n")
    server.process.kill()
    server.process.wait()
    gone = octavo("health", "--pid", server.process.pid)
    assert gone.returncode == 1 and "is not an `octavo serve`" in gone.stderr


def test_the_health_check_fails_while_the_server_loads(octavo, launch, mixtral_mini):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # It waits for a second node that never comes.
    server = launch(mixtral_mini, "--port", port, "-tp", 2, "--nnodes", 2, "--master-port", 0, wait=False)
    server.wait_for_log("waiting on")
    loading = octavo("health", "--pid", server.process.pid)
    assert loading.returncode == 1 and "503" in loading.stderr
