#pragma once

#include <ccl/detail/topo/hca_setting.hpp>
#include <ccl/detail/topo/node_router.hpp>
#include <ccl/detail/topo/nvml.hpp>
#include <ccl/detail/tuning/executor_costs.hpp>

#include <ccl/detail/topo/detection.hpp>
#include <ccl/detail/topo/topology_file.hpp>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "../../bench/common/flags.hpp"

namespace info {

using namespace ccl::detail;

template <class T>
T value_of(ccl::Result<T> result) {
  if (!result) throw bench::UsageError{result.error().what()};
  return std::move(*result);
}

struct Question {
  /// A file to take as it is, in place of this machine.
  std::optional<std::string> file;
  int nodes = 1;
  /// Ranks a node that use no GPU, or 0 for a rank on each GPU.
  int host_ranks = 0;
};

/// A machine, and the plan for a job on some copies of it.
class Subject {
 public:
  Subject(const Question& question, const ccl::Config& config)
      : source{question.file.value_or("this machine")},
        description{question.file ? value_of(read_topology_file(*question.file)) : detect(config)},
        machine{value_of(MachineBuilder::build(description, source))},
        ports{usable_ports(config)},
        nodes{question.nodes},
        config_{config} {
    for (int rank = 0; rank < question.host_ranks; ++rank) {
      places.push_back(item(machine.cpus, rank * count_of(machine.cpus) / question.host_ranks));
    }
    if (places.empty()) places = machine.gpus;
    if (places.empty()) return;
    constexpr int max_ranks = 1 << 20;
    if (nodes > max_ranks / count_of(places)) {
      throw bench::UsageError{
          text("{} nodes of {} ranks are over {} ranks", nodes, places.size(), max_ranks)};
    }
    const NodeRoutes routes = NodeRouter::run(machine, places, ports, nodes == 1);
    std::vector<int> node_of;
    for (int node = 0; node < nodes; ++node) node_of.insert(node_of.end(), places.size(), node);
    routing = ClusterRouter::run(node_of, {static_cast<std::size_t>(nodes), &routes}, 0);
  }

  [[nodiscard]] bool on_gpus() const { return routing && routing->own_node.on_gpus; }

  [[nodiscard]] std::vector<std::string> warnings() const {
    // Those of the NICs hold for any job that leaves the node.
    if (places.empty()) return machine.remarks;
    std::vector<int> sites;
    for (const int place : places) {
      if (index_of(sites, place) < 0) sites.push_back(place);
    }
    return SlowLinks::find(machine, {machine, sites, ports}, sites, ports);
  }

  /// With a plan.
  [[nodiscard]] CostModel model() const {
    const Topology& topology = routing->topology;
    const LinkKinds link_kinds{.fast_network = !ports.empty() && machine[ports.front()].rdma,
                               .separate_processes = true};
    if (!on_gpus())
      return {topology, host_costs(topology, link_kinds, config_.host_chunk_size), config_};
    const bool may_map = !config_.p2p_disable.value_or(false);
    const int channels = QueueSizes::max_channels(topology, link_kinds, may_map, config_.max_ctas);
    const PeerAccess access = may_map ? PeerAccess::all_pairs : PeerAccess::none;
    return {topology,
            device_costs(topology, link_kinds,
                         QueueSizes::of(topology, may_map, channels, config_.device_chunk_size),
                         access, config_.zero_copy.value_or(true)),
            config_};
  }

  static std::vector<std::uint64_t> sizes() {
    std::vector<std::uint64_t> bytes;
    for (int power = 3; power <= 33; power += 3) bytes.push_back(std::uint64_t{1} << power);
    return bytes;
  }

  /// Of an all-reduce.
  [[nodiscard]] Choice choice_for(std::uint64_t bytes) const {
    return model().choose(Collective::all_reduce, bytes, config_.reproducible.value_or(false));
  }

  std::string source;
  XmlElement description;
  Machine machine;
  /// Those that a job would use.
  std::vector<int> ports;
  int nodes;
  /// Where each rank of a node is.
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

  /// RDMA if there is any, else the interfaces on PCI, else the virtual ones.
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
