#pragma once

#include <ccl/detail/device/layout.hpp>
#include <ccl/detail/util/has_status.hpp>

#include "memory.cuh"

// How a wait ends when the peer does not answer. A kernel never traps, since that would take the
// user's CUDA context with it: it reports to the host and returns.
namespace ccl::inline v1::detail::kernels {

/// A signature as it is sent. The functions here work on words, since a kernel has to spill every
/// register that they need around its waits.
struct SignatureWords {
  Word words[signature_words];
};

/// What a wait needs to know of its call in order to report. It lives in shared memory.
struct WaitContext {
  DeviceCommExtras* extras;
  Signature signature;

  CCL_DEVICE const SignatureWords& sent() const {
    return reinterpret_cast<const SignatureWords&>(signature);
  }
};

/// Reports a fault in the call `own` to the host, unless another thread has reported one. `other`
/// is the peer's header, or null.
__device__ __noinline__ inline void report(const WaitContext& context, FaultKind kind, int peer,
                                           SignatureWords own, const std::byte* other = nullptr) {
  if (atomicCAS(&context.extras->fault_claim, 0U, 1U) != 0U) return;
  Fault& fault = context.extras->status_block->fault;
  memcpy(&fault.own, &own, sizeof own);
#pragma unroll 1
  for (int i = 0; other != nullptr && i < signature_words; ++i)
    store_relaxed(reinterpret_cast<Word*>(&fault.other) + i, load_line(other, i).word());
  fault.peer = peer;
  fence();
  store_relaxed(reinterpret_cast<std::uint32_t*>(&fault.kind), static_cast<std::uint32_t>(kind));
  // Other blocks end without a report when they see `stop`, so the host must see this one first.
  fence();
  store_relaxed(&context.extras->status_block->stop, 1);
}

/// Only the first block takes part in every collective, so only its count is the call's number.
CCL_DEVICE bool has_call_number(const Signature& call) {
  return blockIdx.x == 0 && call.collective != Collective::transfer;
}

/// Looks for a mismatch in the messages that have not been read. A rank in the wrong call may wait
/// for one peer while another peer's message is there. The host cannot find that out: once graphs
/// are replayed, it does not know which call a finished rank has made.
__device__ __noinline__ inline void check_unread_headers(const WaitContext& context) {
  const DeviceCommExtras& extras = *context.extras;
#pragma unroll 1
  for (int peer = 0; peer < extras.size; ++peer) {
    const Queue& queue = extras.queues[peer];
    if (queue.inbox == nullptr) continue;
    const std::uint32_t count = load_relaxed(&queue.received);
    const std::byte* const lines = queue.inbox + count % queue_slots * queue.ll_slot_bytes;
    bool same_number = true;
    bool differs = false;
#pragma unroll 1
    for (int i = 0; i < signature_words; ++i) {
      const Line line = load_line(lines, i);
      const Word difference = line.word() ^ context.sent().words[i];
      // The second word starts with the call's number. Per-peer counts may differ.
      same_number &=
          line.has(flag_of(count)) && (i != 1 || static_cast<std::uint32_t>(difference) == 0);
      differs |= difference != 0 && (i != 0 || !has_per_peer_counts(context.signature.collective));
    }
    if (same_number && differs)
      return report(context, FaultKind::mismatch, peer, context.sent(), lines);
  }
}

/// Tells the host of a long wait. The host decides who is at fault and when the wait is too long.
CCL_DEVICE void report_stall(const WaitContext& context, int peer, std::uint64_t waited,
                             std::uint64_t now) {
  constexpr unsigned long long locked = ~0ULL;
  const Signature& call = context.signature;
  const int kind = has_call_number(call) ? 0 : (call.collective != Collective::transfer ? 1 : 2);
  unsigned long long* const due = &context.extras->stall_reports_due[kind];
  const unsigned long long seen = load_relaxed(reinterpret_cast<const std::uint64_t*>(due));
  // A time too far ahead means that the clock was set back.
  const bool is_due = now >= seen || seen - now > stall_report_interval_ns;
  if (seen == locked || !is_due || atomicCAS(due, seen, locked) != seen) return;
  fence();
  StallReport& stall = context.extras->status_block->stall_reports[kind];
  const std::uint64_t version = load_relaxed(&stall.version);
  store_relaxed(&stall.version, version + 1);
  fence();
#pragma unroll 1
  for (int i = 0; i < signature_words; ++i) {
    store_relaxed(&stall.signature[i], context.sent().words[i]);
  }
  store_relaxed(&stall.waited_ns, waited);
  store_relaxed(&stall.peer, static_cast<std::uint64_t>(peer));
  fence();
  store_relaxed(&stall.version, version + 2);
  fence();
  atomicExch(due, nanoseconds() + stall_report_interval_ns);
  if (has_call_number(call)) check_unread_headers(context);
}

/// Adds the time since the last count to the rank's total, so threads that wait together count
/// once.
CCL_DEVICE void count_wait(DeviceCommExtras& extras, int peer, std::uint64_t waited,
                           std::uint64_t now) {
  constexpr std::uint64_t interval_ns = 250'000;
  unsigned long long* const until = &extras.waits_counted_until;
  const unsigned long long seen = load_relaxed(reinterpret_cast<const std::uint64_t*>(until));
  // A time too far ahead means that the clock was set back.
  const bool is_due =
      now >= seen ? now - seen >= interval_ns : seen - now > stall_report_interval_ns;
  if (!is_due || atomicCAS(until, seen, now) != seen) return;
  const std::uint64_t total =
      load_relaxed(&extras.waited_ns) + min<std::uint64_t>(waited, now - seen);
  store_relaxed(&extras.waited_ns, total);
  store_relaxed(&extras.status_block->awaited, static_cast<std::uint32_t>(peer));
  store_relaxed(&extras.status_block->waited_ns, total);
}

/// Checks the status block. Returns 0 if the wait must end. Otherwise it returns the time at which
/// the wait began, which the next call gets as `since`.
__device__ __noinline__ inline std::uint64_t check_status(const WaitContext& context, int peer,
                                                          std::uint64_t since) {
  const StatusBlock& status_block = *context.extras->status_block;
  if (load_relaxed(&status_block.stop) != 0) return 0;
  const Signature& call = context.signature;
  const std::uint64_t departure = load_relaxed(&status_block.departure);
  if (departure != 0 && has_call_number(call) &&
      static_cast<std::int32_t>(static_cast<std::uint32_t>(departure) - call.sequence) < 0) {
    report(context, FaultKind::departure, static_cast<int>(departure >> 32) - 1, context.sent());
    return 0;
  }
  const std::uint64_t now = nanoseconds();
  if (since == 0 || now < since) return now;
  if constexpr (has_status) count_wait(*context.extras, peer, now - since, now);
  if (now - since >= stall_report_interval_ns) report_stall(context, peer, now - since, now);
  return since;
}

/// Decides when one spin loop checks the status block.
class WaitPolicy {
 public:
  /// Call it once for each poll. It returns true if the communicator has failed.
  CCL_DEVICE bool should_abort(const WaitContext& context, int peer) {
    if (++polls_ % polls_between_checks != 0) return false;
    since_ = check_status(context, peer, since_);
    return since_ == 0;
  }

  /// This is about a millisecond. A check is rare because it crosses the bus to the host.
  static constexpr std::uint32_t polls_between_checks = 2048;

 private:
  std::uint32_t polls_ = 0;
  std::uint64_t since_ = 0;
};

}  // namespace ccl::inline v1::detail::kernels
