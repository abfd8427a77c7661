"""What this machine has to compile and run with."""

import functools
import json
import os
import shlex
import shutil
from pathlib import Path

from scripts.process import BUILD, run

CXX = shlex.split(os.environ.get("CXX", "c++"))
QUICKEST_CXX = ["clang++-19"] if shutil.which("clang++-19") else CXX
NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
CUDA_ROOT = Path(NVCC).resolve().parent.parent if NVCC else None


@functools.cache
def has_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None and run(["nvidia-smi", "-L"], 60).status == 0


@functools.cache
def has_verbs() -> bool:
    return run(["pkg-config", "--atleast-version=1.12", "libibverbs"], 60).status == 0


def built(program: str) -> Path | None:
    """The path of a program in build/, unless this machine's configuration leaves it out."""
    path = BUILD / program
    targets = json.loads((BUILD / "meson-info/intro-targets.json").read_text())
    defined = {Path(name).resolve() for target in targets for name in target["filename"]}
    return path if path.resolve() in defined else None
