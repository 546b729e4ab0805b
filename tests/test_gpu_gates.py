"""The parts of `scripts/check_gpu.py` that decide what passes, and what runs when. They need no GPU."""

import json
import shutil
import threading
import time
from pathlib import Path

import pytest
from gpu_checks.recording import ACTIVATIONS_AND_KV, Recording
from gpu_checks.report import CannotRun, Status, verdict
from gpu_checks.schedule import ALONE, Job, Schedule
from gpu_checks.speed_gate import TOLERANCES, SpeedGate

YARDSTICK = Path(__file__).parent / "yardstick"
RECORDED = {"tpot_ms": 10.0, "output_tok_s": 1000.0, "warm_start_s": 3.0}


@pytest.fixture
def speed_file(tmp_path):
    file = tmp_path / "speed.json"
    file.write_text(json.dumps({"version": 1, "cards": {"card": {"case": RECORDED}}}))
    return file


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({}, Status.OK),
        ({"tpot_ms": 10.7, "output_tok_s": 940.0, "warm_start_s": 3.8}, Status.OK),
        ({"tpot_ms": 5.0, "output_tok_s": 2000.0}, Status.OK),
        ({"ttft_ms": 1e6}, Status.OK),
        ({"tpot_ms": 10.9}, Status.FAIL),
        ({"output_tok_s": 920.0}, Status.FAIL),
        ({"warm_start_s": 4.0}, Status.FAIL),
    ],
)
def test_speed_is_held_to_the_cards_record(speed_file, change, status):
    before = speed_file.read_text()
    assert SpeedGate(speed_file, "card").hold("case", RECORDED | change, list(RECORDED)).status is status
    assert speed_file.read_text() == before


@pytest.mark.parametrize(("card", "case"), [("another card", "case"), ("card", "another case")])
def test_speed_without_a_record_is_skipped_and_shown(speed_file, card, case):
    line = SpeedGate(speed_file, card).hold(case, RECORDED, list(RECORDED))
    assert line.status is Status.SKIP
    assert "tpot_ms 10.0" in line.result


def test_recorded_speed_gates_the_next_run_but_not_its_own(speed_file):
    slow = {"tpot_ms": 20.0}
    assert SpeedGate(speed_file, "new", record=True).hold("case", slow, list(slow)).status is Status.SKIP
    assert SpeedGate(speed_file, "new").hold("case", slow, list(slow)).status is Status.OK
    assert SpeedGate(speed_file, "new").hold("case", {"tpot_ms": 30.0}, list(slow)).status is Status.FAIL
    assert SpeedGate(speed_file, "card", record=True).hold("case", slow, list(slow)).status is Status.FAIL


def test_another_version_of_the_speed_file_is_refused(speed_file):
    speed_file.write_text('{"version": 2}')
    with pytest.raises(ValueError, match="version 2"):
        SpeedGate(speed_file, "card")


def test_every_figure_in_the_speed_file_has_a_tolerance():
    cards = SpeedGate(YARDSTICK / "speed.json", "").stored["cards"]
    figures = {figure for cases in cards.values() for case in cases.values() for figure in case}
    assert figures and figures <= set(TOLERANCES)


def test_the_minis_fp8_cache_limits_are_of_todays_weights(deepseek_mini, mixtral_mini):
    for model in (deepseek_mini, mixtral_mini):
        recording = Recording(YARDSTICK / "minis" / model.name)
        assert recording.is_of(model)
        assert recording.limit(ACTIVATIONS_AND_KV, "short") > 0


def test_a_recording_is_stale_once_the_weights_or_the_config_change(mixtral_mini, tmp_path):
    recording = Recording(YARDSTICK / "minis" / mixtral_mini.name)
    folder = shutil.copytree(mixtral_mini, tmp_path / "copy")
    assert recording.is_of(folder)

    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[8 + int.from_bytes(weights[:8], "little")] ^= 1
    (folder / "model.safetensors").write_bytes(weights)
    assert not recording.is_of(folder)

    shutil.copy(mixtral_mini / "model.safetensors", folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 1e4}))
    assert not recording.is_of(folder)


class Card:
    """Notes which jobs were on it together."""

    def __init__(self):
        self.lock = threading.Lock()
        self.present = set()
        self.crowds = []

    def run(self, name):
        with self.lock:
            self.present.add(name)
            self.crowds.append(set(self.present))
        time.sleep(0.02)
        with self.lock:
            self.present.remove(name)
        return [verdict(name, True, "")]


def statuses(jobs, lacked_memory=lambda job: False):
    outcomes = Schedule(jobs, 10, 4, lacked_memory).outcomes()
    return [(line.name, line.status) for outcome in outcomes for line in outcome.lines]


def test_jobs_that_fit_run_at_the_same_time():
    both = threading.Barrier(2, timeout=60)
    jobs = [Job(name, lambda name: [verdict(name, both.wait() >= 0, "")], 5) for name in "ab"]
    assert dict(statuses(jobs)) == {"a": Status.OK, "b": Status.OK}


def test_jobs_keep_within_the_memory_and_timed_ones_run_alone_and_last():
    card = Card()
    sizes = {"timed": ALONE, "a": 4, "b": 4, "c": 4, "large": 9, "none": 0}
    lines = statuses([Job(name, card.run, size) for name, size in sizes.items()])
    assert len(lines) == len(sizes)
    assert card.crowds[-1] == {"timed"}
    assert all(sum(map(sizes.get, crowd)) <= 10 for crowd in card.crowds[:-1])


def test_a_checkpoint_is_written_once_and_deleted_before_the_next_large_one():
    events = []

    def job(name, *needs):
        return Job(name, lambda name: events.append(name) or [], ALONE, needs, lambda: events.append(f"-{name}"))

    statuses([job("a", job("first")), job("b", job("first")), job("c", job("second"))])
    assert [it for it in events if it not in ("-a", "-b", "-c")] == [
        "first",
        "a",
        "b",
        "-first",
        "second",
        "c",
        "-second",
    ]


@pytest.mark.parametrize(("error", "status"), [(CannotRun("no tool"), Status.SKIP), (KeyError("bug"), Status.FAIL)])
def test_a_job_that_cannot_run_never_passes_and_nor_do_those_that_need_it(error, status):
    def broken(name):
        raise error

    card = Card()
    jobs = [Job("user", card.run, 1, (Job("needed", broken, 1),)), Job("other", card.run, 1)]
    assert dict(statuses(jobs)) == {"needed": status, "user": status, "other": Status.OK}


def test_a_job_that_found_the_card_full_gets_one_more_try():
    failing = Job("a", lambda name: [verdict(name, False, "")], 1)
    assert statuses([failing], lambda job: True) == [("a", Status.NOTE), ("a", Status.FAIL)]
    assert statuses([failing]) == [("a", Status.FAIL)]
