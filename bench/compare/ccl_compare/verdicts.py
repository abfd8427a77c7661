"""Holds each row's result against its targets."""

import statistics
from dataclasses import dataclass

from . import cliffs
from .labels import library_label, number_label, place_label, size_label
from .results import Place, Result
from .rows import Goal, Kind, Row


@dataclass(frozen=True)
class Verdict:
    target: str
    measured: str
    # Starts with met, missed, skipped or failed.
    outcome: str


def target_of(row: Row, goal: Goal) -> str:
    scope = f" for {goal.workload}" if goal.workload else ""
    scope += f" at {goal.ranks} ranks" if goal.ranks else ""
    scope += f" at {size_label(goal.size)}" if goal.size else ""
    scope += f" against {library_label(row, goal.against)}" if goal.against else ""
    if row.kind is Kind.MEMORY:
        return f"at most {goal.bound:g} MiB{scope}"
    if row.kind is Kind.DELAY:
        return f"no cell over {goal.bound:g}x its time"
    if row.kind is Kind.CLIFFS:
        return f"no size over {goal.bound:g}x the next"
    if row.kind is Kind.START_UP:
        return f"1/{goal.bound:g} of the peer's time"
    if goal.every_cell:
        return f"no cell under {goal.bound}x"
    return f"{goal.bound}x{scope}"


def covers(goal: Goal, place: Place) -> bool:
    wanted = (goal.workload, goal.ranks, goal.size)
    return all(one in (None, found) for one, found in zip(wanted, place, strict=True))


def measure(row: Row, goal: Goal, result: Result) -> tuple[str, bool] | None:
    """The figure and whether it meets the goal, if there is one."""
    if row.kind is Kind.MEMORY:
        cells = [cell for cell in result.cells if covers(goal, cell.place)]
        if not cells:
            return None
        most = max(cells, key=lambda cell: cell.value)
        return f"{most.value:.1f} MiB ({most.ranks} ranks)", most.value <= goal.bound
    if row.kind is Kind.CLIFFS:
        factors = [step.factor for step in cliffs.steps(result.cells)]
        if not factors:
            return None
        steep = sum(factor > goal.bound for factor in factors)
        return f"{steep} of {len(factors)} over, worst {max(factors):.2f}x", steep == 0
    ratios = {key: ratio for key, ratio in result.ratios(goal.against).items() if covers(goal, key)}
    if not ratios:
        return None
    if row.kind is Kind.DELAY:
        worst, place = max((ratio, key) for key, ratio in ratios.items())
        return f"{worst:.2f}x ({place_label(row, place)})", worst <= goal.bound
    if goal.every_cell:
        worst, place = min((ratio, key) for key, ratio in ratios.items())
        return f"{worst:.2f}x ({place_label(row, place)})", worst >= goal.bound
    mean = statistics.geometric_mean(ratios.values())
    if row.kind is Kind.START_UP:
        return f"1/{mean:.2f} ({result.cells[0].ranks} ranks)", mean >= goal.bound
    return f"{mean:.2f}x", mean >= goal.bound


def judge(row: Row, goal: Goal, result: Result) -> Verdict:
    target = target_of(row, goal)
    if result.skipped:
        return Verdict(target, "", f"skipped: {result.skipped}")
    if result.failures:
        return Verdict(target, "", f"failed: {result.failures[0]}")
    if not result.finished:
        return Verdict(target, "", "failed: the benchmark was stopped")
    libraries = {cell.library for cell in result.cells}
    if row.setup.peer and not {"ccl", row.setup.peer} <= libraries:
        return Verdict(target, "", "skipped: --only left out a library")
    figure = measure(row, goal, result)
    if figure is None:
        why = f"no run had {goal.ranks} ranks with a core each" if goal.ranks else "too few cells"
        return Verdict(target, "", f"skipped: {why}")
    measured, met = figure
    return Verdict(target, measured, "met" if met else "missed")


def floors_of(row: Row, result: Result) -> list[str]:
    """ccl beside the floor at the smallest and largest size, with the fewest ranks."""
    table = result.values()
    if not table:
        return []
    ranks = min(table)
    ours = table[ranks].get("ccl", {})
    texts = []
    for floor, pick in (("latency", min), ("copy", max)):
        times = table[ranks].get(floor, {})
        if shared := times.keys() & ours.keys():
            size = pick(shared)
            texts.append(
                f"{size_label(size)}: {number_label(ours[size])} µs, "
                f"{library_label(row, floor)} {number_label(times[size])}"
            )
    return texts
