#pragma once

#include <dirent.h>

#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../util/stream.hpp"
#include "../util/words.hpp"
#include "bus_id.hpp"
#include "machine.hpp"
#include "xml.hpp"

namespace ccl::inline v1::detail {

/// Reads what the kernel says of CPUs, PCI devices and NICs. What is not there is left out.
class Sysfs {
 public:
  explicit Sysfs(std::string root) : root_{std::move(root)} {}

  /// A <cpu> for each NUMA node that has CPUs.
  [[nodiscard, gnu::cold]] std::vector<XmlElement> cpus() const {
    std::vector<XmlElement> found;
    for (const std::string& name : list("devices/system/node")) {
      if (!name.starts_with("node")) continue;
      XmlElement node = cpu(name.substr(4));
      if (node["affinity"].find_first_not_of("0,") != std::string_view::npos)
        found.push_back(std::move(node));
    }
    return found;
  }

  [[nodiscard, gnu::cold]] XmlElement cpu(std::string_view node) const {
    XmlElement out{"cpu"};
    out.set("numaid", node)
        .offer("affinity", read(text("devices/system/node/node{}/cpumap", node)));
    // "cpu:type:x86,ven0000fam0006mod008F:feature:..."
    const std::string alias = read("devices/system/cpu/modalias");
    const auto field = [&](const char* key) {
      const std::size_t start = alias.find(key);
      return start == alias.npos ? -1 : parse_digits(alias.substr(start + 3, 4), 16).value_or(-1);
    };
    if (alias.starts_with("cpu:type:aarch64")) out.set("arch", "arm64");
    if (alias.starts_with("cpu:type:power")) out.set("arch", "ppc64");
    if (!alias.starts_with("cpu:type:x86")) return out;
    const char* const others = field("ven") == 9 ? "HygonGenuine" : "CentaurHauls";
    out.set("arch", "x86_64");
    out.set("vendor",
            field("ven") == 0 ? "GenuineIntel" : (field("ven") == 2 ? "AuthenticAMD" : others));
    return out.set("familyid", text("{}", field("fam"))).set("modelid", text("{}", field("mod")));
  }

  /// The bus IDs of NVIDIA's GPUs.
  [[nodiscard, gnu::cold]] std::vector<std::string> gpus() const {
    std::vector<std::string> found;
    for (const std::string& id : list("bus/pci/devices")) {
      if (of_pci(id, "class").starts_with("0x03") && of_pci(id, "vendor") == "0x10de")
        found.push_back(id);
    }
    return found;
  }

  /// A <pci> with no children.
  [[nodiscard, gnu::cold]] XmlElement pci(const std::string& id) const {
    XmlElement out{"pci"};
    out.set("busid", id);
    for (const char* key : {"class", "vendor", "device", "subsystem_vendor", "subsystem_device"}) {
      out.offer(key, of_pci(id, key));
    }
    // An idle link drops its rate but keeps its width, so the current rate says nothing.
    const std::string own = of_pci(id, "max_link_speed");
    const std::string port = of_pci(id, "../max_link_speed");
    const bool port_is_slower =
        leading_number(port) != 0 && leading_number(port) < leading_number(own);
    if (leading_number(own) != 0) out.set("link_speed", port_is_slower ? port : own);
    for (const auto& [key, file] :
         {std::pair{"link_width", "current_link_width"}, std::pair{"link_width", "max_link_width"},
          std::pair{"max_link_width", "max_link_width"}}) {
      const std::int64_t width = leading_number(of_pci(id, file));
      if (width > 0 && width <= 32) out.offer(key, text("{}", width));
    }
    return out;
  }

  /// The switches above a device, the highest first. A switch is its upstream port: the root port
  /// and the downstream ports are the other ends of links.
  [[nodiscard, gnu::cold]] std::vector<std::string> switches_above(const std::string& id) const {
    const std::vector<std::string> chain = bus_ids_in(text("bus/pci/devices/{}", id));
    std::vector<std::string> switches;
    for (int index = count_of(chain) - 3; index >= 0; index -= 2) {
      switches.insert(switches.begin(), item(chain, index));
    }
    return switches;
  }

  /// Empty if it is not known.
  [[nodiscard]] std::string numa_node_of(const std::string& id) const {
    const std::string node = of_pci(id, "numa_node");
    return parse_digits(node) ? node : "";
  }

