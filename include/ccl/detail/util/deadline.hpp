#pragma once

#include <algorithm>

#include "../../config.hpp"
#include "text.hpp"

namespace ccl::inline v1::detail {

using Clock = std::chrono::steady_clock;

/// The clock for timeouts. It starts at the time of `Clock`, and stands still while its thread does
/// not run, as in a suspended job. It detects that from a long gap between two readings, so a
/// waiter must read it at least every `max_sleep`. It is not thread-safe.
class RunningClock {
 public:
  static constexpr std::chrono::milliseconds max_sleep{100};

  Clock::time_point now() {
    const Clock::time_point real = Clock::now();
    if (real - read_at_ > max_gap) {
      running_since_ = real - max_gap;
      skipped_ += running_since_ - read_at_;
    }
    read_at_ = real;
    return real - skipped_;
  }

  /// Converts a past time of `Clock` to this clock. Any time before the last gap maps to that gap.
  Clock::time_point at(Clock::time_point real) {
    const Clock::time_point current = now();
    return std::min(current, std::max(real, running_since_) - skipped_);
  }

 private:
  static constexpr std::chrono::milliseconds max_gap{250};

  Clock::time_point read_at_ = Clock::now();
  Clock::time_point running_since_ = read_at_;
  Clock::duration skipped_{};
};

inline constexpr std::chrono::milliseconds default_timeout = std::chrono::minutes{10};

/// A timeout of zero means no limit.
inline std::chrono::milliseconds timeout_of(const Config& config) {
  return config.timeout.value_or(default_timeout);
}

/// Returns when a wait that began at `start` times out. If the timeout is zero, or too large for
/// the clock, that is never.
inline Clock::time_point deadline_after(std::chrono::milliseconds timeout,
                                        Clock::time_point start = Clock::now()) {
  constexpr std::chrono::years max_timeout{100};
  return timeout.count() == 0 || timeout > max_timeout ? Clock::time_point::max() : start + timeout;
}

inline std::string duration_text(std::chrono::milliseconds duration) {
  const auto count = duration.count();
  return count % 1000 == 0 ? text("{} s", count / 1000) : text("{} ms", count);
}

}  // namespace ccl::inline v1::detail
