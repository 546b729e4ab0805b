"""Drafts that are looked up, on published weights: they change no reply, and keep their recorded speed."""

import contextlib
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

from . import published
from .report import Line, Status, last_line, verdict
from .rig import MODEST, ROOT, Rig, metric, post
from .schedule import ALONE, Job

METHODS = ["suffix", "ngram"]
NO_DRAFTS = "none"
# Rounding may change a word of the copy.
LEAST_LIKENESS = 0.9
COPIES = 5
# They arrive within three seconds.
CHAT_CLIENTS = 20
MAX_TOKENS = 400

PASSAGE = (
    "The ferry leaves the north pier at seven each morning, unless the wind is above thirty knots. Its first stop is "
    "a small island with a lighthouse, a bakery, and about forty sheep. The keeper of the lighthouse meets the boat, "
    "takes the mail, and hands over a crate of empty bottles. From there the route turns east along the coast, past "
    "two villages and an old salt works that closed many years ago. Passengers who want the morning train should "
    "leave at the second village, where a bus waits beside the church. Everyone else stays on board until the market "
    "town, which the ferry reaches shortly before noon. The crew then has an hour to unload the cargo, wash the deck "
    "and eat lunch. On the way home the boat carries flour, timber, school children and sometimes a doctor. In winter "
    "the last part of the trip is made in the dark, and the captain steers by the lamp on the island. Tickets are "
    "sold on board, bicycles travel free, and dogs must be kept on a lead."
)
COPY = f"Repeat the following text exactly, word for word, and write nothing else.\n\n{PASSAGE}"
# Drafts are nearly always right in the first reply, and often wrong in the others.
QUESTIONS = [
    COPY,
    f"Rewrite the following text in the past tense.\n\n{PASSAGE}",
    "Write a Python class for a stack, with push, pop and peek.",
]


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int


def ask(url: str, question: str) -> Reply:
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": MAX_TOKENS}
    reply = post(f"{url}/v1/chat/completions", body)
    return Reply(reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"])


def accepted_drafts(url: str) -> int:
    return round(metric(url, "vllm:spec_decode_num_accepted_tokens_total"))


@contextlib.contextmanager
def serve_each(
    rig: Rig, name: str, model: Path, methods: Sequence[str], flags: Sequence[str]
) -> Iterator[dict[str, str]]:
    """The URLs of a server with no drafts and of one for each method, which start together."""
    with contextlib.ExitStack() as stack:
        drafting: dict[str, list[str]] = {NO_DRAFTS: []}
        drafting |= {method: ["--speculative-config", json.dumps({"method": method})] for method in methods}
        servers = {
            method: stack.enter_context(rig.start(f"{name} {method}", model, [*MODEST, *flags, *own_flags]))
            for method, own_flags in drafting.items()
        }
        yield {method: rig.url_as_asked(f"{name} {method}", server) for method, server in servers.items()}


def same_replies(rig: Rig, model: Path, name: str) -> list[Line]:
    """Only `--batch-invariant` promises that, since steps of other sizes round differently."""
    lines = []
    with (
        serve_each(rig, name, model, METHODS, ["--batch-invariant"]) as urls,
        ThreadPoolExecutor(len(QUESTIONS)) as clients,
    ):
        replies = {method: list(clients.map(partial(ask, url), QUESTIONS)) for method, url in urls.items()}
        rig.log(name).write_text("".join(f"{method}: {it}\n" for method in replies for it in replies[method]))
        for method in METHODS:
            same = sum(ours == plain for ours, plain in zip(replies[method], replies[NO_DRAFTS], strict=True))
            accepted = accepted_drafts(urls[method])
            result = f"{same} of {len(QUESTIONS)} as with no drafts; {accepted} drafts accepted"
            lines.append(verdict(f"{name}, {method}", same == len(QUESTIONS) and accepted > 0, result))
    return lines


def copied_tok_s(url: str) -> float:
    """From the request to the whole reply. The median leaves out the first copy, whose prompt is not cached."""
    rates = []
    for _ in range(COPIES):
        began = time.monotonic()
        reply = ask(url, COPY)
        rates.append(reply.tokens / (time.monotonic() - began))
        if SequenceMatcher(a=reply.text.split(), b=PASSAGE.split(), autojunk=False).ratio() < LEAST_LIKENESS:
            raise RuntimeError(f"the model did not copy the passage, but wrote {reply.text!r}")
    return round(statistics.median(rates), 1)


def chat_tpot_ms(rig: Rig, name: str, url: str) -> float:
    """After random tokens a trained model repeats itself, which would flatter drafts."""
    flags = ["--url", url, "--clients", CHAT_CLIENTS, "--text", published.RECORDING.logprobs("long")]
    return float(last_line(rig.run_script(name, ROOT / "scripts/short_chat.py", *flags)))


def speed(rig: Rig, model: Path, name: str) -> list[Line]:
    with serve_each(rig, name, model, ["suffix"], []) as urls:
        # Chats come first, so that copying has to overcome the odds that they have taught the scheduler.
        chat = {method: chat_tpot_ms(rig, name, url) for method, url in urls.items()}
        in_chats = accepted_drafts(urls["suffix"])
        copying = {method: copied_tok_s(url) for method, url in urls.items()}
        in_copies = accepted_drafts(urls["suffix"]) - in_chats
    figures = {method: {"copied_tok_s": copying[method], "tpot_ms": chat[method]} for method in urls}
    gain = copying["suffix"] / copying[NO_DRAFTS]
    loss = chat["suffix"] / chat[NO_DRAFTS] - 1
    gained = f"{gain:.2f} times as fast; {in_copies} drafts accepted"
    lost = f"time a token {loss:+.1%}; {in_chats} drafts accepted"
    return [
        rig.speed.hold(f"{name}, {NO_DRAFTS}", figures[NO_DRAFTS], ["copied_tok_s", "tpot_ms"]),
        # What drafts gain in a chat depends on the replies that were drawn.
        rig.speed.hold(f"{name}, suffix", figures["suffix"], ["copied_tok_s"]),
        Line(f"{name}, copying", Status.NOTE, gained),
        Line(f"{name}, chat", Status.NOTE, lost),
    ]


def jobs(rig: Rig) -> list[Job]:
    trained = published.checkpoint(rig)
    servers_gb = (1 + len(METHODS)) * published.SERVER_GB
    return [
        Job("drafts, greedy replies", partial(same_replies, rig, trained.folder), servers_gb, (trained.job,)),
        Job(f"{published.NAME}, drafts", partial(speed, rig, trained.folder), ALONE, (trained.job,)),
    ]
