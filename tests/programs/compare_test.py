"""ccl-compare: its verdicts on made-up times, how it outlives a failed run, and small real runs."""

import argparse
import contextlib
import importlib.util
import io
import sys
import tempfile
import unittest
from dataclasses import replace
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

from bench.compare.ccl_compare import cliffs, options, results, schedule, tables
from bench.compare.ccl_compare.launch import Run
from bench.compare.ccl_compare.results import Cell, Result, Results
from bench.compare.ccl_compare.rows import GIB, HOST_COLLECTIVES, MIB, ROWS, Setup
from bench.compare.ccl_compare.verdicts import judge
from scripts.process import BUILD
from tests.programs.programs_test import ProgramCase, needs_benchmarks

COMPARE = BUILD / "bench/ccl-compare"


def cell(library: str, size: int, *samples: float, ranks: int = 2, offset: int = 0) -> Cell:
    return Cell(ranks, "all_reduce", library, size, offset, list(samples))


def verdicts(name: str, result: Result) -> list[tuple[str, str]]:
    judged = (judge(ROWS[name], goal, result) for goal in ROWS[name].goals)
    return [(verdict.measured, verdict.outcome) for verdict in judged]


def finished(*cells: Cell) -> Result:
    return Result(list(cells), finished=True)


class Verdicts(unittest.TestCase):
    def test_a_headline_is_the_geometric_mean_of_medians_and_floors_are_no_peers(self) -> None:
        result = finished(
            *(cell("ccl", 8, 1, 2, 90), cell("mpi", 8, 1), cell("latency", 8, 0.1)),
            *(cell("ccl", MIB, 10), cell("mpi", MIB, 180), cell("copy", MIB, 5)),
        )
        self.assertEqual(
            verdicts("host", result),
            [
                ("3.00x", "met"),
                ("", "skipped: no run had 8 ranks with a core each"),
                ("0.50x (2 ranks, 8 B)", "missed"),
            ],
        )
        floors = "8 B: 2.00 µs, cache-line round trip 0.10; 1 MiB: 10.0 µs, copy 5.00"
        self.assertIn(floors, tables.report({"host": result}))

    def test_each_rank_count_meets_its_own_target(self) -> None:
        times = (("ccl", 1), ("mpi", 2.2))
        result = finished(*(cell(name, 8, time, ranks=n) for name, time in times for n in (2, 8)))
        self.assertEqual(verdicts("host", result)[:2], [("2.20x", "met"), ("2.20x", "missed")])

    def test_a_row_that_is_not_whole_never_meets_its_target(self) -> None:
        fast = [cell("ccl", 8, 1), cell("mpi", 8, 100)]
        for result, outcome in [
            (Result(fast, failures=["4 ranks: wrong"], finished=True), "failed: 4 ranks: wrong"),
            (Result(fast), "failed: the benchmark was stopped"),
            (finished(fast[0], cell("ring", 8, 100)), "skipped: --only left out a library"),
            (Result(skipped="no MPICH"), "skipped: no MPICH"),
        ]:
            self.assertEqual(verdicts("host-mpich", result), [("", outcome)])

    def test_memory_is_the_most_of_any_cell(self) -> None:
        result = finished(cell("ccl", 8, 3), cell("ccl", MIB, 33, ranks=8))
        self.assertEqual(verdicts("host-memory", result), [("33.0 MiB (8 ranks)", "missed")])
        self.assertEqual(verdicts("gpu-memory", result), [("33.0 MiB (8 ranks)", "met")])

    def test_a_departure_from_the_method_is_marked(self) -> None:
        result = finished(cell("ccl", 8, 1), cell("mpi", 8, 2))
        self.assertNotIn("†", tables.report({"host-tcp": result}))
        with mock.patch.dict("os.environ", {"CCL_ALGO": "ring", "CCL_SECRET": "x"}, clear=True):
            result.departures = options.departures(options.parse(["--rounds", "3"]), "cpu")
        self.assertEqual(result.departures, ["--rounds 3", "CCL_ALGO=ring"])
        self.assertIn("| met † |", tables.report({"host-tcp": result}))


