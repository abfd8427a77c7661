#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "../../result.hpp"
#include "../util/function.hpp"
#include "../util/text.hpp"

namespace ccl::inline v1::detail {

/// How many calls a rank has completed. The counts wrap.
struct CallCounts {
  std::uint32_t host = 0;
  std::uint32_t device = 0;
  /// 0 where the device could not be asked.
  std::uint32_t has_device = 0;
};

constexpr bool comes_before(std::uint32_t a, std::uint32_t b) {
  return static_cast<std::int32_t>(a - b) < 0;
}

/// A rank that destroyed its communicator. Calls after its last can never finish.
struct Departure {
  int rank = 0;
  std::uint32_t last_call = 0;
};

struct Departures {
  std::optional<Departure> host;
  std::optional<Departure> device;
};

/// For an error that the other ranks will see, and that does not say where it arose.
[[gnu::cold]] inline Error own_failure(int rank, const Error& cause) {
  return {cause.code(), text("rank {}: {}", rank, cause.what()), rank};
}

/// The bad news that a rank has heard. Any thread may use it.
class Health {
 public:
  /// Relaxed: it only says whether to look, and the lock orders what is then read.
  [[nodiscard]] bool failed() const noexcept { return failed_.load(std::memory_order_relaxed); }

  /// For whoever hands it to the program.
  [[nodiscard, gnu::cold]] MaybeError failure() const {
    MaybeError error = recorded();
    if (error && on_read_) on_read_(*error);
    return error;
  }

  /// Before any other thread uses this.
  void on_read(Function<void(const Error&)> observer) { on_read_ = std::move(observer); }

  /// For the control threads.
  [[nodiscard]] MaybeError recorded() const {
    const std::lock_guard lock{mutex_};
    return failure_;
  }

  /// The first failure stands. Returns whether this is it.
  bool record(const Error& error) {
    const std::lock_guard lock{mutex_};
    if (failure_) return false;
    failure_ = error;
    failed_.store(true, std::memory_order_relaxed);
    return true;
  }

  /// Keeps whoever left earliest. Returns whether that changed.
  bool record_departure(int rank, CallCounts calls) {
    const std::lock_guard lock{mutex_};
    const bool host_news = keep_earlier(departures_.host, {rank, calls.host});
    const bool device_news =
        calls.has_device != 0 && keep_earlier(departures_.device, {rank, calls.device});
    return host_news || device_news;
  }

  [[nodiscard]] Departures departures() const {
    const std::lock_guard lock{mutex_};
    return departures_;
  }

  /// Returns whether that is news.
  bool record_gone(int rank) {
    const std::lock_guard lock{mutex_};
    const auto index = static_cast<std::size_t>(rank);
    if (index >= gone_.size()) gone_.resize(index + 1);
    return std::exchange(gone_[index], char{1}) == 0;
  }

  [[nodiscard]] bool is_gone(int rank) const {
    const std::lock_guard lock{mutex_};
    const auto index = static_cast<std::size_t>(rank);
    return index < gone_.size() && gone_[index] != 0;
  }

 private:
  static bool keep_earlier(std::optional<Departure>& known, Departure heard) {
    if (known && !comes_before(heard.last_call, known->last_call)) return false;
    known = heard;
    return true;
  }

  std::atomic<bool> failed_{false};
  Function<void(const Error&)> on_read_;
  mutable std::mutex mutex_;
  MaybeError failure_;
  Departures departures_;
  std::vector<char> gone_;
};

}  // namespace ccl::inline v1::detail
