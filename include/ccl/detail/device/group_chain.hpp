#pragma once

#include "../cuda/runtime.hpp"
#include "interface.hpp"

namespace ccl::inline v1::detail {

/// The calls of a group that run one after the other: either a communicator's collectives or its
/// transfers. They are launched on one stream, which first waits for all of the calls' streams and
/// which those then wait for. If another chain has taken the user's stream, a side stream is used.
class GroupChain {
 public:
  explicit GroupChain(Stream side) : side_{side} {}

  std::vector<DeviceCall> tasks;

  [[nodiscard]] Stream stream() const { return stream_; }

  MaybeError fork(std::vector<Stream>& taken) {
    streams_.clear();
    for (const DeviceCall& task : tasks) {
      if (std::ranges::count(streams_, task.stream) == 0) streams_.push_back(task.stream);
    }
    if (tasks.empty()) return {};
    stream_ = streams_.front();
    if (std::ranges::count(taken, stream_) != 0) stream_ = side_;
    taken.push_back(stream_);
    std::erase(streams_, stream_);
    for (Stream other : streams_) {
      if (MaybeError error = wait_for_stream(stream_, other)) return error;
    }
    return {};
  }

  MaybeError join() {
    tasks.clear();
    for (Stream other : std::exchange(streams_, {})) {
      if (MaybeError error = wait_for_stream(other, stream_)) return error;
    }
    return {};
  }

 private:
  Stream stream_ = nullptr;
  /// The user's streams, except for `stream_`.
  std::vector<Stream> streams_;
  Stream side_;
};

}  // namespace ccl::inline v1::detail
