#pragma once

#include <pthread.h>

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "../cuda/runtime.hpp"

namespace ccl::inline v1::detail {

struct Capture {
  /// 0 if the stream is not being captured.
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;

  static Result<Capture> of(cudaStream_t stream) {
    Capture capture;
    cudaStreamCaptureStatus state = cudaStreamCaptureStatusNone;
    const cudaError_t status =
        cudaStreamGetCaptureInfo(stream, &state, &capture.id, &capture.graph);
    if (MaybeError error = cuda_failure(status, "use the stream")) return *error;
    return state == cudaStreamCaptureStatusActive ? capture : Capture{};
  }
};

/// Kernels that use the same queues must run in the order of their calls, whatever their streams.
/// A line is such a set of queues. Calls in one capture are ordered among themselves; replays are
/// ordered by the stream in which the user launches them.
class StreamOrder {
 public:
  explicit StreamOrder(int lines) : last_(2 * static_cast<std::size_t>(lines)) {}

  /// Before a launch.
  MaybeError enter(std::span<const int> lines, cudaStream_t stream, const Capture& capture) {
    for (const int line : lines) {
      const Mark* mark = last(line, capture).get();
      if (mark == nullptr || mark->capture != capture.id) continue;
      // A default stream's handle can mean another stream in each thread.
      if (mark->stream == stream && ::pthread_equal(mark->thread, ::pthread_self()) != 0) continue;
      const cudaError_t status = cudaStreamWaitEvent(stream, mark->event.get(), 0);
      if (MaybeError error = cuda_failure(status, "order two streams")) return error;
    }
    return {};
  }

  /// After it.
  MaybeError leave(std::span<const int> lines, cudaStream_t stream, const Capture& capture) {
    for (const int line : lines) last(line, capture).reset();
    auto spare = std::find_if(marks_.begin(), marks_.end(),
                              [](const auto& mark) { return mark.use_count() == 1; });
    if (spare == marks_.end()) {
      Result<OwnedEvent> event = create_event();
      if (!event) return event.error();
      spare = marks_.insert(spare, std::make_shared<Mark>(Mark{std::move(*event)}));
    }
    Mark& mark = **spare;
    mark.stream = stream;
    mark.thread = ::pthread_self();
    mark.capture = capture.id;
    for (const int line : lines) last(line, capture) = *spare;
    return cuda_failure(cudaEventRecord(mark.event.get(), stream), "record an event");
  }

  /// Whether every kernel that was launched outside a capture has ended.
  [[nodiscard]] bool is_idle() const {
    return std::none_of(marks_.begin(), marks_.end(), [](const auto& mark) {
      return mark->capture == 0 && cudaEventQuery(mark->event.get()) == cudaErrorNotReady;
    });
  }

 private:
  struct Mark {
    OwnedEvent event;
    cudaStream_t stream = nullptr;
    pthread_t thread{};
    unsigned long long capture = 0;
  };

  std::shared_ptr<Mark>& last(int line, const Capture& capture) {
    return last_[2 * static_cast<std::size_t>(line) + (capture.id != 0 ? 1 : 0)];
  }

  std::vector<std::shared_ptr<Mark>> marks_;
  std::vector<std::shared_ptr<Mark>> last_;
};

/// Makes `follower` wait for what `leader` holds now.
inline MaybeError follow(cudaStream_t follower, cudaStream_t leader) {
  const Result<OwnedEvent> event = create_event();
  if (!event) return event.error();
  cudaError_t status = cudaEventRecord(event->get(), leader);
  if (status == cudaSuccess) status = cudaStreamWaitEvent(follower, event->get(), 0);
  return cuda_failure(status, "order two streams");
}

}  // namespace ccl::inline v1::detail
