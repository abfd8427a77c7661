#pragma once

#include <cuda.h>

#include <array>
#include <string_view>

#include "runtime.hpp"

namespace ccl::inline v1::detail {

/// The driver's functions, found through the runtime so that users need not link the driver.
struct CudaDriver {
  decltype(&cuGetErrorString) error_string = nullptr;
  decltype(&cuPointerGetAttributes) pointer_attributes = nullptr;
  decltype(&cuMemGetAllocationGranularity) granularity = nullptr;
  decltype(&cuMemCreate) create = nullptr;
  decltype(&cuMemRelease) release = nullptr;
  decltype(&cuMemAddressReserve) reserve_addresses = nullptr;
  decltype(&cuMemAddressFree) free_addresses = nullptr;
  decltype(&cuMemMap) map = nullptr;
  decltype(&cuMemUnmap) unmap = nullptr;
  decltype(&cuMemSetAccess) set_access = nullptr;
  decltype(&cuMemExportToShareableHandle) export_handle = nullptr;
  decltype(&cuMemImportFromShareableHandle) import_handle = nullptr;

  decltype(&cuMemGetHandleForAddressRange) range_handle = nullptr;
  decltype(&cuDeviceGetAttribute) device_attribute = nullptr;

  decltype(&cuStreamWaitValue64) wait_value = nullptr;

  static Result<CudaDriver> load() {
    CudaDriver driver;
    MaybeError error;
    const auto find = [&error]<class Pointer>(Pointer& function, const char* name) {
      constexpr unsigned cuda_12 = 12000;
      void* address = nullptr;
      const cudaError_t status =
          cudaGetDriverEntryPointByVersion(name, &address, cuda_12, cudaEnableDefault, nullptr);
      if (!error && address == nullptr) {
        error = cuda_failure(status == cudaSuccess ? cudaErrorSymbolNotFound : status,
                             text("find {} in the CUDA driver", name));
      }
      function = reinterpret_cast<Pointer>(address);
    };
    find(driver.error_string, "cuGetErrorString");
    find(driver.pointer_attributes, "cuPointerGetAttributes");
    find(driver.granularity, "cuMemGetAllocationGranularity");
    find(driver.create, "cuMemCreate");
    find(driver.release, "cuMemRelease");
    find(driver.reserve_addresses, "cuMemAddressReserve");
    find(driver.free_addresses, "cuMemAddressFree");
    find(driver.map, "cuMemMap");
    find(driver.unmap, "cuMemUnmap");
    find(driver.set_access, "cuMemSetAccess");
    find(driver.export_handle, "cuMemExportToShareableHandle");
    find(driver.import_handle, "cuMemImportFromShareableHandle");
    find(driver.range_handle, "cuMemGetHandleForAddressRange");
    find(driver.device_attribute, "cuDeviceGetAttribute");
    find(driver.wait_value, "cuStreamWaitValue64");
    if (error) return *error;
    return driver;
  }

  [[nodiscard]] bool supports(int device, CUdevice_attribute attribute) const {
    int value = 0;
    return device_attribute(&value, attribute, device) == CUDA_SUCCESS && value != 0;
  }

  [[nodiscard]] MaybeError failure(CUresult status, std::string_view what) const {
    if (status == CUDA_SUCCESS) return {};
    const char* meaning = nullptr;
    error_string(status, &meaning);
    return Error{Errc::system, text("cannot {}: {}", what, meaning ? meaning : "unknown error")};
  }
};

/// What kind of memory an address is in. All zero for ordinary host memory.
struct PointerFacts {
  unsigned memory_type = 0;
  unsigned managed = 0;
  int device = 0;
  /// It came from cudaMalloc, which peer access and IPC handles cover. Pools and virtual memory
  /// need permissions of their own.
  unsigned classic = 0;
  CUdeviceptr allocation = 0;
  /// Where kernels find it. Pinned host memory has one too.
  CUdeviceptr device_address = 0;

  [[nodiscard]] bool on_device() const {
    return memory_type == CU_MEMORYTYPE_DEVICE && managed == 0;
  }

  static PointerFacts of(const CudaDriver& driver, const void* pointer) {
    PointerFacts facts;
    std::array attributes{
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,   CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_DEVICE_POINTER};
    std::array<void*, 6> values{&facts.memory_type, &facts.managed,    &facts.device,
                                &facts.classic,     &facts.allocation, &facts.device_address};
    const CUresult status =
        driver.pointer_attributes(static_cast<unsigned>(attributes.size()), attributes.data(),
                                  values.data(), reinterpret_cast<CUdeviceptr>(pointer));
    return status == CUDA_SUCCESS ? facts : PointerFacts{};
  }
};

}  // namespace ccl::inline v1::detail
