#pragma once

#include <pthread.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <span>
#include <vector>

#include "../util/function.hpp"
#include "../util/lists.hpp"
#include "capture.hpp"

namespace ccl::inline v1::detail {

/// Makes the kernels of a queue set run in the order of their calls and replays, whatever their
/// streams.
///
/// The host does not see replays. So a queue set that has been captured gets a serial event. Each
/// graph waits for it before its first call and records it after its last, and so does each plain
/// call.
class StreamOrder {
 public:
  /// Without `mixing`, the program orders its replays itself, and graphs hold only kernels.
  StreamOrder(int sets, bool mixing)
      : mixing_{mixing},
        serial_(static_cast<std::size_t>(sets)),
        inherited_(static_cast<std::size_t>(sets)),
        plain_(static_cast<std::size_t>(sets)) {
    const std::lock_guard lock{all().mutex};
    all().orders.push_back(this);
  }
  StreamOrder(const StreamOrder&) = delete;
  StreamOrder& operator=(const StreamOrder&) = delete;
  ~StreamOrder() {
    const std::lock_guard lock{all().mutex};
    std::erase(all().orders, this);
  }

  /// A call holds the lock from before it looks at the windows until after its launch.
  [[nodiscard]] std::unique_lock<std::mutex> lock() const { return std::unique_lock{mutex_}; }
  /// A launch can block, so other threads do not wait for it.
  [[nodiscard]] std::unique_lock<std::mutex> try_lock() const { return {mutex_, std::try_to_lock}; }

  /// Runs `body` if no communicator of the process has a kernel pending, and lets none launch one
  /// meanwhile.
  [[gnu::cold]] static void if_all_idle(const Function<void()>& body) {
    const std::lock_guard list_lock{all().mutex};
    std::list<std::unique_lock<std::mutex>> locks;
    for (const StreamOrder* order : all().orders) {
      if (!locks.emplace_back(order->try_lock()) || !order->is_idle()) return;
    }
    body();
  }

  MaybeError before_launch(std::span<const int> sets, cudaStream_t stream, const Capture& capture) {
    for (const int set : sets) {
      const LaunchEvent* const launch = item(latest(capture), set).launch.get();
      cudaError_t status = cudaSuccess;
      if (capture.id == 0 && item(serial_, set)) {
        status = cudaStreamWaitEvent(stream, item(serial_, set).get(), 0);
      } else if (launch != nullptr && !launch->is_on(stream)) {
        status = cudaStreamWaitEvent(stream, launch->event.get(), 0);
      } else if (launch == nullptr && capture.id != 0 && mixing_) {
        if (MaybeError error = make_serial(set)) return error;
        status = cudaStreamWaitEvent(stream, item(serial_, set).get(), cudaEventWaitExternal);
      }
      if (status == cudaSuccess && item(inherited_, set))
        status = await_inherited(set, stream, capture);
      if (MaybeError error = cuda_failure(status, "order two streams")) return error;
    }
    return {};
  }

  MaybeError after_launch(std::span<const int> sets, cudaStream_t stream, const Capture& capture) {
    std::vector<Latest>& last = latest(capture);
    for (const int set : sets) item(last, set).launch.reset();
    std::shared_ptr<LaunchEvent> launch;
    for (const int set : sets) {
      if (item(serial_, set)) {
        if (MaybeError error = record_serial(set, stream, capture)) return error;
        if (capture.id == 0) continue;
      }
      if (MaybeError error = launch ? MaybeError{} : record_launch(launch, stream, capture))
        return error;
      item(last, set).launch = launch;
    }
    return {};
  }

  /// Returns whether every kernel that was launched has ended. Without `mixing`, replays are not
  /// counted. A thread that is not in a call of the communicator must hold the lock.
  [[nodiscard]] bool is_idle() const {
    const auto is_done = [](const OwnedEvent& event) {
      return !event || cudaEventQuery(event.get()) != cudaErrorNotReady;
    };
    return std::ranges::all_of(serial_, is_done) &&
           std::ranges::all_of(launches_, [&](const auto& launch) {
             return launch->captured || is_done(launch->event);
           });
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::vector<const StreamOrder*> orders;
  };

