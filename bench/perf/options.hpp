#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "../common/run_main.hpp"
#include "collectives.hpp"

namespace bench {

/// How the ranks' times become one, numbered as by `-a`.
enum class Average { first_rank, mean, fastest, slowest };

struct Options {
  Collective collective = collectives.front();
  std::string type = "float";
  std::string op = "sum";
  /// If it is unset, each rank is the root in turn.
  std::optional<int> root;
  std::size_t min_bytes = 32 << 20;
  std::size_t max_bytes = 32 << 20;
  std::size_t step_bytes = 1 << 20;
  /// Takes the place of `step_bytes` when above 1.
  std::size_t step_factor = 1;
  int iterations = 20;
  int warmup_iterations = 1;
  int checks = 1;
  int cycles = 1;
  int graph_launches = 0;
  std::size_t unalign = 0;
  Average average = Average::mean;
  std::optional<std::chrono::milliseconds> timeout;
  /// If it is unset, a launcher has started the ranks.
  std::optional<int> ranks;
  bool cuda = false;
  bool json = false;

  [[nodiscard]] std::vector<std::size_t> sizes() const;
  /// Returns just -1 for a collective that has no root.
  [[nodiscard]] std::vector<int> roots(int size) const;
};

/// Returns nothing if the arguments asked for the help, which it has then printed.
std::optional<Options> parse_options(Arguments arguments);

}  // namespace bench
