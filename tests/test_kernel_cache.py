"""The cache of compiled kernels, between real starts on the simulated GPU."""

from conftest import ROOT
from test_simulated_gpu import simulator as simulator

MODEL = ROOT / "tests/models/mixtral-mini"
# The fewest kernels that serve a model.
FLAGS = ("--device", "cuda", "--max-num-seqs", 1, "--max-num-batched-tokens", 1, "--kv-cache-memory-bytes", "4M")


def test_servers_share_a_cold_cache_and_the_next_compiles_only_what_is_damaged(launch, simulator, tmp_path):
    def start(count):
        env = simulator | {"OCTAVO_CACHE_DIR": str(tmp_path)}
        for server in [launch(MODEL, *FLAGS, env=env, wait=False) for _ in range(count)]:
            server.wait_for_log("ready after")
            assert str(tmp_path) in server.log()
        return {entry: entry.stat().st_mtime_ns for entry in tmp_path.glob("kernels/*.cubin")}

    cold = start(2)
    damaged = min(cold)
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[: len(whole) // 2])
    warm = start(1)
    assert damaged.read_bytes() == whole
    assert len(warm) > 5 and [entry for entry in warm if warm[entry] != cold[entry]] == [damaged]
