"""Prints the version of the user's PyTorch, its library folder and its header folders, a line each.

The back end must be compiled against the PyTorch that will load it, so PyTorch is not among the
build's requirements, for which pip would download the newest.
"""

import importlib.util
import os
import runpy
import sys
from pathlib import Path

OLDEST = (2, 11)


def main() -> None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        # With these variables, pip hides the user's packages from an isolated build.
        if [name for name in ("PYTHONPATH", "PYTHONNOUSERSITE") if os.environ.pop(name, None)]:
            os.execv(sys.executable, [sys.executable, __file__])
        sys.exit(
            f"ccl_torch is built against your PyTorch, but {sys.executable} has none. "
            "In the environment that is to use it, run:\n"
            "    pip install torch meson-python ninja\n"
            "    pip install --no-build-isolation .    (or the git URL; uv pip takes the same flag)"
        )
    package = Path(spec.origin).parent
    version = runpy.run_path(str(package / "version.py"))["__version__"]
    if tuple(int(number) for number in version.split(".")[:2]) < OLDEST:
        sys.exit(f"ccl_torch needs PyTorch {OLDEST[0]}.{OLDEST[1]} or later, but this is {version}")
    # Conda keeps the headers apart from the package.
    prefix = package if (package / "include/ATen").is_dir() else Path(sys.base_prefix)
    headers = prefix / "include"
    print(version, package / "lib", headers, headers / "torch/csrc/api/include", sep="\n")


if __name__ == "__main__":
    main()
