"""Adds up the cases in the JSON logs of `meson test`, whose own summary counts only whole files."""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs="*", help="a missing log means a failed build")
    parser.add_argument("--skip", action="append", default=[], help="why a build is left out")
    options = parser.parse_args()
    passed = 0
    failures: list[str] = []
    skips: Counter[str] = Counter(options.skip)
    cpu_seconds: dict[str, float] = {}
    for log in options.logs:
        if not log.exists():
            failures.append(f"building {log.parent.parent.name}")
            continue
        for test in map(json.loads, log.read_text().splitlines()):
            failed = re.findall(r"^not ok \d+ (.*)", test["stdout"], re.MULTILINE)
            # A file can also fail as a whole, by a timeout or a crash of pytest or of the guest.
            if not failed and test["result"] not in ("OK", "SKIP"):
                failed = [f"{test['name']}: {test['result']}"]
            failures += [f"{log.parent.parent.name}: {name}" for name in failed]
            passed += len(re.findall(r"^ok [^#\n]*$", test["stdout"], re.MULTILINE))
            skips.update(re.findall(r"^ok .*? # SKIP (.*)", test["stdout"], re.MULTILINE))
            times = re.findall(r"^# (\S+) s of CPU", test["stdout"], re.MULTILINE)
            cpu_seconds[f"{log.parent.parent.name}: {test['name']}"] = sum(map(float, times))
    print(f"The cases took {sum(cpu_seconds.values()):.0f} s of CPU time. These files took most:")
    for name in sorted(cpu_seconds, key=lambda name: -cpu_seconds[name])[:10]:
        print(f"{cpu_seconds[name]:6.0f} s  {name}")
    for reason, count in skips.items():
        print(f"skipped {count}: {reason}")
    for failure in failures:
        print(f"FAILED: {failure}")
    print(f"{passed} passed, {len(failures)} failed, {skips.total()} skipped")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
