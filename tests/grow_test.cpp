#include <ccl/ccl.hpp>
#include <chrono>
#include <functional>
#include <future>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "support/catch.hpp"
#include "support/findings.hpp"
#include "support/ids.hpp"
#include "support/internals.hpp"
#include "support/own_resources.hpp"
#include "support/pausing.hpp"
#include "support/sockets.hpp"
#include "workers/checked_calls.hpp"

namespace {

using ccl::Errc;
using namespace ccl::testing;
using namespace std::chrono_literals;
using Comm = ccl::Communicator<>;

template <class Body>
auto in_background(Body body) {
  return std::async(std::launch::async, std::move(body));
}

template <class Transport>
void await_newcomers(ccl::Communicator<Transport>& comm, int count) {
  while (comm.waiting() < count) std::this_thread::sleep_for(1ms);
}

/// Grows until there are `size` ranks, and checks that they work together.
void grow_to(Comm& comm, int size) {
  while (comm.size() < size) {
    await_newcomers(comm, 1);
    comm = comm.grow();
  }
  check_sum(comm, 1001);
}

}  // namespace

TEST_CASE("newcomers follow the members, whichever member has invited them") {
  const int members = GENERATE(1, 3);
  check_on_ranks(members, [&](Comm& comm, Findings& expect) {
    expect(comm.waiting() == 0);
    expect(comm.grow().size() == members);
    const ccl::UniqueId id = comm.invite();
    expect(comm.invite() == id);
    auto newcomer = in_background([&] {
      Comm joined = Comm::join(id);
      check_sum(joined, 20'011);
      check_split(joined);
      return joined.rank();
    });
    await_newcomers(comm, members);
    expect(comm.waiting() == members);
    Comm grown = comm.grow();
    expect(grown.rank() == comm.rank() && grown.size() == 2 * members);
    check_sum(grown, 20'011);
    check_split(grown);
    expect(newcomer.get() == members + comm.rank());
    check_sum(comm, 1);
  });
}

TEST_CASE("an invitation is good through shrinks and grows, and leaves nothing behind") {
  const int descriptors = Resources::now().descriptors;
  std::vector<std::future<void>> newcomers;
  check_on_ranks(3, [&](Comm& comm, Findings& expect) {
    const ccl::UniqueId id = comm.rank() == 2 ? comm.invite() : ccl::UniqueId{};
    comm.abort();
    if (comm.rank() == 0) return;
    comm = comm.shrink({0});
    for (const int size : {3, 4}) {
      if (id) {
        newcomers.push_back(in_background([id, size] {
          Comm joined = Comm::join(id);
          for (int next = size; next <= 4; ++next) grow_to(joined, next);
          joined.barrier();
        }));
      }
      grow_to(comm, size);
      expect(comm.size() == size);
    }
    comm.barrier();
  });
  for (auto& newcomer : newcomers) newcomer.get();
  CHECK(Resources::now().descriptors == descriptors);
}

TEST_CASE("a newcomer that cannot be let in is told why, and the job does not notice it") {
  ccl::UniqueId id;
  {
    Comm comm{ccl::UniqueId::generate(), 0, 1};
    id = comm.invite();
    CHECK(throws([&] { Comm::join(id, {.reproducible = true}); }, Errc::mismatch,
                 {"the job has CCL_REPRODUCIBLE=0, but this newcomer has CCL_REPRODUCIBLE=1"}));
    CHECK(throws([&] { ccl::Communicator<ccl::Tcp>::join(id); }, Errc::mismatch, {"the stack"}));
    CHECK(throws([&] { Comm::join(id, {.socket_ifname = "=absent"}); }, Errc::invalid_argument,
                 {"CCL_SOCKET_IFNAME"}));
    ccl::detail::RootContact stranger = contact_in(id);
    ++stranger.token[0];
    CHECK(throws([&] { Comm::join(id_of(stranger)); }, Errc::mismatch, {"another job"}));
    CHECK(comm.waiting() == 0);
    CHECK(throws([&] { Comm::join(id, {.timeout = 300ms}); }, Errc::timeout,
                 {"did not let this newcomer in within 300 ms"}));
    CHECK(comm.grow().size() == 1);
  }
  CHECK(throws([&] { Comm::join(id); }, Errc::peer_lost, {"has left its job"}));
}

TEST_CASE("the calls for growing refuse wrong arguments") {
  const auto refuses = [](const std::function<void()>& call, const char* cause) {
    return throws(call, Errc::invalid_argument, {cause, "grow_test.cpp"});
  };
  const ccl::UniqueId first = ccl::UniqueId::generate();
  CHECK(refuses([&] { Comm::join(first); }, "get one from invite()"));
  Comm comm{first, 0, 1};
  CHECK(refuses([] { Comm::join(); }, "CCL_COMM_ID is not set"));
  CHECK(refuses([] { Comm::join(ccl::UniqueId{}); }, "the ID is empty"));
  CHECK(refuses([&] { Comm{comm.invite(), 0, 1}; }, "pass it to Communicator::join"));
  CHECK(refuses([&] { ccl::group([&] { (void)comm.waiting(); }); }, "inside a group"));
  CHECK(refuses([] { (void)Comm{}.invite(); }, "empty"));
  CHECK(refuses([] { (void)Comm{}.waiting(); }, "empty"));
  CHECK(refuses([] { (void)Comm{}.grow(); }, "empty"));
  Comm grown;
  ccl::group([&] { grown = comm.grow(); });
  CHECK(grown.size() == 1);
}

TEST_CASE("waiting and grow match no other call") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    expect(throws([&] { (void)(comm.rank() == 0 ? comm.waiting() : comm.all_reduce(0, ccl::sum)); },
                  Errc::mismatch, {"waiting() at", "all_reduce(1 x int32", "grow_test.cpp"}));
    comm = comm.shrink();
    expect(throws([&] { comm.rank() == 0 ? (void)comm.grow() : (void)comm.split(0, 0); },
                  Errc::mismatch, {"grow() at"}));
  });
}

