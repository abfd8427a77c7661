"""The report, in Markdown."""

import statistics
from collections.abc import Iterable, Iterator

from . import cliffs
from .labels import library_label, number_label, place_label, size_label, workload_label
from .results import Place, Result, Results
from .rows import FLOORS, ROWS, Kind, Row
from .verdicts import floors_of, judge

METHOD = """\
Float sum, out of place, every round checked; a host broadcast is in place, and the root is rank 0.
A cell is the median, over the rounds, of the slowest rank's time for one of many calls in a row.
A ratio is the time of the peer, or of the best forced algorithm, over ccl's. A size is that of the
larger buffer, with at least 16 bytes for each rank where it is divided. In a `copy`, every rank
copies locally as many bytes as the call must read and write."""
SHARED_GPU = """\
The ranks share a GPU, so its figures show protocol, launch and memory efficiency,
**not NVLink**."""
MAX_COLUMNS = 8


def line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "/") for cell in cells) + " |"


def shares_a_gpu(results: Results) -> bool:
    return any("shared_gpu" in result.facts for result in results.values())


def size_table(row: Row, result: Result, workloads: list[str]) -> Iterator[str]:
    cells = [cell for cell in result.cells if cell.workload in workloads]
    sizes = sorted({cell.size for cell in cells})
    columns = [(workload, size) for workload in workloads for size in sizes]
    times = {(cell.library, cell.place): cell.value for cell in cells}
    ratios = result.ratios()
    if len(workloads) > 1:
        yield line(["µs", *(f"{workload_label(one)}, {size_label(size)}" for one, size in columns)])
    else:
        corner = f"`{workload_label(workloads[0])}`, µs" if len(row.workloads) > 1 else "µs"
        yield line([corner, *map(size_label, sizes)])
    yield line(["---", *["---:"] * len(columns)])
    for ranks in dict.fromkeys(cell.ranks for cell in cells):
        places = [Place(workload, ranks, size) for workload, size in columns]
        libraries = dict.fromkeys(cell.library for cell in cells if cell.ranks == ranks)
        for library in sorted(libraries, key=lambda name: (name in FLOORS, name != "ccl")):
            found = (times.get((library, place)) for place in places)
            labels = ("" if time is None else number_label(time) for time in found)
            yield line([f"{ranks} ranks: {library_label(row, library)}", *labels])
        if any(place in ratios for place in places):
            name, form = ("loss", loss_label) if row.kind is Kind.DELAY else ("ratio", ratio_label)
            yield line(
                [name, *(f"**{form(ratios[at])}**" if at in ratios else "" for at in places)]
            )


def ratio_label(ratio: float) -> str:
    return f"{ratio:.2f}"


def loss_label(ratio: float) -> str:
    return f"{round(100 * (ratio - 1))}%"


def size_tables(row: Row, result: Result) -> Iterator[str]:
    """One table, unless that would be too wide."""
    workloads = result.workloads()
    if len({(cell.workload, cell.size) for cell in result.cells}) <= MAX_COLUMNS:
        yield from size_table(row, result, workloads)
        return
    yield "\n\n".join("\n".join(size_table(row, result, [one])) for one in workloads)


def worst_cell(row: Row, ratios: dict[Place, float]) -> str:
    worst, place = min((ratio, place) for place, ratio in ratios.items())
    return f"{worst:.2f} at {place_label(row, place)}"


def headline(row: Row, result: Result) -> Iterator[str]:
    if ratios := result.ratios():
        by_ranks = ", ".join(
            f"{statistics.geometric_mean(ratios[k] for k in ratios if k.ranks == n):.2f} at {n}"
            for n in dict.fromkeys(place.ranks for place in ratios)
        )
        mean = statistics.geometric_mean(ratios.values())
        yield f"\nThe geometric mean is **{mean:.2f}** ({by_ranks} ranks)."
        yield f"The worst cell is {worst_cell(row, ratios)}."
    # Only in an all-reduce does a rank's copy have the size of the message.
    whole = [cell for cell in result.cells if cell.workload.startswith("all_reduce")]
    copies = [cell for cell in whole if cell.library == "copy"]
    if copies:
        cell = max(copies, key=lambda cell: (cell.size, -cell.ranks))
        rate = f"{cell.size / cell.value / 1000:.1f} GB/s"
        yield f"Each of {cell.ranks} ranks copies {size_label(cell.size)} at {rate}."


def start_up_table(row: Row, result: Result) -> Iterator[str]:
    yield "From making the ID until every rank has its communicator, in a new process each round."
    yield "The CUDA context and loading the library's file are left out.\n"
    yield line(["", "Median, ms", "Least", "Most"])
    yield line(["---", *["---:"] * 3])
    for cell in result.cells:
        times = (cell.value, min(cell.samples), max(cell.samples))
        name = f"{cell.ranks} ranks: {library_label(row, cell.library)}"
        yield line([name, *(number_label(time / 1000) for time in times)])


