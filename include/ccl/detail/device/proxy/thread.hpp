#pragma once

#include <sys/prctl.h>

#include "connection.hpp"
#include "poll_schedule.hpp"

namespace ccl::inline v1::detail {

/// A thread that makes progress on some proxy connections.
class ProxyThread {
 public:
  ProxyThread(Network& network, const Health& health) : network_{network}, health_{health} {}
  ProxyThread(const ProxyThread&) = delete;
  ProxyThread& operator=(const ProxyThread&) = delete;
  ~ProxyThread() { request_stop(); }

  [[gnu::cold]] MaybeError start() {
    auto doorbell = Doorbell::create();
    if (!doorbell) return doorbell.error();
    doorbell_ = std::move(*doorbell);
    Result<Thread> thread = Thread::start("ccl-proxy", [this] { run(); });
    if (!thread) return thread.error();
    thread_ = std::move(*thread);
    return {};
  }

  /// Any thread may call it, after `start`. The connection must live until this thread has stopped.
  [[gnu::cold]] void add(ProxyConnection& connection) {
    const std::lock_guard lock{mutex_};
    added_.push_back(&connection);
    // Relaxed: the mutex guards the list.
    has_added_.store(true, std::memory_order_relaxed);
    doorbell_->ring();
  }

  void wake() const {
    // Relaxed: a missed wake-up costs only one short sleep.
    if (sleeping_.load(std::memory_order_relaxed)) doorbell_->ring();
  }

  /// Makes the thread close its connections in agreement with the peers, or give up after a
  /// timeout.
  void request_stop() {
    // Relaxed: it guards no data.
    stopping_.store(true, std::memory_order_relaxed);
    if (thread_) doorbell_->ring();
  }

  /// Does not join, because at exit the thread may be blocked forever on a lock of the exiting one.
  void await_stop() {
    std::unique_lock lock{mutex_};
    ended_.wait_for(lock, 2 * close_timeout, [this] { return has_ended_ || !thread_; });
  }

 private:
  static constexpr std::chrono::seconds close_timeout{2};
  static constexpr std::chrono::microseconds yield_after{20};
  static constexpr std::chrono::milliseconds sleep_after{2};

  void run() {
    // The default slack of 50 us is longer than the shortest sleep.
    (void)::prctl(PR_SET_TIMERSLACK, 1000UL);
    Clock::time_point busy_at = Clock::now();
    Clock::time_point deadline = Clock::time_point::max();
    while (!health_.failed()) {
      const bool moved = advance(false);
      const Clock::time_point now = Clock::now();
      if (stopping_.load(std::memory_order_relaxed)) {
        deadline = std::min(deadline, now + close_timeout);
        bool closed = true;
        for (ProxyConnection* connection : connections_) closed = connection->close() && closed;
        if (closed || now >= deadline) break;
      }
      if (moved) {
        busy_at = now;
      } else if (now - busy_at > sleep_after || connections_.empty()) {
        if (sleep(busy_at)) busy_at = Clock::now();
      } else if (now - busy_at > yield_after) {
        ::sched_yield();
      }
    }
    const std::lock_guard lock{mutex_};
    has_ended_ = true;
    ended_.notify_all();
  }

  bool advance(bool polls_all) {
    if (has_added_.load(std::memory_order_relaxed)) {
      const std::lock_guard lock{mutex_};
      connections_ = added_;
      has_added_.store(false, std::memory_order_relaxed);
    }
    return schedule_.pass(connections_.size(), polls_all, [this](std::size_t index) {
      return connections_[index]->advance(network_);
    });
  }

  /// Returns true when a message arrives, a call is launched or a kernel has posted something.
  ///
  /// Nothing signals a post, since a kernel may start long after its launch or be replayed, and a
  /// CUDA call here could block behind a kernel that waits for this thread. So the thread looks at
  /// the queues, and at links without a descriptor, each time a small share of the idle time has
  /// passed.
  bool sleep(Clock::time_point idle_since) {
    using namespace std::chrono_literals;
    sleeping_.store(!connections_.empty(), std::memory_order_relaxed);
    wakeups_.assign(1, doorbell_->as_pollfd());
    for (ProxyConnection* connection : connections_) {
      if (const pollfd wakeup = connection->arm(); wakeup.fd >= 0) wakeups_.push_back(wakeup);
    }
    bool has_work = false;
    for (std::uint64_t sleeps = 0; !has_work && !health_.failed(); ++sleeps) {
      // A link in memory may miss a message that is posted while it is being armed.
      for (std::size_t index = 0; sleeps < 2 && index < connections_.size(); ++index)
        has_work = has_work || connections_[index]->missed_message();
      if (has_work) break;
      const auto interval =
          std::clamp<Clock::duration>((Clock::now() - idle_since) / 1024, 30us, 1ms);
      sleep_on(wakeups_, connections_.empty() ? 1s : interval);
      for (const pollfd& wakeup : wakeups_) has_work = has_work || wakeup.revents != 0;
      has_work = has_work || advance(true);
      if (stopping_.load(std::memory_order_relaxed)) break;
    }
    for (ProxyConnection* connection : connections_) connection->disarm();
    sleeping_.store(false, std::memory_order_relaxed);
    if (wakeups_.front().revents != 0) doorbell_->clear();
    return has_work;
  }

  Network& network_;
  const Health& health_;
  /// Others add to the first list, and this thread works on its copy.
  std::vector<ProxyConnection*> added_;
  std::vector<ProxyConnection*> connections_;
  std::atomic<bool> has_added_{false};
  PollSchedule schedule_;
  std::vector<pollfd> wakeups_;
  std::shared_ptr<Doorbell> doorbell_;
  std::atomic<bool> sleeping_{false};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable ended_;
  bool has_ended_ = false;
  Thread thread_;
};

}  // namespace ccl::inline v1::detail
