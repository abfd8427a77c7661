#pragma once

#include "../membership/membership.hpp"
#include "../topo/detection.hpp"
#include "../topo/node_router.hpp"
#include "../topo/placement.hpp"
#include "../topo/topology_file.hpp"

namespace ccl::inline v1::detail {

/// Works out the rings and trees while a rank joins. The first rank of each node, its leader,
/// detects the node's topology and searches it for routes. Every rank then combines the leaders'
/// results into the same plan.
class RoutePlanner {
 public:
  using ReadGpus = std::vector<XmlElement> (*)();

  /// Runs before the bootstrap exchange, so that a bad file is reported as this rank's error.
  [[gnu::cold]] MaybeError read_file(const Config& config, PeerInfo& peer_info) {
    if (!config.topo_file) return {};
    Result<XmlElement> system = read_topology_file(*config.topo_file, timeout_of(config));
    if (!system) return system.error();
    file_ = std::move(*system);
    peer_info.topology_file = *config.topo_file;
    peer_info.topology_digest = siphash({}, bytes_of(write_xml(file_)));
    return {};
  }

  /// Runs after the exchange. Every rank has the same input, and so gets the same error.
  [[gnu::cold]] MaybeError find_nodes(const std::vector<PeerInfo>& peer_infos) {
    // A hash table of nodes with linear probing. A host is a hash already.
    std::vector<int> slots(2 * peer_infos.size(), -1);
    for (int rank = 0; rank < count_of(peer_infos); ++rank) {
      const PeerInfo& peer_info = item(peer_infos, rank);
      std::size_t slot = peer_info.peer.host % slots.size();
      while (slots[slot] >= 0 &&
             item(peer_infos, item(leaders_, slots[slot])).peer.host != peer_info.peer.host) {
        slot = (slot + 1) % slots.size();
      }
      if (slots[slot] < 0) {
        slots[slot] = count_of(leaders_);
        leaders_.push_back(rank);
      }
      node_of_.push_back(slots[slot]);
      const int leader = item(leaders_, node_of_.back());
      if (peer_info.topology_digest == item(peer_infos, leader).topology_digest) continue;
      const auto file = [&](int of) {
        const std::string& path = item(peer_infos, of).topology_file;
        return text("rank {} has CCL_TOPO_FILE={}", of, path.empty() ? "(unset)" : path);
      };
      return Error{
          Errc::mismatch,
          text("ranks of one host disagree on its topology: {}, but {}", file(leader), file(rank)),
          rank};
    }
    return {};
  }

  [[nodiscard]] bool is_leader(int rank) const {
    return item(leaders_, item(node_of_, rank)) == rank;
  }
  [[nodiscard]] bool has_several_nodes() const { return leaders_.size() > 1; }

  /// Returns all that the result of `route_node` depends on, apart from the settings.
  [[nodiscard, gnu::cold]] Bytes inputs(const Membership& membership,
                                        const std::vector<std::string>& nics) const {
    const int own = membership.control.rank();
    Encoder out;
    out.value(leaders_.size()).value(membership.peer_info(own).topology_digest).value(nics.size());
    for (const std::string& nic : nics) out.string(nic);
    for (int rank = own; rank < count_of(node_of_); ++rank) {
      const PeerInfo& peer_info = membership.peer_info(rank);
      if (item(node_of_, rank) == item(node_of_, own))
        out.string(peer_info.peer.pci_bus_id).bytes(peer_info.cpus);
    }
    return out.take();
  }

  /// Runs on a leader. `nics` names the NICs that the transport can use. If it names no RDMA
  /// device although the job could use one between nodes, `idle_rdma_device` is set to that one.
  [[gnu::cold]] Result<NodeRoutes> route_node(const Membership& membership,
                                              const std::vector<std::string>& nics,
                                              ReadGpus read_gpus, std::string& idle_rdma_device) {
    const Config& config = membership.config;
    const int node = item(node_of_, membership.control.rank());
    const std::vector<int> members =
        ranks_where(count_of(node_of_), [&](int rank) { return item(node_of_, rank) == node; });
    std::vector<RankLocation> ranks;
    for (const int rank : members) {
      const PeerInfo& peer_info = membership.peer_info(rank);
      ranks.push_back({canonical_bus_id(peer_info.peer.pci_bus_id), peer_info.cpus});
    }
    const bool spread = is_spread(ranks);
    const bool dumps = config.topo_dump_file && members.front() == 0;
    // Reading sysfs and starting NVML would take longer than all the rest of joining.
    if (!spread && !dumps && !has_several_nodes() && !config.topo_file)
      return single_site_routes(ranks);

    const std::string path = config.topo_file.value_or("the detected topology");
    const bool is_foreign = config.topo_file && map_ranks_to_file_gpus(path, ranks);
    XmlElement system =
        is_foreign ? file_ : detect(membership, ranks, nics, spread || dumps ? read_gpus : nullptr);
    const Result<Machine> machine = MachineBuilder::build(system, path);
    if (!machine) return machine.error();

    std::vector<int> devices;
    for (const RankLocation& rank : ranks) {
      const int gpu = machine->find(DeviceKind::gpu, rank.bus_id);
      if (gpu >= 0 && dumps) number_gpu(system, rank.bus_id, item(members, count_of(devices)));
      devices.push_back(gpu >= 0 ? gpu : nearest_cpu(*machine, rank.cpus));
    }
    if (dumps) {
      if (MaybeError error =
              write_file(*config.topo_dump_file, write_xml(system), timeout_of(config)))
        return *error;
    }
    NodeRoutes routes =
        NodeRouter::run(*machine, devices, ports_named(*machine, nics), !has_several_nodes(),
                        RouteOptions::of(config, count_of(leaders_)));
    if (is_foreign) {
      routes.warnings.push_back(
          text("the GPUs in {} are not the ranks' own, so the ranks stand in for them", path));
    } else if (has_several_nodes() && !config.ib_disable.value_or(false)) {
      idle_rdma_device = find_idle_rdma_device(*machine, nics);
    }
    return routes;
  }

