"""Prints the size and the compile time of the two smallest examples beside their budgets.

It only reports: the exit status is 0 whether they are met or not.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from scripts.process import Command, run
from scripts.toolchain import NVCC

HOST = ["g++", "-std=c++20", "-Iinclude", "examples/host_all_reduce.cpp", "-lfmt", "-pthread"]
CUDA = ["-std=c++20", "-Iinclude", "examples/cuda_all_reduce.cu", "-lfmt", "-arch=sm_90"]


class Cost(NamedTuple):
    kilobytes: float
    seconds: float


def output_of(command: Command) -> str:
    finished = run(command, 1800)
    if finished.status != 0:
        sys.exit(finished.describe())
    return finished.output


def measure(command: Command, repeats: int) -> Cost:
    """The stripped size, and the least processor time, which other work disturbs least."""
    times = []
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "program")
        for _ in range(repeats):
            before = os.times()
            output_of([*command, "-o", program])
            after = os.times()
            user = after.children_user - before.children_user
            times.append(user + after.children_system - before.children_system)
        output_of(["strip", program])
        return Cost(program.stat().st_size / 1000, min(times))


def report(name: str, measured: float, budget: int, unit: str) -> None:
    figure = f"{measured:,.1f}" if unit == "s" else f"{measured:,.0f}"
    verdict = "within" if measured <= budget else "OVER"
    cells = [name, f"{figure} {unit}", f"{budget:,} {unit}", f"{measured / budget:.0%}, {verdict}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev budgets", description=__doc__)
    parser.add_argument("--only", choices=["host", "cuda"], help="measure one of the two")
    parser.add_argument("--repeats", type=int, default=1, help="how often to time each build")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    print(output_of(["g++", "--version"]).splitlines()[0])
    print("Sizes are of stripped programs; 1 KB is 1,000 bytes. Times are processor time.\n")
    print("| Example | Measured | Budget | Used |\n|---|---|---|---|", flush=True)
    if options.only != "cuda":
        report("host: size at -Os", measure([*HOST, "-Os"], 1).kilobytes, 250, "KB")
        report("host: build at -O2", measure([*HOST, "-O2"], options.repeats).seconds, 8, "s")
    if options.only != "host" and NVCC is None:
        print("\nNo CUDA toolkit, so the CUDA example is left out.")
    elif options.only != "host":
        cost = measure([str(NVCC), *CUDA, "-O2"], options.repeats)
        report("CUDA, sm_90: size at -O2", cost.kilobytes, 3000, "KB")
        report("CUDA, sm_90: build at -O2", cost.seconds, 30, "s")


if __name__ == "__main__":
    main()
