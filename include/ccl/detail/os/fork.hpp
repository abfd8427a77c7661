#pragma once

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "../util/lists.hpp"
#include "descriptor.hpp"

namespace ccl::inline v1::detail {

/// The library's `pthread_atfork` handler. It closes the library's sockets in a forked child, since
/// peers would otherwise not notice that the parent has died. Each shared library may have its own
/// instance, so a user must keep a pointer to the one that it started with.
class ForkWatch {
 public:
  /// The instance is never destroyed, since a communicator may outlive any static object.
  static ForkWatch& get() {
    static ForkWatch& instance = *new ForkWatch;
    return instance;
  }

  /// Counts the forks that led to this process. Relaxed: it changes only while there is one thread.
  [[nodiscard]] unsigned generation() const { return generation_.load(std::memory_order_relaxed); }

  /// No thread can fork while the returned lock is held.
  [[nodiscard]] std::unique_lock<std::mutex> hold() { return std::unique_lock{mutex_}; }

  /// Calls `open()`, and makes the descriptor that it returns close on fork. Preserves its errno.
  template <class Open>
  static Descriptor close_on_fork(const Open& open) {
    const auto no_fork = get().hold();
    return get().track(Descriptor{open()});
  }

 private:
  ForkWatch() {
    ::pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                     [] { get().reset_in_child(); });
  }

  Descriptor track(Descriptor socket) {
    if (!socket) return socket;
    while (socket.fd_ >= count_of(tracked_)) tracked_.push_back(0);
    item(tracked_, socket.fd_) = 1;
    socket.generation_ = generation();
    socket.close_ = [](int fd, unsigned opened_in) noexcept {
      if (get().generation() != opened_in) return;
      const auto no_fork = get().hold();
      item(get().tracked_, fd) = 0;
      ::close(fd);
    };
    return socket;
  }

  void reset_in_child() {
    for (int fd = 0; fd < count_of(tracked_); ++fd) {
      if (item(tracked_, fd) != 0) ::close(fd);
    }
    tracked_.clear();
    generation_.fetch_add(1, std::memory_order_relaxed);
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::vector<int> tracked_;  ///< A flag for each descriptor.
  std::atomic<unsigned> generation_{0};
};

/// Tells an object from its copy in a forked child. The copy has lost its threads and sockets, and
/// shares its epoll sets with the original, so its destructor must leave them all as they are.
class ForkGuard {
 public:
  [[nodiscard]] bool original() const noexcept { return watch_->generation() == generation_; }

 private:
  const ForkWatch* watch_ = &ForkWatch::get();
  unsigned generation_ = watch_->generation();
};

/// Returns the process's one `T`. It is never destroyed, since a communicator may outlive any
/// static. A forked child gets a new one.
template <class T>
T& instance_of_process() {
  struct Instance {
    Instance* of_parent_process = nullptr;  ///< Only keeps that reachable for leak checkers.
    ForkGuard guard{};
    T value{};
  };
  static Instance* current = nullptr;
  const auto no_fork = ForkWatch::get().hold();
  if (current == nullptr || !current->guard.original()) current = new Instance{current};
  return current->value;
}

}  // namespace ccl::inline v1::detail
