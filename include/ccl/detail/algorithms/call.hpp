#pragma once

#include <cstddef>
#include <cstdint>
#include <source_location>
#include <span>

#include "../reduce/reduction.hpp"
#include "schedule.hpp"
#include "signature.hpp"
#include "slicing.hpp"

namespace ccl::inline v1::detail {

/// A checked operation, with its types erased. Both executors start from this.
struct Call {
  Signature signature{};
  /// The address that offset 0 would have. A buffer that holds only this rank's part begins later,
  /// so these are numbers, not pointers.
  std::uintptr_t input = 0;
  std::uintptr_t output = 0;
  /// The parts of a call with counts: one a rank, or for all_to_all_v the input's and then the
  /// output's.
  std::span<const Extent> parts{};
  Weight weight = 0;
  /// All contributions to an element must meet in one fold.
  bool single_reduction = false;
  /// Of a transfer.
  int peer = -1;
  bool sends = false;
  std::source_location where{};
  /// The memory that this rank's part of the call touches, by its address.
  Extent read{};
  Extent written{};

  [[nodiscard]] bool is_transfer() const { return signature.collective == Collective::transfer; }

  /// Whether the order of the two calls matters to some byte.
  [[nodiscard]] bool conflicts_with(const Call& other) const {
    return overlap(written, other.written) || overlap(written, other.read) ||
           overlap(read, other.written);
  }

  [[nodiscard]] Schedule schedule(AlgorithmId id) const {
    return {id, is_transfer() ? peer : signature.root};
  }
};

constexpr bool has_part_per_rank(Collective collective) {
  return collective == Collective::all_gather || collective == Collective::reduce_scatter ||
         collective == Collective::all_to_all || collective == Collective::gather ||
         collective == Collective::scatter;
}

/// Returns the size of the largest part, before an algorithm cuts the buffer any further.
inline std::uint64_t largest_part(const Call& call) {
  if (call.parts.empty()) return call.signature.bytes();
  std::uint64_t largest = 0;
  for (const Extent& part : call.parts) largest = max(largest, part.bytes);
  return largest;
}

inline Slicing slice_call(const Call& call, AlgorithmId id, int size, SliceLimits limits) {
  const Collective collective = call.signature.collective;
  std::uint64_t part = largest_part(call);
  if (const auto parts = static_cast<std::uint64_t>(info_of(id).parts(size)); parts > 1)
    part = round_up(divide_up(part, parts), limits.granule);
  const auto copies = static_cast<std::uint64_t>(has_part_per_rank(collective) ? size : 1);
  Slicing slicing = slice_parts(call.signature.bytes() * copies, part, limits);
  if (!call.parts.empty()) slicing.table = call.parts.data();
  if (collective == Collective::all_to_all_v) {
    // Ranks know different sizes, so the slices cannot depend on them.
    slicing.slice_bytes = limits.largest_slice;
    slicing.output_index = size;
  }
  return slicing;
}

/// What two ranks compare about the message for a part.
CCL_HOST_DEVICE Signature signature_of_part(Signature call, const Slicing& slicing, int part) {
  if (slicing.pairwise()) call.count = slicing.part(part).bytes / call.element_size;
  return call;
}

}  // namespace ccl::inline v1::detail
