#include <array>
#include <barrier>
#include <ccl/ccl.hpp>
#include <cstring>
#include <functional>
#include <new>
#include <source_location>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "support/catch.hpp"
#include "support/own_resources.hpp"
#include "support/sockets.hpp"

namespace {

using namespace ccl::testing;
using namespace std::chrono_literals;
using Comm = ccl::Communicator<>;
using Outcomes = std::vector<std::string>;

const ccl::Config patient{.timeout = 60s};

/// What each thread returned, or the text of its error.
Outcomes on_threads(int count, const std::function<std::string(int)>& body) {
  Outcomes outcomes(static_cast<std::size_t>(count));
  std::vector<std::jthread> threads;
  threads.reserve(outcomes.size());
  for (int index = 0; index < count; ++index) {
    threads.emplace_back([&, index] {
      std::string& outcome = outcomes[static_cast<std::size_t>(index)];
      try {
        outcome = body(index);
      } catch (const ccl::Error& error) {
        outcome = error.what();
      }
    });
  }
  threads.clear();
  return outcomes;
}

std::string total(Comm comm, int own) { return std::to_string(comm.all_reduce(own, ccl::sum)); }

/// The least that the concept asks for.
class BoardBootstrap {
 public:
  struct Board {
    std::vector<ccl::Bytes> offers{3};
    std::barrier<> full{3};
  };

  BoardBootstrap(Board& board, int rank) : board_{&board}, rank_{rank} {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] static int size() { return 3; }

  ccl::Result<std::vector<ccl::Bytes>> exchange(ccl::ByteView offer, const ccl::Config&) {
    board_->offers[static_cast<std::size_t>(rank_)].assign(offer.begin(), offer.end());
    board_->full.arrive_and_wait();
    return board_->offers;
  }

