#pragma once

#include <array>
#include <string_view>

namespace bench {

enum class Kind {
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  reduce_scatter,
  all_to_all,
  gather,
  scatter,
  all_gather_v,
  reduce_scatter_v,
  all_to_all_v,
  barrier,
  sendrecv,
};

/// How many times the message's size crosses a rank's link, not counting the rank's own part.
enum class Traffic { whole, others_parts, others_parts_twice };

struct Collective {
  Kind kind;
  std::string_view name;
  Traffic traffic;
  bool reduces = false;
  bool rooted = false;
  bool has_in_place = true;

  /// Returns the ratio of bus bandwidth to algorithm bandwidth.
  [[nodiscard]] constexpr double bus_factor(int ranks) const {
    if (traffic == Traffic::whole) return 1;
    return (traffic == Traffic::others_parts ? 1.0 : 2.0) * (ranks - 1) / ranks;
  }
};

/// A collective also needs its buffers in layout.cpp and its call in calls.hpp.
inline constexpr auto collectives = [] {
  using enum Kind;
  using enum Traffic;
  return std::to_array<Collective>({
      {.kind = all_reduce, .name = "all_reduce", .traffic = others_parts_twice, .reduces = true},
      {.kind = reduce, .name = "reduce", .traffic = whole, .reduces = true, .rooted = true},
      {.kind = broadcast, .name = "broadcast", .traffic = whole, .rooted = true},
      {.kind = all_gather, .name = "all_gather", .traffic = others_parts},
      {.kind = reduce_scatter, .name = "reduce_scatter", .traffic = others_parts, .reduces = true},
      {.kind = all_to_all, .name = "all_to_all", .traffic = others_parts},
      {.kind = gather, .name = "gather", .traffic = others_parts, .rooted = true},
      {.kind = scatter, .name = "scatter", .traffic = others_parts, .rooted = true},
      {.kind = all_gather_v, .name = "all_gather_v", .traffic = others_parts},
      {.kind = reduce_scatter_v,
       .name = "reduce_scatter_v",
       .traffic = others_parts,
       .reduces = true},
      {.kind = all_to_all_v, .name = "all_to_all_v", .traffic = others_parts},
      {.kind = barrier, .name = "barrier", .traffic = whole, .has_in_place = false},
      {.kind = sendrecv, .name = "sendrecv", .traffic = whole, .has_in_place = false},
  });
}();

}  // namespace bench
