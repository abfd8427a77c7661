"""A build without exceptions, RTTI, environment or logging works, and leaves out what it should."""

import re
import tempfile
import unittest
from pathlib import Path

from scripts.process import Command, run
from scripts.toolchain import CXX, QUICKEST_CXX
from tests.structure.layers import read_headers

FLAGS = (
    *("-std=c++20", "-fno-exceptions", "-fno-rtti", "-DCCL_NO_ENV", "-DCCL_NO_LOG", "-Iinclude"),
    *("-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"),
)
SOCKET_CALLS = re.compile(
    r"socket(pair)?|bind|listen|accept4?|connect|shutdown|(send|recv)(to|from|msg)?"
    r"|[gs]etsockopt|get(sock|peer)name|getaddrinfo|getifaddrs|if_\w+|inet_\w+"
)


class Embedded(unittest.TestCase):
    def output_of(self, command: Command, env: dict[str, str] | None = None) -> str:
        finished = run(command, 900, env)
        self.assertEqual(finished.status, 0, finished.describe())
        return finished.output

    def test_threads_need_no_socket_and_stop_allocating(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            program = Path(scratch, "embedded")
            sources = ["tests/structure/embedded.cpp", "tests/support/allocations.cpp"]
            self.output_of([*CXX, *FLAGS, *sources, "-pthread", "-o", program])
            # A build that read the environment would reject the one and print for the other.
            env = {"CCL_ALGO": "no such algorithm", "CCL_DEBUG": "TRACE"}
            self.assertEqual(self.output_of([program], env), "correct\n")
            listing = self.output_of(["nm", "--undefined-only", program])
        imported = re.findall(r"^\s+U (\w+)", listing, re.MULTILINE)
        self.assertIn("pthread_create", imported)
        self.assertEqual([name for name in imported if SOCKET_CALLS.fullmatch(name)], [])
        # Only traces and the answers to ccl-status use these.
        self.assertEqual({"pwrite", "rename", "pipe2"} & set(imported), set())

    def test_format_strings_keep_to_what_works_without_fmt(self) -> None:
        code = "".join(text for name, text in read_headers().items() if name.endswith(".hpp"))
        literals = re.findall(r'"((?:\\.|[^"\\\n])*)"', re.sub(r"(?m)^\s*//.*|'\"'", "", code))
        self.assertGreater(sum("{}" in literal for literal in literals), 100)
        field = re.compile(r"\{(:(0\d+)?x|:\.\df)?\}")
        self.assertEqual([one for one in literals if re.search("[{}]", field.sub("", one))], [])

    def test_the_default_stack_compiles_too(self) -> None:
        self.output_of([*QUICKEST_CXX, *FLAGS, "-fsyntax-only", "examples/host_all_reduce.cpp"])
