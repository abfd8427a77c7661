#pragma once

#include <list>
#include <mutex>

#include "../../bytes.hpp"

namespace ccl::inline v1::detail {

/// The latest routes that a node's leader has found. Reading the topology takes far longer than
/// all the rest of a split. Any thread may use this object.
class RouteCache {
 public:
  /// Returns nothing if the inputs are not known.
  [[nodiscard, gnu::cold]] Bytes find(const Bytes& inputs) {
    const std::lock_guard lock{mutex_};
    for (const Entry& entry : entries_) {
      if (entry.inputs == inputs) return entry.routes;
    }
    return {};
  }

  [[gnu::cold]] void add(const Bytes& inputs, const Bytes& routes) {
    const std::lock_guard lock{mutex_};
    if (entries_.size() == max_entries) entries_.pop_front();
    entries_.push_back({inputs, routes});
  }

 private:
  struct Entry {
    Bytes inputs;
    Bytes routes;
  };

  static constexpr std::size_t max_entries = 16;

  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace ccl::inline v1::detail
