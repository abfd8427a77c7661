"""Without PyTorch a file is skipped as a whole, which pytest would take for a failure."""

import pytest


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and session.config.getoption("skip"):
        session.exitstatus = pytest.ExitCode.OK
