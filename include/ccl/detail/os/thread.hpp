#pragma once

#include <pthread.h>

#include <csignal>
#include <memory>
#include <string>
#include <utility>

#include "../../result.hpp"
#include "../util/function.hpp"
#include "../util/text.hpp"
#include "fork_guard.hpp"
#include "latch.hpp"

namespace ccl::inline v1::detail {

/// A thread that takes none of the program's signals, and whose failure to start is a value.
class Thread {
 public:
  Thread() = default;
  Thread(Thread&& other) noexcept { swap(other); }
  Thread& operator=(Thread&& other) noexcept {
    Thread{std::move(other)}.swap(*this);
    return *this;
  }
  ~Thread() {
    if (!joinable_ || !guard_.original()) return;
    if (::pthread_equal(handle_, ::pthread_self()) != 0) {
      detach();
    } else {
      ::pthread_join(handle_, nullptr);
    }
  }

  /// Debuggers show the first 15 characters of `name`.
  [[gnu::cold]] static Result<Thread> start(const char* name, Function<void()> body) {
    auto task = std::make_unique<Task>();
    task->name = std::string_view{name}.substr(0, 15);
    task->body = std::move(body);

    // The mask is inherited, so no signal can arrive before the thread could block it itself.
    sigset_t all;
    sigset_t before;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &before);
    Thread thread;
    const int failure = ::pthread_create(&thread.handle_, nullptr, &enter, task.get());
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (failure != 0) return system_error(failure, "cannot start the thread {}", name);

    [[maybe_unused]] const Task* const owned_by_thread = task.release();
    thread.joinable_ = true;
    return {std::move(thread)};
  }

  /// Nobody waits for this one, so it keeps the shared library that it runs in from being unloaded.
  [[gnu::cold]] static MaybeError start_detached(const char* name, Function<void()> body) {
    // The C library unloads nothing that has a thread's destructor still to run.
    struct Anchor {
      ~Anchor() { asm volatile(""); }
    };
    Latch anchored;
    Result<Thread> thread = start(name, [&anchored, body = std::move(body)] {
      [[maybe_unused]] thread_local const Anchor anchor;
      anchored.open();
      body();
    });
    if (!thread) return thread.error();
    anchored.wait();
    thread->detach();
    return {};
  }

  explicit operator bool() const noexcept { return joinable_; }

  void detach() noexcept {
    if (std::exchange(joinable_, false)) ::pthread_detach(handle_);
  }

 private:
  struct Task {
    std::string name;
    Function<void()> body;
  };

  static void* enter(void* argument) {
    const std::unique_ptr<Task> task{static_cast<Task*>(argument)};
    ::pthread_setname_np(::pthread_self(), task->name.c_str());
    task->body();
    return nullptr;
  }

  void swap(Thread& other) noexcept {
    std::swap(handle_, other.handle_);
    std::swap(joinable_, other.joinable_);
    std::swap(guard_, other.guard_);
  }

  pthread_t handle_{};
  bool joinable_ = false;
  ForkGuard guard_;
};

}  // namespace ccl::inline v1::detail