TEST_CASE("a newcomer that no transport reaches is left out, and the others get in") {
  using Local = ccl::Communicator<ccl::Shm>;
  std::future<bool> distant;
  std::future<int> near;
  check_on_ranks<ccl::Shm>(2,
                           [&](Local& comm, Findings& expect) {
                             const ccl::UniqueId id = comm.invite();
                             if (comm.rank() == 0) {
                               distant = in_background([id] {
                                 return throws([&] { Local::join(id, {.hostid = "elsewhere"}); },
                                               Errc::invalid_argument,
                                               {"has gone on without", "cannot join"});
                               });
                             } else {
                               near = in_background([id] {
                                 Local joined = Local::join(id);
                                 while (joined.waiting() > 0) joined = joined.grow();
                                 return joined.all_reduce(1, ccl::sum);
                               });
                             }
                             await_newcomers(comm, 2);
                             while (comm.waiting() > 0) comm = comm.grow();
                             expect(comm.all_reduce(1, ccl::sum) == 3);
                           },
                           {.debug = ccl::LogLevel::none});
  CHECK(distant.get());
  CHECK(near.get() == 3);
}

TEST_CASE("a pause in a grow costs only a newcomer that has paused, whatever the timeouts") {
  using Slow = ccl::Communicator<Pausing>;
  const bool newcomer_pauses = GENERATE(true, false);
  std::promise<void> over;
  std::future<std::optional<Errc>> newcomer;
  const auto join = [&](const ccl::UniqueId& id) {
    // It opens its transport once on trial.
    Pausing::on_open = [&, opened = 0]() mutable {
      if (newcomer_pauses && ++opened == 2) over.get_future().wait_for(20s);
    };
    return code_thrown_by([&] { Slow::join(id, {.debug = ccl::LogLevel::none}).barrier(); });
  };
  const auto member = [&](Slow& comm, Findings& expect) {
    if (comm.rank() == 0) newcomer = std::async(std::launch::async, join, comm.invite());
    await_newcomers(comm, 1);
    if (comm.rank() == 1) comm.set_timeout(1400ms);
    if (comm.rank() == 0 && !newcomer_pauses)
      Pausing::on_reach = [] { std::this_thread::sleep_for(2s); };
    comm = comm.grow();
    expect(comm.size() == (newcomer_pauses ? 2 : 3));
    comm.barrier();
  };
  CHECK_NOTHROW(check_on_ranks<Pausing>(2, member, {.debug = ccl::LogLevel::none}));
  over.set_value();
  CHECK(newcomer.get() == (newcomer_pauses ? std::optional{Errc::timeout} : std::nullopt));
}

