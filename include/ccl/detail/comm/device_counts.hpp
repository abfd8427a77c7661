#pragma once

#include "core.hpp"

namespace ccl::inline v1::detail {

/// Checks what the host can know of a call's counts in device memory.
inline MaybeError check_device_counts(const Core& core, const Call& call,
                                      const DeviceCounts& counts) {
  for (const CountArray& array : {counts.input, counts.output}) {
    if (array.length != static_cast<std::uint64_t>(core.size())) {
      return invalid_argument("all_to_all_v: there are {} counts for {} ranks", array.length,
                              core.size());
    }
    if (array.address == 0 || array.address % array.count_size != 0)
      return invalid_argument("all_to_all_v: the counts are at a null or misaligned address");
    if (MaybeError error = core.device->check_buffer(reinterpret_cast<const void*>(array.address)))
      return invalid_argument("all_to_all_v: the counts cannot be used: {}", error->what());
  }
  const Call own{.read = counts.input.extent(), .written = counts.output.extent()};
  if (overlap(own.read, own.written) || own.conflicts_with(call))
    return invalid_argument("all_to_all_v: the output or its counts overlap another buffer");
  return {};
}

}  // namespace ccl::inline v1::detail
