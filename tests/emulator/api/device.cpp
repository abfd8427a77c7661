// CUDA's functions for devices and errors, and its table of the driver's functions.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <map>
#include <string_view>
#include <utility>

#include "../gpu/address_space.hpp"
#include "../gpu/scheduler.hpp"
#include "../gpu/settings.hpp"
#include "host_thread.hpp"

using namespace ccl::emulator;

namespace {

bool is_device(int device) { return device >= 0 && device < Settings::get().gpus; }

}  // namespace

cudaError_t cudaGetLastError() { return std::exchange(host_thread.last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  thread_local std::string text;
  text = fmt::format("cudaError_t {} of the emulator", static_cast<int>(error));
  return text.c_str();
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  // The driver's codes are the same as the runtime's.
  *text = cudaGetErrorString(static_cast<cudaError_t>(error));
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = Settings::get().gpus;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = host_thread.device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!is_device(device)) return failure(cudaErrorInvalidDevice);
  host_thread.device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int room, int device) {
  if (!is_device(device)) return failure(cudaErrorInvalidDevice);
  std::snprintf(id, static_cast<std::size_t>(room), "%s", bus_id_of(device).c_str());
  return cudaSuccess;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  *uuid = {{'G', static_cast<char>(Settings::get().host), static_cast<char>(device)}};
  return CUDA_SUCCESS;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  if (!is_device(peer) || peer == host_thread.device) return failure(cudaErrorInvalidDevice);
  if (!Settings::get().peer_access) return failure(cudaErrorPeerAccessUnsupported);
  return AddressSpace::get().enable_peer_access(host_thread.device, peer)
             ? cudaSuccess
             : failure(cudaErrorPeerAccessAlreadyEnabled);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  if (attribute != cudaDevAttrMultiProcessorCount) return failure(cudaErrorNotSupported);
  *value = Settings::get().multiprocessors;
  return cudaSuccess;
}

/// There is no MPS. A plugin can reach device memory, since the CPU can.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  const bool needs_virtual_memory =
      attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
      attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED ||
      attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED ||
      attribute == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;
  const bool is_supported = attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS ||
                            (needs_virtual_memory && Settings::get().virtual_memory);
  *value = is_supported ? 1 : 0;
  return CUDA_SUCCESS;
}

cudaError_t cudaDeviceGetLimit(std::size_t* value, cudaLimit limit) {
  if (limit != cudaLimitStackSize) return failure(cudaErrorUnsupportedLimit);
  *value = 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceSetLimit(cudaLimit /*limit*/, std::size_t /*value*/) {
  return failure(cudaErrorUnsupportedLimit);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
#define CCL_ENTRY(symbol) {#symbol, reinterpret_cast<void*>(&(symbol))}
  const std::map<std::string_view, void*> functions{
      CCL_ENTRY(cuDeviceGetAttribute),
      CCL_ENTRY(cuDeviceGetUuid),
      CCL_ENTRY(cuGetErrorString),
      CCL_ENTRY(cuMemAddressFree),
      CCL_ENTRY(cuMemAddressReserve),
      CCL_ENTRY(cuMemCreate),
      CCL_ENTRY(cuMemExportToShareableHandle),
      CCL_ENTRY(cuMemGetAllocationGranularity),
      CCL_ENTRY(cuMemGetHandleForAddressRange),
      CCL_ENTRY(cuMemImportFromShareableHandle),
      CCL_ENTRY(cuMemMap),
      CCL_ENTRY(cuMemRelease),
      CCL_ENTRY(cuMemSetAccess),
      CCL_ENTRY(cuMemUnmap),
      CCL_ENTRY(cuPointerGetAttributes),
      CCL_ENTRY(cuStreamWaitValue64),
  };
#undef CCL_ENTRY
  const auto found = functions.find(name);
  *function = found != functions.end() ? found->second : nullptr;
  return cudaSuccess;
}
