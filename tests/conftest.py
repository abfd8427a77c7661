"""How pytest runs one test file for `meson test`. tests/meson.build passes these options."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from scripts.process import Finished, run

CATCH_LIMIT_S = 180


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--program", help="the Catch2 program that holds the cases of a C++ file")
    parser.addoption("--catch-version", default="3", help="the version of Catch2 in that program")
    parser.addoption("--skip", metavar="REASON", help="skip every case")
    parser.addoption("--sanitized", action="store_true", help="keep only `under_sanitizers` cases")
    parser.addoption("--asan-follows", action="store_true", help="skip `under_sanitizers` cases")
    parser.addoption("--tap", action="store_true", help="print TAP; use it with -p no:terminal")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("tap"):
        config.pluginmanager.register(TapReporter())


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix in (".cpp", ".cu") and parent.session.isinitpath(file_path):
        return CatchFile.from_parent(parent, path=file_path)
    return None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    if config.getoption("sanitized"):
        items[:] = [item for item in items if item.cls.under_sanitizers]
    if reason := config.getoption("skip"):
        for item in items:
            item.add_marker(pytest.mark.skip(reason=reason))
    if config.getoption("asan_follows"):
        for item in items:
            if item.cls.under_sanitizers:
                item.add_marker(pytest.mark.skip(reason="the asan suite runs the same case"))


def run_catch(config: pytest.Config, *arguments: str) -> Finished:
    emulator = os.environ.get("TEST_EMULATOR", "").split()
    return run([*emulator, config.getoption("program"), *arguments], CATCH_LIMIT_S)


class CatchFile(pytest.File):
    """The Catch2 cases of one source file. Hidden cases are ranks that other cases start."""

    def collect(self) -> Iterator[pytest.Item]:
        for name in self.names_in_source() if self.config.getoption("skip") else self.names():
            yield CatchCase.from_parent(self, name=name)

    def names_in_source(self) -> list[str]:
        """Counts the cases of a program that is not built."""
        return re.findall(r'^TEST_CASE\(\s*"(.+?)"(?:\)|,\s*"\[\w)', self.path.read_text(), re.M)

    def names(self) -> list[str]:
        version_2 = self.config.getoption("catch_version").startswith("2")
        flags = ["--list-test-names-only"] if version_2 else ["--list-tests", "--verbosity=quiet"]
        listing = run_catch(self.config, *flags, "--filenames-as-tags", f"[#{self.path.stem}]~[.]")
        names = listing.output.splitlines()
        # Catch2 2.13 exits with the number of cases.
        if not names or listing.status != (min(len(names), 255) if version_2 else 0):
            raise self.CollectError(f"cannot list the cases:\n{listing.describe()}")
        return names


class CatchCase(pytest.Item):
    """Runs in a process of its own, so that a crash or a hang fails only this case."""

    def runtest(self) -> None:
        finished = run_catch(self.config, re.sub(r'([\\,\[\]*~"])', r"\\\1", self.name))
        # Catch2 2.13 succeeds when it has run nothing.
        if finished.status != 0 or "No test cases matched" in finished.output:
            pytest.fail(finished.describe(), pytrace=False)
        if skip := re.search(f"^SKIPPED: {re.escape(self.name)}: (.*)", finished.output, re.M):
            pytest.skip(skip[1])

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class TapReporter:
    """Tells Meson the result of each case. Debian 12 has no package of pytest-tap."""

    def __init__(self) -> None:
        self.count = 0
        self.cpu_seconds = 0.0
        self.reports: list[pytest.TestReport | pytest.CollectReport] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.reports.append(report)
            self.pytest_runtest_logfinish(report.nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        """A case has a report for its setup, its call and its teardown."""
        failures = [report for report in self.reports if report.failed]
        skips = [report.longrepr[2] for report in self.reports if type(report.longrepr) is tuple]
        self.reports = []
        self.count += 1
        line = f"ok {self.count} {nodeid.replace('#', '')}"
        for report in failures:
            print(f"FAILED: {nodeid}\n{report.longreprtext}", file=sys.stderr)
            print(report.capstdout, report.capstderr, sep="", file=sys.stderr, flush=True)
        if failures:
            line = f"not {line}"
        elif skips:
            line += f" # SKIP {' '.join(skips[0].removeprefix('Skipped: ').split())}"
        # It includes the children that have ended, and for the first case the start of pytest.
        before, self.cpu_seconds = self.cpu_seconds, sum(os.times()[:4])
        print(f"{line}\n# {self.cpu_seconds - before:.2f} s of CPU", flush=True)

    def pytest_sessionfinish(self) -> None:
        print(f"1..{self.count}", flush=True)
