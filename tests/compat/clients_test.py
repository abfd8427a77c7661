"""PyTorch, vLLM and SGLang as they are installed, with the library preloaded. None needs a GPU."""

import importlib.util
import re
import sys
import unittest
from pathlib import Path

from scripts.packaged_nccl import exports_of
from scripts.toolchain import built
from tests.packaging.scratch import output_of

LIBRARY = built("compat/libnccl.so.2")

# As the clients' wrappers do it.
LOOK_UP = """
import ctypes, sys
library = ctypes.CDLL("libnccl.so.2")
for name in sys.argv[1:]:
    getattr(library, name)
version = ctypes.c_int()
library.ncclGetVersion(ctypes.byref(version))
print("version", version.value)
"""


def version_after(start: str = "", *functions: str) -> int:
    """What ncclGetVersion reports, once `start` has run and the functions have been found."""
    env = {"LD_PRELOAD": str(LIBRARY), "LD_BIND_NOW": "1"}
    output = output_of([sys.executable, "-c", start + LOOK_UP, *functions], env)
    return int(output.rpartition("version ")[2].split()[0])


@unittest.skipUnless(LIBRARY, "no CUDA toolkit")
class Clients(unittest.TestCase):
    def folder_of(self, package: str) -> Path:
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            self.skipTest(f"no {package}")
        return Path(spec.origin).parent

    def check_wrappers(self, package: str) -> None:
        wrappers = self.folder_of(package).rglob("pynccl_wrapper.py")
        sources = "".join(path.read_text() for path in wrappers)
        functions = re.findall(r'Function\(\s*"(\w+)"', sources)
        self.assertIn("ncclAllReduce", functions)
        self.assertEqual(version_after("", *functions), version_after())

    def test_the_version_leads_clients_to_what_works(self) -> None:
        version = version_after()
        # PyTorch needs 2.27.0 to shrink, and vLLM 2.27.3 to register windows.
        self.assertGreaterEqual(version, 22703)
        # From 2.28 programs include nccl_device.h, from 2.29 PyTorch offers one-sided windows, and
        # from 2.30.4 vLLM offers DeepEP v2.
        self.assertLess(version, 22800)

    def test_pytorch_imports_and_takes_no_function_from_another_nccl(self) -> None:
        user = self.folder_of("torch") / "lib/libtorch_cuda.so"
        if not user.exists():
            self.skipTest("PyTorch was built without CUDA")
        wanted = set(re.findall(r" (p?nccl\w+)", output_of(["nm", "-D", "-u", user])))
        if not wanted:
            self.skipTest("PyTorch does not link to NCCL dynamically")
        self.assertEqual(wanted - set(exports_of(str(LIBRARY))), set())
        start = "import torch.distributed\nassert torch.distributed.is_nccl_available()"
        self.assertEqual(version_after(start), version_after())

    def test_vllm_finds_every_function(self) -> None:
        self.check_wrappers("vllm")

    def test_sglang_finds_every_function(self) -> None:
        self.check_wrappers("sglang")
