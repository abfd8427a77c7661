#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <thread>
#include <utility>

#include "support.hpp"

using namespace ccl::testing;

namespace {

/// Puts the children in their parents' place.
template <class Make>
void replace(Trio& trio, const Make& make) {
  std::array<ncclComm_t, 3> others{};
  trio.together([&](NcclRank& rank) { return make(rank, &others.at(rank.index())); });
  trio.swap(others);
  for (ncclComm_t parent : others) ok(ncclCommAbort(parent));
}

/// Ranks 0 and 1 make a communicator. Returns rank 1's ID for growing it.
ncclUniqueId join_two_and_invite(Trio& trio) {
  ncclUniqueId id;
  ok(ncclGetUniqueId(&id));
  trio.together([&](NcclRank& rank) {
    return rank.number == 2 ? ncclSuccess : ncclCommInitRank(&rank.comm, 2, id, rank.number);
  });
  ok(ncclCommGetUniqueId(trio.ranks[1].comm, &id));
  return id;
}

void start_growing(const NcclRank& rank, int size, const ncclUniqueId& id,
                   std::array<ncclComm_t, 3>& children) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ok(ncclCommGrow(rank.comm, size, rank.number == 0 ? nullptr : &id, rank.number == 2 ? 2 : -1,
                  &children.at(rank.index()), &config));
}

}  // namespace

TEST_CASE("communicators split and shrink") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  trio.join();
  std::array<ncclComm_t, 3> children{};
  const auto child_of = [&](const NcclRank& rank) { return &children.at(rank.index()); };
  SECTION("split") {
    trio.together([&](NcclRank& rank) {
      return ncclCommSplit(rank.comm, rank.number == 0 ? NCCL_SPLIT_NOCOLOR : 5, rank.number,
                           child_of(rank), nullptr);
    });
  }
  SECTION("shrink") {
    const int flags = GENERATE(NCCL_SHRINK_DEFAULT, NCCL_SHRINK_ABORT);
    const ScopedVariable only_for_the_parent{"NCCL_COMM_ID", "no address"};
    int excluded = 0;
    trio.together([&](NcclRank& rank) {
      if (rank.number == excluded) return ncclSuccess;
      return ncclCommShrink(rank.comm, &excluded, 1, child_of(rank), nullptr, flags);
    });
    ok(state_of(trio.ranks[1].comm));
    if (flags == NCCL_SHRINK_DEFAULT) trio.check_sums({6, 6, 6});
    if (flags == NCCL_SHRINK_ABORT) trio.ranks[0].abort();
  }
  for (NcclRank& rank : trio.ranks) ok(ncclCommDestroy(std::exchange(rank.comm, *child_of(rank))));
  trio.check_sums({5, 5});
}

TEST_CASE("a child has the config that it is given, or else its parent's") {
  CCL_COMPAT_NEEDS_GPU();
  const TemporaryDirectory folder;
  const ScopedVariable level{"CCL_DEBUG", "INFO"};
  const ScopedVariable file{"CCL_DEBUG_FILE", folder.path("log")};
  const auto ranks_with = [&](int blocks) {
    return occurrences(folder.read("log"), "up to " + std::to_string(blocks) + " blocks");
  };
  Trio trio;
  trio.join();
  const auto split = [&](ncclConfig_t* config) {
    replace(trio, [&](NcclRank& rank, ncclComm_t* child) {
      return ncclCommSplit(rank.comm, 0, 0, child, config);
    });
    trio.check_sums({6, 6, 6});
  };
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.maxCTAs = 3;
  split(&config);
  CHECK(ranks_with(3) == 3);
  split(nullptr);
  CHECK(ranks_with(3) == 6);
  config.maxCTAs = NCCL_CONFIG_UNDEF_INT;
  split(&config);
  CHECK(ranks_with(3) == 6);

  config.maxCTAs = 5;
  const int flags = GENERATE(NCCL_SHRINK_DEFAULT, NCCL_SHRINK_ABORT);
  replace(trio, [&](NcclRank& rank, ncclComm_t* child) {
    int excluded = 0;
    if (rank.number == excluded) return ncclSuccess;
    return ncclCommShrink(rank.comm, &excluded, 1, child, &config, flags);
  });
  CHECK(ranks_with(5) == 2);
  trio.check_sums({5, 5});
}

