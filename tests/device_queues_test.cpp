#include <ccl/detail/device/arena.hpp>
#include <ccl/detail/device/proxy/layout.hpp>
#include <ccl/detail/os/mapping.hpp>
#include <ccl/detail/tuning/executor_costs.hpp>
#include <cstring>
#include <numeric>
#include <vector>

#include "support/catch.hpp"
#include "support/machines.hpp"

namespace {

using namespace ccl::detail;
using namespace ccl::testing;

/// The queues that a rank's kernels find, when a proxy stands in for every peer.
class ProxiedQueues {
 public:
  ProxiedQueues(const Plan& plan, const QueueSizes& sizes, int rank)
      : size_{plan.size()}, arena_{size_, sizes, plan.rings()} {
    std::vector<int> peers(static_cast<std::size_t>(size_));
    std::iota(peers.begin(), peers.end(), 0);
    std::erase(peers, rank);
    const ProxyLayout proxied{plan, rank, sizes, peers, 2};
    // Only addresses are worked out, so everything may start at the same one.
    memory_ = std::move(*Mapping::anonymous(arena_.bytes + proxied.staged_bytes()));
    std::byte* const start = memory_.data();
    image_ = arena_.image(start, rank, plan, {}, [&](int channel, int peer) {
      return proxied.queue({start, {start, start}, start}, channel, peer, true);
    });
  }

  [[nodiscard]] Queue to(int channel, int peer) const {
    Queue queue;
    const auto index = static_cast<std::size_t>(channel) * static_cast<std::size_t>(size_) +
                       static_cast<std::size_t>(peer);
    std::memcpy(&queue, image_.data() + arena_.queues + index * sizeof queue, sizeof queue);
    return queue;
  }

 private:
  int size_;
  ArenaLayout arena_;
  Mapping memory_;
  ccl::Bytes image_;
};

/// The job has a node for each rank, or two ranks to a node.
Routing routing_of_nodes(int size, int ranks_a_node) {
  std::vector<int> host_of;
  host_of.reserve(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) host_of.push_back(rank / ranks_a_node);
  return routing_of_hosts(host_of);
}

bool has_queues_for(const ProxiedQueues& queues, Schedule schedule, const Position& place,
                    int channel) {
  for (Cursor cursor{schedule, place, 1}; cursor.advance();) {
    for (const Peers& peers : {cursor.step().from, cursor.step().to}) {
      for (int index = 0; index < peers.count(); ++index) {
        if (queues.to(channel, peers[index]).inbox == nullptr) return false;
      }
    }
  }
  return true;
}

}  // namespace

TEST_CASE("the device queues keep to the memory that the manual states") {
  for (int size = 1; size <= max_device_ranks; ++size) {
    const Topology topology =
        routing_of_hosts(std::vector(static_cast<std::size_t>(size), 0)).topology;
    for (int channels = 1; channels <= QueueSizes::max_channels(topology, {}, true, 64);
         ++channels) {
      const auto mib = [&](bool time_sliced) {
        const ArenaLayout layout{size, QueueSizes::of(topology, true, channels, {}, time_sliced)};
        return divide_up<std::size_t>(layout.bytes, 1 << 20);
      };
      CAPTURE(size, channels);
      REQUIRE(mib(false) <= 56);
      REQUIRE(mib(true) <= 361);
    }
  }
}

TEST_CASE("processes that take turns on a GPU reduce 32 MiB in one round") {
  const auto [size, channels] = GENERATE(table<int, int>({{2, 32}, {4, 32}, {8, 16}}));
  const Topology topology =
      routing_of_hosts(std::vector(static_cast<std::size_t>(size), 0)).topology;
  const std::size_t slot = QueueSizes::of(topology, true, channels, {}, true).simple_payload;
  CHECK(slot * static_cast<std::size_t>(channels * size) >= 32 << 20);
}

TEST_CASE("a kernel that fails can close every queue of its channel, even the unallocated ones") {
  const int size = GENERATE(5, 7, 33, 64);
  const Routing routing = routing_of_nodes(size, GENERATE(1, 2));
  const QueueSizes sizes = QueueSizes::of(routing.topology, false, 8);
  const ProxiedQueues queues{routing.plan, sizes, 0};
  int unlaid = 0;
  for (int channel = 0; channel < sizes.channels + sizes.transfer_channels; ++channel) {
    for (int peer = 1; peer < size; ++peer) {
      CAPTURE(size, channel, peer);
      REQUIRE(queues.to(channel, peer).remote != nullptr);
      unlaid += queues.to(channel, peer).inbox == nullptr ? 1 : 0;
    }
  }
  CHECK(unlaid > 0);
}

TEST_CASE("through a proxy, a call uses only queues that are allocated") {
  using enum ccl::Algorithm;
  const int size = GENERATE(5, 7, 12);
  const Routing routing = routing_of_nodes(size, GENERATE(1, 2));
  const QueueSizes sizes = QueueSizes::of(routing.topology, false, 8);
  const ExecutorCosts costs = device_costs(routing.topology, {}, sizes, PeerAccess::none, true);
  std::vector<Choice> choices;
  for (const ccl::Algorithm algorithm : {automatic, ring, tree, direct}) {
    const CostModel model{routing.topology, costs, {.algo = algorithm}};
    for (int kind = 0; kind < static_cast<int>(Collective::transfer); ++kind) {
      for (const std::uint64_t bytes : {8U, 1U << 20, 1U << 30})
        choices.push_back(model.choose(static_cast<Collective>(kind), bytes, false));
    }
  }
  for (int rank = 0; rank < size; ++rank) {
    const ProxiedQueues queues{routing.plan, sizes, rank};
    for (const Choice& choice : choices) {
      const Schedule schedule{choice.algorithm, size / 2};
      bool allocated = true;
      for (int channel = 0; channel < choice.channels; ++channel)
        allocated = allocated &&
                    has_queues_for(queues, schedule, routing.plan.place(rank, channel), channel);
      CAPTURE(size, rank, choice.algorithm, choice.channels);
      REQUIRE(allocated);
    }
  }
}
