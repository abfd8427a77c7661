#!/usr/bin/env python3
"""Time ccl's float sum all-reduce beside Open MPI (cpu) or NCCL (cuda) and print the ratios.

It needs only ccl-compare-cpu or ccl-compare-cuda in its own folder. CCL_* and NCCL_* variables
reach the libraries.
"""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))
SIZES = {"cpu": "8,1K,32K,256K,1M,16M,64M", "cuda": "8,1K,32K,256K,1M,16M,256M"}
MODE_TITLES = {"blocking": "Shared memory", "graph": "Graph replay", "plain": "Plain launches"}
# The programs time each stage themselves. This limit is for a launcher that hangs.
RUN_LIMIT_S = 1800


class SetupError(Exception):
    """Something that the comparison needs is missing."""


@dataclass
class Run:
    """What the program reported for one number of ranks."""

    ranks: int
    succeeded: bool
    facts: dict[str, str] = field(default_factory=dict)
    # The median in microseconds, by mode, library and size.
    times: dict[str, dict[str, dict[int, float]]] = field(default_factory=dict)


def program(device: str) -> str:
    path = HERE / f"ccl-compare-{device}"
    if not path.exists():
        needs = "Open MPI" if device == "cpu" else "the CUDA toolkit"
        raise SetupError(f"{path} is missing; building it needs {needs}")
    return str(path)


def cpu_command(options: argparse.Namespace, ranks: int) -> list[str]:
    mpirun = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
    if mpirun is None:
        raise SetupError("Open MPI's mpirun is not on the PATH")
    command = [mpirun, "-np", str(ranks), "--oversubscribe", "--allow-run-as-root"]
    if options.bind_to:
        command += ["--bind-to", options.bind_to]
    settings = {
        "pml": "ob1",
        "btl": "self,vader",
        "oob_tcp_if_include": "lo",
        # Left to itself it counts physical cores, and would yield on hardware threads.
        "mpi_yield_when_idle": str(int(ranks > CORES)),
    }
    for name, value in settings.items():
        command += ["--mca", name, value]
    return [*command, program("cpu")]


def cuda_command(options: argparse.Namespace, ranks: int) -> list[str]:
    command = [program("cuda"), "--ranks", str(ranks), "--modes", options.modes]
    command += ["--nodes", options.nodes]
    if options.nccl:
        command += ["--nccl", str(options.nccl.resolve() / "lib/libnccl.so.2")]
    if options.max_ctas:
        command += ["--max-ctas", options.max_ctas]
    return command


