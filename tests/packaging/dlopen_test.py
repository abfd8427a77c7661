"""Ranks meet though each lives in a library that has its own copy of ccl."""

import shutil

from scripts.process import Command
from scripts.toolchain import QUICKEST_CXX
from tests.packaging.scratch import ScratchTest, output_of


class TwoLibraries(ScratchTest):
    def check(self, compiler: Command) -> None:
        line = [*compiler, "-std=c++20", "-pthread"]
        shared = ["-shared", "-fPIC", "-fvisibility=hidden", "-Iinclude"]
        first = self.build_quietly(
            "first.so", [*line, *shared, "tests/packaging/dlopen/library.cpp", "-lfmt"]
        )
        # Another file is another library to the loader.
        others = [shutil.copy(first, self.scratch / name) for name in ("second.so", "maker.so")]
        loader = self.build_quietly("loader", [*line, "tests/packaging/dlopen/loader.cpp"])
        # Freed memory is overwritten, so that a use of it shows.
        perturb = ["env", "GLIBC_TUNABLES=glibc.malloc.tcache_count=0", "MALLOC_PERTURB_=1"]
        self.assertEqual(output_of([*perturb, loader, first, *others]), "correct\ncorrect\n")


class Dlopen(TwoLibraries):
    def test_all_reduce_and_a_group(self) -> None:
        self.check(QUICKEST_CXX)
