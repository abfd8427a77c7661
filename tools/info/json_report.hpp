#pragma once

#include <fmt/core.h>

#include <ccl/detail/settings/settings.hpp>
#include <nlohmann/json.hpp>
#include <vector>

#include "job_plan.hpp"

// The output of --json. docs/topology.md lists the fields.
namespace info {

using Json = nlohmann::ordered_json;

inline double gigabytes(Bandwidth bandwidth) { return static_cast<double>(bandwidth) / 1000; }

inline Json gpus_json(const Machine& machine) {
  const PathTable table{machine, machine.gpus, {}};
  Json gpus = Json::array();
  for (int from = 0; from < table.sites(); ++from) {
    Json paths = Json::array();
    for (int to = 0; to < table.sites(); ++to) {
      const Path& path = table(from, to);
      paths.push_back({{"type", name_of(path.type)}, {"bandwidth", gigabytes(path.bandwidth)}});
    }
    const int gpu = item(machine.gpus, from);
    gpus.push_back({{"bus_id", machine[gpu].name},
                    {"name", machine[gpu].model},
                    {"sm", machine[gpu].sm},
                    {"numa_node", machine[machine.cpu_of(gpu)].name},
                    {"paths", paths}});
  }
  return gpus;
}

inline Json nics_json(const Machine& machine) {
  Json nics = Json::array();
  for (int nic = 0; nic < count_of(machine.devices); ++nic) {
    if (machine[nic].kind != DeviceKind::nic) continue;
    Json ports = Json::array();
    for (const int index : machine.ports) {
      const Device& port = machine[index];
      if (port.parent != nic) continue;
      ports.push_back(
          {{"name", port.name}, {"rdma", port.rdma}, {"bandwidth", gigabytes(port.speed)}});
    }
    nics.push_back({{"bus_id", machine[nic].name},
                    {"numa_node", machine[machine.cpu_of(nic)].name},
                    {"ports", ports}});
  }
  return nics;
}

/// The NICs by which a ring enters and leaves the first node.
inline Json ring_nics_json(const Routing& routing, int ring) {
  const auto name = [&](int position, bool sends) {
    const Position place =
        routing.plan.position(item(item(routing.plan.orders, ring), position), ring);
    const int port = routing.port_to(place.rank, sends ? place.next : place.previous, ring);
    return port < 0 ? Json{} : Json(item(routing.own_node().ports, port));
  };
  return {{"in", name(0, false)}, {"out", name(count_of(routing.local_ranks) - 1, true)}};
}

inline Json to_json(const JobPlan& job) {
  Json report{{"nodes", job.nodes},
              {"ranks", 0},
              {"gpus", gpus_json(job.machine)},
              {"nics", nics_json(job.machine)},
              {"rings", Json::array()},
              {"ring_nics", Json::array()},
              {"trees", Json::array()},
              {"predictions", Json::array()},
              {"warnings", job.warnings()},
              {"bus_bandwidth", 0}};
  if (!job.routing) return report;

  const Plan& plan = job.routing->plan;
  report["ranks"] = plan.size();
  report["rings"] = plan.orders;
  for (int ring = 0; job.nodes > 1 && ring < plan.rings(); ++ring) {
    report["ring_nics"].push_back(ring_nics_json(*job.routing, ring));
  }
  for (int tree = 0; tree < plan.trees(); ++tree) {
    Json& parents = report["trees"].emplace_back(Json::array());
    for (int rank = 0; rank < plan.size(); ++rank)
      parents.push_back(plan.position(rank, tree).parent);
  }
  for (const std::uint64_t bytes : JobPlan::sizes()) {
    const Choice choice = job.choice_for(bytes);
    report["predictions"].push_back({{"bytes", bytes},
                                     {"algorithm", info_of(choice.algorithm).name},
                                     {"protocol", choice.ll ? "eager" : "bulk"},
                                     {"lanes", choice.channels},
                                     {"chunk", choice.chunk},
                                     {"time_us", static_cast<double>(choice.nanoseconds) / 1000}});
  }
  report["bus_bandwidth"] = gigabytes(job.bus_bandwidth());
  return report;
}

inline Json to_json(const Settings& settings) {
  Json report = Json::array();
  for (const SettingOrigin& origin : settings.origins) {
    report.push_back({{"name", origin.name}, {"value", origin.value}, {"source", origin.source}});
  }
  return report;
}

inline void print_json(const Json& report) {
  // Names come from files and from the environment, so they may be invalid UTF-8.
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace info
