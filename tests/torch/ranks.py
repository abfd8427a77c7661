"""Runs a function on several ranks. They are forked, since importing PyTorch takes seconds.

Nothing here imports ccl_torch, so every case also checks that PyTorch finds the back end.
"""

import contextlib
import functools
import multiprocessing
import multiprocessing.connection
import os
import tempfile
from collections.abc import Callable
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch", reason="no PyTorch, which ./dev installs with micromamba")
dist = torch.distributed

# The cases wait for events, so this only ends a case that hangs.
LIMIT_S = 300
PROCESSES = multiprocessing.get_context("fork")

os.environ["CCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# A forked child cannot use its parent's OpenMP threads.
torch.set_num_threads(1)


def join(store: object, rank: int, size: int, backend: str = "ccl", limit: float = LIMIT_S) -> None:
    timeout = timedelta(seconds=limit)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def fork_ranks(size: int, body: Callable[[int, object], None]) -> list[int | None]:
    """Runs `body(rank, store)` on each rank, and returns the exit statuses."""
    with tempfile.TemporaryDirectory() as scratch:

        def main(rank: int) -> None:
            store = dist.FileStore(f"{scratch}/store", -1)
            store.set_timeout(timedelta(seconds=LIMIT_S))
            body(rank, store)

        ranks = [PROCESSES.Process(target=main, args=(rank,)) for rank in range(size)]
        with contextlib.ExitStack() as cleanup:
            for process in ranks:
                process.start()
                cleanup.callback(process.join)
                cleanup.callback(process.kill)
            # A rank that has failed an assertion may leave the others waiting.
            while all(process.exitcode != 1 for process in ranks):
                running = [process.sentinel for process in ranks if process.exitcode is None]
                if not running or not multiprocessing.connection.wait(running, LIMIT_S):
                    break
        return [process.exitcode for process in ranks]


def on_ranks(size: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Makes a case run on each rank of a new default group."""

    def decorate(case: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(case)
        def run(**parameters: object) -> None:
            def body(rank: int, store: object) -> None:
                join(store, rank, size)
                case(**parameters)
                dist.destroy_process_group()

            assert fork_ranks(size, body) == [0] * size

        return run

    return decorate


def meet(name: str) -> None:
    """A barrier that does not use the back end."""
    store = dist.group.WORLD.get_group_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{rank}" for rank in range(dist.get_world_size())])
