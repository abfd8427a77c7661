"""The sweep over all sizes, and the search in it for a size that is slower than a larger one."""

from dataclasses import dataclass

from .labels import size_label
from .results import Cell
from .rows import GIB, MIB

ELEMENT = 4
# Above it a call is bound by bandwidth and takes long, so only powers of two are timed.
LARGEST_FINE = 64 * MIB


def sweep(largest: int = GIB) -> list[tuple[int, int]]:
    """Sizes and offsets: powers of two and the sizes midway, each also odd and misaligned."""
    messages = []
    for power in range(3, largest.bit_length()):
        for size in (1 << power, 3 << (power - 1)):
            if size <= min(largest, LARGEST_FINE):
                messages += [(size - ELEMENT, 0), (size, 0), (size, 1)]
            elif size == 1 << power:
                messages.append((size, 0))
    return sorted({message for message in messages if message[0] >= 8})


def series_of(cell: Cell) -> str:
    if cell.offset:
        return "misaligned"
    return "odd count" if cell.size // ELEMENT % 2 else "plain"


def describe(cell: Cell) -> str:
    series = series_of(cell)
    return size_label(cell.size) + ("" if series == "plain" else f", {series}")


@dataclass(frozen=True)
class Step:
    cell: Cell
    larger: Cell

    @property
    def factor(self) -> float:
        return self.cell.value / self.larger.value


def steps(cells: list[Cell]) -> list[Step]:
    """Each cell beside the next larger one: of its own series or the plain one, the faster."""
    ours = sorted((cell for cell in cells if cell.library == "ccl"), key=lambda cell: cell.size)
    found = []
    for cell in ours:
        above = [other for other in ours if other.ranks == cell.ranks and other.size > cell.size]
        nearest = [
            other
            for series in (series_of(cell), "plain")
            for other in [other for other in above if series_of(other) == series][:1]
        ]
        if nearest:
            found.append(Step(cell, min(nearest, key=lambda other: other.value)))
    return found


def cliffs(cells: list[Cell], bound: float) -> list[Step]:
    steep = (step for step in steps(cells) if step.factor > bound)
    return sorted(steep, key=lambda step: (step.cell.ranks, step.cell.size))
