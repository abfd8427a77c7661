"""A few rounds of chaos.py."""

from scripts.toolchain import built, has_gpu
from tests.faults.chaos import FAULTS, play
from tests.faults.job import FaultCase


class Chaos(FaultCase):
    under_sanitizers = True

    def test_on_the_host(self) -> None:
        results = play([*self.wrapper, self.build / "tests/ccl-tests"], range(14), self.env)
        self.assertEqual({fault for fault, _ in results}, set(FAULTS))


class GpuChaos(FaultCase):
    def test_on_the_gpu(self) -> None:
        program = built("tests/ccl-gpu-tests")
        if program is None or not has_gpu():
            self.skipTest("no GPU")
        self.assertEqual({fault for fault, _ in play([program], range(7), {})}, set(FAULTS))
