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
COMPILER = str(Path(__file__).with_name("sharing_compiler.sh"))
# Meson defines the first and CMake the second. The other ways must match them to share an object.
DEFINES = ["-D_FILE_OFFSET_BITS=64", "-DFMT_SHARED"]

shared_objects = copies.once(copies.new_folder)


@dataclass
class Consumer:
    folder: Path
    # What it asks of ccl.
    without: copies.Features = ()
    cuda: bool = False
    verbs: bool = False
    compiled: bool = False

    def __post_init__(self) -> None:
        shutil.copytree(Path(__file__).with_name("consumer"), self.folder)
        self.build = self.folder / "build"
        self.env = {
            "CXX": COMPILER,
            "CXXFLAGS": " ".join(DEFINES),
            "REAL_CXX": " ".join(QUICKEST_CXX),
            "SHARED_OBJECTS": str(shared_objects()),
            "CUDACXX": NVCC or "",
        }


Builder = Callable[[str], object]
Way = Callable[[Consumer], Builder]


def ninja(consumer: Consumer) -> Builder:
    return lambda name: output_of(["ninja", "-j1", "-C", consumer.build, name], consumer.env)


def with_meson(consumer: Consumer, options: list[str]) -> Builder:
    parts = ["-Dwith_verbs=true"] if consumer.verbs else []
    parts += ["-Dwith_compiled=true"] * consumer.compiled
    if consumer.cuda:
        parts += ["-Dwith_cuda=true", f"-Dcuda_args=-arch={GPU_ARCH}"]
    output_of(["meson", "setup", *parts, *options, consumer.build, consumer.folder], consumer.env)
    return ninja(consumer)


def with_wrap(consumer: Consumer, wrap: str) -> Builder:
    (consumer.folder / "subprojects").mkdir(exist_ok=True)
    provide = "[provide]\ndependency_names = ccl, ccl-cuda, ccl-verbs, ccl-compiled\n"
    (consumer.folder / "subprojects/ccl.wrap").write_text(f"{wrap}\n{provide}")
    options = ["--force-fallback-for=ccl", *copies.meson_options(consumer.without, "ccl:")]
    options += ["-Dccl:cuda=enabled"] * consumer.cuda + ["-Dccl:verbs=enabled"] * consumer.verbs
    return with_meson(consumer, options)


def with_cmake(consumer: Consumer, options: list[str]) -> Builder:
    parts = [f"-DWITH_CUDA={consumer.cuda}", f"-DWITH_VERBS={consumer.verbs}"]
    parts.append(f"-DWITH_COMPILED={consumer.compiled}")
    parts.append(f"-DCMAKE_CUDA_ARCHITECTURES={GPU_ARCH.removeprefix('sm_')}")
    parts.append("-DCMAKE_CXX_EXTENSIONS=OFF")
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
    compilers = {".cpp": [COMPILER, *DEFINES], ".cu": [str(NVCC), f"-arch={GPU_ARCH}"]}

    def flags(*arguments: str) -> list[str]:
        return ask_pkg_config(prefix, *arguments, env=consumer.env)

    def build(name: str) -> None:
        sources = sorted(consumer.folder.glob(f"{name}.c*"))
        package = "ccl-cuda" if len(sources) > 1 else "ccl-verbs" if name == "verbs" else "ccl"
        for source in sources:
            line = [*compilers[source.suffix], "-std=c++20", *flags("--cflags", package)]
            output_of([*line, "-c", source, "-o", f"{source}.o"], consumer.env)
        objects = [f"{source}.o" for source in sources]
        output_of([*QUICKEST_CXX, *objects, *flags("--libs", package), "-o", consumer.build / name])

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
