#pragma once

#include <concepts>
#include <ranges>
#include <span>
#include <type_traits>

namespace ccl::inline v1 {

/// Counts in device memory, one for each rank. A call reads or writes them when its kernel runs.
template <class Count>
struct OnDevice {
  std::span<Count> counts;
};

/// Marks a buffer of 32-bit or 64-bit integers as such counts. It must live until the call
/// completes.
template <std::ranges::contiguous_range R>
  requires std::ranges::borrowed_range<R>
constexpr auto on_device(R&& counts) {  // NOLINT(cppcoreguidelines-missing-std-forward)
  using Count = std::remove_reference_t<std::ranges::range_reference_t<R>>;
  static_assert(std::integral<Count> && (sizeof(Count) == 4 || sizeof(Count) == 8),
                "ccl: counts on the device must be integers of 32 or 64 bits");
  return OnDevice<Count>{std::span<Count>{std::ranges::data(counts), std::ranges::size(counts)}};
}

}  // namespace ccl::inline v1
