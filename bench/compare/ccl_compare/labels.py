"""How numbers and libraries are spelled in the report."""

from .rows import GIB, KIB, MIB, Row


def size_label(size: int) -> str:
    if size == 0:
        return "no data"
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale and 2 * size % scale == 0:
            return f"{size / scale:g} {unit}"
    return f"{size:,} B"


def number_label(value: float) -> str:
    decimals = 2 if value < 10 else 1 if value < 100 else 0
    return f"{value:.{decimals}f}"


def library_label(row: Row, library: str) -> str:
    latency = "empty kernel" if row.setup.device == "cuda" else "cache-line round trip"
    return {row.setup.peer: row.setup.peer_name, "latency": latency}.get(library, library)
