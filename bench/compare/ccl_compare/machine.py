"""What this machine has to measure with."""

import contextlib
import os
import platform
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Machine:
    hardware: str
    # Cores or GPUs.
    units: int
    # In bytes: of the host, or of each GPU.
    free_memory: int


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def field_of(path: str, name: str) -> str | None:
    for line in Path(path).read_text().splitlines():
        if line.startswith(name):
            return line.partition(":")[2].strip()
    return None


def free_host_memory() -> int:
    limits = [int((field_of("/proc/meminfo", "MemAvailable") or "0").split()[0]) * 1024]
    # A container's limit, under either version of cgroups.
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def host() -> Machine:
    processor = field_of("/proc/cpuinfo", "model name") or platform.machine()
    return Machine(f"{len(cores())} cores of {processor}", len(cores()), free_host_memory())


def gpus(facts: dict[str, str]) -> Machine:
    """From what ccl-compare-cuda --describe printed."""
    count = int(facts["gpus"])
    return Machine(f"{count} x {facts['gpu']}", count, int(facts["free_memory"]))
