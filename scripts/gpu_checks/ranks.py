"""Several ranks on one card, joined by our own collectives and by NCCL."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from . import references
from .accuracy import cut, doctor, mini
from .references import SETS, Reference
from .report import Line
from .rig import DEEPSEEK_MINI, DRAFTS, LIMIT_FP8, MIXTRAL_MINI, MODEST, Rig, free_port
from .schedule import ALONE, Job

WIDE = "deepseek-v3-wide"
# Each of eight ranks has an eighth of the card for its working memory.
SHORT_STEPS = ["--max-num-batched-tokens", "256"]
WIDE_LAYOUTS = {
    "eight ranks": SHORT_STEPS,
    "eight ranks, -ep": [*SHORT_STEPS, "-ep"],
    "eight ranks, -dcp 8": [*SHORT_STEPS, "-dcp", "8"],
}
# The KV caches of seven more ranks.
MORE_RANKS_GB = 7.5


def on_one_card(ranks: int) -> list[str]:
    return ["--devices", ",".join("0" * ranks)]


def sharing(count: int, axis: str = "-tp") -> list[str]:
    return [axis, str(count), *on_one_card(count)]


def own_all_reduce(rig: Rig) -> list[Job]:
    expert_parallel = [*sharing(2), "-ep", *DRAFTS]
    jobs = [
        doctor(rig, "doctor, two ranks", [*sharing(2), "--report", str(rig.logs / "node.json")]),
        mini(
            rig, f"{DEEPSEEK_MINI.name}, two ranks, -ep, two drafts", DEEPSEEK_MINI, expert_parallel, LIMIT_FP8, ranks=2
        ),
        mini(rig, f"{MIXTRAL_MINI.name}, two ranks", MIXTRAL_MINI, sharing(2), LIMIT_FP8, ranks=2),
    ]
    for layout, flags in WIDE_LAYOUTS.items():
        jobs.append(cut(rig, f"{WIDE} cut, {layout}", WIDE, sharing(8) + flags, ["short"], more_gb=MORE_RANKS_GB))
    return jobs


def acceptance_test(rig: Rig) -> list[Job]:
    flags = [*sharing(8), "--report", str(rig.logs / "node-of-eight.json")]
    return [doctor(rig, "doctor, eight ranks", flags, ALONE)]


@contextlib.contextmanager
def nodes(rig: Rig, name: str, model: Path, count: int, flags: list[str]) -> Iterator[tuple[str, list[int]]]:
    """Gives the first node's URL, and the others' process ids.

    NCCL takes one rank on a card, unless each claims a host of its own. The processes take turns on the GPU.
    """
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    flags = [*MODEST, *flags, "--nnodes", str(count), *rendezvous]
    with contextlib.ExitStack() as others:

        def under(node: int) -> list[str]:
            return ["env", f"NCCL_HOSTID=node-{node}", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"]

        def start(node: int) -> int:
            server = rig.start(f"{name} {node}", model, [*flags, "--node-rank", str(node)], under(node))
            return others.enter_context(server).pid

        pids = [start(node) for node in range(1, count)]
        with rig.serve(name, model, [*flags, "--node-rank", "0"], under(0)) as url:
            if f"{count} ranks are joined by NCCL" not in rig.server_log(name):
                raise RuntimeError("the ranks are not joined by NCCL")
            yield url, pids


def nccl_mini(rig: Rig, model: Path, flags: list[str], name: str) -> list[Line]:
    with nodes(rig, name, model, 2, flags) as (url, _):
        return [rig.check_mini(name, url, model, LIMIT_FP8)]


def nccl_cut(rig: Rig, reference: Reference, flags: list[str], name: str) -> list[Line]:
    with nodes(rig, name, reference.folder, 8, flags) as (url, _):
        return [reference.check(rig, name, url, "short")]


def nccl(rig: Rig) -> list[Job]:
    """Every all-reduce waits for each process to have its turn on the card, so other jobs would slow it many times."""
    jobs = [
        Job(
            f"{DEEPSEEK_MINI.name}, NCCL, two ranks, -ep",
            partial(nccl_mini, rig, DEEPSEEK_MINI, ["-tp", "2", "-ep"]),
            ALONE,
        ),
        Job(f"{MIXTRAL_MINI.name}, NCCL, two ranks", partial(nccl_mini, rig, MIXTRAL_MINI, ["-tp", "2"]), ALONE),
    ]
    reference = references.cut(rig, WIDE)
    for layout, flags in WIDE_LAYOUTS.items():
        jobs.append(
            Job(
                f"{WIDE} cut, NCCL, {layout}",
                partial(nccl_cut, rig, reference, ["-tp", "8", *flags]),
                ALONE,
                (reference.job,),
            )
        )
    return jobs


def data_parallel(rig: Rig) -> list[Job]:
    """Each rank holds all heads and the whole vocabulary, so eight take the card."""
    two, wide = sharing(2, "-dp"), [*SHORT_STEPS, "-ep"]
    reference = references.cut(rig, WIDE)
    minis = {"-dp 2 -ep, two drafts": (DEEPSEEK_MINI, ["-ep", *DRAFTS]), "-dp 2": (MIXTRAL_MINI, [])}
    jobs = []
    for layout in ("-dp 8", "-dp 2 -tp 4"):
        flags = [*layout.split(), *wide]
        jobs.append(cut(rig, f"{WIDE} cut, {layout} -ep", WIDE, flags + on_one_card(8), SETS, more_gb=ALONE))
        through_nccl = partial(nccl_cut, rig, reference, flags)
        jobs.append(Job(f"{WIDE} cut, NCCL, {layout} -ep", through_nccl, ALONE, (reference.job,)))
    for layout, (model, flags) in minis.items():
        jobs.append(mini(rig, f"{model.name}, {layout}", model, two + flags, LIMIT_FP8, ranks=2))
        jobs.append(Job(f"{model.name}, NCCL, {layout}", partial(nccl_mini, rig, model, ["-dp", "2", *flags]), ALONE))
    return jobs
