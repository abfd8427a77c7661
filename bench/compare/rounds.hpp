#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "../common/watchdog.hpp"
#include "plan.hpp"

// Runs the rounds of a plan, and prints lines of JSON for ccl-compare to tabulate.
namespace bench {

/// One library's turn at a message.
struct Turn {
  std::string_view library;
  Message message;
  /// Times a round on data made from `seed`, checks it, and returns the slowest rank's seconds a
  /// call.
  std::function<double(std::uint32_t seed)> round;
};

/// One rank of a comparison. Every rank's members are called in the same order.
class Comparison {
 public:
  virtual ~Comparison() = default;
  virtual std::vector<Turn> turns(const Workload& workload, const Message& message) = 0;
  /// Returns the most memory that any rank's libraries have taken so far.
  virtual double memory_bytes() = 0;
};

/// Every rank calls this. The libraries take turns, a different one leading each round, after one
/// round that is not counted. The rank that `reports` prints the results.
void run_rounds(const Plan& plan, Comparison& comparison, Watchdog& watchdog, bool reports);

/// Returns enough calls to move about `budget` bytes, so that rounds of all sizes take a similar
/// time.
int calls_per_round(std::size_t bytes, std::size_t budget, int min_calls, int max_calls);

/// Ends the process unless `wrong` is 0.
void require_correct(std::uint64_t wrong, std::string_view library, int rank, std::size_t bytes);

/// Prints a fact about the run, such as a version.
void print_fact(std::string_view name, std::string_view value);

/// Says that the lines after it belong to `workload`.
void print_beginning(std::string_view workload);

void print_samples(std::string_view library, const Message& message,
                   const std::vector<double>& samples);

}  // namespace bench