TEST_CASE("a job that replaces a live rank again and again holds a bounded number of things") {
  Comm comm{ccl::UniqueId::generate(), 0, 1, {.debug = ccl::LogLevel::none}};
  const auto replace = [&](int times) {
    for (int time = 0; time < times; ++time) {
      auto newcomer = in_background(
          [id = comm.invite()] { return Comm::join(id, {.debug = ccl::LogLevel::none}); });
      await_newcomers(comm, 1);
      comm = comm.grow();
      const Comm left_out = newcomer.get();
      comm.abort();
      comm = comm.shrink({1});
    }
    return Resources::now().descriptors;
  };
  const int at_the_start = replace(1);
  const int at_the_limit = replace(9);
  CHECK(replace(6) - at_the_limit < (at_the_limit - at_the_start) / 3);
}

TEST_CASE("a newcomer to a split never takes the job's CCL_COMM_ID") {
  const ReservedPort port;
  ccl::Config config{.comm_id = port.address().to_string(), .timeout = 120s};
  Comm whole{ccl::UniqueId::generate(config), 0, 1, config};
  Comm part = whole.split(0, 0);
  auto newcomer = in_background([&config, id = part.invite()] { return Comm::join(id, config); });
  await_newcomers(part, 1);
  part = part.grow();
  Comm joined = newcomer.get();
  part.abort();
  part = {};
  joined = joined.shrink();
  CHECK(joined.waiting() == 0);
  config.timeout = 500ms;
  CHECK(throws([&] { Comm::join(config); }, Errc::timeout, {"refused"}));
}

TEST_CASE("a job takes newcomers at CCL_COMM_ID, with or without its first rank") {
  const ReservedPort port;
  const ccl::Config config{
      .comm_id = port.address().to_string(), .secret = "ours", .timeout = 120s};
  const auto replacement = [&] {
    Comm comm = Comm::join(config);
    check_sum(comm, 1001);
    return comm.rank();
  };
  const auto member = [&](int rank) {
    Comm comm{ccl::UniqueId::generate(config), rank, 3, config};
    (void)comm.waiting();
    Comm second{ccl::UniqueId::generate(config), rank, 3, config};
    second.barrier();
    ccl::Config other = config;
    other.secret = "theirs";
    if (rank == 0) return throws([&] { Comm::join(other); }, Errc::mismatch, {"CCL_SECRET"});
    const bool has_failed = throws([&] { comm.barrier(); }, Errc::peer_lost, {"rank 0"});
    comm = comm.shrink();
    grow_to(comm, 3);
    return has_failed;
  };
  std::vector<std::future<bool>> members;
  for (const int rank : {0, 1, 2}) members.push_back(in_background([=] { return member(rank); }));
  CHECK(members[0].get());
  CHECK(replacement() == 2);
  CHECK(members[1].get());
  CHECK(members[2].get());
}