  struct Port {
    /// Empty for a virtual device.
    std::string bus_id;
    XmlElement net;
  };

  /// The active ports of RDMA devices.
  [[nodiscard, gnu::cold]] std::vector<Port> rdma_ports() const {
    std::vector<Port> found;
    for (const std::string& name : list("class/infiniband")) {
      const std::string device = text("class/infiniband/{}", name);
      std::string guid = read(device + "/node_guid");
      std::erase(guid, ':');
      for (const std::string& number : list(device + "/ports")) {
        const std::string port = text("{}/ports/{}", device, number);
        if (read(port + "/state").find("ACTIVE") == std::string::npos ||
            leading_number(number) == 0)
          continue;
        add_port(found, device, name, leading_number(read(port + "/rate")) * 1000);
        found.back().net.set("port", number).set("guid", text("0x{}", guid.empty() ? "0" : guid));
      }
    }
    return found;
  }

  /// Interfaces that are up. Of the virtual ones, which a host may have by the hundred, only those
  /// that are `wanted`, or the first few where there is no other.
  [[nodiscard, gnu::cold]] std::vector<Port> interfaces(
      const std::vector<std::string>& wanted) const {
    constexpr std::size_t max_virtual = 4;
    std::vector<Port> found;
    for (const bool takes_any : {false, true}) {
      if (!found.empty()) break;
      for (const std::string& name : list("class/net")) {
        const std::string device = text("class/net/{}", name);
        const std::string state = read(device + "/operstate");
        if (name == "lo" || (state != "up" && state != "unknown")) continue;
        add_port(found, device, name, leading_number(read(device + "/speed")));
        const bool is_extra = takes_any && found.size() <= max_virtual;
        if (found.back().bus_id.empty() && index_of(wanted, name) < 0 && !is_extra)
          found.pop_back();
      }
    }
    return found;
  }

 private:
  void add_port(std::vector<Port>& found, const std::string& device, const std::string& name,
                std::int64_t megabits) const {
    const std::vector<std::string> chain = bus_ids_in(device + "/device");
    XmlElement net{"net"};
    net.set("name", name).set("dev", text("{}", found.size()));
    net.set("speed", text("{}", megabits > 0 && megabits <= 40'000'000 ? megabits : 10'000));
    found.push_back({chain.empty() ? "" : chain.back(), net.set("port", "0")});
  }

  static std::int64_t leading_number(std::string_view words) {
    return parse_digits(words.substr(0, words.find_first_not_of("0123456789")).substr(0, 9))
        .value_or(0);
  }

  /// The PCI devices on the real path of a file, from the root down.
  [[nodiscard]] std::vector<std::string> bus_ids_in(const std::string& path) const {
    const std::unique_ptr<char, void (*)(void*)> real{
        ::realpath(text("{}/{}", root_, path).c_str(), nullptr), &std::free};
    std::vector<std::string> ids;
    for (std::string_view rest = real ? real.get() : ""; !rest.empty();) {
      const std::string_view name = take_until(rest, '/');
      if (parse_bus_id(name)) ids.emplace_back(name);
    }
    return ids;
  }

  [[nodiscard]] std::string of_pci(const std::string& id, const char* file) const {
    return read(text("bus/pci/devices/{}/{}", id, file));
  }

  [[nodiscard]] std::string read(const std::string& path) const {
    std::string contents;
    read_file_start(text("{}/{}", root_, path), 4096, contents);
    return std::string{trimmed(contents)};
  }

  /// Shorter names first, so that mlx5_2 comes before mlx5_10.
  [[nodiscard]] std::vector<std::string> list(const std::string& path) const {
    struct Close {
      void operator()(DIR* directory) const { ::closedir(directory); }
    };
    const std::unique_ptr<DIR, Close> directory{::opendir(text("{}/{}", root_, path).c_str())};
    std::vector<std::string> names;
    while (const dirent* entry = directory ? ::readdir(directory.get()) : nullptr) {
      const std::string name = entry->d_name;
      const auto follows = [&](const std::string& other) {
        return name.size() != other.size() ? name.size() > other.size() : name > other;
      };
      auto place = names.begin();
      while (place != names.end() && follows(*place)) ++place;
      if (!name.starts_with('.')) names.insert(place, name);
    }
    return names;
  }

  std::string root_;
};

}  // namespace ccl::inline v1::detail
