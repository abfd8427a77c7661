"""A test case with a folder outside the checkout."""

import tempfile
import unittest
from collections.abc import Mapping
from pathlib import Path

from scripts.process import Command, run

LIMIT_S = 1800


def output_of(command: Command, env: Mapping[str, str] | None = None) -> str:
    finished = run(command, LIMIT_S, env)
    if finished.status != 0:
        raise AssertionError(f"{' '.join(map(str, command))}\n{finished.describe()}")
    return finished.output


class ScratchTest(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name).resolve()

    def build_quietly(self, name: str, command: Command) -> Path:
        """Runs a compiler, which must have nothing to say."""
        self.assertEqual(output_of([*command, "-o", self.scratch / name]), "")
        return self.scratch / name
