#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "support.hpp"

using namespace ccl::testing;
using Floats = std::vector<float>;

namespace {

/// Rank r holds 10r, 10r + 1 and 10r + 2.
void join_and_fill(Trio& trio) {
  trio.join();
  for (const NcclRank& rank : trio.ranks) {
    const auto base = static_cast<float>(10 * rank.number);
    rank.write(Floats{base, base + 1, base + 2});
  }
}

}  // namespace

TEST_CASE("data moves whatever type each rank calls it, and unused buffers may be null") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  join_and_fill(trio);
  const auto move = [&](const auto& call) {
    trio.together([&](NcclRank& r) {
      return r.number == 0 ? call(r, 4U, ncclInt8) : call(r, 1U, ncclFloat);
    });
    return trio.ranks[1].read<float>(3);
  };
  CHECK(move([](NcclRank& r, std::size_t count, ncclDataType_t type) {
          return ncclAllGather(r.in(), r.out(), count, type, r.comm, r.stream());
        }) == Floats{0, 10, 20});
  CHECK(move([](NcclRank& r, std::size_t count, ncclDataType_t type) {
          return ncclAlltoAll(r.in(), r.out(), count, type, r.comm, r.stream());
        }) == Floats{1, 11, 21});
  CHECK(move([](NcclRank& r, std::size_t count, ncclDataType_t type) {
          return ncclGather(r.in(), r.number == 1 ? r.out() : nullptr, count, type, 1, r.comm,
                            r.stream());
        }) == Floats{0, 10, 20});
  CHECK(move([](NcclRank& r, std::size_t count, ncclDataType_t type) {
          return ncclScatter(r.number == 2 ? r.in() : nullptr, r.out(), count, type, 2, r.comm,
                             r.stream());
        }) == Floats{21, 10, 20});
  CHECK(move([](NcclRank& r, std::size_t count, ncclDataType_t type) {
          return ncclBroadcast(r.number == 0 ? r.in() : nullptr, r.out(), 2 * count, type, 0,
                               r.comm, r.stream());
        }) == Floats{0, 1, 20});
  CHECK(move([](NcclRank& r, std::size_t count, ncclDataType_t type) {
          return ncclBcast(r.number == 2 ? r.in() : r.out(), 3 * count, type, 2, r.comm,
                           r.stream());
        }) == Floats{20, 21, 22});
  CHECK(move([](NcclRank& r, std::size_t count, ncclDataType_t type) {
          ok(ncclSend(r.in(), count, type, (r.number + 1) % 3, r.comm, r.stream()));
          return ncclRecv(r.out(), count, type, (r.number + 2) % 3, r.comm, r.stream());
        }) == Floats{0, 21, 22});
}

TEST_CASE("reductions take every op") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  join_and_fill(trio);
  const auto [op, expected] = GENERATE(table<ncclRedOp_t, float>(
      {{ncclSum, 33.F}, {ncclProd, 231.F}, {ncclMax, 21.F}, {ncclMin, 1.F}, {ncclAvg, 11.F}}));
  trio.together([code = op](NcclRank& r) {
    return ncclReduceScatter(r.in(), r.out(), 1, ncclFloat, code, r.comm, r.stream());
  });
  CHECK(trio.ranks[1].read<float>(1)[0] == expected);
  trio.together([code = op](NcclRank& r) {
    return ncclReduce(r.in(), r.number == 2 ? r.out() : nullptr, 3, ncclFloat, code, 2, r.comm,
                      r.stream());
  });
  CHECK(trio.ranks[2].read<float>(3)[1] == expected);
}

TEST_CASE("an integer average divides the wrapped sum, as in NCCL") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  trio.join();
  for (const NcclRank& rank : trio.ranks) rank.write<std::int8_t>({-5, 100});
  trio.together([](NcclRank& r) {
    return ncclAllReduce(r.in(), r.out(), 2, ncclInt8, ncclAvg, r.comm, r.stream());
  });
  CHECK(trio.ranks[0].read<std::int8_t>(2) == std::vector<std::int8_t>{-5, (300 - 256) / 3});
}

