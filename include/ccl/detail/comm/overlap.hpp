#pragma once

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
    return {&deferred.call(), &deferred.signature, deferred.core,
            deferred.kind == Deferred::Kind::device};
  }

  /// A communicator's collectives run in order, and so do its transfers of one peer, direction and
  /// tag. Receives from any source may take their messages from several peers at once.
  [[nodiscard]] bool races_with(const QueuedCall& other) const {
    const bool ordered = core == other.core && on_device == other.on_device &&
                         call->peer == other.call->peer && call->sends == other.call->sends &&
                         signature->tag() == other.signature->tag() && call->peer != any_source;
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

/// A list of pending buffers. Each has a cache line of its own, since threads use them at once.
struct alignas(cache_line) PendingBucket {
  TicketLock lock;
  /// This is read without the lock. Relaxed is enough, here and in `PendingBuffers`: a thread that
  /// relies on a request has synchronised with the one that made it.
  std::atomic<bool> is_used{false};
  PendingBuffer* first = nullptr;
};

/// The buffers of the process's pending requests, in a hash table by address. Ranks that are
/// threads use different memory, and so rarely the same lock.
///
/// A buffer belongs to the first level whose cells are at least as long, and is listed under the
/// cell in which it begins. A search therefore needs to look back only one cell on each level.
///
/// Each shared library may have its own table, so a user of one keeps a pointer to it.
class PendingBuffers {
 public:
  /// It is never destroyed, since a request may outlive any static. A forked child has none of its
  /// parent's requests, and may find their locks held.
  static PendingBuffers& get() {
    static constinit PendingBuffers only;
    static ForkGuard guard;
    const auto no_fork = ForkWatch::get().hold();
    if (!std::exchange(guard, {}).original()) std::construct_at(&only);
    return only;
  }

  /// Returns false if no buffer has ever been listed.
  [[nodiscard]] bool is_used() const { return levels_.load(std::memory_order_relaxed) != 0; }

  /// Lists the buffers of a host call, which must not move until they are removed.
  void add(Deferred& deferred) {
    const Call& call = deferred.host.call;
    if (call.read.bytes != 0) add(deferred.buffers[0], call.read);
    if (call.written.bytes != 0) add(deferred.buffers[1], call.written);
  }

  static void remove(Deferred& deferred) {
    for (PendingBuffer& buffer : deferred.buffers) {
      PendingBucket* const bucket = std::exchange(buffer.bucket, nullptr);
      if (bucket == nullptr) continue;
      const std::lock_guard lock{bucket->lock};
      *buffer.link = buffer.next;
      if (buffer.next != nullptr) buffer.next->link = buffer.link;
      bucket->is_used.store(bucket->first != nullptr, std::memory_order_relaxed);
    }
  }

  /// Returns false, and sets `error`, if the call races with a pending request.
  [[gnu::noinline]] bool admits(const QueuedCall& call, MaybeError& error) {
    return (call.call->read.bytes == 0 || admits(call, call.call->read, error)) &&
           (call.call->written.bytes == 0 || admits(call, call.call->written, error));
  }

 private:
  static constexpr int bucket_bits = 8;
  /// The cells have 4 KiB on the first level, and 64 times as much on each further one.
  static constexpr int min_cell_bits = 12;
  static constexpr int level_bits = 6;

  PendingBucket& bucket_of(std::uint64_t cell) {
    return buckets_[cell * 0x9e3779b97f4a7c15U >> (64 - bucket_bits)];
  }

  void add(PendingBuffer& buffer, Extent memory) {
    int cell_bits = min_cell_bits;
    while ((memory.bytes - 1) >> cell_bits != 0) cell_bits += level_bits;
    const std::uint64_t level = std::uint64_t{1} << cell_bits;
    if ((levels_.load(std::memory_order_relaxed) & level) == 0)
      levels_.fetch_or(level, std::memory_order_relaxed);
    PendingBucket& bucket = bucket_of(memory.offset >> cell_bits);
    const std::lock_guard lock{bucket.lock};
    buffer.bucket = &bucket;
    buffer.link = &bucket.first;
    buffer.next = std::exchange(bucket.first, &buffer);
    if (buffer.next != nullptr) buffer.next->link = &buffer.next;
    bucket.is_used.store(true, std::memory_order_relaxed);
  }

  [[gnu::always_inline]] bool admits(const QueuedCall& call, Extent memory, MaybeError& error) {
    for (std::uint64_t levels = levels_.load(std::memory_order_relaxed); levels != 0;
         levels &= levels - 1) {
      const int cell_bits = std::countr_zero(levels);
      const std::uint64_t first = (memory.offset >> cell_bits) - 1;
      const std::uint64_t cells = ((memory.offset + memory.bytes - 1) >> cell_bits) - first + 1;
      if (cells >= buckets_.size()) return all_admit(call, error);
      for (std::uint64_t i = 0; i < cells; ++i) {
        if (!admits(bucket_of(first + i), call, error)) return false;
      }
    }
    return true;
  }

  [[gnu::noinline]] bool all_admit(const QueuedCall& call, MaybeError& error) {
    for (PendingBucket& bucket : buckets_) {
      if (!admits(bucket, call, error)) return false;
    }
    return true;
  }

  static bool admits(PendingBucket& bucket, const QueuedCall& call, MaybeError& error) {
    if (!bucket.is_used.load(std::memory_order_relaxed)) return true;
    const std::lock_guard lock{bucket.lock};
    for (const PendingBuffer* buffer = bucket.first; buffer != nullptr; buffer = buffer->next) {
      const Deferred& other = *buffer->call;
      if (!call.call->conflicts_with(other.host.call) || other.host.is_done()) continue;
      if (is_refused(call, other, error)) return false;
    }
    return true;
  }

  [[gnu::noinline]] static bool is_refused(const QueuedCall& call, const Deferred& other,
                                           MaybeError& error) {
    if (!call.races_with(QueuedCall::of(other))) return false;
    error = invalid_argument(
        "{}: a buffer overlaps one of the pending request for {}, and at least one is written",
        name_of(call.call->signature.collective), QueuedCall::of(other).to_string());
    return true;
  }

  /// The cell size of each level that has ever been used, as a set of bits.
  std::atomic<std::uint64_t> levels_{0};
  std::array<PendingBucket, 1 << bucket_bits> buckets_{};
};

}  // namespace ccl::inline v1::detail
