#!/usr/bin/env python3
"""usage: merge_tests.py MERGED TEST...

Writes one source file that holds all the tests, each in a namespace of its own. Most of the time
of a compiler or of clang-tidy goes into the headers, which it then handles only once.
"""

import re
import sys
from pathlib import Path


def includes_of(test: Path) -> list[str]:
    """Returns its #include lines, made to work from any folder and without the #if around them."""
    names = re.findall(r'^#include (<.*?>|".*?")', test.read_text(), re.MULTILINE)
    names = [name.replace('"', f'"{test.resolve().parent}/', 1) for name in names]
    return [f"#if __has_include({name})\n#include {name}\n#endif" for name in names]


def merge(tests: list[Path], merged: Path, in_namespaces: bool = True) -> None:
    lines = list(dict.fromkeys(line for test in tests for line in includes_of(test)))
    for number, test in enumerate(tests):
        # The C interface has to be defined where it is declared.
        if (
            not in_namespaces
            or test.resolve().parent == Path(__file__).resolve().parent.parent / "compat"
        ):
            lines.append(f'#include "{test.resolve()}"  // NOLINT')
            continue
        lines.append(f"namespace file_{number} {{")
        if "bench" in test.parts[-3:]:
            lines.append("namespace bench { using namespace ::bench; }")
        lines += [f'#include "{test.resolve()}"  // NOLINT', "}"]
    merged.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    merge([Path(test) for test in sys.argv[2:]], Path(sys.argv[1]))
