import unittest

from tests.structure.layers import read_headers, violations


class Layers(unittest.TestCase):
    maxDiff = None

    def assert_finds(self, headers: dict[str, str], *expected: str) -> None:
        self.assertEqual(list(violations(headers)), list(expected))

    def test_the_library_includes_one_way(self) -> None:
        headers = read_headers()
        self.assertIn("ccl.hpp", list(headers))
        self.assert_finds(dict(headers))

    def test_a_downward_include_is_accepted(self) -> None:
        self.assert_finds({"detail/os/a.hpp": '#include "../../error.hpp"', "error.hpp": ""})

    def test_an_upward_include_is_rejected(self) -> None:
        self.assert_finds(
            {"detail/os/a.hpp": "", "error.hpp": '#include "detail/os/a.hpp"'},
            "error.hpp includes detail/os/a.hpp, from a higher layer",
        )

    def test_kernels_are_followed_in_the_checkout_and_installed(self) -> None:
        for spelling in ("../../../../kernels/ring.cuh", "../../kernels/ring.cuh"):
            self.assert_finds(
                {"detail/os/a.hpp": f'#include "{spelling}"', "kernels/ring.cuh": ""},
                "detail/os/a.hpp includes kernels/ring.cuh, from a higher layer",
            )

    def test_includes_out_of_the_kernels_are_followed(self) -> None:
        self.assert_finds({"kernels/a.cuh": "#include <ccl/error.hpp>", "error.hpp": ""})
        self.assert_finds(
            {"kernels/a.cuh": "#include <ccl/ccl.hpp>\n#include <ccl/gone.hpp>", "ccl.hpp": ""},
            "kernels/a.cuh includes ccl.hpp, from a higher layer",
            "kernels/a.cuh includes <ccl/gone.hpp>, which is no header of the library",
        )
        self.assert_finds(
            {
                "kernels/a.cuh": '#include "b.cuh"',
                "kernels/b.cuh": '#include "a.cuh"',
            },
            "kernels/a.cuh is part of a cycle",
            "kernels/b.cuh is part of a cycle",
        )

    def test_a_relative_include_out_of_the_kernels_is_rejected(self) -> None:
        self.assert_finds(
            {"kernels/a.cuh": '#include "../error.hpp"', "error.hpp": ""},
            'kernels/a.cuh includes "../error.hpp", not <ccl/error.hpp>',
        )

    def test_a_cycle_within_a_layer_is_rejected(self) -> None:
        self.assert_finds(
            {"error.hpp": '#include "result.hpp"', "result.hpp": '#include "error.hpp"'},
            "error.hpp is part of a cycle",
            "result.hpp is part of a cycle",
        )

    def test_an_unlisted_header_is_rejected(self) -> None:
        self.assert_finds({"extra.hpp": ""}, "extra.hpp is in no layer")

    def test_an_include_that_is_not_relative_is_rejected(self) -> None:
        self.assert_finds(
            {"ccl.hpp": '#include <ccl/error.hpp>\n#include "ccl/error.hpp"', "error.hpp": ""},
            "ccl.hpp includes <ccl/error.hpp>, not a relative path",
            'ccl.hpp includes "ccl/error.hpp", which is no header of the library',
        )
