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
    const Call& call = deferred.call();
    return {&call, call.is_transfer() ? &call.signature : &deferred.signature, deferred.core,
            deferred.kind == Deferred::Kind::device};
  }

  /// A communicator's collectives run in order, and so do its transfers of one peer, direction and
  /// tag. Receives from any source may take their messages from several peers at once.
  [[nodiscard]] bool is_ordered_with(const QueuedCall& other) const {
    return core == other.core && on_device == other.on_device && call->peer == other.call->peer &&
           call->sends == other.call->sends && signature->tag() == other.signature->tag() &&
           call->peer != any_source;
  }

  [[nodiscard, gnu::cold]] std::string to_string() const {
    return record_of(*call, *signature, on_device ? Activity::device : Activity::host, false)
        .to_string();
  }
};

/// One buffer of a call.
struct BufferUse {
  Extent memory;
  bool is_written;
  QueuedCall by;
};

/// Returns false if the group is short, and none of its calls writes what another uses.
inline bool may_overlap(const DeferredCalls& group) {
  // Beyond this, sorting the buffers is faster than comparing all pairs.
  constexpr int max_calls = 12;
  int calls = 0;
  for (const Deferred& first : group) {
    if (first.device && first.device->extra.read.bytes != 0) return true;
    for (const Deferred& second : group) {
      if (&second == &first) break;
      if (first.call().conflicts_with(second.call())) return true;
    }
    if (++calls > max_calls) return true;
  }
  return false;
}

/// `uses` is scratch space.
[[gnu::noinline]] inline MaybeError check_overlap(const DeferredCalls& group,
                                                  std::vector<BufferUse>& uses) {
  uses.clear();
  for (const Deferred& deferred : group) {
    const auto add = [&](const auto& buffers) {
      const QueuedCall by = QueuedCall::of(deferred);
      if (buffers.read.bytes != 0) uses.push_back({buffers.read, false, by});
      if (buffers.written.bytes != 0) uses.push_back({buffers.written, true, by});
    };
    add(deferred.call());
    if (deferred.device) add(deferred.device->extra);
  }
  std::ranges::sort(uses, {}, [](const BufferUse& use) { return use.memory.offset; });
  for (auto first = uses.begin(); first != uses.end(); ++first) {
    for (auto next = first + 1; next != uses.end() && overlap(first->memory, next->memory);
         ++next) {
      if (!first->is_written && !next->is_written) continue;
      if (first->by.is_ordered_with(next->by)) continue;
      return invalid_argument(
          "the buffers of two calls in a group overlap, and at least one is written: {}, and {}",
          first->by.to_string(), next->by.to_string());
    }
  }
  return {};
}

/// A list of pending buffers. Each has a cache line of its own, since threads use them at once.
struct alignas(cache_line) PendingBucket {
  [[nodiscard]] bool may_overlap(Extent memory) const {
    return memory.offset < end.load(std::memory_order_relaxed) &&
           begin.load(std::memory_order_relaxed) < memory.offset + memory.bytes;
  }

  TicketLock lock;
  /// All listed buffers lie between these, which are read without the lock. Relaxed is enough, here
  /// and in `PendingBuffers`: a thread that relies on a request has synchronised with its maker.
  std::atomic<std::uint64_t> begin{0};
  std::atomic<std::uint64_t> end{0};
  PendingBuffer* first = nullptr;
};

