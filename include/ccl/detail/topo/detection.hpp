#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "sysfs.hpp"

namespace ccl::inline v1::detail {

/// Completes the XML description of a machine with what sysfs and NVML report. Whatever the
/// description already says takes precedence.
class Detection {
 public:
  /// `system` may be empty. `gpus` are <pci> elements from NVML or CUDA, and `nics` names the
  /// interfaces that must not be left out.
  [[gnu::cold]] static XmlElement complete(XmlElement system, const Sysfs& sysfs,
                                           const std::vector<XmlElement>& gpus,
                                           const std::vector<std::string>& nics) {
    system.name = "system";
    system.set_default("version", "1");
    Detection detection{system, sysfs};
    for (const std::string& node : sysfs.numa_nodes()) detection.cpu(node);
    for (const std::string& id : sysfs.gpus()) detection.device(id);
    for (const XmlElement& gpu : gpus) merge(detection.device(gpu["busid"]), gpu);
    for (const bool rdma : {true, false}) {
      XmlElement found;
      rdma ? sysfs.add_rdma_ports(found) : sysfs.add_interfaces(found, nics);
      for (const XmlElement& nic : found.children)
        merge(nic["busid"].empty() ? detection.cpu("") : detection.device(nic["busid"]), nic);
    }
    detection.cpu("");
    return system;
  }

  /// Returns the <pci> of a device at any depth, or null.
  [[gnu::cold]] static XmlElement* find_pci(XmlElement& parent, std::string_view id) {
    for (XmlElement& child : parent.children) {
      if (child.name == "pci" && canonical_bus_id(child["busid"]) == id) return &child;
      if (XmlElement* found = find_pci(child, id)) return found;
    }
    return nullptr;
  }

 private:
  Detection(XmlElement& system, const Sysfs& sysfs) : system_{system}, sysfs_{sysfs} {}

  /// Finds or adds the <cpu> of a NUMA node. An empty `node` means the first one.
  XmlElement& cpu(std::string_view node) {
    XmlElement* found = nullptr;
    for (XmlElement& known : system_.children) {
      if (found == nullptr && (node.empty() || known["numaid"] == node)) found = &known;
    }
    if (found == nullptr) found = &system_.add("cpu").set("numaid", node.empty() ? "0" : node);
    sysfs_.describe_cpu(*found);
    return *found;
  }

  /// Finds or adds the <pci> of a device, with the switches above it.
  XmlElement& device(std::string_view id) {
    XmlElement* pci = find_pci(system_, id);
    if (pci == nullptr) {
      pci = &cpu(sysfs_.numa_node_of(id));
      // A switch is named by its upstream port. The root port and the downstream ports, which
      // alternate with those on the path, are only the other ends of links.
      const std::vector<std::string> path = sysfs_.pci_path(id);
      for (std::size_t index = (path.size() + 1) % 2; index + 2 < path.size(); index += 2) {
        XmlElement* const known = find_pci(system_, path[index]);
        pci = known != nullptr ? known : &pci->add("pci");
        sysfs_.describe_pci(*pci, path[index]);
      }
      pci = &pci->add("pci");
    }
    sysfs_.describe_pci(*pci, id);
    return *pci;
  }

  /// Adds a port unless `target` lists it, but adds NVLinks only if `target` lists none.
  static void merge(XmlElement& target, const XmlElement& found) {
    for (const XmlAttribute& attribute : found.attributes)
      target.set_default(attribute.name, attribute.value);
    const std::size_t listed = target.children.size();
    for (const XmlElement& child : found.children) {
      const auto matches = [&](const XmlElement& other) {
        return other.name == child.name &&
               (child.name != "net" || (other["name"] == child["name"] &&
                                        (other.line != 0 || other["port"] == child["port"])));
      };
      std::size_t index = 0;
      while (index < listed && !matches(target.children[index])) ++index;
      merge(index < listed ? target.children[index] : target.add(child.name), child);
    }
  }

  XmlElement& system_;
  const Sysfs& sysfs_;
};

}  // namespace ccl::inline v1::detail
