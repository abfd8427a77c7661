"""The installed tools depend on the library only, and so on nothing in bench/ or tests/."""

import re
import unittest

from scripts.process import ROOT

TOOLS = ROOT / "tools"


class Tools(unittest.TestCase):
    def test_no_include_or_source_file_is_outside_the_tools_folder(self) -> None:
        named = []
        for path in TOOLS.rglob("*"):
            if path.is_file():
                paths = re.findall(r"""["'<]([\w./-]+\.(?:[ch]pp|cuh?))["'>]""", path.read_text())
                named += [(path, name) for name in paths if not name.startswith("ccl/")]
        self.assertGreater(len(named), 5)
        for path, name in named:
            if not name.startswith(("CLI/", "nlohmann/")):
                target = (path.parent / name).resolve()
                self.assertTrue(target.is_file() and TOOLS in target.parents, f"{path}: {name}")

    def test_the_tools_are_defined_before_the_benchmarks_whose_targets_they_could_use(self) -> None:
        folders = re.findall(r"subdir\('(\w+)'\)", (ROOT / "meson.build").read_text())
        self.assertLess(folders.index("tools"), folders.index("bench"))
