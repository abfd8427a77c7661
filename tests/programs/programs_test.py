"""Runs the examples and benchmarks in build/ as a user would."""

import json
import random
import re
import shutil
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts.process import BUILD, Command, run
from scripts.toolchain import built, has_gpu
from tests.faults.job import Child, eventually, free_address

PERF = BUILD / "bench" / ("ccl-perf" if has_gpu() else "ccl-perf-cpu")
needs_benchmarks = unittest.skipUnless(built("bench/ccl-scale"), "no CLI11, or no nlohmann-json")

REDUCING = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_v")
MOVING = (
    "broadcast",
    "all_gather",
    "all_to_all",
    "gather",
    "scatter",
    "all_gather_v",
    "all_to_all_v",
    "barrier",
    "sendrecv",
)
ROOTED = ("reduce", "broadcast", "gather", "scatter")


class ProgramCase(unittest.TestCase):
    def output_of(self, command: Command, status: int = 0, **env: str) -> str:
        finished = run(command, 120, {"CCL_TIMEOUT": "60", **env})
        self.assertEqual(finished.status, status, finished.describe())
        return finished.output

    def output_of_job(self, command: Command, ranks: int) -> str:
        """Starts a process for each rank, with no launcher."""
        job = {"CCL_SIZE": str(ranks), "CCL_COMM_ID": free_address()}

        def output_of_rank(rank: int) -> str:
            return self.output_of(command, 0, CCL_RANK=str(rank), **job)

        with ThreadPoolExecutor(ranks) as pool:
            return "".join(pool.map(output_of_rank, range(ranks)))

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
        self.with_mpi("examples/mpi_join")
        launcher = shutil.which("mpirun.openmpi") or "mpirun"
        flags = "--oversubscribe --allow-run-as-root --mca pml ob1 --mca btl self,vader"
        return [launcher, "-np", str(ranks), *flags.split(), "--mca", "oob_tcp_if_include", "lo"]


class Examples(ProgramCase):
    def test_host_alone(self) -> None:
        output = self.output_of([BUILD / "examples/host_all_reduce"])
        self.assertEqual(output, "rank 0 of 1: sum 1, correct\n")

    def test_host_under_mpirun(self) -> None:
        output = self.output_of([*self.mpirun(3), BUILD / "examples/host_all_reduce"])
        self.assertEqual(output.count("of 3: sum 6, correct"), 3, output)

    def test_own_transport(self) -> None:
        output = self.output_of([BUILD / "examples/own_transport"])
        self.assertEqual(output, "sum 6 by Queues, correct\n")

    def test_mpi_bootstrap_names_a_missing_rank(self) -> None:
        program = self.with_mpi("tests/mpi_latecomers")
        for absent in (0, 2):
            delays = ["never" if rank == absent else "0" for rank in range(3)]
            output = self.output_of([*self.mpirun(3), program, *delays])
            self.assertEqual(output.count(f"rank {absent} did not join within 2 s"), 2, output)

    def test_mpi_bootstrap_outlasts_its_timeout_while_ranks_keep_arriving(self) -> None:
        program = self.with_mpi("tests/mpi_latecomers")
        output = self.output_of([*self.mpirun(7), program, *"0012345"])
        self.assertEqual(output.split().count("met"), 7, output)

    def test_joined_through_mpi(self) -> None:
        output = self.output_of([*self.mpirun(3), self.with_mpi("examples/mpi_join")])
        self.assertEqual(output.count("of 3: sum 6, correct"), 3, output)

    def test_cuda_under_mpirun(self) -> None:
        output = self.output_of([*self.mpirun(2), self.with_gpu("examples/cuda_all_reduce")])
        self.assertEqual(output.count("of 2: sum 3, correct"), 2, output)

    def test_a_collective_in_a_kernel_of_its_own(self) -> None:
        output = self.output_of_job([self.with_gpu("examples/custom_collective")], 3)
        self.assertEqual(output.count("of 3: sum 6, correct"), 3, output)


