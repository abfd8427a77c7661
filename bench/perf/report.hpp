#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "options.hpp"

namespace bench {

struct Measurement {
  double seconds;
  /// The number of wrong elements on all ranks. It is empty if nothing was checked.
  std::optional<std::uint64_t> wrong;
};

struct Row {
  std::size_t bytes;
  std::size_t count;
  std::string_view type;
  std::string_view op;
  int root;
  double bus_factor;
  Measurement out_of_place;
  /// It is empty for a collective that has no in-place form.
  std::optional<Measurement> in_place;
};

/// Prints a table with the columns of nccl-tests as the rows arrive, or JSON at the end.
class Report {
 public:
  Report(const Options& options, int ranks, std::string device);

  void add(const Row& row);
  void finish() const;

 private:
  const Options& options_;
  int ranks_;
  std::string device_;
  std::vector<Row> rows_;
};

}  // namespace bench