TEST_CASE("a communicator that was split off with blocking = 0 splits without waiting") {
  CCL_COMPAT_NEEDS_GPU();
  const ScopedVariable in_case_it_waits{"CCL_TIMEOUT", "15"};
  Trio trio;
  trio.join();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  replace(trio, [&](NcclRank& rank, ncclComm_t* child) {
    return ncclCommSplit(rank.comm, 0, 0, child, &config);
  });
  std::array<ncclComm_t, 3> others{};
  for (const NcclRank& rank : trio.ranks) {
    if (rank.number > 0) {
      CHECK(state_of(trio.ranks[0].comm) == ncclInProgress);
      CHECK(state_of(others[0]) == ncclInProgress);
    }
    const int color = rank.number == 1 ? NCCL_SPLIT_NOCOLOR : 0;
    ok(ncclCommSplit(rank.comm, color, 0, &others.at(rank.index()), nullptr));
  }
  trio.swap(others);
  trio.check_sums({4, 4});
  for (ncclComm_t parent : others) ok(state_after(parent, ncclInProgress));
  for (ncclComm_t parent : others) ok(ncclCommDestroy(parent));
}

TEST_CASE("a communicator grows by a rank") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  const ncclUniqueId id = join_two_and_invite(trio);
  // NCCL's header has the rank that made the ID pass it, and NCCL's example does not.
  const int first_with_id = GENERATE(1, 2);
  replace(trio, [&](NcclRank& rank, ncclComm_t* child) {
    return ncclCommGrow(rank.comm, 3, rank.number < first_with_id ? nullptr : &id,
                        rank.number == 2 ? 2 : -1, child, nullptr);
  });
  trio.check_sums({6, 6, 6});
}

TEST_CASE("an ID that is passed to a grow counts, and not one that another rank has left unused") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  const ncclUniqueId id = join_two_and_invite(trio);
  ncclUniqueId unused;
  ok(ncclCommGetUniqueId(trio.ranks[0].comm, &unused));
  replace(trio, [&](NcclRank& rank, ncclComm_t* child) {
    return ncclCommGrow(rank.comm, 3, rank.number == 0 ? nullptr : &id, rank.number == 2 ? 2 : -1,
                        child, nullptr);
  });
  trio.check_sums({6, 6, 6});
}

TEST_CASE("a grow that a newcomer spoils fails on all members, and leaves them their parent") {
  CCL_COMPAT_NEEDS_GPU();
  const ScopedVariable in_case_it_waits{"CCL_TIMEOUT", "60"};
  Trio trio;
  const ncclUniqueId id = join_two_and_invite(trio);
  std::array<ncclComm_t, 3> children{};
  for (const int rank : {0, 1}) start_growing(trio.ranks[rank], 3, id, children);
  CHECK(state_of(children[0]) == ncclInProgress);
  ncclResult_t expected = ncclRemoteError;
  SECTION("it never comes, and one member aborts") {
    ok(ncclCommAbort(std::exchange(children[0], nullptr)));
  }
  SECTION("it has other settings") {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.maxCTAs = 3;
    expected = ncclInvalidUsage;
    refused(ncclCommGrow(nullptr, 3, &id, 2, &children[2], &config), expected, "CCL_MAX_CTAS");
    CHECK(state_after(children[0], ncclInProgress) == expected);
  }
  CHECK(state_after(children[1], ncclInProgress) == expected);
  for (ncclComm_t child : children) ok(ncclCommAbort(child));
  for (const int rank : {0, 1}) ok(state_after(trio.ranks[rank].comm, ncclInProgress));
  trio.check_sums({3, 3});
}

