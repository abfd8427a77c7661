"""Runs the linters named as arguments, or all of them, on every file that git does not ignore."""

import sys
import time
from collections.abc import Callable

from scripts.process import ROOT, Finished, run
from scripts.tidy import tidy

LIMIT_S = 1200


def files(*patterns: str) -> list[str]:
    listing = run(["git", "ls-files", "-co", "--exclude-standard", "--", *patterns], LIMIT_S)
    if listing.status != 0:
        sys.exit(listing.describe())
    return [name for name in listing.output.splitlines() if (ROOT / name).exists()]


def lint_format() -> list[Finished]:
    sources = files("*.hpp", "*.cpp", "*.cuh", "*.cu", "*.h")
    return [run(["clang-format-19", "--dry-run", "--Werror", *sources], LIMIT_S)]


def lint_shell() -> list[Finished]:
    return [
        run(
            [
                "shellcheck",
                "--external-sources",
                *files("dev", ".ci/run", "*.sh", "scripts/softroce-run"),
            ],
            LIMIT_S,
        )
    ]


def lint_python() -> list[Finished]:
    commands = [
        ["ruff", "check", "--no-cache", *files("*.py")],
        ["ruff", "format", "--diff", "--no-cache", *files("*.py")],
        ["mypy", *files("*.py", ":!tests/")],
    ]
    return [run(command, LIMIT_S) for command in commands]


LINTERS: dict[str, Callable[[], list[Finished]]] = {
    "format": lint_format,
    "shell": lint_shell,
    "python": lint_python,
    "tidy": lambda: tidy(files("*.cpp", "*.cu")),
}


def main() -> int:
    names = sys.argv[1:] or list(LINTERS)
    if not set(names) <= set(LINTERS):
        print(f"lint: the linters are {', '.join(LINTERS)}", file=sys.stderr)
        return 2
    clean = True
    for name in names:
        start = time.monotonic()
        failures = [finished for finished in LINTERS[name]() if finished.status != 0]
        for failure in failures:
            print(failure.describe())
        verdict = "FAILED" if failures else "clean"
        print(f"{name} ({time.monotonic() - start:.0f} s): {verdict}", flush=True)
        clean = clean and not failures
    return 0 if clean else 1


if __name__ == "__main__":
    sys.exit(main())
