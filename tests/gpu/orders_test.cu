#include "../support/catch.hpp"
#include "../support/orders.hpp"
#include "../support/skip.hpp"
#include "floats.cuh"

using namespace ccl::testing;

namespace {

constexpr ccl::Order pairwise = ccl::Order::pairwise;

/// Elements in each rank's part, for LL in one hop and in two, and for Simple.
constexpr std::array<std::size_t, 3> parts{3, 600, is_emulated ? 12'008 : 600'008};

/// Makes each kind of reduction under each protocol, with aligned buffers and with others. `period`
/// has the results of the serial reference, which the host's tests check too.
template <class In, class Out, class Op>
void check_results(GpuCommunicator& comm, const Workbench& bench, const Op& op,
                   const std::vector<Out>& period) {
  const auto size = static_cast<std::size_t>(comm.size());
  const auto rank = static_cast<std::size_t>(comm.rank());
  for (const std::size_t part : parts) {
    const std::size_t count = part * size;
    const std::span<In> input = bench.upload(awkward_input<In>(comm.rank(), count + 8));
    const std::span<Out> out = bench.span<Out>(count, (count + 31) / 16 * 16);
    const auto expect_results = [&](std::span<Out> results, std::size_t first, const char* call) {
      expect(has_same_bits<Out>(bench.download(results), repeated(period, results.size(), first)),
             ccl::detail::text("the reference's bits from {} of {} at {}", call, count, first));
    };
    comm.all_reduce(input.first(count - 1), out.first(count - 1), op, bench.stream());
    expect_results(out.first(count - 1), 0, "all_reduce");
    comm.reduce_scatter(input.subspan(1, count), out.first(part), op, bench.stream());
    expect_results(out.first(part), 1 + rank * part, "reduce_scatter");
    comm.reduce(input.subspan(8, part), out.first(part), op, comm.size() / 2, bench.stream());
    if (rank == size / 2) expect_results(out.first(part), 8, "reduce");
  }
  comm.synchronize();
}

template <class Body>
void run_ranks(int ranks, const Body& body, const ccl::Config& config = {}, int hosts = 1) {
  const std::size_t count = static_cast<std::size_t>(ranks) * parts.back() + 16;
  CAPTURE(ranks, hosts);
  CHECK_NOTHROW(run_on_gpus(ranks, 2 * count * sizeof(float), body, config, hosts));
}

/// Each rank has a factor of its own, which must be applied once at whatever level its input joins.
template <class Out>
void check_scaled_sums(GpuCommunicator& comm, const Workbench& bench, ccl::Order order) {
  check_results<ccl::bfloat16>(
      comm, bench, ccl::reproducible(ccl::scaled_sum(factor_of(comm.rank())), order),
      serial_results<ccl::bfloat16, Out>(order, comm.size(), std::plus{}, factor_of));
}

}  // namespace

TEST_CASE("on the GPU, one call is pairwise in one step") {
  CCL_NEEDS_GPU();
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    check_scaled_sums<ccl::bfloat16>(comm, bench, pairwise);
  };
  run_ranks(5, body, {.algo = ccl::Algorithm::direct});
  run_ranks(9, body, {.max_ctas = 2, .algo = ccl::Algorithm::direct, .zero_copy = false});
}

TEST_CASE("on the GPU, the usual kernels are pairwise up a tree, across nodes too") {
  CCL_NEEDS_GPU();
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    check_results<float>(comm, bench, ccl::sum, serial_sums<float, float>(pairwise, comm.size()));
  };
  run_ranks(5, body, {.max_ctas = 2, .reproducible_order = pairwise}, 2);
}

TEST_CASE("on the GPU, narrow floats are reduced to a float that is never rounded back") {
  CCL_NEEDS_GPU();
  const auto in = [](ccl::Order order) {
    return [order](GpuCommunicator& comm, const Workbench& bench) {
      check_scaled_sums<float>(comm, bench, order);
    };
  };
  run_ranks(5, in(pairwise), {.max_ctas = 2});
  run_ranks(3, in(ccl::Order::rank), {.max_ctas = 2}, 3);
}

TEST_CASE("a failed call fills the whole of a float result") {
  CCL_NEEDS_GPU();
  run_ranks(2, [](GpuCommunicator& comm, const Workbench& bench) {
    const std::size_t part = comm.rank() == 0 ? 100 : 101;
    const std::span<float> all = filled(bench, 3 * part, 7, 1000);
    const auto call = [&] {
      comm.reduce_scatter(bench.span<ccl::bfloat16>(2 * part), all.subspan(part, part),
                          ccl::scaled_sum(1.0F), bench.stream());
    };
    expect_error(error_of(comm, bench, call), ccl::Errc::mismatch, "x bfloat16 to float32");
    expect_all(bench, all.first(part), 7);
    expect_poison(bench, all.subspan(part, part));
    expect_all(bench, all.last(part), 7);
  });
}
