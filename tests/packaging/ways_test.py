"""Each way in gives a project outside the checkout working programs.

Every way runs a real all-reduce on the host, and with a GPU on the device too. Without one, only
a few ways compile a call with a stream, to save time. The other ways then
build and run light.cu, which shows that the headers, the kernels' folder, the flags and the
runtime arrive. Ways that see the same host code share its object: see sharing_compiler.sh.
"""

import json
import unittest

from scripts.toolchain import CUDA_ROOT, CXX, NVCC, QUICKEST_CXX
from tests.packaging import copies, ways
from tests.packaging.copies import FEATURES
from tests.packaging.scratch import ScratchTest, output_of
from tests.packaging.way_case import MIXED_OUTPUT, ON_GPU, WayTest
from tests.packaging.ways import Consumer, Way


class PlainInclude(ScratchTest):
    """These command lines are the whole build, and give no warning."""

    def test_host(self) -> None:
        ccl = copies.source()
        line = ["-std=c++20", f"-I{ccl}/include", f"{ccl}/examples/host_all_reduce.cpp"]
        program = self.build_quietly("app", [*CXX, *line, "-lfmt", "-pthread"])
        self.assertIn("correct", output_of([program]))

    @unittest.skipUnless(NVCC, "no CUDA toolkit")
    def test_cpp_and_cu_files_in_one_program(self) -> None:
        folder = Consumer(self.scratch / "consumer").folder
        line = ["-std=c++20", f"-I{copies.source()}/include"]
        host = [*QUICKEST_CXX, *line, f"-I{CUDA_ROOT}/include", "-c", f"{folder}/mixed.cpp"]
        main = self.build_quietly("main.o", host)
        program = self.build_quietly("app", [str(NVCC), *line, folder / "mixed.cu", main, "-lfmt"])
        self.assertEqual(output_of([program, *ON_GPU]), MIXED_OUTPUT)


class Default(WayTest):
    def test_meson_git_wrap(self) -> None:
        self.check_all_parts(ways.meson_git_wrap)

    def test_pkg_config(self) -> None:
        self.check_all_parts(ways.pkg_config)

    def test_find_package_after_meson_install(self) -> None:
        self.check_all_parts(ways.find_package("meson"))

    def test_add_subdirectory(self) -> None:
        self.check_all_parts(ways.add_subdirectory)


class OneLanguage(ScratchTest):
    @unittest.skipUnless(NVCC, "no CUDA toolkit")
    def test_a_cmake_project_without_cpp(self) -> None:
        consumer = Consumer(self.scratch / "consumer")
        (consumer.folder / "CMakeLists.txt").write_text(
            "cmake_minimum_required(VERSION 3.20)\nproject(consumer CUDA)\n"
            f"add_subdirectory({copies.source()} ccl)\n"
            "add_library(light light.cu)\ntarget_link_libraries(light ccl::cuda)\n"
        )
        ways.with_cmake(consumer, [])
        commands = output_of(["ninja", "-C", consumer.build, "-t", "commands"])
        self.assertRegex(commands, r"-std=c\+\+20 .*light\.cu")


class Embedded(WayTest):
    """These ways share their build files with one above, so they try the switches instead."""

    def test_meson_archive_wrap(self) -> None:
        self.check_all_parts(ways.meson_archive_wrap, FEATURES)

    def test_find_package_after_cmake_install(self) -> None:
        self.check_all_parts(ways.find_package("cmake"), FEATURES)

    def test_fetch_content(self) -> None:
        self.check_all_parts(ways.fetch_content, FEATURES)


class Frugal(WayTest):
    """A host program without logging: nothing is looked for, and ccl adds nothing to build."""

    def consumer_of(self, way: Way) -> Consumer:
        consumer = Consumer(self.scratch / "consumer", ("logging",))
        consumer.env["PKG_CONFIG_LIBDIR"] = str(self.scratch / "no-packages")
        self.check_program(consumer, way(consumer), "switches")
        return consumer

    def check_cmake(self, way: Way) -> None:
        build = self.consumer_of(way).build
        # Every search leaves an entry here, whether it finds anything or not.
        cache = (build / "CMakeCache.txt").read_text()
        self.assertNotRegex(cache, r"(?im)^\w*(fmt|CUDAToolkit|nvcc|_verbs_|catch2|\bmpi)\w*:")
        commands = output_of(["ninja", "-C", build, "-t", "commands"])
        self.assertEqual(commands.count(" -c "), 2, commands)

    def test_meson_subproject(self) -> None:
        info = self.consumer_of(ways.meson_git_wrap).build / "meson-info"
        targets = json.loads((info / "intro-targets.json").read_text())
        self.assertEqual(
            [target["name"] for target in targets if target["build_by_default"]],
            ["host", "switches"],
        )
        self.assertEqual(json.loads((info / "intro-installed.json").read_text()), {})
        log = (info.parent / "meson-logs/meson-log.txt").read_text()
        self.assertRegex(log, r"dependency threads found:")
        self.assertNotRegex(log, r"(?i)\b(fmt|nvcc|cudart\w*|libibverbs|catch2|ompi-c) found:")

    def test_pkg_config(self) -> None:
        self.consumer_of(ways.pkg_config)

    def test_find_package(self) -> None:
        self.check_cmake(ways.find_package("meson"))

    def test_add_subdirectory(self) -> None:
        self.check_cmake(ways.add_subdirectory)
