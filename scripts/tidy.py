"""Runs clang-tidy over every source file, and so over every header that they include.

A header is analysed again in each translation unit that includes it, so files are merged into few.
"""

import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from scripts.merge_tests import merge
from scripts.process import CORES, ROOT, Finished, run
from scripts.toolchain import CUDA_ROOT, CXX

# Older versions also run each check over the system headers, which takes several times as long.
CLANG_TIDY = "clang-tidy-22"
# It has a low priority in CI, and so may wait for all the tests.
LIMIT_S = 3600

# These have nothing but #include lines for files that are checked anyway.
ONLY_INCLUDES = r"compat/library\.cpp|include/ccl/impl/src\.cpp"
# These define what a header declares, so they cannot be merged into a namespace of their own.
DEFINITIONS = r"tools/info/options\.cpp|bench/\w+/(plan|rounds|gloo|layout|options|report)\.cpp"
# These replace operator new or configure Catch2, so they cannot be merged at all.
UNMERGEABLE = r"tests/support/.*"
NEEDS_CUDA = r".*\.cu|compat/.*|tests/(compat|emulator)/.*|include/ccl/impl/src_cuda\.cpp"
TORCH_PYTHON = Path(os.environ.get("DEV_TORCH_PYTHON", ROOT / ".cache/torch/bin/python"))


class Unit(NamedTuple):
    sources: list[str]
    flags: list[str]
    in_namespaces: bool = True


def matching(pattern: str, files: list[str]) -> tuple[list[str], list[str]]:
    """Returns the files that match, and the rest."""
    found = [file for file in files if re.fullmatch(pattern, file)]
    return found, [file for file in files if file not in found]


def torch_flags() -> list[str]:
    found = run([TORCH_PYTHON, "bindings/torch/find_torch.py"], 60).output.splitlines()
    python = run([TORCH_PYTHON, "-c", "import sysconfig; print(sysconfig.get_path('include'))"], 60)
    return [f"-isystem{folder}" for folder in [*found[2:], python.output.strip()]]


def units_of(files: list[str]) -> list[Unit]:
    """The slowest come first."""
    toolkit = [f"-idirafter{CUDA_ROOT}/include"]
    mpi = run(["pkg-config", "--cflags-only-I", "ompi-c"], 60)
    host = [*toolkit, "-DOMPI_SKIP_MPICXX"]
    host += [f"-isystem{flag[2:]}" for flag in mpi.output.split()] if mpi.status == 0 else []
    # The host's unit is header-only and has the whole runtime, so the others can leave it out.
    light = ["-DCCL_SEPARATE_COMPILATION"]
    cuda = [*light, "-xcuda", "--cuda-host-only", "-nocudalib", f"--cuda-path={CUDA_ROOT}"]
    cuda += [f"-I{ROOT / 'compat'}", "-DCCL_COMPAT_TYPE=ncclInt8"]
    emulated = [*light, *toolkit, "-xc++", "-include", "tests/emulator/builtins.hpp"]

    binding, files = matching(r"bindings/torch/.*", files)
    emulated_tests, files = matching(r"tests/emulator/.*\.cu", files)
    emulator, files = matching(r"tests/emulator/.*", files)
    device, files = matching(r".*\.cu|(tests/)?compat/.*", files)
    definitions, files = matching(DEFINITIONS, files)
    alone, files = matching(UNMERGEABLE, files)
    return [
        Unit(files, host),
        Unit(device, cuda),
        Unit(binding, [*light, *torch_flags()] if binding else [], in_namespaces=False),
        Unit(emulated_tests, emulated),
        Unit(emulator, [*light, *toolkit, "-DBOOST_STACKTRACE_LINK"], in_namespaces=False),
        Unit(definitions, [*light, *host], in_namespaces=False),
        *(Unit([file], [*light, *host], in_namespaces=False) for file in alone),
    ]


def check(unit: Unit) -> Finished:
    with tempfile.TemporaryDirectory() as scratch:
        source = ROOT / unit.sources[0]
        if len(unit.sources) > 1:
            source = Path(scratch, "merged.cpp")
            merge([ROOT / file for file in unit.sources], source, unit.in_namespaces)
        includes = [f"-I{ROOT / folder}" for folder in ("include", "tests", "tests/gpu")]
        flags = ["-std=c++20", "-w", *includes, *unit.flags]
        return run(
            [CLANG_TIDY, "--quiet", "--config-file=.clang-tidy", source, "--", *flags], LIMIT_S
        )


def has_header(name: str) -> bool:
    return run([*CXX, "-E", "-xc++", "-include", name, "/dev/null"], 60).status == 0


def tidy(files: list[str]) -> list[Finished]:
    _, files = matching(ONLY_INCLUDES, files)
    for present, name, pattern in [
        (CUDA_ROOT, "CUDA toolkit", NEEDS_CUDA),
        (has_header("boost/context/fiber.hpp"), "Boost", r"tests/emulator/.*"),
        (TORCH_PYTHON.exists(), "PyTorch", r"bindings/torch/.*"),
        (has_header("gloo/config.h"), "Gloo", r"bench/compare/gloo\.cpp"),
    ]:
        if not present:
            print(f"tidy: no {name}, so the code that needs it is left out")
            _, files = matching(pattern, files)
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(check, [unit for unit in units_of(files) if unit.sources]))
