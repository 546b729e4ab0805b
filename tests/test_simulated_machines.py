"""Machines that are not as they should be, on the simulator: drivers, libraries, links and networks."""

import shutil
from pathlib import Path

import pytest
from test_nodes import ending
from test_simulated_gpu import MODELS, TINY, simulator
from test_simulated_ranks import TWO_CARDS, TWO_RANKS, assert_shortest_replies

__all__ = ["simulator"]

MINI = MODELS / "mixtral-mini"
THROUGH_NCCL = (*TWO_RANKS, "--disable-custom-all-reduce")


def test_the_chosen_nvrtc_outranks_a_toolkit_on_the_loader_s_path(launch, simulator, tmp_path):
    """The toolkit's is the real one, whose machine code the simulator cannot run."""
    [real] = Path(simulator["GPUSIM_NVRTC"].split(":")[0]).glob("libnvrtc.so.*")
    (tmp_path / "libnvrtc.so").symlink_to(real)
    search_path = f"{tmp_path}:{simulator['LD_LIBRARY_PATH']}"
    server = launch(MINI, *TINY, env=simulator | {"LD_LIBRARY_PATH": search_path})
    assert f", {simulator['OCTAVO_CUDA_LIBS']}/libnvrtc.so.13" in server.wait_for_log("compiling with NVRTC.*")[0]


@pytest.mark.parametrize(
    ("flags", "env", "said"),
    [
        (TINY, {"GPUSIM_DRIVER": "12080"}, "but the driver supports only CUDA 12.8; update the driver, or use CUDA 12"),
        (TINY, {"GPUSIM_CAPABILITY": "75"}, "is older than sm_80"),
        ((*TINY, "--kv-cache-memory-bytes", "3G"), {}, "the model does not fit"),
        (TWO_RANKS, {}, "needs 2 GPUs on this node, which has 1"),
        ((*TWO_RANKS, "-tp", 1, "-dp", 2), {}, "--data-parallel-size 2 needs 2 GPUs"),
        ((*THROUGH_NCCL, "--devices", "0,0"), {}, "NCCL takes one rank on a card"),
    ],
)
def test_a_machine_that_cannot_serve_is_refused_before_the_weights_download(octavo, simulator, hub, flags, env, said):
    hub.publish("owner/mini", MINI)
    result = octavo("serve", "owner/mini", "--port", 0, *flags, env=simulator | hub.env | env)
    assert result.returncode == 1 and said in result.stderr, result.stderr
    assert "model.safetensors" not in hub.downloads


def test_a_missing_nccl_is_found_before_the_weights_download(octavo, simulator, hub, tmp_path):
    libraries = shutil.copytree(simulator["OCTAVO_CUDA_LIBS"], tmp_path / "lib", symlinks=True)
    (libraries / "libnccl.so.2").unlink()
    env = simulator | TWO_CARDS | hub.env | dict.fromkeys(["OCTAVO_CUDA_LIBS", "LD_LIBRARY_PATH"], str(libraries))
    hub.publish("owner/mini", MINI)
    result = octavo("serve", "owner/mini", "--port", 0, *THROUGH_NCCL, env=env)
    assert "NCCL is needed, since --disable-custom-all-reduce was given; but libnccl.so.2 was not" in result.stderr
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


def test_a_machine_that_passes_downloads_and_logs_its_plan_once(launch, simulator, hub):
    hub.publish("owner/mini", MINI)
    assert launch("owner/mini", *TINY, env=simulator | hub.env).log().count("kernel plan for") == 1


def test_a_network_that_fails_at_start_up_is_named(octavo, simulator):
    result = octavo("serve", MINI, "--port", 0, *THROUGH_NCCL, env=simulator | TWO_CARDS | {"GPUSIM_NCCL_FAILS": "/"})
    assert result.returncode == 1 and "the network has failed" in result.stderr, result.stderr


def test_nccl_runs_with_no_graphs_if_asked_and_a_network_that_fails_in_a_step_is_named(launch, simulator, tmp_path):
    failure = tmp_path / "failure"
    server = launch(
        MINI, *THROUGH_NCCL, "--enforce-eager", env=simulator | TWO_CARDS | {"GPUSIM_NCCL_FAILS": str(failure)}
    )
    assert "with no CUDA graph" in server.log()
    assert_shortest_replies(server, "mixtral-mini")
    failure.touch()
    assert server.request("/v1/completions", {"prompt": [5], "max_tokens": 2})[0] >= 500
    status, line = ending(server)
    assert status == 1 and "exchanging data through NCCL" in line and "the network has failed" in line


@pytest.mark.parametrize("has_nvlink", [True, False])
def test_more_than_two_gpus_on_pcie_get_a_warning(octavo, simulator, has_nvlink):
    env = simulator | {"GPUSIM_CARDS": "4", "GPUSIM_NVLINK": str(int(has_nvlink))}
    result = octavo("serve", MINI, "--port", 0, *TWO_RANKS, "-tp", 4, "-ep", "--kv-cache-memory-bytes", "3G", env=env)
    assert "does not fit" in result.stderr and ("GPUs 0 and 1 have no NVLink" in result.stderr) != has_nvlink
