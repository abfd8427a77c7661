#pragma once

#include "../interface.hpp"
#include "thread.hpp"

namespace ccl::inline v1::detail {

/// Forwards messages to and from the peers that a rank's GPU cannot reach. Kernels use its queues
/// like any others. So it knows nothing of calls or streams, and graphs replay without its help.
class Proxy {
 public:
  explicit Proxy(const DeviceStart& start) : start_{start} {}
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy() { stop(); }

  [[gnu::cold]] MaybeError start(int threads) {
    while (count_of(threads_) < threads) {
      if (MaybeError error =
              threads_.emplace_back(start_.network, start_.membership.control.health()).start())
        return error;
    }
    return {};
  }

  /// Makes the link of a group, whose memory must outlive the proxy. The peer must do so too.
  [[gnu::cold]] void add(const ProxyGroup& group) {
    const Routing& routing = start_.routing;
    const int port = routing.port_to(start_.context.rank(), group.peer, group.ring);
    std::vector<std::string> nics;
    if (port >= 0) nics.push_back(item(routing.own_node().ports, port));
    ProxyConnection& connection = connections_.emplace_back(start_.context, group, std::move(nics));
    item(threads_, group.ring % count_of(threads_)).add(connection);
  }

  /// Wakes the threads that serve a call on that many channels.
  void wake(int channels) const {
    for (int index = 0; index < min(channels, count_of(threads_)); ++index)
      item(threads_, index).wake();
  }

  void stop() {
    for (ProxyThread& thread : threads_) thread.request_stop();
    for (ProxyThread& thread : threads_) thread.await_stop();
  }

 private:
  DeviceStart start_;
  std::deque<ProxyConnection> connections_;
  std::deque<ProxyThread> threads_;
};

}  // namespace ccl::inline v1::detail
