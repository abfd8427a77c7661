"""What a profiler is told."""

import re

from scripts.toolchain import built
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