class Cliffs(unittest.TestCase):
    def test_the_sweep_has_every_power_of_two_and_awkward_buffers(self) -> None:
        sweep = cliffs.sweep()
        self.assertEqual((sweep[0], sweep[-1]), ((8, 0), (GIB, 0)))
        powers = {(1 << power, 0) for power in range(3, 31)}
        self.assertLessEqual(powers | {(MIB - 4, 0), (MIB, 1), (MIB * 3 // 2, 0)}, set(sweep))
        self.assertEqual(max(cliffs.sweep(5 * MIB)), (4 * MIB, 1))

    def test_a_size_is_held_against_the_next_larger_of_the_same_ranks(self) -> None:
        cells = [
            *(cell("ccl", 64, 1.29), cell("ccl", 128, 1), cell("ccl", 256, 5)),
            *(cell("ccl", 512, 3), cell("ccl", 508, 4.5), cell("ccl", 256, 1, offset=1)),
            *(cell("ccl", 128, 2, offset=1), cell("ccl", 96, 0.1, ranks=3)),
        ]
        self.assertEqual(
            [(cliffs.describe(step.cell), step.larger.size) for step in cliffs.cliffs(cells, 1.3)],
            [("128 B, misaligned", 256), ("256 B", 512), ("508 B, odd count", 512)],
        )
        self.assertEqual(
            verdicts("host-cliffs", finished(*cells)), [("3 of 6 over, worst 2.00x", "missed")]
        )


class FakeGpuProgram:
    """Answers as ccl-compare-cuda does. ccl takes 1 µs, or 1.1 if delayed, and all else 3."""

    def __init__(self, gpus: int, fails_at: str = "", no_nccl: str = "") -> None:
        self.facts = {"gpus": str(gpus), "gpu": "Fake", "free_memory": str(16 * GIB)}
        if no_nccl:
            self.facts["no_nccl"] = no_nccl
        self.fails_at = fails_at
        self.runs: list[list[str]] = []
        self.setups: list[Setup] = []

    def __call__(self, setup: Setup, ranks: int, flags: list[str], _: argparse.Namespace) -> Run:
        if "--describe" in flags:
            return Run(self.facts)

        def listed(flag: str, default: str) -> list[str]:
            return (flags[flags.index(flag) + 1] if flag in flags else default).split(",")

        run = Run({"shared_gpu": "yes"} if ranks > int(self.facts["gpus"]) else {})
        sizes = dict(text.split("=") for text in listed("--workloads", "start-up=0"))
        self.runs.append(list(sizes))
        self.setups.append(setup)
        if self.fails_at == "joining":
            return Run(failure="no way in")
        for workload in self.runs[-1]:
            run.begun.append(workload)
            if workload == self.fails_at:
                run.failure = "stuck"
                break
            for library in listed("--libraries", ""):
                for message in sizes[workload].split("/"):
                    size, _at, offset = message.partition("@")
                    ours = 1.1 if setup.program == "cuda-delayed" else 1.0
                    samples = [ours if library == "ccl" else 3.0]
                    run.cells.append(
                        Cell(ranks, workload, library, int(size), int(offset or 0), samples)
                    )
        return run

    def measure(self, *flags: str) -> Results:
        session = schedule.Session(options.parse(["--device", "cuda", *flags]), self)
        built = mock.patch.object(schedule, "why_unavailable", return_value="")
        with built, contextlib.redirect_stderr(io.StringIO()):
            list(session.measure())
        return session.results


def outcomes(measured: Results) -> dict[str, str]:
    return {name: verdicts(name, result)[0][1] for name, result in measured.items()}


class Scheduling(unittest.TestCase):
    def test_a_run_that_fails_costs_only_its_row(self) -> None:
        program = FakeGpuProgram(1, fails_at="broadcast+graph")
        found = outcomes(program.measure("--skip", "gpu-start,processes*"))
        self.assertEqual(found.pop("gpu-broadcast"), "failed: 2 ranks: stuck")
        self.assertEqual(set(found.values()), {"met"})
        self.assertEqual(program.runs[0][0], "all_reduce")
        self.assertEqual(program.runs[1], ["all_to_all+graph", "sendrecv+graph"])
        self.assertEqual(sum("broadcast+graph" in run for run in program.runs), 1)

    def test_a_program_that_cannot_start_is_tried_once(self) -> None:
        program = FakeGpuProgram(1, fails_at="joining")
        found = outcomes(program.measure("--rows", "gpu,gpu-plain"))
        self.assertEqual(list(found.values()), ["failed: 2 ranks: no way in"] * 2)
        self.assertEqual(len(program.runs), 1)

    def test_a_missing_peer_skips_only_the_rows_that_need_it(self) -> None:
        program = FakeGpuProgram(1, no_nccl="cannot load NCCL")
        found = outcomes(program.measure("--rows", "gpu,gpu-memory"))
        self.assertEqual(found, {"gpu": "skipped: cannot load NCCL", "gpu-memory": "met"})
        alone = program.measure("--rows", "gpu", "--only", "ccl")["gpu"]
        self.assertEqual({one.library for one in alone.cells}, {"ccl", "latency", "copy"})

    def test_one_gpu_is_shared_and_several_get_a_rank_each(self) -> None:
        for gpus, expected in [
            (1, [[2, 4, 8], [8], [2, 3, 4, 5, 6, 8]]),
            (4, [[2, 4], [4], [2, 3, 4]]),
        ]:
            measured = FakeGpuProgram(gpus).measure("--rows", "gpu,gpu-start,gpu-cliffs")
            self.assertEqual([list(result.values()) for result in measured.values()], expected)
            self.assertEqual("not NVLink" in tables.report(measured), gpus == 1)
            self.assertEqual([len(one.samples) for one in measured["gpu-start"].cells], [7, 7])

    def test_rows_of_processes_share_their_start_up_and_keep_their_own_cells(self) -> None:
        program = FakeGpuProgram(1)
        measured = program.measure("--rows", "processes,processes-few-blocks,processes-gemm")
        self.assertEqual([len(run) for run in program.runs], [7, 6, 6])
        self.assertEqual([len(result.ratios()) for result in measured.values()], [54, 18, 3])
        report = tables.report(measured)
        self.assertIn("| `all_gather`, µs | 256 B | 4 KiB | 64 KiB | 1 MiB | 16 MiB | 256", report)
        self.assertIn("| µs | 4 blocks, 16 MiB | 4 blocks, 256 MiB | 8 blocks, 16 MiB |", report)
        program.measure("--rows", "processes*", "--workloads", "all_r*+4blocks", "--ranks", "4")
        self.assertEqual(program.runs[3:], [["all_reduce+4blocks"]] * 3)

    def test_only_processes_that_share_a_gpu_run_under_mps(self) -> None:
        for gpus, expected in [(1, [True, False]), (2, [False, False])]:
            program = FakeGpuProgram(gpus)
            program.measure("--rows", "processes,gpu", "--ranks", "2")
            self.assertEqual([setup.mps for setup in program.setups], expected)

    def test_nccl_is_not_timed_as_shared_memory_where_it_would_not_use_it(self) -> None:
        for gpus, outcome in [(1, "skipped: on one GPU, NCCL ignores"), (2, "met")]:
            found = outcomes(FakeGpuProgram(gpus).measure("--rows", "processes-shm"))
            self.assertIn(outcome, found["processes-shm"])

    def test_a_reproducible_call_is_held_against_pinned_nccl_and_the_default(self) -> None:
        name = "processes-reproducible"
        result = FakeGpuProgram(1).measure("--rows", name)[name]
        self.assertEqual({one.library for one in result.cells}, {"ccl", "pinned", "default"})
        result.cells = [
            replace(one, samples=[0.95]) if one.library == "default" else one
            for one in result.cells
        ]
        self.assertEqual(verdicts(name, result), [("3.00x", "missed"), ("0.95x", "met")])

    def test_the_delayed_program_is_held_against_the_plain_one(self) -> None:
        measured = FakeGpuProgram(1).measure("--rows", "processes-delay", "--ranks", "2")
        self.assertIn("| loss | **10%** |", tables.report(measured))
        self.assertEqual(outcomes(measured), {"processes-delay": "met"})

    def test_the_sweep_stays_within_half_of_the_memory(self) -> None:
        sweeps = FakeGpuProgram(1).measure("--rows", "gpu-cliffs")["gpu-cliffs"].values()
        self.assertEqual((max(sweeps[4]["ccl"]), max(sweeps[5]["ccl"])), (GIB, 512 * MIB))


@needs_benchmarks
class Program(ProgramCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.saved = Path(scratch.name, "results.json")
        self.picture = Path(scratch.name, "plot.svg")

    def test_beside_open_mpi(self) -> None:
        self.with_mpi("bench/ccl-compare-cpu")
        rows = ["host", *(f"host-{name}" for name in HOST_COLLECTIVES)]
        flags = ["--rows", ",".join(rows), "--ranks", "2", "--sizes", "256K", "--rounds", "1"]
        output = self.output_of([COMPARE, *flags, "--save", self.saved])
        self.assertRegex(output, r"\| 2 ranks: Open MPI \| [\d.]+ \|")
        for row in rows:
            self.assertRegex(output, rf"\| `{row}` \|.* [\d.]+x \| (met|missed) † \|")
        self.assertIn(self.output_of([COMPARE, "--load", self.saved]), output)

    def test_alone_on_the_gpu(self) -> None:
        self.with_gpu("bench/ccl-compare-cuda")
        flags = ["--rows", "gpu,gpu-plain", "--only", "ccl", "--ranks", "2", "--sizes", "1K,1M"]
        self.assertEqual(self.output_of([COMPARE, *flags]).count("| 2 ranks: ccl |"), 2)

    def test_saved_results_are_reported(self) -> None:
        measured = FakeGpuProgram(1, fails_at="sendrecv+graph").measure("--largest", "1M")
        results.save(measured, self.saved)
        output = self.output_of([COMPARE, "--load", self.saved], status=1)
        self.assertEqual(output, tables.report(measured) + "\n")

    @unittest.skipUnless(importlib.util.find_spec("matplotlib"), "no matplotlib")
    def test_the_plot_has_a_panel_for_each_row_and_says_if_ranks_share_a_gpu(self) -> None:
        for gpus in (1, 4):
            flags = ["--rows", "gpu,gpu-start,gpu-cliffs", "--largest", "1M"]
            results.save(FakeGpuProgram(gpus).measure(*flags), self.saved)
            self.output_of([sys.executable, COMPARE, "--load", self.saved, "--plot", self.picture])
            texts = [
                one.text or "" for one in ElementTree.parse(self.picture).iterfind(".//{*}text")
            ]
            titles = [text for text in texts if text.startswith("GPU")]
            self.assertEqual(titles, ["GPU threads against NCCL", "GPU cliffs"])
            self.assertEqual(any("not NVLink" in text for text in texts), gpus == 1)

    def test_a_plot_without_matplotlib_fails_before_anything_is_measured(self) -> None:
        without_packages = [sys.executable, "-I", "-S"]
        flags = ["--rows", "host", "--ranks", "2", "--sizes", "8", "--plot", str(self.picture)]
        output = self.output_of([*without_packages, COMPARE, *flags], status=2)
        self.assertEqual(output, "ccl-compare: No module named 'matplotlib'\n")

    def test_bad_flags_and_files_are_named(self) -> None:
        self.saved.write_text('{"host": 1}')
        for flags, cause in {
            "--rows host,gpus": "no row matches 'gpus'",
            "--rows host --device cuda": "no row is left",
            "--sizes 6": "'6' is not a multiple of 4 bytes",
            "--sizes 1M --largest 1K": "--largest leaves no size",
            f"--load {self.saved}": "was not written by --save",
        }.items():
            self.assertIn(cause, self.output_of([COMPARE, *flags.split()], status=2))
