#pragma once

#include <net/if.h>
#include <sys/ioctl.h>

#include <ccl/detail/topo/rails.hpp>
#include <ccl/transport/net_plugin.hpp>
#include <future>

#if defined(CCL_INFO_VERBS)
#include <ccl/transport/verbs.hpp>
#endif

#include "link_result.hpp"

namespace info {

#if defined(CCL_INFO_VERBS)
using Stack = ccl::Stack<ccl::InProcess, ccl::Shm, ccl::NetPlugin, ccl::Verbs, ccl::Tcp>;
#else
using Stack = ccl::Stack<ccl::InProcess, ccl::Shm, ccl::NetPlugin, ccl::Tcp>;
#endif

/// Tests the links between this rank's host and another. The two leaders make a communicator of
/// their own, so its failure harms no other pair.
class HostPair {
 public:
  /// Connects. That may take until a timeout, but little traffic, so many pairs do it at once.
  HostPair(const Meeting& meeting, int host, int pass)
      : meeting_{meeting}, peer_{meeting.leader_of(host)}, pass_{pass} {
    own_.host = meeting.host_of(meeting.rank());
    (void)meeting_.swap(peer_, topic("ready"), 0);
    try {
      comm_ = meeting_.join(peer_, topic("join"), config(), transport_factory<Stack>());
      core_ = comm_.core();
    } catch (const ccl::Error& error) {
      own_.error = error;
    }
    Offer offer{own_.error.has_value()};
    if (core_ != nullptr) {
      const ccl::Reach reach = core_->reach(1 - comm_.rank());
      own_.transport = reach.transport;
      own_.reason = reach.reason;
      // TCP spreads a link over its interfaces by itself.
      if (reach.offloaded) offer.nics = core_->transport->nics(core_->context);
    }
    const Offer other = meeting_.swap(peer_, topic("joined"), offer);
    if (offer.failed || other.failed) {
      rails_.push_back({own_});
      return;
    }
    own_.can_dial = can_dial(core_->membership.peer_info(1 - comm_.rank()).endpoints.network);
    for (const RailPorts& rail : common_rails(offer.nics, other.nics))
      connect({item(offer.nics, rail.own)});
    if (rails_.empty()) connect({});
  }

  /// Measures each rail in turn. The two hosts do nothing else meanwhile.
  std::vector<LinkResult> measure() {
    std::vector<LinkResult> results;
    for (RailTest& rail : rails_) {
      const int index = count_of(results);
      const bool peer_connected =
          meeting_.swap(peer_, topic(text("start {}", index)), rail.end.connected);
      try {
        if (peer_connected && rail.end.connected) measure(*rail.meter, rail.end);
      } catch (const ccl::Error& error) {
        rail.end.error = error;
      }
      if (rail.end.connected && rail.end.interface.empty()) name_interfaces(rail.end);
      const LinkEnd other = meeting_.swap(peer_, topic(text("result {}", index)), rail.end);
      results.push_back(
          {index, is_first() ? std::array{rail.end, other} : std::array{other, rail.end}});
    }
    return results;
  }

 private:
  struct Offer {
    bool failed = false;
    std::vector<std::string> nics{};

    void serialize(Archive& archive) { archive(failed, nics); }
  };

  struct RailTest {
    LinkEnd end;
    std::unique_ptr<LinkMeter> meter{};
  };

  [[nodiscard]] bool is_first() const { return meeting_.rank() < peer_; }
  [[nodiscard]] std::string topic(std::string_view step) const {
    return text("{} {}", pass_, step);
  }

  /// A pair that times out is tried again with more patience, in case its hosts were only busy.
  [[nodiscard]] std::chrono::milliseconds limit() const { return pass_ == 0 ? 3s : 8s; }

  /// The settings that must agree get fixed values, so that the links of a host on which they
  /// differ are measured all the same.
  [[nodiscard]] ccl::Config config() const {
    return {.timeout = limit(),
            .max_ctas = 1,
            .debug = ccl::LogLevel::none,
            .p2p_disable = false,
            .algo = ccl::Algorithm::automatic,
            .zero_copy = true,
            .reproducible = false,
            .host_chunk_size = 64 << 10,
            .device_chunk_size = 64 << 10,
            .p2p_level = ccl::PathLevel::sys,
            .cross_nic = 2};
  }

