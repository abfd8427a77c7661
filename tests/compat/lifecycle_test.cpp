#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <set>
#include <utility>

#include "support.hpp"

using namespace ccl::testing;

TEST_CASE("the C interface has NCCL's values and layouts") {
  int version = 0;
  ok(ncclGetVersion(&version));
  CHECK(version == NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH));
  CHECK(sizeof(ncclUniqueId) == 128);
  CHECK((ncclInvalidArgument == 4 && ncclInProgress == 7 && ncclAvg == 4));
  CHECK((ncclHalf == 6 && ncclBfloat16 == 9 && ncclFloat8e5m2 == 11));
  CHECK((offsetof(ncclConfig_t, maxCTAs) == 28 && offsetof(ncclConfig_t, commName) == 48));
  std::set<std::string> meanings;
  for (int code = 0; code <= ncclNumResults; ++code)
    meanings.insert(ncclGetErrorString(static_cast<ncclResult_t>(code)));
  CHECK(meanings.size() == ncclNumResults + 1);
}

TEST_CASE("IDs differ") {
  std::array<ncclUniqueId, 2> ids{};
  for (ncclUniqueId& id : ids) ok(ncclGetUniqueId(&id));
  CHECK(std::memcmp(ids[0].internal, ids[1].internal, sizeof ids[0].internal) != 0);
}

TEST_CASE("bad arguments are refused with their cause") {
  ncclComm_t comm = nullptr;
  ncclConfig_t config{};
  int number = 0;
  refused(ncclGetUniqueId(nullptr), ncclInvalidArgument, "ncclGetUniqueId: id is null");
  refused(ncclCommInitRank(&comm, 2, {}, 2), ncclInvalidArgument, "no rank 2 among 2");
  refused(ncclCommInitRankConfig(&comm, 1, {}, 0, &config), ncclInvalidArgument, "INITIALIZER");
  refused(ncclCommInitAll(&comm, 0, nullptr), ncclInvalidArgument, "0 devices");
  refused(ncclCommCount(nullptr, &number), ncclInvalidArgument, "is null");
  refused(ncclCommDestroy(reinterpret_cast<ncclComm_t>(&number)), ncclInvalidArgument,
          "never made");
  ok(ncclCommDestroy(nullptr));
  ok(ncclCommAbort(nullptr));
}

TEST_CASE("what is not offered says so") {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  ok(ncclGroupStart());
  refused(ncclGroupSimulateEnd(&info), ncclInvalidUsage, "does not simulate");
  refused(ncclGroupEnd(), ncclInvalidUsage, "no group");
  refused(ncclDevCommCreate(nullptr, nullptr, nullptr), ncclInvalidUsage, "device code");
  refused(ncclDevCommDestroy(nullptr, nullptr), ncclInvalidUsage, "device code");
}

TEST_CASE("a bad call fails the outermost group, and not the next") {
  ok(ncclGroupStart());
  ok(ncclGroupStart());
  refused(ncclSend(nullptr, 0, ncclInt8, 0, nullptr, nullptr), ncclInvalidArgument, "ncclSend");
  ok(ncclGroupEnd());
  refused(ncclGroupEnd(), ncclInvalidArgument, "is null");
  ok(ncclGroupStart());
  ok(ncclGroupEnd());
}

