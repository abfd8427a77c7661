#pragma once

#include "../os/address.hpp"
#include "../os/event_loop.hpp"
#include "../os/interfaces.hpp"
#include "../os/thread.hpp"

namespace ccl::inline v1::detail {

/// Resolves a host name again and again, and passes each answer to a callback on the loop. The
/// resolver can block for longer than any timeout, so each lookup has a thread of its own.
class NameWatch {
 public:
  /// `on_answer` must not destroy the watch.
  [[gnu::cold]] NameWatch(EventLoop& loop, HostPort name, std::chrono::milliseconds longest_pause,
                          Function<void(const Result<Routes>&)> on_answer)
      : loop_{loop},
        name_{std::move(name)},
        longest_pause_{longest_pause},
        on_answer_{std::move(on_answer)} {
    timer_ = loop_.after({}, [this] { start_lookup(); });
  }
  NameWatch(const NameWatch&) = delete;
  NameWatch& operator=(const NameWatch&) = delete;

 private:
  struct Lookup {
    HostPort name;
    Result<Routes> answer = Routes{};
    Latch done{};
  };

  [[gnu::cold]] void start_lookup() {
    lookup_ = std::make_shared<Lookup>();
    lookup_->name = name_;
    const auto look_up = [lookup = lookup_] {
      lookup->answer = resolve_addresses(lookup->name);
      lookup->done.open();
    };
    // A process that has no thread to spare can still wait for the answer itself.
    if (Thread::start_detached("ccl-resolve", look_up)) look_up();
    await_answer(std::chrono::milliseconds{1});
  }

  [[gnu::cold]] void await_answer(std::chrono::milliseconds delay) {
    if (!lookup_->done.is_open()) {
      const auto next = std::min(2 * delay, std::chrono::milliseconds{64});
      timer_ = loop_.after(delay, [this, next] { await_answer(next); });
      return;
    }
    pause_ = std::min(2 * pause_, longest_pause_);
    timer_ = loop_.after(pause_, [this] { start_lookup(); });
    on_answer_(lookup_->answer);
  }

  EventLoop& loop_;
  HostPort name_;
  std::chrono::milliseconds longest_pause_;
  std::chrono::milliseconds pause_{50};
  Function<void(const Result<Routes>&)> on_answer_;
  std::shared_ptr<Lookup> lookup_;
  Timer timer_;
};

}  // namespace ccl::inline v1::detail