  void connect(std::vector<std::string> nics) {
    // Calls use none of these channels.
    constexpr std::uint32_t first_channel = 1 << 20;
    const auto channel = first_channel + static_cast<std::uint32_t>(rails_.size());
    RailTest& rail = rails_.emplace_back(RailTest{own_});
    if (!nics.empty()) rail.end.interface = nics.front();
    try {
      rail.meter = std::make_unique<LinkMeter>(
          *core_,
          ccl::LinkSpec{.peer = 1 - comm_.rank(), .channel = channel, .nics = std::move(nics)},
          limit());
      rail.end.connected = true;
    } catch (const ccl::Error& error) {
      rail.end.error = error;
    }
  }

  void measure(LinkMeter& meter, LinkEnd& end) const {
    if (!is_first()) meter.serve();
    end.message = meter.time_message();
    end.byte = meter.time_byte(pass_ == 0 ? 3 : 6);
    meter.finish();
    if (is_first()) meter.serve();
  }

  /// TCP settles on its interfaces only once it has carried data.
  void name_interfaces(LinkEnd& end) const {
    end.interface = core_->membership.connector().interfaces_to(1 - comm_.rank());
    end.mtu = mtu_of(end.interface.substr(0, end.interface.find(',')));
  }

  /// Returns whether any of the addresses accepts a connection within a second.
  static bool can_dial(const Routes& addresses) {
    std::vector<Descriptor> sockets;
    std::vector<pollfd> events;
    for (const SocketAddress& address : addresses) {
      Descriptor socket{::socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
      if (::connect(socket.get(), address.native(), address.native_size()) != 0 &&
          errno != EINPROGRESS)
        continue;
      events.push_back({socket.get(), POLLOUT, 0});
      sockets.push_back(std::move(socket));
    }
    while (!events.empty() && ::poll(events.data(), events.size(), 1000) > 0) {
      if (std::ranges::count(events, POLLOUT, &pollfd::revents) > 0) return true;
      std::erase_if(events, [](const pollfd& event) { return event.revents != 0; });
    }
    return false;
  }

  static int mtu_of(const std::string& interface) {
    ifreq request{};
    interface.copy(request.ifr_name, IFNAMSIZ - 1);
    const Descriptor socket{::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
    return ::ioctl(socket.get(), SIOCGIFMTU, &request) == 0 ? request.ifr_mtu : 0;
  }

  const Meeting& meeting_;
  int peer_;
  int pass_;
  /// What all rails have in common.
  LinkEnd own_;
  AnyCommunicator comm_;
  Core* core_ = nullptr;
  std::vector<RailTest> rails_;
};

/// Tests the links to `hosts`, and returns those of which this rank has the first end. Each of
/// those hosts must name this one in turn.
inline LinkResults test_pairs(const Meeting& meeting, const std::vector<int>& hosts, int pass) {
  // In round r, the hosts whose numbers add up to r are paired. So the pairs of a round are
  // disjoint, there are as many rounds as hosts, and all hosts keep to one order.
  const int rounds_at_once = std::clamp(meeting.spare_ports(), 1, 16);
  const int own = meeting.host_of(meeting.rank());
  const int rounds = meeting.hosts();
  LinkResults results;
  for (int first = 0; first < rounds; first += rounds_at_once) {
    std::vector<std::future<std::unique_ptr<HostPair>>> connecting;
    for (int round = first; round < std::min(first + rounds_at_once, rounds); ++round) {
      const int host = (round + rounds - own) % rounds;
      if (index_of(hosts, host) < 0) continue;
      connecting.push_back(std::async(std::launch::async, [&meeting, host, pass] {
        return std::make_unique<HostPair>(meeting, host, pass);
      }));
    }
    for (const auto& test : connecting) test.wait();
    for (auto& test : connecting) {
      for (LinkResult& link : test.get()->measure()) {
        if (link.ends[0].host == own) results.links.push_back(std::move(link));
      }
    }
  }
  return results;
}

}  // namespace info
