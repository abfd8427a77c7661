#pragma once

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <limits>
#include <list>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "../../result.hpp"
#include "../util/deadline.hpp"
#include "../util/function.hpp"
#include "../util/text.hpp"
#include "descriptor.hpp"
#include "fork_guard.hpp"

namespace ccl::inline v1::detail {

/// Runs callbacks on one thread, and sleeps when there are none to run. `post`, `prompt` and `stop`
/// may be called from anywhere; the rest on the loop's thread, or while the loop is not running.
class EventLoop {
 public:
  /// Cancels a callback when destroyed, which that very callback may do. It must go before the
  /// loop does, and before a watched descriptor is closed.
  class Handle {
   public:
    Handle() = default;
    Handle(Handle&& other) noexcept
        : loop_{std::exchange(other.loop_, nullptr)}, ticket_{other.ticket_} {}
    Handle& operator=(Handle&& other) noexcept {
      Handle taken{std::move(other)};
      std::swap(loop_, taken.loop_);
      std::swap(ticket_, taken.ticket_);
      return *this;
    }
    ~Handle() {
      if (loop_ != nullptr) loop_->cancel(ticket_);
    }

    explicit operator bool() const noexcept { return loop_ != nullptr; }

   private:
    friend EventLoop;
    Handle(EventLoop* loop, std::uint64_t ticket) : loop_{loop}, ticket_{ticket} {}

    EventLoop* loop_ = nullptr;
    std::uint64_t ticket_ = 0;
  };
  using Watch = Handle;
  using Timer = Handle;

