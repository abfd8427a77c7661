#pragma once

#include <sys/prctl.h>

#include <csignal>
#include <memory>

#include "../../result.hpp"
#include "../util/function.hpp"
#include "../util/text.hpp"
#include "fork.hpp"
#include "latch.hpp"

namespace ccl::inline v1::detail {

/// Like std::jthread, but it blocks all signals, and a failure to start is an error value.
class Thread {
 public:
  Thread() = default;
  Thread(Thread&& other) noexcept
      : handle_{other.handle_},
        joinable_{std::exchange(other.joinable_, false)},
        guard_{other.guard_} {}
  Thread& operator=(Thread&& other) noexcept {
    Thread old{std::move(other)};
    std::swap(handle_, old.handle_);
    std::swap(joinable_, old.joinable_);
    std::swap(guard_, old.guard_);
    return *this;
  }
  ~Thread() {
    if (!joinable_ || !guard_.original()) return;
    if (::pthread_equal(handle_, ::pthread_self()) != 0) {
      ::pthread_detach(handle_);
    } else {
      ::pthread_join(handle_, nullptr);
    }
  }

  /// `name` must be a string literal. Debuggers show its first 15 characters.
  [[gnu::cold]] static Result<Thread> start(const char* name, Function<void()> body) {
    auto task = std::make_unique<Task>(Task{name, std::move(body)});

    // The mask is inherited, so no signal can arrive before the thread could block it itself.
    sigset_t all;
    sigset_t old_mask;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &old_mask);
    Thread thread;
    const int failure = ::pthread_create(&thread.handle_, nullptr, &thread_main, task.get());
    ::pthread_sigmask(SIG_SETMASK, &old_mask, nullptr);
    if (failure != 0) return system_error(failure, "cannot start the thread {}", name);

    [[maybe_unused]] const Task* const owned_by_thread = task.release();
    thread.joinable_ = true;
    return {std::move(thread)};
  }

  /// Starts a thread that nobody joins. While it runs, its shared library cannot be unloaded.
  [[gnu::cold]] static MaybeError start_detached(const char* name, Function<void()> body) {
    // The C library does not unload a library that has a pending thread-local destructor.
    struct LibraryPin {
      ~LibraryPin() { asm volatile(""); }
    };
    Latch pinned;
    Result<Thread> thread = start(name, [&pinned, body = std::move(body)] {
      [[maybe_unused]] thread_local const LibraryPin pin;
      pinned.open();
      body();
    });
    if (!thread) return thread.error();
    pinned.wait();
    ::pthread_detach(thread->handle_);
    thread->joinable_ = false;
    return {};
  }

  explicit operator bool() const noexcept { return joinable_; }

 private:
  struct Task {
    const char* name;
    Function<void()> body;
  };

  static void* thread_main(void* argument) {
    const std::unique_ptr<Task> task{static_cast<Task*>(argument)};
    ::prctl(PR_SET_NAME, task->name);
    task->body();
    return nullptr;
  }

  pthread_t handle_{};
  bool joinable_ = false;
  ForkGuard guard_;
};

}  // namespace ccl::inline v1::detail