def measure(options: argparse.Namespace, ranks: int) -> Run:
    command = (cpu_command if options.device == "cpu" else cuda_command)(options, ranks)
    command += ["--sizes", options.sizes, "--rounds", options.rounds, "--timeout", options.timeout]
    if options.only:
        command += ["--only", options.only]
    finished = subprocess.run(
        ["timeout", "--foreground", "--kill-after=5", str(RUN_LIMIT_S), *command],
        env={"CCL_SOCKET_IFNAME": "lo", **os.environ},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    run = Run(ranks, finished.returncode == 0)
    for line in finished.stdout.splitlines():
        if not line.startswith('{"'):
            print(line, file=sys.stderr)
            continue
        record = json.loads(line)
        if "fact" in record:
            run.facts[record["fact"]] = record["value"]
        else:
            row = run.times.setdefault(record["mode"], {}).setdefault(record["library"], {})
            row[record["bytes"]] = statistics.median(record["us"])
    return run


def size_label(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size % scale == 0:
            return f"{size // scale} {unit}"
    return f"{size} B"


def time_label(microseconds: float) -> str:
    decimals = 2 if microseconds < 10 else 1 if microseconds < 100 else 0
    return f"{microseconds:.{decimals}f}"


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |")


def print_table(mode: str, runs: list[Run]) -> None:
    measured = {run.ranks: run.times[mode] for run in runs if mode in run.times}
    sizes = sorted({size for rows in measured.values() for row in rows.values() for size in row})
    print()
    print_row([f"{MODE_TITLES[mode]}, µs", *map(size_label, sizes)])
    print_row(["---", *["---:"] * len(sizes)])
    cells: list[tuple[float, int, int]] = []
    for ranks, rows in measured.items():
        for library, row in rows.items():
            times = (time_label(row[size]) if size in row else "" for size in sizes)
            print_row([f"{ranks} ranks: {library}", *times])
        if len(rows) > 1:
            ours, *others = rows.values()
            ratios = {size: min(row[size] for row in others) / ours[size] for size in others[-1]}
            print_row(["ratio", *(f"**{ratios[s]:.2f}**" if s in ratios else "" for s in sizes)])
            cells += [(ratio, ranks, size) for size, ratio in ratios.items()]
    if cells:
        worst, ranks, size = min(cells)
        by_ranks = ", ".join(
            f"{statistics.geometric_mean(r for r, n, _ in cells if n == count):.2f}x at {count}"
            for count in dict.fromkeys(n for _, n, _ in cells)
        )
        mean = statistics.geometric_mean(ratio for ratio, _, _ in cells)
        print(f"\nGeometric mean **{mean:.2f}x** ({by_ranks} ranks).")
        print(f"Worst cell {worst:.2f}x ({ranks} ranks, {size_label(size)}).")


def processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def print_preamble(options: argparse.Namespace, runs: list[Run]) -> None:
    facts = {name: value for run in runs for name, value in run.facts.items()}
    names = [*(["ccl"] if options.only != "peer" else []), *filter(None, [facts.get("peer")])]
    hardware = facts.get("gpu") or f"{CORES} cores of {processor_name()}"
    print(f"## {' and '.join(names)} on {hardware}\n")
    print(f"Float sum all-reduce, out of place, every round checked. Median of {options.rounds}")
    other = "the best forced algorithm" if options.only == "algorithms" else "the peer"
    print(f"rounds of the slowest rank's time. A ratio is {other}'s time over ccl's.")
    if options.device == "cuda":
        caps = (f"{run.facts['max_ctas']} at {run.ranks} ranks" for run in runs)
        print(f"Most blocks a rank: {', '.join(caps)}. Nodes: {options.nodes}.")
    if any(run.facts.get("ranks_per_gpu", "1") != "1" for run in runs):
        print("Ranks are threads that share a GPU, so these figures show protocol, launch and")
        print("memory efficiency, **not NVLink**.")
    settings = sorted(
        f"`{name}={value}`"
        for name, value in os.environ.items()
        if name.startswith(("CCL_", "NCCL_", "OMPI_MCA_")) and name != "CCL_SECRET"
    )
    if settings:
        print(f"Set in the environment: {', '.join(settings)}.")


def rank_counts(text: str) -> list[int]:
    counts = [int(item) for item in text.split(",")]
    if min(counts) < 1:
        raise ValueError(text)
    return counts


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--ranks", type=rank_counts, help="default 2,4,8; on the cpu, those that have a core each")
    add("--sizes", help=f"default {SIZES['cpu']} (cpu) or {SIZES['cuda']} (cuda)")
    add("--rounds", default="7", help="default 7")
    add(
        "--only",
        choices=["ccl", "peer", "algorithms"],
        help="time one library alone, or ccl beside each algorithm that CCL_ALGO can force",
    )
    add("--timeout", default="30", metavar="SECONDS", help="limit on any one stage; default 30")
    add("--bind-to", metavar="WHAT", help="cpu: passed to mpirun, such as core or none")
    add("--nccl", type=Path, metavar="PREFIX", help="cuda: holds lib/libnccl.so.2")
    add("--nodes", default="1", help="cuda: hosts that the ranks pretend to be on; default 1")
    add("--modes", default="graph,plain", help="cuda: graph, plain or both")
    add(
        "--max-ctas",
        default=os.environ.get("CCL_MAX_CTAS"),
        metavar="N",
        help="cuda: blocks a rank for both libraries; default CCL_MAX_CTAS, else what fits",
    )
    options = parser.parse_args()
    options.sizes = options.sizes or SIZES[options.device]
    if not options.ranks:
        options.ranks = [n for n in (2, 4, 8) if options.device == "cuda" or n <= max(CORES, 2)]
    return options


def main() -> int:
    options = parse_options()
    runs: list[Run] = []
    try:
        for ranks in options.ranks:
            runs.append(measure(options, ranks))
            if not runs[-1].succeeded:
                break
    except SetupError as error:
        print(f"ccl-compare: {error}", file=sys.stderr)
        return 2
    measured = [run for run in runs if run.times]
    if measured:
        print_preamble(options, measured)
        for mode in MODE_TITLES:
            if any(mode in run.times for run in measured):
                print_table(mode, measured)
    if not runs[-1].succeeded:
        print(f"\n**Incomplete:** the run with {runs[-1].ranks} ranks failed.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
