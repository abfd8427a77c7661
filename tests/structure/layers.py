"""The order of the library's layers, and the checks that includes follow it."""

import posixpath
import re
from collections.abc import Iterator, Mapping

from scripts.process import ROOT

VOCABULARY = (
    "bootstrap bytes config data_type error float8 float16 link on_device ops order peer "
    "registration request result socket_kind tag transport version"
)

# Lowest first. An entry is a header, or a folder if it ends in a slash; kernels/ is named where it
# is installed. A header may include its own layer and those before it.
FRONT_END = [
    ["detail/util/", *(f"{name}.hpp" for name in VOCABULARY.split())],
    ["detail/os/"],
    ["detail/reduce/"],
    ["detail/algorithms/"],
    [
        "kernels/",
        "detail/device/kernel_set.hpp",
        "detail/device/kernels.hpp",
        "detail/device/layout.hpp",
        "detail/device/norm_kernels.hpp",
        "detail/device/norm_lines.hpp",
        "detail/device/norm_work.hpp",
        "detail/device/window_handle.hpp",
    ],
    ["window.hpp"],
    ["detail/api/"],
    ["transport_context.hpp", "unique_id.hpp", "local_rank.hpp", "group.hpp"],
    ["bootstrap/", "transport/"],
    ["communicator.hpp", "run_local.hpp", "ccl.hpp", "cuda.cuh"],
]
RUNTIME = [
    ["detail/settings/"],
    ["detail/topo/"],
    ["detail/tuning/"],
    ["detail/socket/"],
    ["detail/bootstrap/"],
    ["detail/control/"],
    ["detail/fault/"],
    ["detail/status/"],
    ["detail/membership/"],
    ["detail/cuda/"],
    ["detail/transport/"],
    ["detail/host/"],
    ["detail/device/"],
    ["detail/comm/"],
    # These need a library that the compiled runtime does not link, so they have no part in impl/.
    ["transport/verbs.hpp", "transport/net_plugin.hpp"],
    ["impl/"],
]
LAYERS = FRONT_END + RUNTIME

# The one include that points up: a header-only build gets a public header's definitions at its end.
INCLUDE_OF_IMPL = re.compile(
    r'#if defined\(CCL_INCLUDE_IMPL\)\n#include "(\.\./)?impl/\w+\.hpp"\n#endif\n\Z'
)

# Each header's text without that include, by its path under the installed include/ccl/.
Headers = Mapping[str, str]


def source_path(header: str) -> str:
    return header if header.startswith("kernels/") else f"include/ccl/{header}"


def read_headers() -> Headers:
    files = [*(ROOT / "include").rglob("*"), *(ROOT / "kernels").rglob("*")]
    return {
        path.relative_to(ROOT).as_posix().removeprefix("include/ccl/"): INCLUDE_OF_IMPL.sub(
            "", path.read_text()
        )
        for path in sorted(files)
        if path.suffix in (".hpp", ".cuh")
    }


def layer_of(header: str) -> int | None:
    """A header's own entry counts before that of its folder."""
    layers = {entry: index for index, entries in enumerate(LAYERS) for entry in entries}
    folders = (entry for entry in layers if entry.endswith("/") and header.startswith(entry))
    return layers.get(header, layers.get(next(folders, "")))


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