 private:
  Board* board_;
  int rank_;
};

TEST_CASE("a user's own bootstrap joins ranks", "[bootstrap]") {
  BoardBootstrap::Board board;
  const bool apart = GENERATE(false, true);
  const Outcomes totals = on_threads(3, [&](int rank) {
    ccl::Config config = patient;
    if (apart) config.hostid = std::to_string(rank);
    return total(Comm{BoardBootstrap{board, rank}, config}, 1 << rank);
  });
  CHECK(totals == Outcomes(3, "7"));
}

TEST_CASE("every bootstrap carries the news of a bad setting", "[bootstrap]") {
  const std::string kind = GENERATE("own", "in process", "socket");
  BoardBootstrap::Board board;
  const auto in_process = ccl::InProcessBootstrap::create(3);
  const ccl::UniqueId id = kind == "socket" ? ccl::UniqueId::generate() : ccl::UniqueId{};
  const auto join = [&](int rank) {
    ccl::Config config = patient;
    if (rank == 1) config.max_ctas = -4;
    if (kind == "own") return total(Comm{BoardBootstrap{board, rank}, config}, 1);
    if (kind == "socket") return total(Comm{id, rank, 3, config}, 1);
    return total(Comm{in_process[static_cast<std::size_t>(rank)], config}, 1);
  };
  std::vector<ccl::Errc> codes(3);
  const Outcomes errors = on_threads(3, [&](int rank) {
    try {
      return join(rank);
    } catch (const ccl::Error& error) {
      codes[static_cast<std::size_t>(rank)] = error.code();
      throw;
    }
  });
  CAPTURE(kind, errors);
  CHECK(codes ==
        std::vector{ccl::Errc::peer_lost, ccl::Errc::invalid_argument, ccl::Errc::peer_lost});
  CHECK(errors[1].starts_with("Config::max_ctas is -4"));
  CHECK(errors[0] ==
        "rank 1 could not join: " + errors[1].substr(0, errors[1].find(" (called at ")));
  CHECK(errors[2] == errors[0]);
}

/// Rank 1 runs out of memory before the ranks meet, or after.
template <bool Early>
struct Starved : ccl::InProcess {
  static ccl::Result<ccl::Bytes> open(ccl::TransportContext& context) {
    if (Early && context.rank() == 1) throw std::bad_alloc{};
    return ccl::Bytes{};
  }
  static ccl::Reach reach(ccl::TransportContext& context, int peer, ccl::ByteView address) {
    if (context.rank() == 1) throw std::bad_alloc{};
    return InProcess::reach(context, peer, address);
  }
};

TEST_CASE("a rank that runs out of memory while joining tells the others", "[bootstrap]") {
  const bool early = GENERATE(false, true);
  const auto bootstraps = ccl::InProcessBootstrap::create(3);
  const Outcomes outcomes = on_threads(3, [&](int rank) {
    const auto& own = bootstraps[static_cast<std::size_t>(rank)];
    return early ? ccl::Communicator<Starved<true>>{own, patient}.describe()
                 : ccl::Communicator<Starved<false>>{own, patient}.describe();
  });
  CHECK(outcomes[0] == "rank 1 could not join: std::bad_alloc");
  CHECK(outcomes[1].ends_with("std::bad_alloc"));
  CHECK(outcomes[2] == outcomes[0]);
}

TEST_CASE("communicators may be destroyed in another order on each rank", "[bootstrap]") {
  const ccl::UniqueId id = ccl::UniqueId::generate(patient);
  std::barrier<> together{3};
  const Outcomes totals = on_threads(3, [&](int rank) {
    Comm parent{id, rank, 3, patient};
    std::array children{parent.split(0, 0), parent.split(0, 0), parent.split(0, 0)};
    for (Comm& child : children) child.barrier();
    // One rank at a time, so a destructor that waited for another's would wait for ever.
    for (int turn = 0; turn < 9; ++turn) {
      if (turn / 3 == rank) children[static_cast<std::size_t>((rank + turn) % 3)] = {};
      together.arrive_and_wait();
    }
    return total(std::move(parent), 1);
  });
  CHECK(totals == Outcomes(3, "3"));
}

TEST_CASE("an ID can be copied as plain bytes", "[bootstrap]") {
  const ccl::UniqueId made = ccl::UniqueId::generate();
  std::array<char, 128> wire{};
  std::memcpy(wire.data(), &made, sizeof made);
  const Outcomes totals = on_threads(3, [&](int rank) {
    ccl::UniqueId id;
    std::memcpy(static_cast<void*>(&id), wire.data(), sizeof id);
    return total(Comm{id, rank, 3, patient}, 1 << rank);
  });
  CHECK(totals == Outcomes(3, "7"));
}

TEST_CASE("communicators made at once under different names do not mix", "[bootstrap]") {
  const ReservedPort port;
  const Outcomes totals = on_threads(6, [&](int index) {
    ccl::Config config = patient;
    config.comm_id = port.address().to_string();
    config.name = std::to_string(index % 3);
    return total(Comm{ccl::UniqueId::generate(config), index / 3, 2, config}, 1 << index);
  });
  CHECK(totals == Outcomes{"9", "18", "36", "9", "18", "36"});
}

std::source_location in_another_file();

TEST_CASE("libraries that start in another order on each rank are asked for names", "[bootstrap]") {
  const ReservedPort port;
  const bool one_file = GENERATE(false, true);
  const std::array places{std::source_location::current(),
                          one_file ? std::source_location::current() : in_another_file()};
  const auto start = [&](int rank, int library) {
    ccl::Config config = patient;
    config.comm_id = port.address().to_string();
    config.rank = rank;
    config.size = 2;
    return Comm::from_environment(config, places[static_cast<std::size_t>(library)]);
  };
  const Outcomes outcomes = on_threads(2, [&](int rank) {
    // Different lines of one file may mean one communicator, until the ranks swap them.
    const std::string first = total(start(rank, rank), 1);
    return one_file && first == "2" ? total(start(rank, 1 - rank), 1) : first;
  });
  CAPTURE(one_file, outcomes);
  CHECK(outcomes[0] == outcomes[1]);
  CHECK(outcomes[0].find("give each communicator a Config::name") != std::string::npos);
  CHECK(outcomes[0].find(std::to_string(places[1].line())) != std::string::npos);
}

TEST_CASE("libraries in one source file are asked for names before they exchange anything",
          "[bootstrap]") {
  const ReservedPort port;
  const auto solver = [](const ccl::Config& config) { return Comm::from_environment(config); };
  const auto logger = [](const ccl::Config& config) { return Comm::from_environment(config); };
  const Outcomes outcomes = on_threads(2, [&](int rank) {
    const ccl::Config config{.comm_id = port.address().to_string(), .rank = rank, .size = 2};
    return total(rank == 0 ? solver(config) : logger(config), 1);
  });
  for (const std::string& outcome : outcomes) CHECK(outcome.find("Config::name") != outcome.npos);
}

namespace {

Comm join_in_a_branch(const ccl::Config& config) {
  if (config.rank == 0) return Comm::from_environment(config);
  return Comm::from_environment(config);
}

}  // namespace

TEST_CASE("ranks may make a communicator from different places", "[bootstrap]") {
  const ReservedPort port;
  const Outcomes outcomes = on_threads(2, [&](int rank) {
    ccl::Config config{.comm_id = port.address().to_string(), .rank = rank, .size = 2};
    std::string totals;
    for (int round = 0; round < 2; ++round) totals += total(join_in_a_branch(config), rank + 1);
    config.name = "one";
    const auto where = rank == 0 ? std::source_location::current() : in_another_file();
    return totals + total(Comm::from_environment(config, where), 2);
  });
  CHECK(outcomes == Outcomes(2, "334"));

  const ccl::detail::CallSite server{.program = 1, .unit = "server.cpp"};
  CHECK_FALSE(server.conflicts_with({.program = 2, .unit = "worker.cpp"}));
}

TEST_CASE("run_local rethrows the cause and not its consequences", "[bootstrap]") {
  const int thrower = GENERATE(0, 1, 3);
  const auto body = [thrower](Comm& comm) {
    // Its communicator is gone, and the others have failed, before it throws.
    if (comm.rank() == thrower) {
      comm = {};
      std::this_thread::sleep_for(20ms);
      throw std::domain_error{"the cause"};
    }
    comm.barrier();
  };
  CHECK_THROWS_AS(ccl::run_local(4, body, patient), std::domain_error);
}

TEST_CASE("run_local reports a rank that returns early", "[bootstrap]") {
  try {
    ccl::run_local(
        3,
        [](Comm& comm) {
          if (comm.rank() != 2) comm.barrier();
        },
        patient);
    FAIL("nothing was thrown");
  } catch (const ccl::Error& error) {
    CHECK(error.code() == ccl::Errc::peer_lost);
    CHECK(error.culprit() == 2);
  }
}

TEST_CASE("communicators between threads leave nothing behind", "[bootstrap]") {
  REQUIRE(eventually([] { return Resources::now().threads == 0; }));
  const Resources before = Resources::now();
  for (int round = 0; round < 40; ++round) {
    const ccl::UniqueId id = ccl::UniqueId::generate();
    const bool aborts = round % 2 == 1;
    const Outcomes totals = on_threads(3, [&](int rank) {
      ccl::Config config = patient;
      config.hostid = std::to_string(rank / 2);
      Comm comm{id, rank, 3, config};
      if (aborts && rank == 0) comm.abort();
      return total(std::move(comm), 1 << rank);
    });
    REQUIRE(totals == Outcomes(3, aborts ? "rank 0 aborted" : "7"));
  }
  CHECK(eventually([&] { return Resources::now() == before; }));
}

#line 1 "another_library.cpp"
std::source_location in_another_file() { return std::source_location::current(); }

}  // namespace
