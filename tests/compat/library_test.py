"""What a linker and a C compiler see of libnccl.so.2."""

import re
import unittest

from scripts.process import ROOT, run
from scripts.toolchain import CUDA_ROOT, built

LIBRARY = built("compat/libnccl.so.2")
HEADER = ROOT / "compat/nccl.h"


@unittest.skipUnless(LIBRARY, "no CUDA toolkit")
class Library(unittest.TestCase):
    def test_it_exports_what_the_header_declares_and_nothing_else(self) -> None:
        listing = run(["nm", "--dynamic", "--defined-only", str(LIBRARY)], 60).output
        exported = {line.split()[-1] for line in listing.splitlines()}
        self.assertEqual(exported, set(re.findall(r"\b(nccl\w+)\(", HEADER.read_text())))

    def test_it_has_the_name_that_programs_ask_for(self) -> None:
        self.assertIn("soname: [libnccl.so.2]", run(["readelf", "-d", str(LIBRARY)], 60).output)

    def test_the_header_is_c(self) -> None:
        flags = ["-std=c99", "-Wall", "-Werror", "-fsyntax-only", f"-isystem{CUDA_ROOT}/include"]
        finished = run(["cc", *flags, "-xc", HEADER], 120)
        self.assertEqual(finished.status, 0, finished.describe())
