#pragma once

#include <source_location>
#include <span>

#include "../reduce/reduction.hpp"
#include "schedule.hpp"
#include "slicing.hpp"

namespace ccl::inline v1::detail {

/// An operation whose arguments are checked and whose types are erased. Both executors take this.
struct Call {
  Signature signature{};
  /// The address that offset 0 would have. A buffer that holds only this rank's part begins later,
  /// so these are numbers, not pointers.
  std::uintptr_t input = 0;
  std::uintptr_t output = 0;
  /// A call with counts has one part for each rank. Per-peer counts list the input's parts and then
  /// the output's.
  std::span<const Extent> parts{};
  Weight weight = 0;
  /// All contributions to an element must meet in one step.
  bool single_reduction = false;
  /// Only a transfer has a peer and a direction.
  int peer = -1;
  bool sends = false;
  std::source_location where{};
  /// The address ranges that the call reads and writes on this rank.
  Extent read{};
  Extent written{};

  [[nodiscard]] bool is_transfer() const { return signature.collective == Collective::transfer; }

  /// A reduction that has no partial results is folded in rank order, whichever is asked for.
  [[nodiscard]] bool folds_pairwise() const {
    return signature.has(CallFlag::pairwise) && !single_reduction;
  }

  /// Returns whether one of the calls writes memory that the other uses.
  [[nodiscard]] bool conflicts_with(const Call& other) const {
    return overlap(written, other.written) || overlap(written, other.read) ||
           overlap(read, other.written);
  }

  [[nodiscard]] Schedule schedule(AlgorithmId id) const {
    return {id, is_transfer() ? peer : signature.root};
  }
};

/// Returns the size of the largest part, before an algorithm cuts the buffer any further.
inline std::uint64_t largest_part(const Call& call) {
  if (call.parts.empty()) return call.signature.bytes();
  std::uint64_t largest = 0;
  for (const Extent& part : call.parts) largest = max(largest, part.bytes);
  return largest;
}

/// Returns the smallest slice that is possible. A reduction cannot cut an element.
constexpr std::uint64_t min_slice(const Signature& call) {
  return call.op == OpCode::none ? 1 : max(call.element_size, 1U);
}

inline Slicing slice_call(const Call& call, AlgorithmId id, int size, SliceLimits limits) {
  const Collective collective = call.signature.collective;
  // Slices are cut from the input, and their results must fit a message too.
  if (call.signature.has(CallFlag::widens)) limits.largest_slice /= call.signature.growth();
  if (info_of(id).uses_scratch) {
    limits.granule = min_slice(call.signature);
    limits.largest_slice /= static_cast<std::uint64_t>(part_count(id, size));
  }
  std::uint64_t part = largest_part(call);
  if (const auto parts = static_cast<std::uint64_t>(info_of(id).parts(size)); parts > 1)
    part = round_up(divide_up(part, parts), limits.granule);
  const auto copies = static_cast<std::uint64_t>(has_part_per_rank(collective) ? size : 1);
  Slicing slicing = slice_parts(call.signature.bytes() * copies, part, limits);
  if (!call.parts.empty()) slicing.table = call.parts.data();
  if (has_per_peer_counts(collective)) {
    // Ranks know different sizes, so the slices cannot depend on them.
    slicing.slice_bytes = limits.largest_slice;
    slicing.output_index = size;
  }
  return slicing;
}

/// Returns the signature of the message that carries a part.
CCL_HOST_DEVICE Signature signature_of_part(Signature call, const Slicing& slicing, int part) {
  if (slicing.per_peer_counts()) call.count = slicing.part(part).bytes / call.element_size;
  return call;
}

}  // namespace ccl::inline v1::detail
