#pragma once

#include "peer_connection.cuh"

namespace ccl::inline v1::detail::kernels {

/// A place where a step reads or writes: a user's buffer, or a slot of a queue.
struct Endpoint {
  std::byte* address;
  /// Only sources have a size and a weight.
  std::uint64_t bytes;
  Weight weight;
  /// The flag of its LL lines, or 0 for plain memory.
  std::uint32_t flag;
  int rank;

  CCL_DEVICE static Endpoint plain(std::uintptr_t buffer, Extent slice, Weight weight = 0) {
    return {reinterpret_cast<std::byte*>(buffer + slice.offset), slice.bytes, weight, 0, -1};
  }
};

/// The connection threads describe a step to the rest of the block in an array of these.
struct StepEntry {
  Endpoint source;
  Endpoint destination;
  /// What the Simple protocol tells the peers once the data has been moved.
  Credit credit;
  LastHeaderLine header;
};
static_assert(sizeof(StepEntry) <= endpoint_bytes_per_rank);

/// What the threads that move the data need to know of a step. A copy has either one source or one
/// destination for each source.
struct Move {
  const StepEntry* entries;
  int sources;
  int destinations;
  bool reduces;
  bool finish;
  /// All addresses are known to be multiples of 16.
  bool aligned;
  /// The data passes through queues.
  bool staged = true;

  CCL_DEVICE static Move of(const Step& step, const StepEntry* entries, bool aligned = false) {
    const bool is_reduce = step.action == Action::reduce;
    const int copies = step.from.count() + step.to.count();
    return {entries,
            step.header_only ? 0 : (is_reduce ? step.operands() : copies),
            is_reduce ? step.to.count() + (step.store ? 1 : 0) : copies,
            !step.header_only && !step.only_moves(),
            step.finish,
            aligned};
  }

  /// The number of destinations of each source of a copy. They start at the source's index.
  CCL_DEVICE int fanout() const { return sources == 1 ? destinations : 1; }
};

}  // namespace ccl::inline v1::detail::kernels
