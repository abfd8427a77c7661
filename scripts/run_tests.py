"""Runs the suites named as arguments, which ./dev has built, and counts their cases."""

import json
import re
import shutil
import sys
import time
import unittest
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from scripts.catch_cases import catch_cases
from scripts.outcome import Case, Verdict, settled
from scripts.process import BUILD, CORES, ROOT, run
from scripts.toolchain import built, has_gpu, has_verbs
from scripts.unittest_cases import as_cases, python_tests


def fault_tests(on_gpu: bool) -> list[unittest.TestCase]:
    tests = python_tests("tests/faults/*_test.py")
    return [test for test in tests if (".Gpu" in test.id()) == on_gpu]


def gpu_cases() -> list[Case]:
    program = built("tests/ccl-gpu-tests")
    if program is None or not has_gpu():
        reason = "no GPU" if program else "no CUDA toolkit"
        sources = "".join(path.read_text() for path in ROOT.glob("tests/gpu/*_test.cu"))
        # A case with tags is only a rank of another.
        names = re.findall(r'^TEST_CASE\(\s*"([^"]+)"\)', sources, re.MULTILINE)
        cases = [settled(name, Verdict.SKIPPED, reason) for name in names]
    else:
        cases = catch_cases([program], {})
    return cases + as_cases(fault_tests(on_gpu=True))


def compat_cases() -> list[Case]:
    program = built("tests/ccl-compat-tests")
    missing = [settled("the C interface", Verdict.SKIPPED, "no CUDA toolkit")]
    cases = catch_cases([program], {}) if program else missing
    return cases + as_cases(python_tests("tests/compat/*_test.py"))


def rdma_cases() -> list[Case]:
    """They all run in one guest, since it takes longer to boot than most of them take."""
    pattern = "tests/faults/rdma_cases.py"
    names = [test.id() for test in python_tests(pattern)]
    if not has_verbs() or shutil.which("qemu-system-x86_64") is None:
        return [settled(name, Verdict.SKIPPED, "no rdma-core, or no QEMU") for name in names]
    boot = [str(ROOT / "scripts/softroce-run"), "--timeout", "600", "--"]
    # The guest starts with an environment of its own.
    tests = ["env", f"DEV_BUILD={BUILD}", "python3", "-m", "scripts.unittest_cases", pattern]
    guest = run([*boot, *tests], 900)
    lines = (json.loads(line) for line in guest.output.splitlines() if line.startswith('["'))
    cases = {name: settled(name, Verdict(verdict), detail) for name, verdict, detail in lines}
    lacking = re.search("softroce-run: (cannot download|Debian package).*", guest.output)
    rest = (Verdict.SKIPPED, lacking[0]) if lacking else (Verdict.FAILED, guest.describe())
    return [cases.get(name) or settled(name, *rest) for name in names]


def aarch64_cases() -> list[Case]:
    program = ROOT / "build-aarch64/tests/ccl-tests"
    qemu = shutil.which("qemu-aarch64")
    if qemu is None or not program.exists():
        needs = "clang 19, g++-aarch64-linux-gnu, qemu-user and Catch2 2"
        return [settled("aarch64", Verdict.SKIPPED, f"aarch64 needs {needs}")]
    env = {"TEST_EMULATOR": qemu, "QEMU_LD_PREFIX": "/usr/aarch64-linux-gnu"}
    return catch_cases([qemu, program], env)


def portability_cases() -> list[Case]:
    # The emulated cases wait with time limits, so the compilers come after them.
    return aarch64_cases() + as_cases(python_tests("tests/portability/*_test.py"))


def sanitized_cases(directory: str) -> list[Case]:
    # The sanitizers of GCC 12 and 13 cannot start under the widest address randomisation.
    fixed_layout = ["setarch", "-R"] if run(["setarch", "-R", "true"], 10).status == 0 else []
    env = {"UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1", "TSAN_OPTIONS": "halt_on_error=1"}
    faults = [
        test for test in fault_tests(on_gpu=False) if getattr(test, "under_sanitizers", False)
    ]
    for test in faults:
        vars(test).update(build=ROOT / directory, wrapper=fixed_layout, env=env)
    return catch_cases([*fixed_layout, ROOT / directory / "tests/ccl-tests"], env) + as_cases(
        faults
    )


SUITES: dict[str, Callable[[], list[Case]]] = {
    "host": lambda: catch_cases([BUILD / "tests/ccl-tests"], {}),
    "faults": lambda: as_cases(fault_tests(on_gpu=False)),
    "rdma": rdma_cases,
    "gpu": gpu_cases,
    "compat": compat_cases,
    "asan": lambda: sanitized_cases("build-asan"),
    "tsan": lambda: sanitized_cases("build-tsan"),
    "structure": lambda: as_cases(python_tests("tests/structure/*_test.py")),
    "packaging": lambda: as_cases(python_tests("tests/packaging/*_test.py")),
    "portability": portability_cases,
    "programs": lambda: as_cases(python_tests("tests/programs/*_test.py")),
}


def summary(counts: Counter[Verdict]) -> str:
    return ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict)


def run_suite(suite: str) -> Counter[Verdict]:
    start = time.monotonic()
    cases = SUITES[suite]()
    counts: Counter[Verdict] = Counter()
    skips: Counter[str] = Counter()
    # A case has several ranks, though they mostly wait; and there may be only one GPU.
    with ThreadPoolExecutor(
        1 if suite in ("gpu", "compat", "programs") else max(4, CORES // 4)
    ) as pool:
        for case, outcome in zip(cases, pool.map(lambda case: case.run(), cases), strict=True):
            counts[outcome.verdict] += 1
            if outcome.verdict is Verdict.FAILED:
                print(f"FAILED: {suite}: {case.name}\n{outcome.detail}\n", flush=True)
            elif outcome.verdict is Verdict.SKIPPED:
                skips[outcome.detail] += 1
    for reason, count in skips.items():
        print(f"{suite}: skipping {count}: {reason}")
    print(f"{suite} ({time.monotonic() - start:.0f} s): {summary(counts)}", flush=True)
    return counts


def main() -> int:
    counts = sum(map(run_suite, sys.argv[1:]), Counter[Verdict]())
    print(summary(counts))
    return 1 if counts[Verdict.FAILED] else 0


if __name__ == "__main__":
    sys.exit(main())
