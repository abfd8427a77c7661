#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "../device/interface.hpp"
#include "../os/thread.hpp"
#include "conduit.hpp"

namespace ccl::inline v1::detail {

/// The NICs by which a rank's proxy serves a channel: the plan's one, or none if any will do.
[[gnu::cold]] inline std::vector<std::string> proxy_nics(const Routing& routing, int rank,
                                                         int channel) {
  const int port = routing.port_of(rank, channel, true);
  if (port < 0) return {};
  return {item(routing.own_node.ports, port)};
}

/// A thread that stands in for the peers that a rank's GPU cannot reach. Kernels use its queues as
/// they do any other, so it knows nothing of calls or streams, and a graph can be replayed unseen.
class Proxy {
 public:
  [[gnu::cold]] static Result<std::unique_ptr<Proxy>> start(const DeviceStart& start,
                                                            ProxyLayout layout,
                                                            const ProxyMemory& memory) {
    auto doorbell = Doorbell::create();
    if (!doorbell) return doorbell.error();
    auto proxy = std::make_unique<Proxy>(start, std::move(layout), std::move(*doorbell));
    for (const ProxyLayout::Group& group : proxy->layout_.groups()) {
      proxy->conduits_.emplace_back(start.context, proxy->layout_, group, memory,
                                    proxy_nics(start.routing, start.context.rank(), group.channel));
    }
    Result<Thread> thread = Thread::start("ccl-proxy", [own = proxy.get()] { own->serve(); });
    if (!thread) return thread.error();
    proxy->thread_ = std::move(*thread);
    return proxy;
  }

  Proxy(const DeviceStart& start, ProxyLayout layout, std::shared_ptr<Doorbell> doorbell)
      : network_{start.network},
        health_{start.membership.control.health()},
        layout_{std::move(layout)},
        doorbell_{std::move(doorbell)},
        prepared_(patterns * static_cast<std::size_t>(start.context.size() + 1)) {}
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy() { stop(); }

  /// Before a launch. Has the links made that the first `lanes` of a schedule use.
  void prepare(Schedule schedule, int lanes) {
    int& prepared =
        prepared_[static_cast<std::size_t>(schedule.root < 0 ? 0 : schedule.root + 1) * patterns +
                  static_cast<std::size_t>(schedule.pattern)];
    for (; prepared < lanes; ++prepared)
      request_links(schedule,
                    prepared + (is_transfer(schedule.pattern) ? layout_.sizes().lanes : 0));
    // Relaxed: a ring that is missed costs one nap.
    if (napping_.load(std::memory_order_relaxed)) doorbell_->ring();
  }

  /// Takes leave of the peers' proxies, or gives up on them after a moment.
  void stop() {
    if (!thread_) return;
    // Relaxed: the doorbell orders it.
    stopping_.store(true, std::memory_order_relaxed);
    doorbell_->ring();
    std::unique_lock lock{mutex_};
    ended_.wait_for(lock, 2 * leave_taking, [this] { return has_ended_; });
  }

 private:
  static constexpr std::size_t patterns = static_cast<std::size_t>(Pattern::tree_broadcast) + 1;
  static constexpr std::chrono::seconds leave_taking{2};

  [[gnu::cold]] void request_links(Schedule schedule, int lane) {
    for (Cursor cursor{schedule, layout_.place(lane), 1}; cursor.advance();) {
      for (const Peers& peers : {cursor.step().from, cursor.step().to}) {
        for (int index = 0; index < peers.count(); ++index) {
          const int group = layout_.group_of(lane, peers[index]);
          if (group >= 0) item(conduits_, group).request();
        }
      }
    }
  }

  void serve() {
    Clock::time_point busy_at = Clock::now();
    Clock::time_point deadline = Clock::time_point::max();
    while (!health_.failed()) {
      bool moved = false;
      for (Conduit& conduit : conduits_) moved = conduit.advance(network_) || moved;
      const Clock::time_point now = Clock::now();
      if (stopping_.load(std::memory_order_relaxed)) {
        deadline = std::min(deadline, now + leave_taking);
        bool closed = true;
        for (Conduit& conduit : conduits_) closed = conduit.close() && closed;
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
  ProxyLayout layout_;
  std::shared_ptr<Doorbell> doorbell_;
  std::deque<Conduit> conduits_;
  /// By root and pattern, how many lanes have their links.
  std::vector<int> prepared_;
  std::atomic<bool> napping_{false};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable ended_;
  bool has_ended_ = false;
  Thread thread_;
};

}  // namespace ccl::inline v1::detail
