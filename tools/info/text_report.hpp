#pragma once

#include <fmt/core.h>

#include <ccl/detail/settings/settings.hpp>
#include <ccl/detail/topo/explain.hpp>
#include <string>
#include <vector>

#include "job_plan.hpp"

namespace info {

inline std::string link_text(const PciLink& link) {
  if (link.rate == 0 && link.width == 0)
    return "PCIe, taken as " + bandwidth_text(link.bandwidth());
  return fmt::format("PCIe {}x{}, {}",
                     link.rate == 0 ? "" : fmt::format("{} GT/s ", link.rate / 10.0),
                     link.width == 0 ? 16 : link.width, bandwidth_text(link.bandwidth()));
}

inline std::string size_text(std::uint64_t bytes) {
  int unit = 0;
  for (; bytes % 1024 == 0 && unit < 3; ++unit) bytes /= 1024;
  constexpr const char* units[] = {"B", "KiB", "MiB", "GiB"};
  return text("{} {}", bytes, units[unit]);
}

inline double bus_bandwidth_of(const JobPlan& job, std::uint64_t bytes, const Choice& choice) {
  const double size = job.routing->topology.size;
  return 2 * (size - 1) / size * static_cast<double>(bytes) /
         static_cast<double>(choice.nanoseconds);
}

/// The default output of ccl-info.
class TextReport {
 public:
  static void print(const JobPlan& job) {
    const TextReport report{job};
    fmt::print("Devices of {}\n", job.source);
    for (const int cpu : job.machine.cpus) report.print_device(cpu, 1);
    if (job.routing) {
      report.print_paths();
      report.print_rings();
      report.print_trees();
      report.print_times();
    } else {
      fmt::print("\nThere is no GPU. --ranks N shows the plan for N ranks on the CPUs.\n");
    }
    const std::vector<std::string> warnings = job.warnings();
    if (!warnings.empty()) fmt::print("\n");
    for (const std::string& warning : warnings) fmt::print("warning: {}\n", warning);
  }

 private:
  explicit TextReport(const JobPlan& job) : job_{job}, machine_{job.machine} {}

  void print_device(int index, int depth) const {
    const Device& device = machine_[index];
    const bool is_virtual = device.kind == DeviceKind::nic && device.name.empty();
    if (!is_virtual) fmt::print("{:{}}{}\n", "", 2 * depth, line_of(index));
    for (int child = 0; child < count_of(machine_.devices); ++child) {
      if (machine_[child].parent == index) print_device(child, depth + (is_virtual ? 0 : 1));
    }
  }

  [[nodiscard]] std::string line_of(int index) const {
    const Device& device = machine_[index];
    if (device.kind == DeviceKind::port) {
      if (device.assumed) return "no port is described";
      return fmt::format("port {}: {}, {} Gb/s", device.name, device.rdma ? "RDMA" : "sockets",
                         static_cast<double>(device.speed) / 125);
    }
    std::string line =
        machine_.label(index) + (device.model.empty() ? "" : text(" ({})", device.model));
    if (device.kind == DeviceKind::cpu) return line;
    line += ": " + link_text(device.link);
    if (device.kind != DeviceKind::gpu) return line;
    if (device.sm != 0) line += text("; sm {}", device.sm);
    for (const TopoLinkKind kind : {TopoLinkKind::nvlink, TopoLinkKind::chip_to_chip}) {
      const Bandwidth total = machine_.bandwidth_of(device, kind);
      if (total != 0)
        line += text("{}{}", kind == TopoLinkKind::nvlink ? "; NVLink " : "; to its CPU ",
                     bandwidth_text(total));
    }
    return job_.on_gpus() ? text("{}; rank {}", line, index_of(job_.places, index)) : line;
  }

