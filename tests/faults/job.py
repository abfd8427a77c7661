"""Processes of tests/workers/rank_worker.cpp, which explains their steps, and what they say."""

import os
import re
import secrets
import signal
import socket
import subprocess
import tempfile
import time
import unittest
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from scripts.process import BUILD

WAIT_LIMIT_S = 90
# In an emulated guest, each look takes milliseconds from the ranks.
POLL_S = 0.1 if "TEST_IN_GUEST" in os.environ else 0.005
LAUNCH_VARIABLES = (
    "CCL_",
    "NCCL_",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_",
    "MASTER_",
    "OMPI_",
    "PMI",
    "SLURM_",
)


def plain_environment() -> dict[str, str]:
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(LAUNCH_VARIABLES)
    }
    return {**kept, "CCL_SOCKET_IFNAME": "lo"}


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def eventually(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + WAIT_LIMIT_S
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_S)
    return True


class Child:
    """A process whose output goes to a file, so that it never waits for a reader."""

    def __init__(self, command: Sequence[str | Path], env: Mapping[str, str]) -> None:
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            env={name: value for name, value in {**plain_environment(), **env}.items() if value},
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )

    def output(self, start: int = 0) -> str:
        size = os.fstat(self._output.fileno()).st_size
        return os.pread(self._output.fileno(), size - start, start).decode("latin-1")

    def tell(self, line: str) -> None:
        assert self.process.stdin
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()

    def end_input(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def kill(self) -> None:
        self.process.kill()

    def stop(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def wake(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self.kill()
        self.process.wait()
        self.end_input()
        self._output.close()


class Job:
    """The ranks of one communicator. A variable that is set to nothing is left out."""

    def __init__(self, case: "FaultCase", size: int, stack: str = "host", **env: str) -> None:
        self.case = case
        self.size = size
        self.stack = stack
        self.env = {"CCL_SECRET": secrets.token_hex(8), "CCL_TIMEOUT": "60", **env}
        self.children: dict[int, Child] = {}

    def __getitem__(self, rank: int) -> Child:
        return self.children[rank]

    def spawn(self, rank: int, words: str, prefix: Sequence[str] = (), **env: str) -> None:
        worker = self.case.build / "tests/rank_worker"
        child = Child([*prefix, worker, self.stack, *words.split()], {**self.env, **env})
        self.case.addCleanup(child.close)
        self.children[rank] = child

    def start_rank(self, rank: int, steps: str, prefix: Sequence[str] = (), **env: str) -> None:
        self.spawn(
            rank, f"launched {steps}", prefix, CCL_RANK=str(rank), CCL_SIZE=str(self.size), **env
        )

    def start(self, steps: str) -> "Job":
        """With ranks as threads for the stack in_process, and otherwise as processes."""
        if self.stack == "in_process":
            self.spawn(0, f"local:{self.size} {steps}")
        else:
            for rank in range(self.size):
                self.start_rank(rank, steps)
        return self

    def output(self) -> str:
        return "".join(child.output() for child in self.children.values())

    def others(self, *ranks: int) -> list[int]:
        return [rank for rank in range(self.size) if rank not in ranks]

    def said(self, rank: int, pattern: str) -> re.Match[str] | None:
        output = self.children[rank].output() if rank in self.children else self.output()
        return re.search(f"^rank {rank}: {pattern}", output, re.MULTILINE)

    def hear(self, ranks: Iterable[int], pattern: str) -> None:
        """Waits until each of the ranks has printed a line that starts with the pattern."""
        for rank in ranks:
            child = self.children.get(rank) or self.children[0]
            eventually(lambda: child.has_ended() or self.said(rank, pattern))  # noqa: B023
            if not self.said(rank, pattern):
                self.case.fail(f"rank {rank} did not say {pattern}:\n{self.output()}")

    def ready(self) -> "Job":
        self.hear(range(self.size), "ready")
        return self

    def resume(self) -> None:
        for child in self.children.values():
            child.end_input()

    def end(self, *but: int) -> None:
        """Waits for the processes to end, in any way but a crash, wrong data or a sanitizer."""
        for rank, child in self.children.items():
            if rank in but:
                continue
            eventually(child.has_ended)
            self.case.assertIn(child.process.returncode, (0, 1, -signal.SIGKILL), self.output())
            self.case.assertNotRegex(child.output(), "Sanitizer|runtime error|threw: wrong")

    def succeed(self, *but: int) -> None:
        self.end(*but)
        self.hear(self.others(*but), "done")


class FaultCase(unittest.TestCase):
    # Whether the asan and tsan suites run the class's cases too.
    under_sanitizers = False

    build = BUILD