TEST_CASE("each rank's PreMulSum has its own scalar, on the host or the device") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  join_and_fill(trio);
  const int on_device = GENERATE(0, 1, 3);
  trio.together([&](NcclRank& r) {
    auto scalar = static_cast<float>(10 * r.number + 2);
    ncclRedOp_t op = ncclSum;
    ok(r.number < on_device
           ? ncclRedOpCreatePreMulSum(&op, static_cast<float*>(r.in()) + 2, ncclFloat,
                                      ncclScalarDevice, r.comm)
           : ncclRedOpCreatePreMulSum(&op, &scalar, ncclFloat, ncclScalarHostImmediate, r.comm));
    ok(ncclAllReduce(r.in(), r.out(), 2, ncclFloat, op, r.comm, r.stream()));
    return ncclRedOpDestroy(op, r.comm);
  });
  CHECK(trio.ranks[0].read<float>(2) == Floats{10 * 12 + 20 * 22, 2 + 11 * 12 + 21 * 22});
}

TEST_CASE("buffers may be in pinned host memory") {
  CCL_COMPAT_NEEDS_GPU();
  const std::size_t count = GENERATE(1U, 1U << 20);
  // It goes after the ranks, since freeing it waits for their kernels.
  std::unique_ptr<float, decltype(&cudaFreeHost)> pinned{nullptr, &cudaFreeHost};
  void* memory = nullptr;
  ok(cudaMallocHost(&memory, 6 * count * sizeof(float)));
  pinned.reset(static_cast<float*>(memory));
  const auto in = [&](const NcclRank& r) { return pinned.get() + 2 * r.index() * count; };
  const auto out = [&](const NcclRank& r) { return in(r) + count; };
  Trio trio;
  trio.join();
  const auto all_hold = [&](const NcclRank& r, float value) {
    return eventually([&] { return !r.is_busy(); }) &&
           Floats(out(r), out(r) + count) == Floats(count, value);
  };
  for (const NcclRank& r : trio.ranks) std::fill_n(in(r), count, static_cast<float>(r.number + 1));
  trio.together([&](NcclRank& r) {
    return ncclAllReduce(in(r), out(r), count, ncclFloat, ncclSum, r.comm, r.stream());
  });
  for (const NcclRank& r : trio.ranks) CHECK(all_hold(r, 6));
  trio.together([&](NcclRank& r) {
    ok(ncclSend(in(r), count, ncclFloat, (r.number + 1) % 3, r.comm, r.stream()));
    return ncclRecv(out(r), count, ncclFloat, (r.number + 2) % 3, r.comm, r.stream());
  });
  for (const NcclRank& r : trio.ranks)
    CHECK(all_hold(r, static_cast<float>((r.number + 2) % 3 + 1)));
}

TEST_CASE("the buffers of a group may overlap, as in NCCL") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  join_and_fill(trio);
  trio.together([](NcclRank& r) {
    if (r.number != 0) return ncclSend(r.in(), 1, ncclFloat, 0, r.comm, r.stream());
    ok(ncclRecv(r.out(), 1, ncclFloat, 1, r.comm, r.stream()));
    return ncclRecv(r.out(), 1, ncclFloat, 2, r.comm, r.stream());
  });
  const float last = trio.ranks[0].read<float>(1)[0];
  CHECK((last == 10 || last == 20));
}

