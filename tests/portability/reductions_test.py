"""At plain -O2, the host's reduction loops use vector instructions and give the same bits."""

import re
import tempfile
from pathlib import Path

from scripts.toolchain import QUICKEST_CXX
from tests.packaging.scratch import ScratchTest, output_of
from tests.portability.compilers_test import WARNINGS, installed

BUILD_LINE = ["-std=c++20", *WARNINGS, "-Iinclude", "tests/portability/reductions.cpp"]
NEON_ARITHMETIC = r"\t(f?add|fmul|[us]max|f?cm..)\tv\d+\."


class Reductions(ScratchTest):
    expected: str

    @classmethod
    def setUpClass(cls) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            reference = Path(scratch, "reference")
            output_of([*QUICKEST_CXX, *BUILD_LINE, "-o", reference])
            cls.expected = output_of([reference])

    def check_native(self, compiler: str) -> None:
        program = self.build_quietly("app", [installed(compiler), "-O2", *BUILD_LINE])
        self.assertEqual(output_of([program]), self.expected)

    def check_aarch64(self, *compiler: str) -> None:
        qemu = [installed("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"]
        installed("aarch64-linux-gnu-g++")
        program = self.build_quietly("app", [*compiler, "-O2", *BUILD_LINE])
        self.assertEqual(output_of([*qemu, program]), self.expected)

        functions = output_of(["aarch64-linux-gnu-objdump", "-dC", program]).split("\n\n")
        loops = [code for code in functions if "reduce_baseline<" in code.partition("\n")[0]]
        self.assertEqual(len(loops), len(self.expected.splitlines()))
        for code in loops:
            name = code.partition("\n")[0]
            self.assertTrue(re.search(NEON_ARITHMETIC, code), name)
            if "HalfFormat" in name or "ByteFormat" in name:
                self.assertTrue("fcvtl2" in code and "fcvtn2" in code, name)

    def test_gcc(self) -> None:
        self.check_native("g++-12")

    def test_clang(self) -> None:
        self.check_native("clang++-19")

    def test_gcc_for_aarch64(self) -> None:
        self.check_aarch64("aarch64-linux-gnu-g++")

    def test_clang_for_aarch64(self) -> None:
        self.check_aarch64(installed("clang++-19"), "--target=aarch64-linux-gnu")
