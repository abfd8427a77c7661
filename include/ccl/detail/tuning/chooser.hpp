#pragma once

#include "cost_model.hpp"

namespace ccl::inline v1::detail {

/// Asks the cost model once for each kind of call and size class, and caches the answers.
class Chooser {
 public:
  explicit Chooser(const CostModel& model) : model_{model} {}

  [[nodiscard]] const CostModel& model() const { return model_; }

  [[nodiscard]] Choice choose(const Call& call) {
    const Collective collective = call.signature.collective;
    const RequiredOrder order = model_.required_order(call);
    const unsigned size_class = class_of(bytes_of(call));
    const auto granule_bits = static_cast<unsigned>(std::bit_width(min_slice(call.signature) - 1));
    const unsigned key = size_class << 13 | granule_bits << 7 |
                         static_cast<unsigned>(collective) << 2 | static_cast<unsigned>(order);
    Entry& entry = cache_[key * 0x9e3779b1U >> 24];
    if (entry.key != key) {
      entry = {key, model_.choose(collective, largest_in(size_class), order,
                                  std::uint64_t{1} << granule_bits)};
    }
    Choice choice = entry.choice;
    if (call.is_transfer() && !call.sends) choice.algorithm = algorithm_id<Receive>;
    return choice;
  }

 private:
  struct Entry {
    unsigned key = ~0U;
    Choice choice;
  };

  /// Larger calls choose no differently, and their sums over all ranks could overflow.
  static constexpr std::uint64_t largest = std::uint64_t{1} << 36;

  [[nodiscard]] std::uint64_t bytes_of(const Call& call) const {
    const Collective collective = call.signature.collective;
    const int size = model_.topology().size;
    // With per-peer counts the ranks know different sizes, but must all make the same choice.
    if (has_per_peer_counts(collective)) return largest;
    if (call.parts.empty() && !has_part_per_rank(collective)) return call.signature.bytes();
    return largest_part(call) * static_cast<std::uint64_t>(size);
  }

  /// The classes end at 64, 96, 128, 192, ... bytes.
  static unsigned class_of(std::uint64_t bytes) {
    if (bytes <= 64) return 0;
    const std::uint64_t below = min(bytes, largest) - 1;
    const auto width = static_cast<unsigned>(std::bit_width(below));
    return 2 * (width - 7) + 1 + static_cast<unsigned>(below >> (width - 2) & 1);
  }

  static std::uint64_t largest_in(unsigned size_class) {
    return std::uint64_t{size_class % 2 == 0 ? 64U : 96U} << size_class / 2;
  }

  CostModel model_;
  std::array<Entry, 256> cache_{};
};

}  // namespace ccl::inline v1::detail
