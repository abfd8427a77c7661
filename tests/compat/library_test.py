"""What a linker, a loader and a C compiler see of libnccl.so.2."""

import re
import sys
import unittest
from pathlib import Path

from scripts.packaged_nccl import EXPORTS, PACKAGED_HEADER, exports_of
from scripts.process import ROOT, run
from scripts.toolchain import CUDA_ROOT, built
from tests.packaging.scratch import ScratchTest, output_of

LIBRARY = built("compat/libnccl.so.2")
HEADER = ROOT / "compat/nccl.h"
C_COMPILER = ["cc", "-std=c99", "-Wall", "-Werror", f"-isystem{CUDA_ROOT}/include"]
needs_packaged_nccl = unittest.skipUnless(
    EXPORTS.exists(), "no packaged NCCL: `./dev test compat` fetches it, given pip and PyPI"
)

# Prints each result after the name. Zeros suit the arguments of every function that refuses.
CALL_WITH_ZEROS = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
for name in sys.argv[2:]:
    print(name, getattr(library, name)(*12 * [None]), flush=True)
"""


@unittest.skipUnless(LIBRARY, "no CUDA toolkit")
class Library(ScratchTest):
    def test_it_exports_what_the_header_declares_and_nothing_else(self) -> None:
        declared = re.findall(
            r"\b(p?nccl\w+)\(|\b(pnccl\w+);", output_of([*C_COMPILER, "-E", HEADER])
        )
        self.assertEqual(set(exports_of(str(LIBRARY))), {"".join(name) for name in declared})

    def test_each_twin_is_its_function(self) -> None:
        exports = exports_of(str(LIBRARY))
        twins = {name[1:]: address for name, address in exports.items() if name.startswith("p")}
        self.assertIn("ncclAllReduce", twins)
        self.assertEqual(twins, {name: exports[name] for name in twins})

    @needs_packaged_nccl
    def test_it_exports_all_that_the_newest_nccl_does(self) -> None:
        version, *names = EXPORTS.read_text().split()
        self.assertIn("ncclAllReduce", names)
        missing = set(names) - set(exports_of(str(LIBRARY)))
        self.assertEqual(missing, set(), f"NCCL {version} has these")

    @needs_packaged_nccl
    def test_values_and_layouts_are_those_of_the_newest_nccl(self) -> None:
        ours, theirs = (
            re.sub(r"/\*.*?\*/|//.*?$", "", header.read_text(), flags=re.DOTALL | re.MULTILINE)
            for header in (HEADER, PACKAGED_HEADER)
        )
        facts = re.findall(r"#define (NCCL_(?!M[AI]\w+R|PATCH|VERSION)\w+) +\(?-?\d", theirs)
        for body in re.findall(r"typedef enum {(.*?)}", theirs, re.DOTALL):
            facts += [name for name in re.findall(r"(\w+) *=", body) if "dummy" not in name]
        for body, name in re.findall(r"typedef struct {([^{}]*)} (\w+);", ours):
            if re.search(rf"}} {name};", theirs):
                facts += [f"offsetof({name}, {field})" for field in re.findall(r"(\w+);", body)]
        self.assertIn("offsetof(ncclConfig_t, maxCTAs)", facts)
        prints = "".join(f'printf("{fact} %ld\\n", (long)({fact}));' for fact in facts)
        source = self.scratch / "facts.c"
        source.write_text(f"#include <stdio.h>\nint main(void) {{ {prints} }}\n")

        def facts_of(header: Path) -> str:
            command = [*C_COMPILER, "-include", "stddef.h", "-include", str(header), str(source)]
            return output_of([self.build_quietly("facts", command)])

        self.assertEqual(facts_of(HEADER), facts_of(PACKAGED_HEADER))

    def test_each_function_that_is_not_offered_says_so(self) -> None:
        declarations = HEADER.read_text().partition("/* Not offered")[2]
        functions = {name: kind for kind, name in re.findall(r"(\w+) (nccl\w+)\(", declarations)}
        del functions["ncclGroupSimulateEnd"]
        self.assertIn("ncclPutSignal", functions)
        output = output_of([sys.executable, "-c", CALL_WITH_ZEROS, str(LIBRARY), *functions])
        for name, kind in functions.items():
            result = {"ncclResult_t": "5\n", "void": ""}.get(kind, "0\n")
            self.assertRegex(output, f"ccl: {name}: ccl (has no|does not) .*\n{name} {result}")

    def test_it_has_the_name_that_programs_ask_for(self) -> None:
        self.assertIn("soname: [libnccl.so.2]", run(["readelf", "-d", str(LIBRARY)], 60).output)

    def test_it_loads_with_only_the_c_and_cpp_runtimes(self) -> None:
        runtimes = r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so\.\d+|ld-linux.*"
        needed = re.findall(r"NEEDED.*\[(.*)\]", output_of(["readelf", "-d", str(LIBRARY)]))
        self.assertIn("libc.so.6", needed)
        self.assertEqual([name for name in needed if not re.fullmatch(runtimes, name)], [])
        # The loader takes the first file of a name, and fails on an empty one.
        for name in ("libibverbs.so.1", *(f"libfmt.so.{major}" for major in range(9, 20))):
            (self.scratch / name).touch()
        env = {"LD_PRELOAD": str(LIBRARY), "LD_BIND_NOW": "1", "LD_LIBRARY_PATH": str(self.scratch)}
        self.assertIn("libnccl.so.2", output_of(["cat", "/proc/self/maps"], env))

    def test_the_header_is_c(self) -> None:
        self.assertEqual(output_of([*C_COMPILER, "-fsyntax-only", "-xc", HEADER]), "")
