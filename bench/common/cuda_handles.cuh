#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace bench {

inline void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) {
    throw std::runtime_error{std::string{call} + ": " + cudaGetErrorString(status)};
  }
}

/// Returns the number of GPUs, which is at least one. Call it before any other CUDA function.
inline int start_cuda() {
  // Ranks that share a GPU deadlock if their streams share a hardware queue.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  int count = 0;
  check(cudaGetDeviceCount(&count), "no usable GPU");
  return count;
}

inline std::string device_name(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
  return properties.name;
}

template <auto Destroy>
struct Destroyer {
  template <class T>
  void operator()(T* handle) const noexcept {
    (void)Destroy(handle);
  }
};

template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

/// Allocating and freeing wait for every kernel on the GPU: do neither while a collective runs.
template <class T>
using DeviceMemory = Owned<T*, cudaFree>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

template <class T>
DeviceMemory<T> allocate_on_device(std::size_t count) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(T)), "cudaMalloc");
  return DeviceMemory<T>{static_cast<T*>(memory)};
}

/// The stream is non-blocking, so that nothing on the default stream can make one rank wait for
/// another.
inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  return Stream{stream};
}

inline Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "cudaEventCreate");
  return Event{event};
}

inline void synchronize(cudaStream_t stream) {
  check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
}

/// Captures what `enqueue` puts on the stream, and uploads it so that a launch allocates nothing.
/// Like an allocation, it must not overlap a running collective.
template <class Enqueue>
Graph capture(cudaStream_t stream, const Enqueue& enqueue) {
  // The mode is thread-local, or the calls of the other ranks' threads would invalidate the
  // capture.
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
  enqueue();
  cudaGraph_t captured = nullptr;
  check(cudaStreamEndCapture(stream, &captured), "cudaStreamEndCapture");
  const Owned<cudaGraph_t, cudaGraphDestroy> description{captured};
  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiateWithFlags(&instance, captured, 0), "cudaGraphInstantiateWithFlags");
  Graph graph{instance};
  check(cudaGraphUpload(instance, stream), "cudaGraphUpload");
  synchronize(stream);
  return graph;
}

inline void launch(const Graph& graph, cudaStream_t stream) {
  check(cudaGraphLaunch(graph.get(), stream), "cudaGraphLaunch");
}

/// Times work on a stream by the GPU's clock.
class StreamTimer {
 public:
  /// Returns once the work is done.
  template <class Enqueue>
  double seconds(cudaStream_t stream, const Enqueue& enqueue) const {
    check(cudaEventRecord(start_.get(), stream), "cudaEventRecord");
    enqueue();
    check(cudaEventRecord(stop_.get(), stream), "cudaEventRecord");
    synchronize(stream);
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "cudaEventElapsedTime");
    return static_cast<double>(milliseconds) / 1e3;
  }

 private:
  Event start_ = make_event();
  Event stop_ = make_event();
};

}  // namespace bench
