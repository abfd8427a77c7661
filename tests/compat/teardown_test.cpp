#include <array>
#include <bit>
#include <ccl/unique_id.hpp>
#include <chrono>
#include <cstdlib>
#include <future>
#include <iostream>
#include <list>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "../support/process.hpp"
#include "support.hpp"

using namespace ccl::testing;

namespace {

/// Long enough for bad news to arrive, if there were any.
void let_news_spread() { std::this_thread::sleep_for(std::chrono::milliseconds{500}); }

ncclResult_t send_one(const NcclRank& from, int peer) {
  return ncclSend(from.in(), 1, ncclFloat, peer, from.comm, from.stream());
}

ncclResult_t receive_one(const NcclRank& at, int peer) {
  return ncclRecv(at.out(), 1, ncclFloat, peer, at.comm, at.stream());
}

void pass(Trio& trio, int from, int to, float value) {
  trio.ranks[from].write<float>({value});
  trio.together([&](NcclRank& rank) {
    if (rank.number == from) return send_one(rank, to);
    return rank.number == to ? receive_one(rank, from) : ncclSuccess;
  });
  CHECK(trio.ranks[to].read<float>(1)[0] == value);
}

}  // namespace

TEST_CASE("an abort with nothing pending harms only ranks that later need that one") {
  CCL_COMPAT_NEEDS_GPU();
  const char* const by_proxy = GENERATE("0", "1");
  const ScopedVariable without_p2p{"CCL_P2P_DISABLE", by_proxy};
  const ScopedVariable without_shm{"CCL_SHM_DISABLE", by_proxy};
  Trio trio;
  trio.join();
  NcclRank& first = trio.ranks[0];
  NcclRank& leaver = trio.ranks[2];
  trio.check_sums({6, 6, 6});
  pass(trio, 2, 0, 7);
  leaver.write<float>({8});
  ok(send_one(leaver, 0));
  REQUIRE(eventually([&] { return !leaver.is_busy(); }));
  leaver.abort();
  let_news_spread();

  ok(receive_one(first, 2));
  CHECK(first.read<float>(1)[0] == 8);
  pass(trio, 0, 1, 9);
  ok(state_of(first.comm));
  ok(state_of(trio.ranks[1].comm));

  ok(first.add());
  refused(state_after(first.comm, ncclSuccess), ncclRemoteError, "rank 2");
  first.abort();
  trio.ranks[1].abort();
}

TEST_CASE("an abort with a call pending fails later calls, and leaves alone a rank that is done") {
  CCL_COMPAT_NEEDS_GPU();
  Trio trio;
  trio.join();
  trio.check_sums({6, 6, 6});
  ok(trio.ranks[0].add());
  trio.ranks[0].abort();
  CHECK(eventually([&] { return !trio.ranks[0].is_busy(); }));
  let_news_spread();
  ncclResult_t state = ncclInProgress;
  ok(ncclCommGetAsyncError(trio.ranks[2].comm, &state));
  ok(state);
  ok(ncclCommFinalize(trio.ranks[2].comm));
  refused(trio.ranks[1].add(), ncclRemoteError, "rank 0 aborted");
  refused(state_after(trio.ranks[1].comm, ncclSuccess), ncclRemoteError, "rank 0 aborted");
}

TEST_CASE("a failed operation holds its stream until ncclCommAbort, and names the rank") {
  CCL_COMPAT_NEEDS_GPU();
  const CapturedErrors errors;
  Trio trio;
  trio.join();
  NcclRank& first = trio.ranks[0];
  ok(first.add());
  trio.ranks[2].abort();
  CHECK(errors.come_to_say("rank 2"));
  refused(state_after(first.comm, ncclSuccess), ncclRemoteError, "rank 2");
  refused(ncclCommFinalize(first.comm), ncclRemoteError, "rank 2");
  CHECK(first.is_busy());
  first.abort();
  CHECK(eventually([&] { return !first.is_busy(); }));
  trio.ranks[1].abort();
}

