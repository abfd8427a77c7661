#pragma once

#include <cstdint>

#include "layout.hpp"

namespace ccl::inline v1::detail {

/// Some of at most `max_quick_ranks`.
struct RankSet {
  std::uint8_t bits = 0;

  [[nodiscard]] CCL_HOST_DEVICE constexpr bool has(int rank) const {
    return (bits >> rank & 1) != 0;
  }
};

/// A call of one eager round, as the quick kernels take it.
struct QuickWork {
  Signature signature{};
  Weight weight = 0;
  std::uintptr_t input = 0;
  std::uintptr_t output = 0;
  std::uint32_t total = 0;
  std::uint32_t part_bytes = 0;
  std::uint32_t slice_bytes = 0;
  std::uint32_t written_bytes = 0;
  /// Some word of the buffers does not lie in whole, aligned halves.
  bool bytewise = false;

  // Only for one hop. A rank that keeps some of its input is its own target and source.
  RankSet targets{};
  RankSet sources{};
  /// The ranks that only send, and so hear from the rank before them in the ring.
  RankSet greeted{};
  /// From one rank's part to the next, or 0 if all have the same.
  std::uint32_t input_stride = 0;
  std::uint32_t output_stride = 0;

  static QuickWork of(const Work& work, int rank, int size) {
    const Slicing& slicing = work.slicing;
    QuickWork quick{.signature = work.signature,
                    .weight = work.weight,
                    .input = work.input,
                    .output = work.output,
                    .total = static_cast<std::uint32_t>(slicing.total),
                    .part_bytes = static_cast<std::uint32_t>(slicing.part_bytes),
                    .slice_bytes = static_cast<std::uint32_t>(slicing.slice_bytes),
                    .written_bytes = static_cast<std::uint32_t>(work.written_bytes)};
    quick.route(work.schedule, rank, size);
    quick.bytewise = (quick.input | quick.output | quick.total | quick.part_bytes) % 4 != 0;
    return quick;
  }

 private:
  void route(Schedule schedule, int rank, int size) {
    using enum Pattern;
    const Pattern pattern = schedule.pattern;
    const auto all = static_cast<std::uint8_t>((1U << size) - 1);
    targets = sources = {all};
    if (const bool spreads = pattern == direct_broadcast || pattern == direct_scatter;
        spreads || pattern == direct_reduce || pattern == direct_gather) {
      const auto root = static_cast<std::uint8_t>(1U << schedule.root);
      (spreads ? sources : targets) = {root};
      if (rank != schedule.root) (spreads ? targets : sources) = {};
      greeted = {spreads ? root : static_cast<std::uint8_t>(all ^ root)};
    }
    const std::uintptr_t own_part = static_cast<std::uintptr_t>(rank) * part_bytes;
    if (pattern == direct_all_gather || pattern == direct_gather) {
      input += own_part;
      output_stride = part_bytes;
    } else if (pattern == direct_reduce_scatter || pattern == direct_scatter) {
      input_stride = targets.bits != 0 ? part_bytes : 0;
      output += own_part;
    } else if (pattern == direct_all_to_all) {
      input_stride = output_stride = part_bytes;
    }
  }
};

}  // namespace ccl::inline v1::detail
