"""A few rounds of chaos.py."""

from tests.faults.chaos import FAULTS, play
from tests.faults.job import FaultCase


class Chaos(FaultCase):
    under_sanitizers = True

    def test_on_the_host(self) -> None:
        results = play(self.build / "tests/ccl-tests", range(14))
        self.assertEqual({fault for fault, _ in results}, set(FAULTS))
