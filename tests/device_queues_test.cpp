#include <ccl/detail/device/arena.hpp>
#include <ccl/detail/device/proxy/layout.hpp>
#include <ccl/detail/device/transfer_order.hpp>
#include <ccl/detail/os/mapping.hpp>
#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "support/catch.hpp"
#include "support/machines.hpp"

namespace {

using namespace ccl::detail;
using namespace ccl::testing;

constexpr std::size_t mib = 1 << 20;

Routing routing_of_nodes(int size, int ranks_a_node) {
  std::vector<int> host_of;
  host_of.reserve(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) host_of.push_back(rank / ranks_a_node);
  return routing_of_hosts(host_of);
}

/// Returns the routing of servers with eight GPUs on an NVSwitch, each beside a NIC.
Routing routing_of_servers(int nodes) {
  static const NodeRoutes server = routes_of({.switches = 8, .links_to_nvswitch = 12}, false);
  return routing_of(std::vector(static_cast<std::size_t>(nodes), &server));
}

/// Calls `visit` with each peer that a rank has in a schedule.
template <class Visit>
void each_peer(Schedule schedule, const Position& place, const Visit& visit) {
  for (Cursor cursor{schedule, place, 1}; cursor.advance();) {
    for (const Peers& peers : {cursor.step().from, cursor.step().to}) {
      for (int index = 0; index < peers.count(); ++index) visit(peers[index]);
    }
  }
}

/// Returns the memory of a rank's groups to other nodes that have a queue which `is_used`.
template <class IsUsed>
std::size_t proxied_bytes(const Routing& routing, const QueueSizes& sizes, int rank,
                          const IsUsed& is_used) {
  const ProxyLayout layout{routing, rank, sizes, true};
  std::size_t bytes = 0;
  for (int peer = 0; peer < routing.plan.size(); ++peer) {
    if (item(routing.plan.node_of, peer) == item(routing.plan.node_of, rank)) continue;
    std::set<int> links;
    for (int channel = 0; channel < sizes.channels + sizes.transfer_channels; ++channel) {
      if (is_used(layout.position(channel), channel, peer))
        links.insert(layout.link_of(channel, peer));
    }
    links.erase(-1);
    for (const int link : links) {
      const ProxyGroup group = layout.group(peer, link);
      bytes += group.payload_bytes() + 2 * group.flag_bytes();
    }
  }
  return bytes;
}

}  // namespace

TEST_CASE("a rank's arena keeps to the memory that the manual states") {
  for (const int size : {1, 2, 3, 4, 5, 7, 8, 9, 16, 33, 64, 72, 128}) {
    const Routing routing = routing_of_nodes(size, size);
    const Topology& topology = routing.topology;
    for (int channels = QueueSizes::max_channels(topology, {}, true, 64); channels > 0;
         channels -= 1 + channels / 8) {
      const auto bytes = [&](bool time_sliced) {
        const QueueSizes sizes = QueueSizes::of(topology, true, channels, {}, time_sliced);
        return ArenaLayout{routing.plan, sizes, routing.local_ranks}.bytes;
      };
      CAPTURE(size, channels);
      REQUIRE(bytes(false) <= 28 * mib);
      REQUIRE(bytes(true) <= 258 * mib);
    }
  }
}

TEST_CASE("the memory of a rank's queues does not grow with the nodes") {
  const int nodes = GENERATE(2, 3, 8, 32, 128);
  const Routing routing = routing_of_servers(nodes);
  const QueueSizes sizes = QueueSizes::of(routing.topology, true, 32);
  CAPTURE(nodes);
  CHECK(ArenaLayout{routing.plan, sizes, routing.local_ranks}.bytes <= 32 * mib);
  for (const int rank : {0, 7, 8 * (nodes / 2) + 3}) {
    const auto neighbours = [&](const Position& place, int channel, int peer) {
      return channel < sizes.channels && neighbour_slot(place, peer) >= 0;
    };
    const auto direct = [&](const Position& place, int channel, int peer) {
      return sizes.kind_of(place, channel, peer) == QueueKind::direct;
    };
    const auto transfers = [&](const Position&, int channel, int) {
      return channel >= sizes.channels;
    };
    CHECK(proxied_bytes(routing, sizes, rank, neighbours) <= 12 * mib);
    CHECK(proxied_bytes(routing, sizes, rank, direct) <= 130 * mib);
    CHECK(proxied_bytes(routing, sizes, rank, transfers) <= 200 * mib);
  }
}

