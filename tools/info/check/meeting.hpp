#pragma once

#include <ccl/communicator.hpp>
#include <ccl/detail/comm/launched_job.hpp>
#include <thread>

#include "../job_plan.hpp"

namespace info {

using namespace std::chrono_literals;

template <class T>
T or_throw(ccl::Result<T> result) {
  if (!result) throw ccl::Error{result.error()};
  return std::move(*result);
}

template <class T>
T decode(ccl::ByteView bytes) {
  T value{};
  if (Decoder in{bytes}; !unpack(in, value))
    throw ccl::Error{ccl::Errc::mismatch, "the ranks run different versions of ccl-info"};
  return value;
}

/// Carries the check's own messages through the job's root. No rank has to reach another for that,
/// so it works on clusters where no communicator forms. Any thread may call it, and failures are
/// thrown as `ccl::Error`.
class Meeting {
 public:
  /// Returns when all ranks of the launched job have arrived.
  Meeting(RootBootstrap job, const ccl::Config& config) : config_{config}, job_{std::move(job)} {
    // The warnings would be about ranks that wait their turn.
    config_.debug = ccl::LogLevel::none;
    // The root's own token may differ from the one by which this rank gets in.
    job_.token_of_root = &token_;
    std::vector<std::uint64_t> hosts;
    const ccl::PortRange range = config.port_range.value_or(ccl::PortRange{0, spare_ports_});
    const Arrival own{identify_self(config.hostid).host, range.last - range.first};
    for (const ccl::Bytes& offer : all_gather("hosts", pack(own))) {
      const auto [host, spare_ports] = decode<Arrival>(offer);
      spare_ports_ = std::min(spare_ports_, spare_ports);
      if (index_of(hosts, host) < 0) {
        hosts.push_back(host);
        leaders_.push_back(count_of(host_of_));
      }
      host_of_.push_back(index_of(hosts, host));
    }
    job_.token_of_root = nullptr;
    if (hosts.size() > 1 && is_leader()) hold_root();
    // A rank may have to wait while another tests all its pairs.
    config_.timeout = 1min + 10s * hosts.size();
  }

  [[nodiscard]] int rank() const { return job_.rank(); }
  [[nodiscard]] int size() const { return job_.size(); }
  /// Hosts are numbered in the order of their first ranks, which are their leaders.
  [[nodiscard]] int hosts() const { return count_of(leaders_); }
  [[nodiscard]] int host_of(int rank) const { return item(host_of_, rank); }
  [[nodiscard]] int leader_of(int host) const { return item(leaders_, host); }
  [[nodiscard]] bool is_leader() const { return leader_of(host_of(rank())) == rank(); }
  /// Returns how many ports every host may listen on, beside one for the root.
  [[nodiscard]] int spare_ports() const { return spare_ports_; }

  /// All ranks call this with the same topic. An offer must be short.
  [[nodiscard]] std::vector<ccl::Bytes> all_gather(std::string_view topic,
                                                   const ccl::Bytes& offer) const {
    if (size() == 1) return {offer};
    ccl::Config config = config_;
    config.name = text("check {}", topic);
    return or_throw(job_.exchange(offer, config));
  }

  /// Gives the rank `peer` a value of any size, and returns the one that it gives.
  template <class T>
  [[nodiscard]] T swap(int peer, std::string_view topic, const T& own) const {
    return decode<T>(swap_bytes(peer, topic, pack(own)));
  }

  /// Makes a communicator of this rank and `peer`.
  [[nodiscard]] AnyCommunicator join(int peer, std::string_view topic, ccl::Config config,
                                     TransportFactory transport) const {
    const RootBootstrap pair = pair_with(peer);
    AnyBootstrap bootstrap = AnyBootstrap::of(pair);
    // The ID gives the communicator the job's key, and guides its choice of interface.
    RootContact root = *job_.root;
    root.token = token_;
    if (root.address.is_loopback() && !root.is_local())
      root.address = root.address.on_any_interface();
    const auto id = std::bit_cast<ccl::UniqueId>(root.to_id());
    bootstrap.id = &id;
    config.name = name_of(peer, topic);
    return AnyCommunicator::join(bootstrap, config, transport, {});
  }

 private:
  [[nodiscard]] std::string name_of(int peer, std::string_view topic) const {
    return text("check {} {} {}", std::min(rank(), peer), std::max(rank(), peer), topic);
  }

  struct Arrival {
    std::uint64_t host = 0;
    int spare_ports = 0;

    void serialize(Archive& archive) { archive(host, spare_ports); }
  };

  /// A root ends with its last session, and it may be on any host. So the leaders wait in a session
  /// for a rank that never comes, until their processes exit.
  void hold_root() const {
    RootBootstrap session = job_;
    session.own_rank = host_of(rank());
    session.job_size = hosts() + 1;
    ccl::Config config = config_;
    config.name = "check in progress";
    config.timeout = 0s;
    std::thread{[session, config] { (void)session.exchange({}, config); }}.detach();
  }

  [[nodiscard]] RootBootstrap pair_with(int peer) const {
    RootBootstrap pair = job_;
    pair.own_rank = rank() < peer ? 0 : 1;
    pair.job_size = 2;
    // On one host, rank 0 is in every pair.
    pair.starts_root = hosts() == 1;
    return pair;
  }

  [[nodiscard]] ccl::Bytes swap_bytes(int peer, std::string_view topic, ccl::ByteView own) const {
    constexpr std::size_t full = max_rendezvous_offer;
    ccl::Config config = config_;
    const RootBootstrap pair = pair_with(peer);
    ccl::Bytes received;
    for (int part = 0;; ++part) {
      config.name = name_of(peer, text("{} {}", topic, part));
      const ccl::ByteView sent = own.first(std::min(own.size(), full));
      own = own.subspan(sent.size());
      const auto offers = pair.exchange(sent, config);
      if (!offers) {
        throw ccl::Error{offers.error().code(),
                         text("rank {} lost touch with rank {} or with the root during the check",
                              rank(), peer)};
      }
      const ccl::Bytes& other = item(*offers, 1 - pair.own_rank);
      received.insert(received.end(), other.begin(), other.end());
      if (sent.size() < full && other.size() < full) return received;
    }
  }

  ccl::Config config_;
  RootBootstrap job_;
  Key token_{};
  std::vector<int> host_of_;
  std::vector<int> leaders_;
  int spare_ports_ = UINT16_MAX;
};

}  // namespace info
