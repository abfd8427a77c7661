#pragma once

#include <list>
#include <memory>
#include <utility>

#include "../util/function.hpp"
#include "fork_guard.hpp"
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
    entry_ = hooks_.all.insert(hooks_.all.end(), this);
  }
  ExitHook(const ExitHook&) = delete;
  ExitHook& operator=(const ExitHook&) = delete;
  ~ExitHook() {
    const auto lock = hooks_.watch.hold();
    hooks_.all.erase(entry_);
  }

  [[gnu::visibility("hidden")]] static void run_all(Stage stage) {
    std::list<std::shared_ptr<Latch>> pending;
    {
      const auto lock = hooks().watch.hold();
      for (ExitHook* hook : hooks().all) {
        if (!hook->guard_.original() || !hook->action_ || hook->stage_ != stage) continue;
        pending.push_back(std::exchange(hook->action_, {})());
      }
    }
    for (const std::shared_ptr<Latch>& latch : pending) {
      if (latch) latch->wait();
    }
  }

 private:
  struct Hooks {
    ForkWatch& watch = ForkWatch::get();
    std::list<ExitHook*> all;
  };

  /// Each shared library has its own list, so that unloading one leaves the others' hooks alone.
  [[gnu::visibility("hidden")]] static Hooks& hooks() {
    static Hooks& instance = *new Hooks;
    return instance;
  }

  Hooks& hooks_ = hooks();
  Action action_;
  Stage stage_;
  ForkGuard guard_;
  std::list<ExitHook*>::iterator entry_;
};

[[gnu::destructor, gnu::visibility("hidden")]] inline void run_exit_hooks() {
  ExitHook::run_all(ExitHook::Stage::prepare);
  ExitHook::run_all(ExitHook::Stage::finish);
}

}  // namespace ccl::inline v1::detail
