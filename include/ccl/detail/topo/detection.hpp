#pragma once

#include <dirent.h>

#include <climits>
#include <cstdlib>

#include "../os/file.hpp"
#include "../util/function.hpp"
#include "machine.hpp"
#include "plugin_nic.hpp"
#include "xml.hpp"

namespace ccl::inline v1::detail {

/// Reads the files of sysfs, or of a folder that stands for it. What is missing reads as empty.
class Sysfs {
 public:
  explicit Sysfs(std::string root) : root_{std::move(root)} {}

  [[nodiscard]] std::string read(std::string_view directory, std::string_view entry,
                                 const char* file) const {
    return std::string{
        trimmed(read_or_empty(text("{}/{}/{}/{}", root_, directory, entry, file), 4096))};
  }

  /// Lists a directory with shorter names first, so that mlx5_2 comes before mlx5_10.
  [[nodiscard]] std::vector<std::string> list(std::string_view path) const {
    DIR* const directory = ::opendir(text("{}/{}", root_, path).c_str());
    if (directory == nullptr) return {};
    const ScopeExit close_directory{[directory] { ::closedir(directory); }};
    std::vector<std::string> names;
    while (const dirent* entry = ::readdir(directory)) {
      std::string name = entry->d_name;
      if (name.starts_with('.')) continue;
      // Each name is swapped into its place, and pushes the later ones back.
      for (std::string& other : names) {
        if (name.size() != other.size() ? name.size() < other.size() : name < other)
          name.swap(other);
      }
      names.push_back(std::move(name));
    }
    return names;
  }

  /// Returns the bus IDs on the real path of a file, from the root port down to the device.
  [[nodiscard]] std::vector<std::string> pci_path(const char* directory, std::string_view entry,
                                                  const char* file) const {
    std::array<char, PATH_MAX> buffer;
    const char* const real =
        ::realpath(text("{}/{}/{}/{}", root_, directory, entry, file).c_str(), buffer.data());
    std::vector<std::string> ids;
    for (std::string_view rest = real != nullptr ? real : ""; !rest.empty();) {
      const std::string_view name = take_until(rest, '/');
      if (parse_bus_id(name)) ids.push_back(std::string{name});
    }
    return ids;
  }

