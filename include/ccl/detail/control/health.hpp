#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

#include "../../result.hpp"
#include "../util/function.hpp"
#include "../util/lists.hpp"

namespace ccl::inline v1::detail {

/// The number of calls that a rank has completed. The counts wrap around.
struct CallCounts {
  std::uint32_t host = 0;
  std::uint32_t device = 0;
  std::uint32_t has_device = 0;  ///< 0 if the device count could not be read.
};

/// Compares two counts that wrap around.
constexpr bool comes_before(std::uint32_t a, std::uint32_t b) {
  return static_cast<std::int32_t>(a - b) < 0;
}

/// A rank that destroyed its communicator. No call after its last one can finish.
struct Departure {
  int rank = 0;
  std::uint32_t last_call = 0;
};

struct Departures {
  std::optional<Departure> host;
  std::optional<Departure> device;
};

/// What a rank knows of failures and of ranks that have left. Any thread may use it.
class Health {
 public:
  /// Set this before any other thread uses the object.
  Function<void(const Error&)> on_read;

  /// Relaxed: it only says whether to read the failure, and the lock orders that read.
  [[nodiscard]] bool failed() const noexcept { return failed_.load(std::memory_order_relaxed); }

  /// Returns the failure in order to give it to the program, and calls `on_read` with it.
  [[nodiscard, gnu::cold]] MaybeError failure() const {
    MaybeError error = recorded();
    if (error && on_read) on_read(*error);
    return error;
  }

  /// Returns the failure without calling `on_read`.
  [[nodiscard, gnu::cold]] MaybeError recorded() const {
    const std::lock_guard lock{mutex_};
    return failure_;
  }

  /// Keeps the first failure. Returns whether this is the first.
  bool record(const Error& error) {
    const std::lock_guard lock{mutex_};
    if (failure_) return false;
    failure_ = error;
    failed_.store(true, std::memory_order_relaxed);
    return true;
  }

  /// Keeps the departure with the fewest calls. Returns whether that changed.
  bool record_departure(int rank, CallCounts calls) {
    const std::lock_guard lock{mutex_};
    const bool host_changed = keep_earlier(departures_.host, {rank, calls.host});
    const bool device_changed =
        calls.has_device != 0 && keep_earlier(departures_.device, {rank, calls.device});
    return host_changed || device_changed;
  }

  [[nodiscard]] Departures departures() const {
    const std::lock_guard lock{mutex_};
    return departures_;
  }

  /// Returns false if the rank was known to be gone.
  bool record_gone(int rank) {
    const std::lock_guard lock{mutex_};
    if (rank >= count_of(gone_)) gone_.resize(static_cast<std::size_t>(rank) + 1);
    return std::exchange(item(gone_, rank), 1) == 0;
  }

  [[nodiscard]] bool is_gone(int rank) const {
    const std::lock_guard lock{mutex_};
    return rank < count_of(gone_) && item(gone_, rank) != 0;
  }

 private:
  static bool keep_earlier(std::optional<Departure>& known, Departure reported) {
    if (known && !comes_before(reported.last_call, known->last_call)) return false;
    known = reported;
    return true;
  }

  std::atomic<bool> failed_{false};
  mutable std::mutex mutex_;
  MaybeError failure_;
  Departures departures_;
  std::vector<int> gone_;
};

}  // namespace ccl::inline v1::detail
