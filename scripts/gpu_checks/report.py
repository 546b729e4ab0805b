"""The lines that the checks report."""

from dataclasses import dataclass
from enum import Enum


class Status(Enum):
    OK = "ok"
    FAIL = "FAIL"
    # A check that could not run, or has nothing to be held to.
    SKIP = "skip"
    # Not a check.
    NOTE = "note"


@dataclass(frozen=True)
class Line:
    name: str
    status: Status
    result: str

    @property
    def passed(self) -> bool:
        return self.status is Status.OK


class CannotRun(Exception):
    """This machine lacks something that a check needs, so the check is skipped."""


def verdict(name: str, passed: bool, result: str) -> Line:
    return Line(name, Status.OK if passed else Status.FAIL, result)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
