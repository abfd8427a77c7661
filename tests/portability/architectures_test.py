"""The kernels compile, without a warning, for each generation of GPU. None is run."""

import re
import unittest

from scripts.toolchain import NVCC
from tests.packaging.scratch import ScratchTest, output_of


@unittest.skipUnless(NVCC, "no CUDA toolkit")
class Architectures(ScratchTest):
    def check(self, architecture: str) -> None:
        if architecture not in output_of([str(NVCC), "--list-gpu-code"]).split():
            self.skipTest(f"this nvcc has no {architecture}")
        line = [str(NVCC), "-std=c++20", "-Iinclude", f"-arch={architecture}", "-cubin"]
        code = self.build_quietly("kernels.cubin", [*line, "tests/portability/kernels.cu"])
        # One for each of the three types, and one that only moves bytes.
        self.assertEqual(
            len(set(re.findall(rb"\.text\._Z\w*13simple_kernel\w*", code.read_bytes()))), 4
        )

    def test_sm_75(self) -> None:
        self.check("sm_75")

    def test_sm_80(self) -> None:
        self.check("sm_80")

    def test_sm_86(self) -> None:
        self.check("sm_86")

    def test_sm_89(self) -> None:
        self.check("sm_89")

    def test_sm_90(self) -> None:
        self.check("sm_90")

    def test_sm_100(self) -> None:
        self.check("sm_100")
