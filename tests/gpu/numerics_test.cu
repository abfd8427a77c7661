#include <array>
#include <cmath>
#include <complex>
#include <cstring>
#include <random>

#include "../support/catch.hpp"
#include "../support/skip.hpp"
#include "support.cuh"

using namespace ccl::testing;

namespace {

constexpr int ranks = 5;

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0;
}

/// Any bits at all, which includes NaNs, infinities and subnormals, or else ordinary numbers.
template <class T>
std::vector<T> random_elements(std::size_t count, int rank) {
  std::mt19937_64 random{static_cast<std::uint64_t>(rank)};
  std::vector<T> elements(count);
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span{elements});
  constexpr std::size_t period = 4099 * 16;
  for (std::size_t i = 0; i < std::min(period, bytes.size()); ++i) {
    bytes[i] = static_cast<std::byte>(random());
    if constexpr (ccl::detail::RealElement<T>) {
      const std::size_t index = i / sizeof(T);
      const auto ordinary = static_cast<double>(random() % 20001) / 3000 - 3;
      if (index % 2 == 0 && i % sizeof(T) == sizeof(T) - 1) {
        elements[index] = static_cast<T>(static_cast<float>(ordinary));
      }
    }
  }
  for (std::size_t done = period; done < bytes.size(); done *= 2) {
    std::memcpy(&bytes[done], bytes.data(), std::min(done, bytes.size() - done));
  }
  return elements;
}

/// The host's results are checked against plain references elsewhere. Here each protocol, at
/// several offsets, must give the very same bits.
template <class T, class MakeOp>
void check_against_host(const MakeOp& op_of_rank) {
  constexpr std::size_t count = (2 << 20) / sizeof(T) / ranks * ranks;
  for (const bool zero_copy : {true, false}) {
    const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
      const auto op = op_of_rank(comm.rank());
      const std::vector<T> input = random_elements<T>(count, comm.rank());
      std::vector<T> host(count);
      comm.all_reduce(input, host, op);
      const std::span<T> in = bench.upload(input);
      const auto expect_same = [&](std::span<T> out, std::size_t first, const char* what) {
        const auto begin = host.begin() + static_cast<std::ptrdiff_t>(first);
        expect(same_bits(bench.download(out), {begin, begin + std::ssize(out)}),
               ccl::detail::text("the host's bits from {} of {} at {}", what, out.size(), first));
      };
      for (const std::size_t length : {std::size_t{3}, count / 50, count / 5, count - 1}) {
        for (const std::size_t first : {0U, 1U}) {
          const std::span<T> out = bench.span<T>(length, 2 * count);
          comm.all_reduce(in.subspan(first, length), out, op, bench.stream());
          expect_same(out, first, "all_reduce");
        }
      }
      const std::span<T> part = bench.span<T>(count / ranks, count);
      comm.reduce_scatter(in, part, op, bench.stream());
      expect_same(part, static_cast<std::size_t>(comm.rank()) * part.size(), "reduce_scatter");
      comm.reduce(in, in, op, 3, bench.stream());
      if (comm.rank() == 3) expect_same(in, 0, "reduce");
      bench.wait();
      comm.check();
    };
    CAPTURE(zero_copy);
    CHECK_NOTHROW(
        run_on_gpus(ranks, 3 * count * sizeof(T), body,
                    {.algo = ccl::Algorithm::ring, .zero_copy = zero_copy, .reproducible = true}));
  }
}

template <class T, class Op>
void check_op(Op op) {
  check_against_host<T>([op](int) { return op; });
}

/// Wider than any vector, and no multiple of one.
struct Histogram {
  std::uint32_t bins[25];
};

struct MaskedMerge {
  std::uint32_t mask;

  __host__ __device__ Histogram operator()(Histogram a, const Histogram& b) const {
    for (int i = 0; i < 25; ++i) a.bins[i] = (a.bins[i] + b.bins[i]) & mask;
    return a;
  }
};

}  // namespace