TEST_CASE("with CCL_TIMEOUT the late rank and the failure are printed, though nobody asks") {
  CCL_COMPAT_NEEDS_GPU();
  const std::string asked = GENERATE("", "VERSION", "NONE");
  const ScopedVariable level{"NCCL_DEBUG", asked};
  const ScopedVariable timeout{"CCL_TIMEOUT", "4"};
  const CapturedErrors errors;
  Trio trio;
  trio.join();
  ok(receive_one(trio.ranks[0], 2));
  if (asked != "NONE") CHECK(errors.come_to_say("has waited 2 s for rank 2"));
  CHECK(errors.come_to_say("has waited 4 s for rank 2"));
  refused(state_of(trio.ranks[0].comm), ncclRemoteError, "late");
  for (NcclRank& rank : trio.ranks) rank.abort();
}

TEST_CASE("an idle communicator ends while a call on another is pending") {
  CCL_COMPAT_NEEDS_GPU();
  const auto end = GENERATE(&ncclCommAbort, &ncclCommDestroy);
  Trio trio;
  trio.join();
  trio.check_sums({6, 6, 6});
  std::array<ncclComm_t, 3> idle{};
  trio.swap(idle);
  trio.join();
  ok(trio.ranks[0].add());
  std::future<std::array<ncclResult_t, 3>> ended = std::async(
      std::launch::async, [&] { return std::array{end(idle[1]), end(idle[0]), end(idle[2])}; });
  CHECK(ended.wait_for(longest_wait) == std::future_status::ready);
  CHECK(trio.ranks[0].is_busy());
  for (NcclRank& rank : trio.ranks) rank.abort();
  for (const ncclResult_t result : ended.get()) ok(result);
}

TEST_CASE("a rank of the test of windows", "[.][window_rank]") {
  NcclRank own{std::stoi(std::getenv("TEST_RANK"))};
  const auto id = std::bit_cast<ncclUniqueId>(ccl::UniqueId::parse(std::getenv("TEST_ID")));
  ok(ncclCommInitRank(&own.comm, 2, id, own.number));
  ncclWindow_t window = nullptr;
  ok(ncclCommWindowRegister(own.comm, own.in(), 2 * NcclRank::room, &window,
                            NCCL_WIN_COLL_SYMMETRIC));
  own.write<float>({static_cast<float>(own.number + 1)});
  if (own.number == 0) {
    ok(receive_one(own, 1));
    ok(ncclCommWindowDeregister(own.comm, std::exchange(window, nullptr)));
    std::cout << "deregistered\n" << std::flush;
    CHECK(own.read<float>(1)[0] == 2);
  } else {
    std::cin.ignore();
    ok(send_one(own, 0));
  }
  // Large enough for zero copy, which only one rank can still offer.
  ok(ncclAllReduce(own.in(), own.out(), NcclRank::room / sizeof(float), ncclFloat, ncclSum,
                   own.comm, own.stream()));
  CHECK(own.read<float>(1)[0] == 3);
  ok(ncclCommWindowDeregister(own.comm, window));
}

TEST_CASE("one rank deregisters a window while it waits for another") {
  CCL_COMPAT_NEEDS_GPU();
  ncclUniqueId id;
  ok(ncclGetUniqueId(&id));
  std::list<Process> ranks;
  for (const char* number : {"0", "1"}) {
    // Processes that take turns on a GPU have no windows.
    ranks.emplace_back("ccl-compat-tests", std::vector<std::string>{"[window_rank]"},
                       Environment{{"TEST_RANK", number},
                                   {"TEST_ID", std::bit_cast<ccl::UniqueId>(id).to_string()},
                                   {"CCL_TAKE_TURNS", "0"}});
  }
  CHECK(ranks.front().wait_for("deregistered", 2 * longest_wait));
  ranks.back().close_input();
  for (Process& rank : ranks) {
    const std::optional<int> status = rank.wait(longest_wait);
    INFO(rank.output());
    CHECK(status == 0);
  }
}