 private:
  std::string root_;
};

/// Completes the XML description of a machine with what sysfs and NVML report. Whatever the
/// description already says takes precedence.
class Detection {
 public:
  /// `system` may be empty. `gpus` are <pci> elements from NVML or CUDA, and `nics` names the
  /// interfaces that must not be left out.
  [[gnu::cold]] static XmlElement complete(XmlElement system, const Sysfs& sysfs,
                                           const std::vector<XmlElement>& gpus,
                                           const std::vector<std::string>& nics,
                                           const std::vector<PluginNic>& plugin_nics = {}) {
    system.name = "system";
    system.set_default("version", "1");
    Detection detection{system, sysfs};
    for (const std::string& node : sysfs.list(numa_nodes)) {
      const bool has_cpus =
          sysfs.read(numa_nodes, node, "cpumap").find_first_not_of("0,") != node.npos;
      if (node.starts_with("node") && has_cpus) detection.cpu(&node[4]);
    }
    for (const std::string& id : sysfs.list(pci_devices)) {
      const bool is_gpu = sysfs.read(pci_devices, id, "class").starts_with("0x03");
      if (is_gpu && sysfs.read(pci_devices, id, "vendor") == "0x10de") detection.device(id);
    }
    for (const XmlElement& gpu : gpus) merge(detection.device(gpu["busid"]), gpu);
    for (const PluginNic& nic : plugin_nics) detection.add_plugin_nic(nic);
    detection.add_rdma_ports();
    detection.add_interfaces(nics);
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
  static constexpr const char* numa_nodes = "devices/system/node";
  static constexpr const char* pci_devices = "bus/pci/devices";

  Detection(XmlElement& system, const Sysfs& sysfs) : system_{system}, sysfs_{sysfs} {}

  /// Finds or adds the <cpu> of a NUMA node. An empty `node` means the first one.
  XmlElement& cpu(std::string_view node) {
    XmlElement* found = nullptr;
    for (XmlElement& known : system_.children) {
      if (found == nullptr && (node.empty() || known["numaid"] == node)) found = &known;
    }
    if (found == nullptr) found = &system_.add("cpu").set("numaid", node.empty() ? "0" : node);
    describe_cpu(*found);
    return *found;
  }

  /// Finds or adds the <pci> of a device, with the switches above it.
  XmlElement& device(std::string_view id) {
    XmlElement* pci = find_pci(system_, id);
    if (pci == nullptr) {
      const std::string node = sysfs_.read(pci_devices, id, "numa_node");
      pci = &cpu(parse_digits(node) ? node.c_str() : "");
      // A switch is named by its upstream port. The root port and the downstream ports, which
      // alternate with those on the path, are only the other ends of links.
      const std::vector<std::string> path = sysfs_.pci_path(pci_devices, id, ".");
      for (std::size_t index = (path.size() + 1) % 2; index + 2 < path.size(); index += 2) {
        XmlElement* const known = find_pci(system_, path[index]);
        pci = known != nullptr ? known : &pci->add("pci");
        describe_pci(*pci, path[index]);
      }
      pci = &pci->add("pci");
    }
    describe_pci(*pci, id);
    return *pci;
  }

  [[gnu::cold]] void describe_cpu(XmlElement& cpu) const {
    cpu.set_default("affinity", sysfs_.read(numa_nodes, text("node{}", cpu["numaid"]), "cpumap"));
    // The file reads "cpu:type:x86,ven0000fam0006mod008F:feature:...".
    const std::string alias = sysfs_.read("devices/system", "cpu", "modalias");
    const auto field = [view = std::string_view{alias}](const char* key) {
      const std::size_t start = view.find(key);
      return start == view.npos ? -1 : parse_digits(view.substr(start + 3, 4), 16).value_or(-1);
    };
    if (alias.starts_with("cpu:type:aarch64")) cpu.set_default("arch", "arm64");
    if (alias.starts_with("cpu:type:power")) cpu.set_default("arch", "ppc64");
    if (!alias.starts_with("cpu:type:x86")) return;
    const std::int64_t vendor = field("ven");
    const char* const other = vendor == 9 ? "HygonGenuine" : "CentaurHauls";
    cpu.set_default("arch", "x86_64");
    cpu.set_default("vendor", vendor == 0 ? "GenuineIntel" : vendor == 2 ? "AuthenticAMD" : other);
    cpu.set_default("familyid", field("fam")).set_default("modelid", field("mod"));
  }

  [[gnu::cold]] void describe_pci(XmlElement& pci, std::string_view id) const {
    pci.set_default("busid", id);
    for (const char* key : {"class", "vendor", "device", "subsystem_vendor", "subsystem_device"})
      pci.set_default(key, sysfs_.read(pci_devices, id, key));
    // An idle link lowers its rate but keeps its width, so the current rate says nothing.
    const std::string own = sysfs_.read(pci_devices, id, "max_link_speed");
    const std::string upstream = sysfs_.read(pci_devices, id, "../max_link_speed");
    const std::int64_t limit = leading_number(upstream);
    if (const std::int64_t rate = leading_number(own))
      pci.set_default("link_speed", limit != 0 && limit < rate ? upstream : own);
    const auto set_width = [&](const char* key, const char* file) {
      const std::int64_t width = leading_number(sysfs_.read(pci_devices, id, file));
      if (width > 0 && width <= 32) pci.set_default(key, width);
    };
    set_width("link_width", "current_link_width");
    set_width("link_width", "max_link_width");
    set_width("max_link_width", "max_link_width");
  }

  /// As in NCCL, a plugin's word on the place and the speed of its device counts. A device whose
  /// place is not known may still be found by its name.
  [[gnu::cold]] void add_plugin_nic(const PluginNic& nic) {
    std::string id;
    for (std::string_view rest = nic.pci_path; !rest.empty();) {
      const std::string_view name = take_until(rest, '/');
      if (parse_bus_id(name)) id = canonical_bus_id(name);
    }
    if (id.empty() ||
        (find_pci(system_, id) == nullptr && sysfs_.read(pci_devices, id, "class").empty()))
      return;
    XmlElement net = make_net(nic.name, count_of(plugin_names_), nic.megabits);
    XmlElement found;
    found.add("nic").children.push_back(
        net.set("port", text("{}", std::clamp(nic.port, 0, 0xffff))));
    merge(device(id), found);
    plugin_names_.push_back(nic.name);
  }

  /// Adds each active port of an RDMA device.
  [[gnu::cold]] void add_rdma_ports() {
    int count = 0;
    for (const std::string& name : sysfs_.list("class/infiniband")) {
      const std::string ports = text("class/infiniband/{}/ports", name);
      std::string guid = sysfs_.read("class/infiniband", name, "node_guid");
      std::erase(guid, ':');
      for (const std::string& port : sysfs_.list(ports)) {
        const bool is_active = sysfs_.read(ports, port, "state").find("ACTIVE") != port.npos;
        if (!is_active || leading_number(port) == 0) continue;
        XmlElement net =
            make_net(name, count++, leading_number(sysfs_.read(ports, port, "rate")) * 1000);
        add_port(
            "class/infiniband",
            net.set("port", port).set("guid", text("0x{}", guid.empty() ? "0" : guid.c_str())));
      }
    }
  }

  /// Adds the interfaces that are up. A host may have hundreds of virtual ones, so those count only
  /// if they are `wanted`. If there is no other interface, the first few count.
  [[gnu::cold]] void add_interfaces(const std::vector<std::string>& wanted) {
    int count = 0;
    for (const int max_virtual : {0, 4}) {
      if (count > 0) break;
      for (const std::string& name : sysfs_.list("class/net")) {
        const std::string state = sysfs_.read("class/net", name, "operstate");
        if (name == "lo" || (state != "up" && state != "unknown")) continue;
        const bool is_virtual = sysfs_.pci_path("class/net", name, "device").empty();
        if (is_virtual && index_of(wanted, name) < 0 && count >= max_virtual) continue;
        add_port("class/net",
                 make_net(name, count++, leading_number(sysfs_.read("class/net", name, "speed"))));
      }
    }
  }

  static XmlElement make_net(std::string_view name, int index, std::int64_t megabits) {
    const std::int64_t speed = megabits > 0 && megabits <= 40'000'000 ? megabits : 10'000;
    return XmlElement{"net"}
        .set("name", name)
        .set("dev", index)
        .set("speed", speed)
        .set("port", "0");
  }

  /// Adds a <net> to its <pci>, or to the first <cpu> if the device is virtual.
  void add_port(const char* directory, const XmlElement& net) {
    if (index_of(plugin_names_, net["name"]) >= 0) return;
    const std::vector<std::string> path = sysfs_.pci_path(directory, net["name"], "device");
    XmlElement found;
    found.add("nic").children.push_back(net);
    merge(path.empty() ? cpu("") : device(path.back()), found);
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

  static std::int64_t leading_number(std::string_view value) noexcept {
    return parse_digits(value.substr(0, value.find_first_not_of("0123456789")).substr(0, 9))
        .value_or(0);
  }

  XmlElement& system_;
  const Sysfs& sysfs_;
  std::vector<std::string> plugin_names_;
};

}  // namespace ccl::inline v1::detail
