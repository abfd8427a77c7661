#pragma once

#include <map>

#include "deferred.hpp"

// Refuses calls that may run at the same time, if one writes memory that the other uses.
namespace ccl::inline v1::detail {

/// A call, with what decides whether it is ordered against another.
struct QueuedCall {
  const Call* call;
  const Signature* signature;
  const Core* core;
  bool on_device;

  static QueuedCall of(const Deferred& deferred) {
    return {&deferred.call(), &deferred.signature, &deferred.core(),
            deferred.kind == Deferred::Kind::device};
  }

  /// A communicator's collectives run in order, and so do its transfers of one peer and direction.
  [[nodiscard]] bool races_with(const QueuedCall& other) const {
    const bool ordered = core == other.core && on_device == other.on_device &&
                         call->peer == other.call->peer && call->sends == other.call->sends;
    return !ordered && call->conflicts_with(*other.call);
  }

  [[nodiscard, gnu::cold]] std::string to_string() const {
    return record_of(*call, *signature, on_device ? Activity::device : Activity::host, false)
        .to_string();
  }
};

/// One buffer of a call.
struct BufferUse {
  Extent memory;
  QueuedCall by;
};

/// `uses` is scratch space.
inline MaybeError check_overlap(const DeferredCalls& group, std::vector<BufferUse>& uses) {
  uses.clear();
  for (const Deferred& deferred : group) {
    for (const Extent memory : {deferred.call().read, deferred.call().written}) {
      if (memory.bytes != 0) uses.push_back({memory, QueuedCall::of(deferred)});
    }
  }
  std::ranges::sort(uses, {}, [](const BufferUse& use) { return use.memory.offset; });
  for (auto first = uses.begin(); first != uses.end(); ++first) {
    for (auto next = first + 1; next != uses.end() && overlap(first->memory, next->memory);
         ++next) {
      if (!first->by.races_with(next->by)) continue;
      return invalid_argument(
          "the buffers of two calls in a group overlap, and at least one is written: {}, and {}",
          first->by.to_string(), next->by.to_string());
    }
  }
  return {};
}

/// The buffers of the process's pending requests. Each shared library may have its own list, so a
/// user of one keeps a pointer to it.
class PendingBuffers {
 public:
  /// It is never destroyed, since a request may outlive any static.
  static PendingBuffers& get() {
    static PendingBuffers& only = *new PendingBuffers;
    return only;
  }

  /// Relaxed is enough: a thread that relies on a request has synchronised with the one that made
  /// it.
  [[nodiscard]] bool any() const { return has_any_.load(std::memory_order_relaxed); }

  /// Call this before the call is started. `deferred` must not move until it is removed.
  void add(Deferred& deferred) {
    const auto lock = lock_list();
    deferred.listed_in = this;
    for (const Extent memory : {deferred.host.call.read, deferred.host.call.written}) {
      if (memory.bytes != 0)
        uses_.emplace(key_of(memory), Use{QueuedCall::of(deferred), &deferred.finished});
    }
    has_any_.store(!uses_.empty(), std::memory_order_relaxed);
  }

  void remove(const Deferred& deferred) {
    const auto lock = lock_list();
    for (const Extent memory : {deferred.host.call.read, deferred.host.call.written}) {
      auto [use, end] = uses_.equal_range(key_of(memory));
      while (use != end && use->second.finished != &deferred.finished) ++use;
      if (use != end) uses_.erase(use);
    }
    has_any_.store(!uses_.empty(), std::memory_order_relaxed);
  }

  [[gnu::noinline]] MaybeError check(const QueuedCall& call) {
    const auto lock = lock_list();
    for (auto first = uses_.begin(); first != uses_.end();) {
      const std::uint64_t longest = first->first.first;
      for (const Extent memory : {call.call->read, call.call->written}) {
        const Key end{longest, memory.offset + memory.bytes};
        auto use = uses_.lower_bound({longest, memory.offset - std::min(memory.offset, longest)});
        for (; use != uses_.end() && use->first < end; ++use) {
          const auto& [other, finished] = use->second;
          if (finished->is_open() || !call.races_with(other)) continue;
          return invalid_argument(
              "{}: a buffer overlaps one of the pending request for {}, and at least one is "
              "written",
              name_of(call.call->signature.collective), other.to_string());
        }
      }
      first = uses_.lower_bound({longest + 1, 0});
    }
    return {};
  }

 private:
  /// A buffer's length rounded up to a power of two, and its address. A search among buffers of one
  /// such length needs to look back only that far.
  using Key = std::pair<std::uint64_t, std::uint64_t>;

  static Key key_of(Extent memory) { return {std::bit_ceil(memory.bytes), memory.offset}; }
  struct Use {
    QueuedCall by;
    const Latch* finished;
  };

  /// A forked child has none of its parent's requests.
  std::unique_lock<std::mutex> lock_list() {
    auto lock = watch_.hold();
    if (!guard_.original()) uses_.clear();
    guard_ = {};
    return lock;
  }

  std::atomic<bool> has_any_{false};

  ForkWatch& watch_ = ForkWatch::get();
  ForkGuard guard_;
  std::multimap<Key, Use> uses_;
};

}  // namespace ccl::inline v1::detail
