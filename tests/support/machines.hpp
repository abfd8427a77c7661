#pragma once

#include <bit>
#include <ccl/detail/topo/machine_builder.hpp>
#include <ccl/detail/topo/node_router.hpp>
#include <ccl/detail/topo/routing.hpp>
#include <ccl/detail/topo/topology_file.hpp>
#include <functional>
#include <string>
#include <vector>

namespace ccl::testing {

/// A made-up server. GPUs are spread evenly over the switches, and those over two sockets.
struct Server {
  int gpus = 8;
  int switches = 4;
  /// The number of 200 Gb/s NICs on each switch.
  int nics = 1;
  /// How many NVLinks of 20 GB/s join two GPUs.
  std::function<int(int, int)> nvlinks{};
  /// The number of NVLinks from each GPU to an NVSwitch.
  int links_to_nvswitch = 0;

  static std::string bus_id(int gpu) { return detail::text("0000:{:02x}:00.0", 16 + gpu); }

  [[nodiscard]] std::string xml() const {
    using detail::text;
    detail::XmlElement system{"system"};
    system.set("version", "1");
    for (const char* node : {"0", "1"})
      system.add("cpu").set("numaid", node).set("vendor", "AuthenticAMD");
    const auto add_pci = [](detail::XmlElement& parent, const std::string& id) -> auto& {
      return parent.add("pci")
          .set("busid", id)
          .set("link_speed", "16.0 GT/s PCIe")
          .set("link_width", "16");
    };
    for (int index = 0; index < switches; ++index) {
      auto& bridge =
          add_pci(detail::item(system.children, 2 * index / switches), text("ffff:00:{}.0", index));
      for (int gpu = 0; gpu < gpus; ++gpu) {
        if (gpu * switches / gpus == index)
          link(add_pci(bridge, bus_id(gpu)).add("gpu").set("sm", "80"), gpu);
      }
      for (int nic = index * nics; nic < (index + 1) * nics; ++nic) {
        auto& net = add_pci(bridge, text("0001:{}:00.0", nic)).add("nic").add("net");
        net.set("name", text("ib{}", nic)).set("speed", "200000").set("port", "1");
      }
    }
    return write_xml(system);
  }

 private:
  void link(detail::XmlElement& element, int gpu) const {
    const auto add = [&](const std::string& target, int count, const char* pci_class) {
      if (count > 0)
        element.add("nvlink")
            .set("target", target)
            .set("count", detail::text("{}", count))
            .set("tclass", pci_class);
    };
    for (int other = 0; other < gpus && nvlinks; ++other) {
      if (other != gpu) add(bus_id(other), nvlinks(gpu, other), "0x030200");
    }
    add("fffffff:ffff:ff", links_to_nvswitch, "0x068000");
  }
};

/// Returns the NVLinks between two GPUs at the corners of a cube.
inline int cube(int a, int b) { return std::has_single_bit(static_cast<unsigned>(a ^ b)) ? 2 : 0; }

inline Result<detail::Machine> try_machine(const std::string& xml) {
  const Result<detail::XmlElement> system = detail::XmlReader::read(xml, "file");
  if (!system) return system.error();
  return detail::MachineBuilder::build(*system, "file");
}

inline detail::Machine machine_of(const std::string& xml) {
  const Result<detail::Machine> machine = try_machine(xml);
  if (!machine) throw Error{machine.error()};
  return *machine;
}

/// Returns the routes of a server with a rank on each GPU.
inline detail::NodeRoutes routes_of(const Server& server, bool alone,
                                    detail::RouteOptions options = {}) {
  const detail::Machine machine = machine_of(server.xml());
  return detail::NodeRouter::run(machine, machine.gpus, machine.ports, alone, options);
}

/// Ranks are numbered node after node.
inline detail::Routing routing_of(const std::vector<const detail::NodeRoutes*>& nodes,
                                  int rank = 0) {
  std::vector<int> node_of;
  for (int node = 0; node < detail::count_of(nodes); ++node) {
    node_of.insert(node_of.end(), detail::item(nodes, node)->site_of.size(), node);
  }
  return detail::ClusterRouter::run(node_of, nodes, rank);
}

/// Returns the routing of ranks without GPUs. `host_of` numbers the hosts from 0.
inline detail::Routing routing_of_hosts(const std::vector<int>& host_of) {
  const detail::Machine machine = machine_of("<system><cpu/></system>");
  std::vector<std::size_t> counts;
  for (const int host : host_of) {
    if (host >= detail::count_of(counts)) counts.resize(static_cast<std::size_t>(host) + 1);
    ++detail::item(counts, host);
  }
  std::vector<detail::NodeRoutes> routes;
  std::vector<const detail::NodeRoutes*> nodes;
  routes.reserve(counts.size());
  nodes.reserve(counts.size());
  for (const std::size_t count : counts) {
    nodes.push_back(&routes.emplace_back(
        detail::NodeRouter::run(machine, std::vector<int>(count), {}, counts.size() == 1)));
  }
  return detail::ClusterRouter::run(host_of, nodes, 0);
}

}  // namespace ccl::testing
