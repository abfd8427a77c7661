"""The NVTX ranges that a profiler sees."""

import re
import tempfile
from pathlib import Path

from scripts.process import run
from scripts.toolchain import QUICKEST_CXX, built
from tests.faults.job import FaultCase, Job


class Ranges(FaultCase):
    def test_joining_and_each_call_are_nvtx_ranges(self) -> None:
        printer = built("tests/librange-printer.so")
        if printer is None:
            self.skipTest("no CUDA toolkit")
        job = Job(self, 2, NVTX_INJECTION64_PATH=str(printer)).start("barrier broadcast:5")
        job.succeed()
        self.assertEqual(
            re.findall("^range (.*)", job[0].output(), re.MULTILINE),
            ["ccl join", "ends", "ccl barrier", "ends", "ccl broadcast", "ends"],
        )

    def test_a_build_without_the_environment_leaves_nvtx_out(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "nvtx3").mkdir()
            Path(scratch, "nvtx3/nvToolsExt.h").write_text("#error NVTX is included\n")
            header = "include/ccl/detail/util/profiler_range.hpp"
            command = [
                *QUICKEST_CXX,
                "-E",
                f"-I{scratch}",
                "-xc++",
                "-include",
                header,
                "/dev/null",
            ]
            self.assertIn("NVTX is included", run(command, 60).output)
            self.assertEqual(run([*command, "-DCCL_NO_ENV"], 60).status, 0)