TEST_CASE("with CCL_REPRODUCIBLE the GPU gives the host's bits") {
  CCL_NEEDS_GPU();
  SECTION("float scaled_sum") {
    check_against_host<float>([](int rank) { return ccl::scaled_sum(0.1 * (rank + 1)); });
  }
  SECTION("half avg") { check_op<__half>(ccl::avg); }
  SECTION("bfloat16 avg") { check_op<__nv_bfloat16>(ccl::avg); }
  SECTION("double min") { check_op<double>(ccl::min); }
  SECTION("FP8 sum") { check_op<__nv_fp8_e4m3>(ccl::sum); }
  SECTION("complex prod") { check_op<std::complex<float>>(ccl::prod); }
  SECTION("a wide struct") { check_op<Histogram>(MaskedMerge{0xffffff}); }
// Each type and op takes nvcc seconds, so the rest are built only on request: define this as a list
// of ops.
#if defined(CCL_TEST_EVERY_FOLD)
  SECTION("every type and op") {
    for (int type = 0; type < static_cast<int>(ccl::DataType::boolean); ++type) {
      CAPTURE(type);
      ccl::visit(static_cast<ccl::DataType>(type), []<class T>(std::type_identity<T>) {
        const auto check_if_it_fits = [](auto op) {
          if constexpr (ccl::reducible<T, decltype(op)>) check_op<T>(op);
        };
        std::apply([&](auto... op) { (check_if_it_fits(op), ...); },
                   std::tuple{CCL_TEST_EVERY_FOLD});
      });
    }
  }
#endif
}

TEST_CASE("on the GPU, avg neither underflows nor overflows") {
  CCL_NEEDS_GPU();
  const auto algorithm =
      GENERATE(ccl::Algorithm::direct, ccl::Algorithm::ring, ccl::Algorithm::tree);
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    for (const std::size_t count : {300U, 3'000'000U}) {
      const auto keeps = [&]<class T>(std::array<T, 3> pattern) {
        std::vector<T> values(count);
        for (std::size_t i = 0; i < count; ++i) values[i] = pattern[i % 3];
        const std::span<T> data = bench.upload(values);
        comm.all_reduce(data, ccl::avg, bench.stream());
        return same_bits(bench.download(data), values);
      };
      expect(keeps(std::array<ccl::bfloat16, 3>{0x1p-133F, -0x1p65F, 0x1p127F}),
             "the bfloat16 means");
      expect(keeps(std::array<ccl::float16, 3>{0x1p-24F, -3.0F, 65504.0F}), "the float16 means");
    }
  };
  CAPTURE(algorithm);
  REQUIRE_NOTHROW(run_on_gpus(ranks, 8 << 20, body, {.algo = algorithm}));
}

namespace {

__global__ void fill_bytes(std::uint8_t* data, std::size_t count, std::size_t rank) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
       i += gridDim.x * blockDim.x) {
    data[i] = static_cast<std::uint8_t>(i % 251 + rank);
  }
}

__global__ void find_wrong_sum(const std::uint8_t* data, std::size_t count, int* wrong) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
       i += gridDim.x * blockDim.x) {
    if (data[i] != static_cast<std::uint8_t>(2 * (i % 251) + 1)) *wrong = 1;
  }
}

void sum_above_32_bits(GpuCommunicator& comm, const Workbench& bench) {
  const std::span<int> wrong = bench.upload(std::vector<int>{0});
  const auto data = bench.span<std::uint8_t>(bench.bytes().size() - 16, 16);
  fill_bytes<<<1024, 256, 0, bench.stream()>>>(data.data(), data.size(),
                                               static_cast<std::size_t>(comm.rank()));
  const auto add = [] __device__(std::uint8_t a, std::uint8_t b) -> std::uint8_t {
    return static_cast<std::uint8_t>(a + b);
  };
  bench.wait();
  comm.barrier();
  comm.all_reduce(data, add, bench.stream());
  bench.wait();
  comm.barrier();
  find_wrong_sum<<<1024, 256, 0, bench.stream()>>>(data.data(), data.size(), wrong.data());
  expect(bench.download(wrong)[0] == 0, "every byte to be right");
  comm.check();
}

}  // namespace

TEST_CASE("a device lambda reduces more than 2^32 elements") {
  CCL_NEEDS_GPU();
  constexpr std::size_t bytes = (std::size_t{1} << 32) + 1'000'003;
  std::size_t free = 0;
  std::size_t total = 0;
  must(cudaMemGetInfo(&free, &total));
  if (free < 3 * bytes) CCL_SKIP("the GPU has less than 13 GB free");
  ccl::Config config;
  config.algo = GENERATE(ccl::Algorithm::direct, ccl::Algorithm::ring, ccl::Algorithm::tree);
  CAPTURE(*config.algo);
  REQUIRE_NOTHROW(run_on_gpus(2, bytes, sum_above_32_bits, config));
}
