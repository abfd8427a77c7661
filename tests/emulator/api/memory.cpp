// CUDA's functions for memory. Device memory is a mapped file in RAM, so processes can share it.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <memory>

#include "../gpu/address_space.hpp"
#include "../gpu/scheduler.hpp"
#include "../gpu/settings.hpp"
#include "host_thread.hpp"

using namespace ccl::emulator;

namespace {

using Kind = Allocation::Kind;

/// The owner of memory that the virtual memory API has pinned on the host.
constexpr int no_device = -1;

/// The physical memory behind an allocation.
class MemoryFile {
 public:
  MemoryFile(int descriptor, int owner) : number{descriptor}, device{owner} {
    if (number < 0) fail(fmt::format("cannot open device memory: {}", std::strerror(errno)));
  }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { ::close(number); }

  static std::unique_ptr<MemoryFile> create(std::size_t bytes, int device) {
    const std::string name = fmt::format("gpu {}", device);
    auto file = std::make_unique<MemoryFile>(::memfd_create(name.c_str(), MFD_CLOEXEC), device);
    if (::ftruncate(file->number, static_cast<off_t>(bytes)) != 0) fail("cannot size memory");
    return file;
  }

  /// Takes over a descriptor from another process. The file's name says whose memory it is.
  static std::unique_ptr<MemoryFile> import(int descriptor) {
    const std::string name =
        std::filesystem::read_symlink(fmt::format("/proc/self/fd/{}", descriptor));
    return std::make_unique<MemoryFile>(descriptor, std::stoi(name.substr(name.find(' '))));
  }

  const int number;
  const int device;
};

/// What a cudaIpcMemHandle_t holds.
struct IpcHandle {
  pid_t process;
  int file;
  int device;
  std::size_t bytes;
};

bool may_access(int device, int owner) {
  return owner == device || owner == no_device || Settings::get().peer_access;
}

std::uintptr_t number_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

void* map(void* address, std::size_t bytes, int protection, int flags, int file = -1) {
  void* const pages = ::mmap(address, bytes, protection, flags, file, 0);
  if (pages == MAP_FAILED) fail(fmt::format("cannot map {} bytes of memory", bytes));
  return pages;
}

void* reserve(void* address, std::size_t bytes) {
  return map(address, bytes, PROT_NONE,
             MAP_PRIVATE | MAP_ANONYMOUS | (address != nullptr ? MAP_FIXED : 0));
}

void* add_allocation(Kind kind, const std::shared_ptr<MemoryFile>& file, std::size_t bytes) {
  void* const pages = map(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file->number);
  AddressSpace::get().add({kind, number_of(pages), bytes, file->device, file->number},
                          {pages, [file, bytes](void* own) { ::munmap(own, bytes); }});
  return pages;
}

cudaError_t allocate(Kind kind, void** address, std::size_t bytes) {
  if (host_thread.forbids_unsafe_calls()) return failure(cudaErrorStreamCaptureUnsupported);
  *address = bytes == 0
                 ? nullptr
                 : add_allocation(kind, MemoryFile::create(bytes, host_thread.device), bytes);
  return cudaSuccess;
}

/// As on a GPU, it waits for the device's kernels first.
cudaError_t deallocate(Kind kind, void* address) {
  if (address == nullptr) return cudaSuccess;
  if (host_thread.forbids_unsafe_calls()) return failure(cudaErrorStreamCaptureUnsupported);
  const auto allocation = AddressSpace::get().find(address);
  if (allocation) Scheduler::get().wait_for_device(allocation->device);
  return AddressSpace::get().remove(number_of(address), kind) ? cudaSuccess
                                                              : failure(cudaErrorInvalidValue);
}

MemoryFile* file_of(CUmemGenericAllocationHandle handle) {
  return reinterpret_cast<MemoryFile*>(handle);
}

CUresult write_attribute(const Allocation& memory, CUdeviceptr address, CUpointer_attribute which,
                         void* value) {
  const auto write = [&]<class T>(T known) {
    *static_cast<T*>(value) = memory.id != 0 ? known : T{};
    return CUDA_SUCCESS;
  };
  switch (which) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return write(memory.kind == Kind::pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return write(0U);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return write(memory.device);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return write(memory.kind == Kind::malloc ? 1U : 0U);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return write(CUdeviceptr{memory.begin});
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return write(address);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return write(static_cast<unsigned long long>(memory.id));
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

}  // namespace

cudaError_t cudaMalloc(void** address, std::size_t bytes) {
  return allocate(Kind::malloc, address, bytes);
}

cudaError_t cudaFree(void* address) { return deallocate(Kind::malloc, address); }

cudaError_t cudaHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  return allocate(Kind::pinned, address, bytes);
}

cudaError_t cudaMallocHost(void** address, std::size_t bytes) {
  return allocate(Kind::pinned, address, bytes);
}

cudaError_t cudaFreeHost(void* address) { return deallocate(Kind::pinned, address); }

cudaError_t cudaHostRegister(void* address, std::size_t bytes, unsigned /*flags*/) {
  if (AddressSpace::get().find(address)) return failure(cudaErrorHostMemoryAlreadyRegistered);
  AddressSpace::get().add({Kind::pinned, number_of(address), bytes, host_thread.device}, nullptr);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) { return deallocate(Kind::pinned, address); }

cudaError_t cudaHostGetDevicePointer(void** on_device, void* address, unsigned /*flags*/) {
  *on_device = address;
  return AddressSpace::get().find(address) ? cudaSuccess : failure(cudaErrorInvalidValue);
}

cudaError_t cudaDeviceSynchronize() {
  Scheduler::get().wait_for_device(host_thread.device);
  return cudaSuccess;
}

/// Unlike the real one, it keeps streams and events.
cudaError_t cudaDeviceReset() {
  Scheduler::get().wait_for_device(host_thread.device);
  AddressSpace::get().remove_all_of(host_thread.device);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *total = std::size_t{80} << 30;
  *free = *total - AddressSpace::get().bytes_in_use(host_thread.device);
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  if (!Settings::get().ipc) return failure(cudaErrorNotSupported);
  const auto memory = AddressSpace::get().find(address);
  if (!memory || memory->kind != Kind::malloc) return failure(cudaErrorInvalidValue);
  const IpcHandle own{::getpid(), memory->file, memory->device, memory->bytes};
  *handle = {};
  std::memcpy(handle->reserved, &own, sizeof own);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  IpcHandle peer{};
  std::memcpy(&peer, handle.reserved, sizeof peer);
  if (peer.process == ::getpid()) return failure(cudaErrorDeviceUninitialized);
  if (!may_access(host_thread.device, peer.device)) return failure(cudaErrorPeerAccessUnsupported);
  const std::string path = fmt::format("/proc/{}/fd/{}", peer.process, peer.file);
  const int file = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return failure(cudaErrorMapBufferObjectFailed);
  *address = add_allocation(Kind::ipc, std::make_shared<MemoryFile>(file, peer.device), peer.bytes);
  AddressSpace::get().grant_access(number_of(*address), host_thread.device);
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* address) { return deallocate(Kind::ipc, address); }

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  const Allocation memory =
      AddressSpace::get().find(reinterpret_cast<void*>(address)).value_or(Allocation{});
  CUresult status = CUDA_SUCCESS;
  for (unsigned index = 0; index < count && status == CUDA_SUCCESS; ++index)
    status = write_attribute(memory, address, attributes[index], values[index]);
  return status;
}

