#!/usr/bin/env python3
"""usage: merge_tests.py MERGED TEST...

Writes one source file that holds all the tests, each in a namespace of its own. Nearly all the time
of a compiler or of clang-tidy goes into the library's headers, which it then handles only once.
"""

import re
import sys
from pathlib import Path


def merge(tests: list[Path], merged: Path) -> None:
    includes = (re.findall(r"^#include .*", test.read_text(), re.MULTILINE) for test in tests)
    lines = list(dict.fromkeys(line for found in includes for line in found))
    for number, test in enumerate(tests):
        lines += [f"namespace file_{number} {{", f'#include "{test.resolve()}"  // NOLINT', "}"]
    merged.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    merge([Path(test) for test in sys.argv[2:]], Path(sys.argv[1]))
