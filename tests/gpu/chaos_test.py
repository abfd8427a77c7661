"""A few rounds of tests/faults/chaos.py on the GPU."""

import unittest

from scripts.process import BUILD
from tests.faults.chaos import FAULTS, play


class Chaos(unittest.TestCase):
    def test_on_the_gpu(self) -> None:
        results = play(BUILD / "tests/ccl-gpu-tests", range(len(FAULTS)))
        self.assertEqual({fault for fault, _ in results}, set(FAULTS))
