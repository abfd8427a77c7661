#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <tuple>

#include "../common/pattern.hpp"

namespace bench {

/// A rank's buffers for one call, in elements. The offsets apply in place, where both buffers are
/// parts of one.
struct Layout {
  std::size_t in_count = 0;
  std::size_t out_count = 0;
  std::size_t in_offset = 0;
  std::size_t out_offset = 0;
};

/// Where a rank stands in a call.
struct Place {
  int rank;
  int ranks;
  int root;
};

struct AllReduce {
  static constexpr std::string_view name = "all_reduce";
  static constexpr bool rooted = false;

  /// `count` is the most elements that the larger buffer may have.
  static Layout layout(std::size_t count, Place /*place*/) { return {count, count}; }

  /// Bus bandwidth over algorithm bandwidth: the share of the message that a rank must send.
  static double bus_factor(int ranks) { return 2.0 * (ranks - 1) / ranks; }

  static Pattern::Reduced expected(const Pattern& pattern, Place /*place*/) { return {pattern}; }

  /// `how` is nothing or a stream.
  template <class Comm, class T, class Op, class... How>
  static void call(Comm& comm, std::span<T> in, std::span<T> out, Op op, int /*root*/, How... how) {
    comm.all_reduce(in, out, op, how...);
  }
};

/// A collective listed here runs on both devices.
using Collectives = std::tuple<AllReduce>;

}  // namespace bench
