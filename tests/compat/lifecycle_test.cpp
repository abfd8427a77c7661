#include <algorithm>
#include <array>
#include <ccl/detail/util/deadline.hpp>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <set>
#include <string>

#include "../../compat/options.hpp"
#include "../support/status_tool.hpp"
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
  ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  ok(ncclSetEncryption(&encryption));
  encryption.mode = NCCL_ENCRYPTION_MODE_PSK;
  refused(ncclSetEncryption(&encryption), ncclInvalidUsage, "does not encrypt");
  ok(ncclGroupStart());
  refused(ncclSignal(0, 0, 0, 0, nullptr, nullptr), ncclInvalidUsage, "one-sided");
  refused(ncclGroupEnd(), ncclInvalidUsage, "one-sided");
}

TEST_CASE("a refusal leaves nothing in the outputs") {
  std::uint64_t bytes = 1;
  refused(ncclCommMemStats(nullptr, ncclStatGpuMemTotal, &bytes), ncclInvalidArgument, "null");
  CHECK(bytes == 0);
  void* pointer = &bytes;
  refused(ncclGetPeerDevicePointer(nullptr, 0, 0, &pointer), ncclInvalidUsage, "device code");
  CHECK(pointer == nullptr);
  const char* value = "stale";
  int length = 5;
  refused(ncclParamGetParameter("NCCL_DEBUG", &value, &length), ncclInvalidUsage, "parameters");
  CHECK((value == nullptr && length == 0));
  CHECK(ncclTeamWorld(nullptr).nRanks == 0);
  CHECK(ncclTeamRankToWorld(nullptr, {}, 0) == -1);
}

TEST_CASE("an error is printed once, whatever the settings") {
  const ScopedVariable quiet{"CCL_DEBUG", "NONE"};
  const CapturedErrors errors;
  ncclComm_t comm = nullptr;
  for (int attempt = 0; attempt < 3; ++attempt)
    CHECK(ncclCommInitRank(&comm, 17, {}, 19) == ncclInvalidArgument);
  CHECK(errors.text() == "ccl: ncclCommInitRank: there is no rank 19 among 17\n");
}

TEST_CASE("a config is read as far as its size says") {
  struct Newer {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    std::array<int, 64> more{};
  } newer;
  newer.config.maxCTAs = -7;
  const auto complaint = [&](std::size_t size) {
    newer.config.size = size;
    ncclComm_t comm = nullptr;
    CHECK(ncclCommInitRankConfig(&comm, 1, {}, 0, &newer.config) != ncclSuccess);
    return std::string{ncclGetLastError(nullptr)};
  };
  CHECK(occurrences(complaint(sizeof newer), "maxCTAs is -7") == 1);
  CHECK(occurrences(complaint(offsetof(ncclConfig_t, netName)), "maxCTAs is -7") == 1);
  CHECK(occurrences(complaint(offsetof(ncclConfig_t, cgaClusterSize)), "maxCTAs") == 0);
  CHECK(occurrences(complaint(0), "NCCL_CONFIG_INITIALIZER") == 1);
}

TEST_CASE("a config names the network unless NCCL_NET does, and gives its traffic class") {
  ncclConfig_t given = NCCL_CONFIG_INITIALIZER;
  const auto resolved = [&](const std::optional<std::string>& net) {
    const ScopedVariable variable{"NCCL_NET", net};
    ccl::Config config;
    compat::choose_network(given, config);
    return ccl::detail::resolve_settings(config);
  };
  CHECK_FALSE((resolved({})->net || resolved({})->traffic_class));
  given.netName = "socket";
  given.trafficClass = 106;
  CHECK(resolved({})->net == "Socket");
  CHECK(resolved("IB")->net == "IB");
  CHECK(resolved({})->traffic_class == 106);
  given.trafficClass = 256;
  CHECK_FALSE(resolved({}));
}

TEST_CASE("there is no timeout unless CCL_TIMEOUT gives one") {
  using namespace std::chrono_literals;
  const auto timeout_with = [](const std::optional<std::string>& value) {
    const ScopedVariable variable{"CCL_TIMEOUT", value};
    return ccl::detail::timeout_of(*ccl::detail::resolve_settings(compat::default_config()));
  };
  CHECK(timeout_with(std::nullopt) == 0ms);
  CHECK(timeout_with("90") == 90s);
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

TEST_CASE("properties deny what ccl lacks, and stay within a client's structure") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  trio.join();
  std::set<std::uint64_t> hashes;
  for (const NcclRank& rank : trio.ranks) {
    ncclCommProperties_t facts = NCCL_COMM_PROPERTIES_INITIALIZER;
    facts.deviceApiSupport = facts.hostRmaSupport = facts.cftSupport = true;
    facts.ginType = facts.railedGinType = 2;
    facts.size = offsetof(ncclCommProperties_t, cftSupport);
    ok(ncclCommQueryProperties(rank.comm, &facts));
    CHECK((facts.rank == rank.number && facts.nRanks == 3 && facts.cudaDev == 0));
    CHECK((!facts.deviceApiSupport && !facts.hostRmaSupport));
    CHECK((facts.ginType == 0 && facts.railedGinType == 0));
    CHECK(facts.cftSupport);
    hashes.insert(facts.commHash);
    CHECK(ncclTeamWorld(rank.comm).rank == rank.number);
    CHECK(ncclTeamRankToWorld(rank.comm, ncclTeamLsa(rank.comm), 0) == rank.number);
  }
  CHECK(hashes.size() == 1);
}

TEST_CASE("ccl-status names the rank that has not made its call") {
  CCL_COMPAT_NEEDS_GPU();
  if (status_tool().empty()) CCL_SKIP("ccl-status has not been built");
  Trio trio;
  trio.join();
  trio.check_sums({6, 6, 6});
  ok(trio.ranks[0].add());
  ok(trio.ranks[1].add());
  CHECK_NOTHROW(expect_status({R"("size":3,"culprit":2)", "all_reduce(1 x float32, sum)"}));
  ok(trio.ranks[2].add());
  trio.check_sums({6, 6, 6});
}
