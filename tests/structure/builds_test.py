"""The library builds and works with only the command lines that the documentation gives."""

import json
import re
import tempfile
import unittest
from pathlib import Path

from scripts.process import ROOT, Command, run
from scripts.toolchain import CXX, NVCC, has_gpu


class Builds(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name)
        self.program = self.scratch / "app"

    def output_of(self, command: Command, env: dict[str, str] | None = None) -> str:
        finished = run(command, 900, env)
        self.assertEqual(finished.status, 0, finished.describe())
        return finished.output

    def build(self, compiler: list[str], line: str) -> None:
        warnings = self.output_of([*compiler, *line.split(), "-o", self.program])
        self.assertEqual(warnings, "")

    def configure(self) -> Path:
        build = self.scratch / "build"
        options = ["-Dcuda=disabled", "-Dmpi=disabled", "-Dtests=disabled"]
        self.output_of(["meson", "setup", f"--prefix={self.scratch}", *options, build])
        return build

    def test_bare_host_command_line(self) -> None:
        self.build(CXX, "-std=c++20 -I include examples/host_all_reduce.cpp -lfmt -pthread")
        self.assertIn("correct", self.output_of([self.program]))

    @unittest.skipUnless(NVCC, "no CUDA toolkit")
    def test_bare_cuda_command_line(self) -> None:
        self.build([str(NVCC)], "-std=c++20 -I include examples/cuda_all_reduce.cu -lfmt")
        if has_gpu():
            self.assertIn("correct", self.output_of([self.program]))

    def test_without_exceptions_rtti_environment_or_logging(self) -> None:
        self.build(
            CXX,
            "-std=c++20 -fno-exceptions -fno-rtti -DCCL_NO_ENV -DCCL_NO_LOG -I include -Wall "
            "-Wextra -Wpedantic -Wshadow -Wconversion tests/structure/embedded.cpp -pthread",
        )
        # A build that read the environment would reject the one and print for the other.
        env = {"CCL_ALGO": "no such algorithm", "CCL_DEBUG": "TRACE"}
        self.assertEqual(self.output_of([self.program], env), "correct\n")

    def test_meson_has_the_version_of_the_header(self) -> None:
        project = json.loads(
            self.output_of(["meson", "introspect", "--projectinfo", self.configure()])
        )
        header = (ROOT / "include/ccl/version.hpp").read_text()
        self.assertRegex(project["version"], r"^\d+\.\d+\.\d+$")
        self.assertIn(f'version = "{project["version"]}";', header)

    @unittest.skipUnless(NVCC, "no CUDA toolkit")
    def test_installed_headers_find_the_kernels(self) -> None:
        self.output_of(["meson", "install", "--no-rebuild", "-C", self.configure()])
        include = self.scratch / "include"
        used = self.output_of(
            [str(NVCC), "-std=c++20", "-M", "-I", include, "examples/cuda_all_reduce.cu"]
        )
        headers = {Path(word).resolve() for word in used.split() if word.endswith((".hpp", ".cuh"))}
        self.assertIn(include / "ccl/kernels/entry.cuh", headers)
        self.assertEqual([header for header in headers if header.is_relative_to(ROOT)], [])

    def test_every_test_file_is_built(self) -> None:
        tests = ROOT / "tests"
        listed = re.findall(r"'([^']+_test\.c(?:pp|u))'", (tests / "meson.build").read_text())
        present = [path.relative_to(tests).as_posix() for path in tests.rglob("*_test.c*")]
        self.assertCountEqual(listed, present)