def memory_table(row: Row, result: Result) -> Iterator[str]:
    if row.setup.device == "cuda":
        yield "The fall in the GPU's free memory since just before joining, over its ranks.\n"
    else:
        yield "The rise in peak resident memory since just before joining, on the rank with most."
        yield "A page that ranks share counts in full for each.\n"
    first = [cell for cell in result.cells if cell.workload == row.workloads[0]]
    sizes = sorted({cell.size for cell in first})
    yield line([f"MiB after {row.workloads[0]} of", *map(size_label, sizes), "Every collective"])
    yield line(["---", *["---:"] * (len(sizes) + 1)])
    for ranks in dict.fromkeys(cell.ranks for cell in result.cells):
        own = {cell.size: f"{cell.value:.1f}" for cell in first if cell.ranks == ranks}
        most = max(cell.value for cell in result.cells if cell.ranks == ranks)
        yield line([f"{ranks} ranks", *(own.get(size, "") for size in sizes), f"{most:.1f}"])


def cliff_table(row: Row, result: Result) -> Iterator[str]:
    reach = (
        f"{size_label(max(libraries['ccl']))} at {ranks}"
        for ranks, libraries in result.values().items()
    )
    yield f"Sizes up to {', '.join(reach)} ranks."
    if misaligned := [cell.size for cell in result.cells if cell.offset]:
        yield f"Odd counts and misaligned buffers up to {size_label(max(misaligned))}."
    yield ""
    bound = row.goals[0].bound
    steep = cliffs.cliffs(result.cells, bound)
    if not steep:
        yield f"No size takes over {bound:g}x the time of the next larger one."
        return
    yield line(["Ranks", "Size", "µs", "Next larger", "µs", "Factor"])
    yield line(["---:", "---", "---:", "---", "---:", "---:"])
    for step in steep:
        pair = (step.cell, step.larger)
        sides = (text for c in pair for text in (cliffs.describe(c), number_label(c.value)))
        yield line([str(step.cell.ranks), *sides, f"{step.factor:.2f}"])


def section(row: Row, result: Result) -> Iterator[str]:
    yield f"\n### {row.title}\n"
    notes = [result.hardware]
    if version := result.facts.get(row.setup.peer):
        notes.append(f"{row.setup.peer_name} {version}")
    if row.kind is not Kind.MEMORY:
        notes.append(f"rounds: {min(len(cell.samples) for cell in result.cells)}")
    caps = [
        f"{cap} at {key.removeprefix('blocks_')}"
        for key, cap in result.facts.items()
        if key.startswith("blocks_")
    ]
    if caps and "blocks" not in row.workloads[-1]:
        notes.append(f"most blocks a rank: {', '.join(caps)} ranks")
    yield "; ".join(notes) + ".\n"
    if row.kind is Kind.SPEED:
        yield from size_tables(row, result)
        yield from headline(row, result)
    else:
        tables = {Kind.DELAY: size_tables, Kind.START_UP: start_up_table, Kind.MEMORY: memory_table}
        yield from tables.get(row.kind, cliff_table)(row, result)
    for failure in result.failures:
        yield f"\n**Incomplete:** {failure}"


def overview(results: Results) -> Iterator[str]:
    lines = [
        line(
            [
                row.title,
                f"{statistics.geometric_mean(ratios.values()):.2f}",
                worst_cell(row, ratios),
            ]
        )
        for name, row in ROWS.items()
        if row.kind is Kind.SPEED and name in results and (ratios := results[name].ratios())
    ]
    if len(lines) > 1:
        yield "\n## Overview\n"
        yield line(["What", "Geometric mean", "Worst cell"])
        yield line(["---", "---:", "---"])
        yield from lines


def summary(results: Results) -> Iterator[str]:
    yield "\n## Targets\n"
    yield line(["Row", "What", "Target", "Measured", "Result", "ccl and the floor, fewest ranks"])
    yield line(["---"] * 6)
    marked: dict[str, None] = {}
    for name, row in ROWS.items():
        if name not in results:
            continue
        result = results[name]
        floors = "; ".join(floors_of(row, result))
        for goal in row.goals:
            verdict = judge(row, goal, result)
            outcome = verdict.outcome
            if verdict.measured and result.departures:
                outcome += " †"
                marked |= dict.fromkeys(result.departures)
            yield line([f"`{name}`", row.title, verdict.target, verdict.measured, outcome, floors])
            floors = ""
    if marked:
        yield "\n† Not the standard method: " + ", ".join(f"`{item}`" for item in marked) + "."
    if shares_a_gpu(results):
        yield f"\n{SHARED_GPU}"


def report(results: Results) -> str:
    lines = ["## Measurements\n", METHOD]
    if shares_a_gpu(results):
        lines.append(SHARED_GPU)
    for name, row in ROWS.items():
        if name in results and results[name].cells:
            lines += section(row, results[name])
    return "\n".join([*lines, *overview(results), *summary(results)])
