"""What `meson install` has compiled. It is in this suite, which builds those programs anyway."""

from scripts.process import BUILD
from scripts.toolchain import CUDA_ROOT, built
from tests.packaging.scratch import ScratchTest, output_of


class Installed(ScratchTest):
    def test_the_installed_programs_work(self) -> None:
        output_of(["meson", "install", "--no-rebuild", "--destdir", self.scratch, "-C", BUILD])
        if built("tools/ccl-info"):
            (info,) = self.scratch.rglob("bin/ccl-info")
            self.assertIn("Usage: ccl-info", output_of([info, "--help"]))
        if built("compat/libnccl.so.2") is None:
            self.skipTest("no CUDA toolkit")
        (header,) = self.scratch.rglob("nccl.h")
        home = header.parent.parent
        source = self.scratch / "version.c"
        source.write_text(
            "#include <nccl.h>\n"
            "int main(void) { int v = 0; ncclGetVersion(&v); return v != NCCL_VERSION_CODE; }\n"
        )
        paths = [f"-I{home}/include", f"-isystem{CUDA_ROOT}/include", f"-L{home}/lib"]
        program = self.build_quietly("version", ["cc", *paths, source, "-lnccl"])
        env = {"LD_LIBRARY_PATH": f"{home}/lib"}
        self.assertIn(f"{home}/lib/libnccl.so.2", output_of(["ldd", program], env))
        output_of([program], env)
