#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <memory>
#include <string>
#include <string_view>

#include "../../result.hpp"
#include "../util/text.hpp"

namespace ccl::inline v1::detail {

/// Also clears the error, so that it does not surface in the user's next cudaGetLastError.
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

inline Result<std::string> bus_id_of(int device) {
  std::array<char, 32> id{};
  if (MaybeError error =
          cuda_failure(cudaDeviceGetPCIBusId(id.data(), id.size(), device), "find the GPU"))
    return *error;
  return std::string{id.data()};
}

/// Makes a device current, and then the one that was.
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

/// Like `copy_now`.
inline MaybeError zero_now(void* memory, std::size_t bytes) {
  const Result<OwnedStream> stream = create_stream();
  if (!stream) return stream.error();
  const cudaError_t status = cudaMemsetAsync(memory, 0, bytes, stream->get());
  return cuda_failure(status == cudaSuccess ? cudaStreamSynchronize(stream->get()) : status,
                      "clear device memory");
}

inline MaybeError copy_on(cudaStream_t stream, void* to, const void* from, std::size_t bytes) {
  const cudaError_t status = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
  return cuda_failure(status == cudaSuccess ? cudaStreamSynchronize(stream) : status,
                      "copy to or from the device");
}

/// Copies on a stream of its own, so it waits for no kernel. The stream is not kept, since it would
/// take up one of the few hardware queues.
inline MaybeError copy_now(void* to, const void* from, std::size_t bytes) {
  const Result<OwnedStream> stream = create_stream();
  if (!stream) return stream.error();
  return copy_on(stream->get(), to, from, bytes);
}

}  // namespace ccl::inline v1::detail
