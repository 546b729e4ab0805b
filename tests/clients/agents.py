"""Runs real coding agents, set up as docs/agents.md says, against a server whose model is the script below.

scripts/clients starts this in a network namespace, where there is nothing but loopback and port 8000 is free.
"""

import argparse
import fcntl
import json
import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import urllib.request
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).resolve().parents[2]
RESULT = re.compile("<｜tool▁output▁begin｜>(.*?)<｜tool▁output▁end｜>", re.DOTALL)
ANSWER = "The work is done."
LEAST_CACHED = 0.9
SUM = "echo $((6 * 7))-ok"
PATCH = "*** Begin Patch\n*** Add File: new.txt\n+42-patched\n*** End Patch\n"
# Codex offers a custom tool and a tool search only to a model that it knows by name.
KNOWN_TO_CODEX = "gpt-5.5"


@dataclass
class Call:
    tool: str
    arguments: dict[str, Any]
    # What the agent's answer to the call must hold.
    result: str


@dataclass
class Agent:
    # The section of docs/agents.md.
    section: str
    command: list[str]
    resume: list[str]
    # The calls of each of the user's turns.
    turns: list[list[Call]]
    env: dict[str, str] = field(default_factory=dict)


CODEX = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]
CODEX_SUM = Call("exec_command", {"cmd": SUM}, "42-ok")
GET_GOAL = Call("goals__get_goal", {}, '"goal"')
AGENTS = {
    "codex": Agent("Codex", CODEX, ["resume", "--last"], [[CODEX_SUM, GET_GOAL], [CODEX_SUM]]),
    "codex-custom-tools": Agent(
        "Codex",
        [*CODEX, "--model", KNOWN_TO_CODEX],
        ["resume", "--last"],
        [
            [Call("apply_patch", {"input": PATCH}, "new.txt"), Call("exec_command", {"cmd": "cat new.txt"}, "42-pat")],
            [Call("tool_search", {"query": "get_goal"}, "### goals__get_goal"), GET_GOAL],
        ],
    ),
    "claude": Agent(
        "Claude Code",
        ["claude", "--allowedTools", "Bash", "--print"],
        ["--continue"],
        [
            [Call("Bash", {"command": SUM}, "42-ok")],
            [Call("ToolSearch", {"query": "select:CronList"}, "### CronList"), Call("CronList", {}, "No scheduled")],
        ],
    ),
    "opencode": Agent(
        "OpenCode",
        ["opencode", "run"],
        ["--continue"],
        [[Call("bash", {"command": SUM, "description": "Multiply"}, "42-ok")]] * 2,
        {f"OPENCODE_DISABLE_{what}": "1" for what in ("MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")},
    ),
}


def bring_up_loopback() -> None:
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        sys.exit("run this through scripts/clients, which keeps the agents off the network")
    siocsifflags, up_and_running = 0x8914, 0x41
    with socket.socket() as control:
        fcntl.ioctl(control, siocsifflags, struct.pack("16sH22x", b"lo", up_and_running))


def write_settings(section: str, home: Path) -> None:
    page = (ROOT / "docs/agents.md").read_text()
    match = re.search(rf"## {section}\n\nIn `~/(.*?)`:\n\n```\w+\n(.*?)```", page, re.DOTALL)
    assert match, f"docs/agents.md has no settings for {section}"
    (home / match[1]).parent.mkdir(parents=True)
    (home / match[1]).write_text(match[2])


def play_model(prompts: IO[str], replies: IO[str], script: list[Call | None], requests: list[dict[str, Any]]) -> None:
    """Answers with the script's next call, or where it has none with the end of a turn."""
    for line in prompts:
        request, step = json.loads(line), None
        # A request with no tools is an aside, such as for a title.
        if "## Tools\nThese tools" in request["prompt"]:
            step = script[len(requests)] if len(requests) < len(script) else None
            requests.append(request)
        reply = ANSWER
        if step:
            call = f"<｜tool▁call▁begin｜>{step.tool}<｜tool▁sep｜>{json.dumps(step.arguments)}<｜tool▁call▁end｜>"
            reply = f"I will call a tool.<｜tool▁calls▁begin｜>{call}<｜tool▁calls▁end｜>"
        if request["prompt"].endswith("<think>"):
            reply = f"Let me think.</think>{reply}"
        print(json.dumps(reply), file=replies, flush=True)


def take_turns(agent: Agent, programs: Path, home: Path) -> None:
    write_settings(agent.section, home)
    (work := home / "work").mkdir()
    env = {"HOME": str(home), "PATH": f"{programs}:{os.environ['PATH']}"} | agent.env
    for turn in range(len(agent.turns)):
        command = [*agent.command, *(agent.resume if turn else []), f"Do task {turn}."]
        run = subprocess.run(
            command, env=env, cwd=work, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
        )
        assert run.returncode == 0 and ANSWER in run.stdout, f"turn {turn} failed:\n{run.stdout}\n{run.stderr}"


def check(name: str, options: argparse.Namespace) -> str:
    agent = AGENTS[name]
    script = [step for calls in agent.turns for step in (*calls, None)]
    requests: list[dict[str, Any]] = []
    command = [options.server, ROOT / "tests/models/deepseek-v3-mini", options.template, "deepseek", KNOWN_TO_CODEX]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as server:
        try:
            assert server.stdout and server.stdout.readline() == "ready\n", "the server did not start"
            threading.Thread(target=play_model, args=(server.stdout, server.stdin, script, requests)).start()
            with tempfile.TemporaryDirectory(dir=options.out, ignore_cleanup_errors=True) as home:
                take_turns(agent, options.programs, Path(home))
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            metrics = direct.open("http://127.0.0.1:8000/metrics").read().decode()
        finally:
            server.kill()
            (options.out / f"{name}.json").write_text(json.dumps(requests, indent=1, ensure_ascii=False))

    errors = re.findall(r"^octavo_http_errors_total.* [1-9].*", metrics, re.MULTILINE)
    assert not errors, f"requests were refused: {errors}"
    assert len(requests) == len(script), f"{len(requests)} requests came, not {len(script)}"
    calls = [step for step in script if step]
    for call, result in zip(calls, RESULT.findall(requests[-1]["prompt"]), strict=True):
        assert call.result in result, f"{call.tool} gave {result!r}"
    cached = min(min(later["cached"] / earlier["tokens"], 1) for earlier, later in pairwise(requests))
    assert cached >= LEAST_CACHED, f"only {cached:.1%} of a prompt was cached in the next request"
    return f"{len(requests)} requests, {len(calls)} tool calls, no 4xx, at least {cached:.1%} of each prompt cached"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("server", "template", "programs", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("agents", nargs="*", help=f"of {', '.join(AGENTS)}; all unless given")
    options = parser.parse_args()
    if unknown := set(options.agents) - AGENTS.keys():
        parser.error(f"unknown agent {unknown.pop()}; use {', '.join(AGENTS)}")
    bring_up_loopback()
    for name in options.agents or AGENTS:
        print(f"{name}: ", end="", flush=True)
        print(check(name, options))


if __name__ == "__main__":
    main()
