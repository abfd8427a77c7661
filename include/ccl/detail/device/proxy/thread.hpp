#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "../../os/thread.hpp"
#include "connection.hpp"

namespace ccl::inline v1::detail {

/// A thread that keeps some proxy connections moving.
class ProxyThread {
 public:
  ProxyThread(Network& network, const Health& health) : network_{network}, health_{health} {}
  ProxyThread(const ProxyThread&) = delete;
  ProxyThread& operator=(const ProxyThread&) = delete;
  ~ProxyThread() { begin_to_stop(); }

  [[gnu::cold]] MaybeError start(std::vector<ProxyConnection*> proxy_connections) {
    proxy_connections_ = std::move(proxy_connections);
    auto doorbell = Doorbell::create();
    if (!doorbell) return doorbell.error();
    doorbell_ = std::move(*doorbell);
    Result<Thread> thread = Thread::start("ccl-proxy", [this] { serve(); });
    if (!thread) return thread.error();
    thread_ = std::move(*thread);
    return {};
  }

  void wake() const {
    // Relaxed: a ring that is missed costs one nap.
    if (napping_.load(std::memory_order_relaxed)) doorbell_->ring();
  }

  /// It takes leave of the peers' proxies, or gives up on them after a moment.
  void begin_to_stop() {
    // Relaxed: it guards no data.
    stopping_.store(true, std::memory_order_relaxed);
    if (thread_) doorbell_->ring();
  }

  /// Not a join: at exit, the thread may be held up for good by a lock of the exiting one.
  void await_stop() {
    std::unique_lock lock{mutex_};
    ended_.wait_for(lock, 2 * leave_taking, [this] { return has_ended_ || !thread_; });
  }

 private:
  static constexpr std::chrono::seconds leave_taking{2};

  void serve() {
    Clock::time_point busy_at = Clock::now();
    Clock::time_point deadline = Clock::time_point::max();
    while (!health_.failed()) {
      bool moved = false;
      for (ProxyConnection* proxy_connection : proxy_connections_)
        moved = proxy_connection->advance(network_) || moved;
      const Clock::time_point now = Clock::now();
      if (stopping_.load(std::memory_order_relaxed)) {
        deadline = std::min(deadline, now + leave_taking);
        bool closed = true;
        for (ProxyConnection* proxy_connection : proxy_connections_)
          closed = proxy_connection->close() && closed;
        if (closed || now >= deadline) break;
      }
      if (moved || rest(now - busy_at)) busy_at = Clock::now();
    }
    const std::lock_guard lock{mutex_};
    has_ended_ = true;
    ended_.notify_all();
  }

  /// Nothing tells when a kernel starts, so a nap is a small share of the time since the last work.
  /// Returns whether a launch ended it.
  bool rest(Clock::duration idle) {
    using namespace std::chrono_literals;
    if (idle < 2ms) {
      if (idle > 20us) ::sched_yield();
      return false;
    }
    napping_.store(true, std::memory_order_relaxed);
    pollfd bell = doorbell_->as_pollfd();
    sleep_on({&bell, 1}, std::min<Clock::duration>(idle / 32, 4ms));
    napping_.store(false, std::memory_order_relaxed);
    if (bell.revents != 0) doorbell_->silence();
    return bell.revents != 0;
  }

  Network& network_;
  const Health& health_;
  std::vector<ProxyConnection*> proxy_connections_;
  std::shared_ptr<Doorbell> doorbell_;
  std::atomic<bool> napping_{false};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable ended_;
  bool has_ended_ = false;
  Thread thread_;
};

}  // namespace ccl::inline v1::detail
