"""Prints the compile time and the size of the smallest programs."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from scripts.process import Command, run
from scripts.toolchain import CUDA_ROOT, NVCC

FLAGS = ["-std=c++20", "-Iinclude"]
SEPARATE = "-DCCL_SEPARATE_COMPILATION"
EMBEDDED = ["-fno-exceptions", "-fno-rtti", "-DCCL_NO_ENV", "-DCCL_NO_LOG"]


def output_of(command: Command) -> str:
    finished = run(command, 1800)
    if finished.status != 0:
        sys.exit(finished.describe())
    return finished.output


def cpu_seconds(command: Command) -> float:
    before = os.times()
    output_of(command)
    after = os.times()
    user = after.children_user - before.children_user
    return user + after.children_system - before.children_system


class Report:
    def __init__(self, scratch: Path, repeats: int) -> None:
        self.scratch = scratch
        self.repeats = repeats

    def compile(self, compiler: list[str], source: str) -> tuple[Path, float]:
        """Returns the object file and the least time, which other work has disturbed least."""
        output = self.scratch / f"{Path(source).name}.o"
        command: Command = [*compiler, *FLAGS, "-c", source, "-o", output]
        return output, min(cpu_seconds(command) for _ in range(self.repeats))

    def runtime(self, name: str, source: str, *flags: str) -> Path:
        output, seconds = self.compile(["g++", "-O2", SEPARATE, *flags], source)
        print(f"| {name} | `-O2` | {seconds:.1f} s | |", flush=True)
        return output

    def example(
        self, name: str, compiler: list[str], source: str, level: str, *runtime: Path
    ) -> None:
        output, seconds = self.compile([*compiler, level, *([SEPARATE] if runtime else [])], source)
        program = self.scratch / "program"
        output_of([*compiler, output, *runtime, "-lfmt", "-lpthread", "-o", program])
        output_of(["strip", program])
        size = f"{program.stat().st_size / 1000:,.0f} KB"
        print(f"| {name} | `{level}` | {seconds:.1f} s | {size} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev budgets", description=__doc__)
    parser.add_argument("--only", choices=["host", "cuda"], help="measure one of the two")
    parser.add_argument("--repeats", type=int, default=1, help="how often to time each build")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    print(output_of(["g++", "--version"]).splitlines()[0])
    print("A time is the CPU time to compile one file. A size is that of the stripped program.")
    print("1 KB is 1,000 bytes.\n")
    print("| File | Level | Compile time | Size |\n|---|---|---:|---:|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        report = Report(Path(scratch), options.repeats)
        runtime = [report.runtime("Host runtime, compiled once", "include/ccl/impl/src.cpp")]
        if options.only != "cuda":
            host = ["g++"], "examples/host_all_reduce.cpp"
            report.example("Host example, with that runtime", *host, "-O2", *runtime)
            report.example("Host example, header-only", *host, "-O2")
            report.example("Host example, header-only", *host, "-Os")
            embedded = ["g++", *EMBEDDED], "bench/budgets/embedded.cpp"
            report.example("Embedded program of threads, header-only", *embedded, "-Os")
        if options.only != "host" and NVCC is None:
            print("\nThere is no CUDA toolkit, so the CUDA example is left out.")
        elif options.only != "host":
            source, headers = "include/ccl/impl/src_cuda.cpp", f"-idirafter{CUDA_ROOT}/include"
            runtime.append(report.runtime("Device runtime, compiled once", source, headers))
            cuda = [str(NVCC), "-arch=sm_90"], "examples/cuda_all_reduce.cu"
            report.example("CUDA example for sm_90, with both runtimes", *cuda, "-O2", *runtime)
            report.example("CUDA example for sm_90, header-only", *cuda, "-O2")


if __name__ == "__main__":
    main()