  /// It is never destroyed, since a communicator may outlive any static.
  static Registry& all() {
    static Registry& instance = *new Registry;
    return instance;
  }

  /// An event that was recorded after a launch.
  struct LaunchEvent {
    OwnedEvent event;
    cudaStream_t stream = nullptr;
    pthread_t thread{};
    bool captured = false;

    /// A default stream's handle can mean another stream in each thread.
    [[nodiscard]] bool is_on(cudaStream_t other) const {
      return stream == other && ::pthread_equal(thread, ::pthread_self()) != 0;
    }
  };

  /// A queue set's latest call, either among the plain ones or in one capture.
  struct Latest {
    std::shared_ptr<LaunchEvent> launch;
    /// The node that records the serial event, and the kernel that it depends on.
    cudaGraphNode_t record = nullptr;
    cudaGraphNode_t kernel = nullptr;
  };

  struct Captured {
    unsigned long long id;
    std::vector<Latest> sets;
  };

  /// CUDA does not report the end of a capture, so the least recently used ones are dropped.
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
    return captures_.front().sets;
  }

  /// Creates the serial event. It reuses the event of the set's latest plain call, unless other
  /// sets share that event.
  MaybeError make_serial(int set) {
    if (item(serial_, set)) return {};
    std::shared_ptr<LaunchEvent> launch = std::move(item(plain_, set).launch);
    if (launch.use_count() == 2) {
      item(serial_, set) = std::move(launch->event);
      std::erase(launches_, launch);
      return {};
    }
    item(inherited_, set) = std::move(launch);
    const RelaxedCapture relaxed;
    Result<OwnedEvent> event = create_event();
    if (!event) return event.error();
    item(serial_, set) = std::move(*event);
    return {};
  }

  [[nodiscard]] cudaError_t await_inherited(int set, cudaStream_t stream,
                                            const Capture& capture) const {
    const RelaxedCapture relaxed;
    cudaEvent_t event = item(inherited_, set)->event.get();
    if (cudaEventQuery(event) != cudaErrorNotReady) return cudaSuccess;
    return cudaStreamWaitEvent(stream, event, capture.id != 0 ? cudaEventWaitExternal : 0);
  }

  /// A graph has one record node for each queue set, which is moved behind each new call. The
  /// stream does not wait for that node.
  MaybeError record_serial(int set, cudaStream_t stream, const Capture& capture) {
    cudaEvent_t event = item(serial_, set).get();
    if (capture.id == 0) return cuda_failure(cudaEventRecord(event, stream), "record an event");
    const Result<Capture> now = Capture::of(stream);
    if (!now) return now.error();
    Latest& last = item(latest(capture), set);
    cudaError_t status = cudaSuccess;
    if (last.record == nullptr)
      status = cudaGraphAddEventRecordNode(&last.record, capture.graph, nullptr, 0, event);
    if (status == cudaSuccess)
      status = capture.move_edge(last.record, std::exchange(last.kernel, now->tail), now->tail);
    return cuda_failure(status, "record an event in a graph");
  }

  MaybeError record_launch(std::shared_ptr<LaunchEvent>& launch, cudaStream_t stream,
                           const Capture& capture) {
    auto unused =
        std::ranges::find_if(launches_, [](const auto& each) { return each.use_count() == 1; });
    if (unused == launches_.end()) {
      Result<OwnedEvent> event = create_event();
      if (!event) return event.error();
      unused =
          launches_.insert(unused, std::make_shared<LaunchEvent>(LaunchEvent{std::move(*event)}));
    }
    launch = *unused;
    launch->stream = stream;
    launch->thread = ::pthread_self();
    launch->captured = capture.id != 0;
    return cuda_failure(cudaEventRecord(launch->event.get(), stream), "record an event");
  }

  mutable std::mutex mutex_;
  bool mixing_;
  std::vector<OwnedEvent> serial_;
  /// The event of the last plain call before a set's first capture, if other sets shared it. A
  /// graph may refer to it, so it is never recorded again.
  std::vector<std::shared_ptr<LaunchEvent>> inherited_;
  std::vector<std::shared_ptr<LaunchEvent>> launches_;
  std::vector<Latest> plain_;
  std::list<Captured> captures_;
};

}  // namespace ccl::inline v1::detail
