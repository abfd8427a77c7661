"""The runtime is compiled once, and the program's own files only declare it."""

import os
import unittest

from scripts.toolchain import NVCC, QUICKEST_CXX
from tests.packaging import copies, ways
from tests.packaging.copies import VERSION
from tests.packaging.scratch import output_of
from tests.packaging.way_case import MIXED_OUTPUT, ON_GPU, WayTest
from tests.packaging.ways import Consumer, Way


class Compiled(WayTest):
    def check_compiled(self, way: Way, cuda: bool = False) -> Consumer:
        consumer = Consumer(self.scratch / "consumer", cuda=cuda, compiled=True)
        self.check_program(consumer, way(consumer), "compiled")
        (own,) = consumer.build.glob("**/compiled.*/host.cpp.o")
        self.assertIn("AnyCommunicator::run_local", output_of(["nm", "-uC", own]))
        return consumer

    def test_meson_subproject(self) -> None:
        self.check_compiled(ways.meson_git_wrap)

    def test_add_subdirectory(self) -> None:
        self.check_compiled(ways.add_subdirectory)

    @unittest.skipUnless(NVCC, "no CUDA toolkit")
    def test_find_package_with_device_memory(self) -> None:
        consumer = self.check_compiled(ways.find_package("cmake"), cuda=True)
        ways.ninja(consumer)("compiled_mixed")
        self.assertEqual(output_of([consumer.build / "compiled_mixed", *ON_GPU]), MIXED_OUTPUT)

    def test_pkg_config(self) -> None:
        consumer = Consumer(self.scratch / "consumer")
        build, prefix = self.scratch / "build", self.scratch / "prefix"
        options = [f"--prefix={prefix}", "--buildtype=plain", "-Dcuda=disabled"]
        output_of(["meson", "setup", *options, build, copies.source()], consumer.env)
        output_of(["ninja", "-C", build, "libccl.a"], consumer.env)
        output_of(["meson", "install", "--no-rebuild", "--tags=devel", "-C", build])
        flags = ways.ask_pkg_config(prefix, "--cflags", "--libs", "ccl-compiled")
        self.assertIn("-DCCL_SEPARATE_COMPILATION", flags)
        line = [*QUICKEST_CXX, "-std=c++20", f"{consumer.folder}/host.cpp", *flags]
        self.assertIn(VERSION, output_of([self.build_quietly("app", line)]))

    @unittest.skipUnless(NVCC, "no CUDA toolkit")
    @unittest.skipIf("DEV_QUICK" in os.environ, "nvcc takes over a minute for the whole runtime")
    def test_by_hand_one_cu_file_holds_the_whole_runtime(self) -> None:
        folder = Consumer(self.scratch / "consumer").folder
        (folder / "runtime.cu").write_text("#include <ccl/impl/src.cuh>\n")
        line = [
            str(NVCC),
            *([] if ON_GPU else ["-fdevice-syntax-only"]),
            "-std=c++20",
            "-DCCL_SEPARATE_COMPILATION",
            f"-I{copies.source()}/include",
        ]
        sources = [folder / name for name in ("mixed.cpp", "mixed.cu", "runtime.cu")]
        program = self.build_quietly("app", [*line, *sources, "-lfmt"])
        self.assertEqual(output_of([program, *ON_GPU]), MIXED_OUTPUT)
