"""Runs a command with a time limit, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Where ./dev has built the programs under test.
BUILD = ROOT / os.environ.get("DEV_BUILD", "build")
CORES = len(os.sched_getaffinity(0))

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Finished:
    # None after a timeout, negative after a signal.
    status: int | None
    # Standard output and standard error together.
    output: str

    def describe(self) -> str:
        if self.status is None:
            ending = "timed out"
        elif self.status < 0:
            ending = f"killed by signal {-self.status}"
        else:
            ending = f"exit status {self.status}"
        return f"{self.output}[{ending}]"


def run(command: Command, timeout: float, env: Mapping[str, str] | None = None) -> Finished:
    """Runs in the repository's root, with `env` added to the environment."""
    # A file, since a stray child would hold a pipe open.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, "CCL_SOCKET_IFNAME": "lo", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            status: int | None = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            # A launcher needs the chance to stop ranks that are in other process groups.
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return Finished(status, output.read().decode(errors="replace"))
