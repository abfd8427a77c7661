#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>
#include <vector>

#include "../gpu/scheduler.hpp"
#include "host_thread.hpp"

// What is behind CUDA's handles for streams, events and graphs.
namespace ccl::emulator {

/// Guards all that is in this file.
inline std::mutex handles_mutex;

using Nodes = std::vector<cudaGraphNode_t>;

/// A capture that is in progress.
struct Capture {
  unsigned long long id;
  bool is_strict;
  std::unique_ptr<CUgraph_st> graph;
  /// The first is the one on which it began.
  std::vector<cudaStream_t> streams;
};

/// What an event stands for since it was last recorded: an operation, or nodes of a capture.
struct EventState {
  OperationPtr operation{};
  bool is_captured = false;
  std::weak_ptr<Capture> capture{};
  Nodes nodes{};
};

/// Returns the current GPU's default stream for a null handle.
CUstream_st& resolve(cudaStream_t stream);

/// Submits work to a stream, or adds it to the stream's capture. It takes the mutex itself.
void enqueue(cudaStream_t stream, cudaGraphNodeType type, TaskFactory make_task);

}  // namespace ccl::emulator

struct CUevent_st {
  int device;
  /// Graphs share it.
  std::shared_ptr<ccl::emulator::EventState> state;
};

struct CUgraphNode_st {
  cudaGraphNodeType type;
  ccl::emulator::Nodes dependencies;
  ccl::emulator::TaskFactory make_task{};
  /// Of a node that waits for an event or records it.
  std::shared_ptr<ccl::emulator::EventState> event{};
};

struct CUgraph_st {
  std::vector<std::unique_ptr<CUgraphNode_st>> nodes;
  std::vector<std::shared_ptr<void>> user_objects;

  cudaGraphNode_t add(CUgraphNode_st node) {
    return nodes.emplace_back(std::make_unique<CUgraphNode_st>(std::move(node))).get();
  }
};

struct CUstream_st {
  int device;
  /// Seeds its operations, so they get the same seeds whatever other streams do meanwhile.
  ccl::emulator::Random random;
  ccl::emulator::OperationPtr last{};
  std::shared_ptr<ccl::emulator::Capture> capture{};
  /// During a capture, the nodes on which the next one depends.
  ccl::emulator::Nodes last_nodes{};

  /// Submits an operation for this stream's GPU, and does not make the stream wait for it.
  ccl::emulator::OperationPtr submit(std::span<const ccl::emulator::OperationPtr> dependencies,
                                     ccl::emulator::TaskFactory make_task = {},
                                     std::shared_ptr<void> resources = {}) {
    using namespace ccl::emulator;
    // NOLINTNEXTLINE(modernize-make-shared): older compilers cannot make an aggregate with it.
    const OperationPtr operation{
        new Operation{device, Random{random.next()}, std::move(make_task), std::move(resources)}};
    Scheduler::get().submit(operation, dependencies);
    return operation;
  }
};
