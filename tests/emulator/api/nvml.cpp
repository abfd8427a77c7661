// A libnvidia-ml.so.1 that puts the emulated GPUs on an NVSwitch. Without it ccl would take them
// for PCIe cards, and would not choose the direct algorithms.

#include <array>
#include <cstdio>

#include "../gpu/settings.hpp"

using namespace ccl::emulator;

namespace {

constexpr int success = 0;
constexpr unsigned nvlinks = 18;

/// NVML's nvmlPciInfo_t. The toolkit need not have nvml.h.
struct PciInfo {
  std::array<char, 16> legacy_bus_id;
  std::array<unsigned, 5> numbers;
  std::array<char, 32> bus_id;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are NVML's. A handle is a GPU's number.
extern "C" {

int nvmlInit_v2() { return success; }
int nvmlShutdown() { return success; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = static_cast<unsigned>(Settings::get().gpus);
  return success;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** gpu) {
  *gpu = reinterpret_cast<void*>(std::uintptr_t{index});
  return success;
}

int nvmlDeviceGetPciInfo_v3(void* gpu, PciInfo* pci) {
  *pci = {};
  const std::string id = bus_id_of(static_cast<int>(reinterpret_cast<std::uintptr_t>(gpu)));
  std::snprintf(pci->bus_id.data(), pci->bus_id.size(), "0000%s", id.c_str());
  return success;
}

int nvmlDeviceGetCudaComputeCapability(void* /*gpu*/, int* major, int* minor) {
  *major = 9;
  *minor = 0;
  return success;
}

/// A link whose far end is not reported leads to a switch, as in a virtual machine.
int nvmlDeviceGetNvLinkState(void* /*gpu*/, unsigned link, int* is_active) {
  *is_active = link < nvlinks ? 1 : 0;
  return success;
}
}
// NOLINTEND(readability-identifier-naming)
