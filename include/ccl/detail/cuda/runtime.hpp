#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <memory>

#include "../../result.hpp"
#include "../util/text.hpp"

// Errors and RAII owners for the CUDA runtime.
namespace ccl::inline v1::detail {

/// Turns a status into an error. It also clears the status, so that the user's next
/// cudaGetLastError does not return it.
inline MaybeError cuda_failure(cudaError_t status, std::string_view what) {
  if (status == cudaSuccess) return {};
  (void)cudaGetLastError();
  return Error{Errc::system, text("cannot {}: {}", what, cudaGetErrorString(status))};
}

template <auto Destroy>
struct CudaDeleter {
  template <class T>
  void operator()(T* handle) const noexcept {
    if (Destroy(handle) != cudaSuccess) (void)cudaGetLastError();
  }
};

using OwnedEvent = std::unique_ptr<CUevent_st, CudaDeleter<&cudaEventDestroy>>;
using OwnedStream = std::unique_ptr<CUstream_st, CudaDeleter<&cudaStreamDestroy>>;
using IpcMapping = std::unique_ptr<void, CudaDeleter<&cudaIpcCloseMemHandle>>;

inline Result<OwnedEvent> create_event() {
  cudaEvent_t event = nullptr;
  const cudaError_t status = cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  if (MaybeError error = cuda_failure(status, "create an event")) return *error;
  return OwnedEvent{event};
}

inline Result<OwnedStream> create_stream() {
  cudaStream_t stream = nullptr;
  const cudaError_t status = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (MaybeError error = cuda_failure(status, "create a stream")) return *error;
  return OwnedStream{stream};
}

/// Makes `waiter` wait for the work that `other` holds now.
inline MaybeError wait_for_stream(cudaStream_t waiter, cudaStream_t other) {
  const Result<OwnedEvent> event = create_event();
  if (!event) return event.error();
  cudaError_t status = cudaEventRecord(event->get(), other);
  if (status == cudaSuccess) status = cudaStreamWaitEvent(waiter, event->get(), 0);
  return cuda_failure(status, "order two streams");
}

inline Result<std::string> bus_id_of(int device) {
  std::array<char, 32> id{};
  if (MaybeError error =
          cuda_failure(cudaDeviceGetPCIBusId(id.data(), id.size(), device), "find the GPU"))
    return *error;
  return std::string{id.data()};
}

inline Result<int> count_devices() {
  int devices = 0;
  if (MaybeError error = cuda_failure(cudaGetDeviceCount(&devices), "count the GPUs"))
    return *error;
  return devices;
}

inline MaybeError select_device(int device) {
  const cudaError_t status = cudaSetDevice(device);
  const MaybeError error = cuda_failure(status, text("use device {}", device));
  return status == cudaErrorInvalidDevice ? invalid_argument("{}", error->what()) : error;
}

/// Lets the current device use the memory that another has from cudaMalloc.
inline MaybeError enable_peer_access_to(int device) {
  const cudaError_t status = cudaDeviceEnablePeerAccess(device, 0);
  const MaybeError error = cuda_failure(status, text("enable peer access to device {}", device));
  return status == cudaErrorPeerAccessAlreadyEnabled ? MaybeError{} : error;
}

/// Pins host memory, and maps it on every device.
inline MaybeError pin_pages(void* memory, std::size_t bytes) {
  constexpr unsigned flags = cudaHostRegisterMapped | cudaHostRegisterPortable;
  return cuda_failure(cudaHostRegister(memory, bytes, flags), "pin shared memory");
}

/// Makes a device current for a scope, and then restores the previous one.
class DeviceScope {
 public:
  explicit DeviceScope(int device) {
    if (cudaGetDevice(&previous_) != cudaSuccess || previous_ == device) previous_ = -1;
    if (previous_ >= 0) (void)cudaSetDevice(device);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_ >= 0) (void)cudaSetDevice(previous_);
  }

 private:
  int previous_ = -1;
};

/// Lets this thread allocate and synchronise while some stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { (void)cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { (void)cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// Runs what `enqueue` puts on a temporary stream, and waits for it. It therefore waits for no
/// kernel. The stream is not kept, since it would take up one of the few hardware queues.
template <class Enqueue>
MaybeError run_now(std::string_view what, const Enqueue& enqueue) {
  const Result<OwnedStream> stream = create_stream();
  if (!stream) return stream.error();
  if (MaybeError error = enqueue(stream->get())) return error;
  return cuda_failure(cudaStreamSynchronize(stream->get()), what);
}

inline MaybeError zero_now(void* memory, std::size_t bytes) {
  constexpr std::string_view what = "clear device memory";
  return run_now(what, [&](cudaStream_t stream) {
    return cuda_failure(cudaMemsetAsync(memory, 0, bytes, stream), what);
  });
}

inline MaybeError copy_now(void* to, const void* from, std::size_t bytes) {
  constexpr std::string_view what = "copy to or from the device";
  return run_now(what, [&](cudaStream_t stream) {
    return cuda_failure(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), what);
  });
}

}  // namespace ccl::inline v1::detail
