#pragma once

#include <pthread.h>

#include <algorithm>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "../util/lists.hpp"
#include "capture.hpp"

namespace ccl::inline v1::detail {

/// Kernels that use the same queues must run in the order of their calls and replays, whatever
/// their streams. A line is such a set of queues.
///
/// The host does not see replays. So a line that has been captured has a serial event, which each
/// graph waits for before its first call and records after its last, as does each plain call.
class StreamOrder {
 public:
  /// Without `mixing`, the program orders its replays itself, and graphs hold only kernels.
  StreamOrder(int lines, bool mixing)
      : mixing_{mixing},
        serial_(static_cast<std::size_t>(lines)),
        inherited_(static_cast<std::size_t>(lines)),
        plain_(static_cast<std::size_t>(lines)) {}

  /// Before a launch.
  MaybeError enter(std::span<const int> lines, cudaStream_t stream, const Capture& capture) {
    for (const int line : lines) {
      const Mark* const mark = item(latest(capture), line).mark.get();
      cudaError_t status = cudaSuccess;
      if (capture.id == 0 && item(serial_, line)) {
        status = cudaStreamWaitEvent(stream, item(serial_, line).get(), 0);
      } else if (mark != nullptr && !mark->is_on(stream)) {
        status = cudaStreamWaitEvent(stream, mark->event.get(), 0);
      } else if (mark == nullptr && capture.id != 0 && mixing_) {
        if (MaybeError error = make_serial(line)) return error;
        status = cudaStreamWaitEvent(stream, item(serial_, line).get(), cudaEventWaitExternal);
      }
      if (status == cudaSuccess && item(inherited_, line))
        status = await_inherited(line, stream, capture);
      if (MaybeError error = cuda_failure(status, "order two streams")) return error;
    }
    return {};
  }

  /// After it.
  MaybeError leave(std::span<const int> lines, cudaStream_t stream, const Capture& capture) {
    std::vector<Latest>& last = latest(capture);
    for (const int line : lines) item(last, line).mark.reset();
    std::shared_ptr<Mark> mark;
    for (const int line : lines) {
      if (item(serial_, line)) {
        if (MaybeError error = record_serial(line, stream, capture)) return error;
        if (capture.id == 0) continue;
      }
      if (MaybeError error = mark ? MaybeError{} : record_mark(mark, stream, capture)) return error;
      item(last, line).mark = mark;
    }
    return {};
  }

  /// Whether every kernel that was launched has ended; without `mixing`, but for replays.
  [[nodiscard]] bool is_idle() const {
    const auto is_done = [](const OwnedEvent& event) {
      return !event || cudaEventQuery(event.get()) != cudaErrorNotReady;
    };
    return std::ranges::all_of(serial_, is_done) &&
           std::ranges::all_of(
               marks_, [&](const auto& mark) { return mark->captured || is_done(mark->event); });
  }

 private:
  struct Mark {
    OwnedEvent event;
    cudaStream_t stream = nullptr;
    pthread_t thread{};
    bool captured = false;

    /// A default stream's handle can mean another stream in each thread.
    [[nodiscard]] bool is_on(cudaStream_t other) const {
      return stream == other && ::pthread_equal(thread, ::pthread_self()) != 0;
    }
  };

  /// A line's latest call, among the plain ones or in one capture.
  struct Latest {
    std::shared_ptr<Mark> mark;
    /// The node that records the serial event, and the kernel that it follows.
    cudaGraphNode_t record = nullptr;
    cudaGraphNode_t kernel = nullptr;
  };

  struct Captured {
    unsigned long long id;
    std::vector<Latest> lines;
  };

  /// CUDA does not tell when a capture has ended, so those that were used longest ago are dropped.
  static constexpr std::size_t max_open_captures = 16;

  std::vector<Latest>& latest(const Capture& capture) {
    if (capture.id == 0) return plain_;
    const auto known = std::ranges::find(captures_, capture.id, &Captured::id);
    if (known != captures_.end()) {
      captures_.splice(captures_.begin(), captures_, known);
    } else {
      captures_.push_front({capture.id, std::vector<Latest>(plain_.size())});
      if (captures_.size() > max_open_captures) captures_.pop_back();
    }
    return captures_.front().lines;
  }

  /// It takes over the event of the line's latest plain call, unless other lines share that.
  MaybeError make_serial(int line) {
    if (item(serial_, line)) return {};
    std::shared_ptr<Mark> mark = std::move(item(plain_, line).mark);
    if (mark.use_count() == 2) {
      item(serial_, line) = std::move(mark->event);
      std::erase(marks_, mark);
      return {};
    }
    item(inherited_, line) = std::move(mark);
    const RelaxedCapture relaxed;
    Result<OwnedEvent> event = create_event();
    if (!event) return event.error();
    item(serial_, line) = std::move(*event);
    return {};
  }

  [[nodiscard]] cudaError_t await_inherited(int line, cudaStream_t stream,
                                            const Capture& capture) const {
    const RelaxedCapture relaxed;
    cudaEvent_t event = item(inherited_, line)->event.get();
    if (cudaEventQuery(event) != cudaErrorNotReady) return cudaSuccess;
    return cudaStreamWaitEvent(stream, event, capture.id != 0 ? cudaEventWaitExternal : 0);
  }

  /// A graph has one such node for a line, which moves behind each new call. The stream does not
  /// wait for it.
  MaybeError record_serial(int line, cudaStream_t stream, const Capture& capture) {
    cudaEvent_t event = item(serial_, line).get();
    if (capture.id == 0) return cuda_failure(cudaEventRecord(event, stream), "record an event");
    const Result<Capture> now = Capture::of(stream);
    if (!now) return now.error();
    Latest& last = item(latest(capture), line);
    cudaError_t status = cudaSuccess;
    if (last.record == nullptr)
      status = cudaGraphAddEventRecordNode(&last.record, capture.graph, nullptr, 0, event);
    if (status == cudaSuccess)
      status = capture.move_edge(last.record, std::exchange(last.kernel, now->tail), now->tail);
    return cuda_failure(status, "record an event in a graph");
  }

  MaybeError record_mark(std::shared_ptr<Mark>& mark, cudaStream_t stream, const Capture& capture) {
    auto spare =
        std::ranges::find_if(marks_, [](const auto& each) { return each.use_count() == 1; });
    if (spare == marks_.end()) {
      Result<OwnedEvent> event = create_event();
      if (!event) return event.error();
      spare = marks_.insert(spare, std::make_shared<Mark>(Mark{std::move(*event)}));
    }
    mark = *spare;
    mark->stream = stream;
    mark->thread = ::pthread_self();
    mark->captured = capture.id != 0;
    return cuda_failure(cudaEventRecord(mark->event.get(), stream), "record an event");
  }

  bool mixing_;
  std::vector<OwnedEvent> serial_;
  /// The last plain call before a line's first capture, if other lines shared it. A graph may refer
  /// to it, so it is never used again.
  std::vector<std::shared_ptr<Mark>> inherited_;
  std::vector<std::shared_ptr<Mark>> marks_;
  std::vector<Latest> plain_;
  std::list<Captured> captures_;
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
