#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <functional>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "sequence.hpp"

// A process of tests/faults/chaos.py, which explains the lines that it reads and writes.
namespace ccl::testing {

struct ChaosRound {
  std::uint64_t seed = 0;
  int rank = 0;
  int size = 0;
  int timeout_ms = 0;
  /// The batch in which this rank disagrees, or -1.
  int odd_batch = -1;
  std::string secret;
};

inline void chaos_line(const std::string& words) {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  std::cout << detail::text("chaos ", std::chrono::nanoseconds{now}.count(), " ", words, "\n")
            << std::flush;
}

/// Changes one collective so that its signature differs. False if the batch has none.
inline bool disagree(std::vector<Operation>& operations, int ranks, std::mt19937_64& random) {
  const auto first = operations.begin() + static_cast<std::ptrdiff_t>(random() % operations.size());
  if (first->collective == Collective::transfer) return false;
  const Collective kind = first->collective;
  const bool rooted = kind == Collective::reduce || kind == Collective::broadcast ||
                      kind == Collective::gather || kind == Collective::scatter;
  const auto next = first + 1;
  const std::uint64_t way = random() % 5;
  if (way == 0 && kind <= Collective::scatter) {
    first->count = first->count == 0 ? 1 : random() % first->count;
  } else if (way == 1 && kind != Collective::barrier) {
    first->count /= 8;
    first->arithmetic =
        first->arithmetic == Arithmetic::float_sum ? Arithmetic::long_avg : Arithmetic::float_sum;
  } else if (way == 2 && rooted) {
    first->root =
        (first->root + 1 + static_cast<int>(random() % static_cast<unsigned>(ranks - 1))) % ranks;
  } else if (way == 3 && next != operations.end() && next->collective != kind &&
             next->collective != Collective::transfer) {
    std::iter_swap(first, next);
  } else {
    constexpr auto kinds = static_cast<std::uint64_t>(Collective::transfer);
    first->collective = static_cast<Collective>(
        (static_cast<std::uint64_t>(kind) + 1 + random() % (kinds - 1)) % kinds);
    first->count /= static_cast<std::size_t>(ranks);
  }
  return true;
}

/// False if `body` ends in an error of the library. Wrong data is no such error, and ends the test.
inline bool succeeds(const std::function<void()>& body) {
  try {
    body();
    return true;
  } catch (const Error& error) {
    chaos_line(detail::text("error ", to_string(error.code()), " ", error.culprit().value_or(-1),
                            " ", error.what()));
    return false;
  }
}

inline Config chaos_config(const ChaosRound& round) {
  Config config = config_for_seed(round.seed);
  config.secret = round.secret;
  config.rank = round.rank;
  config.size = round.size;
  config.timeout = std::chrono::milliseconds{round.timeout_ms};
  // Through memory, over TCP, or both.
  const int hosts = std::array{1, 2, round.size}[round.seed / 4 % 3];
  config.hostid = detail::text("host", round.rank % hosts);
  return config;
}

/// `run(comm, shape)` makes the calls of a sequence, and checks their results.
template <class Comm, class Run>
void play_chaos_round(const ChaosRound& round, SequenceShape shape, const Run& run) {
  Comm comm = Comm::from_environment(chaos_config(round));
  chaos_line("ready");
  std::mt19937_64 random{round.seed};
  shape.seed = round.seed;
  shape.batches = INT_MAX;
  shape.tamper = [&, done = false](int batch, std::vector<Operation>& operations) mutable {
    if (done || round.odd_batch < 0 || batch < round.odd_batch) return;
    done = disagree(operations, round.size, random);
    if (done) chaos_line("disagrees");
  };
  succeeds([&] { run(comm, shape); });

  Comm rest;
  if (succeeds([&] { rest = comm.shrink(); })) {
    comm = {};
    chaos_line(detail::text("shrunk ", rest.rank(), " ", rest.size()));
    shape.batches = 1;
    shape.tamper = {};
    succeeds([&] { run(rest, shape); });
  }
  chaos_line("done");
  // The new communicator stays until all ranks are done, a stopped one too.
  std::string release;
  std::cin >> release;
}

/// Returns the number of rounds.
template <class Comm, class Run>
int play_chaos(const SequenceShape& shape, const Run& run) {
  int rounds = 0;
  chaos_line("idle");
  for (ChaosRound round; std::cin >> round.seed >> round.rank >> round.size >> round.timeout_ms >>
                         round.odd_batch >> round.secret;
       ++rounds) {
    play_chaos_round<Comm>(round, shape, run);
    chaos_line("idle");
  }
  return rounds;
}

}  // namespace ccl::testing