  /// `node_routes` holds the encoded routes of each leader.
  [[gnu::cold]] Routing join(const std::vector<Bytes>& node_routes, int rank) {
    std::vector<NodeRoutes> kinds;
    kinds.reserve(leaders_.size());
    std::vector<const NodeRoutes*> nodes;
    const Bytes* previous = nullptr;
    for (const int leader : leaders_) {
      if (previous == nullptr || *previous != item(node_routes, leader))
        kinds.push_back(decode_routes(item(node_routes, leader)));
      previous = &item(node_routes, leader);
      nodes.push_back(&kinds.back());
    }
    return ClusterRouter::run(node_of_, nodes, rank);
  }

 private:
  /// Returns whether the ranks are on different GPUs, or on different CPUs if they have no GPUs.
  static bool is_spread(const std::vector<RankLocation>& ranks) {
    const RankLocation& first = ranks.front();
    for (const RankLocation& rank : ranks) {
      const bool same_cpus = std::ranges::equal(rank.cpus, first.cpus);
      if (rank.bus_id.empty() ? !same_cpus : rank.bus_id != first.bus_id) return true;
    }
    return false;
  }

  /// Returns the topology file, completed with what sysfs and NVML show.
  [[nodiscard]] XmlElement detect(const Membership& membership,
                                  const std::vector<RankLocation>& ranks,
                                  const std::vector<std::string>& nics, ReadGpus read_gpus) const {
    std::vector<XmlElement> gpus;
    if (read_gpus != nullptr) gpus = read_gpus();
    for (const RankLocation& rank : ranks) {
      if (!rank.bus_id.empty()) gpus.push_back({"pci", {{"busid", rank.bus_id}}, {{"gpu"}}});
    }
    return Detection::complete(file_, Sysfs{membership.config.sysfs_root.value_or("/sys")}, gpus,
                               nics, membership.plugin_nics);
  }

  static NodeRoutes single_site_routes(const std::vector<RankLocation>& ranks) {
    const std::string& gpu = ranks.front().bus_id;
    NodeRoutes routes{.site_of = std::vector<int>(ranks.size())};
    routes.sites.push_back({gpu.empty() ? "the same CPUs" : "GPU " + gpu});
    routes.sites.back().hops.emplace_back();
    routes.rings.rings.emplace_back().sites.push_back(0);
    routes.rings.bandwidth = unlimited_bandwidth;
    return routes;
  }

  bool map_ranks_to_file_gpus(const std::string& path, std::vector<RankLocation>& ranks) const {
    const std::vector<std::string> gpus =
        substitute_gpus(*MachineBuilder::build(file_, path), ranks);
    for (std::size_t index = 0; index < gpus.size(); ++index) ranks[index].bus_id = gpus[index];
    return !gpus.empty();
  }

  /// NCCL leaves out a GPU that has no rank.
  static void number_gpu(XmlElement& system, const std::string& bus_id, int rank) {
    for (XmlElement& gpu : Detection::find_pci(system, bus_id)->children) {
      if (gpu.name == "gpu") gpu.set("rank", text("{}", rank));
    }
  }

  static std::string find_idle_rdma_device(const Machine& machine,
                                           const std::vector<std::string>& nics) {
    std::string idle;
    for (const int port : machine.ports) {
      if (!machine[port].rdma || machine[port].assumed) continue;
      if (index_of(nics, machine[port].name) >= 0) return {};
      if (idle.empty()) idle = machine[port].name;
    }
    return idle;
  }

  XmlElement file_;
  std::vector<int> node_of_;
  /// The first rank of each node.
  std::vector<int> leaders_;
};

}  // namespace ccl::inline v1::detail
