#pragma once

#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "../interface.hpp"
#include "thread.hpp"

namespace ccl::inline v1::detail {

/// Stands in for the peers that a rank's GPU cannot reach. Kernels use its queues as they do any
/// other, so it knows nothing of calls or streams, and a graph can be replayed unseen.
class Proxy {
 public:
  /// The channels are dealt to that many threads.
  [[gnu::cold]] static Result<std::unique_ptr<Proxy>> start(const DeviceStart& start,
                                                            ProxyLayout layout,
                                                            const ProxyMemory& memory,
                                                            int threads) {
    auto proxy = std::make_unique<Proxy>(std::move(layout), start.context.size());
    std::vector<std::vector<ProxyConnection*>> shares(static_cast<std::size_t>(threads));
    for (const ProxyLayout::Group& group : proxy->layout_.groups()) {
      const int port = start.routing.port_of(start.context.rank(), group.link_id, true);
      std::vector<std::string> nics;
      if (port >= 0) nics.push_back(item(start.routing.own_node.ports, port));
      item(shares, group.link_id % threads)
          .push_back(&proxy->proxy_connections_.emplace_back(start.context, proxy->layout_, group,
                                                             memory, nics));
    }
    for (std::vector<ProxyConnection*>& share : shares) {
      ProxyThread& proxy_thread =
          proxy->proxy_threads_.emplace_back(start.network, start.membership.control.health());
      if (MaybeError error = proxy_thread.start(std::move(share))) return *error;
    }
    return proxy;
  }

  Proxy(ProxyLayout layout, int size)
      : layout_{std::move(layout)}, prepared_(static_cast<std::size_t>(patterns * (size + 1))) {}
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy() { stop(); }

  /// Before a launch. Has the links made that the first `channels` of a schedule use.
  void prepare(Schedule schedule, int channels) {
    const int first = is_transfer(schedule.pattern) ? layout_.sizes().channels : 0;
    int& prepared =
        item(prepared_, max(schedule.root + 1, 0) * patterns + static_cast<int>(schedule.pattern));
    for (; prepared < channels; ++prepared) request_links(schedule, first + prepared);
    for (int channel = first; channel < first + min(channels, count_of(proxy_threads_)); ++channel)
      item(proxy_threads_, channel % count_of(proxy_threads_)).wake();
  }

  void stop() {
    for (ProxyThread& proxy_thread : proxy_threads_) proxy_thread.begin_to_stop();
    for (ProxyThread& proxy_thread : proxy_threads_) proxy_thread.await_stop();
  }

 private:
  static constexpr int patterns = static_cast<int>(Pattern::tree_broadcast) + 1;

  [[gnu::cold]] void request_links(Schedule schedule, int channel) {
    for (Cursor cursor{schedule, layout_.place(channel), 1}; cursor.advance();) {
      for (const Peers& peers : {cursor.step().from, cursor.step().to}) {
        for (int index = 0; index < peers.count(); ++index) {
          const int group = layout_.group_of(channel, peers[index]);
          if (group >= 0) item(proxy_connections_, group).request();
        }
      }
    }
  }

  ProxyLayout layout_;
  /// By root and pattern, how many channels have their links.
  std::vector<int> prepared_;
  std::deque<ProxyConnection> proxy_connections_;
  std::deque<ProxyThread> proxy_threads_;
};

}  // namespace ccl::inline v1::detail
