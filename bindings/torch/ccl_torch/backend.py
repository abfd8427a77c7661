"""Makes the back end for a group. The native module is loaded for the first one."""

import atexit
import functools
import importlib
import signal
import sys
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist

from .rendezvous import Rendezvous


def create(group: dist.distributed_c10d._DistributedBackendOptions, _options: object) -> object:
    return join(
        group.store, group.group_rank, group.group_size, group.timeout, group.global_ranks_in_group
    )


def join(
    store: dist.Store, rank: int, size: int, timeout: timedelta, global_ranks: Sequence[int]
) -> object:
    native = _load()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        native.watch_interrupts()
    with Rendezvous(store, rank, size, timeout, global_ranks) as rendezvous:
        return native.create(rendezvous, rank, size, timeout, global_ranks)


@functools.cache
def _load() -> ModuleType:
    built_for = Path(__file__).with_name("torch_version.txt").read_text().strip()
    advice = (
        "Build it again in this environment, from ccl's checkout or git URL: "
        "pip install --force-reinstall --no-deps --no-cache-dir ."
    )
    # PyTorch's C++ interface differs between releases. The suffix only names the accelerator.
    if torch.__version__.partition("+")[0] != built_for.partition("+")[0]:
        raise ImportError(
            f"ccl_torch was built for PyTorch {built_for}, not {torch.__version__}. {advice}"
        )
    try:
        native = importlib.import_module("._native", __package__)
    except ImportError as error:
        raise ImportError(f"ccl_torch does not fit this PyTorch: {error}. {advice}") from error
    atexit.register(_drain, native)
    return native


def _drain(native: ModuleType) -> None:
    """A program that ends with an exception or a failing status must not wait for other ranks."""
    # multiprocessing calls the exit handlers of a forked child itself, and then skips C's.
    native.drain_all(hasattr(sys, "last_value"), sys._getframe().f_back is None)
