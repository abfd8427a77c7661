"""Finds and runs Python test cases. As a program, it runs some and prints each outcome as JSON."""

import functools
import json
import sys
import unittest
from collections.abc import Iterable, Iterator

from scripts.outcome import Case, Outcome, Verdict
from scripts.process import ROOT


def run_unittest(test: unittest.TestCase) -> Outcome:
    result = unittest.TestResult()
    test.run(result)
    if not result.wasSuccessful():
        traces = (trace for _, trace in result.failures + result.errors)
        return Outcome(Verdict.FAILED, "\n".join(traces))
    if result.skipped:
        return Outcome(Verdict.SKIPPED, result.skipped[0][1])
    return Outcome(Verdict.PASSED)


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from flatten(test)
        else:
            yield test


def python_tests(pattern: str) -> list[unittest.TestCase]:
    paths = (path.relative_to(ROOT).with_suffix("") for path in sorted(ROOT.glob(pattern)))
    suite = unittest.defaultTestLoader.loadTestsFromNames([".".join(p.parts) for p in paths])
    return list(flatten(suite))


def as_cases(tests: Iterable[unittest.TestCase]) -> list[Case]:
    return [Case(test.id(), functools.partial(run_unittest, test)) for test in tests]


if __name__ == "__main__":
    for case in as_cases(python_tests(sys.argv[1])):
        outcome = case.run()
        print(json.dumps([case.name, outcome.verdict.value, outcome.detail]), flush=True)
