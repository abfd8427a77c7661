#pragma once

#include <ccl/detail/topo/detection.hpp>
#include <ccl/detail/topo/hca_setting.hpp>
#include <ccl/detail/topo/node_router.hpp>
#include <ccl/detail/topo/nvml.hpp>
#include <ccl/detail/topo/topology_file.hpp>
#include <ccl/detail/tuning/executor_costs.hpp>
#include <ccl/detail/tuning/host_costs.hpp>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "options.hpp"

namespace info {

using namespace ccl::detail;

template <class T>
T value_of(ccl::Result<T> result) {
  if (!result) throw UsageError{result.error().what()};
  return std::move(*result);
}

/// A machine, and the plan for a job on some copies of it.
class JobPlan {
 public:
  JobPlan(const Options& options, const ccl::Config& config)
      : source{options.topo.value_or("this machine")},
        description{options.topo ? value_of(read_topology_file(*options.topo)) : detect(config)},
        machine{value_of(MachineBuilder::build(description, source))},
        ports{usable_ports(config)},
        nodes{options.nodes},
        config_{config} {
    for (int rank = 0; rank < options.host_ranks; ++rank) {
      places.push_back(item(machine.cpus, rank * count_of(machine.cpus) / options.host_ranks));
    }
    if (places.empty()) places = machine.gpus;
    if (places.empty()) return;
    constexpr int max_ranks = 1 << 20;
    if (nodes > max_ranks / count_of(places)) {
      throw UsageError{
          text("{} nodes of {} ranks are over {} ranks", nodes, places.size(), max_ranks)};
    }
    const NodeRoutes routes = NodeRouter::run(machine, places, ports, nodes == 1, route_options());
    std::vector<int> node_of;
    for (int node = 0; node < nodes; ++node) node_of.insert(node_of.end(), places.size(), node);
    routing = ClusterRouter::run(node_of, {static_cast<std::size_t>(nodes), &routes}, 0);
  }

  [[nodiscard]] RouteOptions route_options() const { return RouteOptions::of(config_, nodes); }

  [[nodiscard]] bool on_gpus() const { return routing && routing->own_node().on_gpus; }

  [[nodiscard]] std::vector<std::string> warnings() const {
    if (places.empty()) return machine.warnings;
    std::vector<int> sites;
    for (const int place : places) {
      if (index_of(sites, place) < 0) sites.push_back(place);
    }
    // The ports are included even for one node, since their faults slow any job that leaves it.
    return SlowLinks::find(machine, {machine, sites, ports, route_options().pxn}, sites, ports);
  }

  /// Requires `routing`.
  [[nodiscard]] CostModel model() const {
    const Topology& topology = routing->topology;
    const LinkKinds link_kinds{.fast_network = !ports.empty() && machine[ports.front()].rdma,
                               .separate_processes = true};
    if (!on_gpus())
      return {topology, host_costs(topology, link_kinds, config_.host_chunk_size), config_};
    const bool may_map = !is_p2p_off(config_);
    const int channels = QueueSizes::max_channels(topology, link_kinds, may_map, config_.max_ctas);
    return {topology,
            device_costs(topology, link_kinds,
                         QueueSizes::of(topology, may_join_node(config_), channels,
                                        config_.device_chunk_size),
                         peer_access(), config_.zero_copy.value_or(true)),
            config_};
  }

  static std::vector<std::uint64_t> sizes() {
    std::vector<std::uint64_t> bytes;
    for (int power = 3; power <= 33; power += 3) bytes.push_back(std::uint64_t{1} << power);
    return bytes;
  }

  /// Returns the algorithm and protocol that an all-reduce of this size would use.
  [[nodiscard]] Choice choice_for(std::uint64_t bytes) const {
    return model().choose(Collective::all_reduce, bytes, model().default_order());
  }

  /// Returns what nccl-tests would report for a large all-reduce.
  [[nodiscard]] Bandwidth bus_bandwidth() const {
    constexpr std::uint64_t bytes = std::uint64_t{8} << 30;
    const auto size = static_cast<std::uint64_t>(routing->topology.size);
    return 2 * (bytes - bytes / size) * 1000 / choice_for(bytes).nanoseconds;
  }

  std::string source;
  XmlElement description;
  Machine machine;
  /// The network ports that a job would use.
  std::vector<int> ports;
  int nodes;
  /// The GPU or NUMA node of each rank of a node.
  std::vector<int> places;
  /// Empty if there are no ranks.
  std::optional<Routing> routing;

 private:
  static XmlElement detect(const ccl::Config& config) {
    XmlElement file =
        config.topo_file ? value_of(read_topology_file(*config.topo_file)) : XmlElement{};
    // NVML would describe the real GPUs, whichever folder stands for sysfs.
    const auto gpus = config.sysfs_root ? std::vector<XmlElement>{} : NvmlReader::read_installed();
    return Detection::complete(std::move(file), Sysfs{config.sysfs_root.value_or("/sys")}, gpus,
                               {});
  }

  /// Returns how far peer access goes.
  [[nodiscard]] PeerAccess peer_access() const {
    const auto is_beyond = [&](int rank, int peer) {
      return std::max(rank, peer) < count_of(places) && routing->path_between(rank, peer).staged;
    };
    PeerAccess access = PeerAccess::all_pairs;
    for (int rank = 0; rank < count_of(places); ++rank) {
      for (int ring = 0; ring < routing->plan.rings(); ++ring) {
        if (is_beyond(rank, routing->plan.position(rank, ring).next))
          return config_.shm_disable.value_or(false) ? PeerAccess::none : PeerAccess::through_host;
      }
      for (int peer = 0; peer < rank; ++peer) {
        if (is_beyond(rank, peer)) access = PeerAccess::along_rings;
      }
    }
    return access;
  }

  /// Returns the RDMA ports if there are any, else the interfaces on PCI, else the virtual ones.
  [[nodiscard]] std::vector<int> usable_ports(const ccl::Config& config) const {
    std::vector<int> usable;
    for (int tier = 0; tier < 3 && usable.empty(); ++tier) {
      for (const int index : machine.ports) {
        const Device& port = machine[index];
        const int own_tier = port.rdma ? 0 : (machine[port.parent].name.empty() ? 2 : 1);
        const bool named = port.assumed || hca_matches(config.ib_hca.value_or(""), port.name);
        const bool allowed = !port.rdma || (named && !config.ib_disable.value_or(false));
        if (own_tier == tier && allowed) usable.push_back(index);
      }
    }
    return usable;
  }

  ccl::Config config_;
};

}  // namespace info
