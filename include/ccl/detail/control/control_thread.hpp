#pragma once

#include "../os/event_loop.hpp"
#include "../os/thread.hpp"

namespace ccl::inline v1::detail {

/// The thread that runs the control planes of a rank's communicator and of its splits. It ends
/// with the last of them.
class ControlThread {
 public:
  explicit ControlThread(std::unique_ptr<EventLoop> loop) : loop_{std::move(loop)} {}

  [[nodiscard]] EventLoop& loop() const { return *loop_; }

  /// The first communicator calls this, and must then add itself.
  [[gnu::cold]] MaybeError start() {
    auto thread = Thread::start("ccl-control", [this] {
      loop_->run();
      if (last_left_) last_left_->open();
    });
    if (!thread) return thread.error();
    thread_ = std::move(*thread);
    return {};
  }

  /// Call this before anything is destroyed that the thread's own loop calls.
  [[gnu::cold]] void join() {
    loop_->stop();
    thread_ = {};
  }

  // Only the control thread may call the remaining functions.

  void add_user() noexcept { ++users_; }

  /// Opens `left`. For the last user it waits until the loop has ended, since the user's library
  /// may be unloaded next.
  void remove_user(const std::shared_ptr<Latch>& left) noexcept {
    if (--users_ != 0) return left->open();
    last_left_ = left;
    loop_->stop();
  }

 private:
  std::unique_ptr<EventLoop> loop_;
  int users_ = 0;
  std::shared_ptr<Latch> last_left_;
  Thread thread_;
};

}  // namespace ccl::inline v1::detail
