"""Every C++ snippet in the manual compiles."""

import re
import tempfile
import unittest
from pathlib import Path

from scripts.process import ROOT, run
from scripts.toolchain import CUDA_ROOT, QUICKEST_CXX

# What the snippets take for granted. The kernels are left out, so a host compiler will do.
CONTEXT = """
using namespace std::chrono_literals;
template <class Fold, ccl::detail::Collective Kind> requires true
struct ccl::detail::KernelsOf<Fold, Kind> { static const KernelSet& get(); };
extern ccl::Communicator<ccl::CudaStack> comm;
extern std::vector<float> gradient, mine, theirs;
extern float *d_in, *d_out;
extern std::size_t n;
extern float score;
extern cudaStream_t stream;
extern int rank, size, step;
void compute_something_else();
void train(ccl::Communicator<ccl::CudaStack>&);
"""
INCLUDE = re.compile(r"^#include.*$", re.MULTILINE)


def snippets() -> list[tuple[str, int, str]]:
    """The page, the first line and the text of each."""
    found = []
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for block in re.finditer(r"^```cpp\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            found.append((page.name, text.count("\n", 0, block.start(1)) + 1, block[1]))
    return found


def enclosed(number: int, page: str, line: int, code: str) -> str:
    """Declarations go into a namespace, and statements into a function."""
    declares = "int main(" in code or code.startswith("struct My")
    opening = f"namespace snippet_{number}" if declares else f"void snippet_{number}()"
    return f'{opening} {{\n#line {line} "{page}"\n{INCLUDE.sub("", code)}}}\n'


class Snippets(unittest.TestCase):
    @unittest.skipUnless(CUDA_ROOT, "no CUDA toolkit")
    def test_all_compile(self) -> None:
        packages = run(["pkg-config", "--cflags", "ompi-c", "libibverbs"], 60)
        if packages.status != 0:
            self.skipTest("no Open MPI, or no rdma-core")
        found = snippets()
        self.assertGreater(len(found), 10)
        includes = [line for _, _, code in found for line in INCLUDE.findall(code)]
        bodies = [enclosed(number, *snippet) for number, snippet in enumerate(found)]
        flags = ["-std=c++20", "-fsyntax-only", "-Iinclude", "-DOMPI_SKIP_MPICXX"]
        flags += ["-idirafter", f"{CUDA_ROOT}/include", *packages.output.split()]
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "snippets.cpp")
            source.write_text("\n".join([*includes, CONTEXT, *bodies]))
            finished = run([*QUICKEST_CXX, *flags, source], 300)
        self.assertEqual(finished.status, 0, finished.describe())
