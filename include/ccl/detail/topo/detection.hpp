#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "sysfs.hpp"

namespace ccl::inline v1::detail {

/// Completes the description of a machine with what is detected. What the description says wins.
class Detection {
 public:
  /// `system` may be empty. `gpus` are <pci> elements from NVML or CUDA, and `nics` names the
  /// interfaces that must not be left out.
  [[gnu::cold]] static XmlElement complete(XmlElement system, const Sysfs& sysfs,
                                           const std::vector<XmlElement>& gpus,
                                           const std::vector<std::string>& nics) {
    system.name = "system";
    system.offer("version", "1");
    Detection survey{system, sysfs};
    for (const XmlElement& cpu : sysfs.cpus()) survey.cpu(cpu["numaid"]);
    for (const std::string& id : sysfs.gpus()) survey.device(id);
    for (const XmlElement& gpu : gpus) merge(survey.device(std::string{gpu["busid"]}), gpu);
    for (const Sysfs::Port& port : sysfs.rdma_ports()) survey.add(port);
    for (const Sysfs::Port& port : sysfs.interfaces(nics)) survey.add(port);
    survey.cpu("");
    return system;
  }

  /// The <pci> of a device at any depth, or null.
  [[gnu::cold]] static XmlElement* find_pci(XmlElement& within, std::string_view id) {
    for (XmlElement& child : within.children) {
      if (child.name == "pci" && canonical_bus_id(child["busid"]) == id) return &child;
      if (XmlElement* found = find_pci(child, id)) return found;
    }
    return nullptr;
  }

 private:
  Detection(XmlElement& system, const Sysfs& sysfs) : system_{system}, sysfs_{sysfs} {}

  /// A device of no known node goes under the first.
  XmlElement& cpu(std::string_view node) {
    XmlElement* found = nullptr;
    for (XmlElement& known : system_.children) {
      if (found == nullptr && (node.empty() || known["numaid"] == node)) found = &known;
    }
    if (found == nullptr) found = &system_.add("cpu").set("numaid", node.empty() ? "0" : node);
    merge(*found, sysfs_.cpu((*found)["numaid"]));
    return *found;
  }

  XmlElement& device(const std::string& id) {
    XmlElement* place = find_pci(system_, id);
    if (place == nullptr) {
      place = &cpu(sysfs_.numa_node_of(id));
      for (const std::string& above : sysfs_.switches_above(id)) {
        XmlElement* const known = find_pci(system_, above);
        place = known != nullptr ? known : &place->add("pci");
        merge(*place, sysfs_.pci(above));
      }
      place = &place->add("pci");
    }
    merge(*place, sysfs_.pci(id));
    return *place;
  }

  void add(const Sysfs::Port& port) {
    XmlElement found{"pci"};
    found.add("nic").children.push_back(port.net);
    merge(port.bus_id.empty() ? cpu("") : device(port.bus_id), found);
  }

  /// A port is added unless it is listed. NVLinks are added only if none is.
  static void merge(XmlElement& target, const XmlElement& found) {
    for (const XmlAttribute& attribute : found.attributes)
      target.offer(attribute.name, attribute.value);
    const std::size_t listed = target.children.size();
    for (const XmlElement& child : found.children) {
      const auto matches = [&](const XmlElement& other) {
        return other.name == child.name &&
               (child.name != "net" || (other["name"] == child["name"] &&
                                        (other.line != 0 || other["port"] == child["port"])));
      };
      std::size_t index = 0;
      while (index < listed && !matches(target.children[index])) ++index;
      if (index == listed) {
        target.children.push_back(child);
      } else {
        merge(target.children[index], child);
      }
    }
  }

  XmlElement& system_;
  const Sysfs& sysfs_;
};

}  // namespace ccl::inline v1::detail
