"""Every header compiles with nothing before it but what it includes itself."""

import os
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.process import CORES, ROOT, run
from scripts.toolchain import CUDA_ROOT, NVCC, QUICKEST_CXX
from tests.structure.layers import reachable_from, read_headers, source_path

HEADERS = {name: text for name, text in read_headers().items() if not name.startswith("impl/src.")}
TOOLKIT_PARTS = (
    "detail/cuda/",
    "detail/device/",
    "detail/transport/p2p/",
    "kernels/",
    "impl/cuda.hpp",
)
# In this mode a public header does not bring its definitions, and all that they include, along.
FLAGS = ("-std=c++20", "-DCCL_SEPARATE_COMPILATION")
# Otherwise clang instantiates a precompiled header's templates again in each file.
INSTANTIATE = ["-fpch-instantiate-templates"] if "clang" in QUICKEST_CXX[0] else []

# nvcc is several times slower than the host compiler, so it gets only what reaches device code.
DEVICE_CODE = {
    header
    for header in HEADERS
    if any(name.endswith(".cuh") for name in {header} | reachable_from(header, HEADERS))
}
WITH_TOOLKIT = {header for header in HEADERS if header.startswith(TOOLKIT_PARTS)} - DEVICE_CODE
WITH_PACKAGE = {
    "libibverbs": {name for name in HEADERS if "verbs" in name},
    "ompi-c": {"bootstrap/mpi.hpp"},
}
HOST_ONLY = set(HEADERS).difference(DEVICE_CODE, WITH_TOOLKIT, *WITH_PACKAGE.values())
PRIVATE = {name for name in HEADERS if name.startswith(("detail/", "impl/", "kernels/"))}
slow = unittest.skipIf("DEV_QUICK" in os.environ, "the private headers take minutes, one by one")

# Most headers include one of these, so each is precompiled once. The largest comes first.
BASES = (
    "detail/control/control_plane.hpp",
    "detail/algorithms/table.hpp",
    "detail/os/event_loop.hpp",
    "detail/util/text.hpp",
    "error.hpp",
)


def base_of(header: str) -> str | None:
    below = reachable_from(header, HEADERS)
    return next((base for base in BASES if base in below), None)


def chains(headers: set[str]) -> list[list[str]]:
    """Divides headers into lists in which each includes, directly or not, all those before it.

    A header then sees no more in its list than alone, so a list needs only one compilation. A
    public header ends its list, since templates are instantiated at the end of a file.
    """
    below = {header: reachable_from(header, HEADERS) for header in headers}
    found: list[list[str]] = []
    for header in sorted(headers, key=lambda name: (-len(below[name]), name)):
        fitting = [chain for chain in found if header in PRIVATE & below[chain[0]]]
        if fitting:
            min(fitting, key=lambda chain: len(below[chain[0]])).insert(0, header)
        else:
            found.append([header])
    return found


class Headers(unittest.TestCase):
    def complaints_of(self, headers: set[str], compiler: list[str], suffix: str) -> str:
        def complaint(chain: list[str]) -> str:
            with tempfile.TemporaryDirectory() as scratch:
                source = Path(scratch, "alone" + suffix)
                source.write_text("".join(f'#include "{ROOT / source_path(h)}"\n' for h in chain))
                finished = run([*compiler, *FLAGS, source, "-o", f"{source}.out"], 300)
            return "" if finished.status == 0 else f"{chain}:\n{finished.describe()}\n"

        self.assertTrue(headers)
        with ThreadPoolExecutor(CORES) as pool:
            return "".join(pool.map(complaint, chains(headers)))

    def assert_each_compiles(self, headers: set[str], compiler: list[str], suffix: str) -> None:
        complaints = self.complaints_of(headers, compiler, suffix)
        self.assertFalse(bool(complaints), complaints)

    def assert_each_compiles_after_its_base(self, headers: set[str], flags: list[str]) -> None:
        complaints = ""
        for base in {base_of(header) for header in headers}:
            with tempfile.TemporaryDirectory() as scratch:
                prefix = Path(scratch, "base.hpp")
                prefix.write_text(f'#include "{ROOT / source_path(base)}"\n' if base else "")
                line = [*QUICKEST_CXX, *FLAGS, *flags, "-xc++-header", prefix, *INSTANTIATE]
                finished = run([*line, "-o", f"{prefix}.gch"], 300)
                self.assertEqual(finished.status, 0, finished.describe())
                compiler = [*QUICKEST_CXX, *flags, "-fsyntax-only", "-include", str(prefix)]
                group = {header for header in headers if base_of(header) == base}
                complaints += self.complaints_of(group, compiler, ".cpp")
        self.assertFalse(bool(complaints), complaints)

    def test_no_header_is_left_out_or_follows_one_that_it_does_not_include(self) -> None:
        found = chains(set(HEADERS))
        self.assertCountEqual([header for chain in found for header in chain], HEADERS)
        for chain in found:
            for index, header in enumerate(chain):
                self.assertLessEqual(set(chain[:index]), reachable_from(header, HEADERS))

    def test_public_host_headers(self) -> None:
        self.assert_each_compiles_after_its_base(HOST_ONLY - PRIVATE, [])

    @slow
    def test_private_host_headers(self) -> None:
        self.assert_each_compiles_after_its_base(HOST_ONLY & PRIVATE, [])

    def assert_compiles_with(self, package: str) -> None:
        flags = run(["pkg-config", "--cflags", package], 60)
        if flags.status != 0:
            self.skipTest(f"no {package}")
        compiler = [*QUICKEST_CXX, "-fsyntax-only", "-DOMPI_SKIP_MPICXX", *flags.output.split()]
        self.assert_each_compiles(WITH_PACKAGE[package], compiler, ".cpp")

    def test_verbs_headers(self) -> None:
        self.assert_compiles_with("libibverbs")

    def test_mpi_header(self) -> None:
        self.assert_compiles_with("ompi-c")

    @slow
    @unittest.skipUnless(NVCC, "no CUDA toolkit")
    def test_host_headers_that_call_cuda(self) -> None:
        flags = ["-idirafter", f"{CUDA_ROOT}/include"]
        self.assert_each_compiles_after_its_base(WITH_TOOLKIT | {"cuda.cuh"}, flags)

    @unittest.skipUnless(NVCC, "no CUDA toolkit")
    def test_device_headers(self) -> None:
        # The device pass alone parses host and device code, and costs a third of a full compile.
        self.assert_each_compiles(DEVICE_CODE, [str(NVCC), "-ptx", "-I", "include"], ".cu")
