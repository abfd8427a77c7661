#pragma once

#include <dirent.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "../os/file.hpp"
#include "../util/lists.hpp"
#include "bus_id.hpp"
#include "xml.hpp"

namespace ccl::inline v1::detail {

/// Reads CPUs, PCI devices and NICs from sysfs into the elements of a topology file. It sets only
/// attributes that an element lacks, and leaves out whatever sysfs does not have.
class Sysfs {
 public:
  explicit Sysfs(std::string root) : root_{std::move(root)} {}

  /// Returns the IDs of the NUMA nodes that have CPUs.
  [[nodiscard, gnu::cold]] std::vector<std::string> numa_nodes() const {
    std::vector<std::string> ids;
    for (const std::string& name : list("devices/system/node")) {
      if (name.starts_with("node") && cpu_map(&name[4]).find_first_not_of("0,") != name.npos)
        ids.push_back(name.substr(4));
    }
    return ids;
  }

  [[gnu::cold]] void describe_cpu(XmlElement& cpu) const {
    cpu.set_default("affinity", cpu_map(cpu["numaid"]));
    // The file reads "cpu:type:x86,ven0000fam0006mod008F:feature:...".
    const std::string alias = read("devices/system", "cpu", "modalias");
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

  /// Returns the bus IDs of NVIDIA's GPUs.
  [[nodiscard, gnu::cold]] std::vector<std::string> gpus() const {
    std::vector<std::string> ids;
    for (std::string& id : list(pci_devices)) {
      if (read(pci_devices, id, "class").starts_with("0x03") &&
          read(pci_devices, id, "vendor") == "0x10de")
        ids.push_back(std::move(id));
    }
    return ids;
  }

  [[gnu::cold]] void describe_pci(XmlElement& pci, std::string_view id) const {
    pci.set_default("busid", id);
    for (const char* key : {"class", "vendor", "device", "subsystem_vendor", "subsystem_device"})
      pci.set_default(key, read(pci_devices, id, key));
    // An idle link lowers its rate but keeps its width, so the current rate says nothing.
    const std::string own = read(pci_devices, id, "max_link_speed");
    const std::string upstream = read(pci_devices, id, "../max_link_speed");
    const std::int64_t limit = leading_number(upstream);
    if (const std::int64_t rate = leading_number(own))
      pci.set_default("link_speed", limit != 0 && limit < rate ? upstream : own);
    const auto set_width = [&](const char* key, const char* file) {
      const std::int64_t width = leading_number(read(pci_devices, id, file));
      if (width > 0 && width <= 32) pci.set_default(key, width);
    };
    set_width("link_width", "current_link_width");
    set_width("link_width", "max_link_width");
    set_width("max_link_width", "max_link_width");
  }

  /// Returns the bus IDs on the path to a PCI device, from the root port down to the device.
  [[nodiscard]] std::vector<std::string> pci_path(std::string_view id) const {
    return bus_ids_in(pci_devices, id, ".");
  }

  /// Returns an empty string if the node is not known.
  [[nodiscard]] std::string numa_node_of(std::string_view id) const {
    std::string node = read(pci_devices, id, "numa_node");
    if (!parse_digits(node)) node.clear();
    return node;
  }

  /// Adds a <pci> with its <nic> and <net> to `found` for each active port of an RDMA device.
  [[gnu::cold]] void add_rdma_ports(XmlElement& found) const {
    for (const std::string& name : list("class/infiniband")) {
      const std::string ports = text("class/infiniband/{}/ports", name);
      std::string guid = read("class/infiniband", name, "node_guid");
      std::erase(guid, ':');
      for (const std::string& port : list(ports.c_str())) {
        if (read(ports.c_str(), port, "state").find("ACTIVE") == port.npos ||
            leading_number(port) == 0)
          continue;
        add_port(found, "class/infiniband", name,
                 leading_number(read(ports.c_str(), port, "rate")) * 1000)
            .set("port", port)
            .set("guid", text("0x{}", guid.empty() ? "0" : guid.c_str()));
      }
    }
  }

  /// Does the same for the interfaces that are up. A host may have hundreds of virtual ones, so
  /// those count only if they are `wanted`. If there is no other interface, the first few count.
  [[gnu::cold]] void add_interfaces(XmlElement& found,
                                    const std::vector<std::string>& wanted) const {
    for (const std::size_t max_virtual : {0U, 4U}) {
      if (!found.children.empty()) break;
      for (const std::string& name : list("class/net")) {
        const std::string state = read("class/net", name, "operstate");
        if (name == "lo" || (state != "up" && state != "unknown")) continue;
        add_port(found, "class/net", name, leading_number(read("class/net", name, "speed")));
        if (found.children.back()["busid"].empty() && index_of(wanted, name) < 0 &&
            found.children.size() > max_virtual)
          found.children.pop_back();
      }
    }
  }

 private:
  static constexpr const char* pci_devices = "bus/pci/devices";

  /// Returns the <net>. The <pci> of a virtual device has no bus ID.
  XmlElement& add_port(XmlElement& found, const char* directory, std::string_view name,
                       std::int64_t megabits) const {
    const std::vector<std::string> path = bus_ids_in(directory, name, "device");
    XmlElement& pci = found.add("pci");
    if (!path.empty()) pci.set("busid", path.back());
    XmlElement& net = pci.add("nic").add("net");
    net.set("name", name).set("dev", count_of(found.children) - 1);
    net.set("speed", megabits > 0 && megabits <= 40'000'000 ? megabits : 10'000);
    return net.set("port", "0");
  }

  static std::int64_t leading_number(std::string_view value) noexcept {
    return parse_digits(value.substr(0, value.find_first_not_of("0123456789")).substr(0, 9))
        .value_or(0);
  }

  /// Returns the PCI devices on the real path of a file, from the root down.
  [[nodiscard]] std::vector<std::string> bus_ids_in(const char* directory, std::string_view entry,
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

  [[nodiscard]] std::string cpu_map(std::string_view node) const {
    return read("devices/system/node", text("node{}", node), "cpumap");
  }

  [[nodiscard]] std::string read(const char* directory, std::string_view entry,
                                 const char* file) const {
    return std::string{
        trimmed(read_or_empty(text("{}/{}/{}/{}", root_, directory, entry, file), 4096))};
  }

  /// Lists a directory with shorter names first, so that mlx5_2 comes before mlx5_10.
  [[nodiscard]] std::vector<std::string> list(const char* path) const {
    struct Close {
      void operator()(DIR* directory) const { ::closedir(directory); }
    };
    const std::unique_ptr<DIR, Close> directory{::opendir(text("{}/{}", root_, path).c_str())};
    std::vector<std::string> names;
    while (const dirent* entry = directory ? ::readdir(directory.get()) : nullptr) {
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

  std::string root_;
};

}  // namespace ccl::inline v1::detail