TEST_CASE("whenever a failure strikes a grow, the members end up in one communicator") {
  constexpr int members = 3;
  std::mt19937 random{1};
  for (int round = 0; round < 16; ++round) {
    // The parent's collectives 1 and 2 count the newcomers, 3 and 4 exchange, 5 votes, 6 commits.
    const int aborter = static_cast<int>(random() % members);
    const auto calls = static_cast<std::uint32_t>(round < 7 ? round : round % 4 == 0 ? 5 : 6);
    CAPTURE(round, aborter, calls);
    std::future<int> newcomer;
    const auto heal = [](Comm& comm) {
      while (true) {
        try {
          grow_to(comm, members + 1);
          return comm.all_reduce(1, ccl::sum);
        } catch (const ccl::Error&) {
          comm = comm.shrink();
        }
      }
    };
    check_on_ranks(members, [&](Comm& comm, Findings& expect) {
      if (comm.rank() == 1) {
        newcomer = in_background([&heal, id = comm.invite()] {
          Comm joined = Comm::join(id);
          return heal(joined);
        });
      }
      await_newcomers(comm, 1);
      const int rank = comm.rank();
      const auto& journal = core_of(comm).membership.diagnosis.journals();
      const auto latest = [&] { return journal.find(ccl::detail::Activity::host)->call.sequence; };
      std::jthread striker{[&, moment = latest() + calls](const std::stop_token& stop) {
        while (rank == aborter && latest() < moment && !stop.stop_requested())
          std::this_thread::yield();
        if (rank != aborter) return;
        // The others hear of this only from its next call, so they may well finish the grow.
        if (round >= 7) core_of(comm).control().health().record({Errc::aborted, "on purpose"});
        round < 7 ? comm.abort() : core_of(comm).control().doorbell().ring();
      }};
      Comm grown;
      const bool threw = code_thrown_by([&] { grown = comm.grow(); }).has_value();
      striker = {};
      // Half of the ranks that have grown keep the parent, and so must answer for it.
      Comm parent = std::exchange(comm, threw ? comm.shrink() : std::move(grown));
      if (threw || round % 2 == 0) parent = {};
      expect(heal(comm) == members + 1 && comm.rank() == rank);
    });
    CHECK(newcomer.get() == members + 1);
  }
}

TEST_CASE("a shrink decides a grow that the members have left at different steps") {
  // Each rank has joined, accepted or committed. Neighbouring steps are all that can occur
  // together.
  const std::string steps = GENERATE("jjj", "jja", "ajj", "aaa", "aac", "caa", "cca");
  const bool keeps_parent = GENERATE(false, true);
  CAPTURE(steps, keeps_parent);
  check_on_ranks(3, [&](Comm& parent, Findings& expect) {
    const char step = steps.at(static_cast<std::size_t>(parent.rank()));
    Comm grown = parent.grow();
    ccl::detail::Core& core = core_of(parent);
    if (step != 'j') core.membership.recovery.accept_grow();
    if (step == 'c') core.membership.recovery.commit_grow();
    parent.barrier();
    (void)code_thrown_by([&] { grown.barrier(); });
    grown.abort();
    parent.abort();
    if (step != 'c') core.grown = std::move(*ccl::detail::CommunicatorAccess::any(grown).handle);
    if (step == 'c' && !keeps_parent) parent = {};
    expect((step == 'c' ? grown : parent).shrink().all_reduce(1, ccl::sum) == 3);
  });
}

TEST_CASE("a member that stops in the last step of a grow costs the job no other") {
  using Stopping = ccl::Communicator<Interrupted>;
  std::promise<void> over;
  const auto member = [&](Stopping& comm, Findings& expect) {
    comm.barrier();
    if (comm.rank() == 2) {
      // Its sixth collective is the commit, which only rank 0 then completes.
      Interrupted::on_post = [&, posts = 0](int peer) mutable {
        if (peer == 1 && ++posts == 6) over.get_future().wait_for(60s);
      };
      expect(code_thrown_by([&] { comm.grow().barrier(); }).has_value());
      return;
    }
    // It must not wait this long, since rank 0 does not.
    if (comm.rank() == 1) comm.set_timeout(120s);
    const bool threw = code_thrown_by([&] { comm = comm.grow(); }).has_value();
    expect(threw == (comm.rank() == 1));
    expect(comm.shrink().all_reduce(1, ccl::sum) == 2);
    if (comm.rank() == 1) over.set_value();
  };
  check_on_ranks<Interrupted>(
      3, member, {.timeout = 3s, .debug = ccl::LogLevel::none, .algo = ccl::Algorithm::direct});
}
