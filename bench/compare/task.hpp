#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "../common/pattern.hpp"
#include "../perf/layout.hpp"
#include "plan.hpp"

// One rank's buffers in a cell, and the check of what a library left in them.
namespace bench {

/// A message that is divided among the ranks grows until each has this many bytes.
inline constexpr std::size_t min_part = 16;

inline const Collective& collective_of(Kind kind) {
  return *std::ranges::find(collectives, kind, &Collective::kind);
}

inline std::size_t output_offset(const Message& message) { return 3 * message.offset; }

/// Small messages are shown beside a latency, and large ones beside a copy.
inline bool has_latency_floor(const Message& message) { return message.bytes <= 1 << 10; }
inline bool has_copy_floor(const Message& message) { return message.bytes >= 1 << 20; }

template <class T>
struct Task {
  Kind kind;
  Position place;
  std::span<T> in;
  std::span<T> out;
  std::vector<Piece> expected;
  std::vector<std::size_t> counts{};
  bool async = false;

  /// `Data` is `HostData` or `DeviceData`.
  template <class Data>
  void reset(const Data& data, const Pattern& pattern) const {
    if (!out.empty()) data.poison(std::as_writable_bytes(out));
    if (!in.empty()) data.fill(in, {pattern, place.rank});
  }

  template <class Data>
  [[nodiscard]] std::uint64_t count_wrong(const Data& data, const Pattern& pattern) const {
    std::uint64_t wrong = 0;
    for (const Piece& piece : expected) {
      wrong += data.count_wrong(out.subspan(piece.extent.offset, piece.extent.count),
                                Pattern::Part{pattern, piece.source, piece.first});
    }
    return wrong;
  }
};

/// `in` and `out` are the allocations.
template <class T>
Task<T> make_task(const Collective& collective, const Message& message, Position place,
                  std::span<T> in, std::span<T> out) {
  const auto at = [&](std::size_t bytes) {
    return lay_out(collective.kind, bytes, sizeof(T), place);
  };
  Layout layout = at(message.bytes);
  if (layout.in.count == 0) layout = at(min_part * static_cast<std::size_t>(place.ranks));
  return {collective.kind,
          place,
          in.subspan(message.offset, layout.in.count),
          out.subspan(output_offset(message), layout.out.count),
          std::move(layout.expected),
          std::move(layout.counts)};
}

template <class T>
Task<T> empty_task(Position place, std::span<T> in, std::span<T> out) {
  return {Kind::barrier, place, in.first(0), out.first(0), {}};
}

/// A local copy that moves as many bytes as the rank must read and write for `task`, in whole
/// pieces of 16 bytes.
template <class T>
Task<T> copy_like(const Task<T>& task, std::span<T> in, std::span<T> out) {
  const bool only_root_reads = task.kind == Kind::broadcast || task.kind == Kind::scatter;
  const bool reads = !only_root_reads || task.place.rank == task.place.root;
  const bool writes = !task.expected.empty() && task.out.data() != task.in.data();
  const std::size_t moved = (reads ? task.in.size() : 0) + (writes ? task.out.size() : 0);
  const std::size_t count = moved / 2 * sizeof(T) / 16 * 16 / sizeof(T);
  return {task.kind,
          task.place,
          in.first(count),
          out.first(count),
          {Piece{{0, count}, task.place.rank, 0}}};
}

}  // namespace bench
