"""The whole interface is free of warnings, and works, with each compiler, standard and fmt.

The fmt is the system's, which is 9 on Debian 12 and Ubuntu 24.04, unless a case says otherwise.
"""

import os
import shutil
import unittest
from pathlib import Path

from scripts.process import ROOT, run
from scripts.toolchain import NVCC, QUICKEST_CXX, has_verbs
from tests.packaging.dlopen_test import TwoLibraries
from tests.packaging.scratch import ScratchTest, output_of

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]
CURRENT_FMT = Path(os.environ.get("DEV_FMT_PREFIX") or ROOT / ".cache/fmt")


def installed(compiler: str) -> str:
    if shutil.which(compiler) is None:
        raise unittest.SkipTest(f"no {compiler}")
    return compiler


def optional_parts() -> list[str]:
    flags = ["-DWITH_VERBS", "-libverbs"] if has_verbs() else []
    mpi = run(["pkg-config", "--cflags", "--libs", "ompi-c"], 60)
    if mpi.status == 0:
        words = ("-isystem" + word[2:] if word[:2] == "-I" else word for word in mpi.output.split())
        flags += ["-DWITH_MPI", "-DOMPI_SKIP_MPICXX", *words]
    return flags


def current_fmt() -> list[str]:
    if not (CURRENT_FMT / "include/fmt/base.h").exists():
        raise unittest.SkipTest("no current fmt: install micromamba, or set DEV_FMT_PREFIX")
    return ["-isystem", f"{CURRENT_FMT}/include"]


class Compilers(ScratchTest):
    def check(self, compiler: list[str], *flags: str) -> None:
        line = [*compiler, *WARNINGS, "-Iinclude", "tests/portability/interface.cpp", "-pthread"]
        program = self.build_quietly("app", [*line, *flags, *optional_parts()])
        log = self.scratch / "log"
        env = {"CCL_DEBUG": "INFO", "CCL_DEBUG_FILE": str(log)}
        self.assertEqual(output_of([program], env), "correct\n")
        self.assertRegex(log.read_text(), r"\[1\] ccl INFO ")

    def check_standard(self, compiler: str, standard: str) -> None:
        self.check([installed(compiler)], f"-std={standard}", "-DEVERY_PAIR", "-lfmt")

    def test_gcc_cpp20(self) -> None:
        self.check_standard("g++-12", "c++20")

    def test_gcc_cpp23(self) -> None:
        self.check_standard("g++-12", "c++23")

    def test_clang_cpp20(self) -> None:
        self.check_standard("clang++-19", "c++20")

    def test_clang_cpp23(self) -> None:
        self.check_standard("clang++-19", "c++23")

    def test_gcc_optimised(self) -> None:
        # Some of GCC's warnings come from its optimiser.
        self.check([installed("g++-12")], "-std=c++20", "-O2", "-lfmt")

    def test_current_fmt(self) -> None:
        library = [f"-L{CURRENT_FMT}/lib", f"-Wl,-rpath,{CURRENT_FMT}/lib", "-lfmt"]
        self.check(QUICKEST_CXX, "-std=c++20", *current_fmt(), *library)

    def test_current_fmt_under_nvcc(self) -> None:
        if NVCC is None:
            self.skipTest("no CUDA toolkit")
        line = [NVCC, "-std=c++20", "-Iinclude", *current_fmt(), "-c"]
        self.build_quietly("app.o", [*line, "examples/cuda_all_reduce.cu"])


class Dlopen(TwoLibraries):
    def test_with_gcc(self) -> None:
        # Unlike clang, it has the loader merge some variables even under RTLD_LOCAL.
        self.check([installed("g++-12")])
