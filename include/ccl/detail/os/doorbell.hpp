#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <chrono>
#include <memory>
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

}  // namespace ccl::inline v1::detail