  void print_paths() const {
    const std::vector<int>& sites = job_.on_gpus() ? machine_.gpus : machine_.cpus;
    const PathTable paths{machine_, sites, job_.ports, job_.route_options().pxn};
    const char* const site = job_.on_gpus() ? "GPU " : "NUMA ";
    fmt::print("\nPaths, in GB/s\n{:14}", "");
    for (int to = 0; to < paths.sites(); ++to) fmt::print("{:>10}", text("{}{}", site, to));
    std::vector<PathType> seen;
    for (int from = 0; from < paths.sites() + paths.ports(); ++from) {
      fmt::print("\n  {:12}", from < paths.sites()
                                  ? text("{}{}", site, from)
                                  : machine_[item(job_.ports, from - paths.sites())].name);
      for (int to = 0; to < paths.sites(); ++to) {
        // A NIC's row shows how the GPUs send to it.
        const Path& path = from < paths.sites() ? paths(from, to) : paths(to, from);
        fmt::print("{:>10}", from == to ? "-"
                                        : fmt::format("{} {:.4g}", name_of(path.type),
                                                      static_cast<double>(path.bandwidth) / 1000));
        if (from != to && index_of(seen, path.type) < 0) seen.push_back(path.type);
      }
    }
    fmt::print("\n");
    for (const PathType type : seen) fmt::print("  {}: {}\n", name_of(type), meaning_of(type));
  }

  void print_rings() const {
    const Routing& routing = *job_.routing;
    const Topology& topology = routing.topology;
    fmt::print("\nRings, for {} {} on {} {}", topology.size, topology.size == 1 ? "rank" : "ranks",
               topology.nodes, topology.nodes == 1 ? "node" : "nodes");
    if (topology.ring_bandwidth < unlimited_bandwidth)
      fmt::print(": {} together", bandwidth_text(topology.ring_bandwidth));
    fmt::print("\n");
    for (int ring = 0; ring < routing.plan.rings(); ++ring) {
      fmt::print("  ring {}:{}\n", ring, rank_list_text(item(routing.plan.orders, ring)));
    }
    if (topology.size > 1)
      fmt::print("\nWhy each link{}\n", topology.nodes > 1 ? ", on the first node" : "");
    for (const int rank : routing.local_ranks) {
      const std::string lines = explain_links(routing, rank);
      for (std::string_view rest = lines; !rest.empty();) fmt::print("  {}\n", take_line(rest));
    }
  }

  void print_trees() const {
    const Plan& plan = job_.routing->plan;
    fmt::print("\nTrees, as each rank's parent{}\n",
               plan.chains ? "; within a node they follow the rings" : "");
    constexpr int max_shown = 32;
    for (int tree = 0; tree < plan.trees(); ++tree) {
      fmt::print("  tree {}:", tree);
      for (int rank = 0; rank < std::min(plan.size(), max_shown); ++rank) {
        const int parent = plan.position(rank, tree).parent;
        fmt::print(" {}", parent < 0 ? "-" : text("{}", parent));
      }
      fmt::print("{}\n", plan.size() > max_shown ? " ..." : "");
    }
  }

  void print_times() const {
    fmt::print("\nPredicted all-reduce of {} memory; a model's figures, not measurements\n",
               job_.on_gpus() ? "device" : "host");
    constexpr auto row = "{:>10}  {:19}{:10}{:>6}{:>10}{:>14}{:>10}\n";
    fmt::print(row, "size", "algorithm", "protocol", "lanes", "chunk", "time (us)", "bus GB/s");
    for (const std::uint64_t bytes : JobPlan::sizes()) {
      const Choice choice = job_.choice_for(bytes);
      fmt::print(row, size_text(bytes), algorithm_name(choice.algorithm),
                 choice.ll ? "eager" : "bulk", choice.channels, size_text(choice.chunk),
                 fmt::format("{:.1f}", static_cast<double>(choice.nanoseconds) / 1000),
                 fmt::format("{:.1f}", bus_bandwidth_of(job_, bytes, choice)));
    }
    fmt::print("  all_reduce: {}\n", job_.model().describe());
  }

  const JobPlan& job_;
  const Machine& machine_;
};

inline void print_settings(const Settings& settings) {
  for (const Setting& row : settings_table) {
    SettingOrigin shown{"CCL_" + upper_case(row.field), "(unset)", "the default"};
    for (const SettingOrigin& origin : settings.origins) {
      if (origin.name == shown.name) shown = origin;
    }
    fmt::print("{:20} {:24} {}\n", shown.name, shown.value, shown.source);
  }
  for (const std::string& warning : settings.warnings) fmt::print("warning: {}\n", warning);
}

}  // namespace info
