"""Each misuse of the interface gives one compile error, which says what is wrong."""

import re
import tempfile
import unittest
from pathlib import Path
from typing import NamedTuple

from scripts.process import Finished, run
from scripts.toolchain import CXX, NVCC


class Misuse(NamedTuple):
    wrong: str
    # As like it as can be, so that nothing but the misuse explains the error.
    control: str
    message: str


TEMPORARY = "ccl: a buffer must outlive the call, so it cannot be a temporary container"
SCATTERED = "ccl: a buffer must be contiguous, like std::vector or std::span"
CONST = "ccl: the output buffer must not be const"
DIFFERENT = "ccl: the input and the output must have the same element type"
UNFIT = "ccl: this op does not fit the element type (see ccl::reducible)"
NOT_PLAIN = "ccl: the elements must be trivially copyable"
TOO_LARGE = "ccl: an element that is reduced can have at most 64 KiB"
NO_DEVICE = "ccl: a call with a stream needs a stack with CudaP2p, such as ccl::CudaStack"
NO_BUFFER = "ccl: this call needs a buffer, like std::span(pointer, count) or std::span(&value, 1)"
NO_TAG = "ccl: a tag is written as ccl::Tag(n)"
NO_INIT = "ccl: exclusive_scan needs an initial value before the op"

HOST_PRELUDE = """\
#include <ccl/ccl.hpp>
#include <complex>
#include <deque>
template <class T> std::vector<T> vec;
template <class T> const std::vector<T> constant;
template <class T> std::deque<T> deque;
template <int Size> struct Blob { char bytes[Size]; };
constexpr auto first = [](const auto& a, const auto&) { return a; };
ccl::Communicator<> comm;
CUstream_st* stream;
"""

# They share a file, and a compiler reports a template once, so no two have the same types.
HOST_MISUSES = [
    Misuse(
        "comm.all_reduce(std::vector<int>(4), ccl::sum)",
        "comm.all_reduce(std::span{vec<int>}, ccl::sum)",
        TEMPORARY,
    ),
    Misuse(
        "(void)comm.send(std::vector<char>(4), 0, ccl::async)",
        "(void)comm.send(vec<char>, 0, ccl::async)",
        TEMPORARY,
    ),
    Misuse(
        "(void)comm.register_buffer(std::vector<long>(4))",
        "(void)comm.register_buffer(vec<long>)",
        TEMPORARY,
    ),
    Misuse(
        "comm.all_gather(deque<int>, vec<int>)", "comm.all_gather(vec<int>, vec<int>)", SCATTERED
    ),
    Misuse("comm.broadcast(vec<bool>, 0)", "comm.broadcast(vec<char>, 0)", SCATTERED),
    Misuse(
        "comm.all_reduce(vec<int>, constant<int>, ccl::sum)",
        "comm.all_reduce(constant<int>, vec<int>, ccl::sum)",
        CONST,
    ),
    Misuse("comm.recv(std::span{constant<long>}, 0)", "comm.recv(std::span{vec<long>}, 0)", CONST),
    Misuse(
        "comm.reduce(vec<float>, vec<int>, ccl::sum, 0)",
        "comm.reduce(vec<int>, vec<int>, ccl::sum, 0)",
        DIFFERENT,
    ),
    Misuse(
        "comm.all_reduce(vec<float>, ccl::bit_xor)",
        "comm.all_reduce(vec<int>, ccl::bit_xor)",
        UNFIT,
    ),
    Misuse(
        "(void)comm.all_reduce(std::complex<float>{}, ccl::max)",
        "(void)comm.all_reduce(std::complex<float>{}, ccl::sum)",
        UNFIT,
    ),
    Misuse(
        "comm.all_reduce(vec<int>, ccl::scaled_sum(0.5))",
        "comm.all_reduce(vec<int>, ccl::scaled_sum(2))",
        UNFIT,
    ),
    Misuse(
        "comm.all_reduce(vec<int>, [p = std::unique_ptr<int>{}](int a, int) { return a; })",
        "comm.all_reduce(vec<int>, [p = std::shared_ptr<int>{}](int a, int) { return a; })",
        UNFIT,
    ),
    Misuse(
        "comm.all_gather(constant<std::string>, vec<std::string>)",
        "comm.all_gather(constant<Blob<32>>, vec<Blob<32>>)",
        NOT_PLAIN,
    ),
    Misuse("comm.send(vec<std::vector<int>>, 0)", "comm.send(vec<Blob<24>>, 0)", NOT_PLAIN),
    Misuse(
        "comm.all_reduce(vec<Blob<65537>>, first)",
        "comm.all_reduce(vec<Blob<65536>>, first)",
        TOO_LARGE,
    ),
    Misuse(
        "comm.all_reduce(vec<int>, ccl::sum, stream)",
        "(void)comm.all_reduce(vec<int>, ccl::sum, ccl::async)",
        NO_DEVICE,
    ),
    Misuse(
        "comm.all_reduce_rms_norm(vec<float>, vec<float>, vec<float>, vec<float>, 1, stream)",
        "comm.all_reduce(vec<float>, ccl::sum)",
        NO_DEVICE,
    ),
    Misuse(
        "(void)comm.register_window(vec<int>)",
        "(void)comm.register_buffer(vec<int>)",
        "ccl: a window needs a stack with CudaP2p",
    ),
    Misuse(
        "comm.scan(vec<int>, ccl::avg)",
        "comm.scan(vec<int>, ccl::sum)",
        "ccl: a scan cannot take avg",
    ),
    Misuse(
        "comm.exclusive_scan(vec<int>, 0, ccl::sum, stream)",
        "(void)comm.exclusive_scan(vec<int>, 0, ccl::sum, ccl::async)",
        "ccl: a scan works only on host memory",
    ),
    Misuse(
        "comm.all_reduce(vec<std::array<int, 2>>, ccl::sum, stream)",
        "comm.all_reduce(vec<std::array<int, 2>>, ccl::sum)",
        "ccl: arrays and pairs are reduced only on host memory",
    ),
    Misuse(
        "(void)comm.all_reduce(std::pair{1.0, 1}, ccl::sum)",
        "(void)comm.all_reduce(std::pair{1.0, 1}, ccl::min)",
        UNFIT,
    ),
    Misuse(
        "(void)comm.broadcast(std::pair{1, std::string{}}, 0)",
        "(void)comm.broadcast(std::pair{1, 'a'}, std::size_t{0})",
        NOT_PLAIN,
    ),
    Misuse(
        "(void)comm.all_gather(vec<int>)",
        "(void)comm.all_gather(std::array{1, 2})",
        "ccl: all_gather of a buffer needs an output buffer too",
    ),
    Misuse(
        "comm.send(vec<int>, 0, ccl::Tag{1}, stream)",
        "comm.send(vec<int>, 0, ccl::Tag{1})",
        "ccl: a call with a stream cannot have a tag",
    ),
    Misuse(
        "(void)comm.all_reduce(vec<int>.data(), vec<int>.data(), 4, ccl::sum)",
        "comm.all_reduce(std::span{vec<int>.data(), 4}, ccl::sum)",
        NO_BUFFER,
    ),
    Misuse(
        "comm.scan(1.5, ccl::sum, ccl::async).wait()", "(void)comm.scan(1.5, ccl::sum)", NO_BUFFER
    ),
    Misuse("comm.send(vec<int>, 1, 5)", "comm.send(vec<int>, 1, ccl::Tag{5})", NO_TAG),
    Misuse("comm.recv(vec<int>, 1, 0)", "comm.recv(vec<int>, 1, ccl::Tag{0})", NO_TAG),
    Misuse("comm.probe(1, 5U)", "comm.probe(1, ccl::Tag{5U})", NO_TAG),
    Misuse(
        "(void)comm.exclusive_scan(1, ccl::sum)",
        "(void)comm.exclusive_scan(1, 0, ccl::sum)",
        NO_INIT,
    ),
    Misuse(
        "(void)comm.exclusive_scan(vec<int>, vec<int>, ccl::max)",
        "comm.exclusive_scan(vec<int>, vec<int>, 0, ccl::max)",
        NO_INIT,
    ),
]

