"""Beyond those of the other libraries that it includes, ccl defines only CCL_ macros."""

import re
import unittest

from scripts.process import ROOT, run
from scripts.toolchain import CXX, NVCC, has_verbs
from tests.packaging.scratch import ScratchTest, output_of
from tests.structure.layers import read_headers

HOST = [*CXX, "-std=c++20", "-Iinclude", "-xc++", "-E", "-dM"]


class Macros(ScratchTest):
    def defined_by(self, preprocessor: list[str], text: str) -> set[str]:
        source = self.scratch / "source.cu"
        source.write_text(text)
        return set(re.findall(r"^#define (\w+)", output_of([*preprocessor, source]), re.MULTILINE))

    def leaks(self, preprocessor: list[str], headers: list[str], more: str = "") -> set[str]:
        own = "".join(f"#include <ccl/{header}>\n" for header in headers) + more
        spelled = re.findall(r"#\s*include\s*(<(?!ccl/).*?>)", "\n".join(read_headers().values()))
        foreign = "".join(f"#if __has_include({n})\n#include {n}\n#endif\n" for n in spelled)
        added = self.defined_by(preprocessor, own) - self.defined_by(preprocessor, foreign)
        self.assertTrue(any(name.startswith("CCL_") for name in added))
        return {name for name in added if not name.startswith("CCL_")}

    def test_a_leak_would_be_seen(self) -> None:
        self.assertEqual(self.leaks(HOST, ["ccl.hpp"], "#define PLANTED\n"), {"PLANTED"})

    def test_host_headers(self) -> None:
        mpi = run(["pkg-config", "--cflags", "ompi-c"], 60)
        absent = set() if mpi.status == 0 else {"bootstrap/mpi.hpp"}
        absent |= set() if has_verbs() else {"transport/verbs.hpp"}
        public = {
            path.relative_to(ROOT / "include/ccl").as_posix()
            for path in (ROOT / "include/ccl").rglob("*.hpp")
        }
        headers = sorted(
            name for name in public - absent if not name.startswith(("detail/", "impl/"))
        )
        line = HOST + (mpi.output.split() if mpi.status == 0 else [])
        self.assertEqual(self.leaks(line, headers), set())
        embedded = ["-DCCL_NO_ENV", "-DCCL_NO_LOG", "-fno-exceptions", "-fno-rtti"]
        self.assertEqual(self.leaks(line + embedded, headers), set())

    @unittest.skipUnless(NVCC, "no CUDA toolkit")
    def test_device_headers(self) -> None:
        line = [str(NVCC), "-std=c++20", "-Iinclude", "-E", "-Xcompiler=-dM"]
        self.assertEqual(self.leaks(line, ["cuda.cuh"]), set())
