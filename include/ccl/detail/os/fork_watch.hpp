#pragma once

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <mutex>
#include <vector>

namespace ccl::inline v1::detail {

/// Closes the library's sockets in a forked child, where they would hide the parent's death. Each
/// shared library may have its own, so whoever uses one keeps a pointer to it.
class ForkWatch {
 public:
  /// Never destroyed, since a communicator may outlive any static.
  static ForkWatch& get() {
    static ForkWatch& only = *new ForkWatch;
    return only;
  }

  /// How many forks led to this process. Relaxed: it changes only while there is one thread.
  [[nodiscard]] unsigned generation() const { return generation_.load(std::memory_order_relaxed); }

  /// No fork happens while it is held.
  [[nodiscard]] std::unique_lock<std::mutex> hold() { return std::unique_lock{mutex_}; }

  /// Under `hold`.
  void mark(int descriptor, bool close_in_child) {
    const auto index = static_cast<std::size_t>(descriptor);
    if (index >= marked_.size()) marked_.resize(index + 1);
    marked_[index] = close_in_child ? 1 : 0;
  }

 private:
  ForkWatch() {
    ::pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                     [] { get().enter_child(); });
  }

  void enter_child() {
    for (std::size_t index = 0; index < marked_.size(); ++index) {
      if (marked_[index] != 0) ::close(static_cast<int>(index));
    }
    marked_.clear();
    generation_.fetch_add(1, std::memory_order_relaxed);
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::vector<char> marked_;
  std::atomic<unsigned> generation_{0};
};

}  // namespace ccl::inline v1::detail
