#pragma once

#include <algorithm>
#include <chrono>
#include <string>

#include "../../config.hpp"
#include "text.hpp"

namespace ccl::inline v1::detail {

using Clock = std::chrono::steady_clock;

/// The time by which timeouts are measured. It starts as `Clock` does, and stands still while its
/// thread does not run, as in a job that is suspended. It tells that from a gap between readings,
/// so whoever waits reads it at least every `longest_sleep`. One thread at a time.
class RunningClock {
 public:
  static constexpr std::chrono::milliseconds longest_sleep{100};

  Clock::time_point now() {
    const Clock::time_point real = Clock::now();
    if (real - read_at_ > longest_gap) {
      running_since_ = real - longest_gap;
      skipped_ += running_since_ - read_at_;
    }
    read_at_ = real;
    return real - skipped_;
  }

  /// What it showed at a past time of `Clock`. Any time before the last gap counts as that gap.
  Clock::time_point at(Clock::time_point real) {
    const Clock::time_point present = now();
    return std::min(present, std::max(real, running_since_) - skipped_);
  }

 private:
  static constexpr std::chrono::milliseconds longest_gap{250};

  Clock::time_point read_at_ = Clock::now();
  Clock::time_point running_since_ = read_at_;
  Clock::duration skipped_{};
};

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
  return count % 1000 == 0 ? text("{} s", count / 1000) : text("{} ms", count);
}

}  // namespace ccl::inline v1::detail
