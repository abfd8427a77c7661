#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../../result.hpp"
#include "../util/host_device.hpp"
#include "../util/words.hpp"
#include "bus_id.hpp"
#include "machine.hpp"
#include "xml.hpp"

namespace ccl::inline v1::detail {

/// Makes a machine of its description. The bandwidths are the ones that NCCL assumes.
class MachineBuilder {
 public:
  /// They bound the time that any file can take to plan for.
  static constexpr int max_gpus = 128;
  static constexpr int max_cpus = 128;
  static constexpr int max_devices = 2048;

  /// `path` is for messages only.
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
        remark("the file describes several hosts, and only the first is used");
      }
    }
    if (machine_.cpus.empty()) fail(system, "there is no <cpu>, so the file describes no machine");
    for (int device = 0; device < count_of(elements_) && !error_; ++device) add_side_links(device);
  }

  void add_cpu(const XmlElement& cpu) {
    if (count_of(machine_.cpus) == max_cpus) return fail_too_many(cpu, max_cpus, " CPUs");
    const int own = add(DeviceKind::cpu, cpu["numaid"].empty() ? "-1" : cpu["numaid"], -1, cpu);
    at(own).model = cpu["vendor"].empty() ? cpu["arch"] : cpu["vendor"];
    at(own).cpus = parse_mask(cpu);
    at(own).speed = socket_bandwidth(cpu);
    for (const int other : machine_.cpus) {
      connect(own, other, WireKind::between_cpus, min(at(own).speed, at(other).speed));
    }
    machine_.cpus.push_back(own);
    for (const XmlElement& child : cpu.children) {
      if (child.name == "pci") add_pci(child, own);
      if (child.name == "nic") add_virtual_nics(child, own);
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

  Bytes parse_mask(const XmlElement& cpu) {
    const std::string_view mask = cpu["affinity"];
    if (mask.find('-') != mask.npos) return parse_ranges(cpu);
    Bytes bits;
    std::size_t digits = 0;
    for (std::size_t i = mask.size(); i-- > 0;) {
      if (mask[i] == ',') {
        digits = round_up<std::size_t>(digits, 8);
        continue;
      }
      const auto digit = parse_digits(mask.substr(i, 1), 16);
      if (!digit) return fail_value(cpu, "affinity", "a hexadecimal mask"), Bytes{};
      bits.resize(digits / 2 + 1);
      bits.back() |= static_cast<std::byte>(*digit << digits++ % 2 * 4);
    }
    return bits;
  }

  /// "0-15,32-47", as people write it.
  Bytes parse_ranges(const XmlElement& cpu) {
    constexpr std::int64_t most = 8192;
    Bytes bits(most / 8);
    for (std::string_view rest = cpu["affinity"]; !rest.empty();) {
      const std::string_view range = take_until(rest, ',');
      const auto first = parse_digits(range.substr(0, range.find('-')));
      const auto last = parse_digits(range.substr(range.find('-') + 1));
      if (!first || !last || *last >= most)
        return fail_value(cpu, "affinity", "a hexadecimal mask, or ranges such as 0-15,32-47"),
               Bytes{};
      for (auto bit = static_cast<int>(*first); bit <= *last; ++bit)
        item(bits, bit / 8) |= std::byte{1} << bit % 8;
    }
    return bits;
  }

  void add_pci(const XmlElement& pci, int parent) {
    if (error_) return;
    DeviceKind kind = DeviceKind::pci_switch;
    if (pci["class"].starts_with("0x02") || pci.child("nic") != nullptr) kind = DeviceKind::nic;
    if (pci["class"].starts_with("0x03") || pci.child("gpu") != nullptr) kind = DeviceKind::gpu;
    const int own = add(kind, canonical_bus_id(pci["busid"]), parent, pci);
    at(own).link = {link_rate(pci), number(pci, "link_width", 255),
                    number(pci, "max_link_width", 255)};
    connect(own, parent, WireKind::pci, at(own).link.bandwidth());
    if (kind == DeviceKind::gpu) add_gpu(pci, own);
    if (kind == DeviceKind::nic) add_ports(pci, own);
    for (const XmlElement& child : pci.children) {
      if (child.name != "pci") continue;
      if (kind != DeviceKind::pci_switch) return fail(child, "a <pci> is inside a GPU or a NIC");
      add_pci(child, own);
    }
  }

  /// "16.0 GT/s PCIe" or "16 GT/s". sysfs says "Unknown" where it is.
  int link_rate(const XmlElement& pci) {
    const std::string_view words = pci["link_speed"];
    if (words.empty() || words.starts_with("Unknown")) return 0;
    const std::size_t end = words.find_first_not_of("0123456789");
    const std::int64_t whole = parse_digits(words.substr(0, end)).value_or(0);
    if (whole == 0 || whole > 1024)
      return fail_value(pci, "link_speed", "a rate such as 16 GT/s"), 0;
    return static_cast<int>(whole) * 10 +
           (end != words.npos && words.substr(end, 2) == ".5" ? 5 : 0);
  }

  void add_gpu(const XmlElement& pci, int own) {
    const auto address = parse_bus_id(at(own).name);
    if (!address) return fail_value(pci, "busid", "a bus ID such as 0000:06:00.0");
    if (machine_.find(DeviceKind::gpu, at(own).name) != own) {
      return fail(pci, text("there are two GPUs at {}", at(own).name));
    }
    std::vector<int>& gpus = machine_.gpus;
    if (count_of(gpus) == max_gpus) return fail_too_many(pci, max_gpus, " GPUs");
    auto place = gpus.begin();
    while (place != gpus.end() && parse_bus_id(at(*place).name) < address) ++place;
    gpus.insert(place, own);
    const XmlElement* const gpu = pci.child("gpu");
    at(own).assumed = gpu == nullptr;
    if (gpu == nullptr) return;
    at(own).sm = number(*gpu, "sm", 0xffff);
    at(own).model = (*gpu)["name"];
  }

  void add_ports(const XmlElement& pci, int nic) {
    const int before = count_of(machine_.ports);
    for (const XmlElement& group : pci.children) {
      for (const XmlElement& net : group.children) {
        if (net.name == "net") add_port(net, nic);
      }
    }
    if (count_of(machine_.ports) != before) return;
    // Clouds put the NICs that matter in their skeletons, and those fill their PCIe links.
    const int port = add_port({"net", {{"name", at(nic).name}}}, nic, at(nic).link.bandwidth());
    at(port).assumed = at(port).rdma = true;
  }

  void add_virtual_nics(const XmlElement& group, int cpu) {
    for (const XmlElement& net : group.children) {
      if (net.name != "net") continue;
      const int nic = add(DeviceKind::nic, "", cpu, net);
      connect(nic, cpu, WireKind::port, unlimited_bandwidth);
      add_port(net, nic);
    }
  }

  int add_port(const XmlElement& net, int nic, Bandwidth otherwise = assumed_port_bandwidth) {
    const int own = add(DeviceKind::port, net["name"], nic, net);
    if (at(own).name.empty()) at(own).name = text("net{}", machine_.ports.size());
    const auto megabits =
        min(static_cast<Bandwidth>(number(net, "speed", 2'000'000'000)), 8 * unlimited_bandwidth);
    at(own).speed = megabits == 0 ? otherwise : divide_up<Bandwidth>(megabits, 8);
    at(own).rdma = number(net, "port", 0xffff) > 0;
    connect(own, nic, WireKind::port, at(own).speed);
    machine_.ports.push_back(own);
    return own;
  }

  /// Their targets may come later in the file, so they wait until every device is known.
  void add_side_links(int own) {
    const XmlElement* element = item(elements_, own);
    if (element != nullptr && at(own).kind == DeviceKind::gpu) element = element->child("gpu");
    if (element == nullptr) return;
    std::vector<Bandwidth> nvlinks(machine_.devices.size() + 1);
    for (const XmlElement& link : element->children) {
      const std::string target = canonical_bus_id(link["target"]);
      if (link.name == "pcilink") {
        const int other = machine_.find(DeviceKind::pci_switch, target);
        if (other >= 0) widen(own, other, WireKind::pci, at(own).link.bandwidth());
      }
      if (at(own).kind != DeviceKind::gpu) continue;
      const auto count = static_cast<Bandwidth>(number(link, "count", 1024));
      const int gpu = machine_.find(DeviceKind::gpu, target);
      if (link.name == "nop2p" && gpu >= 0) {
        at(own).barred.push_back(gpu);
        at(gpu).barred.push_back(own);
      } else if (link.name == "c2c") {
        const auto each = static_cast<Bandwidth>(number(link, "bw", 1'000'000));
        widen(own, machine_.cpu_of(own), WireKind::chip_to_chip, count * each);
      } else if (link.name == "nvlink") {
        const int other = gpu >= 0 ? gpu : nvlink_target(own, link["tclass"]);
        if (other == own) remark("NVLinks that lead back to their own GPU are left out");
        if (other >= 0) item(nvlinks, other) += count * nvlink_bandwidth(at(own).sm);
      }
    }
    for (int other = 0; other < count_of(machine_.devices); ++other) {
      const bool to_cpu = at(other).kind == DeviceKind::cpu;
      widen(own, other, to_cpu ? WireKind::chip_to_chip : WireKind::nvlink, item(nvlinks, other));
    }
  }

  /// For a target that is none of the GPUs. All NVSwitches count as one.
  int nvlink_target(int gpu, std::string_view pci_class) {
    if (pci_class.starts_with("0x03")) return -1;
    if (pci_class == "0x068001") return machine_.cpu_of(gpu);
    const int known = machine_.find(DeviceKind::nvswitch, "");
    return known >= 0 ? known : add(DeviceKind::nvswitch, "", -1, {});
  }

  static Bandwidth nvlink_bandwidth(int sm) {
    if (sm >= 90) return sm >= 100 ? 40'100 : 20'600;
    if (sm == 86) return 12'000;
    return sm >= 70 || sm == 0 ? 20'000 : 18'000;
  }

  int add(DeviceKind kind, std::string_view name, int parent, const XmlElement& element) {
    if (count_of(machine_.devices) == max_devices) fail_too_many(element, max_devices, " devices");
    machine_.devices.push_back({kind, std::string{name}, parent});
    elements_.push_back(element.name == "pci" ? &element : nullptr);
    return count_of(machine_.devices) - 1;
  }

  void connect(int one, int other, WireKind kind, Bandwidth bandwidth) {
    for (const int from : {one, other}) {
      at(from).wires.push_back(count_of(machine_.wires));
      machine_.wires.push_back({from, from == one ? other : one, kind, bandwidth});
    }
  }

  /// For a link that either end may list, or both.
  void widen(int one, int other, WireKind kind, Bandwidth bandwidth) {
    if (one == other || bandwidth == 0) return;
    const int known = machine_.wire_between(one, other, kind);
    if (known < 0) return connect(one, other, kind, bandwidth);
    for (const int wire : {known, known ^ 1}) {
      Bandwidth& each_way = item(machine_.wires, wire).bandwidth;
      each_way = max(each_way, bandwidth);
    }
  }

  /// 0 if it is absent or negative, as drivers say that they do not know.
  int number(const XmlElement& element, const char* key, int most) {
    std::string_view words = element[key];
    const bool negative = words.starts_with('-');
    const bool is_hexadecimal = words.starts_with("0x");
    if (words.empty()) return 0;
    words.remove_prefix(is_hexadecimal ? 2 : (negative ? 1 : 0));
    const auto value = parse_digits(words, is_hexadecimal ? 16 : 10);
    if (value && (negative || *value <= most)) return negative ? 0 : static_cast<int>(*value);
    return fail_value(element, key, text("a whole number up to {}", most)), 0;
  }

  void remark(const char* words) {
    if (index_of(machine_.remarks, words) < 0) machine_.remarks.emplace_back(words);
  }

  void fail_value(const XmlElement& element, const char* key, std::string_view expected) {
    fail(element, text("{} is {}; expected {}", key, excerpt(element[key]), expected));
  }

  void fail_too_many(const XmlElement& element, int most, const char* things) {
    fail(element, text("a machine may have at most {}{}", most, things));
  }

  void fail(const XmlElement& element, std::string_view problem) {
    if (!error_) error_ = invalid_argument("{}:{}: {}", path_, element.line, problem);
  }

  Device& at(int device) { return item(machine_.devices, device); }

  std::string_view path_;
  Machine machine_;
  /// The <pci> of each device that has one.
  std::vector<const XmlElement*> elements_;
  MaybeError error_;
};

}  // namespace ccl::inline v1::detail