TEST_CASE("a collective takes a config of its own") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  join_and_fill(trio);
  NcclRank& first = trio.ranks[0];
  const auto add = [](NcclRank& r, const ncclCollConfig_t* config) {
    return ncclAllReduceConfig(r.in(), r.out(), 1, ncclFloat, ncclSum, r.comm, r.stream(), config);
  };
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.algSelection = "NVLS";
  refused(add(first, &config), ncclInvalidUsage, "algorithm");

  config.forceAlgSelection = 0;
  ok(cudaEventCreateWithFlags(&config.launchCompletionEvent, cudaEventDisableTiming));
  const std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> launched{
      config.launchCompletionEvent, &cudaEventDestroy};
  ok(add(first, nullptr));
  ok(add(first, &config));
  CHECK(cudaEventQuery(launched.get()) == cudaErrorNotReady);
  trio.together([&](NcclRank& r) {
    if (r.number == 0) return ncclSuccess;
    ok(add(r, nullptr));
    return add(r, nullptr);
  });
  CHECK(first.read<float>(1)[0] == 30);
  ok(cudaEventQuery(launched.get()));
}

TEST_CASE("buffers and windows are registered once, and bad calls leave the communicator usable") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  trio.join();
  std::array<ncclWindow_t, 3> windows{};
  trio.together([&](NcclRank& r) {
    return ncclCommWindowRegister(r.comm, r.in(), 2 * NcclRank::room,
                                  &windows.at(static_cast<std::size_t>(r.number)),
                                  NCCL_WIN_COLL_SYMMETRIC);
  });
  NcclRank& r = trio.ranks[0];
  void* handle = nullptr;
  ok(ncclCommRegister(r.comm, r.in(), 8, &handle));
  void* buffer = nullptr;
  ok(ncclWinGetUserPtr(r.comm, windows[0], &buffer));
  CHECK(buffer == r.in());
  trio.check_sums({6, 6, 6});
  ok(ncclCommDeregister(r.comm, handle));
  ok(ncclCommWindowDeregister(r.comm, windows[0]));
  refused(ncclCommDeregister(r.comm, handle), ncclInvalidArgument, "not registered");
  refused(ncclCommWindowDeregister(r.comm, windows[1]), ncclInvalidArgument, "not registered");

  float on_host = 0;
  refused(ncclBcast(&on_host, 1, ncclFloat, 0, r.comm, r.stream()), ncclInvalidArgument, "host");
  refused(ncclBcast(r.in(), 1, ncclNumTypes, 0, r.comm, r.stream()), ncclInvalidArgument, "type");
  refused(ncclBcast(r.in(), 1, ncclFloat, 3, r.comm, r.stream()), ncclInvalidArgument, "rank 3");
  refused(ncclBcast(r.in(), SIZE_MAX, ncclFloat, 0, r.comm, r.stream()), ncclInvalidArgument,
          "too large");
  refused(ncclAllReduce(r.in(), r.out(), 1, ncclFloat, ncclNumOps, r.comm, r.stream()),
          ncclInvalidArgument, "not an op");
  trio.check_sums({6, 6, 6});
}

TEST_CASE("CCL_REPRODUCIBLE gives either order") {
  CCL_COMPAT_NEEDS_GPU();
  // In bfloat16, 256 + 1 rounds to 256, and the pairwise order rounds after each fold.
  using Bits = std::vector<std::uint16_t>;
  constexpr std::uint16_t one = 0x3f80;
  constexpr std::uint16_t large = 0x4380;
  const bool pairwise = GENERATE(false, true);
  const ScopedVariable order{"CCL_REPRODUCIBLE", pairwise ? "pairwise" : "1"};
  Trio trio;
  trio.join();
  for (const NcclRank& rank : trio.ranks) rank.write(Bits{rank.number == 0 ? large : one});
  const auto reduced = [&](ncclRedOp_t op) {
    trio.together([&](NcclRank& r) {
      return ncclAllReduce(r.in(), r.out(), 1, ncclBfloat16, op, r.comm, r.stream());
    });
    return trio.ranks[2].read<std::uint16_t>(1)[0];
  };
  // These are 256 or 258, and 85.5 or 86.
  CHECK(reduced(ncclSum) == (pairwise ? large : 0x4381));
  CHECK(reduced(ncclAvg) == (pairwise ? 0x42ab : 0x42ac));
}
