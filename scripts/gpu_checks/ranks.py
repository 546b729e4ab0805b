"""Several ranks on one card, joined by our all-reduce and by NCCL."""

import contextlib
import functools
import socket
from collections.abc import Iterator
from pathlib import Path

from .accuracy import cut_path, doctor, mini
from .rig import DRAFTS, LIMIT_FP8, MINIS, MODEST, Line, Rig, side_by_side

WIDE = "deepseek-v3-wide"
# Each of eight ranks has an eighth of the card for its working memory.
SHORT_STEPS = ["--max-num-batched-tokens", "256"]
WIDE_LAYOUTS = {"eight ranks": SHORT_STEPS, "eight ranks, -ep": [*SHORT_STEPS, "-ep"]}


def sharing(count: int) -> list[str]:
    return ["-tp", str(count), "--devices", ",".join("0" * count)]


def own_all_reduce(rig: Rig) -> list[Line]:
    jobs = {
        "doctor, two ranks": functools.partial(doctor, rig, sharing(2)),
        f"{MINIS[0].name}, two ranks, -ep, two drafts": functools.partial(
            mini, rig, MINIS[0], [*sharing(2), "-ep", *DRAFTS], LIMIT_FP8
        ),
        f"{MINIS[1].name}, two ranks": functools.partial(mini, rig, MINIS[1], sharing(2), LIMIT_FP8),
    }
    for name, flags in WIDE_LAYOUTS.items():
        jobs[f"{WIDE} cut, {name}"] = functools.partial(cut_path, rig, WIDE, sharing(8) + flags, ["short"])
    with rig.cut(WIDE):
        return side_by_side(jobs, 2)


@contextlib.contextmanager
def nodes(rig: Rig, name: str, model: Path, count: int, flags: list[str]) -> Iterator[str]:
    """NCCL takes one rank on a card, unless each claims a host of its own. The processes take turns on the GPU."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        rendezvous = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    flags = [*MODEST, *flags, "-tp", str(count), "--nnodes", str(count), *rendezvous]
    with contextlib.ExitStack() as others:

        def under(node: int) -> list[str]:
            return ["env", f"NCCL_HOSTID=node-{node}", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"]

        for node in range(1, count):
            others.enter_context(rig.start(f"{name} {node}", model, [*flags, "--node-rank", str(node)], under(node)))
        with rig.serve(name, model, [*flags, "--node-rank", "0"], under(0)) as url:
            if f"{count} ranks are joined by NCCL" not in rig.server_log(name):
                raise RuntimeError("the ranks are not joined by NCCL")
            yield url


def nccl_mini(rig: Rig, model: Path, flags: list[str], name: str) -> list[Line]:
    with nodes(rig, name, model, 2, flags) as url:
        return [rig.check_mini(name, url, model, LIMIT_FP8)]


def nccl_cut(rig: Rig, flags: list[str], name: str) -> list[Line]:
    with rig.cut(WIDE) as folder, nodes(rig, name, folder, 8, flags) as url:
        return [rig.check_cut(name, url, WIDE, "short")]


def nccl(rig: Rig) -> list[Line]:
    jobs = {
        f"{MINIS[0].name}, NCCL, two ranks, -ep": functools.partial(nccl_mini, rig, MINIS[0], ["-ep"]),
        f"{MINIS[1].name}, NCCL, two ranks": functools.partial(nccl_mini, rig, MINIS[1], []),
    }
    jobs |= {f"{WIDE} cut, NCCL, {name}": functools.partial(nccl_cut, rig, it) for name, it in WIDE_LAYOUTS.items()}
    with rig.cut(WIDE):
        return side_by_side(jobs, 1)
