#pragma once

#include <sys/epoll.h>

#include <array>
#include <cstdint>
#include <list>

#include "../util/deadline.hpp"
#include "../util/function.hpp"
#include "doorbell.hpp"
#include "fork.hpp"

namespace ccl::inline v1::detail {

/// An epoll loop with timers, which runs callbacks on one thread. Any thread may call `post`,
/// `post_preallocated` and `stop`. The other functions must be called on the loop's thread, or
/// while the loop is not running.
class EventLoop {
 public:
  /// Cancels a callback when it is destroyed, which the callback itself may do. A handle must be
  /// destroyed before the loop is, and before a watched descriptor is closed.
  class Handle {
   public:
    Handle() = default;
    Handle(Handle&& other) noexcept : loop_{std::exchange(other.loop_, nullptr)}, id_{other.id_} {}
    Handle& operator=(Handle&& other) noexcept {
      Handle old{std::move(other)};
      std::swap(loop_, old.loop_);
      std::swap(id_, old.id_);
      return *this;
    }
    ~Handle() {
      if (loop_ != nullptr) loop_->cancel(id_);
    }

    explicit operator bool() const noexcept { return loop_ != nullptr; }

   private:
    friend EventLoop;
    Handle(EventLoop* loop, std::uint64_t id) : loop_{loop}, id_{id} {}

    EventLoop* loop_ = nullptr;
    std::uint64_t id_ = 0;
  };

  [[gnu::cold]] static Result<std::unique_ptr<EventLoop>> create() {
    std::unique_ptr<EventLoop> loop{new EventLoop};
    const int wakeup = loop->wakeup_.as_pollfd().fd;
    if (!loop->epoll_ || wakeup < 0 || !loop->control(EPOLL_CTL_ADD, wakeup, EPOLLIN, wakeup_id))
      return system_error(errno, "cannot make an event loop");
    return {std::move(loop)};
  }

  [[gnu::noinline]] void post(Function<void()> task) {
    const std::lock_guard lock{mutex_};
    posted_.push_back({0, {}, std::move(task)});
    wakeup_.ring();
  }

  /// Like `post`, but allocates nothing. A loop has only one such task, which the caller keeps
  /// alive. Several calls before the task runs make it run once.
  void post_preallocated(const Function<void()>& task) {
    const std::lock_guard lock{mutex_};
    preallocated_ = &task;
    wakeup_.ring();
  }

  /// Ends the current `run`, or else the next one, once the tasks posted so far are done.
  void stop() {
    const std::lock_guard lock{mutex_};
    stopping_ = true;
    wakeup_.ring();
  }

  void run() {
    while (run_posted()) {
      std::array<epoll_event, 64> ready{};
      const int count = ::epoll_wait(epoll_.get(), ready.data(), int{ready.size()}, poll_timeout());
      for (int i = 0; i < count; ++i) dispatch(item(ready, i).data.u64, item(ready, i).events);
      run_timers();
    }
  }

  /// Watches a descriptor, level-triggered. A new watch of a descriptor replaces the old one. If
  /// the kernel cannot add the watch, the callback gets EPOLLERR once.
  [[nodiscard, gnu::noinline]] Handle watch(int fd, std::uint32_t events,
                                            Function<void(std::uint32_t)> callback) {
    const std::uint64_t id = next_id(static_cast<std::uint32_t>(fd));
    const auto index = static_cast<std::size_t>(fd);
    if (index >= watchers_.size()) watchers_.resize(index + 1);
    const bool replaced = watchers_[index].id != 0 && control(EPOLL_CTL_MOD, fd, events, id);
    if (!replaced && !control(EPOLL_CTL_ADD, fd, events, id)) {
      post([this, id] { dispatch(id, EPOLLERR); });
    }
    watchers_[index].id = id;
    watchers_[index].callback.swap(callback);
    return {this, id};
  }

  /// Returns the time of the timers' clock. It stands still while the process is suspended, and
  /// nearly so while there is no timer.
  [[nodiscard]] Clock::time_point now() { return clock_.now(); }
  [[nodiscard]] Clock::time_point time_at(Clock::time_point real) { return clock_.at(real); }

  /// Calls back once. With a delay of zero, it does so in the loop's next iteration.
  [[nodiscard, gnu::noinline]] Handle after(std::chrono::milliseconds delay,
                                            Function<void()> callback) {
    const Clock::time_point due = delay.count() > 0 ? deadline_after(delay, now()) : now();
    return add_timer(due, {}, std::move(callback));
  }

  /// Calls back at intervals, and allocates nothing meanwhile.
  [[nodiscard]] Handle every(std::chrono::milliseconds interval, Function<void()> callback) {
    return add_timer(now() + interval, interval, std::move(callback));
  }

