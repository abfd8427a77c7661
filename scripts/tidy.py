"""Runs clang-tidy over every source file, and so over every header that they include."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.merge_tests import merge
from scripts.process import CORES, ROOT, Finished, run
from scripts.toolchain import CUDA_ROOT, CXX

# It runs behind the tests in CI, and so may wait for all of them.
LIMIT_S = 3600


def compile_flags(source: Path, scratch: Path) -> list[str]:
    flags = ["-std=c++20", *(f"-I{ROOT / folder}" for folder in ("include", "tests", "tests/gpu"))]
    if source.suffix == ".cu":
        # The names in nccl.h are NCCL's.
        flags += [f"-isystem{ROOT / 'compat'}", "-DCCL_COMPAT_TYPE=ncclInt8"]
        # clang 19's wrapper includes a header that CUDA 13 dropped; the scratch folder has it.
        cuda = ["-xcuda", "--cuda-host-only", "-nocudalib", f"--cuda-path={CUDA_ROOT}"]
        return [*flags, *cuda, "-Wno-unknown-cuda-version", f"-idirafter{scratch}"]
    mpi = run(["pkg-config", "--cflags-only-I", "ompi-c"], 60)
    if mpi.status == 0:
        flags += ["-DOMPI_SKIP_MPICXX", *(f"-isystem{flag[2:]}" for flag in mpi.output.split())]
    return flags


def language_of(source: Path) -> str:
    return ".cu" if source.parent.name == "compat" else source.suffix


def check(sources: list[Path], scratch: Path) -> Finished:
    source = sources[0]
    if len(sources) > 1:
        source = scratch / f"merged{language_of(source)}"
        merge(sources, source)
    command = ["clang-tidy-19", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(source)]
    if source.suffix == ".cu":
        # On CUDA's headers this one takes longer than all other checks together.
        command.append("--checks=-performance-unnecessary-value-param")
    return run([*command, "--", *compile_flags(source, scratch)], LIMIT_S)


def stands_alone(source: Path) -> bool:
    """Whether it defines no member of a header's class, which another namespace could not."""
    if source.relative_to(ROOT).parts[0] == "bench":
        return source.stem in ("cpu", "cuda", "no_cuda", "main", "mpi", "no_gloo")
    return source.parent.name != "support"


def tidy(files: list[str]) -> list[Finished]:
    sources = [ROOT / file for file in files if file != "compat/library.cpp"]
    if CUDA_ROOT is None:
        print("tidy: no CUDA toolkit, so CUDA code is left out")
        sources = [source for source in sources if language_of(source) != ".cu"]
    if run([*CXX, "-E", "-xc++", "-include", "gloo/config.h", "/dev/null"], 60).status != 0:
        print("tidy: no Gloo, so the comparison with it is left out")
        sources = [source for source in sources if source.name != "gloo.cpp"]
    # The slowest first. A program of one file can be merged too: its `main` is then in a namespace.
    merged = [source for source in sources if stands_alone(source)]
    groups = [[one for one in merged if language_of(one) == suffix] for suffix in (".cpp", ".cu")]
    groups += [[source] for source in sources if source not in merged]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(CORES) as pool:
        Path(scratch, "texture_fetch_functions.h").touch()
        return list(pool.map(lambda group: check(group, Path(scratch)), filter(None, groups)))
