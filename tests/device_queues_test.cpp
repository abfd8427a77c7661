#include <ccl/detail/device/arena.hpp>
#include <ccl/detail/os/mapping.hpp>
#include <ccl/detail/proxy/layout.hpp>
#include <ccl/detail/topo/executor_costs.hpp>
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
    image_ = arena_.image(start, rank, plan, {}, [&](int lane, int peer) {
      return proxied.queue({start, {start, start}, start}, lane, peer, true);
    });
  }

  [[nodiscard]] Queue to(int lane, int peer) const {
    Queue queue;
    const auto index = static_cast<std::size_t>(lane) * static_cast<std::size_t>(size_) +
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

/// With a node for each rank, or two ranks to a node.
Routing routing_of_nodes(int size, int ranks_a_node) {
  std::vector<int> host_of;
  host_of.reserve(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) host_of.push_back(rank / ranks_a_node);
  return routing_of_hosts(host_of);
}

bool has_queues_for(const ProxiedQueues& queues, Schedule schedule, const Place& place, int lane) {
  for (Cursor cursor{schedule, place, 1}; cursor.advance();) {
    for (const Peers& peers : {cursor.step().from, cursor.step().to}) {
      for (int index = 0; index < peers.count(); ++index) {
        if (queues.to(lane, peers[index]).inbox == nullptr) return false;
      }
    }
  }
  return true;
}

}  // namespace

TEST_CASE("the device queues keep to the memory that the manual states") {
  for (int size = 1; size <= most_device_ranks; ++size) {
    const Terrain terrain =
        routing_of_hosts(std::vector(static_cast<std::size_t>(size), 0)).terrain;
    for (int lanes = 1; lanes <= QueueSizes::most_lanes(terrain, {}, true, 64); ++lanes) {
      const auto mib = [&](bool in_turns) {
        const ArenaLayout layout{size, QueueSizes::of(terrain, true, lanes, {}, in_turns), 1};
        return divide_up<std::size_t>(layout.bytes, 1 << 20);
      };
      CAPTURE(size, lanes);
      REQUIRE(mib(false) <= 56);
      REQUIRE(mib(true) <= 361);
    }
  }
}

TEST_CASE("processes that take turns on a GPU reduce 32 MiB in one round") {
  const auto [size, lanes] = GENERATE(table<int, int>({{2, 32}, {4, 32}, {8, 16}}));
  const Terrain terrain = routing_of_hosts(std::vector(static_cast<std::size_t>(size), 0)).terrain;
  const std::size_t slot = QueueSizes::of(terrain, true, lanes, {}, true).bulk_payload;
  CHECK(slot * static_cast<std::size_t>(lanes * size) >= 32 << 20);
}

TEST_CASE("a kernel that fails can close every queue of its lane, though some are never laid") {
  const int size = GENERATE(5, 7, 33, 64);
  const Routing routing = routing_of_nodes(size, GENERATE(1, 2));
  const QueueSizes sizes = QueueSizes::of(routing.terrain, false, 8);
  const ProxiedQueues queues{routing.plan, sizes, 0};
  int unlaid = 0;
  for (int lane = 0; lane < sizes.lanes + sizes.transfer_lanes; ++lane) {
    for (int peer = 1; peer < size; ++peer) {
      CAPTURE(size, lane, peer);
      REQUIRE(queues.to(lane, peer).remote != nullptr);
      unlaid += queues.to(lane, peer).inbox == nullptr ? 1 : 0;
    }
  }
  CHECK(unlaid > 0);
}

TEST_CASE("through a proxy, a call uses only queues that are laid") {
  using enum ccl::Algorithm;
  const int size = GENERATE(5, 7, 12);
  const Routing routing = routing_of_nodes(size, GENERATE(1, 2));
  const QueueSizes sizes = QueueSizes::of(routing.terrain, false, 8);
  const ExecutorCosts costs = device_costs(routing.terrain, {}, sizes, PeerAccess::none, true);
  std::vector<Choice> choices;
  for (const ccl::Algorithm algorithm : {automatic, ring, tree, direct}) {
    const CostModel model{routing.terrain, costs, {.algo = algorithm}};
    for (int kind = 0; kind < static_cast<int>(Collective::transfer); ++kind) {
      for (const std::uint64_t bytes : {8U, 1U << 20, 1U << 30})
        choices.push_back(model.choose(static_cast<Collective>(kind), bytes, false));
    }
  }
  for (int rank = 0; rank < size; ++rank) {
    const ProxiedQueues queues{routing.plan, sizes, rank};
    for (const Choice& choice : choices) {
      const Schedule schedule{choice.pattern, size / 2};
      bool laid = true;
      for (int lane = 0; lane < choice.lanes; ++lane)
        laid = laid && has_queues_for(queues, schedule, routing.plan.place(rank, lane), lane);
      CAPTURE(size, rank, choice.pattern, choice.lanes);
      REQUIRE(laid);
    }
  }
}