/// The buffers of the process's pending requests, in a hash table by address. Ranks that are
/// threads use different memory, and so rarely the same lock.
///
/// Each level of the table cuts the address space into cells of one size. A buffer is listed under
/// the smallest cell that holds all of it, so a search needs only the cells that it touches.
///
/// Each shared library may have its own table, so a user of one keeps a pointer to it.
class PendingBuffers {
 public:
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
      if (bucket->first == nullptr) bucket->end.store(0, std::memory_order_relaxed);
    }
  }

  /// Returns false if the memory is short, and no listed buffer is near it. It takes no lock.
  [[nodiscard, gnu::always_inline]] bool may_overlap(Extent memory) {
    std::uint64_t levels = levels_.load(std::memory_order_relaxed);
    for (; levels != 0 && memory.bytes != 0; levels &= levels - 1) {
      const int cell_bits = std::countr_zero(levels);
      const std::uint64_t cell = memory.offset >> cell_bits;
      if (cell != (memory.offset + memory.bytes - 1) >> cell_bits) return true;
      if (buckets_[index_of_cell(cell)].may_overlap(memory)) return true;
    }
    return false;
  }

  /// Returns an error if the call races with a pending request.
  [[gnu::noinline]] MaybeError check(const QueuedCall& call) {
    MaybeError error = std::nullopt;
    const auto refuses = [&](PendingBucket& bucket) {
      const std::lock_guard lock{bucket.lock};
      for (const PendingBuffer* buffer = bucket.first; buffer != nullptr; buffer = buffer->next) {
        const Deferred& other = *buffer->call;
        if (call.call->conflicts_with(other.host.call) && is_refused(call, other, error))
          return true;
      }
      return false;
    };
    if (!any_bucket(call.call->read, refuses)) any_bucket(call.call->written, refuses);
    return error;
  }

 private:
  static constexpr int bucket_bits = 8;
  /// The cells have 4 KiB on the first level, and 64 times as much on each further one.
  static constexpr int min_cell_bits = 12;
  static constexpr int level_bits = 6;

  static std::size_t index_of_cell(std::uint64_t cell) {
    return cell * 0x9e3779b97f4a7c15U >> (64 - bucket_bits);
  }

  void add(PendingBuffer& buffer, Extent memory) {
    const std::uint64_t differing = memory.offset ^ (memory.offset + memory.bytes - 1);
    int cell_bits = min_cell_bits;
    while (cell_bits < 64 - level_bits && differing >> cell_bits != 0) cell_bits += level_bits;
    const std::uint64_t level = std::uint64_t{1} << cell_bits;
    if ((levels_.load(std::memory_order_relaxed) & level) == 0)
      levels_.fetch_or(level, std::memory_order_relaxed);
    PendingBucket& bucket = buckets_[index_of_cell(memory.offset >> cell_bits)];
    const std::lock_guard lock{bucket.lock};
    buffer.bucket = &bucket;
    buffer.link = &bucket.first;
    buffer.next = std::exchange(bucket.first, &buffer);
    std::uint64_t begin = memory.offset;
    std::uint64_t end = memory.offset + memory.bytes;
    if (buffer.next != nullptr) {
      buffer.next->link = &buffer.next;
      begin = min(begin, bucket.begin.load(std::memory_order_relaxed));
      end = max(end, bucket.end.load(std::memory_order_relaxed));
    }
    bucket.begin.store(begin, std::memory_order_relaxed);
    bucket.end.store(end, std::memory_order_relaxed);
  }

  /// Returns whether `test` holds for a bucket that may list a buffer which overlaps the memory.
  template <class Test>
  bool any_bucket(Extent memory, const Test& test) {
    std::uint64_t levels = levels_.load(std::memory_order_relaxed);
    for (; levels != 0 && memory.bytes != 0; levels &= levels - 1) {
      const int cell_bits = std::countr_zero(levels);
      const std::uint64_t first = memory.offset >> cell_bits;
      const std::uint64_t cells = ((memory.offset + memory.bytes - 1) >> cell_bits) - first + 1;
      const bool visits_all = cells >= buckets_.size();
      for (std::uint64_t i = 0; i < min(cells, buckets_.size()); ++i) {
        PendingBucket& bucket = buckets_[visits_all ? i : index_of_cell(first + i)];
        if (bucket.may_overlap(memory) && test(bucket)) return true;
      }
      if (visits_all) break;
    }
    return false;
  }

  [[gnu::noinline]] static bool is_refused(const QueuedCall& call, const Deferred& other,
                                           MaybeError& error) {
    if (other.host.is_done() || call.is_ordered_with(QueuedCall::of(other))) return false;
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
