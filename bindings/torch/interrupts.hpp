#pragma once

#include <atomic>
#include <csignal>

namespace ccl_torch {

/// Counts SIGINTs on their way to Python's handler. A thread that waits for one of PyTorch's
/// futures, as DDP's backward pass does, never looks for signals, so another thread must end the
/// wait.
class Interrupts {
 public:
  /// Call this with the GIL, and only while Ctrl-C raises KeyboardInterrupt. It lasts until the
  /// program sets a handler of its own.
  static void watch() {
    struct sigaction action{};
    ::sigaction(SIGINT, nullptr, &action);
    const bool is_plain = (action.sa_flags & SA_SIGINFO) == 0 && action.sa_handler != SIG_DFL &&
                          action.sa_handler != SIG_IGN;
    // Any other handler than the first may itself pass the signal on to this one.
    if (!is_plain || (next != nullptr && next != action.sa_handler)) return;
    next = action.sa_handler;
    action.sa_handler = [](int signal) {
      ++seen;
      next.load()(signal);
    };
    ::sigaction(SIGINT, &action, nullptr);
  }

  static unsigned count() { return seen; }

 private:
  // They are atomic for the signal handler's sake, and too rarely used to need a weaker order.
  static inline std::atomic<void (*)(int)> next{nullptr};
  static inline std::atomic<unsigned> seen{0};
};

}  // namespace ccl_torch
