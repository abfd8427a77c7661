#include <array>
#include <ccl/detail/topo/detection.hpp>
#include <ccl/detail/topo/nvml.hpp>
#include <cstdio>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/fake_sysfs.hpp"
#include "support/machines.hpp"

namespace {

using namespace ccl::detail;
using namespace ccl::testing;

/// Two GPUs and a NIC behind a switch, and on the other socket a narrowed GPU and an Ethernet card.
void build_server(const FakeSysfs& sysfs) {
  sysfs.put("devices/system/cpu",
            {{"modalias", "cpu:type:x86,ven0000fam0006mod008F:feature:,0000"}});
  sysfs.add_node(0, "0f");
  sysfs.add_node(1, "f0");
  sysfs.add_node(2, "00");
  const std::string bridge = "0000:00:01.0/0000:01:00.0";
  const FakeSysfs::Files gpu{{"class", "0x030200"}, {"vendor", "0x10de"}};
  sysfs.add_pci("0000:00:01.0", {{"max_link_speed", "8.0 GT/s PCIe"}});
  sysfs.add_pci(bridge, {});
  sysfs.add_pci(bridge + "/0000:02:00.0/0000:03:00.0", gpu);
  sysfs.add_pci(bridge + "/0000:02:01.0/0000:04:00.0", gpu);
  sysfs.add_pci(bridge + "/0000:02:02.0/0000:05:00.0", {{"class", "0x020700"}});
  sysfs.add_rdma("mlx5_0", bridge + "/0000:02:02.0/0000:05:00.0", "4: ACTIVE");
  sysfs.add_rdma("mlx5_1", bridge + "/0000:02:02.0/0000:05:00.0", "1: DOWN");
  FakeSysfs::Files narrowed = gpu;
  narrowed.insert({{"numa_node", "1"}, {"current_link_width", "4"}});
  sysfs.add_pci("0000:80:01.0/0000:81:00.0", narrowed);
  sysfs.add_pci("0000:80:02.0/0000:82:00.0", {{"class", "0x020000"}, {"numa_node", "1"}});
  sysfs.add_interface("eth0", "0000:80:02.0/0000:82:00.0",
                      {{"operstate", "up"}, {"speed", "25000"}});
  sysfs.add_interface("eth1", "0000:80:02.0/0000:82:00.0", {{"operstate", "down"}});
  sysfs.add_interface("docker0", "", {{"operstate", "up"}, {"speed", "-1"}});
  sysfs.add_pci("0000:00:1c.0", {{"class", "0x030000"}, {"vendor", "0x1a03"}});
}

Machine surveyed(const FakeSysfs& sysfs, const std::vector<XmlElement>& gpus = {},
                 const std::string& file = {}) {
  const XmlElement given = file.empty() ? XmlElement{} : *XmlReader::read(file, "file");
  return machine_of(write_xml(Detection::complete(given, Sysfs{sysfs.root()}, gpus, {})));
}

std::string path_text(const Machine& machine, int from, int to) {
  const Path path = PathFinder{machine}.between(from, to);
  return text("{} {}", name_of(path.type), path.bandwidth);
}

/// The GPUs above. The first two share two NVLinks and have one each to a hidden switch. The third
/// has no peer access, and a link to its CPU.
void* fake_nvml(const char* wanted) {
  static std::array<unsigned, 3> buses{0x03, 0x04, 0x81};
  static constexpr auto bus_of = [](Nvml::Gpu gpu) { return *static_cast<unsigned*>(gpu); };
  static constexpr auto address = [](unsigned bus, Nvml::PciInfo* pci) {
    return std::snprintf(pci->bus_id.data(), pci->bus_id.size(), "00000000:%02X:00.0", bus) < 0 ? 1
                                                                                                : 0;
  };
  void* found = nullptr;
  const auto add = [&](std::string_view name, auto function) {
    if (name == wanted) found = reinterpret_cast<void*>(+function);
  };
  add("nvmlInit_v2", [] { return 0; });
  add("nvmlDeviceGetCount_v2", [](unsigned* count) { return *count = 3, 0; });
  add("nvmlDeviceGetHandleByIndex_v2",
      [](unsigned index, Nvml::Gpu* gpu) { return *gpu = &buses.at(index), 0; });
  add("nvmlDeviceGetPciInfo_v3",
      [](Nvml::Gpu gpu, Nvml::PciInfo* pci) { return address(bus_of(gpu), pci); });
  add("nvmlDeviceGetCudaComputeCapability",
      [](Nvml::Gpu, int* major, int* minor) { return *major = 9, *minor = 0, 0; });
  add("nvmlDeviceGetNvLinkState", [](Nvml::Gpu gpu, unsigned link, int* on) {
    return *on = link < 3 && bus_of(gpu) < 5, link < 4 ? 0 : 2;
  });
  add("nvmlDeviceGetNvLinkRemotePciInfo_v2", [](Nvml::Gpu gpu, unsigned link, Nvml::PciInfo* pci) {
    return link < 2 ? address(7 - bus_of(gpu), pci) : 3;
  });
  add("nvmlDeviceGetP2PStatus", [](Nvml::Gpu one, Nvml::Gpu other, int, int* status) {
    return *status = bus_of(one) + bus_of(other) > 7, 0;
  });
  add("nvmlDeviceGetFieldValues", [](Nvml::Gpu gpu, int, Nvml::Field* field) {
    field->status = bus_of(gpu) > 5 && field->id != Nvml::nvlink_state ? 0 : 3;
    field->value = field->id == Nvml::c2c_links ? 10 : (field->id == Nvml::c2c_speed ? 44'000 : 1);
    return 0;
  });
  return found;
}

}  // namespace

TEST_CASE("sysfs gives the PCI tree, link speeds, NUMA nodes and NICs") {
  const FakeSysfs sysfs;
  build_server(sysfs);
  const Machine machine = surveyed(sysfs);
  REQUIRE(machine.cpus.size() == 2);
  REQUIRE(machine.gpus.size() == 3);
  REQUIRE(machine.ports.size() == 2);
  const int rdma = machine.find(DeviceKind::port, "mlx5_0");
  CHECK(machine[rdma].rdma);
  CHECK(path_text(machine, machine.gpus[0], machine.gpus[1]) == "PIX 24000");
  CHECK(path_text(machine, machine.gpus[0], rdma) == "PIX 24000");
  CHECK(path_text(machine, machine.gpus[0], machine.cpus[0]) == "PHB 12000");
  CHECK(path_text(machine, machine.cpus[0], machine.cpus[1]) == "SYS 22000");
  CHECK(path_text(machine, machine.gpus[0], machine.gpus[2]) == "SYS 6000");
  CHECK(path_text(machine, machine.gpus[2], machine.find(DeviceKind::port, "eth0")) == "PHB 3125");
  CHECK(NodeRouter::run(machine, machine.gpus, {rdma}, false).warnings ==
        std::vector<std::string>{
            "only the place of some GPUs is known, so any NVLinks of theirs are not planned with",
            "the PCIe link of PCIe switch 0000:01:00.0 carries 12 GB/s, but what is behind it "
            "could use 24 GB/s",
            "the PCIe link of GPU 0000:81:00.0 is narrowed to x4 of x16 (6 GB/s)",
            "every NIC is across sockets (NUMA nodes) from GPU 0000:81:00.0"});
}

TEST_CASE("NVML adds NVLinks, NVSwitches, links to the CPU and peer access") {
  const FakeSysfs sysfs;
  build_server(sysfs);
  const Machine machine = surveyed(sysfs, NvmlReader::read(&fake_nvml));
  REQUIRE(machine.gpus.size() == 3);
  CHECK(machine[machine.gpus[0]].sm == 90);
  CHECK(path_text(machine, machine.gpus[0], machine.gpus[1]) == "NVL 41200");
  CHECK(machine.link_between(machine.gpus[1], machine.find(DeviceKind::nvswitch, ""),
                             TopoLinkKind::nvlink) >= 0);
  CHECK(path_text(machine, machine.gpus[2], machine.cpus[1]) == "C2C 440000");
  CHECK(path_text(machine, machine.gpus[2], machine.find(DeviceKind::port, "eth0")) == "P2C 3125");
  CHECK(index_of(machine[machine.gpus[0]].no_p2p, machine.gpus[2]) >= 0);
  CHECK(index_of(machine[machine.gpus[0]].no_p2p, machine.gpus[1]) < 0);
}

TEST_CASE("a machine without sysfs or without NVML has less detail") {
  const FakeSysfs nothing;
  CHECK(NvmlReader::read([](const char*) { return nullptr; }).empty());
  CHECK(surveyed(nothing).devices.size() == 1);
  const Machine machine = surveyed(nothing, NvmlReader::read(&fake_nvml));
  REQUIRE(machine.gpus.size() == 3);
  CHECK(path_text(machine, machine.gpus[0], machine.gpus[1]) == "NVL 41200");
  CHECK(path_text(machine, machine.gpus[0], machine.gpus[2]) == "PHB 12000");
}

TEST_CASE("a cloud's skeleton sets the PCI tree, and detection fills in the rest") {
  const FakeSysfs sysfs;
  build_server(sysfs);
  const Machine machine = surveyed(sysfs, NvmlReader::read(&fake_nvml), R"(<system version="1">
    <cpu numaid="1"><pci busid="ffff:ff:01.0" class="0x060400" link_speed="32 GT/s" link_width="16">
      <pci busid="0000:03:00.0" class="0x030200" link_speed="32 GT/s" link_width="16"/>
      <pci busid="0000:82:00.0" class="0x020000"/>
    </pci></cpu></system>)");
  REQUIRE(machine.gpus.size() == 3);
  REQUIRE(machine.ports.size() == 2);
  CHECK(machine[machine.cpu_of(machine.gpus[0])].name == "1");
  CHECK(machine[machine.cpu_of(machine.gpus[1])].name == "0");
  CHECK(machine[machine.gpus[0]].link.bandwidth() == 48'000);
  CHECK(path_text(machine, machine.gpus[0], machine.find(DeviceKind::port, "eth0")) == "PIX 3125");
  CHECK(path_text(machine, machine.gpus[0], machine.gpus[1]) == "NVL 41200");
}
