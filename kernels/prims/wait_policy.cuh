#pragma once

#include <ccl/detail/device/layout.hpp>

#include "memory.cuh"

// How a wait ends when the peer does not answer. A kernel never traps, since that would take the
// user's CUDA context with it: it reports to the host and returns.
namespace ccl::inline v1::detail::kernels {

/// What a block knows of its call, for reports. It lives in shared memory.
struct Task {
  DeviceCommExtras* extras;
  Signature signature;
};

/// A signature as it travels. The functions here work on words, since every register that they need
/// is one that a kernel has to spill around its waits.
struct SignatureWords {
  Word words[3];
};

/// `other` is the header of the peer's message, or null.
__device__ __forceinline__ void report(const Task& task, FaultKind kind, int peer,
                                       SignatureWords own, const std::byte* other) {
  if (atomicCAS(&task.extras->fault_claim, 0U, 1U) != 0U) return;
  StatusBlock& status_block = *task.extras->status_block;
  memcpy(&status_block.fault.own, &own, sizeof own);
#pragma unroll 1
  for (int i = 0; other != nullptr && i < 3; ++i)
    store_relaxed(reinterpret_cast<Word*>(&status_block.fault.other) + i,
                  load_line(other, i).word());
  status_block.fault.peer = peer;
  fence();
  store_relaxed(reinterpret_cast<std::uint32_t*>(&status_block.fault.kind),
                static_cast<std::uint32_t>(kind));
  // Blocks that stop without a report of their own must not finish before the host can see this
  // one.
  fence();
  store_relaxed(&status_block.stop, 1);
}

__device__ __forceinline__ void report(const Task& task, FaultKind kind, int peer,
                                       const std::byte* other = nullptr) {
  report(task, kind, peer, same_bits<SignatureWords>(task.signature), other);
}

/// Only the first block takes part in every collective, so only its numbers are the calls'.
__device__ __forceinline__ bool knows_number(const Signature& call) {
  return blockIdx.x == 0 && call.collective != Collective::transfer;
}

/// A rank that disagrees may wait for one peer while another's message lies unread. Once graphs
/// are replayed, no host knows what a rank that has finished did in this call.
__device__ __noinline__ inline void check_unread_headers(const Task& task) {
  const DeviceCommExtras& extras = *task.extras;
#pragma unroll 1
  for (int peer = 0; peer < extras.size; ++peer) {
    const Queue& queue = extras.queues[peer];
    if (queue.inbox == nullptr) continue;
    const std::uint32_t count = load_relaxed(&queue.received);
    const std::byte* const lines = queue.inbox + count % queue_slots * extras.ll_slot_bytes;
    bool same_number = true;
    bool differs = false;
#pragma unroll 1
    for (int i = 0; i < 3; ++i) {
      const Line line = load_line(lines, i);
      const Word difference = line.word() ^ reinterpret_cast<const Word*>(&task.signature)[i];
      // The second word starts with the call's number. In all_to_all_v the counts may differ.
      same_number &=
          line.has(flag_of(count)) && (i != 1 || static_cast<std::uint32_t>(difference) == 0);
      differs |=
          difference != 0 && (i != 0 || task.signature.collective != Collective::all_to_all_v);
    }
    if (same_number && differs) return report(task, FaultKind::mismatch, peer, lines);
  }
}

/// The host decides who is at fault and when the wait is too long.
__device__ __forceinline__ void give_notice(const Task& task, int peer, std::uint64_t waited,
                                            std::uint64_t now) {
  constexpr unsigned long long taken = ~0ULL;
  const Signature& call = task.signature;
  const int kind = knows_number(call) ? 0 : (call.collective != Collective::transfer ? 1 : 2);
  unsigned long long* const due = &task.extras->notices_due[kind];
  const unsigned long long seen = load_relaxed(reinterpret_cast<const std::uint64_t*>(due));
  // A time too far ahead means that the clock was set back.
  const bool is_due = now >= seen || seen - now > notice_interval_ns;
  if (seen == taken || !is_due || atomicCAS(due, seen, taken) != seen) return;
  fence();
  StallReport& notice = task.extras->status_block->notices[kind];
  const std::uint64_t version = load_relaxed(&notice.version);
  store_relaxed(&notice.version, version + 1);
  fence();
#pragma unroll 1
  for (int i = 0; i < 3; ++i) {
    store_relaxed(&notice.signature[i], reinterpret_cast<const std::uint64_t*>(&call)[i]);
  }
  store_relaxed(&notice.waited_ns, waited);
  store_relaxed(&notice.peer, static_cast<std::uint64_t>(peer));
  fence();
  store_relaxed(&notice.version, version + 2);
  fence();
  atomicExch(due, nanoseconds() + notice_interval_ns);
  if (knows_number(call)) check_unread_headers(task);
}

/// Returns when the wait began, which the next call is given, or 0 if it must end.
__device__ __noinline__ inline std::uint64_t look_up(const Task& task, int peer,
                                                     std::uint64_t since) {
  const StatusBlock& status_block = *task.extras->status_block;
  if (load_relaxed(&status_block.stop) != 0) return 0;
  const Signature& call = task.signature;
  const std::uint64_t departure = load_relaxed(&status_block.departure);
  if (departure != 0 && knows_number(call) &&
      static_cast<std::int32_t>(static_cast<std::uint32_t>(departure) - call.sequence) < 0) {
    report(task, FaultKind::departure, static_cast<int>(departure >> 32) - 1);
    return 0;
  }
  const std::uint64_t now = nanoseconds();
  if (since == 0 || now < since) return now;
  if (now - since >= notice_interval_ns) give_notice(task, peer, now - since, now);
  return since;
}

/// Paces one wait.
class WaitPolicy {
 public:
  /// Call it once for each poll.
  __device__ __forceinline__ bool is_exhausted(const Task& task, int peer) {
    if (++polls_ % polls_between_looks != 0) return false;
    since_ = look_up(task, peer, since_);
    return since_ == 0;
  }

 private:
  /// About a millisecond: a look crosses the bus to the host.
  static constexpr std::uint32_t polls_between_looks = 2048;

  std::uint32_t polls_ = 0;
  std::uint64_t since_ = 0;
};

}  // namespace ccl::inline v1::detail::kernels
