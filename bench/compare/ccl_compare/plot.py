"""Draws a panel for each row, as SVG: ratios where there is a peer, and else times."""

import io
import math
from dataclasses import dataclass, field, replace

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from . import cliffs
from .labels import size_label, workload_label
from .results import Result, Results
from .rows import ROWS, Kind, Row
from .tables import shares_a_gpu

COLUMNS = 3
# These colours stay distinct with any common colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#6b4c00")
# Text stays text, and the same results give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "ccl", "font.size": 8, "axes.titlesize": 8}

Point = tuple[int, float]


@dataclass
class Panel:
    title: str
    unit: str
    # One curve for each number of ranks.
    curves: dict[int, list[Point]]
    of_ratios: bool = False
    # The odd counts and misaligned buffers, by the number of ranks.
    dots: dict[int, list[Point]] = field(default_factory=dict)
    cliffs: list[Point] = field(default_factory=list)


def panel_of(row: Row, result: Result) -> Panel | None:
    if row.kind not in (Kind.SPEED, Kind.CLIFFS):
        return None
    title = row.title.replace("`", "")
    if ratios := result.ratios():
        panel = Panel(title, "times as fast as the best forced algorithm", {}, of_ratios=True)
        if any(cell.library == row.setup.peer for cell in result.cells):
            panel.unit = "times as fast as the peer"
        for (_, ranks, size), ratio in sorted(ratios.items()):
            panel.curves.setdefault(ranks, []).append((size, ratio))
    else:
        panel = Panel(title, "ccl, µs a call", {})
        for cell in sorted(result.cells, key=lambda cell: cell.size):
            if cell.library == "ccl":
                plain = row.kind is Kind.SPEED or cliffs.series_of(cell) == "plain"
                points = panel.curves if plain else panel.dots
                points.setdefault(cell.ranks, []).append((cell.size, cell.value))
        if row.kind is Kind.CLIFFS:
            panel.unit += "\ndots: odd or misaligned; circled: a cliff"
            steep = cliffs.cliffs(result.cells, row.goals[0].bound)
            panel.cliffs = [(step.cell.size, step.cell.value) for step in steep]
    # A barrier has no size to draw against.
    return panel if any(size for curve in panel.curves.values() for size, _ in curve) else None


def panels_of(row: Row, result: Result) -> list[Panel]:
    """One for each workload."""
    panels = []
    for workload in result.workloads():
        cells = [cell for cell in result.cells if cell.workload == workload]
        if panel := panel_of(row, replace(result, cells=cells)):
            panel.title += f"\n{workload_label(workload)}" if len(row.workloads) > 1 else ""
            panels.append(panel)
    return panels


def draw_panel(axes: Axes, panel: Panel, colours: dict[int, str]) -> None:
    axes.set(title=panel.title, ylabel=panel.unit)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2 if panel.of_ratios else 10)
    axes.xaxis.set_major_formatter(lambda size, _: size_label(round(size)))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.locator_params("x", numticks=6)
    axes.minorticks_off()
    axes.grid(color="0.9")
    if panel.of_ratios:
        axes.yaxis.set_major_locator(LogLocator(base=2, subs=(1, 1.5)))
        axes.axhline(1, color="0.4", linewidth=0.8)
    for ranks, curve in panel.curves.items():
        style = "-" if panel.dots else ".-"
        axes.plot(*zip(*curve, strict=True), style, color=colours[ranks], label=f"{ranks} ranks")
    axes.legend(fontsize="small")
    for ranks, dots in panel.dots.items():
        axes.plot(*zip(*dots, strict=True), ".", markersize=2, color=colours[ranks])
    if panel.cliffs:
        axes.plot(*zip(*panel.cliffs, strict=True), "o", color="red", fillstyle="none")


def draw(results: Results) -> str:
    drawn = {name: panels_of(row, results[name]) for name, row in ROWS.items() if name in results}
    panels = [panel for of_row in drawn.values() for panel in of_row]
    counts = sorted({ranks for panel in panels for ranks in (*panel.curves, *panel.dots)})
    colours = {ranks: COLOURS[i % len(COLOURS)] for i, ranks in enumerate(counts)}
    note = "; ".join(dict.fromkeys(results[name].hardware for name in drawn if drawn[name]))
    if shares_a_gpu(results):
        note += ". Ranks share one GPU: this shows protocol, launch and memory efficiency,"
        note += " not NVLink"
    rows = math.ceil(len(panels) / COLUMNS)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4 * COLUMNS, 0.4 + 2.7 * rows), layout="constrained")
        figure.suptitle(note)
        for index, panel in enumerate(panels):
            draw_panel(figure.add_subplot(rows, COLUMNS, index + 1), panel, colours)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
