#pragma once

#include "../control/listeners.hpp"
#include "../status/monitor.hpp"
#include "spare_links.hpp"

namespace ccl::inline v1::detail {

class LocalConnections;
class StatusServer;

/// What one rank's communicator shares with all that are split from it, directly or not. A shrink
/// starts a new family, since the old one's connections may be what has failed.
struct Family {
  [[gnu::cold]] static Result<std::shared_ptr<Family>> create() {
    Result<std::unique_ptr<EventLoop>> loop = EventLoop::create();
    if (!loop) return loop.error();
    return std::make_shared<Family>(std::move(*loop));
  }

  explicit Family(std::unique_ptr<EventLoop> loop) : thread{std::move(loop)} {}
  Family(const Family&) = delete;
  Family& operator=(const Family&) = delete;
  [[gnu::cold]] ~Family() { thread.join(); }

  ControlThread thread;
  /// Authenticates the sockets between the ranks. It is set before the thread starts.
  Key key{};
  WaitTotals wait_totals;
  // Only the control thread uses these three. A shared_ptr erases the destructor, so a program that
  // asks for no socket has no socket code.
  std::shared_ptr<Listeners> listeners;
  std::shared_ptr<LocalConnections> connections;
  std::shared_ptr<StatusServer> status;
  SpareLinks spare_links;
  /// Each split whose links keep their sockets holds a copy, so that they can be counted.
  std::shared_ptr<void> socket_allowance = std::make_shared<char>();
};

}  // namespace ccl::inline v1::detail
