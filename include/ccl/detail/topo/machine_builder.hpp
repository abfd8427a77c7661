#pragma once

#include "../../result.hpp"
#include "../util/host_device.hpp"
#include "machine.hpp"
#include "xml.hpp"

namespace ccl::inline v1::detail {

/// Builds a machine's graph from its XML description. The bandwidths are those that NCCL assumes.
class MachineBuilder {
 public:
  /// These limits bound the time that planning can take for any file.
  static constexpr int max_gpus = 128;
  static constexpr int max_cpus = 128;
  static constexpr int max_devices = 2048;

  /// `path` is only for messages.
  [[gnu::cold]] static Result<Machine> build(const XmlElement& system, std::string_view path) {
    MachineBuilder builder{path};
    builder.add_system(system);
    if (builder.error_) return *builder.error_;
    return std::move(builder.machine_);
  }

 private:
  explicit MachineBuilder(std::string_view path) : path_{path} {}

  void add_system(const XmlElement& system) {
    std::string_view host;
    for (const XmlElement& cpu : system.children) {
      if (cpu.name != "cpu") {
        fail(cpu, text("<{}> must be inside a <cpu>", cpu.name));
      } else if (host.empty() || cpu["host_hash"].empty() || cpu["host_hash"] == host) {
        if (host.empty()) host = cpu["host_hash"];
        add_cpu(cpu);
      } else {
        warn("the file describes several hosts, and only the first is used");
      }
    }
    if (machine_.cpus.empty()) fail(system, "there is no <cpu>, so the file describes no machine");
    for (int device = 0; device < count_of(machine_.devices) && !error_; ++device)
      add_peer_links(device);
    for (const XmlElement& cpu : system.children) add_switch_links(cpu);
  }

  void add_cpu(const XmlElement& cpu) {
    if (count_of(machine_.cpus) == max_cpus) return fail_too_many(cpu, max_cpus, " CPUs");
    const int index = add(DeviceKind::cpu, cpu["numaid"].empty() ? "-1" : cpu["numaid"], -1, cpu);
    Device& device = at(index);
    device.model = cpu[cpu["vendor"].empty() ? "arch" : "vendor"];
    parse_affinity(cpu, device.cpus);
    device.speed = socket_bandwidth(cpu);
    for (const int other : machine_.cpus)
      connect(index, other, TopoLinkKind::between_cpus, min(device.speed, at(other).speed));
    machine_.cpus.push_back(index);
    for (const XmlElement& child : cpu.children) {
      if (child.name == "pci") add_pci(child, index);
      if (child.name == "nic") add_virtual_nics(child, index);
    }
  }

  Bandwidth socket_bandwidth(const XmlElement& cpu) {
    const std::string_view vendor = cpu["vendor"];
    if (cpu["arch"].starts_with("ppc64")) return 32'000;
    if (vendor == "AuthenticAMD" || vendor == "HygonGenuine") return 16'000;
    if (vendor != "GenuineIntel") return 6000;
    const int model = number(cpu, "familyid", 0xffff) > 6 ? 0xff : number(cpu, "modelid", 0xffff);
    if (model >= 0x8f) return model >= 0xcf ? 40'000 : 22'000;
    return model >= 0x55 ? 10'000 : 6000;
  }

  /// Parses a hexadecimal mask as sysfs writes it, or ranges such as "0-15,32-47".
  void parse_affinity(const XmlElement& cpu, Bytes& bits) {
    std::string_view rest = cpu["affinity"];
    if (rest.find('-') == rest.npos) {
      for (std::size_t digits = 0; !rest.empty(); rest.remove_suffix(1)) {
        if (rest.back() == ',') {
          digits = round_up<std::size_t>(digits, 8);
          continue;
        }
        const auto digit = parse_digits({&rest.back(), 1}, 16);
        if (!digit) return fail_value(cpu, "affinity", "a hexadecimal mask");
        bits.resize(digits / 2 + 1);
        bits.back() |= static_cast<std::byte>(*digit << digits++ % 2 * 4);
      }
      return;
    }
    constexpr std::int64_t max_bits = 8192;
    bits.resize(max_bits / 8);
    while (!rest.empty()) {
      const std::string_view range = take_until(rest, ',');
      const auto first = parse_digits(range.substr(0, range.find('-')));
      const auto last = parse_digits(range.substr(range.find('-') + 1));
      if (!first || !last || *last >= max_bits)
        return fail_value(cpu, "affinity", "a hexadecimal mask, or ranges such as 0-15,32-47");
      for (std::int64_t bit = *first; bit <= *last; ++bit)
        bits[static_cast<std::size_t>(bit / 8)] |= std::byte{1} << bit % 8;
    }
  }