TEST_CASE("every way to make communicators gives working ones") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  std::array<ncclUniqueId, 2> ids{};
  for (ncclUniqueId& id : ids) ok(ncclGetUniqueId(&id));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  SECTION("in a group") { trio.join(); }
  SECTION("all at once") {
    std::array<ncclComm_t, 3> comms{};
    ok(ncclCommInitAll(comms.data(), 3, std::array{0, 0, 0}.data()));
    for (NcclRank& rank : trio.ranks) rank.comm = comms[static_cast<std::size_t>(rank.number)];
  }
  SECTION("with several IDs") {
    config.maxCTAs = 2;
    trio.together([&](NcclRank& rank) {
      return ncclCommInitRankScalable(&rank.comm, 3, rank.number, 2, ids.data(), &config);
    });
  }
  SECTION("without blocking") {
    config.blocking = 0;
    for (NcclRank& rank : trio.ranks) {
      if (rank.number > 0) CHECK(state_of(trio.ranks[0].comm) == ncclInProgress);
      REQUIRE(ncclCommInitRankConfig(&rank.comm, 3, ids[0], rank.number, &config) ==
              ncclInProgress);
    }
    for (const NcclRank& rank : trio.ranks) ok(state_after(rank.comm, ncclInProgress));
  }
  for (const NcclRank& rank : trio.ranks) {
    std::array facts{-1, -1, -1};
    ok(ncclCommCount(rank.comm, &facts.at(0)));
    ok(ncclCommUserRank(rank.comm, &facts.at(1)));
    ok(ncclCommCuDevice(rank.comm, &facts.at(2)));
    CHECK(facts == std::array{3, rank.number, 0});
  }
  trio.check_sums({6, 6, 6});
  trio.together([](NcclRank& rank) { return ncclCommFinalize(rank.comm); });
}

TEST_CASE("joining that fails leaves no handle, or one that tells why") {
  CCL_COMPAT_NEEDS_GPU();
  ncclComm_t comm = nullptr;
  CHECK(ncclCommInitRank(&comm, 2, {}, 0) == ncclInvalidArgument);
  CHECK(comm == nullptr);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  REQUIRE(ncclCommInitRankConfig(&comm, 2, {}, 0, &config) == ncclInProgress);
  CHECK(state_after(comm, ncclInProgress) == ncclInvalidArgument);
  ok(ncclCommAbort(comm));
  refused(ncclCommAbort(comm), ncclInvalidArgument, "destroyed");
  ok(ncclGroupStart());
  ok(ncclCommInitRankConfig(&comm, 2, {}, 0, &config));
  CHECK(ncclGroupSimulateEnd(nullptr) == ncclInvalidUsage);
  CHECK(comm == nullptr);
}

TEST_CASE("communicators split and shrink") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  trio.join();
  std::array<ncclComm_t, 3> children{};
  const auto child_of = [&](const NcclRank& rank) {
    return &children.at(static_cast<std::size_t>(rank.number));
  };
  SECTION("split") {
    trio.together([&](NcclRank& rank) {
      return ncclCommSplit(rank.comm, rank.number == 0 ? NCCL_SPLIT_NOCOLOR : 5, rank.number,
                           child_of(rank), nullptr);
    });
  }
  SECTION("shrink") {
    const int flags = GENERATE(NCCL_SHRINK_DEFAULT, NCCL_SHRINK_ABORT);
    int excluded = 0;
    trio.together([&](NcclRank& rank) {
      if (rank.number == excluded) return ncclSuccess;
      return ncclCommShrink(rank.comm, &excluded, 1, child_of(rank), nullptr, flags);
    });
    if (flags == NCCL_SHRINK_DEFAULT) trio.check_sums({6, 6, 6});
  }
  for (NcclRank& rank : trio.ranks) ok(ncclCommDestroy(std::exchange(rank.comm, *child_of(rank))));
  trio.check_sums({5, 5});
}

TEST_CASE("a failed operation holds its stream until ncclCommAbort, and names the rank") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  trio.join();
  NcclRank& first = trio.ranks[0];
  ok(ncclAllReduce(first.in(), first.out(), 1000, ncclFloat, ncclSum, first.comm, first.stream()));
  ok(ncclCommAbort(std::exchange(trio.ranks[2].comm, nullptr)));
  refused(state_after(first.comm, ncclSuccess), ncclRemoteError, "rank 2");
  std::this_thread::sleep_for(std::chrono::milliseconds{200});
  CHECK(cudaStreamQuery(first.stream()) == cudaErrorNotReady);
  ok(ncclCommAbort(std::exchange(first.comm, nullptr)));
  ok(cudaStreamSynchronize(first.stream()));
}
