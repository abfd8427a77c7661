#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>

namespace bench {

/// Ends the process at once. Unwinding would wait for ranks that are waiting for this one.
[[noreturn]] inline void fail_now(const std::string& reason) {
  (void)std::fflush(stdout);
  (void)std::fprintf(stderr, "benchmark failed: %s\n", reason.c_str());
  std::_Exit(1);
}

/// Ends the process, naming the stage, when one stage lasts longer than the limit.
class Watchdog {
 public:
  explicit Watchdog(std::chrono::seconds limit)
      : thread_{[this, limit](const std::stop_token& stop) { watch(stop, limit); }} {}

  void enter(std::string stage) {
    const std::lock_guard lock{mutex_};
    stage_ = std::move(stage);
    entered_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;

  // `enter` does not wake this thread, which would take a core from a rank being timed.
  void watch(const std::stop_token& stop, std::chrono::seconds limit) {
    std::unique_lock lock{mutex_};
    std::condition_variable_any sleep;
    while (!stop.stop_requested()) {
      const Clock::time_point deadline = entered_ + limit;
      if (Clock::now() >= deadline) {
        fail_now("timed out after " + std::to_string(limit.count()) + " s in: " + stage_);
      }
      sleep.wait_until(lock, stop, deadline, [] { return false; });
    }
  }

  std::mutex mutex_;
  std::string stage_ = "start-up";
  Clock::time_point entered_ = Clock::now();
  std::jthread thread_;
};

}  // namespace bench
