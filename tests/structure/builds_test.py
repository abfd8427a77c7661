"""The build leaves no test out."""

import re
import unittest

from scripts.process import ROOT


class Builds(unittest.TestCase):
    def test_every_test_file_is_built(self) -> None:
        tests = ROOT / "tests"
        listed = re.findall(r"'([^']+_test\.(?:cpp|cu|py))'", (tests / "meson.build").read_text())
        present = [
            path.relative_to(tests).as_posix()
            for path in tests.rglob("*_test.*")
            if path.suffix != ".pyc"
        ]
        self.assertEqual(set(listed), set(present))
