"""Runs the examples and benchmarks in build/ as a user would."""

import json
import shutil
import unittest
from pathlib import Path
from typing import Any

from scripts.process import ROOT, Command, run
from scripts.toolchain import built, has_gpu

PERF = ROOT / "build/bench/ccl-perf"
COMPARE = ROOT / "build/bench/ccl-compare"


class ProgramCase(unittest.TestCase):
    def output_of(self, command: Command, status: int = 0) -> str:
        finished = run(command, 120, {"CCL_TIMEOUT": "60"})
        self.assertEqual(finished.status, status, finished.describe())
        return finished.output

    def with_mpi(self, program: str) -> Path:
        path = built(program)
        if path is None:
            self.skipTest("no Open MPI")
        return path

    def with_gpu(self, program: str) -> Path:
        path = built(program)
        if path is None or not has_gpu():
            self.skipTest("no GPU")
        return path

    def mpirun(self, ranks: int) -> list[str]:
        self.with_mpi("examples/mpi_bcast_id")
        launcher = shutil.which("mpirun.openmpi") or "mpirun"
        flags = "--oversubscribe --allow-run-as-root --mca pml ob1 --mca btl self,vader"
        return [launcher, "-np", str(ranks), *flags.split(), "--mca", "oob_tcp_if_include", "lo"]


class Examples(ProgramCase):
    def test_host_alone(self) -> None:
        output = self.output_of([ROOT / "build/examples/host_all_reduce"])
        self.assertEqual(output, "rank 0 of 1: sum 1, correct\n")

    def test_host_under_mpirun(self) -> None:
        output = self.output_of([*self.mpirun(3), ROOT / "build/examples/host_all_reduce"])
        self.assertEqual(output.count("of 3: sum 6, correct"), 3, output)

    def test_id_sent_by_mpi(self) -> None:
        output = self.output_of([*self.mpirun(3), self.with_mpi("examples/mpi_bcast_id")])
        self.assertEqual(output.count("of 3: sum 6, correct"), 3, output)

    def test_cuda_under_mpirun(self) -> None:
        output = self.output_of([*self.mpirun(2), self.with_gpu("examples/cuda_all_reduce")])
        self.assertEqual(output.count("of 2: sum 3, correct"), 2, output)


class Perf(ProgramCase):
    def checked_rows(self, flags: str) -> list[dict[str, Any]]:
        report = json.loads(self.output_of([PERF, "all_reduce", "--json", *flags.split()]))
        self.assertEqual(report["wrong"], 0)
        rows: list[dict[str, Any]] = report["results"]
        return rows

    def test_table_has_a_checked_row_for_each_size(self) -> None:
        flags = ["--ranks", "2", "-b", "8", "-e", "2M", "-f", "64"]
        output = self.output_of([PERF, "all_reduce", *flags])
        rows = [line.split() for line in output.splitlines() if not line.startswith("#")]
        self.assertEqual([row[0] for row in rows], ["8", "512", "32768", "2097152"])
        self.assertEqual({(len(row), row[8], row[12]) for row in rows}, {(13, "0", "0")})

    def test_every_type_and_op_on_the_cpu(self) -> None:
        rows = self.checked_rows("--ranks 3 -d all -o all -b 40008 -e 40008 -n 2 -u 1")
        self.assertEqual(len({(row["type"], row["redop"]) for row in rows}), 50)

    def test_ranks_from_a_launcher(self) -> None:
        output = self.output_of([*self.mpirun(2), PERF, "all_reduce", "-b", "1K", "-e", "1K"])
        self.assertEqual(output.count("2 ranks on cpu"), 1, output)

    def test_every_type_and_op_in_a_cuda_graph(self) -> None:
        self.with_gpu("bench/ccl-compare-cuda")
        rows = self.checked_rows("--device cuda --ranks 2 -d all -o all -b 8 -e 2M -f 512 -G 2")
        self.assertEqual({row["size"] for row in rows}, {8, 4096, 2097152})

    def test_bad_flags_are_named(self) -> None:
        for flags, cause in {
            "all_reduce -b 8X": "'8X' is not a size",
            "all_reduce -b 2M -e 1M": "-b is larger than -e",
            "all_reduce --ranks 0": "--ranks: '0'",
            "all_reduce -d quad": "-d bfloat16",
            "all_reduce --fast": "unknown flag --fast",
            "all_reduce -n": "-n needs a value",
            "all_shuffle": "collectives: all_reduce",
        }.items():
            self.assertIn(cause, self.output_of([PERF, *flags.split()], status=2))


class Compare(ProgramCase):
    def test_beside_open_mpi(self) -> None:
        self.with_mpi("bench/ccl-compare-cpu")
        output = self.output_of([COMPARE, "--ranks", "2", "--sizes", "4K,1M", "--rounds", "1"])
        self.assertRegex(output, r"\| 2 ranks: Open MPI \| [\d.]+ \| [\d.]+ \|")
        self.assertRegex(output, r"Geometric mean \*\*[\d.]+x")

    def test_alone_on_the_gpu(self) -> None:
        self.with_gpu("bench/ccl-compare-cuda")
        flags = ["--device", "cuda", "--only", "ccl", "--ranks", "2", "--sizes", "4K,1M"]
        self.assertEqual(self.output_of([COMPARE, *flags]).count("| 2 ranks: ccl |"), 2)