CUresult cuMemGetAllocationGranularity(std::size_t* bytes, const CUmemAllocationProp* /*kind*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  *bytes = 2 << 20;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                     const CUmemAllocationProp* kind, unsigned long long /*flags*/) {
  const bool on_host = kind->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
  if (!Settings::get().virtual_memory || (on_host && !Settings::get().virtual_host_memory))
    return CUDA_ERROR_NOT_SUPPORTED;
  *handle = number_of(MemoryFile::create(bytes, on_host ? no_device : kind->location.id).release());
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  delete file_of(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*type*/,
                                      unsigned long long /*flags*/) {
  const int copy = *static_cast<int*>(descriptor) =
      ::fcntl(file_of(handle)->number, F_DUPFD_CLOEXEC, 0);
  return copy >= 0 ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType /*type*/) {
  const int copy = ::fcntl(static_cast<int>(number_of(descriptor)), F_DUPFD_CLOEXEC, 0);
  *handle = number_of(MemoryFile::import(copy).release());
  return CUDA_SUCCESS;
}

/// The descriptor stands for a dma-buf, but leads to no memory.
CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr address, std::size_t bytes,
                                       CUmemRangeHandleType /*type*/,
                                       unsigned long long /*flags*/) {
  const auto memory = AddressSpace::get().find(reinterpret_cast<void*>(address));
  if (!memory || !memory->contains(address, bytes)) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<int*>(handle) = ::memfd_create("dma-buf", MFD_CLOEXEC);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t bytes, std::size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  *address = number_of(reserve(nullptr, bytes));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t bytes) {
  ::munmap(reinterpret_cast<void*>(address), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, std::size_t bytes, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  if (offset != 0) return CUDA_ERROR_NOT_SUPPORTED;
  const MemoryFile& file = *file_of(handle);
  void* const pages = map(reinterpret_cast<void*>(address), bytes, PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_FIXED, file.number);
  AddressSpace::get().add({Kind::mapped, address, bytes, file.device},
                          {pages, [bytes](void* own) { reserve(own, bytes); }});
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t /*bytes*/) {
  return AddressSpace::get().remove(address, Kind::mapped) ? CUDA_SUCCESS
                                                           : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t /*bytes*/, const CUmemAccessDesc* access,
                        std::size_t count) {
  for (const CUmemAccessDesc& each : std::span{access, count}) {
    const auto memory = AddressSpace::get().find(reinterpret_cast<void*>(address));
    if (!memory) return CUDA_ERROR_INVALID_VALUE;
    const int user =
        each.location.type == CU_MEM_LOCATION_TYPE_DEVICE ? each.location.id : no_device;
    if (!may_access(user, memory->device)) return CUDA_ERROR_INVALID_DEVICE;
    AddressSpace::get().grant_access(address, user);
  }
  return CUDA_SUCCESS;
}
