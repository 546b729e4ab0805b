"""Runs jobs side by side as far as the card's memory allows, and then those that need the card alone."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from .report import CannotRun, Line, Status

ALONE = math.inf


@dataclass(frozen=True)
class Job:
    name: str
    # Takes the name, which its lines and logs begin with.
    run: Callable[[str], list[Line]] = field(compare=False)
    # The most GPU memory that it takes, or ALONE if it is timed or must not take turns on the card.
    gpu_gb: float = field(compare=False)
    needs: tuple["Job", ...] = field(default=(), compare=False)
    # Called once no job is left that needs this one.
    clean_up: Callable[[], None] = field(default=lambda: None, compare=False)


@dataclass(frozen=True)
class Outcome:
    job: Job
    lines: list[Line]
    seconds: float

    def has(self, status: Status) -> bool:
        return any(line.status is status for line in self.lines)


def attempt(job: Job) -> Outcome:
    """Whatever goes wrong in one job is a failed line, and the others go on."""
    began = time.monotonic()
    try:
        lines = job.run(job.name)
    except CannotRun as reason:
        lines = [Line(job.name, Status.SKIP, str(reason))]
    except Exception as error:
        lines = [Line(job.name, Status.FAIL, f"{type(error).__name__}: {error}")]
    return Outcome(job, lines, time.monotonic() - began)


def with_needs(jobs: list[Job]) -> list[Job]:
    """Each job once, after all that it needs."""
    return list(dict.fromkeys(each for job in jobs for each in [*with_needs(list(job.needs)), job]))


def in_order(jobs: list[Job]) -> list[Job]:
    """What the sharing jobs wait for comes first, and the jobs that run alone come last."""
    awaited = with_needs([need for job in jobs if job.gpu_gb != ALONE for need in job.needs])
    return sorted(with_needs(jobs), key=lambda job: (job not in awaited, job.gpu_gb == ALONE))


class Schedule:
    def __init__(self, jobs: list[Job], card_gb: float, at_once: int, lacked_memory: Callable[[Job], bool]) -> None:
        """`lacked_memory` says whether a failed job found the card full, in which case it runs again alone."""
        self.card_gb = card_gb
        self.at_once = at_once
        self.lacked_memory = lacked_memory
        self.waiting = in_order(jobs)
        self.claims = {job: min(job.gpu_gb, card_gb) for job in self.waiting}
        self.running: dict[Future[Outcome], Job] = {}
        self.done: dict[Job, Outcome] = {}
        self.to_clean: list[Job] = []

    def outcomes(self) -> Iterator[Outcome]:
        """Gives each job's outcome as it ends."""
        try:
            with ThreadPoolExecutor(self.at_once) as pool:
                while self.waiting or self.running:
                    while job := self.next_job():
                        self.waiting.remove(job)
                        self.to_clean.append(job)
                        self.running[pool.submit(self.attempt_if_possible, job)] = job
                    for future in wait(self.running, return_when=FIRST_COMPLETED).done:
                        del self.running[future]
                        yield self.finish(future.result())
                    self.clean_up(with_needs([*self.waiting, *self.running.values()]))
        finally:
            self.clean_up([])

    def next_job(self) -> Job | None:
        """A job that does not fit holds back the later ones, or small jobs would keep a large one waiting."""
        job = next((job for job in self.waiting if all(need in self.done for need in job.needs)), None)
        if job is None or len(self.running) >= self.at_once:
            return None
        claims = [self.claims[each] for each in (job, *self.running.values())]
        fits = sum(claims) <= self.card_gb and max(claims) < self.card_gb
        return job if fits or not self.running else None

    def attempt_if_possible(self, job: Job) -> Outcome:
        for status in (Status.FAIL, Status.SKIP):
            if unmet := [need.name for need in job.needs if self.done[need].has(status)]:
                return Outcome(job, [Line(job.name, status, f"it needs: {unmet[0]}")], 0)
        return attempt(job)

    def finish(self, outcome: Outcome) -> Outcome:
        job = outcome.job
        if outcome.has(Status.FAIL) and self.claims[job] < self.card_gb and self.lacked_memory(job):
            self.claims[job] = self.card_gb
            self.waiting.insert(sum(self.claims[each] < self.card_gb for each in self.waiting), job)
            return Outcome(job, [Line(job.name, Status.NOTE, "the card was full; it will run alone")], outcome.seconds)
        self.done[job] = outcome
        return outcome

    def clean_up(self, still_needed: list[Job]) -> None:
        for job in [job for job in self.to_clean if job not in still_needed]:
            self.to_clean.remove(job)
            job.clean_up()