 private:
  struct Watcher {
    std::uint64_t id = 0;
    Function<void(std::uint32_t)> callback;
  };
  struct Task {
    std::uint64_t id;
    Clock::time_point due;
    Function<void()> callback;
    std::chrono::milliseconds interval{};
  };

  static constexpr std::uint64_t wakeup_id = 0;
  static constexpr std::uint32_t no_descriptor = UINT32_MAX;

  EventLoop() = default;

  /// An ID is a serial number and a descriptor, so an event never reaches the descriptor's next
  /// user.
  std::uint64_t next_id(std::uint32_t fd) {
    if (++serial_ == 0) ++serial_;
    return (std::uint64_t{serial_} << 32) | fd;
  }

  bool control(int operation, int fd, std::uint32_t events, std::uint64_t id) {
    epoll_event event{events, {.u64 = id}};
    return ::epoll_ctl(epoll_.get(), operation, fd, &event) == 0;
  }

  // A callback is moved out of its container before it is called or destroyed, since either may
  // change the container.

  [[gnu::noinline]] void cancel(std::uint64_t id) {
    const auto fd = static_cast<std::uint32_t>(id);
    if (fd == no_descriptor) {
      if (repeating_ == id) repeating_ = 0;
      auto timer = timers_.begin();
      while (timer != timers_.end() && timer->id != id) ++timer;
      std::list<Task> cancelled;
      if (timer != timers_.end()) cancelled.splice(cancelled.end(), timers_, timer);
    } else if (watchers_[fd].id == id) {
      const Watcher cancelled = std::exchange(watchers_[fd], {});
      if (guard_.original()) control(EPOLL_CTL_DEL, static_cast<int>(fd), 0, 0);
    }
  }

  void dispatch(std::uint64_t id, std::uint32_t events) {
    if (id == wakeup_id) return wakeup_.clear();
    const auto fd = static_cast<std::uint32_t>(id);
    if (watchers_[fd].id != id) return;
    Function<void(std::uint32_t)> callback;
    callback.swap(watchers_[fd].callback);
    callback(events);
    if (watchers_[fd].id == id) callback.swap(watchers_[fd].callback);
  }

  std::list<Task>::iterator timer_after(Clock::time_point time) {
    auto later = timers_.begin();
    while (later != timers_.end() && later->due <= time) ++later;
    return later;
  }

  [[gnu::noinline]] Handle add_timer(Clock::time_point due, std::chrono::milliseconds interval,
                                     Function<void()> callback) {
    const std::uint64_t id = next_id(no_descriptor);
    timers_.insert(timer_after(due), {id, due, std::move(callback), interval});
    return {this, id};
  }

  void run_timers() {
    const Clock::time_point start = now();
    while (!timers_.empty() && timers_.front().due < start) {
      std::list<Task> running;
      running.splice(running.end(), timers_, timers_.begin());
      Task& task = running.front();
      repeating_ = task.interval.count() != 0 ? task.id : 0;
      task.callback();
      if (std::exchange(repeating_, 0) == 0) continue;
      task.due = start + task.interval;
      timers_.splice(timer_after(task.due), running);
    }
  }

  /// Returns false if the loop must stop.
  bool run_posted() {
    std::list<Task> tasks;
    std::unique_lock lock{mutex_};
    tasks.swap(posted_);
    const bool stopping = std::exchange(stopping_, false);
    const Function<void()>* const preallocated = std::exchange(preallocated_, nullptr);
    lock.unlock();
    if (preallocated != nullptr) (*preallocated)();
    for (; !tasks.empty(); tasks.pop_front()) tasks.front().callback();
    return !stopping;
  }

  /// Returns the timeout for `epoll_wait`.
  [[nodiscard]] int poll_timeout() {
    if (timers_.empty()) return -1;
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(timers_.front().due - now());
    return static_cast<int>(
        std::clamp<std::int64_t>(left.count(), 0, RunningClock::max_sleep.count()));
  }

  Descriptor epoll_{::epoll_create1(EPOLL_CLOEXEC)};
  /// It is rung with the mutex held, since the loop may be destroyed as soon as it sees a change.
  Doorbell wakeup_;
  ForkGuard guard_;
  RunningClock clock_;
  std::uint32_t serial_ = 0;
  std::vector<Watcher> watchers_;  ///< It is indexed by descriptor.
  std::list<Task> timers_;         ///< It is sorted by due time.
  std::uint64_t repeating_ = 0;    ///< The ID of the running timer, if it must run again.

  std::mutex mutex_;  ///< It guards the members below.
  std::list<Task> posted_;
  const Function<void()>* preallocated_ = nullptr;
  bool stopping_ = false;
};

using Watch = EventLoop::Handle;
using Timer = EventLoop::Handle;

}  // namespace ccl::inline v1::detail
