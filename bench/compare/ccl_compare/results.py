"""What has been measured, and its form in a file."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from .rows import FLOORS, ROWS


class Place(NamedTuple):
    workload: str
    ranks: int
    size: int


@dataclass(frozen=True)
class Cell:
    ranks: int
    workload: str
    library: str
    # In bytes.
    size: int
    # In elements.
    offset: int
    # One for each round, in microseconds; for memory, in MiB.
    samples: list[float]

    @property
    def value(self) -> float:
        return statistics.median(self.samples)

    @property
    def place(self) -> Place:
        return Place(self.workload, self.ranks, self.size)


@dataclass
class Result:
    """Of one row."""

    cells: list[Cell] = field(default_factory=list)
    hardware: str = ""
    # Versions and the like, as the programs gave them.
    facts: dict[str, str] = field(default_factory=dict)
    # The flags and variables that depart from the method.
    departures: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    skipped: str = ""
    # False until all of its runs have ended.
    finished: bool = False

    def values(self) -> dict[int, dict[str, dict[int, float]]]:
        """By ranks, library and size. Of several workloads, the last."""
        table: dict[int, dict[str, dict[int, float]]] = {}
        for cell in self.cells:
            table.setdefault(cell.ranks, {}).setdefault(cell.library, {})[cell.size] = cell.value
        return table

    def workloads(self) -> list[str]:
        return list(dict.fromkeys(cell.workload for cell in self.cells))

    def ratios(self, against: str | None = None) -> dict[Place, float]:
        """The time of `against`, or else of the best other library, over ccl's."""
        ours: dict[Place, float] = {}
        theirs: dict[Place, list[float]] = {}
        for cell in self.cells:
            if cell.library == "ccl":
                ours[cell.place] = cell.value
            elif cell.library == against or (not against and cell.library not in FLOORS):
                theirs.setdefault(cell.place, []).append(cell.value)
        return {place: min(theirs[place]) / ours[place] for place in ours if place in theirs}


# By the name of the row.
Results = dict[str, Result]


def save(results: Results, path: Path) -> None:
    path.write_text(json.dumps({name: asdict(result) for name, result in results.items()}) + "\n")


def load(path: Path) -> Results:
    """Raises OSError or ValueError."""
    try:
        results = {
            name: Result(**{**fields, "cells": [Cell(**cell) for cell in fields["cells"]]})
            for name, fields in json.loads(path.read_text()).items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} was not written by --save") from error
    if unknown := results.keys() - ROWS.keys():
        raise ValueError(f"{path} has a row that is unknown here: {min(unknown)}")
    return results
