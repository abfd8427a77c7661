"""The order of the library's layers, and the check that includes follow it."""

import posixpath
import re
from collections.abc import Iterator, Mapping

from scripts.process import ROOT

VOCABULARY = (
    "bootstrap bytes config data_type error float8 float16 link ops peer result "
    "socket_kind transport version"
)

# Lowest first. An entry is a header, or a folder if it ends in a slash; kernels/ is named where it
# is installed. A header may include its own layer and those before it.
LAYERS = [
    ["detail/util/", *(f"{name}.hpp" for name in VOCABULARY.split())],
    ["detail/os/"],
    ["detail/reduce/"],
    ["detail/algorithms/"],
    ["detail/settings/"],
    ["detail/topo/"],
    ["detail/tuning/"],
    ["detail/socket/"],
    ["detail/bootstrap/"],
    ["detail/control/"],
    ["detail/fault/"],
    ["detail/membership/", "transport_context.hpp"],
    ["detail/cuda/"],
    ["detail/transport/"],
    ["bootstrap/", "transport/", "unique_id.hpp", "local_rank.hpp"],
    ["detail/host/"],
    ["detail/device/", "kernels/"],
    ["detail/comm/", "detail/api/", "group.hpp", "registration.hpp", "request.hpp"],
    ["communicator.hpp", "run_local.hpp", "ccl.hpp", "cuda.cuh"],
]

# Each header's text, by its path under the installed include/ccl/.
Headers = Mapping[str, str]


def source_path(header: str) -> str:
    return header if header.startswith("kernels/") else f"include/ccl/{header}"


def read_headers() -> Headers:
    files = [*(ROOT / "include").rglob("*"), *(ROOT / "kernels").rglob("*")]
    return {
        path.relative_to(ROOT).as_posix().removeprefix("include/ccl/"): path.read_text()
        for path in sorted(files)
        if path.is_file()
    }


def layer_of(header: str) -> int | None:
    for index, entries in enumerate(LAYERS):
        if any(header == e or (e.endswith("/") and header.startswith(e)) for e in entries):
            return index
    return None


def includes_of(header: str, headers: Headers) -> Iterator[tuple[str, str | None]]:
    """Each include of the library as spelled, and the header that it names here or installed."""
    for name in re.findall(r"^\s*#\s*include\s*<ccl/([^>]+)>", headers[header], re.MULTILINE):
        yield f"<ccl/{name}>", name if name in headers else None
    for spelling in re.findall(r'^\s*#\s*include\s*"([^"]+)"', headers[header], re.MULTILINE):
        candidates = (
            posixpath.normpath(posixpath.join(posixpath.dirname(origin), spelling))
            for origin in (source_path(header), f"include/ccl/{header}")
        )
        names = (candidate.removeprefix("include/ccl/") for candidate in candidates)
        yield f'"{spelling}"', next((name for name in names if name in headers), None)


def reachable_from(header: str, headers: Headers) -> set[str]:
    found: set[str] = set()
    pending = [header]
    while pending:
        for _, target in includes_of(pending.pop(), headers):
            if target is not None and target not in found:
                found.add(target)
                pending.append(target)
    return found


def needs_include_path(header: str, target: str) -> bool:
    """kernels/ moves when it is installed, so no relative path leads out of it in both places."""
    return header.startswith("kernels/") and not target.startswith("kernels/")


def violations(headers: Headers) -> Iterator[str]:
    for header in headers:
        layer = layer_of(header)
        if layer is None:
            yield f"{header} is in no layer"
            continue
        for spelling, target in includes_of(header, headers):
            if target is None:
                yield f"{header} includes {spelling}, which is no header of the library"
            elif spelling.startswith("<") != needs_include_path(header, target):
                wanted = "a relative path" if spelling.startswith("<") else f"<ccl/{target}>"
                yield f"{header} includes {spelling}, not {wanted}"
            elif (layer_of(target) or 0) > layer:
                yield f"{header} includes {target}, from a higher layer"
        if header in reachable_from(header, headers):
            yield f"{header} is part of a cycle"
