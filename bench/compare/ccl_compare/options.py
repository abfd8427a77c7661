"""The command line."""

import argparse
import fnmatch
import os
import re
from dataclasses import replace
from pathlib import Path

from .rows import GIB, KIB, MIB, MIN_ROUNDS, ROWS, Row

DESCRIPTION = """\
Time ccl beside its peers, and hold each ratio against its target.

It runs the ccl-compare-* programs in its own folder. CCL_*, NCCL_* and OMPI_MCA_* variables reach
the libraries. The exit status is 1 if a run failed; a missed target is no failure."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+)([KMG]?)", text.upper())
    value = int(match[1]) * {"": 1, "K": KIB, "M": MIB, "G": GIB}[match[2]] if match else 0
    if value % 4 or not 0 < value <= 4 * GIB:
        raise argparse.ArgumentTypeError(f"'{text}' is not a multiple of 4 bytes, up to 4G")
    return value


def rows(text: str) -> list[Row]:
    chosen: set[str] = set()
    for pattern in text.split(","):
        names = fnmatch.filter(ROWS, pattern)
        if not names:
            raise argparse.ArgumentTypeError(f"no row matches '{pattern}'; --help lists them")
        chosen.update(names)
    return [row for name, row in ROWS.items() if name in chosen]


def with_workloads(row: Row, patterns: list[str]) -> Row:
    chosen = {name for pattern in patterns for name in fnmatch.filter(row.workloads, pattern)}
    return replace(row, workloads=tuple(name for name in row.workloads if name in chosen))


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="ccl-compare",
        description=DESCRIPTION,
        epilog="rows:\n" + "\n".join(f"  {name:29}{row.title}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    everything = list(ROWS.values())
    add("--rows", type=rows, default=everything, help="names, or patterns such as 'host-*'")
    add("--skip", type=rows, default=[], metavar="ROWS", help="rows to leave out")
    add("--device", choices=["cpu", "cuda"], help="only the rows of this device")
    add(
        "--only",
        choices=["ccl", "peer", "algorithms"],
        help="time one library alone, or ccl beside each algorithm that CCL_ALGO can force",
    )
    add(
        "--ranks",
        type=lambda text: list(dict.fromkeys(map(positive, text.split(",")))),
        help="default: those of 2,4,8,16 that have a core each; 2,4,8 on GPUs",
    )
    add(
        "--sizes",
        type=lambda text: sorted(set(map(size, text.split(",")))),
        help="such as 8,1K,16M; by default each row has its own",
    )
    add(
        "--workloads",
        type=lambda text: text.split(","),
        metavar="PATTERNS",
        help="only these calls of the rows, such as all_gather or '*+4blocks'",
    )
    add("--largest", type=size, metavar="SIZE", help="leave out larger sizes, in the sweeps too")
    add("--rounds", type=positive, default=MIN_ROUNDS, help=f"default {MIN_ROUNDS}")
    add(
        "--timeout",
        type=positive,
        metavar="SECONDS",
        help="limit on any one stage; default 60 (cpu) or 30 (cuda)",
    )
    add("--save", type=Path, metavar="FILE", help="write the results as JSON, after every run")
    add(
        "--load",
        type=Path,
        action="append",
        metavar="FILE",
        help="report saved results and measure nothing; a row of a later file wins",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the results as SVG; needs matplotlib")
    add("--programs", action="store_true", help="only name the programs that the rows need")
    add("--bind-to", metavar="WHAT", help="cpu: passed to mpirun, such as core or none")
    add(
        "--mpis",
        type=Path,
        default=Path(".cache"),
        metavar="FOLDER",
        help="cpu: holds the prefixes intel-mpi and open-mpi-5; default .cache",
    )
    add("--nccl", type=Path, metavar="PREFIX", help="cuda: holds lib/libnccl.so.2")
    add("--nodes", type=positive, help="cuda: hosts that the ranks pretend to be on; default 1")
    add(
        "--max-ctas",
        type=positive,
        default=os.environ.get("CCL_MAX_CTAS"),
        metavar="N",
        help="cuda: blocks a rank for both libraries; default CCL_MAX_CTAS, else what fits",
    )
    options = parser.parse_args(arguments)
    options.rows = [
        with_workloads(row, options.workloads or ["*"])
        for row in options.rows
        if row not in options.skip and options.device in (None, row.setup.device)
    ]
    options.rows = [row for row in options.rows if row.workloads]
    if options.largest and options.rows:
        options.rows = [
            row for row in options.rows if options.largest >= min(options.sizes or row.sizes or [8])
        ]
        if not options.rows:
            parser.error("--largest leaves no size")
    if not options.rows:
        parser.error("no row is left")
    return options


def departures(options: argparse.Namespace, device: str) -> list[str]:
    """The flags and variables with which a figure is not the one that the targets are about."""
    found = [f"--rounds {options.rounds}"] if options.rounds < MIN_ROUNDS else []
    for name in ("ranks", "sizes", "workloads", "largest", "bind_to", "nodes", "max_ctas"):
        if value := getattr(options, name):
            text = ",".join(map(str, value)) if isinstance(value, list) else value
            found.append(f"--{name.replace('_', '-')} {text}")
    harmless = ("CCL_SECRET", "CCL_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_VERSION")
    prefixes = ("CCL_", "NCCL_", *(["OMPI_MCA_"] if device == "cpu" else []))
    return found + sorted(
        f"{name}={value}"
        for name, value in os.environ.items()
        if name.startswith(prefixes) and name not in harmless
    )
