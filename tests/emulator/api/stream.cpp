// CUDA's functions for streams and events.

#include <algorithm>
#include <array>
#include <map>

#include "../gpu/settings.hpp"
#include "handles.hpp"

using namespace ccl::emulator;

namespace {

CUstream_st make_stream() {
  const Random of_device =
      Random{Settings::get().seed}.fork(static_cast<std::uint64_t>(host_thread.device));
  return {host_thread.device,
          of_device.fork(static_cast<std::uint64_t>(++host_thread.streams_created))};
}

/// A stream that waits for a captured event joins that event's capture.
cudaError_t wait_for_captured(CUstream_st& stream, const EventState& event) {
  const std::shared_ptr<Capture> capture = event.capture.lock();
  if (!capture) return failure(cudaErrorInvalidValue);
  if (stream.capture && stream.capture != capture) return failure(cudaErrorStreamCaptureMerge);
  if (!std::exchange(stream.capture, capture)) capture->streams.push_back(&stream);
  for (cudaGraphNode_t node : event.nodes) {
    if (std::ranges::count(stream.last_nodes, node) == 0) stream.last_nodes.push_back(node);
  }
  return cudaSuccess;
}

}  // namespace

CUstream_st& ccl::emulator::resolve(cudaStream_t stream) {
  static auto& default_streams = *new std::map<int, CUstream_st>;
  if (stream == cudaStreamPerThread) fail("the per-thread default stream is not emulated");
  if (stream != nullptr && stream != cudaStreamLegacy) return *stream;
  if (!default_streams.contains(host_thread.device))
    default_streams.emplace(host_thread.device, make_stream());
  return default_streams.at(host_thread.device);
}

void ccl::emulator::enqueue(cudaStream_t stream, cudaGraphNodeType type, TaskFactory make_task) {
  const std::lock_guard lock{handles_mutex};
  CUstream_st& own = resolve(stream);
  if (own.capture) {
    own.last_nodes = {own.capture->graph->add({type, own.last_nodes, std::move(make_task)})};
  } else {
    own.last = own.submit({&own.last, 1}, std::move(make_task));
  }
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags != cudaStreamNonBlocking) fail("only non-blocking streams are emulated");
  *stream = new CUstream_st{make_stream()};
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::lock_guard lock{handles_mutex};
  if (stream->capture) std::erase(stream->capture->streams, stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  std::unique_lock lock{handles_mutex};
  if (resolve(stream).capture) return failure(cudaErrorStreamCaptureUnsupported);
  const OperationPtr last = resolve(stream).last;
  lock.unlock();
  Scheduler::get().wait(last);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const std::lock_guard lock{handles_mutex};
  if (resolve(stream).capture) return failure(cudaErrorStreamCaptureUnsupported);
  return Scheduler::get().is_done(resolve(stream).last) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const std::lock_guard lock{handles_mutex};
  CUstream_st& own = resolve(stream);
  if (flags == cudaEventWaitExternal) {
    if (!own.capture) return failure(cudaErrorIllegalState);
    own.last_nodes = {
        own.capture->graph->add({cudaGraphNodeTypeWaitEvent, own.last_nodes, {}, event->state})};
    return cudaSuccess;
  }
  if (event->state->is_captured) return wait_for_captured(own, *event->state);
  if (!event->state->operation) return cudaSuccess;
  if (own.capture) return failure(cudaErrorStreamCaptureIsolation);
  own.last = own.submit(std::array{own.last, event->state->operation});
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st{host_thread.device, std::make_shared<EventState>()};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::lock_guard lock{handles_mutex};
  const CUstream_st& own = resolve(stream);
  if (event->device != own.device) return failure(cudaErrorInvalidResourceHandle);
  *event->state =
      own.capture ? EventState{nullptr, true, own.capture, own.last_nodes} : EventState{own.last};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::lock_guard lock{handles_mutex};
  if (host_thread.forbids_unsafe_calls()) return failure(cudaErrorStreamCaptureUnsupported);
  if (event->state->is_captured) return failure(cudaErrorCapturedEvent);
  return Scheduler::get().is_done(event->state->operation) ? cudaSuccess : cudaErrorNotReady;
}
