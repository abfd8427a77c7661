"""How numbers and libraries are spelled in the report."""

import re

from .results import Place
from .rows import GIB, KIB, MIB, Row


def size_label(size: int) -> str:
    if size == 0:
        return "no data"
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale and 2 * size % scale == 0:
            return f"{size / scale:g} {unit}"
    return f"{size:,} B"


def workload_label(workload: str) -> str:
    if norm := re.search(r"\+(\d+)norm", workload):
        return f"rows of {norm[1]}"
    blocks = re.search(r"\+(\d+)blocks", workload)
    collective, _, variant = workload.partition("+")
    if variant in ("rank", "pairwise"):
        return f"{variant} order"
    if not blocks:
        return collective
    return f"{collective}, {blocks[1]} blocks".removeprefix("all_reduce, ")


def place_label(row: Row, place: Place) -> str:
    workload = f"{workload_label(place.workload)}, " if len(row.workloads) > 1 else ""
    return f"{workload}{place.ranks} ranks, {size_label(place.size)}"


def number_label(value: float) -> str:
    decimals = 2 if value < 10 else 1 if value < 100 else 0
    return f"{value:.{decimals}f}"


def library_label(row: Row, library: str) -> str:
    latency = "empty kernel" if row.setup.device == "cuda" else "cache-line round trip"
    labels = {"latency": latency, "gemm": "GEMM alone", "delayed": "ccl, delayed"}
    labels["default"] = "ccl's default"
    return {row.setup.peer: row.setup.peer_name, **labels}.get(library, library)
