"""The working tree as users get it: a repository, a folder, an archive or an installation.

Each is made once, outside the checkout, and has the changes that are not yet committed.
"""

import atexit
import functools
import re
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec

from scripts.process import ROOT
from tests.packaging.scratch import output_of

Arguments = ParamSpec("Arguments")
Features = tuple[str, ...]

# What an embedded build can leave out, by the names of Meson's options.
FEATURES: Features = ("environment", "logging", "exceptions", "rtti")
(VERSION,) = re.findall(r'version = "(.*)";', (ROOT / "include/ccl/version.hpp").read_text())

# The rest takes nvcc many minutes.
HEADERS_ONLY = "-Dheaders_only=true"

# Cases run on several threads.
making = threading.RLock()


def once(make: Callable[Arguments, Path]) -> Callable[Arguments, Path]:
    cached = functools.cache(make)

    def get(*arguments: Arguments.args, **named: Arguments.kwargs) -> Path:
        with making:
            return cached(*arguments, **named)  # type: ignore[arg-type]

    return get


def new_folder() -> Path:
    folder = Path(tempfile.mkdtemp()).resolve()
    atexit.register(shutil.rmtree, folder)
    return folder


def meson_options(without: Features, project: str = "") -> list[str]:
    return [f"-D{project}{feature}=false" for feature in without]


def cmake_options(without: Features) -> list[str]:
    return [f"-DCCL_{feature.upper()}=OFF" for feature in without]


@once
def repository() -> Path:
    path = new_folder() / "ccl.git"
    # The user's own settings might ask for a signature, or run hooks.
    env = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_INDEX_FILE": str(path / "index")}
    output_of(["git", "init", "--bare", "--initial-branch=main", path], env)
    git = ["git", f"--git-dir={path}", f"--work-tree={ROOT}"]
    output_of([*git, "add", "--all"], env)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    output_of([*git, *author, "commit", "--message=The working tree"], env)
    return path


@once
def source() -> Path:
    path = new_folder() / "ccl"
    output_of(["git", "clone", repository(), path])
    return path


@once
def archive() -> Path:
    build = new_folder()
    output_of(["meson", "setup", HEADERS_ONLY, build, source()])
    output_of(["meson", "dist", "--formats=gztar", "-C", build])
    return build / f"meson-dist/ccl-{VERSION}.tar.gz"


@once
def installation(tool: str, without: Features) -> Path:
    """It is moved once installed, so that no path in it may be absolute."""
    folder = new_folder()
    build, prefix = folder / "build", folder / "prefix"
    if tool == "meson":
        options = [f"--prefix={prefix}", HEADERS_ONLY, *meson_options(without)]
        output_of(["meson", "setup", *options, build, source()])
        output_of(["meson", "install", "-C", build])
    else:
        output_of(["cmake", "-GNinja", "-S", source(), "-B", build, *cmake_options(without)])
        output_of(["cmake", "--install", build, "--prefix", prefix])
    return prefix.rename(folder / "moved")