  void add_pci(const XmlElement& pci, int parent) {
    if (error_) return;
    DeviceKind kind = DeviceKind::pci_switch;
    if (pci["class"].starts_with("0x02") || pci.child("nic") != nullptr) kind = DeviceKind::nic;
    if (pci["class"].starts_with("0x03") || pci.child("gpu") != nullptr) kind = DeviceKind::gpu;
    const int index = add(kind, canonical_bus_id(pci["busid"]), parent, pci);
    item(elements_, index) = &pci;
    at(index).link = {link_rate(pci), number(pci, "link_width", 255),
                      number(pci, "max_link_width", 255)};
    const int uplink = count_of(machine_.links);
    connect(index, parent, TopoLinkKind::pci, at(index).link.bandwidth());
    if (kind == DeviceKind::gpu) add_gpu(pci, index);
    if (kind == DeviceKind::nic) add_ports(pci, index, uplink);
    add_children(pci, index, broadcom_generation(pci, 0));
  }

  /// A Broadcom switch appears as two levels of switches, but has full bandwidth between all its
  /// ports. So the children of the lower level count as those of the upper one.
  void add_children(const XmlElement& pci, int index, int generation) {
    for (const XmlElement& child : pci.children) {
      if (child.name != "pci") continue;
      if (at(index).kind != DeviceKind::pci_switch)
        return fail(child, "a <pci> is inside a GPU or a NIC");
      if (generation != 0 && broadcom_generation(child, 1) == generation) {
        merged_switches_.push_back(canonical_bus_id(child["busid"]));
        merged_into_.push_back(index);
        add_children(child, index, 0);
      } else {
        add_pci(child, index);
      }
    }
  }

  /// Returns the PCIe generation of a Broadcom switch in base mode that can be at this level, or 0.
  static int broadcom_generation(const XmlElement& pci, int level) {
    const auto id = [&](const char* key) {
      const std::string_view value = pci[key];
      return value.starts_with("0x") ? parse_digits(value.substr(2), 16).value_or(-1) : -1;
    };
    if (id("vendor") != 0x1000 || id("subsystem_vendor") != 0x1000) return 0;
    const std::int64_t role = id("subsystem_device") >> 12;
    if (id("device") == 0xc010 && role == 0xa) return 4;
    return id("device") == 0xc030 && role == level ? 5 : 0;
  }

  /// Parses "16.0 GT/s PCIe" or "16 GT/s". sysfs writes "Unknown" if it has no rate.
  int link_rate(const XmlElement& pci) {
    const std::string_view value = pci["link_speed"];
    if (value.empty() || value.starts_with("Unknown")) return 0;
    const std::size_t end = value.find_first_not_of("0123456789");
    const std::int64_t whole = parse_digits(value.substr(0, end)).value_or(0);
    if (whole == 0 || whole > 1024)
      return fail_value(pci, "link_speed", "a rate such as 16 GT/s"), 0;
    return static_cast<int>(whole) * 10 +
           (end != value.npos && value.substr(end, 2) == ".5" ? 5 : 0);
  }

  void add_gpu(const XmlElement& pci, int index) {
    const auto address = parse_bus_id(at(index).name);
    if (!address) return fail_value(pci, "busid", "a bus ID such as 0000:06:00.0");
    if (machine_.find(DeviceKind::gpu, at(index).name) != index)
      return fail(pci, text("there are two GPUs at {}", at(index).name));
    std::vector<int>& gpus = machine_.gpus;
    if (count_of(gpus) == max_gpus) return fail_too_many(pci, max_gpus, " GPUs");
    auto position = gpus.begin();
    while (position != gpus.end() && parse_bus_id(at(*position).name) < address) ++position;
    gpus.insert(position, index);
    const XmlElement* const gpu = pci.child("gpu");
    at(index).assumed = gpu == nullptr;
    if (gpu == nullptr) return;
    at(index).sm = number(*gpu, "sm", 0xffff);
    at(index).model = (*gpu)["name"];
  }

