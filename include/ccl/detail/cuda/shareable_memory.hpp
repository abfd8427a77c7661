#pragma once

#include <cstring>

#include "deferred_free.hpp"
#include "virtual_memory.hpp"

namespace ccl::inline v1::detail {

/// Device memory or pinned host memory that the GPUs of other ranks can map. It comes from the
/// virtual memory API where that works. Otherwise it is from cudaMalloc, with a CUDA IPC handle, or
/// it is shared memory that each process pins.
class ShareableMemory {
 public:
  using Made = Result<std::shared_ptr<ShareableMemory>>;

  enum class Kind : std::uint32_t { none, device, host, legacy_device, legacy_host };

  /// What another process needs in order to map the memory.
  struct Handle {
    Kind kind = Kind::none;
    cudaIpcMemHandle_t ipc{};
    Descriptor file{};
  };

  /// Allocates device memory. With `for_pci`, a NIC or GDRCopy can pin it.
  [[gnu::cold]] static Made create(const CudaDriver& driver, int device, std::size_t bytes,
                                   bool for_pci = false) {
    if (driver.has_virtual_memory(device))
      return adopt(Kind::device, device,
                   VirtualMemory::create(driver, VirtualMemory::on_device(device), bytes, for_pci));
    if (for_pci) return Error{Errc::system, "it takes CUDA's virtual memory API"};
    // A smaller allocation would share its handle with the user's.
    bytes = round_up<std::size_t>(bytes, 2 << 20);
    const DeviceScope scope{device};
    void* memory = nullptr;
    if (MaybeError error = cuda_failure(cudaMalloc(&memory, bytes),
                                        text("allocate {} bytes of device memory", bytes)))
      return *error;
    return adopt(Kind::legacy_device, device, memory, bytes,
                 DeferredFree::own(driver, device, memory, &cudaFree));
  }

  /// Allocates pinned memory in the NUMA node of `device`, which must be current.
  [[gnu::cold]] static Made create_on_host(const CudaDriver& driver, int device,
                                           std::size_t bytes) {
    const int node = driver.numa_node_of(device);
    if (driver.has_virtual_host_memory(device)) {
      // Containers often forbid the system calls for NUMA that the driver needs here.
      Made made = adopt(Kind::host, device,
                        VirtualMemory::create(driver, VirtualMemory::on_host(max(node, 0)), bytes));
      if (made) return made;
    }
    Result<Descriptor> file = create_shared_memory(bytes);
    if (!file) return file.error();
    return pin(driver, device, bytes, std::move(*file), node);
  }

  /// Maps the memory of another process on `device`, which must be current.
  [[gnu::cold]] static Made import(const CudaDriver& driver, int device, std::size_t bytes,
                                   Handle handle) {
    if (handle.kind == Kind::none) return Error{Errc::system, "its memory cannot be shared"};
    if (handle.kind == Kind::legacy_host) {
      Made made = pin(driver, device, bytes, std::move(handle.file), -1);
      if (made) (*made)->close_file();
      return made;
    }
    if (handle.kind != Kind::legacy_device) {
      const CUmemLocation like = handle.kind == Kind::host
                                     ? VirtualMemory::on_host(max(driver.numa_node_of(device), 0))
                                     : VirtualMemory::on_device(device);
      return adopt(handle.kind, device, VirtualMemory::import(driver, like, bytes, handle.file));
    }
    void* memory = nullptr;
    if (MaybeError error =
            cuda_failure(cudaIpcOpenMemHandle(&memory, handle.ipc, cudaIpcMemLazyEnablePeerAccess),
                         "open a peer's IPC handle"))
      return *error;
    return adopt(handle.kind, device, memory, bytes,
                 DeferredFree::own(driver, device, memory, &cudaIpcCloseMemHandle));
  }

  /// The address that kernels use.
  [[nodiscard]] std::byte* data() const { return data_; }
  /// The address that the CPU uses. Only the process that has allocated host memory has one.
  [[nodiscard]] std::byte* host_data() const { return host_data_; }
  /// The size may be rounded up to whole pages.
  [[nodiscard]] std::size_t size() const { return bytes_; }
  /// The device for which the memory was allocated or imported.
  [[nodiscard]] int device() const { return device_; }