TEST_CASE("processes that take turns on a GPU reduce 32 MiB in one round") {
  const auto [size, channels] = GENERATE(table<int, int>({{2, 32}, {4, 32}, {8, 16}}));
  const Topology topology = routing_of_nodes(size, size).topology;
  const std::size_t slot = QueueSizes::of(topology, true, channels, {}, true).direct;
  CHECK(slot * static_cast<std::size_t>(channels * size) >= 32 * mib);
}

TEST_CASE("the two ends of a queue in the arenas agree, and no two inboxes overlap") {
  const auto [size, ranks_a_node] = GENERATE(table<int, int>({{1, 1}, {2, 2}, {7, 7}, {40, 8}}));
  const Routing routing = routing_of_nodes(size, ranks_a_node);
  const QueueSizes sizes = QueueSizes::of(routing.topology, true, 8);
  const ArenaLayout layout{routing.plan, sizes, routing.local_ranks};
  const Mapping memory =
      std::move(*Mapping::anonymous(layout.bytes * static_cast<std::size_t>(ranks_a_node)));
  const auto end = [&](int rank) {
    return ArenaLayout::End{memory.data() + layout.bytes * static_cast<std::size_t>(rank), rank};
  };
  for (const int rank : routing.local_ranks) {
    std::map<const std::byte*, std::size_t> inboxes;
    for (int channel = 0; channel < sizes.channels + sizes.transfer_channels; ++channel) {
      for (const int peer : routing.local_ranks) {
        if (sizes.kind_of(routing.plan.position(rank, channel), channel, peer) == QueueKind::none)
          continue;
        const Queue own = layout.queue(end(rank), end(peer), channel);
        const Queue other = layout.queue(end(peer), end(rank), channel);
        REQUIRE((own.inbox == other.outbox && own.simple_inbox == other.simple_outbox &&
                 own.ll_slot_bytes == other.ll_slot_bytes &&
                 own.simple_slot_bytes == other.simple_slot_bytes));
        REQUIRE(other.remote == layout.stored_queue(end(rank), channel, peer));
        REQUIRE(inboxes.emplace(own.inbox, queue_slots * own.ll_slot_bytes).second);
        REQUIRE(inboxes.emplace(own.simple_inbox, queue_slots * own.simple_slot_bytes).second);
      }
    }
    const std::byte* free = end(rank).arena + layout.ll_slots;
    for (const auto& [start, bytes] : inboxes) REQUIRE(std::exchange(free, start + bytes) <= start);
    REQUIRE(free <= end(rank).arena + layout.bytes);
  }
}

TEST_CASE("a kernel that fails can close every queue that it finds, even those not yet made") {
  const int size = GENERATE(5, 7, 33, 130);
  const Routing routing = routing_of_nodes(size, GENERATE(1, 2));
  const QueueSizes sizes = QueueSizes::of(routing.topology, false, 8);
  const ArenaLayout layout{routing.plan, sizes, {0}};
  const Mapping memory = std::move(*Mapping::anonymous(layout.bytes));
  const ccl::Bytes image =
      layout.image({memory.data(), 0}, routing.plan, {}, [](int, int) { return Queue{}; });
  std::memcpy(memory.data(), image.data(), image.size());
  const DeviceComm comm = layout.device_comm(memory.data(), 0);
  std::set<const Queue*> found;
  for (int channel = 0; channel < sizes.channels + sizes.transfer_channels; ++channel) {
    for (int peer = 1; peer < size; ++peer) {
      CAPTURE(size, channel, peer);
      const Queue* const queue = comm.queue(channel, peer);
      if (queue != nullptr) {
        REQUIRE((queue->remote == queue && found.insert(queue).second));
      } else {
        REQUIRE(size > max_cached_ranks);
        REQUIRE(sizes.kind_of(routing.plan.position(0, channel), channel, peer) == QueueKind::none);
      }
    }
  }
}