TEST_CASE("a grow that loses a member fails on all ranks, and the rest can shrink") {
  CCL_COMPAT_NEEDS_GPU();
  const ScopedVariable in_case_it_waits{"CCL_TIMEOUT", "60"};
  Trio trio;
  const ncclUniqueId id = join_two_and_invite(trio);
  std::array<ncclComm_t, 3> children{};
  // The fourth rank never comes.
  for (const int rank : {1, 2}) start_growing(trio.ranks[rank], 4, id, children);
  if (GENERATE(false, true)) {
    start_growing(trio.ranks[0], 4, id, children);
    std::this_thread::sleep_for(std::chrono::milliseconds{200});
  }
  trio.ranks[0].abort();
  CHECK(state_after(children[1], ncclInProgress) == ncclRemoteError);
  CHECK(state_after(children[2], ncclInProgress) == ncclRemoteError);
  for (ncclComm_t child : children) ok(ncclCommAbort(child));
  replace(trio, [](NcclRank& rank, ncclComm_t* child) {
    int excluded = 0;
    if (rank.comm == nullptr) return ncclSuccess;
    return ncclCommShrink(rank.comm, &excluded, 1, child, nullptr, NCCL_SHRINK_ABORT);
  });
  trio.check_sums({2});
}

TEST_CASE("revoking ends what is pending, and the communicator can still be shrunk") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  trio.join();
  NcclRank& first = trio.ranks[0];
  if (GENERATE(false, true)) ok(first.add());
  for (const NcclRank& rank : trio.ranks) ok(ncclCommRevoke(rank.comm, NCCL_REVOKE_DEFAULT));
  CHECK(eventually([&] { return !first.is_busy(); }));
  ok(state_of(first.comm));
  refused(first.add(), ncclInvalidUsage, "revoked");
  replace(trio, [](NcclRank& rank, ncclComm_t* child) {
    int excluded = 2;
    if (rank.number == excluded) return ncclSuccess;
    return ncclCommShrink(rank.comm, &excluded, 1, child, nullptr, NCCL_SHRINK_DEFAULT);
  });
  trio.check_sums({3, 3});
}

TEST_CASE("a suspended communicator has given its memory back, and works again after resuming") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  trio.join();
  trio.check_sums({6, 6, 6});
  ncclComm_t first = trio.ranks[0].comm;
  const auto statistic = [&](ncclCommMemStat_t which) {
    std::uint64_t value = 0;
    ok(ncclCommMemStats(first, which, &value));
    return value;
  };
  const auto free_memory = [] {
    std::size_t free = 0;
    std::size_t total = 0;
    ok(cudaMemGetInfo(&free, &total));
    return free;
  };
  const std::uint64_t releasable = statistic(ncclStatGpuMemSuspend);
  CHECK(releasable > 0);
  CHECK(statistic(ncclStatGpuMemTotal) == releasable + statistic(ncclStatGpuMemPersist));
  refused(ncclCommResume(first), ncclInvalidUsage, "not suspended");

  const std::size_t before = free_memory();
  trio.together([](NcclRank& rank) { return ncclCommSuspend(rank.comm, NCCL_SUSPEND_MEM); });
  CHECK(free_memory() >= before + 3 * releasable);
  CHECK(statistic(ncclStatGpuMemSuspended) == 1);
  refused(trio.ranks[0].add(), ncclInvalidUsage, "call ncclCommResume");
  refused(ncclCommSuspend(first, NCCL_SUSPEND_MEM), ncclInvalidUsage, "suspended already");

  trio.together([](NcclRank& rank) { return ncclCommResume(rank.comm); });
  CHECK(statistic(ncclStatGpuMemSuspended) == 0);
  trio.check_sums({6, 6, 6});
}
