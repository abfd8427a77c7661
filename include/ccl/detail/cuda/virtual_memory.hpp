#pragma once

#include <cstdint>

#include "../os/descriptor.hpp"
#include "../util/host_device.hpp"
#include "driver.hpp"

namespace ccl::inline v1::detail {

/// An allocation of the virtual memory API, on a GPU or pinned in a NUMA node. The driver counts
/// its users, so it stays valid for the peers of a process that has died. Freeing it waits for no
/// kernel.
class VirtualMemory {
 public:
  static CUmemLocation on_device(int device) {
    return location(CU_MEM_LOCATION_TYPE_DEVICE, device);
  }
  static CUmemLocation on_host(int node) { return location(CU_MEM_LOCATION_TYPE_HOST_NUMA, node); }

  /// No device has access at first. With `for_pci`, a NIC or GDRCopy can pin the memory.
  static Result<std::shared_ptr<VirtualMemory>> create(const CudaDriver& driver,
                                                       CUmemLocation place, std::size_t bytes,
                                                       bool for_pci = false) {
    auto memory = reserve(driver, place, bytes);
    if (!memory) return memory;
    if (MaybeError error = (*memory)->allocate(place, for_pci)) return *error;
    if (place.type == CU_MEM_LOCATION_TYPE_DEVICE) return memory;
    if (MaybeError error = (*memory)->grant_access(place)) return *error;
    return memory;
  }

  /// Maps the memory that another process has exported. `like` is a place of the same kind. Nothing
  /// has access at first.
  static Result<std::shared_ptr<VirtualMemory>> import(const CudaDriver& driver, CUmemLocation like,
                                                       std::size_t bytes, const Descriptor& file) {
    auto memory = reserve(driver, like, bytes);
    if (!memory) return memory;
    if (MaybeError error = (*memory)->import(file)) return *error;
    return memory;
  }

  explicit VirtualMemory(const CudaDriver& driver) : driver_{driver} {}
  VirtualMemory(const VirtualMemory&) = delete;
  VirtualMemory& operator=(const VirtualMemory&) = delete;
  ~VirtualMemory() {
    release();
    if (address_ != 0) driver_.free_addresses(address_, bytes_);
  }

  /// Lets go of the memory, and keeps its addresses. The next two functions put memory there again.
  void release() {
    if (std::exchange(mapped_, false)) driver_.unmap(address_, bytes_);
    if (handle_) driver_.release(*handle_);
    handle_.reset();
  }

  MaybeError allocate(CUmemLocation place, bool for_pci = false) {
    CUmemAllocationProp kind = properties(place);
    kind.allocFlags.gpuDirectRDMACapable = for_pci ? 1 : 0;
    Handle handle{};
    const MaybeError error =
        driver_.failure(driver_.create(&handle, bytes_, &kind, 0),
                        text("allocate {} bytes of {} memory", bytes_,
                             place.type == CU_MEM_LOCATION_TYPE_DEVICE ? "device" : "pinned"));
    return error ? error : map(handle);
  }

  MaybeError import(const Descriptor& file) {
    void* const number = reinterpret_cast<void*>(static_cast<std::intptr_t>(file.get()));
    Handle handle{};
    const MaybeError error = driver_.failure(driver_.import_handle(&handle, number, handle_type),
                                             "import a peer's memory");
    return error ? error : map(handle);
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

  /// Lets the CPU or a device of this process read and write the memory.
  [[nodiscard]] MaybeError grant_access(CUmemLocation user) const {
    const CUmemAccessDesc access{user, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return driver_.failure(driver_.set_access(address_, bytes_, &access, 1),
                           "give access to the memory");
  }

  [[nodiscard]] Result<Descriptor> export_descriptor() const {
    int number = -1;
    const CUresult status = driver_.export_handle(&number, *handle_, handle_type, 0);
    if (MaybeError error = driver_.failure(status, "export memory")) return *error;
    return Descriptor{number};
  }

 private:
  using Handle = CUmemGenericAllocationHandle;
  static constexpr CUmemAllocationHandleType handle_type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

  static CUmemLocation location(CUmemLocationType type, int id) {
    CUmemLocation place{};
    place.type = type;
    place.id = id;
    return place;
  }

  static CUmemAllocationProp properties(CUmemLocation place) {
    CUmemAllocationProp kind{};
    kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind.requestedHandleTypes = handle_type;
    kind.location = place;
    return kind;
  }

  static Result<std::shared_ptr<VirtualMemory>> reserve(const CudaDriver& driver,
                                                        CUmemLocation place, std::size_t bytes) {
    const CUmemAllocationProp kind = properties(place);
    std::size_t page = 0;
    CUresult status = driver.granularity(&page, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (MaybeError error = driver.failure(status, "query the device's page size")) return *error;
    auto memory = std::make_shared<VirtualMemory>(driver);
    memory->bytes_ = round_up(bytes, page);
    status = driver.reserve_addresses(&memory->address_, memory->bytes_, page, 0, 0);
    if (MaybeError error = driver.failure(status, "map memory for the GPU")) return *error;
    return memory;
  }

  MaybeError map(Handle handle) {
    handle_ = handle;
    const CUresult status = driver_.map(address_, bytes_, 0, handle, 0);
    mapped_ = status == CUDA_SUCCESS;
    return driver_.failure(status, "map memory for the GPU");
  }

  CudaDriver driver_;
  std::size_t bytes_ = 0;
  std::optional<Handle> handle_;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
};

}  // namespace ccl::inline v1::detail