class Solver(ProgramCase):
    def test_it_finds_the_known_solution_as_quickly_on_any_ranks(self) -> None:
        iterations = []
        # Three ranks have unequal strips, and one of them has two neighbours.
        for ranks in (1, 3):
            output = self.output_of_job([BUILD / "examples/poisson"], ranks)
            found = re.search(r"(\d+) iterations, largest error (\S+) on", output)
            assert found, output
            self.assertLess(float(found[2]), 1e-10, output)
            iterations.append(int(found[1]))
        self.assertAlmostEqual(iterations[0], iterations[1], delta=3)

    @needs_benchmarks
    def test_the_benchmark_gets_one_solution_from_ccl_and_mpi(self) -> None:
        flags = ["--widths", "3,10", "--iterations", "5", "--rounds", "1", "--points", "0"]
        output = self.output_of([*self.mpirun(3), self.with_mpi("bench/ccl-solver"), *flags])
        self.assertEqual(re.findall(r"^\| (\d+) . \d+ \| 3 \|", output, re.MULTILINE), ["3", "10"])


class Training(ProgramCase):
    def losses(self, ranks: int) -> list[float]:
        output = self.output_of_job([BUILD / "examples/train"], ranks)
        return [float(loss) for loss in re.findall(rf"size {ranks}: loss (\S+)", output)]

    def test_the_loss_falls_and_matches_the_one_rank_run(self) -> None:
        alone = self.losses(1)
        self.assertLess(alone[-1], alone[0] / 10, alone)
        # Three ranks have unequal shares of the samples.
        for ranks in (2, 3):
            for loss, expected in zip(self.losses(ranks), alone, strict=True):
                self.assertAlmostEqual(loss, expected, delta=expected / 1000, msg=f"{ranks} ranks")

    def test_training_heals_with_the_losses_of_the_one_rank_run(self) -> None:
        program = [BUILD / "examples/elastic"]
        job = {"CCL_SIZE": "4", "CCL_COMM_ID": free_address(), "CCL_TIMEOUT": "60"}
        ranks = [Child(program, {"CCL_RANK": str(rank), **job}) for rank in range(4)]
        started = list(ranks)
        self.addCleanup(lambda: [child.close() for child in started])

        def output() -> str:
            return "".join(child.output() for child in started)

        self.assertTrue(eventually(lambda: "step  50" in output()))
        dice = random.Random(1)
        for victims in ([0], dice.sample(range(4), 2), [dice.randrange(4)]):
            healed = output().count("grown to 4")
            for rank in sorted(victims, reverse=True):
                ranks.pop(rank).kill()
            ranks += [Child([*program, "--join"], job) for _ in victims]
            started += ranks[-len(victims) :]
            # Pauses keep a fast machine from finishing before the newcomers have come.
            while output().count("grown to 4") == healed and not ranks[0].has_ended():
                ranks[0].stop()
                time.sleep(0.05)
                ranks[0].wake()
                time.sleep(0.005)
        self.assertEqual([child.process.wait(120) for child in ranks], [0] * 4, output())
        self.assertIn("step 500, size 4", output())
        row = r"step +(\d+), size \d: loss (\S+)"
        alone = dict(re.findall(row, self.output_of(program)))
        for step, loss in re.findall(row, output()):
            self.assertAlmostEqual(float(loss), float(alone[step]), delta=float(loss) / 1000)


