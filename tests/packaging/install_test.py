"""What `meson install` and `cmake --install` leave behind."""

import json
import unittest
from pathlib import Path

from scripts.process import ROOT, run
from scripts.toolchain import NVCC
from tests.packaging import copies
from tests.packaging.copies import FEATURES, VERSION
from tests.packaging.scratch import ScratchTest, output_of
from tests.packaging.ways import ask_pkg_config

FLAGS = ("-DCCL_NO_ENV", "-DCCL_NO_LOG", "-fno-exceptions", "-fno-rtti")


def contents(folder: Path) -> dict[Path, str]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_text() for path in files}


class Install(ScratchTest):
    def planned_beside_the_headers(self, *options: str) -> set[str]:
        build = self.scratch / "build"
        output_of(["meson", "setup", "--prefix=/usr/local", *options, build, ROOT])
        plan = json.loads((build / "meson-info/intro-installed.json").read_text())
        paths = {path.removeprefix("/usr/local/") for path in plan.values()}
        return {path for path in paths if not path.startswith(("include/ccl", "share/"))}

    def test_by_default_meson_installs_the_runtime_the_tools_and_the_drop_in_out_of_the_way(
        self,
    ) -> None:
        drop_in = {"lib/ccl/lib/libnccl.so.2", "lib/ccl/lib/libnccl.so", "lib/ccl/include/nccl.h"}
        tools = {"bin/ccl-info", "bin/ccl-status"}
        builds_tools = run(["pkg-config", "--exists", "CLI11", "nlohmann_json"], 60).status == 0
        self.assertEqual(
            self.planned_beside_the_headers(),
            {"lib/libccl.a", *(tools if builds_tools else ()), *(drop_in if NVCC else ())},
        )

    def test_an_embedded_installation_is_only_headers(self) -> None:
        self.assertEqual(self.planned_beside_the_headers("-Dlogging=false"), set())

    def test_both_tools_install_the_same_and_each_option_sets_its_own_flag(self) -> None:
        # No two options are alike in all three.
        for without in (("logging",), ("environment", "exceptions"), ("exceptions", "rtti")):
            prefix = copies.installation("meson", without)
            self.assertEqual(contents(prefix), contents(copies.installation("cmake", without)))
            self.assertCountEqual(
                [flag for flag in ask_pkg_config(prefix, "--cflags", "ccl") if flag in FLAGS],
                [FLAGS[FEATURES.index(feature)] for feature in without],
            )
            self.assertEqual(
                "-lfmt" in ask_pkg_config(prefix, "--libs", "ccl"), "logging" not in without
            )

    @unittest.skipUnless(NVCC, "no CUDA toolkit")
    def test_installed_headers_find_the_kernels(self) -> None:
        include = copies.installation("meson", ()) / "include"
        example = "examples/cuda_all_reduce.cu"
        used = output_of([str(NVCC), "-std=c++20", "-M", "-I", include, example]).split()
        kernels = {Path(word).resolve() for word in used if word.endswith("/ring.cuh")}
        self.assertEqual(kernels, {include / "ccl/kernels/ring.cuh"})

    def test_headers_only_builds_nothing(self) -> None:
        build = copies.installation("meson", ()).with_name("build")
        self.assertEqual(json.loads((build / "meson-info/intro-targets.json").read_text()), [])

    def test_the_version_is_that_of_the_header(self) -> None:
        self.assertRegex(VERSION, r"^\d+\.\d+\.\d+$")
        self.assertEqual(
            ask_pkg_config(copies.installation("meson", ()), "--modversion", "ccl"), [VERSION]
        )

    def test_find_package_takes_only_fitting_versions_and_known_components(self) -> None:
        major, minor, _ = map(int, VERSION.split("."))
        requests = {
            f"{major}.0": True,
            f"{VERSION} EXACT": True,
            f"0...{VERSION}": True,
            f"0...<{major + 1}": True,
            "OPTIONAL_COMPONENTS nonsense": True,
            f"{major}.{minor + 1}": False,
            f"{major + 1}": False,
            f"0...<{VERSION}": False,
            "COMPONENTS nonsense": False,
        }
        prefix = copies.installation("meson", ("logging",))
        for number, (request, fits) in enumerate(requests.items()):
            (self.scratch / "CMakeLists.txt").write_text(
                "cmake_minimum_required(VERSION 3.20)\nproject(asker NONE)\n"
                f"find_package(ccl {request} REQUIRED PATHS {prefix} NO_DEFAULT_PATH)\n"
            )
            build = self.scratch / str(number)
            finished = run(["cmake", "-GNinja", "-S", self.scratch, "-B", build], 300)
            self.assertEqual(finished.status == 0, fits, f"{request}\n{finished.describe()}")
