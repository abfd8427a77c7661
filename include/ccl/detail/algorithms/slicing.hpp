#pragma once

#include "step.hpp"

namespace ccl::inline v1::detail {

/// A range of bytes.
struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

constexpr bool overlap(Extent a, Extent b) {
  return max(a.offset, b.offset) < min(a.offset + a.bytes, b.offset + b.bytes);
}

/// Returns where the results of a range of the input lie, if they are `growth` times as large.
CCL_HOST_DEVICE constexpr Extent grown(Extent input, std::uint32_t growth) {
  return {input.offset * growth, input.bytes * growth};
}

/// Cuts a buffer into parts, and each part into slices that are dealt to the channels round by
/// round. Slices past the end are empty but are still sent, so even an empty call is checked.
struct Slicing {
  std::uint64_t total = 0;
  std::uint64_t part_bytes = 0;
  std::uint64_t slice_bytes = 0;
  std::int64_t rounds = 1;
  /// This lists the parts if they are not equal.
  const Extent* table = nullptr;
  int channels = 1;
  /// Where the output's parts start in `table`, if they differ from the input's. Only the two
  /// ranks of a pair then know its size, and it is sent for as many rounds as that size needs.
  int output_index = 0;

  [[nodiscard]] CCL_HOST_DEVICE constexpr bool per_peer_counts() const { return output_index != 0; }

  [[nodiscard]] CCL_HOST_DEVICE constexpr Extent part(int index) const {
    if (table != nullptr) return table[index];
    const std::uint64_t begin = min(static_cast<std::uint64_t>(index) * part_bytes, total);
    return {begin, min(part_bytes, total - begin)};
  }

  [[nodiscard]] CCL_HOST_DEVICE constexpr Extent slice(int index, int channel,
                                                       std::int64_t round) const {
    return slice_of(part(index), channel, round);
  }

  [[nodiscard]] CCL_HOST_DEVICE constexpr Extent slice_of(Extent whole, int channel,
                                                          std::int64_t round) const {
    const std::uint64_t skipped =
        min(static_cast<std::uint64_t>(round * channels + channel) * slice_bytes, whole.bytes);
    return {whole.offset + skipped, min(slice_bytes, whole.bytes - skipped)};
  }

  /// Returns the part of the input that a step reads for `peer`.
  [[nodiscard]] CCL_HOST_DEVICE static constexpr int input_part(const Step& step, int peer) {
    return step.action == Action::reduce ? step.part : peer;
  }

  [[nodiscard]] CCL_HOST_DEVICE constexpr int output_part(const Step& step, int peer) const {
    return input_part(step, peer) + output_index;
  }

  /// Returns whether a scatter or a gather has a message for this slice.
  [[nodiscard]] CCL_HOST_DEVICE constexpr bool has_message(Extent piece, std::int64_t round) const {
    return !per_peer_counts() || round == 0 || piece.bytes > 0;
  }
};

/// The limits that an executor puts on slices.
struct SliceLimits {
  int channels = 1;
  /// Every cut within a part falls on a multiple of this, which is at most `largest_slice`.
  std::uint64_t granule = 1;
  std::uint64_t largest_slice = 1;
};

/// Slices parts of at most `part_bytes` into as few rounds as possible, all equally full.
constexpr Slicing slice_parts(std::uint64_t total, std::uint64_t part_bytes, SliceLimits limits) {
  // The divisions below would take a tenth of a small call's time.
  if (limits.channels == 1 && part_bytes <= limits.largest_slice) {
    return {total, part_bytes, part_bytes};
  }
  const std::uint64_t per_channel =
      divide_up(divide_up(part_bytes, limits.granule), static_cast<std::uint64_t>(limits.channels));
  const std::uint64_t rounds =
      max<std::uint64_t>(divide_up(per_channel, limits.largest_slice / limits.granule), 1);
  return {.total = total,
          .part_bytes = part_bytes,
          .slice_bytes = divide_up(per_channel, rounds) * limits.granule,
          .rounds = static_cast<std::int64_t>(rounds),
          .channels = limits.channels};
}

}  // namespace ccl::inline v1::detail