  void add_ports(const XmlElement& pci, int nic, int uplink) {
    constexpr int max_ports_of_a_card = 4;
    const int before = count_of(machine_.ports);
    for (const XmlElement& group : pci.children) {
      for (const XmlElement& net : group.children) {
        if (net.name == "net") add_port(net, nic);
      }
    }
    if (count_of(machine_.ports) - before > max_ports_of_a_card) {
      // A virtual machine shows many cards as one device, whose link is not the real one.
      at(nic).link = {};
      item(machine_.links, uplink).bandwidth = item(machine_.links, uplink ^ 1).bandwidth =
          min(machine_.bandwidth_of(at(nic), TopoLinkKind::port), unlimited_bandwidth);
    }
    if (count_of(machine_.ports) != before) return;
    // A cloud's file lists its RDMA NICs without ports, and those NICs fill their PCIe links.
    XmlElement net;
    const int port = add_port(net.set("name", at(nic).name), nic, at(nic).link.bandwidth());
    at(port).assumed = at(port).rdma = true;
  }

  void add_virtual_nics(const XmlElement& group, int cpu) {
    for (const XmlElement& net : group.children) {
      if (net.name != "net") continue;
      const int nic = add(DeviceKind::nic, "", cpu, net);
      connect(nic, cpu, TopoLinkKind::port, unlimited_bandwidth);
      add_port(net, nic);
    }
  }