TEST_CASE("a call uses only queues that can be made, and its chunks fit their slots") {
  using enum ccl::Algorithm;
  const auto [size, ranks_a_node] =
      GENERATE(table<int, int>({{5, 1}, {7, 2}, {8, 8}, {12, 4}, {70, 70}, {1100, 4}}));
  const Routing routing = routing_of_nodes(size, ranks_a_node);
  const QueueSizes sizes = QueueSizes::of(routing.topology, true, 7);
  const ExecutorCosts costs =
      device_costs(routing.topology, {}, sizes, PeerAccess::all_pairs, true);
  for (const ccl::Algorithm algorithm : {automatic, ring, tree, direct}) {
    const CostModel model{routing.topology, costs, {.algo = algorithm}};
    for (int kind = 0; kind < static_cast<int>(Collective::transfer); ++kind) {
      for (const std::uint64_t bytes : {8U, 1U << 30}) {
        const Choice choice =
            model.choose(static_cast<Collective>(kind), bytes, RequiredOrder::any);
        bool fits = choice.chunk >= 2048;
        for (const int rank : {0, size / 2}) {
          for (int channel = 0; channel < choice.channels; ++channel) {
            const Position place = routing.plan.position(rank, channel);
            each_peer({choice.algorithm, size / 2}, place, [&](int peer) {
              const SlotSizes slots = sizes.slots(sizes.kind_of(place, channel, peer));
              fits = fits && choice.chunk <= (choice.ll ? slots.ll : slots.simple);
            });
          }
        }
        CAPTURE(size, choice.algorithm, choice.channels, choice.chunk);
        REQUIRE(fits);
      }
    }
  }
}

TEST_CASE("a large send to another node, and an all-to-all, have blocks enough for a fast NIC") {
  constexpr Bandwidth nic = 50'000;
  const int nodes = GENERATE(2, 8, 32);
  const QueueSizes sizes = QueueSizes::of(routing_of_servers(nodes).topology, true, 32);
  CHECK(static_cast<Bandwidth>(sizes.all_to_all_channels) * block_bandwidth >= nic);
  for (const int peer : {8, 8 * nodes - 3}) {
    const Choice send =
        choose_proxied_transfer(sizes.proxied_transfers(0, peer, 8 * nodes), 16 * mib);
    CHECK(static_cast<Bandwidth>(send.channels) * block_bandwidth >= nic);
  }
}

TEST_CASE("a group with transfers to every peer ends, however few blocks run at once") {
  const int size = GENERATE(3, 131);
  const int resident = GENERATE(4, 528);
  struct Pending {
    int launch;
    int peer;
    bool sends;
  };
  // By rank and then by block, in reverse. A transfer ends only while both its ends are running.
  std::vector<std::map<int, std::vector<Pending>>> blocks(static_cast<std::size_t>(size));
  std::vector<std::vector<std::size_t>> unfinished(blocks.size());
  for (int rank = 0; rank < size; ++rank) {
    std::vector<DeviceCall> jobs;
    jobs.reserve(2 * blocks.size());
    for (int index = 0; index < 2 * size; ++index)
      jobs.push_back({{.peer = index % size, .sends = index < size}, nullptr, {}});
    TransferOrder order{rank, size};
    order.sort(jobs);
    for (std::span rest = order.transfers(); !rest.empty();) {
      std::vector<Work> works(TransferOrder::count_for_launch(rest));
      REQUIRE(order.assign_blocks(rest.first(works.size()), works.data(), {1, 1, resident}) <=
              resident);
      for (const Work& work : works) {
        std::vector<Pending>& list = item(blocks, rank)[work.first_block];
        const Call& call = rest.front().task->call;
        list.insert(list.begin(), {count_of(item(unfinished, rank)), call.peer, call.sends});
        rest = rest.subspan(1);
      }
      item(unfinished, rank).push_back(works.size());
    }
  }
  int ended = 0;
  for (int before = -1; std::exchange(before, ended) != ended;) {
    std::map<std::pair<int, int>, std::vector<std::pair<int, int>>> running;
    for (int rank = 0; rank < size; ++rank) {
      int launch = 0;
      while (launch + 1 < count_of(item(unfinished, rank)) &&
             item(item(unfinished, rank), launch) == 0)
        ++launch;
      for (const auto& [block, list] : item(blocks, rank)) {
        if (list.empty() || list.back().launch != launch) continue;
        const int peer = list.back().peer;
        running[list.back().sends ? std::pair{rank, peer} : std::pair{peer, rank}].emplace_back(
            rank, block);
      }
    }
    for (const auto& [pair, ends] : running) {
      if (ends.size() != 2) continue;
      ++ended;
      for (const auto& [rank, block] : ends) {
        std::vector<Pending>& list = item(blocks, rank)[block];
        --item(item(unfinished, rank), list.back().launch);
        list.pop_back();
      }
    }
  }
  CHECK(ended == size * size);
}
