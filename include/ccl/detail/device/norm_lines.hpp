#pragma once

#include "layout.hpp"
#include "norm_work.hpp"

namespace ccl::inline v1::detail {

/// A worker warp's part in the exchange of two shots. Each warp's lines have an owner, which adds
/// up the ranks' terms and sends the sums to all. The warps form groups in which each has another
/// owner, and a group shares the work on what its rank owns.
class TwoShotLines {
 public:
  /// Returns the `NormWork::ranks_reciprocal` of that many ranks.
  static constexpr std::uint32_t reciprocal_of(int ranks) {
    return 0x10000U / static_cast<std::uint32_t>(ranks) + 1;
  }

  CCL_HOST_DEVICE TwoShotLines(const DeviceComm& comm, const NormWork& work, int block, int warp)
      : comm_{comm}, work_{work}, block_{block}, warp_{warp} {}

  /// The blocks begin with different ranks, which evens out a last group that is not full.
  [[nodiscard]] CCL_HOST_DEVICE int owner() const { return modulo_ranks(warp_ + block_); }

  /// Returns the line of the owner's inbox for this warp's term of the first slot. The slots are
  /// `norm_term_lines` apart.
  [[nodiscard]] CCL_HOST_DEVICE std::uint32_t term_line() const {
    return first_term + line(first_warp_) + line(comm_.rank);
  }

  /// Calls `visit(term_line, sum_line)` for each sum that this warp makes. Its terms are in the own
  /// inbox, from `term_line` on in rank order, and it goes to `sum_line` of every inbox.
  template <class Visit>
  CCL_HOST_DEVICE void for_each_sum(int slots, const Visit& visit) const {
    const int members = min(static_cast<int>(work_.workers) / 32 - first_warp_, comm_.size);
    const int owned = modulo_ranks(comm_.rank + max_norm_blocks * comm_.size - block_);
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
    for (int slot = in_group_; owned < members && slot < slots; slot += members) {
      visit(first_term + line(slot) * norm_term_lines + line(first_warp_),
            line(slot) * norm_sum_lines + line(first_warp_) + line(owned));
    }
  }

 private:
  /// The terms follow the sums, which are at `slot * norm_sum_lines + warp`.
  static constexpr std::uint32_t first_term = max_norm_slots * norm_sum_lines;

  CCL_HOST_DEVICE static std::uint32_t line(int index) { return static_cast<std::uint32_t>(index); }

  [[nodiscard]] CCL_HOST_DEVICE int modulo_ranks(int number) const {
    const std::uint32_t quotient =
        static_cast<std::uint32_t>(number) * work_.ranks_reciprocal >> 16;
    return number - static_cast<int>(quotient) * comm_.size;
  }

  const DeviceComm& comm_;
  const NormWork& work_;
  int block_;
  int warp_;
  int in_group_ = modulo_ranks(warp_);
  int first_warp_ = warp_ - in_group_;
};

}  // namespace ccl::inline v1::detail