  int add_port(const XmlElement& net, int nic, Bandwidth default_speed = assumed_port_bandwidth) {
    const int index = add(DeviceKind::port, net["name"], nic, net);
    if (at(index).name.empty()) at(index).name = text("net{}", machine_.ports.size());
    const auto megabits =
        min(static_cast<Bandwidth>(number(net, "speed", 2'000'000'000)), 8 * unlimited_bandwidth);
    at(index).speed = megabits == 0 ? default_speed : divide_up<Bandwidth>(megabits, 8);
    at(index).rdma = number(net, "port", 0xffff) > 0;
    connect(index, nic, TopoLinkKind::port, at(index).speed);
    machine_.ports.push_back(index);
    return index;
  }

  /// Adds the links between PCIe switches that lie outside the tree.
  void add_switch_links(const XmlElement& parent) {
    for (const XmlElement& child : parent.children) {
      if (child.name == "pci") add_switch_links(child);
      if (child.name != "pcilink") continue;
      const int one = find_switch(parent["busid"]);
      const int other = find_switch(child["target"]);
      if (one >= 0 && other >= 0)
        ensure_link(one, other, TopoLinkKind::pci, at(one).link.bandwidth());
    }
  }

  /// Returns -1 if there is no such switch.
  [[nodiscard]] int find_switch(std::string_view bus_id) const {
    const std::string name = canonical_bus_id(bus_id);
    const int merged = index_of(merged_switches_, name);
    return merged >= 0 ? item(merged_into_, merged) : machine_.find(DeviceKind::pci_switch, name);
  }

  /// Adds a GPU's links outside the PCI tree. Their targets may come later in the file, so this
  /// runs once all devices are known.
  void add_peer_links(int index) {
    if (at(index).kind != DeviceKind::gpu) return;
    const XmlElement* const element = item(elements_, index)->child("gpu");
    if (element == nullptr) return;
    std::vector<Bandwidth> nvlinks(machine_.devices.size() + 1);
    for (const XmlElement& link : element->children) {
      const std::string target = canonical_bus_id(link["target"]);
      const auto count = static_cast<Bandwidth>(number(link, "count", 1024));
      const int gpu = machine_.find(DeviceKind::gpu, target);
      if (link.name == "nop2p" && gpu >= 0) {
        at(index).no_p2p.push_back(gpu);
        at(gpu).no_p2p.push_back(index);
      } else if (link.name == "c2c") {
        const auto each = static_cast<Bandwidth>(number(link, "bw", 1'000'000));
        ensure_link(index, machine_.cpu_of(index), TopoLinkKind::chip_to_chip, count * each);
      } else if (link.name == "nvlink" || link.name == "xgmi") {
        const int other = gpu >= 0 ? gpu : nvlink_target(index, link["tclass"]);
        if (other == index) warn("NVLinks that lead back to their own GPU are left out");
        const Bandwidth each = link.name == "xgmi" ? xgmi_bandwidth((*element)["gcn"])
                                                   : nvlink_bandwidth(at(index).sm);
        if (other >= 0) item(nvlinks, other) += count * each;
      }
    }
    for (int other = 0; other < count_of(machine_.devices); ++other) {
      const bool to_cpu = at(other).kind == DeviceKind::cpu;
      ensure_link(index, other, to_cpu ? TopoLinkKind::chip_to_chip : TopoLinkKind::nvlink,
                  item(nvlinks, other));
    }
  }

  /// Resolves an NVLink target that is not a known GPU. All NVSwitches count as one device.
  int nvlink_target(int gpu, std::string_view pci_class) {
    if (pci_class.starts_with("0x03") || pci_class.starts_with("0x12")) return -1;
    if (pci_class == "0x068001") return machine_.cpu_of(gpu);
    const int known = machine_.find(DeviceKind::nvswitch, "");
    return known >= 0 ? known : add(DeviceKind::nvswitch, "", -1, {});
  }

  static Bandwidth nvlink_bandwidth(int sm) {
    if (sm >= 90) return sm >= 100 ? 40'100 : 20'600;
    if (sm == 86) return 12'000;
    return sm >= 70 || sm == 0 ? 20'000 : 18'000;
  }

  /// AMD's links between GPUs count as NVLinks, with the bandwidths that RCCL assumes. Its older
  /// files call gfx90a 910.
  static Bandwidth xgmi_bandwidth(std::string_view architecture) {
    if (architecture.starts_with("gfx")) architecture.remove_prefix(3);
    if (architecture.starts_with("94") || architecture.starts_with("95")) return 48'000;
    return architecture.starts_with("90a") || architecture == "910" ? 36'000 : 24'000;
  }

  int add(DeviceKind kind, std::string_view name, int parent, const XmlElement& element) {
    if (count_of(machine_.devices) == max_devices) fail_too_many(element, max_devices, " devices");
    machine_.devices.push_back({kind, std::string{name}, parent});
    return count_of(machine_.devices) - 1;
  }

  void connect(int a, int b, TopoLinkKind kind, Bandwidth bandwidth) {
    for (const int from : {a, b}) {
      at(from).links.push_back(count_of(machine_.links));
      machine_.links.push_back({from, from == a ? b : a, kind, bandwidth});
    }
  }

  /// Adds a link that either end may list, or both. The larger bandwidth counts.
  void ensure_link(int a, int b, TopoLinkKind kind, Bandwidth bandwidth) {
    if (a == b || bandwidth == 0) return;
    const int known = machine_.link_between(a, b, kind);
    if (known < 0) return connect(a, b, kind, bandwidth);
    for (const int link : {known, known ^ 1}) {
      Bandwidth& current = item(machine_.links, link).bandwidth;
      current = max(current, bandwidth);
    }
  }

  /// Returns 0 if the attribute is absent or negative, which is how drivers say that they do not
  /// know.
  int number(const XmlElement& element, const char* key, int limit) {
    std::string_view value = element[key];
    const bool negative = value.starts_with('-');
    const bool is_hexadecimal = value.starts_with("0x");
    if (value.empty()) return 0;
    value.remove_prefix(is_hexadecimal ? 2 : (negative ? 1 : 0));
    const auto parsed = parse_digits(value, is_hexadecimal ? 16 : 10);
    if (parsed && (negative || *parsed <= limit)) return negative ? 0 : static_cast<int>(*parsed);
    return fail_value(element, key, text("a whole number up to {}", limit)), 0;
  }

  void warn(const char* warning) {
    if (index_of(machine_.warnings, warning) < 0) machine_.warnings.push_back(warning);
  }

  void fail_value(const XmlElement& element, const char* key, std::string_view expected) {
    fail(element, text("{} is {}; expected {}", key, excerpt(element[key]), expected));
  }

  void fail_too_many(const XmlElement& element, int limit, const char* things) {
    fail(element, text("a machine may have at most {}{}", limit, things));
  }

  void fail(const XmlElement& element, std::string_view problem) {
    if (!error_) error_ = invalid_argument("{}:{}: {}", path_, element.line, problem);
  }

  Device& at(int device) { return item(machine_.devices, device); }

  std::string_view path_;
  Machine machine_;
  /// The <pci> of each device, or null. The device that exceeds the limit has an entry too.
  std::array<const XmlElement*, max_devices + 1> elements_{};
  /// The bus IDs of the switches that count as part of another, and that other one.
  std::vector<std::string> merged_switches_;
  std::vector<int> merged_into_;
  MaybeError error_;
};

}  // namespace ccl::inline v1::detail
