#pragma once

#include <cuda.h>

#include <bit>

#include "../../peer.hpp"
#include "runtime.hpp"

namespace ccl::inline v1::detail {

/// The CUDA driver's functions, found through the runtime so that users need not link the driver.
class CudaDriver {
  MaybeError load_error_;

  template <class Pointer>
  Pointer find(const char* name) {
    constexpr unsigned cuda_12 = 12000;
    void* address = nullptr;
    const cudaError_t status =
        cudaGetDriverEntryPointByVersion(name, &address, cuda_12, cudaEnableDefault, nullptr);
    if (!load_error_ && address == nullptr) {
      load_error_ = cuda_failure(status == cudaSuccess ? cudaErrorSymbolNotFound : status,
                                 text("find {} in the CUDA driver", name));
    }
    return reinterpret_cast<Pointer>(address);
  }

  CudaDriver() = default;

 public:
// NOLINTNEXTLINE(bugprone-macro-parentheses): `member` is a name that is being declared.
#define CCL_DRIVER_FUNCTION(member, name) decltype(&(name)) member = find<decltype(&(name))>(#name)
  CCL_DRIVER_FUNCTION(error_string, cuGetErrorString);
  CCL_DRIVER_FUNCTION(pointer_attributes, cuPointerGetAttributes);
  CCL_DRIVER_FUNCTION(granularity, cuMemGetAllocationGranularity);
  CCL_DRIVER_FUNCTION(create, cuMemCreate);
  CCL_DRIVER_FUNCTION(release, cuMemRelease);
  CCL_DRIVER_FUNCTION(reserve_addresses, cuMemAddressReserve);
  CCL_DRIVER_FUNCTION(free_addresses, cuMemAddressFree);
  CCL_DRIVER_FUNCTION(map, cuMemMap);
  CCL_DRIVER_FUNCTION(unmap, cuMemUnmap);
  CCL_DRIVER_FUNCTION(set_access, cuMemSetAccess);
  CCL_DRIVER_FUNCTION(export_handle, cuMemExportToShareableHandle);
  CCL_DRIVER_FUNCTION(import_handle, cuMemImportFromShareableHandle);
  CCL_DRIVER_FUNCTION(range_handle, cuMemGetHandleForAddressRange);
  CCL_DRIVER_FUNCTION(device_attribute, cuDeviceGetAttribute);
  CCL_DRIVER_FUNCTION(device_uuid, cuDeviceGetUuid);
  CCL_DRIVER_FUNCTION(wait_value, cuStreamWaitValue64);
#undef CCL_DRIVER_FUNCTION

  /// It is false if CCL_CUMEM_ENABLE is 0.
  bool may_use_virtual_memory = true;

  static Result<CudaDriver> load() {
    CudaDriver driver;
    if (driver.load_error_) return *driver.load_error_;
    return driver;
  }

  [[nodiscard]] bool supports(int device, CUdevice_attribute attribute) const {
    int value = 0;
    return device_attribute(&value, attribute, device) == CUDA_SUCCESS && value != 0;
  }

  /// Returns whether the virtual memory API can make memory that processes share. Virtual GPUs and
  /// WSL may lack it.
  [[nodiscard]] bool has_virtual_memory(int device) const {
    return may_use_virtual_memory &&
           supports(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
           supports(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
  }

  /// Older drivers offer it too, but NCCL does not trust them with it.
  [[nodiscard]] bool has_virtual_host_memory(int device) const {
    int version = 0;
    return has_virtual_memory(device) && cudaDriverGetVersion(&version) == cudaSuccess &&
           version >= 12060;
  }

  /// Returns -1 if the system does not say.
  [[nodiscard]] int numa_node_of(int device) const {
    int node = -1;
    const CUresult status = device_attribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device);
    return status == CUDA_SUCCESS ? node : -1;
  }

  /// Unlike the runtime's UUID, the driver's tells the MIG instances of a GPU apart.
  [[nodiscard]] Result<GpuUuid> uuid_of(int device) const {
    CUuuid uuid{};
    if (MaybeError error = failure(device_uuid(&uuid, device), "identify the GPU")) return *error;
    return std::bit_cast<GpuUuid>(uuid);
  }

  /// Returns the number that a GPU has in this process.
  [[nodiscard]] Result<int> device_with(const GpuUuid& uuid) const {
    const Result<int> devices = count_devices();
    for (int device = 0; devices && device < *devices; ++device) {
      if (const Result<GpuUuid> own = uuid_of(device); own && *own == uuid) return device;
    }
    return Error{Errc::system, "another rank's GPU is not visible to this process"};
  }

  /// Returns an ID that no other allocation of this process ever has, or 0 for unknown memory.
  [[nodiscard]] unsigned long long buffer_id_of(void* memory) const {
    CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_BUFFER_ID;
    unsigned long long id = 0;
    void* value = &id;
    pointer_attributes(1, &attribute, &value, reinterpret_cast<CUdeviceptr>(memory));
    return id;
  }

  [[nodiscard]] MaybeError failure(CUresult status, std::string_view what) const {
    if (status == CUDA_SUCCESS) return {};
    const char* meaning = nullptr;
    error_string(status, &meaning);
    return Error{Errc::system, text("cannot {}: {}", what, meaning ? meaning : "unknown error")};
  }
};

/// Says what kind of memory an address is in. All members are zero for ordinary host memory.
struct PointerAttributes {
  unsigned memory_type = 0;
  unsigned managed = 0;
  int device = 0;
  /// Nonzero for memory from cudaMalloc, which peer access and IPC handles cover. Pools and virtual
  /// memory need permissions of their own.
  unsigned is_legacy_allocation = 0;
  CUdeviceptr allocation = 0;
  /// The address that kernels use. Pinned host memory has one too.
  CUdeviceptr device_address = 0;

  [[nodiscard]] bool on_device() const {
    return memory_type == CU_MEMORYTYPE_DEVICE && managed == 0;
  }

  static PointerAttributes of(const CudaDriver& driver, const void* pointer) {
    PointerAttributes found;
    std::array attributes{
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,   CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_DEVICE_POINTER};
    std::array<void*, 6> values{&found.memory_type, &found.managed,
                                &found.device,      &found.is_legacy_allocation,
                                &found.allocation,  &found.device_address};
    const CUresult status =
        driver.pointer_attributes(static_cast<unsigned>(attributes.size()), attributes.data(),
                                  values.data(), reinterpret_cast<CUdeviceptr>(pointer));
    return status == CUDA_SUCCESS ? found : PointerAttributes{};
  }
};

}  // namespace ccl::inline v1::detail
