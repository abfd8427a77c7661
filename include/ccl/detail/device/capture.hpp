#pragma once

#include <cstddef>

#include "../cuda/runtime.hpp"

namespace ccl::inline v1::detail {

/// The graph into which a stream is being captured.
struct Capture {
  /// The ID is 0 if the stream is not being captured.
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  /// The node that was captured last on the stream, or null unless there is exactly one.
  cudaGraphNode_t tail = nullptr;

  static Result<Capture> of(cudaStream_t stream) {
    Capture capture;
    cudaStreamCaptureStatus state = cudaStreamCaptureStatusNone;
    const cudaGraphNode_t* tails = nullptr;
    const cudaGraphEdgeData* edges = nullptr;
    std::size_t count = 0;
    const cudaError_t status =
        get_info(stream, &state, &capture.id, &capture.graph, &tails, &edges, &count);
    if (MaybeError error = cuda_failure(status, "use the stream")) return *error;
    if (state != cudaStreamCaptureStatusActive) return Capture{};
    if (count == 1) capture.tail = *tails;
    return capture;
  }

  /// Makes `node` depend on `to` instead of `from`, which may be null.
  [[nodiscard]] cudaError_t move_edge(cudaGraphNode_t node, cudaGraphNode_t from,
                                      cudaGraphNode_t to) const {
    const cudaError_t status = add_edges(graph, &to, &node, nullptr, 1);
    if (status != cudaSuccess || from == nullptr) return status;
    return remove_edges(graph, &from, &node, nullptr, 1);
  }

 private:
#if CUDART_VERSION >= 13000
  static constexpr auto get_info = &cudaStreamGetCaptureInfo;
  static constexpr auto add_edges = &cudaGraphAddDependencies;
  static constexpr auto remove_edges = &cudaGraphRemoveDependencies;
#else
  static constexpr auto get_info = &cudaStreamGetCaptureInfo_v3;
  static constexpr auto add_edges = &cudaGraphAddDependencies_v2;
  static constexpr auto remove_edges = &cudaGraphRemoveDependencies_v2;
#endif
};

}  // namespace ccl::inline v1::detail
