"""Draws a panel for each row, as SVG: ratios where there is a peer, and else times."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape

from . import cliffs
from .labels import size_label
from .results import Result, Results
from .rows import ROWS, Kind, Row
from .tables import shares_a_gpu

COLUMNS = 3
WIDTH, HEIGHT = 380, 240
LEFT, RIGHT, TOP, BOTTOM = 52, 26, 46, 32
HEADER = 50
# Told apart with any common colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#6b4c00")
INK, FAINT, GRID, ALARM = "#222222", "#666666", "#e4e4e4", "#d50000"

Point = tuple[int, float]


@dataclass
class Panel:
    title: str
    unit: str
    # By the number of ranks.
    curves: dict[int, list[Point]]
    of_ratios: bool = False
    targets: list[float] = field(default_factory=list)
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
            panel.unit = "times as fast; dashed: target for the mean"
            means = [goal for goal in row.goals if not goal.every_cell]
            panel.targets = [goal.bound for goal in means if goal.ranks in (None, *result.values())]
        for (ranks, size), ratio in sorted(ratios.items()):
            panel.curves.setdefault(ranks, []).append((size, ratio))
    else:
        panel = Panel(title, "ccl, µs a call", {})
        for cell in sorted(result.cells, key=lambda cell: cell.size):
            if cell.library == "ccl":
                plain = row.kind is Kind.SPEED or cliffs.series_of(cell) == "plain"
                points = panel.curves if plain else panel.dots
                points.setdefault(cell.ranks, []).append((cell.size, cell.value))
        if row.kind is Kind.CLIFFS:
            panel.unit += "; dots: odd or misaligned; circled: a cliff"
            steep = cliffs.cliffs(result.cells, row.goals[0].bound)
            panel.cliffs = [(step.cell.size, step.cell.value) for step in steep]
    # A barrier has no size to draw against.
    return panel if any(size for curve in panel.curves.values() for size, _ in curve) else None


def text(x: float, y: float, words: str, attributes: str = f'fill="{FAINT}"') -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'


def circle(x: float, y: float, radius: float, attributes: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}" {attributes}/>'


def rule(y: float, attributes: str) -> str:
    return f'<path d="M{LEFT} {y:.1f}H{WIDTH - RIGHT}" {attributes}/>'


def value_ticks(values: list[float], base: int) -> list[float]:
    """The powers of `base` that enclose the values."""
    low = math.floor(math.log(min(values), base))
    high = max(math.ceil(math.log(max(values), base)), low + 1)
    return [float(base) ** power for power in range(low, high + 1)]


def draw_panel(panel: Panel, colours: dict[int, str]) -> Iterator[str]:
    points = [point for part in (*panel.curves.values(), *panel.dots.values()) for point in part]
    values = [value for _, value in points]
    ticks = (
        value_ticks([*values, 1, *panel.targets], 2) if panel.of_ratios else value_ticks(values, 10)
    )
    least = min(size for size, _ in points)
    most = max(2 * least, *(size for size, _ in points))

    def x_of(size: int) -> float:
        return LEFT + (WIDTH - LEFT - RIGHT) * math.log(size / least, most / least)

    def y_of(value: float) -> float:
        return TOP + (HEIGHT - TOP - BOTTOM) * math.log(ticks[-1] / value, ticks[-1] / ticks[0])

    yield text(LEFT, 18, panel.title, f'fill="{INK}" font-size="12" font-weight="bold"')
    yield text(LEFT, 34, panel.unit)
    for tick in ticks:
        yield rule(y_of(tick), f'stroke="{FAINT if panel.of_ratios and tick == 1 else GRID}"')
        label = f"{tick / 1e6:g} s" if tick >= 1e6 else f"{tick:g}"
        yield text(LEFT - 6, y_of(tick) + 4, label, f'fill="{FAINT}" text-anchor="end"')
    for size in (8, *(1 << power for power in range(10, 31, 5))):
        if least <= size <= most:
            yield f'<path d="M{x_of(size):.1f} {TOP}V{HEIGHT - BOTTOM}" stroke="{GRID}"/>'
            middle = f'fill="{FAINT}" text-anchor="middle"'
            yield text(x_of(size), HEIGHT - BOTTOM + 15, size_label(size), middle)
    for target in panel.targets:
        yield rule(y_of(target), f'stroke="{INK}" stroke-dasharray="5 4"')
    for ranks, curve in panel.curves.items():
        path = " ".join(f"{x_of(size):.1f},{y_of(value):.1f}" for size, value in curve)
        yield f'<polyline points="{path}" fill="none" stroke="{colours[ranks]}" stroke-width="2"/>'
        radius = 1.2 if panel.dots else 2.5
        for size, value in panel.dots.get(ranks, curve):
            yield circle(x_of(size), y_of(value), radius, f'fill="{colours[ranks]}"')
    for size, value in panel.cliffs:
        yield circle(x_of(size), y_of(value), 4.5, f'fill="none" stroke="{ALARM}"')


def draw(results: Results) -> str:
    drawn = {name: panel_of(row, results[name]) for name, row in ROWS.items() if name in results}
    panels = [panel for panel in drawn.values() if panel]
    counts = sorted({ranks for panel in panels for ranks in (*panel.curves, *panel.dots)})
    colours = {ranks: COLOURS[i % len(COLOURS)] for i, ranks in enumerate(counts)}
    width, height = WIDTH * COLUMNS, HEADER + HEIGHT * -(-len(panels) // COLUMNS)
    note = "; ".join(dict.fromkeys(results[name].hardware for name in drawn if drawn[name]))
    if shares_a_gpu(results):
        note += ". Ranks share one GPU: this shows protocol, launch and memory efficiency,"
        note += " not NVLink"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'width="{width}" height="{height}" font-family="sans-serif" font-size="11">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        text(LEFT, 38, note),
    ]
    for i, ranks in enumerate(counts):
        parts.append(circle(LEFT + 5 + 80 * i, 16, 5, f'fill="{colours[ranks]}"'))
        parts.append(text(LEFT + 15 + 80 * i, 20, f"{ranks} ranks", f'fill="{INK}"'))
    for i, panel in enumerate(panels):
        corner = f"{i % COLUMNS * WIDTH} {HEADER + i // COLUMNS * HEIGHT}"
        parts += [f'<g transform="translate({corner})">', *draw_panel(panel, colours), "</g>"]
    return "\n".join([*parts, "</svg>\n"])