  [[gnu::cold]] static Result<std::unique_ptr<EventLoop>> create() {
    std::unique_ptr<EventLoop> loop{new EventLoop};
    loop->epoll_ = Descriptor{::epoll_create1(EPOLL_CLOEXEC)};
    if (loop->epoll_) loop->bell_ = Descriptor{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    if (!loop->bell_ || !loop->control(EPOLL_CTL_ADD, loop->bell_.get(), EPOLLIN, bell_ticket)) {
      return system_error(errno, "cannot make an event loop");
    }
    return {std::move(loop)};
  }

  [[gnu::noinline]] void post(Function<void()> task) {
    const std::lock_guard lock{mutex_};
    posted_.push_back({0, {}, std::move(task)});
    ring();
  }

  /// Like `post`, without allocating. A loop has one such task, which must outlive its runs. It
  /// runs once for any number of calls.
  void prompt(const Function<void()>& task) {
    const std::lock_guard lock{mutex_};
    prompted_ = &task;
    ring();
  }

  /// Ends the current `run`, or else the next one, once the tasks posted so far are done.
  void stop() {
    const std::lock_guard lock{mutex_};
    stopping_ = true;
    ring();
  }

  void run() {
    while (run_posted()) {
      std::array<epoll_event, 64> ready{};
      const int count = ::epoll_wait(epoll_.get(), ready.data(), int{ready.size()}, sleep_time());
      for (int i = 0; i < count; ++i) {
        const epoll_event& event = ready[static_cast<std::size_t>(i)];
        dispatch(event.data.u64, event.events);
      }
      run_timers();
    }
  }

  /// Level-triggered. A new watch of a descriptor replaces the old one. If the kernel has no room
  /// for it, the callback gets EPOLLERR once.
  [[nodiscard, gnu::noinline]] Watch watch(int fd, std::uint32_t events,
                                           Function<void(std::uint32_t)> callback) {
    const std::uint64_t ticket = next_ticket(static_cast<std::uint32_t>(fd));
    const auto index = static_cast<std::size_t>(fd);
    if (index >= watchers_.size()) watchers_.resize(index + 1);
    const bool replaced =
        watchers_[index].ticket != 0 && control(EPOLL_CTL_MOD, fd, events, ticket);
    if (!replaced && !control(EPOLL_CTL_ADD, fd, events, ticket)) {
      post([this, ticket] { dispatch(ticket, EPOLLERR); });
    }
    watchers_[index].ticket = ticket;
    watchers_[index].callback.swap(callback);
    return {this, ticket};
  }

  /// The time by which timers are due. It stands still while the process is suspended, and nearly
  /// so while there is no timer.
  [[nodiscard]] Clock::time_point now() { return clock_.now(); }
  [[nodiscard]] Clock::time_point time_at(Clock::time_point real) { return clock_.at(real); }

  /// Calls back once. A delay of zero means on the loop's next turn.
  [[nodiscard, gnu::noinline]] Timer after(std::chrono::milliseconds delay,
                                           Function<void()> callback) {
    const Clock::time_point due = delay.count() > 0 ? deadline_after(delay, now()) : now();
    return add_timer(due, {}, std::move(callback));
  }

  /// Calls back at intervals, and allocates nothing meanwhile.
  [[nodiscard]] Timer every(std::chrono::milliseconds interval, Function<void()> callback) {
    return add_timer(now() + interval, interval, std::move(callback));
  }

 private:
  struct Watcher {
    std::uint64_t ticket = 0;
    Function<void(std::uint32_t)> callback;
  };
  struct Task {
    std::uint64_t ticket;
    Clock::time_point due;
    Function<void()> callback;
    std::chrono::milliseconds interval{};
  };

  static constexpr std::uint64_t bell_ticket = 0;
  static constexpr std::uint32_t no_descriptor = std::numeric_limits<std::uint32_t>::max();

  EventLoop() = default;

  /// A serial number above the descriptor, so that an event never reaches a later user of it.
  std::uint64_t next_ticket(std::uint32_t fd) {
    if (++serial_ == 0) ++serial_;
    return (std::uint64_t{serial_} << 32) | fd;
  }

  bool control(int operation, int fd, std::uint32_t events, std::uint64_t ticket) {
    epoll_event event{};
    event.events = events;
    event.data.u64 = ticket;
    return ::epoll_ctl(epoll_.get(), operation, fd, &event) == 0;
  }

  /// Called with the mutex held, since the loop may be destroyed as soon as it sees the news.
  void ring() { ::eventfd_write(bell_.get(), 1); }

  // Callbacks leave their container before they are called or destroyed: either may change it.

  [[gnu::noinline]] void cancel(std::uint64_t ticket) {
    const auto fd = static_cast<std::uint32_t>(ticket);
    if (fd == no_descriptor) {
      if (repeating_ == ticket) repeating_ = 0;
      auto timer = timers_.begin();
      while (timer != timers_.end() && timer->ticket != ticket) ++timer;
      std::list<Task> cancelled;
      if (timer != timers_.end()) cancelled.splice(cancelled.end(), timers_, timer);
    } else if (watchers_[fd].ticket == ticket) {
      const Watcher cancelled = std::exchange(watchers_[fd], {});
      if (guard_.original()) control(EPOLL_CTL_DEL, static_cast<int>(fd), 0, 0);
    }
  }

  void dispatch(std::uint64_t ticket, std::uint32_t events) {
    if (ticket == bell_ticket) {
      eventfd_t rings = 0;
      ::eventfd_read(bell_.get(), &rings);
      return;
    }
    const auto fd = static_cast<std::uint32_t>(ticket);
    if (watchers_[fd].ticket != ticket) return;
    Function<void(std::uint32_t)> callback;
    callback.swap(watchers_[fd].callback);
    callback(events);
    if (watchers_[fd].ticket == ticket) callback.swap(watchers_[fd].callback);
  }

  std::list<Task>::iterator timer_after(Clock::time_point time) {
    auto later = timers_.begin();
    while (later != timers_.end() && later->due <= time) ++later;
    return later;
  }

  [[gnu::noinline]] Timer add_timer(Clock::time_point due, std::chrono::milliseconds interval,
                                    Function<void()> callback) {
    const std::uint64_t ticket = next_ticket(no_descriptor);
    timers_.insert(timer_after(due), {ticket, due, std::move(callback), interval});
    return {this, ticket};
  }

  void run_timers() {
    const Clock::time_point start = now();
    while (!timers_.empty() && timers_.front().due < start) {
      std::list<Task> running;
      running.splice(running.end(), timers_, timers_.begin());
      Task& task = running.front();
      repeating_ = task.interval.count() != 0 ? task.ticket : 0;
      task.callback();
      if (std::exchange(repeating_, 0) == 0) continue;
      task.due = start + task.interval;
      timers_.splice(timer_after(task.due), running);
    }
  }

  /// False if the loop is to stop.
  bool run_posted() {
    std::list<Task> tasks;
    std::unique_lock lock{mutex_};
    tasks.swap(posted_);
    const bool stopping = std::exchange(stopping_, false);
    const Function<void()>* const prompted = std::exchange(prompted_, nullptr);
    lock.unlock();
    if (prompted != nullptr) (*prompted)();
    for (; !tasks.empty(); tasks.pop_front()) tasks.front().callback();
    return !stopping;
  }

  /// In milliseconds, or -1 for no limit.
  [[nodiscard]] int sleep_time() {
    if (timers_.empty()) return -1;
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(timers_.front().due - now());
    return static_cast<int>(
        std::clamp<std::int64_t>(left.count(), 0, RunningClock::longest_sleep.count()));
  }

  Descriptor epoll_;
  Descriptor bell_;
  ForkGuard guard_;
  RunningClock clock_;
  std::uint32_t serial_ = 0;
  std::vector<Watcher> watchers_;  ///< By descriptor.
  std::list<Task> timers_;         ///< Soonest first.
  std::uint64_t repeating_ = 0;    ///< The running timer, if it is to run again.

  std::mutex mutex_;  ///< Guards what follows.
  std::list<Task> posted_;
  const Function<void()>* prompted_ = nullptr;
  bool stopping_ = false;
};

using Watch = EventLoop::Watch;
using Timer = EventLoop::Timer;

}  // namespace ccl::inline v1::detail
