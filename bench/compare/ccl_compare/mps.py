"""NVIDIA's Multi-Process Service, which lets several processes run side by side on one GPU."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator

CONTROL = "nvidia-cuda-mps-control"
LIMIT_S = 30


@contextlib.contextmanager
def own_daemon() -> Iterator[dict[str, str]]:
    """Runs a daemon, and gives the variables that make a process its client. No other uses it."""
    with tempfile.TemporaryDirectory() as pipes, tempfile.TemporaryDirectory() as logs:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": pipes, "CUDA_MPS_LOG_DIRECTORY": logs}

        def control(*flags: str, commands: str = "") -> None:
            subprocess.run(
                [CONTROL, *flags],
                input=commands,
                text=True,
                env=os.environ | variables,
                # The daemon would hold a pipe open.
                stdout=subprocess.DEVNULL,
                timeout=LIMIT_S,
                check=True,
            )

        control("-d")
        try:
            yield variables
        finally:
            control(commands="quit\n")