DEVICE_PRELUDE = """\
#include <ccl/cuda.cuh>
struct HostOnly { int operator()(int a, int b) const { return a + b; } };
struct Both { __host__ __device__ int operator()(int a, int b) const { return a + b; } };
ccl::Communicator<ccl::CudaStack> comm;
std::span<int> values;
cudaStream_t stream;
"""


def errors_in(finished: Finished) -> list[str]:
    return re.findall(r"^.*\berror:.*$", finished.output, re.MULTILINE)


class Misuses(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name)

    def compile(self, compiler: list[str], name: str, prelude: str, calls: list[str]) -> Finished:
        """Call i is on line i + 1 of a file that the compiler knows as `calls`."""
        source = self.scratch / name
        lines = (f"void call_{i}() {{ {call}; }}\n" for i, call in enumerate(calls))
        source.write_text(prelude + '#line 1 "calls"\n' + "".join(lines))
        return run([*compiler, "-std=c++20", "-I", "include", source], 300)

    def compile_for_host(self, calls: list[str]) -> Finished:
        flags = ["-fsyntax-only", "-DCCL_SEPARATE_COMPILATION"]
        if "clang" in run([*CXX, "--version"], 60).output:
            flags.append("-ferror-limit=0")
        return self.compile([*CXX, *flags], "host.cpp", HOST_PRELUDE, calls)

    def test_host_controls_compile(self) -> None:
        finished = self.compile_for_host([misuse.control for misuse in HOST_MISUSES])
        self.assertEqual(finished.status, 0, finished.describe())

    def test_each_host_misuse_gives_its_one_error(self) -> None:
        finished = self.compile_for_host([misuse.wrong for misuse in HOST_MISUSES])
        errors = errors_in(finished)
        # GCC names the call before the error and Clang after it, so both lists have one order.
        lines = re.findall(r"^calls:(\d+):.*(?:from|requested) here", finished.output, re.MULTILINE)
        self.assertCountEqual(map(int, lines), range(1, len(HOST_MISUSES) + 1), finished.describe())
        self.assertEqual(len(errors), len(HOST_MISUSES), finished.describe())
        for line, error in zip(lines, errors, strict=True):
            misuse = HOST_MISUSES[int(line) - 1]
            self.assertIn(misuse.message, error, misuse.wrong)

    @unittest.skipUnless(NVCC, "no CUDA toolkit")
    def test_host_only_functor_with_a_stream(self) -> None:
        # The controls share the run, which is slow: an error of theirs would be one too many.
        calls = [
            "comm.all_reduce(values, HostOnly{})",
            "comm.all_reduce(values, Both{}, stream)",
            "comm.all_reduce(values, HostOnly{}, stream)",
        ]
        compiler = [str(NVCC), "-ptx", "-o", str(self.scratch / "device.ptx")]
        finished = self.compile(compiler, "device.cu", DEVICE_PRELUDE, calls)
        errors = errors_in(finished)
        self.assertNotEqual(finished.status, 0)
        # nvcc follows its refusal of a call with a second error about the same call.
        self.assertIn(len(errors), (1, 2), finished.describe())
        self.assertRegex(errors[0], r"calling a __host__ function.*HostOnly.*is not allowed")
        for echo in errors[1:]:
            self.assertRegex(echo, r"HostOnly.*is undefined in device code")
