// CUDA's functions for stream capture and graphs.

#include <algorithm>
#include <map>
#include <span>

#include "handles.hpp"

using namespace ccl::emulator;

struct CUuserObject_st {
  std::shared_ptr<void> object;
};

/// A copy of a graph, in which each node comes after its dependencies.
struct CUgraphExec_st {
  struct Node {
    CUgraphNode_st work;
    std::vector<std::size_t> dependencies;
  };

  std::vector<Node> nodes;
  std::shared_ptr<void> user_objects;
  /// Launches of one graph do not overlap.
  OperationPtr last_launch;
};

namespace {

/// Copies some nodes and all that they depend on.
class TopologicalCopy {
 public:
  std::vector<CUgraphExec_st::Node> nodes;

  /// Returns the index of the node's copy.
  std::size_t add(cudaGraphNode_t node) {
    if (contains(node)) return indices_.at(node);
    CUgraphExec_st::Node copy{*node, {}};
    for (cudaGraphNode_t dependency : std::exchange(copy.work.dependencies, {}))
      copy.dependencies.push_back(add(dependency));
    nodes.push_back(std::move(copy));
    return indices_[node] = nodes.size() - 1;
  }

  [[nodiscard]] bool contains(cudaGraphNode_t node) const { return indices_.contains(node); }

 private:
  std::map<cudaGraphNode_t, std::size_t> indices_;
};

}  // namespace

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, host_thread.capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long last_id = 0;
  const std::lock_guard lock{handles_mutex};
  if (&resolve(stream) != stream) return failure(cudaErrorStreamCaptureUnsupported);
  if (stream->capture) return failure(cudaErrorIllegalState);
  const bool is_strict = mode != cudaStreamCaptureModeRelaxed;
  host_thread.strict_captures += is_strict ? 1 : 0;
  stream->capture = std::make_shared<Capture>(
      Capture{++last_id, is_strict, std::make_unique<CUgraph_st>(), {stream}});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::lock_guard lock{handles_mutex};
  const std::shared_ptr<Capture> capture = resolve(stream).capture;
  if (!capture) return failure(cudaErrorIllegalState);
  if (capture->streams.front() != stream) return failure(cudaErrorStreamCaptureUnmatched);
  host_thread.strict_captures -= capture->is_strict ? 1 : 0;
  TopologicalCopy joined;
  for (cudaGraphNode_t node : stream->last_nodes) joined.add(node);
  bool all_joined = true;
  for (cudaStream_t member : capture->streams) {
    for (cudaGraphNode_t node : std::exchange(member->last_nodes, {}))
      all_joined = all_joined && joined.contains(node);
    member->capture.reset();
  }
  *graph = all_joined ? capture->graph.release() : nullptr;
  return all_joined ? cudaSuccess : failure(cudaErrorStreamCaptureUnjoined);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     std::size_t* count) {
  const std::lock_guard lock{handles_mutex};
  const CUstream_st& own = resolve(stream);
  *status = own.capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (!own.capture) return cudaSuccess;
  if (id != nullptr) *id = own.capture->id;
  if (graph != nullptr) *graph = own.capture->graph.get();
  if (nodes != nullptr) *nodes = own.last_nodes.data();
  if (edges != nullptr) *edges = nullptr;
  if (count != nullptr) *count = own.last_nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphAddEventRecordNode(cudaGraphNode_t* node, cudaGraph_t graph,
                                        const cudaGraphNode_t* dependencies, std::size_t count,
                                        cudaEvent_t event) {
  const std::lock_guard lock{handles_mutex};
  *node = graph->add(
      {cudaGraphNodeTypeEventRecord, {dependencies, dependencies + count}, {}, event->state});
  return cudaSuccess;
}

cudaError_t cudaGraphAddDependencies(cudaGraph_t /*graph*/, const cudaGraphNode_t* from,
                                     const cudaGraphNode_t* to, const cudaGraphEdgeData* /*edges*/,
                                     std::size_t count) {
  const std::lock_guard lock{handles_mutex};
  for (std::size_t edge = 0; edge < count; ++edge) {
    if (from[edge] == nullptr || std::ranges::count(to[edge]->dependencies, from[edge]) != 0)
      return failure(cudaErrorInvalidValue);
    to[edge]->dependencies.push_back(from[edge]);
  }
  return cudaSuccess;
}

cudaError_t cudaGraphRemoveDependencies(cudaGraph_t /*graph*/, const cudaGraphNode_t* from,
                                        const cudaGraphNode_t* to,
                                        const cudaGraphEdgeData* /*edges*/, std::size_t count) {
  const std::lock_guard lock{handles_mutex};
  for (std::size_t edge = 0; edge < count; ++edge) {
    if (std::erase(to[edge]->dependencies, from[edge]) == 0) return failure(cudaErrorInvalidValue);
  }
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, std::size_t* count) {
  *count = nodes == nullptr ? graph->nodes.size() : std::min(*count, graph->nodes.size());
  for (std::size_t index = 0; nodes != nullptr && index < *count; ++index)
    nodes[index] = graph->nodes[index].get();
  return cudaSuccess;
}

cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, cudaGraphNodeType* type) {
  *type = node->type;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* handle, void* object, cudaHostFn_t destroy,
                                 unsigned references, unsigned /*flags*/) {
  if (references != 1) return failure(cudaErrorNotSupported);
  *handle = new CUuserObject_st{{object, destroy}};
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t handle, unsigned /*references*/) {
  delete handle;
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t handle,
                                      unsigned references, unsigned flags) {
  graph->user_objects.push_back(handle->object);
  return flags == cudaGraphUserObjectMove ? cudaUserObjectRelease(handle, references) : cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  TopologicalCopy copy;
  for (const auto& node : graph->nodes) copy.add(node.get());
  *executable = new CUgraphExec_st{
      std::move(copy.nodes), std::make_shared<decltype(graph->user_objects)>(graph->user_objects),
      nullptr};
  return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t /*executable*/, cudaStream_t /*stream*/) {
  return cudaSuccess;
}

/// Event nodes take effect now, as calls of cudaStreamWaitEvent and cudaEventRecord would.
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const std::lock_guard lock{handles_mutex};
  CUstream_st& own = resolve(stream);
  if (own.capture) return failure(cudaErrorStreamCaptureUnsupported);
  const OperationPtr start = own.submit(std::array{own.last, executable->last_launch});
  std::vector<OperationPtr> operations;
  for (const auto& [work, earlier] : executable->nodes) {
    std::vector<OperationPtr> dependencies{start};
    for (const std::size_t index : earlier) dependencies.push_back(operations[index]);
    if (work.type == cudaGraphNodeTypeWaitEvent) dependencies.push_back(work.event->operation);
    operations.push_back(own.submit(dependencies, work.make_task));
    if (work.type == cudaGraphNodeTypeEventRecord) *work.event = {operations.back()};
  }
  operations.push_back(start);
  own.last = executable->last_launch = own.submit(operations, {}, executable->user_objects);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}
