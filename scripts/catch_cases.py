"""The cases of a Catch2 program, each in its own process so that a crash costs only itself."""

import functools
import re
from collections.abc import Mapping

from scripts.outcome import Case, Outcome, Verdict, settled
from scripts.process import Command, run

CASE_LIMIT_S = 180


def run_case(program: Command, name: str, env: Mapping[str, str]) -> Outcome:
    pattern = re.sub(r'([\\,\[\]*~"])', r"\\\1", name)
    finished = run([*program, pattern], CASE_LIMIT_S, env)
    # Catch2 2.13 succeeds when it has run nothing.
    if finished.status != 0 or "No test cases matched" in finished.output:
        return Outcome(Verdict.FAILED, finished.describe())
    if skip := re.search(f"^SKIPPED: {re.escape(name)}: (.*)", finished.output, re.MULTILINE):
        return Outcome(Verdict.SKIPPED, skip[1])
    return Outcome(Verdict.PASSED)


def catch_cases(program: Command, env: Mapping[str, str]) -> list[Case]:
    usage = run([*program, "--help"], 60, env)
    if usage.status != 0:
        return [settled("starting the program", Verdict.FAILED, usage.describe())]
    version_2 = "--list-test-names-only" in usage.output
    flags = ["--list-test-names-only"] if version_2 else ["--list-tests", "--verbosity", "quiet"]
    listing = run([*program, *flags], 60, env)
    names = listing.output.splitlines()
    # Catch2 2.13 exits with the number of cases.
    if not names or listing.status != (min(len(names), 255) if version_2 else 0):
        return [settled("listing the cases", Verdict.FAILED, listing.describe())]
    return [Case(name, functools.partial(run_case, program, name, env)) for name in names]
