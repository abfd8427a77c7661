#pragma once

#include "connection.hpp"

namespace ccl::inline v1::detail {

/// A thread that makes progress on some proxy connections.
class ProxyThread {
 public:
  ProxyThread(Network& network, const Health& health) : network_{network}, health_{health} {}
  ProxyThread(const ProxyThread&) = delete;
  ProxyThread& operator=(const ProxyThread&) = delete;
  ~ProxyThread() { request_stop(); }

  [[gnu::cold]] MaybeError start(std::vector<ProxyConnection*> connections) {
    connections_ = std::move(connections);
    auto doorbell = Doorbell::create();
    if (!doorbell) return doorbell.error();
    doorbell_ = std::move(*doorbell);
    Result<Thread> thread = Thread::start("ccl-proxy", [this] { run(); });
    if (!thread) return thread.error();
    thread_ = std::move(*thread);
    return {};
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

  void run() {
    Clock::time_point busy_at = Clock::now();
    Clock::time_point deadline = Clock::time_point::max();
    while (!health_.failed()) {
      bool moved = false;
      for (ProxyConnection* connection : connections_)
        moved = connection->advance(network_) || moved;
      const Clock::time_point now = Clock::now();
      if (stopping_.load(std::memory_order_relaxed)) {
        deadline = std::min(deadline, now + close_timeout);
        bool closed = true;
        for (ProxyConnection* connection : connections_) closed = connection->close() && closed;
        if (closed || now >= deadline) break;
      }
      if (moved || back_off(now - busy_at)) busy_at = Clock::now();
    }
    const std::lock_guard lock{mutex_};
    has_ended_ = true;
    ended_.notify_all();
  }

  /// Nothing signals that a replayed kernel has started, so the thread sleeps only for a small
  /// share of the time that it has been idle. Returns whether a launch woke it.
  bool back_off(Clock::duration idle) {
    using namespace std::chrono_literals;
    if (idle < 2ms) {
      if (idle > 20us) ::sched_yield();
      return false;
    }
    sleeping_.store(true, std::memory_order_relaxed);
    pollfd bell = doorbell_->as_pollfd();
    sleep_on({&bell, 1}, std::min<Clock::duration>(idle / 32, 4ms));
    sleeping_.store(false, std::memory_order_relaxed);
    if (bell.revents != 0) doorbell_->clear();
    return bell.revents != 0;
  }

  Network& network_;
  const Health& health_;
  std::vector<ProxyConnection*> connections_;
  std::shared_ptr<Doorbell> doorbell_;
  std::atomic<bool> sleeping_{false};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable ended_;
  bool has_ended_ = false;
  Thread thread_;
};

}  // namespace ccl::inline v1::detail
