#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <mutex>
#include <span>

#include "../../result.hpp"
#include "../util/text.hpp"
#include "descriptor.hpp"

namespace ccl::inline v1::detail {

/// Waits for events on the descriptors, for less than a second. A signal ends the wait early.
inline void sleep_on(std::span<pollfd> descriptors, std::chrono::nanoseconds timeout) {
  constexpr std::chrono::nanoseconds second = std::chrono::seconds{1};
  const auto bounded = std::clamp(timeout, {}, second - std::chrono::nanoseconds{1});
  const timespec limit{0, static_cast<long>(bounded.count())};
  (void)::ppoll(descriptors.data(), descriptors.size(), &limit, nullptr);
}

/// An eventfd with which any thread can wake a sleeping one. It stays readable until it is cleared.
class Doorbell {
 public:
  static Result<std::shared_ptr<Doorbell>> create() {
    auto doorbell = std::make_shared<Doorbell>();
    if (!doorbell->event_) return system_error(errno, "cannot create an eventfd");
    return doorbell;
  }

  void ring() const noexcept { (void)::eventfd_write(event_.get(), 1); }

  void clear() const noexcept {
    eventfd_t count = 0;
    (void)::eventfd_read(event_.get(), &count);
  }

  [[nodiscard]] pollfd as_pollfd() const noexcept { return {event_.get(), POLLIN, 0}; }

  void sleep(std::chrono::nanoseconds timeout) const noexcept {
    pollfd bell = as_pollfd();
    sleep_on({&bell, 1}, timeout);
    clear();
  }

 private:
  Descriptor event_{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
};

/// A doorbell that takes a descriptor only while it is open. If there is none to be had, a sleep
/// lasts until its timeout.
class LazyDoorbell {
 public:
  /// Each `open` needs a `close`.
  [[gnu::noinline]] void open() noexcept {
    const std::lock_guard lock{mutex_};
    if (users_++ == 0)
      event_ = Descriptor{::eventfd(has_rung_ ? 1 : 0, EFD_CLOEXEC | EFD_NONBLOCK)};
  }
  [[gnu::noinline]] void close() noexcept {
    const std::lock_guard lock{mutex_};
    if (--users_ == 0) event_ = {};
  }

  [[gnu::noinline]] void ring() noexcept {
    const std::lock_guard lock{mutex_};
    has_rung_ = true;
    if (event_) (void)::eventfd_write(event_.get(), 1);
  }

  [[gnu::noinline]] void clear() noexcept {
    const std::lock_guard lock{mutex_};
    eventfd_t count = 0;
    if (std::exchange(has_rung_, false) && event_) (void)::eventfd_read(event_.get(), &count);
  }

  /// The caller must hold the doorbell open, so the descriptor does not change.
  [[nodiscard]] pollfd as_pollfd() const noexcept { return {event_.get(), POLLIN, 0}; }

  void sleep(std::chrono::nanoseconds timeout) noexcept {
    open();
    pollfd bell = as_pollfd();
    sleep_on({&bell, 1}, timeout);
    clear();
    close();
  }

 private:
  std::mutex mutex_;  ///< Guards what follows.
  Descriptor event_;
  int users_ = 0;
  bool has_rung_ = false;
};

}  // namespace ccl::inline v1::detail
