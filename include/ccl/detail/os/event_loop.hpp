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

/// An epoll loop with timers, which runs one callback at a time. Any thread may call `post`,
/// `post_preallocated`, `run_now` and `stop`. The other functions must be called from a callback,
/// or while the loop is not running.
///
/// `share` makes a further loop that runs on the same thread, and that can end before the others.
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
    std::unique_ptr<EventLoop> loop{new EventLoop{std::make_shared<Shared>(), Phase::active}};
    const Shared& shared = *loop->shared_;
    const int wakeup = shared.wakeup.as_pollfd().fd;
    if (!shared.epoll || wakeup < 0 || !loop->control(EPOLL_CTL_ADD, wakeup, EPOLLIN, wakeup_id))
      return system_error(errno, "cannot make an event loop");
    return {std::move(loop)};
  }

  /// Any thread may call this. The new loop holds back what is posted to it until `begin`. If it
  /// has begun, it must end before it is destroyed.
  [[nodiscard]] std::unique_ptr<EventLoop> share() const {
    return std::unique_ptr<EventLoop>{new EventLoop{shared_, Phase::waiting}};
  }

  void begin() {
    const std::lock_guard lock{shared_->mutex};
    phase_ = Phase::active;
    shared_->posted.splice(shared_->posted.end(), held_);
    wake();
  }

  /// Drops this loop's callbacks, and all that are posted later. Its handles may then be destroyed
  /// on any thread.
  [[gnu::cold]] void end() {
    Shared& shared = *shared_;
    std::list<Task> dropped;
    std::unique_lock lock{shared.mutex};
    phase_ = Phase::ended;
    take_own(shared.posted, dropped);
    lock.unlock();
    take_own(shared.running, dropped);
    take_own(shared.timers, dropped);
    for (std::size_t fd = 0; fd < shared.watchers.size(); ++fd) {
      if (shared.watchers[fd].owner == this) unwatch(fd);
    }
  }

  [[nodiscard]] bool is_waiting() const { return phase_ == Phase::waiting; }
  [[nodiscard]] bool has_ended() const { return phase_ == Phase::ended; }

  [[gnu::noinline]] void post(Function<void()> task) {
    const std::lock_guard lock{shared_->mutex};
    if (has_ended()) return;
    (is_waiting() ? held_ : shared_->posted).push_back({this, std::move(task)});
    wake();
  }

  /// Like `post`, but allocates nothing. A loop has only one such task, which the caller keeps
  /// alive. Several calls before the task runs make it run once.
  void post_preallocated(const Function<void()>& task) {
    const std::lock_guard lock{shared_->mutex};
    if (has_ended() || spare_.empty()) return;
    spare_.front().preallocated = &task;
    std::list<Task>& queue = is_waiting() ? held_ : shared_->posted;
    queue.splice(queue.end(), spare_);
    wake();
  }

  /// Runs `task` like a callback, but on the calling thread, which spares it two wake-ups. The
  /// tasks that were posted before it or by it run there too. A callback must not call this, and
  /// the caller must hold no lock that a callback takes.
  [[gnu::noinline]] void run_now(const Function<void()>& task) {
    Shared& shared = *shared_;
    const std::lock_guard turn{shared.turn};
    {
      const std::lock_guard lock{shared.mutex};
      shared.is_borrowed = true;
      shared.has_new_timer = false;
    }
    const ScopeExit give_back{[&] {
      const std::lock_guard lock{shared.mutex};
      shared.is_borrowed = false;
      if (shared.has_new_timer || !shared.posted.empty()) shared.wakeup.ring();
    }};
    run_posted();
    task();
    run_posted();
  }

  /// Ends the current `run`, or else the next one, once the tasks posted so far are done.
  void stop() {
    const std::lock_guard lock{shared_->mutex};
    shared_->stopping = true;
    shared_->wakeup.ring();
  }

  /// Runs the callbacks of all loops that share the thread.
  void run() {
    Shared& shared = *shared_;
    std::unique_lock turn{shared.turn};
    while (true) {
      std::unique_lock lock{shared.mutex};
      const bool stopping = std::exchange(shared.stopping, false);
      lock.unlock();
      run_posted();
      if (stopping) return;
      std::array<epoll_event, 64> ready{};
      const int timeout = poll_timeout();
      turn.unlock();
      const int count = ::epoll_wait(shared.epoll.get(), ready.data(), int{ready.size()}, timeout);
      turn.lock();
      for (int i = 0; i < count; ++i) dispatch(item(ready, i).data.u64, item(ready, i).events);
      run_timers();
    }
  }

  /// Watches a descriptor, level-triggered. A new watch of a descriptor replaces the old one. If
  /// the kernel cannot add the watch, the callback gets EPOLLERR once.
  [[nodiscard, gnu::noinline]] Handle watch(int fd, std::uint32_t events,
                                            Function<void(std::uint32_t)> callback) {
    std::vector<Watcher>& watchers = shared_->watchers;
    const std::uint64_t id = next_id(static_cast<std::uint32_t>(fd));
    const auto index = static_cast<std::size_t>(fd);
    if (index >= watchers.size()) watchers.resize(index + 1);
    const bool replaced = watchers[index].id != 0 && control(EPOLL_CTL_MOD, fd, events, id);
    if (!replaced && !control(EPOLL_CTL_ADD, fd, events, id)) {
      post([this, id] { dispatch(id, EPOLLERR); });
    }
    watchers[index].owner = this;
    watchers[index].id = id;
    watchers[index].callback.swap(callback);
    return {this, id};
  }

  /// Returns the time of the timers' clock. It stands still while the process is suspended, and
  /// nearly so while there is no timer.
  [[nodiscard]] Clock::time_point now() { return shared_->clock.now(); }
  [[nodiscard]] Clock::time_point time_at(Clock::time_point real) {
    return shared_->clock.at(real);
  }

  /// Calls back once, on the thread that is in `run`. With a delay of zero, it does so in the
  /// loop's next iteration.
  [[nodiscard, gnu::noinline]] Handle after(std::chrono::milliseconds delay,
                                            Function<void()> callback) {
    const Clock::time_point due = delay.count() > 0 ? deadline_after(delay, now()) : now();
    return add_timer(due, {}, std::move(callback));
  }

  /// Calls back at intervals, and allocates nothing meanwhile. The callback must not end the loop.
  [[nodiscard]] Handle every(std::chrono::milliseconds interval, Function<void()> callback) {
    return add_timer(now() + interval, interval, std::move(callback));
  }

 private:
  enum class Phase : std::uint8_t { waiting, active, ended };

  struct Watcher {
    const EventLoop* owner = nullptr;
    std::uint64_t id = 0;
    Function<void(std::uint32_t)> callback;
  };
  struct Task {
    EventLoop* owner;
    Function<void()> callback{};
    const Function<void()>* preallocated = nullptr;
    // Only a timer has these.
    std::uint64_t id = 0;
    Clock::time_point due{};
    std::chrono::milliseconds interval{};
  };

  /// What the loops of one thread have in common.
  struct Shared {
    Descriptor epoll{::epoll_create1(EPOLL_CLOEXEC)};
    /// It is rung with the mutex held, since the loop may be destroyed as soon as it sees a change.
    Doorbell wakeup;
    ForkGuard guard;

    std::mutex turn;  ///< Callbacks run with it held. It guards the members below.
    RunningClock clock;
    std::uint32_t serial = 0;
    std::vector<Watcher> watchers;  ///< It is indexed by descriptor.
    std::list<Task> running;        ///< The posted tasks that are about to run.
    std::list<Task> timers;         ///< It is sorted by due time.
    std::uint64_t repeating = 0;    ///< The ID of the running timer, if it must run again.
    bool has_new_timer = false;

    std::mutex mutex;  ///< It guards the members below, and the lists of each loop.
    std::list<Task> posted;
    bool is_borrowed = false;  ///< A thread is in `run_now`, and will look at `posted` again.
    bool stopping = false;
  };

  static constexpr std::uint64_t wakeup_id = 0;
  static constexpr std::uint32_t no_descriptor = UINT32_MAX;

  EventLoop(std::shared_ptr<Shared> shared, Phase phase)
      : shared_{std::move(shared)}, phase_{phase} {
    spare_.push_back({this});
  }

  /// This needs the mutex.
  void wake() const {
    if (!shared_->is_borrowed && !is_waiting()) shared_->wakeup.ring();
  }

  /// An ID is a serial number and a descriptor, so an event never reaches the descriptor's next
  /// user.
  std::uint64_t next_id(std::uint32_t fd) {
    if (++shared_->serial == 0) ++shared_->serial;
    return (std::uint64_t{shared_->serial} << 32) | fd;
  }

  bool control(int operation, int fd, std::uint32_t events, std::uint64_t id) {
    epoll_event event{events, {.u64 = id}};
    return ::epoll_ctl(shared_->epoll.get(), operation, fd, &event) == 0;
  }

  // A callback is moved out of its container before it is called or destroyed, since either may
  // change the container.

  void take_own(std::list<Task>& from, std::list<Task>& to) const {
    for (auto task = from.begin(); task != from.end();) {
      const auto current = task++;
      if (current->owner == this) to.splice(to.end(), from, current);
    }
  }

  void unwatch(std::size_t fd) {
    const Watcher cancelled = std::exchange(shared_->watchers[fd], {});
    if (shared_->guard.original()) control(EPOLL_CTL_DEL, static_cast<int>(fd), 0, 0);
  }

  [[gnu::noinline]] void cancel(std::uint64_t id) {
    if (has_ended()) return;
    Shared& shared = *shared_;
    const auto fd = static_cast<std::uint32_t>(id);
    if (fd == no_descriptor) {
      if (shared.repeating == id) shared.repeating = 0;
      auto timer = shared.timers.begin();
      while (timer != shared.timers.end() && timer->id != id) ++timer;
      std::list<Task> cancelled;
      if (timer != shared.timers.end()) cancelled.splice(cancelled.end(), shared.timers, timer);
    } else if (shared.watchers[fd].id == id) {
      unwatch(fd);
    }
  }

  void dispatch(std::uint64_t id, std::uint32_t events) {
    if (id == wakeup_id) return shared_->wakeup.clear();
    std::vector<Watcher>& watchers = shared_->watchers;
    const auto fd = static_cast<std::uint32_t>(id);
    if (watchers[fd].id != id) return;
    Function<void(std::uint32_t)> callback;
    callback.swap(watchers[fd].callback);
    callback(events);
    if (watchers[fd].id == id) callback.swap(watchers[fd].callback);
  }

  std::list<Task>::iterator timer_after(Clock::time_point time) {
    auto later = shared_->timers.begin();
    while (later != shared_->timers.end() && later->due <= time) ++later;
    return later;
  }

  [[gnu::noinline]] Handle add_timer(Clock::time_point due, std::chrono::milliseconds interval,
                                     Function<void()> callback) {
    if (has_ended()) return {};
    const std::uint64_t id = next_id(no_descriptor);
    shared_->timers.insert(timer_after(due),
                           {this, std::move(callback), nullptr, id, due, interval});
    shared_->has_new_timer = true;
    return {this, id};
  }

  void run_timers() {
    Shared& shared = *shared_;
    const Clock::time_point start = now();
    while (!shared.timers.empty() && shared.timers.front().due < start) {
      std::list<Task> running;
      running.splice(running.end(), shared.timers, shared.timers.begin());
      Task& task = running.front();
      shared.repeating = task.interval.count() != 0 ? task.id : 0;
      task.callback();
      if (std::exchange(shared.repeating, 0) == 0) continue;
      task.due = start + task.interval;
      shared.timers.splice(timer_after(task.due), running);
    }
  }

  void run_posted() {
    Shared& shared = *shared_;
    std::unique_lock lock{shared.mutex};
    shared.running.splice(shared.running.end(), shared.posted);
    lock.unlock();
    while (!shared.running.empty()) {
      std::list<Task> taken;
      taken.splice(taken.end(), shared.running, shared.running.begin());
      const Task& task = taken.front();
      if (task.callback) {
        task.callback();
        continue;
      }
      lock.lock();
      const Function<void()>& callback = *task.preallocated;
      task.owner->spare_.swap(taken);
      lock.unlock();
      callback();
    }
  }

  /// Returns the timeout for `epoll_wait`.
  [[nodiscard]] int poll_timeout() {
    if (shared_->timers.empty()) return -1;
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(shared_->timers.front().due - now());
    return static_cast<int>(
        std::clamp<std::int64_t>(left.count(), 0, RunningClock::max_sleep.count()));
  }

  std::shared_ptr<Shared> shared_;
  Phase phase_;  ///< It changes only with both locks held.
  std::list<Task> held_;
  std::list<Task> spare_;  ///< The node for `post_preallocated`, unless that is posted.
};

using Watch = EventLoop::Handle;
using Timer = EventLoop::Handle;

}  // namespace ccl::inline v1::detail
