#pragma once

#include <chrono>
#include <string>

#include "../../config.hpp"
#include "text.hpp"

namespace ccl::inline v1::detail {

using Clock = std::chrono::steady_clock;

inline constexpr std::chrono::milliseconds default_timeout = std::chrono::minutes{10};

/// Zero means for ever.
inline std::chrono::milliseconds timeout_of(const Config& config) {
  return config.timeout.value_or(default_timeout);
}

/// When a wait that began at `start` ends. Zero, or more than the clock can hold, means never.
inline Clock::time_point deadline_after(std::chrono::milliseconds timeout,
                                        Clock::time_point start = Clock::now()) {
  constexpr std::chrono::years longest{100};
  return timeout.count() == 0 || timeout > longest ? Clock::time_point::max() : start + timeout;
}

inline std::string duration_text(std::chrono::milliseconds duration) {
  const auto count = duration.count();
  return count % 1000 == 0 ? text(count / 1000, " s") : text(count, " ms");
}

}  // namespace ccl::inline v1::detail
