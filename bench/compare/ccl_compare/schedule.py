"""Turns rows into runs of the programs, so that a run that fails costs only its own row."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from . import cliffs, machine
from .launch import Run, why_unavailable
from .machine import Machine
from .options import departures
from .results import Cell, Result, Results
from .rows import ALGORITHMS, DELAYED_PROGRAM, GIB, GPU_ALONE, MIB, SIZES, Kind, Row, Setup

Launch = Callable[[Setup, int, list[str], argparse.Namespace], Run]


def rank_counts(row: Row, where: Machine, options: argparse.Namespace) -> list[int]:
    # A single GPU is shared. Of several, each rank has its own.
    several_gpus = row.setup.device == "cuda" and where.units > 1
    if row.ranks and not (options.ranks and row.setup.processes):
        return [min(row.ranks, where.units) if several_gpus else row.ranks]
    if options.ranks:
        return list(options.ranks)
    # Memory does not depend on how the ranks share the cores.
    one_each = several_gpus or (row.setup.device == "cpu" and row.kind is not Kind.MEMORY)
    counts = [n for n in (2, 4, 8) if not one_each or n <= max(where.units, 2)]
    if row.setup.device == "cpu" and row.kind is Kind.SPEED and where.units >= 16:
        counts.append(16)
    if row.kind is Kind.CLIFFS:
        counts += [n for n in (3, 5, 6) if not several_gpus or n <= where.units]
    return sorted(counts)


def sizes_of(row: Row, ranks: int, where: Machine, options: argparse.Namespace) -> str:
    sharing = ranks if row.setup.device == "cpu" else -(-ranks // where.units)
    largest = options.largest or 4 * GIB
    if row.kind is Kind.CLIFFS and not options.sizes:
        # Two buffers a rank, in half of the memory.
        messages = cliffs.sweep(min(largest, GIB, where.free_memory // (4 * sharing)))
        return "/".join(f"{size}@{offset}" for size, offset in messages)
    sizes = row.sizes or SIZES[row.setup.device]
    if row.kind is Kind.MEMORY:
        sizes = (8, MIB, sizes[-1])
    return "/".join(str(size) for size in options.sizes or sizes if size <= largest)


def libraries_of(setup: Setup, only: str | None) -> list[str]:
    if not setup.peer:
        return ["ccl"]
    return {
        None: ["ccl", setup.peer, *setup.floors],
        "ccl": ["ccl", *setup.floors],
        "peer": [setup.peer],
        "algorithms": ["ccl", *ALGORITHMS],
    }[only]


class Session:
    """Measures the rows that the options choose."""

    def __init__(self, options: argparse.Namespace, launch: Launch) -> None:
        self.options = options
        self.launch = launch
        self.results: Results = {
            row.name: Result(departures=departures(options, row.setup.device))
            for row in options.rows
        }
        self.gpu_probe: Run | None = None

    def measure(self) -> Iterator[None]:
        """Pauses whenever there is more in `results`."""
        batches: dict[tuple[Setup, Kind], list[Row]] = {}
        for row in self.options.rows:
            batches.setdefault((row.setup, row.kind), []).append(row)
        for rows in batches.values():
            if skipped := self.reason_to_skip(rows[0]):
                for row in rows:
                    self.results[row.name].skipped = skipped
                continue
            where = self.machine_of(rows[0].setup)
            counts = {row.name: rank_counts(row, where, self.options) for row in rows}
            for ranks in dict.fromkeys(ranks for row in rows for ranks in counts[row.name]):
                # A row that has failed is lost, and might hang again.
                alive = [
                    row
                    for row in rows
                    if ranks in counts[row.name] and not self.results[row.name].failures
                ]
                if not alive:
                    continue
                start = time.monotonic()
                if rows[0].kind is Kind.START_UP:
                    self.time_start_up(rows[0], ranks)
                else:
                    for program in rows[0].programs:
                        self.run_rows(alive, self.setup_of(rows[0], ranks, program), ranks)
                names = ", ".join(row.name for row in alive)
                print(f"{names}: {ranks} ranks, {time.monotonic() - start:.1f} s", file=sys.stderr)
                yield
            for row in rows:
                self.results[row.name].finished = True
        yield

    def probe_gpus(self) -> Run:
        self.gpu_probe = self.gpu_probe or self.launch(GPU_ALONE, 1, ["--describe"], self.options)
        return self.gpu_probe

    def machine_of(self, setup: Setup) -> Machine:
        return machine.gpus(self.probe_gpus().facts) if setup.device == "cuda" else machine.host()

    def setup_of(self, row: Row, ranks: int, program: str) -> Setup:
        shared = row.setup.processes and ranks > self.machine_of(row.setup).units
        return replace(row.setup, program=program, mps=shared)

    def reason_to_skip(self, row: Row) -> str:
        only = self.options.only
        if (only == "peer" and not row.setup.peer) or (
            only == "algorithms" and row.kind is not Kind.SPEED
        ):
            return f"--only {only}"
        # Every row of the GPU starts with a run of the plain program.
        for program in (*row.programs, *(["cuda"] if row.setup.device == "cuda" else [])):
            if missing := why_unavailable(replace(row.setup, program=program), self.options):
                return missing
        if row.setup.device == "cpu":
            return ""
        probe = self.probe_gpus()
        needs_peer = row.setup.peer in libraries_of(row.setup, only)
        if cause := probe.failure or (probe.facts.get("no_nccl", "") if needs_peer else ""):
            return cause
        most = max(rank_counts(row, self.machine_of(row.setup), self.options))
        setup = self.setup_of(row, most, row.setup.program)
        if setup.mps and setup.nccl_transport == "SHM" and needs_peer:
            return "on one GPU, NCCL ignores NCCL_P2P_DISABLE; --only ccl times ccl alone"
        return why_unavailable(setup, self.options)

    def record(self, row: Row, run: Run, cells: list[Cell]) -> None:
        result = self.results[row.name]
        result.hardware = self.machine_of(row.setup).hardware
        result.facts |= run.facts
        result.cells += cells

    def run_rows(self, rows: list[Row], setup: Setup, ranks: int) -> None:
        kind, where = rows[0].kind, self.machine_of(setup)
        libraries = libraries_of(setup, self.options.only)
        if setup.device == "cpu" and ranks > where.units:
            # The round trip spins, and between ranks on one core would time the scheduler.
            libraries = [library for library in libraries if library != "latency"]
        flags = ["--libraries", ",".join(libraries)]
        flags += ["--rounds", str(self.options.rounds)]
        flags += ["--calls", str(setup.max_calls)] if setup.max_calls else []
        flags += ["--round-bytes", str(setup.round_bytes)] if setup.round_bytes else []
        flags += {Kind.MEMORY: ["--memory"], Kind.CLIFFS: ["--together"]}.get(kind, [])
        # Plain launches first: NCCL may add work to each once a communicator has been captured.
        pending = sorted(rows, key=lambda row: "+graph" in row.workloads[0])
        while pending:
            workloads = ",".join(
                f"{workload}={sizes_of(row, ranks, where, self.options)}"
                for row in pending
                for workload in row.workloads
            )
            run = self.launch(setup, ranks, [*flags, "--workloads", workloads], self.options)
            if setup.program == DELAYED_PROGRAM:
                run.cells = [replace(cell, library="delayed") for cell in run.cells]
            reached = [row for row in pending if row.workloads[0] in run.begun]
            for row in reached:
                self.record(row, run, [c for c in run.cells if c.workload in row.workloads])
            # A run that fails before its first workload would fail for any of them.
            if run.failure or not reached:
                for row in reached[-1:] or pending:
                    cause = run.failure or "the program printed nothing"
                    self.results[row.name].failures.append(f"{ranks} ranks: {cause}")
            pending = pending[len(reached) :] if reached else []

    def time_start_up(self, row: Row, ranks: int) -> None:
        """A library starts faster the second time, so each sample takes a new process."""
        libraries = libraries_of(row.setup, self.options.only)
        cells: dict[str, Cell] = {}
        for round_number in range(self.options.rounds):
            for library in libraries[:: -1 if round_number % 2 else 1]:
                flags = ["--start-up", "--libraries", library]
                run = self.launch(row.setup, ranks, flags, self.options)
                if run.failure:
                    self.results[row.name].failures.append(f"{library}: {run.failure}")
                    return
                self.record(row, run, [])
                (cell,) = run.cells
                cells.setdefault(library, replace(cell, samples=[])).samples.extend(cell.samples)
        self.results[row.name].cells += cells.values()