@needs_benchmarks
class Perf(ProgramCase):
    def checked_rows(self, flags: str) -> list[dict[str, Any]]:
        report = json.loads(self.output_of([PERF, "--json", *flags.split()]))
        self.assertEqual(report["wrong"], 0, flags)
        rows: list[dict[str, Any]] = report["results"]
        return rows

    def test_table_has_a_checked_row_for_each_size(self) -> None:
        flags = ["--ranks", "2", "-b", "8", "-e", "2M", "-f", "64"]
        output = self.output_of([PERF, "all_reduce", *flags])
        rows = [line.split() for line in output.splitlines() if not line.startswith("#")]
        self.assertEqual([row[0] for row in rows], ["8", "512", "32768", "2097152"])
        self.assertEqual({(len(row), row[8], row[12]) for row in rows}, {(13, "0", "0")})

    def test_the_help_names_every_collective(self) -> None:
        listed = re.findall(r"^collectives: (.*)", self.output_of([PERF, "-h"]), re.MULTILINE)
        self.assertCountEqual(listed[0].split(), REDUCING + MOVING)

    def test_every_collective_type_and_op_on_the_cpu(self) -> None:
        for name in REDUCING + MOVING:
            rows = self.checked_rows(
                f"{name} --ranks 3 -d all -o all -r 2 -b 40008 -e 40008 -n 2 -u 1"
            )
            cases = {(row["type"], row["redop"]) for row in rows}
            self.assertEqual(len(cases), 50 if name in REDUCING else 10, name)

    def test_every_collective_from_every_root_and_from_no_bytes_up(self) -> None:
        for name in REDUCING + MOVING:
            for ranks in (1, 4):
                rows = self.checked_rows(f"{name} --ranks {ranks} -r all -b 0 -e 1M -f 32 -n 2")
                roots = set(range(ranks)) if name in ROOTED else {-1}
                self.assertEqual({row["root"] for row in rows}, roots, name)

    def test_sizes_and_bus_bandwidth_are_those_of_nccl_tests(self) -> None:
        whole, divided = (1000, 250), (960, 60)
        for name, (size, count), factor in [
            ("all_reduce_perf", whole, 1.5),
            ("reduce", whole, 1),
            ("Broadcast", whole, 1),
            ("sendrecv", whole, 1),
            ("AllGather", divided, 0.75),
            ("reduce_scatter", divided, 0.75),
            ("alltoall", divided, 0.75),
            ("gather", divided, 0.75),
            ("scatter", divided, 0.75),
        ]:
            (row,) = self.checked_rows(f"{name} --ranks 4 -b 1000 -e 1000 -n 2")
            self.assertEqual((row["size"], row["count"]), (size, count), name)
            cell = row["out_of_place"]
            self.assertAlmostEqual(cell["busbw"] / cell["algbw"], factor, 3, name)
            self.assertEqual(row["in_place"] is None, name == "sendrecv", name)

    def test_ranks_from_a_launcher(self) -> None:
        output = self.output_of([*self.mpirun(2), PERF, "all_reduce", "-b", "1K", "-e", "1K"])
        self.assertEqual(output.count("2 ranks on cpu"), 1, output)

    def test_every_type_and_op_in_a_cuda_graph(self) -> None:
        self.with_gpu("bench/ccl-compare-cuda")
        flags = "--device cuda --ranks 2 -d all -o all -b 8 -e 2M -f 512 -G 2"
        rows = self.checked_rows(f"all_reduce {flags}")
        self.assertEqual({row["size"] for row in rows}, {8, 4096, 2097152})

    def test_every_collective_on_the_gpu(self) -> None:
        self.with_gpu("bench/ccl-compare-cuda")
        for name in REDUCING + MOVING:
            self.checked_rows(
                f"{name} --device cuda --ranks 3 -d all -o all -r 2 -b 8 -e 2M -f 512"
            )

    def test_bad_flags_are_named(self) -> None:
        for flags, cause in {
            "all_reduce -b 8X": "--minbytes: x unit not recognized",
            "all_reduce -b -8": "--minbytes",
            "all_reduce -b 2M -e 1M": "-b is larger than -e",
            "all_reduce --ranks 0": "--ranks: Value 0 not in range",
            "all_reduce -d quad": "-d bfloat16",
            "all_reduce --fast": "not expected: --fast",
            "all_reduce -n": "--iters: 1 required",
            "broadcast -r 2 --ranks 2": "-r is not one of the ranks",
            "all_shuffle": "collectives: all_reduce",
        }.items():
            self.assertIn(cause, self.output_of([PERF, *flags.split()], status=2))


@needs_benchmarks
class Scale(ProgramCase):
    def test_it_plans_and_checks_a_small_cluster(self) -> None:
        self.assertRegex(self.output_of([BUILD / "bench/ccl-scale", "32"]), r"\n\| 32 \| \d")
