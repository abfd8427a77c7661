#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <vector>

#include "text_report.hpp"

namespace info {

inline std::string json_string(std::string_view words) {
  std::string out = "\"";
  for (const char letter : words) {
    if (letter == '"' || letter == '\\') out += '\\';
    out += static_cast<unsigned char>(letter) < ' ' ? fmt::format("\\u{:04x}", int{letter})
                                                    : std::string{letter};
  }
  return out + '"';
}

/// Of what `write` gives for 0 to `count` - 1. An empty string is left out.
template <class Write>
std::string json_array(int count, const char* separator, const Write& write) {
  std::string out;
  for (int index = 0; index < count; ++index) {
    const std::string entry = write(index);
    if (!entry.empty()) out.append(out.empty() ? "" : separator).append(entry);
  }
  return "[" + out + "]";
}

/// For programs to read. docs/topology.md lists the fields.
class JsonReport {
 public:
  static void print(const Subject& subject) {
    const JsonReport report{subject};
    const Machine& machine = subject.machine;
    const Plan* const plan = subject.routing ? &subject.routing->plan : nullptr;
    const int rings = plan != nullptr ? plan->rings() : 0;
    const std::vector<std::string> warnings = subject.warnings();
    fmt::print("{{\n\"nodes\": {},\n\"ranks\": {},\n", subject.nodes,
               plan != nullptr ? plan->size() : 0);
    field("gpus", count_of(machine.gpus), [&](int index) { return report.gpu(index); });
    field("nics", count_of(machine.devices), [&](int index) { return report.nic(index); });
    field("rings", rings, [&](int ring) {
      return json_array(plan->size(), ", ", [&](int index) {
        return text("{}", item(item(plan->orders, ring), index));
      });
    });
    field("ring_nics", subject.nodes > 1 ? rings : 0,
          [&](int ring) { return report.ring_nics(ring); });
    field("trees", 2 * rings, [&](int tree) {
      return json_array(plan->size(), ", ",
                        [&](int rank) { return text("{}", plan->place(rank, tree).parent); });
    });
    field("predictions", plan != nullptr ? count_of(Subject::sizes()) : 0,
          [&](int index) { return report.prediction(index); });
    field("warnings", count_of(warnings),
          [&](int index) { return json_string(item(warnings, index)); });
    fmt::print("\"bus_bandwidth\": {}\n}}\n",
               gigabytes(plan != nullptr ? subject.model().bus_bandwidth() : 0));
  }

  static void print(const Settings& settings) {
    fmt::print("{}\n", json_array(count_of(settings.origins), ",\n ", [&](int index) {
                 const SettingOrigin& origin = item(settings.origins, index);
                 return fmt::format(R"({{"name": {}, "value": {}, "source": {}}})",
                                    json_string(origin.name), json_string(origin.value),
                                    json_string(origin.source));
               }));
  }

 private:
  explicit JsonReport(const Subject& subject)
      : subject_{subject}, machine_{subject.machine}, paths_{machine_, machine_.gpus, {}} {}

  template <class Write>
  static void field(const char* name, int count, const Write& write) {
    fmt::print("\"{}\": {},\n", name, json_array(count, ",\n  ", write));
  }

  static double gigabytes(Bandwidth bandwidth) { return static_cast<double>(bandwidth) / 1000; }

  [[nodiscard]] std::string gpu(int index) const {
    const int own = item(machine_.gpus, index);
    const std::string paths = json_array(paths_.sites(), ", ", [&](int other) {
      const Path& path = paths_(index, other);
      return fmt::format(R"({{"type": "{}", "bandwidth": {}}})", name_of(path.type),
                         gigabytes(path.bandwidth));
    });
    return fmt::format(R"({{"bus_id": {}, "name": {}, "sm": {}, "numa_node": {}, "paths": {}}})",
                       json_string(machine_[own].name), json_string(machine_[own].model),
                       machine_[own].sm, json_string(machine_[machine_.cpu_of(own)].name), paths);
  }

  [[nodiscard]] std::string nic(int own) const {
    if (machine_[own].kind != DeviceKind::nic) return {};
    const std::string ports = json_array(count_of(machine_.ports), ", ", [&](int index) {
      const Device& port = machine_[item(machine_.ports, index)];
      if (port.parent != own) return std::string{};
      return fmt::format(R"({{"name": {}, "rdma": {}, "bandwidth": {}}})", json_string(port.name),
                         port.rdma, gigabytes(port.speed));
    });
    return fmt::format(R"({{"bus_id": {}, "numa_node": {}, "ports": {}}})",
                       json_string(machine_[own].name),
                       json_string(machine_[machine_.cpu_of(own)].name), ports);
  }

  [[nodiscard]] std::string ring_nics(int ring) const {
    const Routing& routing = *subject_.routing;
    const std::vector<int>& order = item(routing.plan.orders, ring);
    const auto name = [&](int position, bool sends) {
      const int port = routing.port_of(item(order, position), ring, sends);
      return port < 0 ? "null" : json_string(item(routing.own_node.ports, port));
    };
    return fmt::format(R"({{"in": {}, "out": {}}})", name(0, false),
                       name(count_of(routing.neighbours) - 1, true));
  }

  [[nodiscard]] std::string prediction(int index) const {
    const std::vector<std::uint64_t> sizes = Subject::sizes();
    const std::uint64_t bytes = item(sizes, index);
    const Choice choice = subject_.choice_for(bytes);
    return fmt::format(
        R"({{"bytes": {}, "algorithm": "{}", "protocol": "{}", "lanes": {}, "chunk": {}, "time_us": {}}})",
        bytes, AlgorithmValue::show(algorithm_of(choice.pattern)), choice.ll ? "eager" : "bulk",
        choice.channels, choice.chunk, static_cast<double>(choice.nanoseconds) / 1000);
  }

  const Subject& subject_;
  const Machine& machine_;
  PathTable paths_;
};

}  // namespace info
