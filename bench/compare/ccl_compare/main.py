"""Measures or loads the results, and reports them."""

import argparse
import signal
import subprocess
import sys

from . import options as command_line
from .launch import Launcher
from .results import Results, load, save
from .schedule import Session
from .tables import report


def gather(options: argparse.Namespace) -> Results:
    if options.load:
        results: Results = {}
        for path in options.load:
            for name, result in load(path).items():
                # A skipped row replaces nothing, so the files of different machines add up.
                if not (result.skipped and name in results):
                    results[name] = result
        results = {row.name: results[row.name] for row in options.rows if row.name in results}
        if options.save:
            save(results, options.save)
        return results
    with Launcher() as launcher:
        session = Session(options, launcher)
        if options.save:
            # Find a path that cannot be written before measuring anything.
            save(session.results, options.save)
        for _ in session.measure():
            if options.save:
                save(session.results, options.save)
    return session.results


def run(options: argparse.Namespace) -> int:
    if options.programs:
        names = () if options.load else (name for row in options.rows for name in row.programs)
        print(" ".join(dict.fromkeys(names)))
        return 0
    if options.plot:
        # Only --plot needs matplotlib. Import it first, so that its absence wastes no measurement.
        from .plot import draw
    results = gather(options)
    print(report(results))
    if options.plot:
        options.plot.write_text(draw(results), encoding="utf-8")
    return 1 if any(result.failures for result in results.values()) else 0


def main() -> None:
    options = command_line.parse(sys.argv[1:])
    # The daemon of MPS has to be stopped on the way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(run(options))
    except (ModuleNotFoundError, OSError, ValueError, subprocess.SubprocessError) as error:
        print(f"ccl-compare: {error}", file=sys.stderr)
        sys.exit(2)
