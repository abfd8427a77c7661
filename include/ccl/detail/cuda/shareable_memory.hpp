#pragma once

#include <cstdint>

#include "../os/descriptor.hpp"
#include "../util/host_device.hpp"
#include "driver.hpp"

namespace ccl::inline v1::detail {

/// Device memory that other processes can map. The driver counts its users, so it stays valid for
/// the peers of a process that has died.
class ShareableMemory {
 public:
  /// With `for_pci`, a NIC or GDRCopy can pin the memory.
  static Result<std::shared_ptr<ShareableMemory>> create(const CudaDriver& driver, int device,
                                                         std::size_t bytes, bool for_pci = false) {
    return make(driver, device, bytes, [&](CUmemGenericAllocationHandle* handle, std::size_t size) {
      CUmemAllocationProp kind = properties(device);
      kind.allocFlags.gpuDirectRDMACapable = for_pci ? 1 : 0;
      return driver.failure(driver.create(handle, size, &kind, 0),
                            text("allocate {} bytes of device memory", size));
    });
  }

  /// Maps the memory that another process has exported with `export_descriptor`.
  static Result<std::shared_ptr<ShareableMemory>> import(const CudaDriver& driver, int device,
                                                         std::size_t bytes,
                                                         const Descriptor& file) {
    return make(driver, device, bytes, [&](CUmemGenericAllocationHandle* handle, std::size_t) {
      void* const number = reinterpret_cast<void*>(static_cast<std::intptr_t>(file.get()));
      return driver.failure(driver.import_handle(handle, number, handle_type),
                            "import a peer's device memory");
    });
  }

  explicit ShareableMemory(const CudaDriver& driver) : driver_{driver} {}
  ShareableMemory(const ShareableMemory&) = delete;
  ShareableMemory& operator=(const ShareableMemory&) = delete;
  ~ShareableMemory() {
    if (mapped_) driver_.unmap(address_, bytes_);
    if (address_ != 0) driver_.free_addresses(address_, bytes_);
    if (handle_) driver_.release(*handle_);
  }

  [[nodiscard]] std::byte* data() const { return reinterpret_cast<std::byte*>(address_); }

  /// The size is rounded up to whole pages.
  [[nodiscard]] std::size_t size() const { return bytes_; }

  /// Returns an empty descriptor if the driver does not support DMA-BUF.
  [[nodiscard]] Descriptor export_dma_buf() const {
    int number = -1;
    const CUresult status =
        driver_.range_handle(&number, address_, bytes_, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
    return Descriptor{status == CUDA_SUCCESS ? number : -1};
  }

  /// Lets a device of this process read and write the memory.
  [[nodiscard]] MaybeError grant_access(int device) const {
    CUmemAccessDesc access{};
    access.location = properties(device).location;
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return driver_.failure(driver_.set_access(address_, bytes_, &access, 1),
                           text("give device {} access to the memory", device));
  }

  [[nodiscard]] Result<Descriptor> export_descriptor() const {
    int number = -1;
    const CUresult status = driver_.export_handle(&number, *handle_, handle_type, 0);
    if (MaybeError error = driver_.failure(status, "export device memory")) return *error;
    return Descriptor{number};
  }

 private:
  static constexpr CUmemAllocationHandleType handle_type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

  static CUmemAllocationProp properties(int device) {
    CUmemAllocationProp kind{};
    kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind.requestedHandleTypes = handle_type;
    kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    kind.location.id = device;
    return kind;
  }

  template <class Obtain>
  static Result<std::shared_ptr<ShareableMemory>> make(const CudaDriver& driver, int device,
                                                       std::size_t bytes, const Obtain& obtain) {
    const CUmemAllocationProp kind = properties(device);
    std::size_t page = 0;
    const CUresult status = driver.granularity(&page, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (MaybeError error = driver.failure(status, "query the device's page size")) return *error;
    auto memory = std::make_shared<ShareableMemory>(driver);
    memory->bytes_ = round_up(bytes, page);
    CUmemGenericAllocationHandle handle{};
    if (MaybeError error = obtain(&handle, memory->bytes_)) return *error;
    memory->handle_ = handle;
    if (MaybeError error = memory->map(device)) return *error;
    return memory;
  }

  MaybeError map(int device) {
    CUresult status = driver_.reserve_addresses(&address_, bytes_, 0, 0, 0);
    if (status == CUDA_SUCCESS) status = driver_.map(address_, bytes_, 0, *handle_, 0);
    mapped_ = status == CUDA_SUCCESS;
    return mapped_ ? grant_access(device) : driver_.failure(status, "map device memory");
  }

  CudaDriver driver_;
  std::size_t bytes_ = 0;
  std::optional<CUmemGenericAllocationHandle> handle_;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
};

}  // namespace ccl::inline v1::detail
