"""The ways in. Each sets up a copy of consumer/, and then builds its programs by name."""

import os
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from scripts.toolchain import NVCC, QUICKEST_CXX, has_gpu
from tests.packaging import copies
from tests.packaging.scratch import output_of

GPU_ARCH = "native" if has_gpu() else "sm_90"


@dataclass
class Consumer:
    folder: Path
    # What it asks of ccl.
    without: copies.Features = ()
    cuda: bool = False
    verbs: bool = False

    def __post_init__(self) -> None:
        shutil.copytree(Path(__file__).with_name("consumer"), self.folder)
        self.build = self.folder / "build"
        self.env = {"CXX": shlex.join(QUICKEST_CXX), "CUDACXX": NVCC or ""}


Builder = Callable[[str], object]
Way = Callable[[Consumer], Builder]


def ninja(consumer: Consumer) -> Builder:
    return lambda name: output_of(["ninja", "-j1", "-C", consumer.build, name], consumer.env)


def with_meson(consumer: Consumer, options: list[str]) -> Builder:
    parts = ["-Dwith_verbs=true"] if consumer.verbs else []
    if consumer.cuda:
        parts += ["-Dwith_cuda=true", f"-Dcuda_args=-arch={GPU_ARCH}"]
    output_of(["meson", "setup", *parts, *options, consumer.build, consumer.folder], consumer.env)
    return ninja(consumer)


def with_wrap(consumer: Consumer, wrap: str) -> Builder:
    (consumer.folder / "subprojects").mkdir(exist_ok=True)
    provide = "[provide]\ndependency_names = ccl, ccl-cuda, ccl-verbs\n"
    (consumer.folder / "subprojects/ccl.wrap").write_text(f"{wrap}\n{provide}")
    options = ["--force-fallback-for=ccl", *copies.meson_options(consumer.without, "ccl:")]
    options += ["-Dccl:cuda=enabled"] * consumer.cuda + ["-Dccl:verbs=enabled"] * consumer.verbs
    return with_meson(consumer, options)


def with_cmake(consumer: Consumer, options: list[str]) -> Builder:
    parts = [f"-DWITH_CUDA={consumer.cuda}", f"-DWITH_VERBS={consumer.verbs}"]
    parts.append(f"-DCMAKE_CUDA_ARCHITECTURES={GPU_ARCH.removeprefix('sm_')}")
    folders: list[str | Path] = ["-S", consumer.folder, "-B", consumer.build]
    output_of(["cmake", "-GNinja", *folders, *parts, *options], consumer.env)
    return ninja(consumer)


def meson_git_wrap(consumer: Consumer) -> Builder:
    return with_wrap(consumer, f"[wrap-git]\nurl = {copies.repository().as_uri()}\nrevision = main")


def meson_archive_wrap(consumer: Consumer) -> Builder:
    archive = copies.archive()
    cache = consumer.folder / "subprojects/packagefiles"
    cache.mkdir(parents=True)
    shutil.copy(archive, cache)
    return with_wrap(
        consumer,
        f"[wrap-file]\ndirectory = ccl-{copies.VERSION}\nsource_filename = {archive.name}\n"
        f"source_hash = {sha256(archive.read_bytes()).hexdigest()}",
    )


def ask_pkg_config(prefix: Path, *question: str, env: dict[str, str] | None = None) -> list[str]:
    search = [f"{prefix}/share/pkgconfig", os.environ.get("PKG_CONFIG_PATH", "")]
    env = {**(env or {}), "PKG_CONFIG_PATH": ":".join(search)}
    return shlex.split(output_of(["pkg-config", *question], env))


def pkg_config(consumer: Consumer) -> Builder:
    prefix = copies.installation("meson", consumer.without)
    consumer.build.mkdir()

    def flags(*arguments: str) -> list[str]:
        return ask_pkg_config(prefix, *arguments, env=consumer.env)

    def build(name: str) -> None:
        stem = consumer.folder / name
        inputs = [f"{stem}.cpp"]
        package = "ccl-verbs" if name == "verbs" else "ccl"
        if stem.with_suffix(".cu").exists():
            package = "ccl-cuda"
            nvcc = [str(NVCC), "-std=c++20", "-forward-unknown-to-host-compiler", f"-arch={GPU_ARCH}"]
            output_of([*nvcc, *flags("--cflags", package), "-c", f"{stem}.cu", "-o", f"{stem}.o"])
            inputs.append(f"{stem}.o")
        line = [*QUICKEST_CXX, "-std=c++20", *inputs, *flags("--cflags", "--libs", package)]
        output_of([*line, "-o", consumer.build / name])

    return build


def find_package(installer: str) -> Way:
    def way(consumer: Consumer) -> Builder:
        prefix = copies.installation(installer, consumer.without)
        return with_cmake(consumer, [f"-DCMAKE_PREFIX_PATH={prefix}"])

    return way


def add_subdirectory(consumer: Consumer) -> Builder:
    options = copies.cmake_options(consumer.without)
    return with_cmake(consumer, [f"-DFROM_FOLDER={copies.source()}", *options])


def fetch_content(consumer: Consumer) -> Builder:
    options = copies.cmake_options(consumer.without)
    return with_cmake(consumer, [f"-DFROM_GIT={copies.repository().as_uri()}", *options])
