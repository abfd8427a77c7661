"""What every kind of test has in common."""

import enum
from collections.abc import Callable
from dataclasses import dataclass


class Verdict(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str = ""


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[], Outcome]


def settled(name: str, verdict: Verdict, detail: str) -> Case:
    """Stands for cases that cannot even be listed."""
    return Case(name, lambda: Outcome(verdict, detail))
