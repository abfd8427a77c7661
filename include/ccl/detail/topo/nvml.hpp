#pragma once

#include "../os/library.hpp"
#include "../util/function.hpp"
#include "machine.hpp"
#include "xml.hpp"

namespace ccl::inline v1::detail {

/// The types of NVML that tell how GPUs are connected, declared here so that nvml.h is not needed.
struct Nvml {
  using Gpu = void*;

  struct PciInfo {
    std::array<char, 16> short_bus_id;
    unsigned domain;
    unsigned bus;
    unsigned device;
    unsigned device_and_vendor;
    unsigned subsystem;
    std::array<char, 32> bus_id;
  };

  struct Field {
    unsigned id;
    unsigned scope;
    std::array<std::int64_t, 2> times;
    int type;
    int status;
    /// These two overlay a 64-bit union.
    unsigned value;
    unsigned value_high;
  };

  enum FieldId : unsigned { nvlink_state = 165, c2c_links = 170, c2c_state = 171, c2c_speed = 172 };
  enum RemoteType : int { remote_gpu = 0, remote_cpu = 1, remote_switch = 2 };
};

/// Describes each GPU as a <pci> with its <gpu>.
class NvmlReader {
 public:
  /// Returns the address of an NVML function, or null if the driver is too old to have it.
  using Lookup = Function<void*(const char* name)>;

  /// Returns nothing if NVML is not installed.
  [[gnu::cold]] static std::vector<XmlElement> read_installed() {
    const Result<Library> library = Library::open("libnvidia-ml.so.1");
    return read([&](const char* name) {
      void* function = nullptr;
      return library && library->find(function, name) ? function : nullptr;
    });
  }

  [[gnu::cold]] static std::vector<XmlElement> read(const Lookup& lookup) {
    NvmlReader reader{lookup};
    if (!reader.call("nvmlInit_v2")) return {};
    const ScopeExit shut_down{[&] { reader.call("nvmlShutdown"); }};
    unsigned count = 0;
    if (!reader.call("nvmlDeviceGetCount_v2", &count)) return {};
    for (unsigned index = 0; index < count; ++index) {
      GpuInfo gpu{index};
      if (reader.call("nvmlDeviceGetHandleByIndex_v2", index, &gpu.handle) &&
          reader.call("nvmlDeviceGetPciInfo_v3", gpu.handle, &gpu.pci))
        reader.gpus_.push_back(gpu);
    }
    std::vector<XmlElement> described;
    described.reserve(reader.gpus_.size());
    for (const GpuInfo& gpu : reader.gpus_) described.push_back(reader.describe(gpu));
    return described;
  }

 private:
  static constexpr unsigned max_links = 36;

  struct GpuInfo {
    unsigned index;
    Nvml::Gpu handle = nullptr;
    Nvml::PciInfo pci{};
  };

  explicit NvmlReader(const Lookup& lookup) : lookup_{lookup} {}

  /// Returns whether the function exists and succeeds. The arguments must have its exact types.
  template <class... Arguments>
  bool call(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(lookup_(name));
    return function != nullptr && function(arguments...) == 0;
  }

  static std::string bus_id_of(const Nvml::PciInfo& pci) {
    return canonical_bus_id(pci.bus_id.data());
  }

  [[nodiscard]] XmlElement describe(const GpuInfo& info) const {
    XmlElement pci{"pci"};
    pci.set("busid", bus_id_of(info.pci)).set("class", "0x030200").set("vendor", "0x10de");
    pci.set("device", text("0x{:04x}", info.pci.device_and_vendor >> 16));
    unsigned number = 0;
    if (call("nvmlDeviceGetMaxPcieLinkGeneration", info.handle, &number) && number >= 1 &&
        number <= 7) {
      pci.set("link_speed", text("{:.1f} GT/s PCIe", number < 3 ? 2.5 * number : 1U << number));
    }
    if (call("nvmlDeviceGetCurrPcieLinkWidth", info.handle, &number) && number <= 32)
      pci.set("link_width", number);
    XmlElement& gpu = pci.add("gpu").set("dev", info.index);
    int major = 0;
    int minor = 0;
    if (call("nvmlDeviceGetCudaComputeCapability", info.handle, &major, &minor))
      gpu.set("sm", 10 * major + minor);
    std::array<char, 97> name{};
    if (call("nvmlDeviceGetName", info.handle, name.data(), 96U)) gpu.set("name", name.data());
    gpu.set("gdr", "1");
    for (unsigned link = 0; link < max_links; ++link) add_nvlink(gpu, info.handle, link);
    add_link_to_cpu(gpu, info.handle);
    for (const GpuInfo& other : gpus_) {
      constexpr int writes = 1;
      int status = 0;
      if (&other != &info &&
          call("nvmlDeviceGetP2PStatus", info.handle, other.handle, writes, &status) &&
          status != 0) {
        gpu.add("nop2p").set("target", bus_id_of(other.pci));
      }
    }
    return pci;
  }

  void add_nvlink(XmlElement& gpu, Nvml::Gpu handle, unsigned link) const {
    int state = 0;
    if (!call("nvmlDeviceGetNvLinkState", handle, link, &state))
      state = static_cast<int>(field(handle, Nvml::nvlink_state, link));
    if (state != 1) return;
    Nvml::PciInfo remote{};
    // A virtual machine may hide its NVSwitches, which NCCL's files mark with this name.
    const bool visible = call("nvmlDeviceGetNvLinkRemotePciInfo_v2", handle, link, &remote) &&
                         parse_bus_id(remote.bus_id.data());
    const std::string target = visible ? bus_id_of(remote) : "fffffff:ffff:ff";
    for (XmlElement& known : gpu.children) {
      if (known["target"] != target) continue;
      known.set("count", parse_digits(known["count"]).value_or(0) + 1);
      return;
    }
    int type = Nvml::remote_switch;
    call("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link, &type);
    for (const GpuInfo& other : gpus_) {
      if (bus_id_of(other.pci) == target) type = Nvml::remote_gpu;
    }
    const char* const others = type == Nvml::remote_cpu ? "0x068001" : "0x068000";
    gpu.add("nvlink")
        .set("target", target)
        .set("count", "1")
        .set("tclass", type == Nvml::remote_gpu ? "0x030200" : others);
  }

  void add_link_to_cpu(XmlElement& gpu, Nvml::Gpu handle) const {
    unsigned active = 0;
    unsigned speed = 0;
    const unsigned links = field(handle, Nvml::c2c_links, 0);
    for (unsigned link = 0; link < links && link < max_links; ++link) {
      if (field(handle, Nvml::c2c_state, link) != 1) continue;
      ++active;
      speed = field(handle, Nvml::c2c_speed, link);
    }
    if (active > 0) gpu.add("c2c").set("count", active).set("bw", speed);
  }

  /// Returns 0 if the driver does not report the field.
  [[nodiscard]] unsigned field(Nvml::Gpu handle, Nvml::FieldId id, unsigned scope) const {
    Nvml::Field query{};
    query.id = id;
    query.scope = scope;
    return call("nvmlDeviceGetFieldValues", handle, 1, &query) && query.status == 0 ? query.value
                                                                                    : 0;
  }

  const Lookup& lookup_;
  std::vector<GpuInfo> gpus_;
};

}  // namespace ccl::inline v1::detail
