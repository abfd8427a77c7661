#pragma once

#include "../interface.hpp"
#include "thread.hpp"

namespace ccl::inline v1::detail {

/// Forwards messages to and from the peers that a rank's GPU cannot reach. Kernels use its queues
/// like any others. So it knows nothing of calls or streams, and graphs replay without its help.
class Proxy {
 public:
  /// Spreads the links over `threads` threads.
  [[gnu::cold]] static Result<std::unique_ptr<Proxy>> start(const DeviceStart& start,
                                                            ProxyLayout layout,
                                                            const ProxyMemory& memory,
                                                            int threads) {
    auto proxy = std::make_unique<Proxy>(std::move(layout), start.context.size());
    std::vector<std::vector<ProxyConnection*>> assigned(static_cast<std::size_t>(threads));
    for (const ProxyLayout::Group& group : proxy->layout_.groups()) {
      const int port = start.routing.port_to(start.context.rank(), group.peer, group.link_id);
      std::vector<std::string> nics;
      if (port >= 0) nics.push_back(item(start.routing.own_node().ports, port));
      item(assigned, group.link_id % threads)
          .push_back(&proxy->connections_.emplace_back(start.context, proxy->layout_, group, memory,
                                                       nics));
    }
    for (std::vector<ProxyConnection*>& connections : assigned) {
      ProxyThread& thread =
          proxy->threads_.emplace_back(start.network, start.membership.control.health());
      for (ProxyConnection* connection : connections) thread.add(*connection);
      if (MaybeError error = thread.start()) return *error;
    }
    return proxy;
  }

  Proxy(ProxyLayout layout, int size)
      : layout_{std::move(layout)},
        prepared_(static_cast<std::size_t>(algorithm_count * (size + 1))) {}
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy() { stop(); }

  /// Requests the links that a schedule uses on its first `channels`, and wakes their threads.
  void prepare(Schedule schedule, int channels) {
    const int first = is_transfer(schedule.algorithm) ? layout_.sizes().channels : 0;
    int& prepared = item(prepared_, max(schedule.root + 1, 0) * algorithm_count +
                                        static_cast<int>(schedule.algorithm));
    for (; prepared < channels; ++prepared) request_links(schedule, first + prepared);
    for (int channel = first; channel < first + min(channels, count_of(threads_)); ++channel)
      item(threads_, channel % count_of(threads_)).wake();
  }

  void stop() {
    for (ProxyThread& thread : threads_) thread.request_stop();
    for (ProxyThread& thread : threads_) thread.await_stop();
  }

 private:
  [[gnu::cold]] void request_links(Schedule schedule, int channel) {
    for (Cursor cursor{schedule, layout_.place(channel), 1}; cursor.advance();) {
      for (const Peers& peers : {cursor.step().from, cursor.step().to}) {
        for (int index = 0; index < peers.count(); ++index) {
          const int group = layout_.group_of(channel, peers[index]);
          if (group >= 0) item(connections_, group).request();
        }
      }
    }
  }

  ProxyLayout layout_;
  /// For each root and algorithm, the number of channels whose links have been requested.
  std::vector<int> prepared_;
  std::deque<ProxyConnection> connections_;
  std::deque<ProxyThread> threads_;
};

}  // namespace ccl::inline v1::detail
