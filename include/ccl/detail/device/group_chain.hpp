#pragma once

#include <algorithm>
#include <vector>

#include "interface.hpp"
#include "stream_order.hpp"

namespace ccl::inline v1::detail {

/// The calls of a group that run one after the other: a communicator's collectives, or its
/// transfers. They are launched on one stream, which waits for all of theirs and is waited for by
/// all. That is a stream of the chain's own if another chain has taken the user's.
class GroupChain {
 public:
  explicit GroupChain(Stream side) : side_{side} {}

  std::vector<DeviceJob> jobs;

  [[nodiscard]] Stream stream() const { return stream_; }

  MaybeError fork(std::vector<Stream>& taken) {
    streams_.clear();
    for (const DeviceJob& job : jobs) {
      if (!contains(streams_, job.stream)) streams_.push_back(job.stream);
    }
    if (jobs.empty()) return {};
    stream_ = streams_.front();
    if (contains(taken, stream_)) stream_ = side_;
    taken.push_back(stream_);
    std::erase(streams_, stream_);
    for (Stream other : streams_) {
      if (MaybeError error = follow(stream_, other)) return error;
    }
    return {};
  }

  MaybeError join() {
    jobs.clear();
    for (Stream other : std::exchange(streams_, {})) {
      if (MaybeError error = follow(other, stream_)) return error;
    }
    return {};
  }

 private:
  static bool contains(const std::vector<Stream>& streams, Stream stream) {
    return std::find(streams.begin(), streams.end(), stream) != streams.end();
  }

  Stream stream_ = nullptr;
  /// The user's streams, but for `stream_`.
  std::vector<Stream> streams_;
  Stream side_;
};

}  // namespace ccl::inline v1::detail