  /// Returns null unless the memory is from the virtual memory API.
  [[nodiscard]] VirtualMemory* virtual_memory() const { return virtual_.get(); }

  /// Returns whether the peers' mappings stay valid when the rank that allocated it has ended.
  [[nodiscard]] bool outlives_owner() const { return kind_ != Kind::legacy_device; }

  /// Returns an empty descriptor if the driver does not support DMA-BUF.
  [[nodiscard]] Descriptor export_dma_buf() const {
    return virtual_ ? virtual_->export_dma_buf() : Descriptor{};
  }

  /// Lets another device of this process read and write the memory.
  [[nodiscard]] MaybeError grant_access(int device) const {
    if (device == device_ || kind_ == Kind::legacy_host) return {};
    if (virtual_) return virtual_->grant_access(VirtualMemory::on_device(device));
    const DeviceScope scope{device};
    return enable_peer_access_to(device_);
  }

  /// Host memory can be exported only once.
  [[nodiscard, gnu::cold]] Result<Handle> export_handle() {
    Handle handle{kind_, {}, std::move(file_)};
    if (kind_ == Kind::legacy_device) {
      if (MaybeError error = cuda_failure(cudaIpcGetMemHandle(&handle.ipc, data_), "export memory"))
        return *error;
    } else if (virtual_) {
      Result<Descriptor> file = virtual_->export_descriptor();
      if (!file) return file.error();
      handle.file = std::move(*file);
    }
    return handle;
  }

  /// Frees the descriptor of host memory that will not be exported.
  void close_file() { file_ = {}; }

 private:
  static Made adopt(Kind kind, int device, void* memory, std::size_t bytes,
                    std::shared_ptr<void> legacy) {
    auto made = std::make_shared<ShareableMemory>();
    made->kind_ = kind;
    made->device_ = device;
    made->data_ = made->host_data_ = static_cast<std::byte*>(memory);
    made->bytes_ = bytes;
    made->legacy_ = std::move(legacy);
    return made;
  }

  static Made adopt(Kind kind, int device, const Result<std::shared_ptr<VirtualMemory>>& memory) {
    if (!memory) return memory.error();
    if (MaybeError error = (*memory)->grant_access(VirtualMemory::on_device(device))) return *error;
    Made made = adopt(kind, device, (*memory)->data(), (*memory)->size(), nullptr);
    (*made)->virtual_ = *memory;
    return made;
  }

  /// Pinning makes the pages present, in NUMA node `node` unless that is -1.
  static Made pin(const CudaDriver& driver, int device, std::size_t bytes, Descriptor file,
                  int node) {
    Result<Mapping> pages = Mapping::shared(file, bytes);
    if (!pages) return pages.error();
    std::byte* const on_host = pages->data();
    if (node >= 0) prefer_numa_node(on_host, bytes, node);
    if (MaybeError error = pin_pages(on_host, bytes)) return *error;
    std::shared_ptr<void> owner =
        DeferredFree::own(driver, device, on_host, &cudaHostUnregister, std::move(*pages));
    void* memory = nullptr;
    if (MaybeError error =
            cuda_failure(cudaHostGetDevicePointer(&memory, on_host, 0), "map shared memory"))
      return *error;
    Made made = adopt(Kind::legacy_host, device, memory, bytes, std::move(owner));
    (*made)->host_data_ = on_host;
    (*made)->file_ = std::move(file);
    return made;
  }

  Kind kind_ = Kind::none;
  int device_ = 0;
  std::byte* data_ = nullptr;
  std::byte* host_data_ = nullptr;
  std::size_t bytes_ = 0;
  /// One of these two owns the memory.
  std::shared_ptr<VirtualMemory> virtual_;
  std::shared_ptr<void> legacy_;
  Descriptor file_;
};

}  // namespace ccl::inline v1::detail
