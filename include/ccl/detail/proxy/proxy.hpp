#pragma once

#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "../device/interface.hpp"
#include "relay.hpp"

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
    std::vector<std::vector<Conduit*>> shares(static_cast<std::size_t>(threads));
    for (const ProxyLayout::Group& group : proxy->layout_.groups()) {
      const int port = start.routing.port_of(start.context.rank(), group.channel, true);
      std::vector<std::string> nics;
      if (port >= 0) nics.push_back(item(start.routing.own_node.ports, port));
      item(shares, group.channel % threads)
          .push_back(
              &proxy->conduits_.emplace_back(start.context, proxy->layout_, group, memory, nics));
    }
    for (std::vector<Conduit*>& share : shares) {
      Relay& relay = proxy->relays_.emplace_back(start.network, start.membership.control.health());
      if (MaybeError error = relay.start(std::move(share))) return *error;
    }
    return proxy;
  }

  Proxy(ProxyLayout layout, int size)
      : layout_{std::move(layout)}, prepared_(static_cast<std::size_t>(patterns * (size + 1))) {}
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy() { stop(); }

  /// Before a launch. Has the links made that the first `lanes` of a schedule use.
  void prepare(Schedule schedule, int lanes) {
    const int first = is_transfer(schedule.pattern) ? layout_.sizes().lanes : 0;
    int& prepared = item(
        prepared_, larger(schedule.root + 1, 0) * patterns + static_cast<int>(schedule.pattern));
    for (; prepared < lanes; ++prepared) request_links(schedule, first + prepared);
    for (int lane = first; lane < first + smaller(lanes, count_of(relays_)); ++lane)
      item(relays_, lane % count_of(relays_)).wake();
  }

  void stop() {
    for (Relay& relay : relays_) relay.begin_to_stop();
    for (Relay& relay : relays_) relay.await_stop();
  }

 private:
  static constexpr int patterns = static_cast<int>(Pattern::tree_broadcast) + 1;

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

  ProxyLayout layout_;
  /// By root and pattern, how many lanes have their links.
  std::vector<int> prepared_;
  std::deque<Conduit> conduits_;
  std::deque<Relay> relays_;
};

}  // namespace ccl::inline v1::detail
