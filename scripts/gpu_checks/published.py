"""Published weights in block FP8: their accuracy on real text, their chats, and their speed beside random weights."""

import importlib.util
import json
import sys
from functools import partial
from pathlib import Path

from . import checkpoints, references
from .checkpoints import Checkpoint
from .recording import Recording
from .references import SETS, Reference
from .report import CannotRun, Line, Status, last_line, verdict
from .rig import BACKENDS, DECODE_PATHS, MODEST, PATIENCE_S, ROOT, YARDSTICK, Rig
from .schedule import ALONE, Job
from .speed import CONTEXT, hold_cases, run_load

NAME = "granite-1b-fp8"
RANDOM_SHAPE = "granite-1b-mixtral"
RECORDING = Recording(YARDSTICK / "real-models" / NAME)
SERVER_GB = 5
REFERENCE_GB = 14
CASES = ["c1", "c32", "prefill"]

SYSTEM = "You are a concise assistant."
# Rounding may change a reply's wording, so each is held only to the fact that it must state.
QUESTIONS = {
    "What is the capital of France?": "Paris",
    "Translate 'good morning' into German.": "Guten Morgen",
    "Which gas do plants absorb from the air?": "carbon dioxide",
    "Who wrote Hamlet?": "Shakespeare",
    "My dog is called Biscuit and my cat is called Pepper. What is my cat called?": "Pepper",
}


def convert(rig: Rig, name: str, path: Path) -> None:
    passed, output = rig.run(name, sys.executable, ROOT / "scripts/granite_to_fp8.py", path)
    if last_line(output).startswith("cannot download"):
        raise CannotRun(f"{rig.work / NAME} is not there, and granite_to_fp8.py {last_line(output)}")
    if not passed:
        raise RuntimeError(f"granite_to_fp8.py failed: {last_line(output)}")


def checkpoint(rig: Rig) -> Checkpoint:
    return checkpoints.written(rig.work / NAME, partial(convert, rig), 0)


def chats(name: str, url: str) -> Line:
    """Every second reply is streamed. Each must state its fact, and end by itself."""
    if not importlib.util.find_spec("openai"):
        return Line(name, Status.SKIP, "the openai package is not installed")
    import openai
    from openai.types.chat import ChatCompletionMessageParam

    replies = []
    passed = True
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=PATIENCE_S, max_retries=0) as client:
        model = client.models.list().data[0].id
        for index, (question, fact) in enumerate(QUESTIONS.items()):
            messages: list[ChatCompletionMessageParam] = [
                {"role": "system", "content": SYSTEM},
                {"role": "user", "content": question},
            ]
            if index % 2:
                stream = client.chat.completions.create(
                    model=model, messages=messages, temperature=0, max_tokens=200, stream=True
                )
                chunks = [chunk.choices[0] for chunk in stream if chunk.choices]
                text = "".join(chunk.delta.content or "" for chunk in chunks)
                stopped = chunks[-1].finish_reason == "stop"
            else:
                choice = client.chat.completions.create(
                    model=model, messages=messages, temperature=0, max_tokens=200
                ).choices[0]
                text = choice.message.content or ""
                stopped = choice.finish_reason == "stop"
            passed &= stopped and fact.lower() in text.lower()
            replies.append(text)
    return verdict(name, passed, json.dumps(replies, ensure_ascii=False))


def accuracy(rig: Rig, reference: Reference, flags: list[str], with_chats: bool, name: str) -> list[Line]:
    with rig.serve(name, reference.folder, MODEST + flags) as url:
        lines = [reference.check(rig, name, url, prompts) for prompts in SETS]
        return lines + ([chats(f"{name}, chats", url)] if with_chats else [])


def speed(rig: Rig, model: Checkpoint, name: str) -> list[Line]:
    """Trained routers spread random tokens and real text differently, so it takes both."""
    with rig.serve(name, model.folder, CONTEXT) as url:
        random_tokens = run_load(rig, name, url, CASES)
        text = run_load(rig, name, url, CASES, "--text", RECORDING.logprobs("long"))
    return hold_cases(rig, f"{name}, random tokens", random_tokens) + hold_cases(rig, f"{name}, text", text)


def jobs(rig: Rig) -> list[Job]:
    trained = checkpoint(rig)
    recorded = references.recorded(rig, trained, RECORDING, ["--keep-prompts"], REFERENCE_GB)
    reference = Reference(trained.folder, RECORDING, recorded)
    paths: dict[str, list[str]] = {"prefill": [], **DECODE_PATHS}
    jobs = []
    for path, flags in paths.items():
        for backend in BACKENDS:
            run = partial(accuracy, rig, reference, ["--moe-backend", backend, *flags], path == "prefill")
            jobs.append(Job(f"{NAME}, {backend}, {path}", run, SERVER_GB, (recorded,)))
    untrained = checkpoints.random_weights(rig, RANDOM_SHAPE, rig.work / RANDOM_SHAPE)
    return [
        *jobs,
        Job(NAME, partial(speed, rig, trained), ALONE, (trained.job,)),
        Job(f"{NAME}, random weights", partial(speed, rig, untrained), ALONE, (trained.job, untrained.job)),
    ]
