"""Keeps the header and the list of exports of the newest NCCL on PyPI, for the compat suite."""

import re
import sys
import tempfile
import zipfile
from pathlib import Path

from scripts.process import ROOT, run

PACKAGE = "nvidia-nccl-cu13"
FOLDER = ROOT / ".cache/nccl"
# The version, and then the names.
EXPORTS = FOLDER / "exports.txt"
PACKAGED_HEADER = FOLDER / "nccl.h"


def exports_of(library: str) -> dict[str, str]:
    """Each name, with its address."""
    listing = run(["nm", "--dynamic", "--defined-only", library], 60)
    if listing.status != 0:
        raise OSError(listing.describe())
    return {line.split()[-1]: line.split()[0] for line in listing.output.splitlines()}


def pip(seconds: int, *arguments: str) -> str:
    finished = run([sys.executable, "-m", "pip", "--retries=1", *arguments], seconds)
    if finished.status != 0:
        sys.exit(finished.describe())
    return finished.output


def main() -> None:
    (version,) = re.findall(rf"{PACKAGE} \((.+)\)", pip(30, "index", "versions", PACKAGE))
    if EXPORTS.exists() and EXPORTS.read_text().split()[0] == version:
        return
    print(f"dev: fetching {PACKAGE} {version}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        only_the_wheel = ("--no-deps", "--only-binary=:all:", "--no-cache-dir")
        pip(300, "download", *only_the_wheel, f"--dest={scratch}", f"{PACKAGE}=={version}")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            names = exports_of(wheel.extract("nvidia/nccl/lib/libnccl.so.2", scratch))
            FOLDER.mkdir(parents=True, exist_ok=True)
            PACKAGED_HEADER.write_bytes(wheel.read("nvidia/nccl/include/nccl.h"))
    EXPORTS.write_text("\n".join([version, *names]) + "\n")


if __name__ == "__main__":
    main()
