#pragma once

#include <memory>

#include "../util/function.hpp"
#include "fork.hpp"
#include "latch.hpp"

namespace ccl::inline v1::detail {

/// Runs an action if the process exits while this object is alive. The action runs after all static
/// objects have been destroyed.
class ExitHook {
 public:
  /// An action must not block. If it returns a latch, the exit waits for that.
  using Action = Function<std::shared_ptr<Latch>()>;

  /// The exit waits for all hooks of one stage before it runs those of the next.
  enum class Stage { prepare, finish };

  explicit ExitHook(Action action, Stage stage = Stage::finish)
      : action_{std::move(action)}, stage_{stage} {
    const auto lock = hooks_.watch.hold();
    link_to(nullptr) = this;
  }
  ExitHook(const ExitHook&) = delete;
  ExitHook& operator=(const ExitHook&) = delete;
  ~ExitHook() {
    const auto lock = hooks_.watch.hold();
    link_to(this) = next_;
  }

  [[gnu::visibility("hidden")]] static void run_all(Stage stage) {
    auto lock = hooks().watch.hold();
    run_from(hooks().first, stage, lock);
  }

 private:
  struct Hooks {
    ForkWatch& watch = ForkWatch::get();
    ExitHook* first = nullptr;
  };

  /// Each shared library has its own list, so that unloading one leaves the others' hooks alone.
  [[gnu::visibility("hidden")]] static Hooks& hooks() {
    static Hooks& instance = *new Hooks;
    return instance;
  }

  /// Starts the actions from `hook` on, and then waits for them all without the lock.
  static void run_from(ExitHook* hook, Stage stage, std::unique_lock<std::mutex>& lock) {
    if (hook == nullptr) return lock.unlock();
    const bool is_due = hook->guard_.original() && hook->action_ && hook->stage_ == stage;
    const std::shared_ptr<Latch> latch = is_due ? std::exchange(hook->action_, {})() : nullptr;
    run_from(hook->next_, stage, lock);
    if (latch) latch->wait();
  }

  ExitHook*& link_to(const ExitHook* hook) {
    ExitHook** link = &hooks_.first;
    while (*link != hook) link = &(*link)->next_;
    return *link;
  }

  Hooks& hooks_ = hooks();
  Action action_;
  Stage stage_;
  ForkGuard guard_;
  ExitHook* next_ = nullptr;
};

[[gnu::destructor, gnu::visibility("hidden")]] inline void run_exit_hooks() {
  ExitHook::run_all(ExitHook::Stage::prepare);
  ExitHook::run_all(ExitHook::Stage::finish);
}

}  // namespace ccl::inline v1::detail
