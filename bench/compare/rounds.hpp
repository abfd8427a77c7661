#pragma once

#include <array>
#include <ccl/config.hpp>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../common/flags.hpp"
#include "../common/watchdog.hpp"

// What the host and GPU comparisons share. They print lines of JSON for ccl-compare to tabulate.
namespace bench {

struct Plan {
  /// In bytes, each a whole number of floats.
  std::vector<std::size_t> sizes;
  int rounds = 7;
  bool with_ccl = true;
  bool with_peer = true;
  /// ccl's forced algorithms take the peer's place.
  bool with_algorithms = false;
  std::chrono::seconds timeout{30};
};

inline constexpr std::array<std::pair<std::string_view, ccl::Algorithm>, 3> forced_algorithms{
    {{"direct", ccl::Algorithm::direct},
     {"ring", ccl::Algorithm::ring},
     {"tree", ccl::Algorithm::tree}}};

/// Reads the flags that both programs take, and those in `more`.
Plan parse_plan(Arguments arguments, std::vector<Flag> more);

/// Enough calls to move about `budget` bytes, so that rounds of all sizes take a similar time.
int calls_per_round(std::size_t bytes, std::size_t budget, int least, int most);

/// One library's turn at a cell.
struct Turn {
  std::string_view library;
  /// Times a round on data made from `seed`, checks it, and returns the slowest rank's seconds a
  /// call.
  std::function<double(std::uint32_t seed)> round;
};

struct Cell {
  std::string_view mode;
  std::size_t bytes;
};

/// Called by every rank. The libraries take turns, a different one leading each round, after one
/// round that is not counted. The rank that `reports` prints the times.
void take_turns(const Plan& plan, const Cell& cell, std::span<const Turn> turns, Watchdog& watchdog,
                bool reports);

/// Ends the process unless `wrong` is 0.
void require_correct(std::uint64_t wrong, std::string_view library, int rank, std::size_t bytes);

/// Prints a fact about the run, such as a version.
void print_fact(std::string_view name, std::string_view value);

}  // namespace bench
